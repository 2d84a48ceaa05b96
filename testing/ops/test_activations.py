"""`ops.quantize`, and `linear` on what it gives."""

import functools

import pytest
import torch
from gemm_kit import CHIPS
from ops_kit import WEIGHTS, assert_near, awq, dense, gptq, gradients, int8, mxfp4, on, quantized

from tilelang_mfma import ops
from tilelang_mfma.ops.launching import call_of
from tilelang_mfma.runtime import executable_of


def is_fnuz(x):
    return ops.launching.arch_for(x).name == "gfx942"


def spread_out(*shape, dtype=torch.bfloat16):
    """Numbers whose size changes from row to row, and along a row."""
    sizes = 2.0 ** (torch.randint(-3, 3, (*shape[:-1], 1)) + torch.arange(shape[-1]) // 50 % 4)
    return (torch.randn(shape) * sizes / 8).to(dtype)


@pytest.mark.filterwarnings("ignore:gfx942 cannot multiply")
@on(*CHIPS[1:])
@pytest.mark.parametrize("format", WEIGHTS)
def test_linear_in_each_format(chip, format):
    x, (weight, matrix) = spread_out(2, 9, 416), WEIGHTS[format]((200, 416))
    bias, rounded = dense((200,))[0], quantized(x, format, is_fnuz(x))
    given = ops.quantize(x, format)
    assert (given.shape, given.dtype, given.format) == (x.shape, x.dtype, format)
    assert torch.equal(given.dequantize(torch.float64), rounded)
    assert_near(ops.linear(given, weight, bias), rounded @ matrix.T + bias.double())


@on("gfx950")
@pytest.mark.parametrize(
    ("format", "instruction"),
    [("fp8", "f8f6f4"), ("fp8_block", "f8f6f4"), ("int8", "x64_i8"), ("mxfp4", "mfma_scale")],
)
def test_the_narrow_instruction_is_used(chip, format, instruction):
    if is_fnuz(torch.empty(0)):
        pytest.skip("operators take the chip of the GPU at hand")
    x, weight = ops.quantize(spread_out(18, 416), format), WEIGHTS[format]((200, 416))[0]
    kernel, _ = call_of(ops.linear, [x, weight, dense((200,))[0]])
    mfmas = [line for line in executable_of(kernel).build.assembly.splitlines() if "v_mfma" in line]
    assert mfmas and all(instruction in line for line in mfmas)


PAIRS = [
    ("gfx942", "fp8", "fp8_block", 331),
    ("gfx950", "fp8_block", "fp8", 131),
    ("gfx950", "mxfp8", "mxfp4", 288),
    ("gfx950", "fp8_block", "mxfp4", 288),
    ("gfx942", "int8", functools.partial(awq, group=32), 160),
    ("gfx950", "int8", functools.partial(int8, group=64), 200),
    ("gfx950", "mxfp4", dense, 77),
    ("gfx90a", "int8", "int8", 4200),
    ("gfx90a", "fp8", "fp8", 9),
]


@pytest.mark.usefixtures("as_chip")
@pytest.mark.parametrize(("chip", "format", "kind", "k"), PAIRS)
def test_any_activations_go_with_any_weight(chip, format, kind, k):
    dtype = torch.bfloat16 if kind is dense else torch.float16
    x, (weight, matrix) = (
        spread_out(5, 2 * k, dtype=dtype)[:, ::2],
        WEIGHTS.get(kind, kind)((24, k)),
    )
    expected = quantized(x, format, is_fnuz(x)) @ matrix.T
    assert_near(ops.linear(ops.quantize(x, format), weight), expected)


def test_a_weight_in_act_order_takes_them_widened():
    x, (weight, matrix) = spread_out(5, 416), gptq((40, 416), act_order=True)
    expected = quantized(x, "mxfp4", False) @ matrix.T
    assert_near(ops.linear(ops.quantize(x, "mxfp4"), weight), expected)


@on("gfx950")
@pytest.mark.parametrize("format", WEIGHTS)
def test_zeros_extremes_and_nans(chip, format):
    x = spread_out(6, 416)
    x[0], x[1], x[2], x[3, 7], x[4, 400] = (
        0,
        x[1] * 2.0**120,
        x[2] * 2.0**-120,
        torch.nan,
        torch.inf,
    )
    values = ops.quantize(x, format).dequantize(torch.float64)
    finite = [0, 1, 2, 5]
    assert torch.equal(values[finite], quantized(x[finite], format, False))
    assert values[3, 7].isnan() and values[4, 400].isnan()


def test_gradients_pass_straight_through():
    (x, _), (w, wide), (weight, matrix) = dense((5, 96)), dense((32, 96)), mxfp4((32, 96))
    rounded = quantized(x, "mxfp4", False)
    expected = gradients(lambda x, w: x @ w.T, [rounded, wide])
    ours = gradients(lambda x, w: ops.linear(ops.quantize(x, "mxfp4"), w), [x, w])
    for result, right in zip(ours, expected, strict=True):
        assert_near(result, right)
    dx = gradients(lambda x: ops.linear(ops.quantize(x, "mxfp4"), weight), [x])[1]
    assert_near(dx, gradients(lambda x: x @ matrix.T, [rounded])[1])


@pytest.mark.parametrize("format", WEIGHTS)
@pytest.mark.parametrize("shape", [(0, 32), (2, 0, 32), (3, 0)])
def test_empty_sizes(format, shape):
    x, w = torch.ones(shape).half(), torch.ones(4, shape[-1]).half()
    assert ops.quantize(x, format).dequantize().shape == shape
    assert torch.equal(ops.linear(ops.quantize(x, format), w), x @ w.T)


def test_a_wrong_argument_is_named():
    with pytest.raises(ValueError, match="format is 'fp4': use one of 'fp8', 'int8'"):
        ops.quantize(dense((2, 32))[0], "fp4")
    with pytest.raises(ValueError, match=r"x has dtype torch\.float32"):
        ops.quantize(torch.ones(2, 32), "fp8")
    with pytest.raises(TypeError, match="x is a QuantizedActivation"):
        ops.quantize(ops.quantize(torch.ones(0, 32).half(), "fp8"), "fp8")
