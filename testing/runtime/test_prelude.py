"""The prelude's functions, compiled and run on the simulator, against torch."""

import math

import numpy as np
import pytest
import tilelang
import tilelang.language as T
import torch
from runtime_kernels import hip, integers

from tilelang_mfma import sim, toolchain
from tilelang_mfma.runtime.devices import byte_view


@pytest.fixture(autouse=True)
def zig(monkeypatch):
    monkeypatch.setenv("TILELANG_MFMA_COMPILER", "zig")


def elementwise(expressions, ctype, *inputs, dtype, chip="gfx942"):
    """Row r of the result is `expressions[r]` of x, y and the element's index i."""
    n = len(inputs[0])
    assert n % 64 == 0
    lines = [f"out[{row * n} + i] = {text};" for row, text in enumerate(expressions)]
    source = f"""
    extern "C" __global__ void each({ctype[0]} *xs, {ctype[0]} *ys, {ctype[1]} *out) {{
      int i = blockIdx.x * blockDim.x + threadIdx.x;
      auto x = xs[i], y = ys[i];
      {"".join(lines)}
    }}"""
    kernel = sim.parse(toolchain.build(source, chip).assembly).kernels["each"]
    out = torch.empty(len(expressions), n, dtype=dtype)
    tensors = {"x": inputs[0], "y": inputs[-1], "out": out}
    sim.launch(kernel, n // 64, 64, [sim.Tensor(k, byte_view(t)) for k, t in tensors.items()])
    return out


UNARY = """exp exp2 expm1 log log2 log10 log1p sqrt rsqrt sin cos tan asin acos atan sinh cosh tanh
asinh acosh atanh erf floor ceil trunc""".split()  # noqa: SIM905


@pytest.mark.parametrize(("ctype", "dtype"), [("float", torch.float32), ("double", torch.float64)])
def test_maths_is_within_a_few_ulps(ctype, dtype):
    special = torch.tensor([0, 1, 2, 3, 0.5, 1.5, 1e-40, 1e-20, 89, 140, 1e6, math.inf])
    sizes = torch.cat([special, torch.logspace(-4, 2, 243), torch.tensor([math.nan])])
    x = torch.cat([sizes, -sizes]).to(dtype)
    y = torch.cat([special, -special, torch.randn(488) * 3]).to(dtype).repeat(2, 1)
    y[1, ::2] = y[1, ::2].round()
    wide = x.double()
    for others, names in ((y[0], UNARY), (y[1], [])):
        expected = {f"{name}(x)": getattr(torch, name)(wide) for name in names}
        expected |= {
            f"{name}(x, y)": getattr(torch, name)(wide, others) for name in ("pow", "atan2")
        }
        got = elementwise(list(expected), (ctype, ctype), x, others, dtype=dtype)
        for row, (name, value) in zip(got, expected.items(), strict=True):
            ulps = 512 if (name, ctype) == ("pow(x, y)", "double") else 8
            torch.testing.assert_close(
                row,
                value.to(dtype),
                rtol=ulps * torch.finfo(dtype).eps,
                atol=torch.finfo(dtype).tiny * torch.finfo(dtype).eps,
                equal_nan=True,
                msg=lambda text, name=name: f"{name}: {text}",
            )


FP8 = {
    "e4m3": torch.float8_e4m3fn,
    "e5m2": torch.float8_e5m2,
    "e4m3_fnuz": torch.float8_e4m3fnuz,
    "e5m2_fnuz": torch.float8_e5m2fnuz,
}


@pytest.mark.parametrize("chip", ["gfx90a", "gfx942", "gfx950"])
def test_every_fp8_converts_both_ways(chip):
    codes = torch.arange(256).to(torch.uint8)
    values = torch.stack([codes.view(dtype).float() for dtype in FP8.values()])
    widen = [f"float(__builtin_bit_cast(__hip_fp8_{kind}, x))" for kind in FP8]
    got = elementwise(widen, ("uint8_t", "float"), codes, dtype=torch.float32, chip=chip)
    torch.testing.assert_close(got, values, rtol=0, atol=0, equal_nan=True)

    ties = (values + values.roll(1, 1)) / 2
    x = torch.cat([values, ties, ties * 1.001, ties * 0.999, values * 3]).flatten()
    x = x.nan_to_num(math.nan, 1e30, -1e30)
    narrow = [f"__hip_fp8_{kind}(x).__x" for kind in FP8]
    got = elementwise(narrow, ("float", "uint8_t"), x, dtype=torch.uint8, chip=chip)
    for row, dtype in zip(got, FP8.values(), strict=True):
        largest = torch.finfo(dtype).max
        expected = x.clamp(-largest, largest).to(dtype).float()
        torch.testing.assert_close(
            row.view(dtype).float(), expected, rtol=0, atol=0, equal_nan=True
        )


def test_bfloat16_rounds_to_even_and_keeps_nan():
    high = torch.randint(0, 1 << 16, (60,)).tolist() + [0x7F80, 0x7F7F, 0xFF80, 0]  # noqa: RUF005
    bits = [h << 16 | low for h in high for low in (0, 1, 0x7FFF, 0x8000, 0x8001)]
    x = torch.from_numpy(np.array(bits, np.uint32).view(np.float32))
    got = elementwise(["hip_bfloat16(x)"], ("float", "hip_bfloat16"), x, dtype=torch.bfloat16)
    torch.testing.assert_close(got[0], x.bfloat16(), rtol=0, atol=0, equal_nan=True)


def test_shuffles_and_votes():
    lane = torch.arange(64)
    expected = {
        "__shfl(x, 5, 16)": lane // 16 * 16 + 5,
        "__shfl_up(x, 3, 32)": torch.where(lane % 32 >= 3, lane - 3, lane),
        "__shfl_down(x, 3)": torch.where(lane < 61, lane + 3, lane),
        "__shfl_xor(x, 33)": lane ^ 33,
        "__shfl_xor(x << 32, 1) >> 32": lane ^ 1,
        "__popcll(__ballot(x % 4 == 0))": 16,
        "__any(x == 63) + 2 * __all(x > 0)": 1,
        "__syncthreads_count(x < 7)": 7,
        "gridDim.x + gridDim.y": 2,
        "__byte_perm(x, 0x0900, 0x3350)": lane + 0x0900,
    }
    got = elementwise(list(expected), ("long", "long"), lane, dtype=torch.int64)
    for row, (name, value) in zip(got, expected.items(), strict=True):
        assert (row == value).all(), name


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "int32"])
def test_tilelangs_templates_run_on_the_prelude(dtype):
    @T.prim_func
    def mixed(A: T.Tensor((16, 64), dtype), B: T.Tensor((3, 16, 64), dtype)):
        with T.Kernel(1, threads=128):
            tile, scanned = T.alloc_fragment((16, 64), dtype), T.alloc_shared((16, 64), dtype)
            largest = T.alloc_fragment((16,), dtype)
            T.copy(A, tile)
            T.copy(A, scanned)
            T.reduce_max(tile, largest, dim=1)
            T.cumsum(scanned, dim=1)
            T.copy(scanned, B[0, :, :])
            for row in T.serial(8):
                thread = T.get_thread_binding()
                i, j = row * 2 + thread // 64, thread % 64
                T.atomic_add(B[1, i, j], A[i, j])
            for i, j in T.Parallel(16, 64):
                B[2, i, j] = T.max(tile[i, j] * tile[i, j] - largest[i], -tile[i, j])

    a = integers(16, 64, dtype=getattr(torch, dtype))
    b = torch.ones(3, 16, 64, dtype=a.dtype)
    tilelang.compile(mixed, target=hip(), execution_backend="simulator")(a, b)
    expected = [a.cumsum(1).to(a.dtype), a + 1, torch.maximum(a * a - a.amax(1, True), -a)]
    assert torch.equal(b, torch.stack(expected))


def test_print_on_the_simulator(capsys):
    @T.prim_func
    def talk(A: T.Tensor((2,), "float16")):
        with T.Kernel(2, threads=64) as block:
            if T.get_thread_binding() == 3:
                T.print(A[block], msg="100%d sure")
                T.print(block - 5)

    a = torch.tensor([1.5, -2], dtype=torch.float16)
    tilelang.compile(talk, target=hip(), execution_backend="simulator")(a)
    lines = [line for line in capsys.readouterr().out.splitlines() if line.startswith("msg=")]
    assert sorted(line.rpartition("=")[2] for line in lines) == [
        "-2.000000",
        "-4",
        "-5",
        "1.500000",
    ]
    assert "msg='100%d sure' BlockIdx=(1, 0, 0), ThreadIdx=(3, 0, 0): dtype=half_t" in "".join(
        lines
    )
