import functools

import pytest
import torch
import torch.nn.functional as F
from ops_kit import WEIGHTS, assert_near, awq, dense, fp8, gptq, gradients, mxfp4, quantized

from tilelang_mfma import ops

NAMES = "gate", "up", "down"
ACTIVATIONS = {
    "silu": lambda gate, up: F.silu(gate) * up,
    "gelu": lambda gate, up: F.gelu(gate) * up,
    "gelu_tanh": lambda gate, up: F.gelu(gate, approximate="tanh") * up,
    "swiglu_oai": lambda gate, up: gate * torch.sigmoid(1.702 * gate) * (up + 1),
}


def reference(x, gate, up, down, ids, shares, biases=(0, 0, 0), hidden=ACTIVATIONS["silu"]):
    gated, raised = (torch.einsum("tk,enk->ten", x, w) for w in (gate, up))
    values = hidden(gated + biases[0], raised + biases[1])
    every = torch.einsum("tek,enk->ten", values, down) + biases[2]
    chosen = ids[..., None] == torch.arange(len(gate))
    return torch.einsum("tce,tc,ten->tn", chosen.double(), shares.double(), every)


def experts_of(make, experts, inner, outer):
    shapes = (experts, inner, outer), (experts, inner, outer), (experts, outer, inner)
    return zip(*map(make, shapes), strict=True)


def routes(tokens, experts):
    ids = torch.randint(-1, experts, (tokens, 2))
    ids[0, 0] = experts - 1
    return ids, torch.rand(tokens, 2)


@pytest.mark.usefixtures("as_chip")
@pytest.mark.parametrize(
    ("chip", "make", "tokens", "experts", "inner", "outer"),
    [
        ("gfx950", dense, 7, 5, 70, 200),
        ("gfx942", dense, 170, 2, 72, 136),
        ("gfx942", awq, 19, 3, 128, 256),
        ("gfx950", functools.partial(gptq, act_order=True), 17, 2, 72, 136),
        ("gfx942", fp8, 40, 3, 130, 140),
        ("gfx950", mxfp4, 1, 6, 96, 160),
    ],
)
def test_moe(chip, make, tokens, experts, inner, outer):
    weights, matrices = experts_of(make, experts, inner, outer)
    (ids, shares), x = routes(tokens, experts), torch.randn(tokens, outer).bfloat16()
    expected = reference(x.double(), *matrices, ids, shares)
    assert_near(ops.moe(x, *weights, ids, shares), expected, 3)


@pytest.mark.usefixtures("as_chip")
@pytest.mark.parametrize(
    ("chip", "format", "tokens"),
    [
        ("gfx942", "fp8_block", 31),
        ("gfx942", "int8", 5),
        ("gfx942", "mxfp4", 3),
        ("gfx950", "fp8", 20),
        ("gfx950", "fp8_block", 150),
        ("gfx950", "mxfp8", 5),
        ("gfx950", "mxfp4", 330),
    ],
)
def test_quantized_activations(chip, format, tokens):
    weights, matrices = experts_of(WEIGHTS[format], 3, 160, 288)
    (ids, shares), x = routes(tokens, 3), torch.randn(tokens, 288).bfloat16()
    is_fnuz = ops.launching.arch_for(x).name == "gfx942"

    def hidden(gate, up):
        values = F.silu(gate) * up
        stretches = values.split(128, -1)
        return torch.cat([quantized(stretch, format, is_fnuz) for stretch in stretches], -1)

    expected = reference(quantized(x, format, is_fnuz), *matrices, ids, shares, hidden=hidden)
    result = ops.moe(ops.quantize(x, format), *weights, ids, shares)
    # A hidden value on the edge between two codes may go either way.
    assert (result.double() - expected).norm() < 0.004 * expected.norm()


