"""The backward pass against float64. Kernels are slow to compile, so each serves many sizes."""

import functools
import itertools
import math
import random

import pytest
import torch
from ops_kit import assert_near, gradients, on

from tilelang_mfma import ops
from tilelang_mfma.arch import ARCHS
from tilelang_mfma.ops import backward_tiles
from tilelang_mfma.ops.attention_gradients import attention_gradients
from tilelang_mfma.ops.kernels.backward.arguments import Passes
from tilelang_mfma.ops.kernels.backward.blocks import BackwardSpec
from tilelang_mfma.ops.kernels.variants import Variant

F16, BF16 = torch.float16, torch.bfloat16
FAR = 1 << 29
REACHES = [(FAR, FAR, False), (FAR, 0, True), (209, 0, False), (2, 2, False)]
"""The keys that a query sees behind and ahead of it, and whether the sequences' ends meet."""


def reference(q, k, v, mask=None, sinks=None, *, reach=REACHES[0], scale=None, softcap=None):
    """The result and the log-sum-exp, of (batch, heads, length, head_dim)."""
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    (queries, size), keys = q.shape[2:], k.shape[2]
    logits = q @ k.mT * (scale or size**-0.5)
    logits = softcap * (logits / softcap).tanh() if softcap else logits
    if mask is not None:
        logits = logits + mask if mask.is_floating_point() else logits.masked_fill(~mask, -math.inf)
    ahead = torch.arange(keys) - torch.arange(queries)[:, None] - (keys - queries) * reach[2]
    logits = logits.masked_fill((ahead < -reach[0]) | (ahead > reach[1]), -math.inf)
    sinks = q.new_full(q.shape[1:2], -math.inf) if sinks is None else sinks
    logits = torch.cat([logits, sinks[:, None, None].expand(*q.shape[:3], 1)], -1)
    is_blind = (logits == -math.inf).all(-1, keepdim=True)
    logits = logits.masked_fill(is_blind, 0)
    highest = logits.detach().amax(-1, keepdim=True)
    lse = (logits - highest).logsumexp(-1, keepdim=True) + highest
    weights = logits.softmax(-1).masked_fill(is_blind, 0)
    return weights[..., :-1] @ v, lse.masked_fill(is_blind, -math.inf)[..., 0]


def packed_reference(starts, q, k, v, mask=None, sinks=None, **options):
    results = []
    for rows, keys in zip(*(itertools.pairwise(side.tolist()) for side in starts), strict=True):
        part, length = mask, keys[1] - keys[0]
        if mask is not None:  # One that is too narrow covers the last keys.
            part = mask[:, :, slice(*rows), :length]
            neutral = float(mask.dtype == torch.bool)
            part = torch.nn.functional.pad(part, (length - part.shape[3], 0), value=neutral)
        tensors = q[:, :, slice(*rows)], k[:, :, slice(*keys)], v[:, :, slice(*keys)]
        results.append(reference(*tensors, part, sinks, **options))
    return tuple(torch.cat(side, 2) for side in zip(*results, strict=True))


def inputs(batch, queries, keys, heads, sizes, dtype):
    shapes = (queries, heads[0], sizes[0]), (keys, heads[1], sizes[0]), (keys, heads[1], sizes[1])
    return [torch.randn(batch, *shape).to(dtype).transpose(1, 2) for shape in shapes]


def starts_of(lengths):
    sides = zip(*lengths, strict=True)
    return [torch.tensor([0, *itertools.accumulate(side)]).int() for side in sides]


def both(tensors, mask=None, sinks=None, starts=None, reach=REACHES[0], **options):
    """Our gradients and the right ones. The reference's results stand in for a forward kernel's."""
    is_added = mask is not None and mask.is_floating_point()
    given = *tensors, mask, sinks
    leaves = [
        x if x is None or x.dtype == torch.bool else x.double().requires_grad_() for x in given
    ]
    attend = reference if starts is None else functools.partial(packed_reference, starts)
    out, lse = attend(*leaves, reach=reach, **options)
    dout, dlse = torch.randn(out.shape).to(tensors[0].dtype), torch.randn(lse.shape)
    wanted = [x for x in leaves if x is not None and x.requires_grad]
    right = torch.autograd.grad((out, lse), wanted, (dout.double(), dlse.double()))
    found = attention_gradients(
        *(*tensors, *(starts or (None, None)), mask, sinks),
        *(out.detach().to(dout.dtype), lse.detach().float(), dout, dlse),
        **{"scale": None, "softcap": None, **options},
        **dict(zip(("behind", "ahead", "aligns_ends"), reach, strict=True)),
        head_dim=tensors[0].shape[3],
        deterministic=False,
        mask_needs_grad=is_added,
    )
    return [x for x in found if x is not None], right


