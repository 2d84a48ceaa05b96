import functools
import itertools
import math

import pytest
import torch
from attention_reference import check, reference, schedules
from gemm_kit import CHIPS
from ops_kit import assert_near, on
from torch.nn.functional import scaled_dot_product_attention as sdpa

from tilelang_mfma import ops

F16, BF16 = torch.float16, torch.bfloat16
ours = functools.partial(ops.attention, return_lse=True, enable_gqa=True)


def tensors(queries, keys, batch=1, heads=(2, 1), sizes=(40, 24), dtype=F16):
    """Each lies token by token, as a model's do."""
    shapes = (queries, heads[0], sizes[0]), (keys, heads[1], sizes[0]), (keys, heads[1], sizes[1])
    return [torch.randn(batch, *shape).to(dtype).transpose(1, 2) for shape in shapes]


def compare(given, **options):
    check(ours(*given, **options), reference(*given, **options))


@on(*CHIPS)
def test_causal_masks_and_windows(chip):
    compare(tensors(135, 200))
    compare(tensors(200, 135), is_causal=True, align_ends=True)
    compare(tensors(260, 270), is_causal=True, window=210, scale=-0.2)
    compare(tensors(140, 60), window=3)


@on(*CHIPS[1:])
def test_an_added_mask_with_a_softcap_and_sinks(chip):
    given = tensors(70, 137, batch=2, heads=(3, 1))
    hooks = {"softcap": 1.5, "sinks": torch.tensor([2.0, -math.inf, -1.0])}
    whole = torch.randn(2, 3, 70, 138)[..., 1:]
    whole[0, :, 3], whole[0, :, 4] = -math.inf, torch.finfo(whole.dtype).min
    whole[1, :, :, :100] = torch.finfo(whole.dtype).min
    compare(given, attn_mask=whole, **hooks)
    compare(given, attn_mask=torch.randn(3, 1, 137), is_causal=True, align_ends=True, **hooks)
    compare(given, attn_mask=torch.randn(70, 137), window=20, **hooks)


@on(*CHIPS[1:])
def test_few_queries_are_split_along_the_keys(chip):
    """The boolean masks are not contiguous along the keys, and one broadcasts along them."""
    sinks = torch.randn(14).half()
    for queries, keys, shape in (1, 1100, (2, 1, 1, 1100)), (2, 700, (14, 2, 1)):
        given = tensors(queries, keys, batch=2, heads=(14, 2))
        mask = (torch.rand(*shape, 2) < 0.6)[..., 0]
        options = {"attn_mask": mask, "sinks": sinks, "is_causal": True, "align_ends": True}
        assert schedules(ours, *given, **options) == ["SPLIT"]
        compare(given, **options)


@on(*CHIPS[1:])
def test_packed_sequences_of_any_lengths(chip):
    """The mask is narrower than some sequences, and so covers their last keys."""
    lengths = [(0, 5), (130, 131), (1, 105), (70, 0), (0, 0), (80, 33)]
    starts = [torch.tensor([0, *itertools.accumulate(side)]) for side in zip(*lengths, strict=True)]
    q, k, v = (x[0] for x in tensors(*(int(side[-1]) for side in starts), dtype=BF16))
    mask = torch.rand(q.shape[1], 100) < 0.7
    options = {"is_causal": True, "align_ends": True, "softcap": 3.0, "sinks": torch.randn(2)}
    packing = {"cu_seqlens_q": starts[0], "cu_seqlens_k": starts[1], "attn_mask": mask}
    out, lse = ours(*(x.transpose(0, 1) for x in (q, k, v)), **packing, **options)
    for own, keys in zip(*(map(slice, side, side[1:]) for side in starts), strict=True):
        expected = reference(q[:, own], k[:, keys], v[:, keys], attn_mask=mask[own], **options)
        check((out[own].transpose(0, 1), lse[own].T), expected)


def test_packed_sequences_with_few_queries():
    """Those that only decode get a short tile, and none sees its neighbour's NaN."""
    starts = torch.tensor([0, 1, 3, 4]), torch.tensor([0, 70, 100, 230])
    q, k, v = (x[0] for x in tensors(4, 230, dtype=BF16))
    v[:, 70:100] = math.nan
    packing = {"cu_seqlens_q": starts[0], "cu_seqlens_k": starts[1]}
    out, lse = ours(*(x.transpose(0, 1) for x in (q, k, v)), **packing)
    for own, keys in (slice(0, 1), slice(0, 70)), (slice(3, 4), slice(100, 230)):
        check((out[own].transpose(0, 1), lse[own].T), reference(q[:, own], k[:, keys], v[:, keys]))


def test_a_nan_stays_in_its_sequence():
    x = torch.randn(90, 1, 16).bfloat16()
    x[20:50] = math.nan
    out = ops.attention(x, x, x, cu_seqlens_q=torch.tensor([0, 20, 50, 85]))
    assert out[:20].isfinite().all() and out[50:].isfinite().all()
    assert out[20:50].isnan().all() and not out[85:].any()


def test_int64_starts_never_wrap():
    x = torch.randn(90, 1, 16).bfloat16()
    attend = functools.partial(ops.attention, x, x, x)
    expected = attend(cu_seqlens_q=torch.tensor([0, 20, 90, 90]))
    assert torch.equal(attend(cu_seqlens_q=torch.tensor([0, 20, 2**32 + 30, 2**33])), expected)


def test_the_largest_heads():
    compare(tensors(70, 100, heads=(1, 1), sizes=(256, 256), dtype=BF16))


def test_autocast():
    given = tensors(135, 20, dtype=torch.float32)
    with torch.autocast(given[0].device.type, F16):
        out = ours(*given)
    check(out, reference(*(x.half() for x in given)))


def test_sinks_with_no_keys():
    compare(tensors(3, 0), sinks=torch.randn(2))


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
        (((8, 16),) * 3, {"softcap": 0.0}, "softcap is 0.0"),
        (((2, 8, 16),) * 3, {"sinks": torch.ones(3)}, r"sinks has shape \(3,\): pass \(2\)"),
        (((8, 16),) * 3, {"attn_mask": torch.ones(8, 7)}, r"broadcasts to \(8, 8\)"),
        (((8, 16),) * 3, {"attn_mask": torch.ones(8, 8).long()}, "attn_mask has dtype"),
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
    q, k, v = tensors(200, 200, dtype=dtype)
    compare((q * size, k * size, v), is_causal=True, scale=scale)


@pytest.mark.parametrize("score", [3e38, -3e38])
def test_the_largest_scores(score):
    q, k, v = tensors(200, 200, dtype=BF16)
    out, lse = ours(q.fill_(score / 40), k.fill_(1), v, scale=1.0)
    assert_near(out, v.double().mean(2, keepdim=True).expand_as(out), 2)
    assert_near(lse, torch.full(lse.shape, score, dtype=torch.float64), dtype=BF16)
