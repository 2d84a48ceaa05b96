"""A 16-bit operand times a minifloat, and MX scales on either side, on every chip."""

import ml_dtypes
import numpy as np
import pytest
import torch
from gemm_kit import CHIPS, assembly_of, assert_exact, integers, plan_of
from minifloats import FORMATS, operand, packed, run_gemm, scaled

pytestmark = pytest.mark.filterwarnings("ignore::tilelang_mfma.tileop.gemm_mfma.WideningWarning")


@pytest.mark.parametrize(
    ("chip", "formats", "shape", "sides", "fragment", "gemms"),
    [
        ("gfx942", ("bfloat16", "e2m1"), (16, 32, 256), "b", "b", 1),
        ("gfx950", ("bfloat16", "e2m1"), (20, 40, 128), "b", "", 1),
        ("gfx90a", ("e3m2", "bfloat16"), (32, 16, 96), "a", "", 1),
        ("gfx950", ("bfloat16", "e4m3"), (16, 32, 160), "b", "b", 1),
        ("gfx942", ("float16", "e2m3"), (32, 32, 68), "", "", 1),
        ("gfx950", ("e2m1", "e2m1"), (32, 32, 128), "b", "", 1),
        ("gfx950", ("e4m3", "e2m1"), (32, 32, 128), "a", "", 1),
        ("gfx950", ("float16", "e2m1"), (16, 32, 64), "b", "b", 2),
        ("gfx942", ("bfloat16", "e5m2"), (32, 32, 64), "ab", "", 2),
        ("gfx942", ("e2m1", "e2m1"), (32, 32, 128), "ab", "", 4),
        ("gfx90a", ("e2m3", "e4m3"), (20, 32, 64), "ab", "b", 2),
    ],
)
def test_any_pair_takes_scales_on_either_side(chip, formats, shape, sides, fragment, gemms):
    (m, n, k), iterations = shape, 4
    a, x = operand(formats[0], m, iterations * k, 0)
    b, y = operand(formats[1], n, iterations * k, 1)
    sa, sb = (
        integers((rows, iterations * k // 32), "uint8", 126, 128, rows) if side in sides else None
        for side, rows in zip("ab", (m, n), strict=True)
    )
    kernel, result = run_gemm(chip, formats, a, b, (sa, sb), iterations, fragment)
    x, y = (v if s is None else scaled(v, s) for v, s in ((x, sa), (y, sb)))
    assert_exact(result, x @ y.T)
    assert len(plan_of(kernel)["gemms"]) == gemms


KINDS = {name: kind for name, (bits, kind) in FORMATS.items() if bits != 6} | {
    "e4m3fnuz": ml_dtypes.float8_e4m3fnuz,
    "e5m2fnuz": ml_dtypes.float8_e5m2fnuz,
}


@pytest.mark.parametrize("wide", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("chip", CHIPS[1:])
@pytest.mark.parametrize("name", KINDS)
def test_every_code_is_widened_exactly(name, chip, wide):
    codes = torch.arange(16 if name == "e2m1" else 256).to(torch.uint8)
    b = torch.zeros(len(codes), 16 if name == "e2m1" else 32, dtype=torch.uint8)
    b[torch.arange(len(codes)), codes.long() % b.shape[1]] = codes
    _, result = run_gemm(chip, ("", name), torch.ones(16, 32, dtype=wide), b, (None, None))
    expected = torch.from_numpy(codes.numpy().view(KINDS[name]).astype(np.float32))
    torch.testing.assert_close(result[0], expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("chip", CHIPS[1:])
def test_scales_at_the_ends_of_their_range_cancel_and_255_is_nan(chip):
    (a, x), (b, y) = packed("e2m1", 16, 128, 0), packed("e2m1", 32, 128, 1)
    sa, sb = (torch.full((n, 4), e, dtype=torch.uint8) for n, e in ((16, 254), (32, 0)))
    sa[3, 1], expected = 255, (x @ y.T).float()
    expected[3] = torch.nan
    _, result = run_gemm(chip, ("e2m1", "e2m1"), a, b, (sa, sb))
    torch.testing.assert_close(result, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("chip", CHIPS[1:])
def test_one_sides_scale_of_255_is_nan(chip):
    (a, x), (b, y) = operand("bfloat16", 16, 128, 0), packed("e2m1", 32, 128, 1)
    sb = integers((32, 4), "uint8", 20, 21) + 200 * (torch.arange(32)[:, None] % 2).byte()
    sb[5, 2], expected = 255, (x @ scaled(y, sb).T).float()
    expected[:, 5] = torch.nan
    kernel, result = run_gemm(chip, ("", "e2m1"), a, b, (None, sb))
    torch.testing.assert_close(result, expected, rtol=0, atol=0, equal_nan=True)
    assert ("v_cvt_scalef32_pk_bf16_fp4" in assembly_of(kernel)) == (chip == "gfx950")


def test_scales_on_integers_are_refused():
    a, scales = integers((32, 64), "int8"), integers((32, 2), "uint8", 126, 128)
    with pytest.raises(ValueError, match=r"MX scales are given for i8 × i8.* scale the result"):
        run_gemm("gfx942", ("", ""), a, a, (None, scales))
