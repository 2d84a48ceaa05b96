"""Calls SGLang's kernels through its own host functions, which pick their tiles for ROCm."""

from __future__ import annotations

from contextlib import AbstractContextManager
from types import ModuleType
from unittest.mock import patch

import torch

from benchmarks.corpus import references
from benchmarks.corpus.case import Cases, Outcome
from benchmarks.corpus.tensors import BF16, F32, fp8, integers, normal, page_table, positive
from tilelang_mfma.arch import Arch

CASES = Cases()
case = CASES.add

_SMALL_MLA = {"tokens": 1, "cache": 1024, "topk": 512, "iterations": 4}
_MLA = {"tokens": 128, "heads": 16, "cache": 131072, "topk": 2048}


def _looping(library: ModuleType, iterations: int) -> AbstractContextManager[object]:
    """Sets the main loop's length, unless that is 0. At a small size SGLang would have no loop."""
    pick = library._pick_inner_iter
    return patch.object(library, "_pick_inner_iter", lambda *a, **k: iterations or pick(*a, **k))


def _chosen_rows(tokens: int, cache: int, topk: int) -> torch.Tensor:
    """Picks each token's rows of the cache. The last few are -1, as after a short context."""
    rows = torch.stack([torch.randperm(cache)[:topk] for _ in range(tokens)]).int()
    rows[:, -19:] = -1
    return rows[:, None]


@case("sglang/sparse-mla-combine", "sparse attention", _SMALL_MLA, _MLA, index=1)
@case(
    "sglang/sparse-mla-fp8", "sparse attention", _SMALL_MLA, _MLA | {"is_fp8": True}, tolerance=0.04
)
@case("sglang/sparse-mla-bf16", "sparse attention", _SMALL_MLA, _MLA)
def _sparse_mla(
    arch: Arch,
    tokens: int,
    heads: int,
    cache: int,
    topk: int,
    iterations: int = 0,
    is_fp8: bool = False,
) -> Outcome:
    """DeepSeek V3.2's decode."""
    from sglang.kernels.ops.attention.dsa import tilelang_kernel as library

    dtype = fp8(arch) if is_fp8 else BF16
    q, kv = normal(tokens, heads, 576, dtype=dtype), normal(cache, 1, 576, dtype=dtype)
    rows = _chosen_rows(tokens, cache, topk)

    def reference() -> torch.Tensor:
        keys = kv.float()[rows[:, 0]]
        return references.attention(q[:, None], keys, keys[..., :512], rows[:, None] >= 0)[:, 0]

    with _looping(library, iterations):
        return library.tilelang_sparse_fwd(q, kv, rows, 576**-0.5)[0], reference


@case(
    "sglang/paged-indexer-fp8",
    "paged attention",
    {"lengths": [256, 70], "copies": 1},
    {"lengths": [16384, 9000, 12000, 5000], "copies": 16},
)
def _paged_indexer(arch: Arch, lengths: list[int], copies: int) -> Outcome:
    """DeepSeek V3.2's indexer. A page holds 64 keys in fp8, and then their scales."""
    from sglang.kernels.ops.attention.dsa import tilelang_kernel as library

    lengths = lengths * copies
    batch, table = len(lengths), page_table(lengths, 64)
    q, weight = normal(batch, 1, 64, 128, dtype=fp8(arch)), positive(batch, 64)
    k, scale = normal(table.numel(), 64, 128, dtype=fp8(arch)), positive(table.numel(), 64)
    cache = torch.cat([k.view(torch.uint8).flatten(1), scale.view(torch.uint8)], 1)
    counts, width = torch.tensor(lengths).int(), table.shape[1] * 64
    if copies == 1:  # The host function would give each workgroup one page, and so no loop.
        logits = torch.empty(batch, width)
        kernel = library.fp8_paged_mqa_logits_kernel(clear_accum=False, split_kv=1)
        kernel(q[:, 0], cache, weight, counts, table, logits)
    else:
        arguments = q, cache.view(-1, 64, 1, 132), weight, counts, table, None, width
        logits = library.tilelang_fp8_paged_mqa_logits(*arguments, clean_logits=False)
    inside = torch.arange(width) < counts[:, None]

    def reference() -> torch.Tensor:
        dots = torch.einsum("bhd,bkd->bkh", q[:, 0].float(), k.float()[table].flatten(1, 2))
        return ((dots.relu() * weight[:, None]).sum(-1) * scale[table].flatten(1))[inside]

    return logits[inside], reference


@case("sglang/act-quant", "cast", {"M": 40, "N": 256}, {"M": 16384, "N": 7168})
def _act_quant(arch: Arch, M: int, N: int) -> Outcome:
    from sglang.kernels.ops.quantization.act_quant_tilelang import act_quant

    x = normal(M, N)

    def reference() -> tuple[torch.Tensor, ...]:
        groups = x.float().view(M, -1, 128)
        scale = groups.abs().amax(-1) / (224 if arch.fp8 == "fnuz" else 448)
        return (groups / scale[..., None]).view(M, N), scale

    return act_quant(x), reference


