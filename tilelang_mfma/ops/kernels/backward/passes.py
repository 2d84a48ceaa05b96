"""Makes the backward function: its passes, and the launches that start and finish their sums."""

from collections.abc import Callable
from functools import partial
from typing import Any, cast

import tilelang.language as T

from tilelang_mfma.ops.kernels.backward.arguments import Arguments, BackwardTile, Passes
from tilelang_mfma.ops.kernels.backward.blocks import (
    BackwardSpec,
    Visible,
    aligned,
    count_blocks,
    find_visible,
    load_own,
    seen_blocks,
    store,
)
from tilelang_mfma.ops.kernels.backward.iteration import Sums, accumulate
from tilelang_mfma.ops.kernels.backward.lines import (
    LSE,
    OFFSET,
    count_lines,
    find_lines,
    keep_line,
    sinks_weight,
)
from tilelang_mfma.ops.kernels.grids import PiecewiseGrid
from tilelang_mfma.ops.kernels.sequences import unsimplified
from tilelang_mfma.ops.kernels.strides import contiguous
from tilelang_mfma.ops.kernels.variants import Variant

_WITHOUT_GEMMS = BackwardTile(32, 0, 256)


def backward(
    spec: BackwardSpec,
    variant: Variant,
    passes: Passes,
    mask_needs_grad: bool,
    rounds_by_adding: bool,
) -> Any:
    batch, queries, keys, bounds = spec.sizes()
    q_type, k_type, v_type = spec.input_types(batch, queries, keys)
    heads, kv_heads, size, value_size = spec.heads, spec.kv_heads, spec.head_dim, spec.value_size
    line_type = partial(contiguous, (batch, heads, queries), "float32")
    stacked, padded, block = T.dynamic("stacked"), T.dynamic("padded"), passes.by_keys.other

    @T.prim_func
    def attention_backward(
        Q: q_type,
        K: k_type,
        V: v_type,
        QStarts: T.Tensor((bounds,), "int32"),
        KStarts: T.Tensor((bounds,), "int32"),
        Mask: variant.mask_type(heads),
        Sinks: variant.sinks_type(heads),
        softcap: T.float32,
        scale: T.float32,
        behind: T.int32,
        ahead: T.int32,
        aligns_ends: T.int32,
        Out: spec.output_type(batch, heads, queries, value_size),
        Lse: line_type(),
        dOut: spec.output_type(batch, heads, queries, value_size),
        dLse: line_type(),
        Lines: contiguous((batch, heads, padded, count_lines(variant), block), "float32"),
        QSums: contiguous((batch, heads, padded, block, size), "float32"),
        KSums: contiguous((stacked, kv_heads, keys, size), "float32"),
        VSums: contiguous((stacked, kv_heads, keys, value_size), "float32"),
        dQ: spec.output_type(batch, heads, queries, size),
        dK: spec.output_type(batch, kv_heads, keys, size),
        dV: spec.output_type(batch, kv_heads, keys, value_size),
        dMask: contiguous((batch, heads, queries, T.dynamic("columns")), "float32"),
        dSinks: line_type(),
    ) -> None:
        call = Arguments(
            *(spec, variant, passes, rounds_by_adding),
            *(Q, K, V, Mask, Sinks, Out, Lse, dOut, dLse, Lines),
            *(dQ, dK, dV, dMask if mask_needs_grad else None, dSinks, QSums, KSums, VSums),
            *(scale, softcap),
            sides=((QStarts, queries), (KStarts, keys)),
            reach=(behind, ahead, aligns_ends),
        )
        if passes.by_queries is None:
            _launch(_start_dq, call, _WITHOUT_GEMMS, heads, by_keys=False)
        else:
            _launch(_by_queries, call, passes.by_queries, heads, by_keys=False)
        _launch(_by_keys, call, passes.by_keys, kv_heads * passes.parts, by_keys=True)
        if passes.by_queries is None:
            _launch(_finish_dq, call, _WITHOUT_GEMMS, heads, by_keys=False)
        if passes.parts > 1:
            _launch(_add_up_parts, call, _WITHOUT_GEMMS, kv_heads, by_keys=True)

    return attention_backward


@T.macro
def _launch(
    body: Callable[..., None], call: Arguments, tile: BackwardTile, width: Any, by_keys: bool
) -> None:
    """Runs `body(call, b, x, visible)` for each block of one side, and each x below `width`."""
    spec, sides = call.spec, call.sides[::-1] if by_keys else call.sides
    count = count_blocks(sides[0][0], sides[0][1], tile.own, spec.is_packed)
    grid = PiecewiseGrid(width, call.Q.shape[0], count, threads=tile.threads, is_long=spec.is_long)
    with grid.pieces() as piece, grid.kernel(piece) as numbers:
        x, b, turn = grid.indices(piece, numbers)
        if tile.is_alone:
            T.annotate_occupancy(1)
        T.assume(aligned(call.Q, call.K, call.V))
        # Under a causal mask the first keys and the last queries take longest, so they start first.
        number = turn if by_keys else T.max(unsimplified(count - 1 - turn), 0)
        visible = find_visible(spec, number, tile.own, *sides, call.reach, by_keys)
        if visible.row < visible.length:
            body(call, b, x, visible)