@pytest.mark.usefixtures("as_chip")
@pytest.mark.parametrize(
    ("chip", "activation", "limit", "make"),
    [
        ("gfx942", "swiglu_oai", 0.75, dense),
        ("gfx950", "gelu", None, dense),
        ("gfx942", "gelu_tanh", None, dense),
        ("gfx950", "silu", 1.0, mxfp4),
    ],
)
def test_biases_activations_and_gradients(chip, activation, limit, make):
    weights, matrices = experts_of(make, 3, 96, 160 if make is mxfp4 else 41)
    features = weights[0].shape[-1]
    biases = {
        f"{name}_bias": dense((3, w.shape[1]))[0] for name, w in zip(NAMES, weights, strict=True)
    }
    (ids, shares), x = routes(21, 3), torch.randn(21, features).bfloat16()

    def hidden(gate, up):
        clamped = (gate.clamp(max=limit), up.clamp(-limit, limit)) if limit else (gate, up)
        return ACTIVATIONS[activation](*clamped)

    def right(x, shares):
        return reference(x, *matrices, ids, shares, [b.double() for b in biases.values()], hidden)

    def ours(x, shares):
        return ops.moe(x, *weights, ids, shares, **biases, activation=activation, limit=limit)

    expected = gradients(right, [x, shares], torch.float64)
    for result, exact in zip(gradients(ours, [x, shares]), expected, strict=True):
        assert_near(result, exact, 3, torch.bfloat16)


def test_many_slots_are_sorted_by_many_workgroups():
    weights, matrices = experts_of(dense, 70, 16, 16)
    ids, shares = torch.randint(-400, 70, (1100, 8)).int(), torch.rand(1100, 8)
    ids[::4, 0], x = 3, torch.randn(1100, 16).bfloat16()
    assert_near(ops.moe(x, *weights, ids, shares), reference(x.double(), *matrices, ids, shares), 3)


def test_a_gradient_of_the_weights_is_refused():
    x, w, shares = dense((0, 8))[0], dense((2, 8, 8))[0].requires_grad_(), torch.ones(0, 1)
    with pytest.raises(NotImplementedError, match="no derivative for its weights"):
        ops.moe(x, w, w, w, shares.long(), shares).sum().backward()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"activation": "relu"}, "activation is 'relu': use one of 'silu'"),
        ({"limit": 0}, "limit is 0: give a positive number"),
        ({"alpha": float("nan")}, "alpha is nan"),
        ({"up_bias": torch.ones(8).bfloat16()}, r"up_bias has shape \(8,\): pass \(2, 8\)"),
    ],
)
def test_a_wrong_option_is_named(options, message):
    x, w, shares = dense((1, 8))[0], dense((2, 8, 8))[0], torch.ones(1, 1)
    with pytest.raises(ValueError, match=message):
        ops.moe(x, w, w, w, shares.long(), shares, **options)


def test_gate_and_up_may_be_halves_of_one_tensor():
    (fused, wide), (down, wide_down) = (
        dense((3, 64, 40), torch.half),
        dense((3, 40, 32), torch.half),
    )
    x, shares = torch.randn(2, 3, 40).half(), torch.rand(2, 3, 1).half()
    ids = torch.tensor([0, 2, 2, 1 << 32, 3, 0]).view(2, 3, 1)
    flat = x.double().flatten(0, 1), *wide.chunk(2, 1), wide_down, ids.view(6, 1), shares.view(6, 1)
    result = ops.moe(x, *fused.chunk(2, 1), down, ids, shares)
    assert_near(result, reference(*flat).view(2, 3, 40), 3)


@pytest.mark.parametrize(("tokens", "top_k"), [(0, 2), (3, 0)])
def test_empty_sizes(tokens, top_k):
    x, w, shares = dense((tokens, 8))[0], dense((2, 8, 8))[0], torch.ones(tokens, top_k)
    assert torch.equal(ops.moe(x, w, w, w, shares.long(), shares), torch.zeros_like(x))


def test_a_wrong_weight_is_named():
    x, w, shares = dense((1, 8))[0], dense((2, 16, 8))[0], torch.ones(1, 1)
    with pytest.raises(
        ValueError, match=r"down has shape \(2, 16, 8\): pass \(2, out_features, 16"
    ):
        ops.moe(x, w, w, w, shares.long(), shares)
