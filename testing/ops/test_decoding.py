import functools
import itertools
import logging
import random

import pytest
import test_as_torch_operators as as_operators
import torch
from attention_reference import check, reference, schedules
from gemm_kit import CHIPS
from ops_kit import assert_near, on

from tilelang_mfma import ops

BF16, FP8 = torch.bfloat16, torch.float8_e4m3fn
paged_attention = functools.partial(ops.paged_attention, return_lse=True)
mla_decode = functools.partial(ops.mla_decode, return_lse=True)


def paged(lengths, page, shape, dtype=BF16):
    """A cache with NaN wherever it has no token, its table, and each sequence's rows."""
    counts = [-(-length // page) for length in lengths]
    table, rows = torch.zeros(len(lengths), max(counts), dtype=torch.int64), []
    for row, pages, length in zip(
        table, (torch.randperm(sum(counts)) + 1).split(counts), lengths, strict=True
    ):
        row[: len(pages)] = pages
        rows.append((pages[:, None] * page + torch.arange(page)).flatten()[:length])
    cache = torch.full(((sum(counts) + 1) * page, *shape), torch.nan)
    cache[torch.cat(rows)] = torch.randn(sum(lengths), *shape)
    return cache.to(dtype).unflatten(0, (-1, page)), table, rows


def check_sequence(results, q, keys, values, **options):
    """Everything has tokens before heads, and the queries are the last tokens."""
    inputs = (x.double().transpose(0, 1) for x in (q, keys, values))
    expected = reference(*inputs, is_causal=True, align_ends=True, **options)
    check([x.transpose(0, 1) for x in results], expected)


def with_holes(table, page, pages):
    """Drops some pages from the table. Returns whether each token is still there."""
    holes = torch.rand(table.shape) < 0.3
    holes[0, 0] = holes[0, -1] = holes[1, :12] = holes[2] = True
    absent = torch.tensor([-1, -1, pages, 2**32, 1 - 2**32])[torch.randint(5, table.shape)]
    table[holes] = absent[holes]
    return ~holes.repeat_interleave(page, 1)


@on(*CHIPS[1:])
def test_an_fp8_cache_with_scales_and_missing_pages(chip):
    lengths = torch.tensor([530, 300, 70, 0, 1])
    cache, table, rows = paged(lengths.tolist(), 5, (2, 1, 80), FP8)
    q, wide = torch.randn(5, 20, 80).to(BF16), cache.double().flatten(0, 1)
    present = with_holes(table, 5, len(cache))
    inputs, scales = (
        (q, *cache.unbind(2), table, lengths),
        {"k_scale": -0.5, "v_scale": torch.tensor(3.0)},
    )
    assert schedules(paged_attention, *inputs, **scales) == ["SPLIT"]
    results = paged_attention(*inputs, **scales)
    for b, own in enumerate(rows):
        keys, values, kept = wide[own, 0] * -0.5, wide[own, 1] * 3, present[b, : len(own)]
        check_sequence([x[b, None] for x in results], q[b, None], keys, values, present=kept)


def draft_batch(lengths, queries):
    """With a table as wide as a server's, which does not tell how long the sequences are."""
    cache, table, rows = paged(lengths, 16, (2, 2, 22))
    table = torch.nn.functional.pad(table, (0, 12000))
    q = torch.randn(len(lengths), queries, 6, 22).to(BF16)
    return (q, *cache.unbind(2), table, torch.tensor(lengths)), cache.flatten(0, 1), rows


def hooks(*shape):
    return {"attn_mask": torch.rand(shape) < 0.7, "softcap": 2.0, "sinks": torch.randn(6)}


draw = random.Random(0)
SHARED = {
    "even": ([300] * 3, 3, None),
    "one long": ([3, 2500, 0, 0, 70], 5, None),
    "all empty but one": ([0, 0, 0, 2], 3, None),
    "many, with a window": ([draw.choice([0, 0, 0, 9, 70]) for _ in range(259)] + [1700], 4, 1300),
}


@on(*CHIPS[1:])
@pytest.mark.parametrize(("lengths", "queries", "window"), SHARED.values(), ids=SHARED)
def test_drafts_with_a_tree_mask_in_shares_of_the_work(chip, lengths, queries, window):
    inputs, flat, rows = draft_batch(lengths, queries)
    options = hooks(len(lengths), 1, queries, queries) | {"window": window}
    assert schedules(paged_attention, *inputs, **options) == ["SHARED"]
    results, masks = paged_attention(*inputs, **options), options.pop("attn_mask")
    for b, own in enumerate(rows):
        found = [x[b] for x in results]
        check_sequence(found, inputs[0][b], *flat[own].unbind(1), attn_mask=masks[b], **options)


@pytest.mark.parametrize("score", [3e10, 3e38, -3e38])
def test_huge_scores_that_tie(score):
    """The parts of the sequence have different lengths, so their sums of weights matter."""
    cache, table, (rows,) = paged((530,), 5, (2, 1, 80), FP8)
    keys, values = cache.unbind(2)
    keys[:], q = 1, torch.full((1, 20, 80), score / 80, dtype=BF16)
    scales = {"scale": 1.0, "k_scale": 1.0, "v_scale": 1.0}
    result = ops.paged_attention(q, keys, values, table, torch.tensor([530]), **scales)
    assert_near(result[0], values.double().flatten(0, 1)[rows].mean(0).expand(20, -1), 2)


@pytest.mark.usefixtures("as_chip")
@pytest.mark.parametrize(("chip", "window"), [("gfx942", None), ("gfx950", 200)])
def test_prefill_drafts_and_decoding_in_one_call(chip, window):
    queries, lengths = [1, 100, 4, 0, 9, 30, 1], [700, 900, 130, 50, 9, 400, 1]
    starts = torch.tensor([0, *itertools.accumulate(queries)])
    cache, table, rows = paged(lengths, 16, (2, 2, 32))
    q, flat = torch.randn(starts[-1] + 2, 6, 32).to(BF16), cache.flatten(0, 1)
    table[5, 3] = -1
    inputs = q, *cache.unbind(2), table, torch.tensor(lengths)
    assert window or schedules(paged_attention, *inputs, cu_seqlens_q=starts)[0] == "SHARED"
    results = paged_attention(*inputs, cu_seqlens_q=starts, window=window)
    for b, (own, tokens) in enumerate(zip(rows, map(slice, starts, starts[1:]), strict=True)):
        present = (table[b] >= 0).repeat_interleave(16)[: len(own)]
        found, options = [x[tokens] for x in results], {"present": present, "window": window}
        check_sequence(found, q[tokens], *flat[own].unbind(1), **options)
    assert not results[0][-2:].any()


@on(*CHIPS[1:])
def test_mla_decode(chip):
    lengths, heads, dtype = ((150, 3), 8, BF16) if chip == CHIPS[1] else ((45,), 40, FP8)
    cache, table, rows = paged(lengths, 1 if dtype == BF16 else 64, (576,), dtype)
    q, wide = torch.randn(len(lengths), 2, heads, 576).to(BF16), cache.double().view(-1, 1, 576) * 2
    options = {"scale": 0.02, "sinks": torch.randn(heads), "window": 100}
    results = mla_decode(q, cache, table, torch.tensor(lengths), cache_scale=2.0, **options)
    for b, own in enumerate(rows):
        check_sequence([x[b] for x in results], q[b], wide[own], wide[own, :, :512], **options)


@on(*CHIPS[1:])
def test_mla_takes_top_k_indices_for_each_query(chip):
    cache, _, (rows,) = paged((190,), 64, (48,))
    indices = rows[torch.randint(190, (2, 2, 150))]
    indices[0, 0, torch.rand(150) < 0.3] = indices[0, 1, :100] = indices[1, 0] = -1
    q, wide, bias = torch.randn(2, 2, 24, 48).to(BF16), cache.view(-1, 1, 48), torch.randn(2, 150)
    results = mla_decode(q, cache, scale=0.1, indices=indices, value_size=32, attn_mask=bias)
    for at in itertools.product(range(2), range(2)):
        kept, own = indices[at] >= 0, indices[at][indices[at] >= 0]
        found, options = [x[at][None] for x in results], {"attn_mask": bias[at[1], kept]}
        check_sequence(found, q[at][None], wide[own], wide[own, :, :32], scale=0.1, **options)


small_mla = functools.partial(ops.mla_decode, scale=0.2, value_size=16)


def test_a_cache_of_over_4_gib():
    pages = 2**32 // (8 * 16 * 2) + 2
    cache = torch.empty(pages, 8, 16, dtype=BF16)  # Memory that is never touched is never taken.
    cache[-1], q = torch.randn(8, 16), torch.randn(1, 4, 16).to(BF16)
    results = small_mla(q, cache, torch.tensor([[pages - 1]]), torch.tensor([7]), return_lse=True)
    check_sequence(results, q, *[cache[-1, :7, None]] * 2, scale=0.2)


def test_int64_numbers_never_wrap():
    q, cache = torch.randn(2, 4, 16).to(BF16), torch.randn(2, 8, 16).to(BF16)
    attend, table = functools.partial(small_mla, q, cache), torch.tensor([[1, 0], [0, 1]])
    expected = attend(table, torch.tensor([16, 0]))
    assert torch.equal(attend(table, torch.tensor([2**32 + 1, 5 - 2**32])), expected)
    expected = attend(indices=torch.tensor([[9, -1], [-1, 2]]))
    assert torch.equal(attend(indices=torch.tensor([[9, 2**32 + 1], [3 - 2**32, 2]])), expected)

    long = cache[:, :1].expand(-1, 2**30, -1)
    with pytest.raises(ValueError, match="a row of block_table spans 2 pages of 1073741824"):
        small_mla(q, long, table, table[0])
    with pytest.raises(ValueError, match="cache spans 2 pages of 1073741824"):
        small_mla(q, long, indices=table)


@pytest.mark.parametrize(("batch", "width"), [(0, 2), (2, 0)])
def test_empty_sizes(batch, width):
    q, cache = torch.ones(batch, 4, 16, dtype=BF16), torch.ones(2, 8, 2, 16, dtype=BF16)
    table, lengths = torch.zeros(batch, width).int(), torch.zeros(batch).int()
    assert torch.equal(ops.paged_attention(q, cache, cache, table, lengths), torch.zeros_like(q))


def test_refusals():
    q, cache = torch.ones(1, 4, 16, dtype=BF16), torch.ones(2, 8, 3, 32, dtype=BF16)
    pages, rows = (torch.zeros(1, 2).int(), torch.zeros(1).int()), cache[:, :, 0, :16]
    with pytest.raises(ValueError, match="q has 4 heads, and the caches 3"):
        ops.paged_attention(q, cache[..., :16], cache, *pages)
    with pytest.raises(ValueError, match=r"k_cache has shape .* never copied"):
        ops.paged_attention(q, cache[:, :, :2, ::2], cache[:, :, :2], *pages)
    with pytest.raises(ValueError, match="indices number the rows of the whole cache"):
        small_mla(q, rows, *pages, indices=pages[0])
    with pytest.raises(ValueError, match="pass neither window nor cu_seqlens_q"):
        small_mla(q, rows, indices=pages[0], window=2)
    with pytest.raises(ValueError, match=r"cu_seqlens_q has shape \(3,\): pass \(2\)"):
        small_mla(q, rows, *pages, cu_seqlens_q=torch.arange(3))
    with pytest.raises(ValueError, match=r"broadcasts to \(1, 4, 1, keys\)"):
        small_mla(q, rows, *pages, attn_mask=torch.ones(4, 9))


def test_tracing_logs_no_warning(caplog, monkeypatch):
    def trace(factory, parameters, *_):
        traced.append(factory(*parameters))

    traced, (inputs, _, _) = [], draft_batch([9, 9], 20)
    monkeypatch.setattr("tilelang_mfma.ops.attention_forward.launch", trace)
    monkeypatch.setattr(logging.getLogger("tilelang"), "handlers", [caplog.handler])
    ops.paged_attention(inputs[0].flatten(0, 1), *inputs[1:], cu_seqlens_q=torch.tensor([0, 1, 40]))
    assert traced and not caplog.records


def packed_call(rows):
    q, cache = torch.randn(rows, 4, 16).to(BF16), torch.randn(4, 8, 16).to(BF16)
    pages = torch.tensor([[1, 0], [2, 3]]), torch.tensor([11, 9])
    return q, cache, *pages, torch.tensor([0, 1, rows]), torch.rand(rows, 3) < 0.7, torch.randn(4)


def with_every_keyword(q, cache, table, lengths, starts, mask, sinks):
    options = {"attn_mask": mask, "sinks": sinks, "softcap": 2.0, "window": 6, "return_lse": True}
    out, lse = small_mla(q, cache, table, lengths, cu_seqlens_q=starts, **options)
    return out + lse[..., None]


def test_every_keyword_under_opcheck_and_compile():
    as_operators.test_opcheck(with_every_keyword, packed_call)
    as_operators.test_one_compiled_graph_serves_any_rows(with_every_keyword, packed_call)
