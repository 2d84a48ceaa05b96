import functools
import json
from dataclasses import replace

import pytest
import torch
from gemm_kit import CHIPS
from ops_kit import (
    WEIGHTS,
    assert_near,
    awq,
    dense,
    fp8,
    fp8_by_channel,
    gptq,
    gradients,
    int8,
    mxfp4,
    mxfp8,
    on,
)
from torch.nn.functional import linear as reference

import tilelang_mfma
from tilelang_mfma import ops
from tilelang_mfma.arch import ARCHS
from tilelang_mfma.ops import launching, tiles
from tilelang_mfma.ops.kernels.operands import Activations, Weights
from tilelang_mfma.runtime import targets

F16, BF16 = torch.float16, torch.bfloat16


@on(*CHIPS)
@pytest.mark.parametrize(
    ("m", "n", "k", "dtype"), [(3, 37, 1001, F16), (150, 200, 72, BF16), (70, 1, 3, F16)]
)
def test_result_and_gradients(chip, m, n, k, dtype):
    tensors = [torch.randn(shape).to(dtype) for shape in ((m, k), (n, k), (n,))]
    expected = gradients(reference, tensors, torch.float64)
    for ours, right in zip(gradients(ops.linear, tensors), expected, strict=True):
        assert_near(ours, right)


def force(monkeypatch, m, n, split_k):
    """Has `linear` take the tile with these sides that a large weight of its kind is offered."""

    def listed(arch, x, w, rows):
        offered = tiles.Gemm.of(arch, replace(x, k=8192), replace(w, n=8192, k=8192)).tiles()
        return next(t for t in offered if (t.m, t.n, t.split_k) == (m, n, split_k))

    monkeypatch.setattr(tiles, "for_linear", listed)


@on(*CHIPS[1:])
@pytest.mark.parametrize("tile", [(256, 256, 1), (80, 160, 4), (12, 24, 1), (4, 8, 2)])
def test_tiles_that_only_larger_shapes_get(chip, tile, monkeypatch):
    (x, _), (w, _), (bias, _) = dense((tile[0] + 3, 1400)), dense((tile[1] + 6, 1400)), dense((1,))
    force(monkeypatch, *tile)
    assert_near(ops.linear(x, w, bias), reference(x.double(), w.double(), bias.double()))


@on("gfx950")
def test_views(chip):
    x, w, bias = dense((2, 5, 80))[0], dense((48, 81))[0], dense((48,))[0]
    for inputs in [
        (x[..., ::2], w[:24, 1:41], bias[::2]),
        (x.transpose(0, 1)[..., :40], w[:40, :24].T, None),
        (x[0, 0, :40], w[::2, :80:2], None),
        (x[:1, :1, :40].expand(3, 2, -1), w[:1, :40].expand(24, -1), None),
        (x[..., :40], w[0, :40], None),
    ]:
        expected = reference(*(t if t is None else t.double() for t in inputs))
        assert_near(ops.linear(*inputs), expected)


@pytest.mark.parametrize("sizes", [(0, 8, 16), (4, 0, 16), (4, 8, 0)])
def test_empty_sizes(sizes):
    m, n, k = sizes
    tensors = [torch.randn(shape).half() for shape in ((m, k), (n, k), (n,))]
    expected = gradients(reference, tensors, torch.float64)
    for ours, right in zip(gradients(ops.linear, tensors), expected, strict=True):
        assert_near(ours, right)


def test_second_derivatives():
    def penalty(linear, x, w):
        return torch.autograd.grad(linear(x, w).square().sum() / 8, (x, w), create_graph=True)

    tensors = dense((16, 16), F16)[0], dense((16, 16), F16)[0]
    expected = gradients(functools.partial(penalty, reference), tensors, torch.float64)
    ours = gradients(functools.partial(penalty, ops.linear), tensors)
    for result, right in zip(ours, expected, strict=True):
        assert_near(result, right, 4)


QUANTIZED = {
    "awq": (awq, (72, 384), F16),
    "awq in groups of 32": (functools.partial(awq, group=32), (64, 160), BF16),
    "awq in one group": (functools.partial(awq, group=200), (8, 200), F16),
    "gptq in act order": (functools.partial(gptq, act_order=True), (40, 328), BF16),
    "gptq v2": (functools.partial(gptq, group=256, version="gptq_v2"), (136, 1024), F16),
    "fp8": (fp8, (200, 650), BF16),
    "fp8 by f16": (fp8, (24, 256), F16),
    "fp8 by channel": (fp8_by_channel, (40, 333), BF16),
    "int8": (int8, (37, 200), F16),
    "int8 with zero points": (functools.partial(int8, group=128), (24, 328), BF16),
    "mxfp8": (mxfp8, (40, 416), BF16),
    "mxfp4": (mxfp4, (70, 736), BF16),
    "mxfp4 by f16": (mxfp4, (16, 96), F16),
}


@on(*CHIPS[1:])
@pytest.mark.parametrize("kind", QUANTIZED)
def test_quantized_weights(chip, kind):
    make, shape, dtype = QUANTIZED[kind]
    (weight, matrix), (bias, wide_bias) = make(shape), dense(shape[:1], dtype)
    assert torch.equal(weight.dequantize(torch.float64), matrix)
    x, wide = dense((5 if "gptq" in kind else 19, shape[1]), dtype)
    assert_near(ops.linear(x, weight, bias), reference(wide, matrix, wide_bias))


