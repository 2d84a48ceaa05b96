import functools
import itertools
import math

import pytest
import torch
from kernels import CHIPS
from ops_kit import assert_near, gradients, on
from torch.nn.functional import scaled_dot_product_attention as sdpa

from tilelang_mfma import ops

F16, BF16 = torch.float16, torch.bfloat16


def reference(q, k, v, is_causal=False, scale=None, window=None, align_ends=False, **_):
    """The result and the log-sum-exp, which is 0 here for a query that sees nothing."""
    k, v = (x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    queries, keys = q.shape[-2], k.shape[-2]
    ahead = torch.arange(keys) - torch.arange(queries)[:, None] - (keys - queries) * align_ends
    seen = (ahead.abs() < (window or math.inf)) & ((ahead <= 0) | (not is_causal))
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    some = seen.any(-1, keepdim=True)
    scores = scores.masked_fill(~seen & some, -math.inf)
    return (scores.softmax(-1) * some) @ v, scores.logsumexp(-1).masked_fill(~some[:, 0], 0)


def ours(q, k, v, **options):
    out, lse = ops.attention(q, k, v, return_lse=True, enable_gqa=True, **options)
    return out, lse.masked_fill(lse == -math.inf, 0)


def check(function, expected, tensors):
    right = gradients(expected, tensors, torch.float64)
    for result, wanted in zip(gradients(function, tensors), right, strict=True):
        assert_near(result, wanted, 4, tensors[0].dtype)


@on(*CHIPS)
def test_masks_and_gradients(chip):
    for queries, keys, options in [
        (135, 200, {}),
        (200, 135, {"is_causal": True, "align_ends": True}),
        (260, 270, {"is_causal": True, "window": 210, "scale": -0.2}),
        (140, 60, {"window": 3}),
    ]:
        shapes = (1, queries, 2, 40), (1, keys, 1, 40), (1, keys, 1, 24)
        tensors = [torch.randn(shape).half().transpose(1, 2) for shape in shapes]
        check(functools.partial(ours, **options), functools.partial(reference, **options), tensors)


@on(*CHIPS)
def test_packed_sequences_of_any_lengths(chip):
    lengths = [(0, 5), (130, 131), (1, 70), (7, 0), (0, 0), (40, 33)]
    starts = [torch.tensor([0, *itertools.accumulate(side)]) for side in zip(*lengths, strict=True)]
    options = {"is_causal": True, "align_ends": True}

    def each(q, k, v):
        splits = (x.split(starts[i > 0].diff().tolist()) for i, x in enumerate((q, k, v)))
        results = [
            reference(*(x.transpose(0, 1) for x in one), **options)
            for one in zip(*splits, strict=True)
        ]
        return tuple(torch.cat(side, 1).transpose(0, 1) for side in zip(*results, strict=True))

    tensors = [torch.randn(int(starts[i > 0][-1]), 1, 128).bfloat16() for i in range(3)]
    packed = functools.partial(ours, cu_seqlens_q=starts[0], cu_seqlens_k=starts[1], **options)
    check(packed, each, tensors)


def test_a_nan_stays_in_its_sequence():
    tensors = [torch.randn(90, 1, 128).bfloat16() for _ in range(3)]
    for x in tensors:
        x[20:50] = math.nan
    attend = functools.partial(ops.attention, cu_seqlens_q=torch.tensor([0, 20, 50, 85]))
    for result in gradients(attend, tensors):
        assert result[:20].isfinite().all() and result[50:].isfinite().all()
        assert result[20:50].isnan().all() and not result[85:].any()


@on(*CHIPS[1:])
def test_the_largest_heads(chip):
    tensors = [torch.randn(1, 1, length, 256).bfloat16() for length in (70, 100, 100)]
    check(ours, reference, tensors)


@pytest.mark.parametrize(
    ("shapes", "options"),
    [
        (((5, 13), (9, 13), (9, 3)), {"is_causal": True}),
        (((2, 1, 2, 1, 16), (3, 1, 50, 16), (1, 50, 8)), {"scale": 0.0}),
        (((2, 0, 16), (2, 4, 16), (2, 4, 8)), {}),
        (((0, 2, 4, 16), (0, 2, 4, 16), (0, 2, 4, 16)), {}),
        (((2, 4, 16), (2, 0, 16), (2, 0, 16)), {}),
    ],
)
def test_shapes_as_torch_takes_them(shapes, options):
    tensors = [torch.randn(shape).half() for shape in shapes]
    expected = sdpa(*(x.double() for x in tensors), **options)
    assert_near(ops.attention(*tensors, **options), expected, 2)


@pytest.mark.parametrize(
    ("shapes", "options", "message"),
    [
        (((4, 8, 16), (2, 8, 16), (2, 8, 16)), {}, "q has 4 heads.* enable_gqa=True"),
        (((8, 16), (8, 24), (8, 16)), {}, r"k has shape \(8, 24\): pass \(length, 16\)"),
        (((2, 1, 8, 16), (3, 1, 8, 16), (3, 1, 8, 16)), {}, "leading axes"),
        (((8, 264),) * 3, {}, "the most is 256"),
        (((8, 16),) * 3, {"window": 0}, "window is 0"),
        (
            ((8, 1, 16),) * 3,
            {"is_causal": True} | dict.fromkeys(["cu_seqlens_q", "cu_seqlens_k"], torch.arange(2)),
            "align_ends=True",
        ),
    ],
)
def test_refusals(shapes, options, message):
    with pytest.raises(ValueError, match=message):
        ops.attention(*(torch.ones(shape).half() for shape in shapes), **options)


@pytest.mark.parametrize(
    ("dtype", "size", "scale"),
    [(F16, 1e4, None), (F16, 1.0, 1e9), (BF16, 1e5, None), (BF16, 1e18, 3.0), (BF16, 1e18, 1e-3)],
)
def test_huge_scores(dtype, size, scale):
    """Some queries have only scores far below zero."""
    q, k, v = ((torch.randn(1, 1, 200, 64) * factor).to(dtype) for factor in (size, size, 1))
    options = {"is_causal": True, "scale": scale}
    out, lse, *found = gradients(functools.partial(ours, **options), (q, k, v))
    expected = reference(q.double(), k.double(), v.double(), **options)
    assert_near(out, expected[0], 2)
    assert_near(lse, expected[1], 20)
    assert all(x.isfinite().all() for x in found[-1 if scale == 1e9 else 0 :])  # Or dQ is huge.


@pytest.mark.parametrize("score", [3e38, -3e38])
def test_the_largest_scores(score):
    q, v = torch.ones(1, 1, 200, 64, dtype=BF16), torch.randn(1, 1, 200, 64).bfloat16()
    out, lse, *found = gradients(functools.partial(ours, scale=1.0), (q * (score / 64), q, v))
    assert_near(out, v.double().mean(2, keepdim=True).expand_as(v), 2)
    assert_near(lse, torch.full(lse.shape, score, dtype=torch.float64), dtype=BF16)
    assert found[0].isfinite().all() and found[2].isfinite().all()  # dK is past bfloat16.


def test_int64_starts_never_wrap():
    x = torch.randn(90, 1, 128).bfloat16()
    attend = functools.partial(ops.attention, x, x, x)
    expected = attend(cu_seqlens_q=torch.tensor([0, 20, 90, 90]))
    assert torch.equal(attend(cu_seqlens_q=torch.tensor([0, 20, 2**32 + 30, 2**33])), expected)