@case(
    "sglang/sparse-mla-packed-fp8",
    "sparse attention",
    {"tokens": 1, "cache": 512, "topk": 192, "iterations": 3},
    {"tokens": 128, "heads": 16, "cache": 131072, "topk": 1024},
)
def _packed_cache(
    arch: Arch, tokens: int, heads: int, cache: int, topk: int, iterations: int = 0
) -> Outcome:
    """DeepSeek V4's decode, which unpacks its cache.

    A page holds 64 rows of 448 fp8 and 64 bfloat16 values, and then 8 bytes of scales for each.
    """
    from sglang.kernels.ops.attention.dsv4 import tilelang_fp8_attention as library

    q, rows = normal(tokens, 1, heads, 512), _chosen_rows(tokens, cache, topk)
    latent, rope = normal(cache, 448, dtype=torch.float8_e4m3fn, scale=32), normal(cache, 64)
    exponents = 121 + integers(3, cache, 8, dtype=torch.uint8)
    values = torch.cat([latent.view(torch.uint8), rope.view(torch.uint8)], 1)
    pages = torch.cat([values.view(cache // 64, -1), exponents.view(cache // 64, -1)], 1)

    def reference() -> torch.Tensor:
        scales = (exponents[:, :7].float() - 127).exp2().repeat_interleave(64, 1)
        keys = torch.cat([latent.float() * scales, rope], 1)[rows[:, 0], None]
        return references.attention(q, keys, keys, rows[:, None] >= 0)

    with _looping(library, iterations):
        found = library.dpsk_v4_fp8_attention_fwd(
            q,
            pages.view(-1, 64, 1, 584),
            None,
            None,
            512,
            None,
            softmax_scale=512**-0.5,
            indices=rows,
        )
    return found[0], reference


@case(
    "sglang/indexer-prefill",
    "sparse attention",
    {"tokens": 64, "keys": 256},
    {"tokens": 8192, "keys": 8192},
)
def _indexer_prefill(arch: Arch, tokens: int, keys: int) -> Outcome:
    """The indexer of Qwen's sparse attention, which scores each query's earlier keys."""
    from sglang.srt.layers.attention.qsa import mqa

    ends = torch.arange(keys - tokens, keys).int() + 1
    inputs = normal(tokens, 4, 128), normal(keys, 1, 128), torch.zeros_like(ends), ends
    return mqa.tilelang_qsa_mqa_prefill(*inputs), lambda: mqa.torch_qsa_mqa_prefill(*inputs)


@case(
    "sglang/indexer-decode",
    "paged attention",
    {"lengths": [300, 70], "copies": 1},
    {"lengths": [16384, 9000, 12000, 5000], "copies": 16},
)
def _indexer_decode(arch: Arch, lengths: list[int], copies: int) -> Outcome:
    from sglang.srt.layers.attention.qsa import mqa

    lengths = lengths * copies
    table = page_table(lengths, 16)
    q, k = normal(len(lengths), 4, 128), normal(table.numel(), 16, 1, 128)
    inputs = q, k, table, torch.tensor(lengths).int(), max(lengths)
    return mqa.tilelang_qsa_mqa_decode(*inputs), lambda: mqa.torch_qsa_mqa_decode(*inputs)


@case("sglang/mhc-pre-mix", "norm", {"tokens": 2, "splits": 2}, {"tokens": 2048}, index=1)
@case("sglang/mhc-pre-gemm", "GEMM", {"tokens": 2, "splits": 2}, {"tokens": 2048})
def _mhc_pre(arch: Arch, tokens: int, splits: int = 32) -> Outcome:
    """DeepSeek V4's hyper-connections: a float32 GEMM, and then Sinkhorn and a mix of 4 streams."""
    from sglang.kernels.ops.layernorm import mhc

    weights = normal(24, 4 * 4096, dtype=F32, scale=0.01), positive(3), normal(24, dtype=F32)
    inputs = normal(tokens, 4, 4096), *weights, 1e-6, 1e-6, 1e-6, 2.0, 20
    with patch.object(mhc, "_use_deep_gemm_hc_prenorm", lambda: False):
        return mhc.mhc_pre(*inputs, n_splits_pre=splits), lambda: mhc._mhc_pre_torch(*inputs)


@case("sglang/mhc-post", "elementwise", {"tokens": 2}, {"tokens": 4096})
def _mhc_post(arch: Arch, tokens: int) -> Outcome:
    from sglang.kernels.ops.layernorm import mhc

    inputs = (
        normal(tokens, 4096),
        normal(tokens, 4, 4096),
        positive(tokens, 4, 1),
        positive(tokens, 4, 4),
    )
    return mhc.mhc_post(*inputs), lambda: mhc._mhc_post_torch(*inputs)
