"""The test files that run: those with kernels that a HIP target can take."""

from __future__ import annotations

from typing import Any

from .case import Case

ASSERTS_STOCK = {
    "test_too_many_wavefronts_reports_tile_limit",
    "test_fragment_chain_on_16_rows_explains_conflict",
    "test_sub_wavefront_block_size_raises_instead_of_crashing",
    "test_gfx950_cp_async_gs_16_in_codegen",
    "test_static_fp4_shared_allocation_uses_packed_extent",
    "test_static_packed_int4_shared_allocation_rounds_up",
    "test_issue_1734",
    "test_spill_pricing_no_false_positive_on_strided_fragment_layouts",
    "test_finalize_reducer_codegen",
    "test_finalize_reducer_invalid_batch",
    "test_allreduce_rejects_non_power_of_two_logical_width",
    "test_allreduce_rejects_non_power_of_two_scale",
    "test_allreduce_scale_greater_than_one_rejects_non_power_of_two",
    "test_annotated_partial_conflict_raises",
    "test_issue_2393_serial_reduce_gemm_fragment_is_rejected",
    "test_inferred_layout_on_symbolic_shared_rejected",
    # We refuse these too, in other words.
    "test_noninjective_shared_layout_rejected",
    "test_annotated_layout_on_symbolic_shared_rejected",
    "test_symbolic_noninjective_shared_layout_rejected",
    "test_region_atomic_rank_mismatch_has_diagnostic",
    "test_region_atomic_extent_mismatch_has_diagnostic",
    "test_reduce_rejects_subbyte_accumulator",
    "test_finalize_reducer_rejects_subbyte_accumulator",
}
"""Tests that expect a refusal of stock's, or the text of stock's source."""

_FILES = {
    "amd/test_": "mfma_dtype_str_bug",
    "amd/test_tilelang_": """
        ds_read_tr gemm_mfma_intrinsic gemm_mfma_preshuffle gfx950_copy_async hip_atomic_load_store
        hip_atomic_return_prev hip_attention_sink hip_block_causal_attention hip_codegen
        hip_compile_flags hip_deepseek_mhc hip_deepseek_nsa hip_deepseek_v32_topk hip_flash_decoding
        hip_fp4_e8m0_cast hip_gemm_block_size hip_gemm_small_tile hip_glm53_kpool_compress
        hip_glm53_kpool_decode_tail hip_glm53_kpool_fp8_mqa_logits hip_glm53_kpool_topk_transform
        hip_hadamard hip_occupancy_report hip_reduce_workspace hip_round hip_vector_not_codegen
        hip_vector_select_codegen mxfp4_gfx950 test_amd
    """,
    "analysis/test_tilelang_": "nested_loop_checker",
    "components/test_tilelang_": "pass_config_disable_warp_specialized",
    "issue/test_tilelang_": "bf16x2_pack_special_values int8x32_shift_ub u32_signed_decode",
    "issue/test_tilelang_issue_": """
        1001 1008 1026 1115 1210 1257 1263 1374 1549 1601 1604 1678 1690 1697 1719 1728 1734
        1744 1810 1846 1993 2188 2292 2307 2309 2365 2433 2480 2522 2524 2528 2529 2537 2554 2605
        2615 2616 2624 2628 2632 2635 2669 2682 2883 2906 2928 2947 2978 2991 2994 3018 3021 3025
        814 830 96 pipeline_transitive_copy_dependencies serial_fragment_access
        thread_sync_cross_thread_waw
    """,
    "kernel/test_tilelang_kernel_": """
        gemm gemm_batched gemm_simt gemm_sliced_operand gemm_with_stride gemv_simt
    """,
    "language/test_tilelang_language_": """
        alias all_of alloc alloc_var_cmp annot annotate_safe_value any_of assume atomic augassign
        ceildiv chain_equal clamp clear composable_index copy eager_jit fastmath frontend_v2
        func_attrs if_range import_source infinity kernel_name
        kernel_threads let let_layout loop_target_binding mask_op negative_index parallel persistent
        pipeline ptr pythonic reduce reduce_maxmin_nan reducer_v2 reshape scan select strided_view
        subtype symbolic_loop_layout sync_threads ternary tile_schedule transpose unroll var_init
        vectorize vectorized_cast view warp_reduce warp_sync warp_vote
    """,
    "math/test_math_": "bitwise_reduce fast_math popcount",
    "transform/test_": "nullable_buffer_params",
    "transform/test_tilelang_transform_": """
        decouple_type_cast disable_memory_reuse layout_inference legalize_vectorized_loop
    """,
}
"""Under `testing/python`: the start of a path, and the names that complete it."""

_SIZES = {
    "1024=128": "alias annotate_safe_value eager_jit 1263",
    "1024=256": "test_amd all_of any_of clear mask_op pipeline nested_loop_checker",
    "1024=256 576=192": "composable_index",
    "1024=256 2048=512": "reshape",
    "512=128 768=128 1024=256": "gemm pass_config_disable_warp_specialized",
    "512=256": "gfx950_copy_async",
    "1024=128 4096=256": "96",
}
_SETTINGS: dict[str, dict[str, Any]] = {
    "reduce": {
        "skip": "nan_propagate|nan_batch",
        "edits": (("if batch > 1:\n        src =", "if False:\n        src ="),),  # A source check
    },
    "reduce_maxmin_nan": {"skip": "nan_propagate|nan_op|nan_behavior"},
    "ds_read_tr": {"chip": "gfx950"},
    "hip_fp4_e8m0_cast": {"chip": "gfx950"},
    "hip_block_causal_attention": {"slow": True},
    "hip_deepseek_v32_topk": {"slow": True},
    "hip_glm53_kpool_topk_transform": {"slow": True},
    "gemm": {"skip": "wmma"},
    "mxfp4_gfx950": {"chip": "gfx950"},
    "gfx950_copy_async": {"chip": "gfx950"},
}


def _case(start: str, name: str) -> Case:
    sizes = next((sizes for sizes, names in _SIZES.items() if name in names.split()), "")
    return Case(f"testing/python/{start}{name}.py", sizes, **_SETTINGS.get(name, {}))


TESTS = tuple(_case(start, name) for start, names in _FILES.items() for name in names.split())