def assert_rows_near(found, right, dtype):
    """A row that sees few keys has large gradients, and errors to match."""
    for result, wanted in zip(found, right, strict=True):
        sizes = wanted.square().mean(-1, keepdim=True).maximum(wanted.square().mean()).sqrt() + 1e-3
        eps = 8 * torch.finfo(dtype).eps
        torch.testing.assert_close(result / sizes, wanted / sizes, rtol=eps, atol=eps)


def check(tensors, *arguments, **options):
    assert_rows_near(*both(tensors, *arguments, **options), tensors[0].dtype)


@pytest.fixture
def use(monkeypatch):
    """Takes the largest or the smallest tiles on offer, however small the problem is."""

    def force(extreme, *, atomics, parts=1):
        def choose(problem, _):
            ways = [way for way in backward_tiles._options(problem) if (way[1] is None) == atomics]
            by_keys, by_queries = extreme(ways, key=lambda way: way[0].tile.own)
            return Passes(by_keys.tile, by_queries and by_queries.tile, parts)

        monkeypatch.setattr(backward_tiles, "choose", choose)

    return force


@on("gfx950")
@pytest.mark.parametrize(("sizes", "extreme"), [((128, 128), max), ((40, 64), min)])
def test_two_passes(chip, sizes, extreme, use):
    use(extreme, atomics=False)
    draw = random.Random(chip)
    for reach in REACHES:
        lengths = draw.sample([draw.randint(1, 150), draw.randint(257, 330)], 2)
        check(inputs(1, *lengths, (2, 1), sizes, BF16), reach=reach)


def check_that_a_nan_stays_in_its_sequence(heads, sizes, mask=None):
    tensors = inputs(1, 85, 85, heads, sizes, BF16)
    for x in tensors:
        x[:, :, 20:50] = math.nan
    found, right = both(tensors, mask, starts=starts_of([(20, 20), (30, 30), (35, 35)]))
    assert all(torch.equal(x.isnan(), y.isnan()) for x, y in zip(found[:3], right, strict=False))


@on("gfx942")
@pytest.mark.parametrize(("sizes", "atomics"), [((72, 40), False), ((32, 32), True)])
def test_packed_sequences_in_parts(chip, sizes, atomics, use):
    use(max, atomics=atomics, parts=2)
    starts = starts_of([(0, 5), (270, 163), (1, 70), (7, 0), (0, 0), (40, 33)])
    for reach in REACHES[1::2]:
        check(inputs(1, 318, 271, (4, 1), sizes, BF16), starts=starts, reach=reach)
    check_that_a_nan_stays_in_its_sequence((4, 1), sizes)


@on("gfx950")
def test_a_boolean_mask_with_softcap_and_sinks(chip, use):
    use(min, atomics=True)
    for shape, reach in zip(
        [(2, 4, 70, 135), (2, 1, 1, 135), (1, 1, 70, 135)], REACHES, strict=False
    ):
        mask = torch.rand(shape) < 0.7
        mask[..., 5:6, :] = False
        tensors = inputs(2, 70, 135, (4, 2), (40, 24), F16)
        check(tensors, mask, torch.randn(4), reach=reach, scale=0.5, softcap=3.0)


@on("gfx950")
def test_a_narrow_added_mask_over_packed_sequences(chip):
    starts = starts_of([(70, 90), (3, 0), (20, 37)])
    tensors, mask = inputs(1, 93, 127, (1, 1), (32, 32), BF16), torch.randn(1, 1, 93, 50)
    check(tensors, mask, starts=starts, reach=REACHES[1])
    check_that_a_nan_stays_in_its_sequence((1, 1), (32, 32), mask[:, :, :85])


def with_everything(q, k, v, mask, sinks):
    options = {"is_causal": True, "enable_gqa": True, "softcap": 5.0, "return_lse": True}
    return ops.attention(q, k, v, attn_mask=mask, sinks=sinks, deterministic=False, **options)


def padded(x):
    """As `attention` pads a head, so that one kernel serves."""
    return torch.nn.functional.pad(x, (0, -x.shape[3] % 8)) if x.shape[3] % 8 else x


def everything(mask_shape, queries=70, keys=100):
    mask, sinks = torch.randn(mask_shape).bfloat16(), torch.randn(2).bfloat16()
    return [*inputs(2, queries, keys, (2, 1), (20, 16), BF16), mask, sinks]


