import pytest
import torch
from kernels import CHIPS
from ops_kit import assert_near, on

from tilelang_mfma import ops

BF16, FP8 = torch.bfloat16, torch.float8_e4m3fn


def reference(q, keys, values, scale):
    """For one sequence, whose keys and values are (tokens, heads, size)."""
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
