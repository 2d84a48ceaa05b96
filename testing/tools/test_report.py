import html
import json
import warnings

import pytest
import tilelang.language as T
import tools_kernels as made
import torch
from gemm_kit import compiled, integers, matmul
from pytest import approx

from tilelang_mfma import named_by, report
from tilelang_mfma.plan.budget import Concession
from tilelang_mfma.runtime import call_time, executable_of
from tilelang_mfma.sim.timing import time_launch
from tilelang_mfma.sim.timing.accuracy import MEASURED, SHARING
from tilelang_mfma.tools.compiled import CompiledKernel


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
    assert 6 <= sample["counted"]["trips"] < 8, "the last of the 8 are peeled into the epilogue"
    assert sample["bank_conflicts"]["cycles"] == 0
    assert not {"grid", "prefetch", "bank-conflicts", "padding"} & set(topics(facts))


def test_the_report_leads_with_the_time():
    found = report(made.tuned())
    facts = json.loads(found.json())
    time = facts["time"]
    assert time == facts["kernels"][0]["time"]
    assert facts["microseconds"] == time["microseconds"] == approx(sum(time["parts"].values()))
    assert time["tflops"] * time["microseconds"] * 1e6 == approx(2 * 1216 * 1024 * 512)
    assert 0 < time["tflops"] < time["peak_tflops"] and 0 < time["tb_per_s"] < time["peak_tb_per_s"]
    assert time["parts"][time["bound"]] == max(time["parts"].values())

    lead = " ".join(str(found).partition("\nKernel ")[0].split())
    words = ["not measured", f"{time['microseconds']:.3g} µs", "TFLOPS", "TB/s"]
    words += [f"Bound by {time['bound']}", f"Next {facts['advice'][0]['text']}"]
    assert sorted(words, key=lead.index) == words


def test_the_time_is_of_every_launch():
    repeats = T.dynamic("repeats")

    @T.prim_func
    def main(X: T.Tensor((repeats, 64), "float32"), Y: T.Tensor((64,), "float32")):
        for last in T.serial(repeats):
            with T.Kernel(1, threads=64):
                for row in T.serial(last + 1):
                    for i in T.Parallel(64):
                        Y[i] = Y[i] * X[row, i] + 1
        with T.Kernel(1, threads=64):
            for i in T.Parallel(64):
                Y[i] *= 2

    kernel = compiled(main, out_idx=None)
    for count in (3, 20):  # All are timed, and then only some.
        facts = facts_of(kernel, sizes={"repeats": count})
        assert [each["launches"] for each in facts["kernels"]] == [count, 1]
        launches = executable_of(kernel).launches(repeats=count)
        each = [time_launch(launch.sample, launch.grid).microseconds for launch in launches]
        assert facts["microseconds"] == approx(sum(each), rel=0.05 if count > 3 else 1e-9)
        assert facts["kernels"][1]["time"]["microseconds"] == approx(each[-1])


def test_conflicts_and_stalls_name_the_users_line():
    found = report(made.conflicted())
    (kernel,) = json.loads(found.json())["kernels"]
    assert [o["lds"]["conflict_ways"] for o in kernel["gemms"][0]["operands"][:2]] == [4, 1]
    conflicts, estimated = kernel["sample"]["bank_conflicts"], kernel["sample"]["estimated"]
    worst = conflicts["instructions"][0]
    line = found.assembly().splitlines()[worst["line"] - 1]
    assert line.split()[0] == worst["text"].split()[0] == "ds_read_b128"
    gemm, *loads = (
        made.line_of(made.__file__, f"{it}.") for it in ("Reads a", "Loads a", "Loads b")
    )
    assert worst["source"] == gemm
    assert [(n["source"], n["cycles"]) for n in conflicts["sources"]] == [
        (gemm, conflicts["cycles"])
    ]
    assert {estimated["stalls"][0]["source"], estimated["sources"][0]["source"]} <= {*loads}
    for form in (" ".join(str(found).split()), found.html()):
        assert f"at {gemm}, most in ds_read_b128" in form
        assert f"at {estimated['sources'][0]['source']}, most in" in form


def test_padding_and_widening_are_shown():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        found = report(compiled(matmul((24, 32, 32), dtype="float8_e4m3fn", threads=64)))
    facts = json.loads(found.json())
    assert facts["kernels"][0]["gemms"][0]["waste"] == 0.25
    assert "25.0% of the multiply-adds go to padding" in str(found)
    assert "double the scales" in advice(facts, "widening")


def test_the_reason_admits_a_policy_that_was_not_followed():
    kernel = compiled(matmul((16, 64, 16), policy=T.GemmWarpPolicy.FullRow))
    (gemm,) = facts_of(kernel)["kernels"][0]["gemms"]
    assert gemm["waves"] == [1, 4]
    assert "following the policy would cost more" in gemm["why"][0]


def test_a_conversion_and_a_refused_prefetch_give_their_reasons():
    @T.prim_func
    def main(A: T.Tensor((32, 32), "float16")):
        with T.Kernel(1, threads=256):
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
    assert "none: nothing is prefetched (a: the loop writes A" in str(found)