@T.macro
def _by_queries(call: Arguments, b: Any, x: Any, visible: Visible) -> None:
    """Finds dQ, and leaves each query's lines for the pass by keys."""
    tile, kv_heads = cast(BackwardTile, call.passes.by_queries), call.spec.kv_heads
    h = x % kv_heads * call.group + x // kv_heads  # A group then tends to share an XCD's cache.
    dq = T.alloc_fragment((tile.own, call.spec.head_dim), "float32")
    own = load_own(call.Q, b, h, visible, tile.own), load_own(call.dOut, b, h, visible, tile.own)
    lines = find_lines(call, b, h, visible, own[1])
    total = sinks_weight(call, h, lines[LSE]) if call.renormalizes else None
    T.clear(dq)
    start, count = seen_blocks(visible, tile.own, tile.other)
    for step in T.Pipelined(count, num_stages=2):
        accumulate(call, tile, b, h, visible, own, Sums(dq, total=total), lines, start + step)
    if call.renormalizes:
        for i in T.Parallel(tile.own):
            total[i] = T.if_then_else(total[i] > 0, 1 / total[i], 1)
            lines[OFFSET][i] = T.log2(total[i])
        for i, d in T.Parallel(*dq.shape):
            dq[i, d] *= total[i]
        keep_line(call, b, h, visible, lines, OFFSET)
    _scale(dq, call.scale)
    store(dq, call.dQ, b, h, visible)


@T.macro
def _by_keys(call: Arguments, b: Any, x: Any, visible: Visible) -> None:
    """Finds dK and dV over a part of a group's heads, and adds to dQ if no other pass finds it."""
    tile, kv_head, part = call.passes.by_keys, x % call.spec.kv_heads, x // call.spec.kv_heads
    has_atomics, members = call.passes.by_queries is None, call.group // call.parts
    load = partial(load_own, b=b, head=kv_head, visible=visible, rows=tile.own, masked=has_atomics)
    dk = T.alloc_fragment((tile.own, call.spec.head_dim), "float32")
    dv = T.alloc_fragment((tile.own, call.spec.value_size), "float32")
    own = load(call.K), load(call.V)
    sums = Sums(dk, dv, keys=load(call.K) if has_atomics else None)
    T.clear(dk)
    T.clear(dv)
    start, count = seen_blocks(visible, tile.own, tile.other)
    for step in T.Pipelined(count * members, num_stages=2):
        h = kv_head * call.group + part * members + step % members
        accumulate(call, tile, b, h, visible, own, sums, None, start + step // members)
    checksum = T.alloc_fragment((tile.own,), "float32")
    T.reduce_sum(dk, checksum, dim=1)
    dK, dV = (call.KSums, call.VSums) if call.parts > 1 else (call.dK, call.dV)
    _scale(dk, call.scale)
    store(dk, dK, b * call.parts + part, kv_head, visible)
    for i, d in T.Parallel(*dv.shape):  # The clamp hid a NaN from dV, but not from dK.
        dv[i, d] = T.if_then_else(T.isnan(checksum[i]), checksum[i], dv[i, d])
    store(dv, dV, b * call.parts + part, kv_head, visible)


@T.macro
def _start_dq(call: Arguments, b: Any, h: Any, visible: Visible) -> None:
    rows, block = _WITHOUT_GEMMS.own, call.passes.by_keys.other
    _ = find_lines(call, b, h, visible, load_own(call.dOut, b, h, visible, rows))
    for i, d in T.Parallel(rows, call.spec.head_dim):
        if visible.row + i < visible.length:
            number = call.padded_block(visible.start, visible, (visible.row + i) // block)
            call.QSums[b, h, number, i % block, d] = 0


@T.macro
def _finish_dq(call: Arguments, b: Any, h: Any, visible: Visible) -> None:
    rows, block = _WITHOUT_GEMMS.own, call.passes.by_keys.other
    dq = T.alloc_fragment((rows, call.spec.head_dim), "float32")
    for i, d in T.Parallel(*dq.shape):
        number = call.padded_block(visible.start, visible, (visible.row + i) // block)
        dq[i, d] = call.QSums[b, h, number, i % block, d] * call.scale
    store(dq, call.dQ, b, h, visible)


@T.macro
def _add_up_parts(call: Arguments, b: Any, h: Any, visible: Visible) -> None:
    dk = T.alloc_fragment((_WITHOUT_GEMMS.own, call.spec.head_dim), "float32")
    dv = T.alloc_fragment((_WITHOUT_GEMMS.own, call.spec.value_size), "float32")
    T.clear(dk)
    T.clear(dv)
    for part in T.serial(call.parts):
        for i, d in T.Parallel(*dk.shape):
            dk[i, d] += call.KSums[b * call.parts + part, h, visible.start + visible.row + i, d]
        for i, d in T.Parallel(*dv.shape):
            dv[i, d] += call.VSums[b * call.parts + part, h, visible.start + visible.row + i, d]
    store(dk, call.dK, b, h, visible)
    store(dv, call.dV, b, h, visible)


@T.macro
def _scale(x: Any, factor: Any) -> None:
    for i, d in T.Parallel(*x.shape):
        x[i, d] *= factor
