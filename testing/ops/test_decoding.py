import functools
import logging

import pytest
import torch
from kernels import CHIPS
from ops_kit import assert_near, on

from tilelang_mfma import ops
from tilelang_mfma.ops.kernels.decoding import Cache, DecodeSpec, decode

BF16, FP8 = torch.bfloat16, torch.float8_e4m3fn


def reference(q, keys, values, scale):
    """For one sequence, whose keys and values are (tokens, heads, head_dim)."""
    keys, values = (x.double().repeat_interleave(len(q) // x.shape[1], 1) for x in (keys, values))
    weights = (torch.einsum("hd,thd->ht", q.double(), keys) * scale).softmax(-1)
    return torch.einsum("ht,thd->hd", weights, values)


def paged(lengths, page, shape, dtype):
    """A cache with NaN wherever it has no token, its table, and each sequence's rows."""
    width = max(1, -(-max(lengths) // page))
    table = torch.randperm(len(lengths) * width).view(-1, width)
    rows = [
        (pages[:, None] * page + torch.arange(page)).flatten()[:length]
        for pages, length in zip(table, lengths, strict=True)
    ]
    cache = torch.full((table.numel() * page, *shape), torch.nan)
    cache[torch.cat(rows)] = torch.randn(sum(lengths), *shape)
    return cache.to(dtype).unflatten(0, (-1, page)), table, rows


@on(*CHIPS[1:])
@pytest.mark.parametrize(
    ("lengths", "page", "heads", "size", "dtype"),
    [
        ((300, 0, 1), 16, (6, 2), 64, BF16),
        ((37, 70), 5, (1, 1), 80, BF16),
        ((530,), 128, (20, 1), 128, FP8),
    ],
)
def test_paged_attention(chip, lengths, page, heads, size, dtype):
    cache, table, rows = paged(lengths, page, (2, heads[1], size), dtype)
    q, wide = torch.randn(len(lengths), heads[0], size).to(BF16), cache.double().flatten(0, 1)
    k_scale, v_scale = (0.5, torch.tensor(3.0)) if dtype == FP8 else (None, None)
    result = ops.paged_attention(
        q, *cache.unbind(2), table, torch.tensor(lengths), k_scale=k_scale, v_scale=v_scale
    )
    expected = [
        reference(query, wide[own, 0] * (k_scale or 1), wide[own, 1] * (v_scale or 1), size**-0.5)
        for query, own in zip(q, rows, strict=True)
    ]
    assert_near(result, torch.stack(expected), 2)


@on(*CHIPS[1:])
@pytest.mark.parametrize(
    ("lengths", "page", "heads", "dtype"), [((150, 3), 1, 8, BF16), ((45,), 64, 128, FP8)]
)
def test_mla_decode(chip, lengths, page, heads, dtype):
    cache, table, rows = paged(lengths, page, (576,), dtype)
    q, wide = torch.randn(len(lengths), heads, 576).to(BF16), cache.double().view(-1, 1, 576) * 2
    result = ops.mla_decode(q, cache, table, torch.tensor(lengths), scale=0.02, cache_scale=2.0)
    pairs = zip(q, rows, strict=True)
    expected = [reference(query, wide[own], wide[own, :, :512], 0.02) for query, own in pairs]
    assert_near(result, torch.stack(expected), 2)


@on(*CHIPS[1:])
def test_mla_takes_top_k_indices(chip):
    cache, _, (rows,) = paged((190,), 64, (576,), BF16)
    indices = rows[torch.randint(190, (3, 150))]
    indices[0, torch.rand(150) < 0.3] = indices[1, :100] = indices[2] = -1
    q, wide = torch.randn(3, 24, 576).to(BF16), cache.double().view(-1, 1, 576)
    pairs = zip(q, (own[own >= 0] for own in indices), strict=True)
    expected = [reference(query, wide[own], wide[own, :, :512], 0.04) for query, own in pairs]
    assert_near(ops.mla_decode(q, cache, scale=0.04, indices=indices), torch.stack(expected), 2)


def test_a_cache_of_over_4_gib():
    pages = 2**32 // (64 * 576 * 2) + 2
    cache = torch.empty(pages, 64, 576, dtype=BF16)  # Memory that is never touched is never taken.
    cache[-1], q = torch.randn(64, 576), torch.randn(1, 16, 576).to(BF16)
    result = ops.mla_decode(q, cache, torch.tensor([[pages - 1]]), torch.tensor([50]), scale=0.04)
    wide = cache[-1, :50, None]
    assert_near(result[0], reference(q[0], wide, wide[..., :512], 0.04), 2)


@pytest.mark.parametrize(("batch", "width"), [(0, 2), (2, 0)])
def test_empty_sizes(batch, width):
    q, cache = torch.ones(batch, 4, 16, dtype=BF16), torch.ones(2, 8, 2, 16, dtype=BF16)
    table, lengths = torch.zeros(batch, width).int(), torch.zeros(batch).int()
    assert torch.equal(ops.paged_attention(q, cache, cache, table, lengths), torch.zeros_like(q))


def test_refusals():
    q, cache = torch.ones(1, 4, 16, dtype=BF16), torch.ones(2, 8, 3, 32, dtype=BF16)
    pages = torch.zeros(1, 2).int(), torch.zeros(1).int()
    with pytest.raises(ValueError, match="q has 4 heads, and the caches 3"):
        ops.paged_attention(q, cache[..., :16], cache, *pages)
    with pytest.raises(ValueError, match=r"k_cache has shape .* never copied"):
        ops.paged_attention(q, cache[:, :, :2, ::2], cache[:, :, :2], *pages)
    with pytest.raises(ValueError, match="indices number the rows of the whole cache"):
        ops.mla_decode(q, cache[:, :, 0, :16], *pages, scale=1, value_size=8, indices=pages[0])


@on(*CHIPS[1:])
def test_a_missing_page_counts_for_nothing(chip):
    cache, table, rows = paged((300, 300, 300), 16, (2, 2, 64), BF16)
    q, wide = torch.randn(3, 6, 64).to(BF16), cache.double().flatten(0, 1)
    holes = torch.rand(table.shape) < 0.3
    holes[0, 0] = holes[0, -1] = holes[1, :12] = holes[2] = True
    absent = torch.tensor([-1, -1, len(cache), 2**32, 1 - 2**32])[torch.randint(5, table.shape)]
    lengths = torch.full((3,), 300)
    result = ops.paged_attention(q, *cache.unbind(2), table.where(~holes, absent), lengths)
    kept = (own[~gone.repeat_interleave(16)[:300]] for own, gone in zip(rows, holes, strict=True))
    pairs = zip(q, kept, strict=True)
    expected = [reference(query, wide[own, 0], wide[own, 1], 1 / 8) for query, own in pairs]
    assert_near(result, torch.stack(expected), 2)


def test_int64_numbers_never_wrap():
    q, cache = torch.randn(2, 4, 16).to(BF16), torch.randn(2, 8, 16).to(BF16)
    attend = functools.partial(ops.mla_decode, q, cache, scale=0.2, value_size=16)
    table = torch.tensor([[1, 0], [0, 1]])
    expected = attend(table, torch.tensor([16, 0]))
    assert torch.equal(attend(table, torch.tensor([2**32 + 1, 5 - 2**32])), expected)
    expected = attend(indices=torch.tensor([[9, -1], [-1, 2]]))
    assert torch.equal(attend(indices=torch.tensor([[9, 2**32 + 1], [3 - 2**32, 2]])), expected)

    long = cache[:, :1].expand(-1, 2**30, -1)
    with pytest.raises(ValueError, match="a row of block_table spans 2 pages of 1073741824"):
        ops.mla_decode(q, long, table, table[0], scale=1, value_size=16)
    with pytest.raises(ValueError, match="cache spans 2 pages of 1073741824"):
        ops.mla_decode(q, long, indices=table, scale=1, value_size=16)


@pytest.mark.parametrize("score", [3e10, 3e38, -3e38])
def test_huge_scores_that_tie(score):
    """The parts of the sequence have different lengths, so their totals matter."""
    cache, table, (rows, _, _) = paged((300, 1, 1), 16, (2, 2, 64), BF16)
    keys, values = cache.unbind(2)
    keys[:], q = score / 64, torch.ones(3, 6, 64, dtype=BF16)
    result = ops.paged_attention(q, keys, values, table, torch.tensor([300, 1, 1]), scale=1.0)
    assert_near(result[0], values.flatten(0, 1)[rows].double().mean(0).repeat_interleave(3, 0), 2)


def test_compiling_logs_no_warning(caplog):
    cache = Cache("float16", (16, 2, 64), (2048, 128, 64, 1), False)
    logging.getLogger("tilelang").addHandler(caplog.handler)
    try:
        decode(DecodeSpec("float16", 4, cache, cache, 64, False, 16, 64, True, False))
    finally:
        logging.getLogger("tilelang").removeHandler(caplog.handler)
    assert not caplog.records