def shown(found):
    """The text and the page, each on one line."""
    return [" ".join(form.split()) for form in (str(found), html.unescape(found.html()))]


def test_each_pipelined_loop_gives_its_reason():
    @T.prim_func
    def main(A: T.Tensor((64, 512), "float16"), C: T.Tensor((64, 64), "float32")):
        with T.Kernel(1, threads=256):
            T.annotate_occupancy(2)
            a, x = T.alloc_shared((64, 64), "float16"), T.alloc_shared((64, 64), "float16")
            c = T.alloc_fragment((64, 64), "float32")
            T.clear(c)
            for k in T.Pipelined(8, num_stages=2, annotations={"schedule": "interleaved"}):
                T.copy(A[0, k * 64], a)
                T.gemm_v2(a, a, c, transpose_B=True)
            for step in T.Pipelined(8, num_stages=3):
                T.copy(A[0, step * 64], x)
                for i, j in T.Parallel(64, 64):
                    c[i, j] += x[j, i]
            T.copy(c, C)

    found = report(compiled(main))
    (kernel,) = json.loads(found.json())["kernels"]
    assert [loop["why"] for loop in kernel["loops"]] == ["it was asked for", "it has no GEMM"]
    assert kernel["asked_occupancy"] == 2
    for form in shown(found):
        words = ["in loop 0", "Loop 0: over k, with 2 stages", "interleaved: it was asked for"]
        words += ['annotations={"schedule": NAME}', "Loop 1: over step, with 3 stages"]
        words += ["compiler: it has no GEMM", "x: one iteration ahead"]
        words += ["T.annotate_occupancy asked for 2 workgroups"]
        assert sorted(words, key=form.index) == words


def test_a_concession_is_shown():
    @T.prim_func
    def main(A: T.Tensor((8, 128, 160), "float16"), B: T.Tensor((8, 160, 128), "float16")):
        with T.Kernel(1, threads=256):
            a, b = T.alloc_shared((128, 160), "float16"), T.alloc_shared((160, 128), "float16")
            for k in T.serial(8):
                T.copy(A[k, 0, 0], a)
                for i, j in T.Parallel(160, 128):
                    B[k, i, j] = a[j, i]
                T.copy(B[k, 0, 0], b)
                for i, j in T.Parallel(128, 160):
                    A[k, i, j] = b[j, i]

    for form in shown(report(compiled(main, out_idx=None))):
        assert "Concessions" in form and Concession.SHARED_BYTES.value in form


def test_a_plan_from_an_older_release_is_reported_without_reasons(monkeypatch):
    def older(kernel, plan=CompiledKernel.plan.func):
        record = {k: v for k, v in plan(kernel).items() if k not in ("occupancy", "concessions")}
        for loop in record["loops"]:
            del loop["why"]
        return record

    now = " ".join(str(report(made.tuned())).split())
    assert "Schedule interleaved: not ping-pong, as it needs two waves" in now
    assert "asked for" not in now and "Concessions" not in now
    monkeypatch.setattr(CompiledKernel, "plan", property(older))
    text = " ".join(str(report(made.tuned())).split())
    assert "Schedule interleaved to time another" in text and "a: one iteration ahead" in text


def test_dynamic_sizes_and_several_launches():
    kernel = made.two_launches()
    assumed = report(kernel)
    assert "Sizes assumed: rows=4096" in " ".join(str(assumed).split())
    first, second = facts_of(kernel, sizes={"rows": 100}, workgroup=[3])["kernels"]
    assert (first["grid"], second["grid"]) == ([4, 1, 1], [7, 1, 1])
    assert (len(first["gemms"]), second["gemms"]) == (1, [])
    assert second["sample"]["workgroup"] == [3, 0, 0]
    nothing = facts_of(kernel, sizes={"rows": 0})
    assert (nothing["microseconds"], topics(nothing)) == (None, ["not-run"] * 2)
    assert "not launched" in report(kernel, sizes={"rows": 0}).html()


@pytest.mark.parametrize("named", [False, True])
def test_sizes_keep_their_names_whatever_they_are_assigned_to(named):
    tokens = T.dynamic("tokens")

    @T.macro
    def clear(X, extent):
        for i in T.serial(extent):
            X[i] = 0

    @T.prim_func
    def main(X: T.Tensor((tokens,), "float32"), some: T.int32):
        with T.Kernel(T.ceildiv(tokens, 4), some, threads=64):
            end = tokens
            X[end - 1] = 0
            clear(X, some)

    kernel = compiled(named_by("tile")(lambda tile: main)(4) if named else main, out_idx=None)
    facts = facts_of(kernel, sizes={"tokens": 8, "some": 3})
    assert (facts["kernels"][0]["grid"], facts["assumed_sizes"]) == ([2, 3, 1], {})
    assert facts_of(kernel, sizes={"some": 3})["assumed_sizes"] == {"tokens": 4096}
    with pytest.raises(ValueError, match=r"\['some', 'tokens'\], but not for \['token'\]$"):
        report(kernel, sizes={"token": 8})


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
    assert not {"fault", "not-run"} & {*topics(with_mode(1))}
    faulty = with_mode(2)
    assert topics(faulty)[0] == "fault"
    fault, source = faulty["kernels"][0]["sample"]["faults"][0], faulty["advice"][0]["source"]
    assert source == made.line_of(made.__file__, "Reads what may be unwritten.")
    assert "uninitialized-lds" in fault and source in fault and faulty["microseconds"] > 0
    assert faulty["kernels"][0]["sample"]["counted"]["mfma_cycles"] == 16


