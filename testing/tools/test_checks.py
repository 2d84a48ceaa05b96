"""What a report checks beyond the sampled workgroup: reads out of range, and overwrites."""

import html
import json

import pytest
import tilelang.language as T
import torch
from gemm_kit import compiled, matmul
from tools_kernels import line_of, tuned

from tilelang_mfma import report, sim


def beyond(kernel, *inputs, **options):
    """Each kernel's count of workgroups, and of elements by tensor."""
    kernels = json.loads(report(kernel, *inputs, **options).json())["kernels"]
    found = (each["out_of_range"] for each in kernels)
    return [(f["workgroups"], {r["tensor"]: r["elements"] for r in f["reads"]}) for f in found]


def test_a_prefetch_past_the_last_iteration_is_no_read():
    assert beyond(tuned()) == [(None, {})]


def test_a_ragged_gemm_counts_its_edges():
    kernel = compiled(matmul((32, 32, 32), (40, 64, 80), tb=True, threads=64, stages=2))
    a, b = 2 * (64 * 96 - 40 * 80), 2 * 64 * (96 - 80)
    assert beyond(kernel) == [(4, {"A": a, "B": b})]


def test_only_reads_that_are_made_count_at_their_lines():
    rows = T.dynamic("rows")

    @T.prim_func
    def main(
        X: T.Tensor((rows, 64), "float32"),
        Picks: T.Tensor((rows,), "int32"),
        Table: T.Tensor((10, 64), "float32"),
        Y: T.Tensor((rows, 64), "float32"),
    ):
        with T.Kernel(rows, threads=128) as b:
            pick, y = T.alloc_shared((1,), "int32"), T.alloc_fragment((64,), "float32")
            pick[0] = Picks[b + 1]  # Looks ahead.
            for i in T.Parallel(64):
                y[i] = T.if_then_else(i > 0 and X[b, i - 1] > 0, X[b, i - 1], X[-1, i])
                if b + 1 < rows:
                    y[i] += X[b + 1, i]
            for k in T.serial(9):
                if k == 2:
                    T.loop_break()
                for i in T.Parallel(64):
                    y[i] += X[b, i + k]
            for i in T.Parallel(64):
                Y[b, i] = y[i] + Table[pick[0], i]

    picks = torch.tensor([99, 3, 10, -4, 9], dtype=torch.int32)
    inputs = [torch.ones(5, 64), picks, torch.ones(10, 64)]
    found = report(compiled(main), inputs)
    counted = json.loads(found.json())["kernels"][0]["out_of_range"]
    assert [(read["tensor"], read["elements"]) for read in counted["reads"]] == [
        ("Table", 2 * 64),
        ("X", 5),
        ("Picks", 1),
    ]
    source = line_of(__file__, "Looks ahead.")
    assert counted["reads"][2]["source"] == source
    for form in (str(found), html.unescape(found.html())):
        text = " ".join(form.split())
        assert f"1 beyond it at {source} (`pick[0] = Picks[b + 1]`)" in text
        assert "reads beyond Table, X, Picks give zeros" in text and "in all workgroups" in text
        assert "Where its time goes" in text


def test_a_large_grid_is_sampled_with_its_last_workgroup():
    @T.prim_func
    def main(X: T.Tensor((2**26,), "float32"), Y: T.Tensor((2**26,), "float32")):
        with T.Kernel(2**18, threads=256) as b:
            T.copy(X[b * 256 + 3 : b * 256 + 259], Y[b * 256 : b * 256 + 256])

    ((workgroups, elements),) = beyond(compiled(main))
    assert 2 < workgroups < 2**18 and elements == {"X": 3}


def tiles(step, across=1):
    @T.prim_func
    def main(
        X: T.Tensor((1024, 64 * across), "float16"), Y: T.Tensor((1024, 64 * across), "float16")
    ):
        with T.Kernel(across, 64, threads=64) as (x, y):
            tile = T.alloc_fragment((16, 64), "float16")
            T.copy(X[y * 16, x * 64], tile)
            T.copy(tile, Y[y * step, x * 64])  # Stores.

    return compiled(main, execution_backend="simulator")


def test_a_wrong_tile_offset_stops_a_run():
    with pytest.raises(sim.SanitizerError, match="leaves another value") as raised:
        tiles(8)(torch.randn(1024, 64).half())
    assert raised.value.findings[0].source == line_of(__file__, "Stores.")


@pytest.mark.parametrize("given", [False, True])
def test_a_wrong_tile_offset_leads_the_report(given):
    inputs = [torch.randn(1024, 64 * 5).half()] if given else None
    (advice,) = json.loads(report(tiles(8, 5), inputs).json())["advice"]
    assert (advice["topic"], advice["source"]) == ("fault", line_of(__file__, "Stores."))
    assert "workgroup (0, 1, 0)" in advice["text"] and "workgroup (0, 0, 0)" in advice["text"]
    assert "zeros" not in advice["text"]


def test_noise_that_fails_an_assertion_is_no_fault():
    @T.prim_func
    def main(X: T.Tensor((8, 512), "int32"), Y: T.Tensor((8, 512), "int32")):
        with T.Kernel(8, threads=64) as b:
            T.device_assert(X[b, 0] < 100)
            for i in T.Parallel(512):
                Y[b, i] = X[b, i] // (i + 1)

    assert not json.loads(report(compiled(main)).json())["kernels"][0]["sample"]["faults"]


def test_a_scatter_by_made_up_indices_is_not_accused():
    @T.prim_func
    def main(Places: T.Tensor((8,), "int32"), Y: T.Tensor((8, 64), "int32")):
        with T.Kernel(8, threads=64) as b:
            for i in T.Parallel(64):
                Y[Places[b], i] = b

    def faults(*inputs):
        return json.loads(report(compiled(main), *inputs).json())["kernels"][0]["sample"]["faults"]

    assert not faults() and not faults([torch.arange(8).int()])
    assert "race in Y" in faults([torch.zeros(8).int()])[0]