@pytest.mark.parametrize("shape", [(2, 2, 70, 100), (2, 70, 100), (2, 1, 1, 100), (70, 100)])
def test_an_added_mask_has_a_gradient_of_its_own_shape(shape):
    expected = functools.partial(reference, reach=(FAR, 0, False), softcap=5.0)
    tensors = everything(shape)
    right = gradients(expected, tensors, torch.float64)
    assert_rows_near(gradients(with_everything, tensors), right, BF16)


@pytest.mark.parametrize("hidden", [torch.finfo(BF16).min, -math.inf])
def test_rows_that_an_added_mask_hides_whole(hidden):
    """With the least finite number their weights are uniform, which their lse cannot tell."""
    *tensors, mask, sinks = everything((2, 1, 70, 100))
    mask[0, :, :40], sinks[0] = hidden, -math.inf
    check([*map(padded, tensors)], mask, sinks, softcap=5.0)


def test_sinks_with_no_keys():
    *tensors, sinks = everything((70, 0), keys=0)
    with_everything(*tensors, sinks.requires_grad_())[1].sum().backward()
    assert sinks.grad.tolist() == [2 * 70] * 2


def test_opcheck_and_compile():
    tensors = everything((1, 2, 40, 9), 40, 9)
    compiled = torch.compile(with_everything, fullgraph=True, dynamic=True, backend="aot_eager")
    assert all(map(torch.equal, gradients(compiled, tensors), gradients(with_everything, tensors)))

    q, k, v = map(padded, tensors[:3])
    out, lse = with_everything(q, k, v, *tensors[3:])
    arguments = q, k, v, None, None, *tensors[3:], out, lse, out, lse, None, 24, FAR, 0, False, 5.0
    found = torch.library.opcheck(
        torch.ops.tilelang_mfma.attention_backward, (*arguments, False, True)
    )
    assert set(found.values()) == {"SUCCESS"}


@on("gfx90a")
@pytest.mark.parametrize(("size", "scale"), [(1, None), (1e5, None), (5e17, 3.0), (5e17, 1e-3)])
def test_huge_scores_leave_gradients_finite(chip, size, scale, use):
    use(min, atomics=False)
    q, k, v = inputs(1, 100, 100, (1, 1), (256, 16), BF16)
    found, right = both([q * size, k * size, v], reach=REACHES[1], scale=scale)
    assert all(x.isfinite().all() for x in found)
    for result, wanted in zip(found, right if size == 1 else (), strict=False):
        assert_near(result, wanted, 4)


@on("gfx90a")
def test_rounding_keeps_any_nan(chip, use):
    use(min, atomics=False)
    q, k, v = inputs(1, 9, 9, (1, 1), (256, 16), BF16)
    out, lse = reference(q, k, v)
    dlse = torch.full(lse.shape, 0x7FFFFFFF, dtype=torch.int32).view(torch.float32)
    arguments = None, None, None, None, out, lse.float(), out, dlse, None, 256, FAR, FAR, False
    dq, dk, *_ = torch.ops.tilelang_mfma.attention_backward(q, k, v, *arguments, None, True, False)
    assert dq.isnan().all() and dk.isnan().all()


@pytest.mark.parametrize("asked", [False, True])
@pytest.mark.parametrize("by_torch", [False, True])
def test_either_way_of_asking_for_determinism_rules_out_atomics(asked, by_torch, monkeypatch):
    def choose(_, may_use_atomics):
        raise LookupError(may_use_atomics)

    monkeypatch.setattr(backward_tiles, "choose", choose)
    q, k, v, mask, sinks = (x.requires_grad_() for x in everything((40, 9), 40, 9))
    options = {"attn_mask": mask, "sinks": sinks, "softcap": 5.0, "enable_gqa": True}
    out = ops.attention(q, k, v, deterministic=asked, **options)
    torch.use_deterministic_algorithms(by_torch)
    try:
        with pytest.raises(LookupError, match=str(not (asked or by_torch))):
            out.sum().backward()
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("chip", ["gfx942", "gfx950"])
def test_the_choice_fills_the_chip(chip):
    def chosen(sequences, queries, keys, may_use_atomics=False, mask=None):
        spec = BackwardSpec("bfloat16", 48, 2, 128, 128, False, (0, 0, 0), False)
        sizes = sequences, queries, keys, FAR, FAR
        problem = backward_tiles.BackwardCall(ARCHS[chip], spec, Variant(mask), *sizes)
        return backward_tiles.choose(problem, may_use_atomics)

    short, few, many = chosen(1, 128, 128), chosen(1, 4096, 4096), chosen(256, 4096, 4096)
    assert short.by_keys.own < few.by_keys.own == many.by_keys.own
    assert few.parts > many.parts == 1
    assert chosen(1, 16, 16384, True).by_queries is None
    assert chosen(1, 16, 16384).by_queries and chosen(1, 16, 16384, True, "float32").by_queries