def test_a_fault_in_another_workgroup_is_found_and_still_leaves_a_time():
    @T.prim_func
    def main(X: T.Tensor((64,), "int32")):
        with T.Kernel(9, threads=64) as block:
            tile = T.alloc_shared((64,), "int32")
            lane = T.get_thread_binding()
            tile[lane + block // 8 * 64] = lane
            X[lane] = tile[63 - lane]

    facts = facts_of(compiled(main))
    assert "of workgroup (8, 0, 0)" in advice(facts, "fault") and facts["microseconds"] > 0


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


def planned_then_run(rows):
    """Every workgroup of the first launch writes how long one of the second's is."""

    @T.prim_func
    def main(
        Lengths: T.Tensor((rows,), "int32"),
        Plan: T.Tensor((rows,), "int32"),
        A: T.Tensor((32, 32), "float16"),
        C: T.Tensor((rows, 32, 32), "float32"),
    ):
        with T.Kernel(rows, threads=64) as block:
            if T.get_thread_binding() == 0:
                Plan[block] = 2 * Lengths[block]
        with T.Kernel(rows, threads=64) as block:
            a, c = T.alloc_shared((32, 32), "float16"), T.alloc_fragment((32, 32), "float32")
            T.copy(A, a)
            T.clear(c)
            for _ in T.serial(Plan[block]):
                T.gemm(a, a, c)
            T.copy(c, C[block, :, :])

    lengths = torch.arange(rows, dtype=torch.int32)
    return compiled(main), [lengths, torch.zeros_like(lengths), torch.zeros(32, 32).half()]


def test_work_that_an_earlier_launch_decides_is_counted():
    kernel, inputs = planned_then_run(40)
    facts = facts_of(kernel, inputs=inputs)
    assert facts["time"]["flops"] == 2 * sum(range(40)) * 2 * 32**3
    assert facts["steering"] == ["Plan"] and not inputs[1].any()
    assert facts["kernels"][1]["sample"]["counted"]["kernel_macs"] > 0


def test_a_plan_that_one_workgroup_of_many_writes_is_found():
    @T.prim_func
    def main(
        Count: T.Tensor((1,), "int32"),
        A: T.Tensor((32, 32), "float16"),
        C: T.Tensor((32, 32), "float32"),
    ):
        with T.Kernel(4096, threads=64) as block:
            if block == 1234 and T.get_thread_binding() == 0:
                Count[0] = 5
        with T.Kernel(1, threads=64):
            a, c = T.alloc_shared((32, 32), "float16"), T.alloc_fragment((32, 32), "float32")
            T.copy(A, a)
            T.clear(c)
            for _ in T.serial(Count[0]):
                T.gemm(a, a, c)
            T.copy(c, C)

    facts = facts_of(compiled(main), inputs=[torch.zeros(1).int(), torch.zeros(32, 32).half()])
    assert facts["time"]["flops"] == 5 * 2 * 32**3


def test_work_that_cannot_be_counted_gets_no_time(monkeypatch):
    kernel, inputs = planned_then_run(40)
    on_zeros = report(kernel)
    monkeypatch.setattr(call_time, "_MOST_PREPARATION", 100)
    for found, why in (
        (on_zeros, "it depends on Plan, and no inputs were given"),
        (report(kernel, inputs), "it depends on an earlier launch, which is too large to simulate"),
    ):
        facts = json.loads(found.json())
        first, second = facts["kernels"]
        assert facts["microseconds"] is facts["time"] is second["time"] is None
        assert (first["uncounted"], second["uncounted"]) == (None, why) and first["time"]
        assert "unknown, as the work cannot be counted" in str(found) and found.html()


def test_a_report_says_how_far_to_trust_it():
    def trust(kernel):
        found = report(kernel)
        return json.loads(found.json())["time"]["error"], " ".join(str(found).split())

    gemm = matmul((128, 128, 32), (4096, 4096, 1024), tb=True, stages=2)
    error, text = trust(compiled(gemm))
    assert error == {"kind": SHARING, **MEASURED["gfx942", SHARING]._asdict()}
    assert f"On {error['rows']} {SHARING}, the model was off by {error['median']:.0%}" in text
    error, text = trust(compiled(gemm, "gfx90a"))
    assert error is None and "measured on no kernel like this one" in text
