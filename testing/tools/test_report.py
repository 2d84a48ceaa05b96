import json
import warnings

import pytest
import tilelang.language as T
import tools_kernels as made
import torch
from kernels import compiled, integers, matmul

from tilelang_mfma import report


def facts_of(kernel, *inputs, **options):
    return json.loads(report(kernel, *inputs, **options).json())


def topics(facts):
    return [hint["topic"] for hint in facts["advice"]]


def advice(facts, topic):
    return facts["advice"][topics(facts).index(topic)]["text"]


def test_a_tuned_gemm():
    found = report(made.tuned())
    facts = json.loads(found.json())
    (kernel,) = facts["kernels"]
    (gemm,) = kernel["gemms"]
    assert (facts["version"], facts["arch"], kernel["grid"]) == (1, "gfx942", [16, 19, 1])
    assert (gemm["instructions"], gemm["waves"], gemm["waste"]) == (["f32_16x16x16_f16"], [2, 2], 0)
    assert gemm["operands"][0] == {
        "role": "A",
        "buffer": "a",
        "shape": [64, 64],
        "elements_per_lane": 32,
        "run": 8,
        "run_axis": "K",
        "lds": {"layout": "swizzled", "transposed": False, "conflict_ways": 1},
    }
    assert [fill["route"] for fill in kernel["loops"][0]["fills"]] == ["registers"] * 2
    assert kernel["resources"]["lds_bytes"] == 2 * 64 * 64 * 2
    assert kernel["occupancy"]["workgroups_per_cu"] == 4
    assert "LDS" in kernel["occupancy"]["limited_by"]
    sample = kernel["sample"]
    assert sample["counted"]["mfma_cycles"] == gemm["mfma_cycles"] == 256
    assert (sample["counted"]["trips"], sample["bank_conflicts"]["cycles"]) == (8, 0)
    assert not {"grid", "prefetch", "bank-conflicts", "padding"} & set(topics(facts))

    text = " ".join(str(found).split())
    assert text.endswith(f"Next {facts['advice'][0]['text']}")
    assert text.index("not measured") < text.index("% busy")


def test_conflicts_and_a_loop_without_prefetch_are_blamed():
    facts = facts_of(made.conflicted())
    (kernel,) = facts["kernels"]
    assert [o["lds"]["conflict_ways"] for o in kernel["gemms"][0]["operands"][:2]] == [4, 1]
    worst = kernel["sample"]["bank_conflicts"]["instructions"][0]
    line = report(made.conflicted()).assembly().splitlines()[worst["line"] - 1]
    assert line.split()[0] == worst["text"].split()[0] == "ds_read_b128"
    assert "drop T.annotate_layout from a," in advice(facts, "bank-conflicts")
    assert "T.Pipelined" in advice(facts, "prefetch")
    assert topics(facts)[0] == "grid"


def test_padding_and_widening_are_named():
    with warnings.catch_warnings(action="ignore"):
        kernel = compiled(matmul((24, 32, 32), dtype="float8_e4m3fn", threads=64))
    facts = facts_of(kernel)
    (gemm,) = facts["kernels"][0]["gemms"]
    assert gemm["waste"] == 0.25
    assert "25% of its multiply-adds on padding" in advice(facts, "padding")
    assert "float8_e4m3fnuz" in advice(facts, "widening")


def test_the_reason_admits_a_policy_that_was_not_followed():
    kernel = compiled(matmul((16, 64, 16), policy=T.GemmWarpPolicy.FullRow))
    (gemm,) = facts_of(kernel)["kernels"][0]["gemms"]
    assert gemm["waves"] == [1, 4]
    assert "following the policy would cost more" in gemm["why"][0]