@on(*CHIPS[1:])
@pytest.mark.parametrize("make", [awq, fp8, mxfp4])
def test_quantized_weights_on_the_largest_tile(chip, make, monkeypatch):
    (weight, matrix), (x, wide) = make((264, 640)), dense((130, 640))
    force(monkeypatch, 128, 128, 1)
    assert_near(ops.linear(x, weight), wide @ matrix.T)


@pytest.mark.usefixtures("as_chip")
@pytest.mark.parametrize(
    ("chip", "format", "tile"),
    [
        ("gfx950", "fp8", (256, 192, 1)),
        ("gfx950", "int8", (80, 48, 2)),
        ("gfx950", "fp8_block", (96, 160, 1)),
        ("gfx950", "fp8_block", (64, 32, 2)),
        ("gfx950", "mxfp8", (48, 16, 1)),
        ("gfx950", "mxfp4", (256, 256, 1)),
        ("gfx950", "mxfp4", (16, 16, 2)),
        ("gfx942", "fp8_block", (128, 128, 1)),
        ("gfx942", "int8", (16, 32, 4)),
    ],
)
def test_narrow_tiles_that_only_larger_shapes_get(chip, format, tile, monkeypatch):
    weight, matrix = WEIGHTS[format]((tile[1] + 130, 2336))
    x = ops.quantize(dense((tile[0] + 3, 2336))[0], format)
    force(monkeypatch, *tile)
    assert_near(ops.linear(x, weight), x.dequantize(torch.float64) @ matrix.T)


def test_gradient_through_a_quantized_weight():
    (weight, matrix), (x, _) = gptq((40, 328), act_order=True), dense((5, 328))
    expected = gradients(lambda x: x @ matrix.T, [x], torch.float64)
    assert_near(gradients(lambda x: ops.linear(x, weight), [x])[1], expected[1], 2)


def zeros(*shape, dtype=torch.int32):
    return torch.zeros(shape, dtype=torch.uint8).to(dtype)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.linear(torch.ones(2, 8), torch.ones(4, 8)), "x has dtype torch.float32"),
        (lambda: ops.linear(dense((2, 8))[0], dense((4, 9))[0]), r"weight has shape \(4, 9\)"),
        (lambda: ops.linear(dense((2, 8))[0], awq((8, 128))[0]), r"weight has shape \(8, 128\)"),
        (lambda: ops.linear(*[dense((2, 8))[0]] * 3), r"bias has shape \(2, 8\): pass \(2\)"),
        (lambda: ops.linear(dense((2, 8))[0], dense((4, 8))[0].to("meta")), "weight is on meta"),
        (lambda: ops.load_awq(zeros(128, 1), zeros(1, 1), zeros(1, 9, dtype=F16)), "scales has sh"),
        (lambda: ops.load_awq(zeros(32, 1), zeros(2, 1), zeros(2, 8, dtype=F16)), "groups of 16"),
        (lambda: ops.load_gptq(zeros(16, 8), zeros(1, 2), zeros(1, 8, dtype=F16)), "qzeros has sh"),
        (
            lambda: ops.load_gptq(zeros(8, 8), zeros(2, 1), zeros(2, 8, dtype=F16), zeros(64)),
            "g_idx does not deal 64 columns",
        ),
        (lambda: ops.load_fp8(zeros(4, 4, dtype=F16), zeros(1, 1)), "weight has dtype"),
        (
            lambda: ops.load_fp8(zeros(130, 4, dtype=torch.float8_e4m3fn), torch.ones(1, 2)),
            r"weight_scale_inv has shape \(1, 2\): pass \(2, 1\)",
        ),
        (
            lambda: ops.load_mxfp4(zeros(4, 32, dtype=torch.uint8), zeros(4, 1, dtype=torch.uint8)),
            r"blocks has shape \(4, 32\): pass \(4, 16\)",
        ),
    ],
)
def test_a_wrong_tensor_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("chip_name", CHIPS)
@pytest.mark.parametrize("shape", [(64, 7168), (5120, 3200), (50016, 6144), (1, 1)])
def test_a_few_tiles_serve_all_row_counts(chip_name, shape):
    x, w = (
        Activations(shape[1], "bfloat16", 0, "bfloat16"),
        Weights(shape[1], "bfloat16", 0, 1, shape[0]),
    )
    chosen = {tiles.for_linear(ARCHS[chip_name], x, w, rows) for rows in range(1, 4097, 13)}
    assert len(chosen) <= 8 and (len(chosen) > 2 or shape == (1, 1))


def test_report_explains_the_call_and_leaves_tilelang_disabled():
    x, w = dense((3, 256))[0], dense((64, 256))[0]
    tilelang_mfma.disable()
    facts = json.loads(tilelang_mfma.report(ops.linear, inputs=[x, w]).json())
    assert facts["name"] == "linear" and facts["microseconds"] > 0
    assert facts["kernels"][0]["sample"]["faults"] == []
    assert_near(ops.linear(x, w[:16]), x.double() @ w[:16].double().T)
    assert tilelang_mfma.seams.backend.enabled_chip() is None
    with pytest.raises(ValueError, match="give inputs"):
        tilelang_mfma.report(ops.linear)
    with pytest.raises(ValueError, match="launches nothing"):
        tilelang_mfma.report(ops.linear, inputs=[x[:0], w])


def test_beside_a_gpu_that_we_do_not_serve(monkeypatch):
    monkeypatch.setattr(targets, "local_chips", lambda: ("gfx1100",))
    monkeypatch.setattr(launching, "compiled", launching.compiled.__wrapped__)
    (weight, matrix), (x, wide) = fp8((24, 256)), dense((19, 256), F16)
    assert_near(ops.linear(x, weight), wide @ matrix.T)
