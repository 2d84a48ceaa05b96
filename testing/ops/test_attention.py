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