def test_a_conversion_and_a_refused_prefetch_give_their_reasons():
    @T.prim_func
    def main(A: T.Tensor((32, 32), "float16")):
        with T.Kernel(1, threads=64):
            a = T.alloc_shared((32, 32), "float16")
            c = T.alloc_fragment((32, 32), "float32")
            turned = T.alloc_fragment((32, 32), "float32")
            for _ in T.Pipelined(4, num_stages=2):
                T.copy(A, a)
                T.gemm_v2(a, a, c, clear_accum=True)
                for i, j in T.Parallel(32, 32):
                    turned[i, j] = c[i, j] + c[j, i]
                T.copy(turned, A)

    found = report(compiled(main, out_idx=None))
    facts = json.loads(found.json())
    assert [c["buffer"] for c in facts["kernels"][0]["conversions"]] == ["c"]
    assert "conversion" in topics(facts)
    assert "a: not loaded ahead, because the loop writes A" in str(found)
    assert "the loop writes A" in advice(facts, "prefetch")


def test_an_array_in_scratch_is_blamed():
    @T.prim_func
    def main(Index: T.Tensor((64, 256), "int32"), Out: T.Tensor((64,), "int32")):
        with T.Kernel(304, threads=64):
            lane = T.get_thread_binding()
            table = T.alloc_local((512,), "int32")
            for i in T.serial(256):
                table[Index[lane, i] % 512] = i
            Out[lane] = table[Index[lane, 0] % 512]

    with warnings.catch_warnings(action="ignore"):
        facts = facts_of(compiled(main))
    assert facts["kernels"][0]["resources"]["scratch_bytes"] >= 2048
    assert topics(facts)[0] == "scratch"


def test_dynamic_sizes_and_several_launches():
    kernel = made.two_launches()
    assumed = report(kernel)
    assert "Sizes assumed: rows=4096" in " ".join(str(assumed).split())
    first, second = facts_of(kernel, sizes={"rows": 100}, workgroup=[3])["kernels"]
    assert (first["grid"], second["grid"]) == ([4, 1, 1], [7, 1, 1])
    assert (len(first["gemms"]), second["gemms"]) == (1, [])
    assert second["sample"]["workgroup"] == [3, 0, 0]
    assert topics(facts_of(kernel, sizes={"rows": 0})) == ["not-run"] * 2
    assert "not launched" in report(kernel, sizes={"rows": 0}).html()


def test_inputs_are_left_unchanged():
    inputs = [integers((8, 32)), integers((32, 32)), torch.ones(8, 32), torch.ones(8)]
    report(made.two_launches(), inputs)
    assert inputs[2].eq(1).all() and inputs[3].eq(1).all()


def test_the_emitter_used_by_hand():
    found = report(made.by_hand())
    assert json.loads(found.json())["kernels"][0]["sample"]["counted"]["mfma_cycles"] == 16
    assert "emitter" in str(found)


def test_an_idle_sample_and_a_fault_come_before_all_else():
    kernel = compiled(made.guarded())

    def with_mode(mode):
        return facts_of(kernel, [integers((16, 16)), torch.tensor([mode], dtype=torch.int32)])

    assert "give real inputs" in facts_of(kernel)["advice"][0]["text"]
    assert topics(with_mode(1))[0] == "grid"
    faulty = with_mode(2)
    assert topics(faulty)[0] == "fault"
    assert "uninitialized-lds" in faulty["kernels"][0]["sample"]["faults"][0]
    assert faulty["kernels"][0]["sample"]["counted"]["mfma_cycles"] == 16


def test_saving_goes_by_the_ending(tmp_path):
    found = report(made.by_hand())
    for ending, content in (("txt", str(found)), ("json", found.json()), ("html", found.html())):
        found.save(path := tmp_path / f"a report.{ending}")
        assert path.read_text("utf-8").strip() == content
    with pytest.raises(ValueError, match=r"\.txt, \.json, \.html or \.s"):
        found.save(tmp_path / "report.pdf")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: report(made.guarded()), "not a compiled kernel"),
        (lambda: report(made.two_launches(), sizes={"cols": 3}), "rows"),
        (lambda: report(made.two_launches(), torch.ones(3)), "list of the call's arguments"),
        (lambda: report(made.two_launches(), [], sizes={"rows": 3}), "drop one"),
        (lambda: report(made.by_hand(), workgroup=(5,)), "grid"),
        (lambda: report(made.by_hand(), workgroup=5), "grid"),
    ],
)
def test_bad_requests_say_what_would_work(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
