"""Each operator under `opcheck` and `torch.compile`, and in a graph's capture."""

import functools
import json
import math

import pytest
import torch
from ops_kit import awq, dense, fp8, mxfp4
from torch.utils._python_dispatch import TorchDispatchMode

import tilelang_mfma
from tilelang_mfma import ops
from tilelang_mfma.ops import launching


def numbers(*shape, grad=False):
    return dense(shape)[0].requires_grad_(grad)


def pages(rows):
    return torch.arange(2 * rows).view(rows, 2).int(), torch.full((rows,), 11).int()


def routes(rows):
    return torch.arange(2 * rows).view(rows, 2) % 3, torch.rand(rows, 2)


@functools.cache
def loaded(make, *shape):
    return make(shape)[0]


def steps(*shape):
    return torch.linspace(-1, 1, math.prod(shape)).view(shape).bfloat16()


def values(result):
    return result if isinstance(result, torch.Tensor) else result.dequantize()


CASES = {
    "linear": (
        ops.linear,
        lambda rows: (
            numbers(rows, 40, grad=True),
            *(numbers(*s, grad=True) for s in [(24, 40), (24,)]),
        ),
    ),
    "quantized": (ops.linear, lambda rows: (numbers(rows, 128, grad=True), loaded(awq, 24, 128))),
    "quantize": (
        functools.partial(ops.quantize, format="mxfp4"),
        lambda rows: [numbers(rows, 128)],
    ),
    "linear_in_fp8": (
        ops.linear,
        lambda rows: (ops.quantize(numbers(rows, 128), "fp8_block"), loaded(fp8, 24, 128)),
    ),
    "attention": (
        functools.partial(ops.attention, is_causal=True),
        lambda rows: [numbers(2, rows, 2, 16).transpose(1, 2).requires_grad_() for _ in range(3)],
    ),
    "paged_attention": (
        functools.partial(ops.paged_attention, window=7, softcap=2.0, sinks=steps(2).float()),
        lambda rows: (numbers(rows, 3, 2, 16), *numbers(2, 12, 8, 2, 16), *pages(rows)),
    ),
    "mla_decode": (
        functools.partial(ops.mla_decode, scale=0.1, value_size=32),
        lambda rows: (numbers(rows, 8, 48), numbers(12, 8, 48), *pages(rows)),
    ),
    "moe": (
        functools.partial(ops.moe, gate_bias=steps(3, 16), down_bias=steps(3, 16), limit=1.0),
        lambda rows: (numbers(rows, 16, grad=True), *numbers(3, 3, 16, 16), *routes(rows)),
    ),
    "moe_in_mxfp4": (
        ops.moe,
        lambda rows: (
            ops.quantize(numbers(rows, 32), "mxfp4"),
            *[loaded(mxfp4, 3, 32, 32)] * 3,
            *routes(rows),
        ),
    ),
    "chunk_kkt": (ops.chunk_kkt, lambda rows: (numbers(1, rows, 1, 16), torch.rand(1, rows, 2))),
}


def cases(*names):
    return pytest.mark.parametrize(("operator", "inputs"), [CASES[n] for n in names], ids=names)


each = cases(*CASES)


class Calls(TorchDispatchMode):
    """Notes the calls of our own operators."""

    def __init__(self):
        super().__init__()
        self.found = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.found += [(function, args)] * (function.namespace == "tilelang_mfma")
        return function(*args, **kwargs or {})


@each
def test_opcheck(operator, inputs):
    given = inputs(4)
    with Calls() as calls:
        if (result := values(operator(*given))).requires_grad:
            result.backward(torch.ones_like(result))
    assert calls.found
    for function, args in dict(reversed(calls.found)).items():
        is_forward = "backward" not in str(function)
        leaves = [
            x.detach().requires_grad_(is_forward and x.requires_grad)
            if isinstance(x, torch.Tensor)
            else x
            for x in args
        ]
        assert set(torch.library.opcheck(function, tuple(leaves)).values()) == {"SUCCESS"}


@each
def test_one_compiled_graph_serves_any_rows(operator, inputs):
    torch.compiler.reset()
    compiled = torch.compile(operator, fullgraph=True, dynamic=True, backend="aot_eager")
    with torch._dynamo.config.patch(error_on_recompile=True):
        for rows in (5, 6):
            given = inputs(rows)
            assert torch.equal(values(compiled(*given)), values(operator(*given)))


@cases("linear_in_fp8", "attention", "paged_attention", "moe", "chunk_kkt")
def test_report(operator, inputs):
    facts = json.loads(tilelang_mfma.report(operator, inputs=inputs(4)).json())
    assert facts["microseconds"] > 0
    assert all(kernel["sample"]["faults"] == [] for kernel in facts["kernels"])


@cases("quantize", "linear_in_fp8", "attention", "paged_attention", "moe", "chunk_kkt")
@torch.no_grad()
def test_cold_and_warm_calls_on_a_gpu_never_wait(operator, inputs, request, monkeypatch):
    first, second = inputs(4), inputs(4)
    expected = [values(operator(*given)) for given in (first, second)]
    gpu = request.getfixturevalue("gpu")
    monkeypatch.setattr(launching, "compiled", functools.cache(launching.compiled.__wrapped__))
    assert torch.equal(values(operator(*first)), expected[0]) and gpu.hip.launches
    with gpu.capture() as launches:
        operator(*first)
    assert launches
    monkeypatch.setattr(launching, "arch_for", None)  # Only a call as written launches with it.
    assert torch.equal(values(operator(*second)), expected[1])
