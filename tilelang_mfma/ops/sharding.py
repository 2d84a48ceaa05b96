"""Declares the axes along which each operator's work can be divided among ranks.

A tensor's pattern names its axes as an einsum does, and is aligned with its last axis.

    heads   Can be sharded, in all the tensors that have it together.
    heads?  May also have size 1, and then broadcasts.
    heads/  May also be shorter by a factor, as the keys' heads are under grouped queries.
    _       Is never sharded.
    ...     Stands for any leading axes, each of which can be sharded.

A result that lacks a sharded axis is a partial sum over it. Each function here takes a call's
arguments by name, unchecked: the operator does the checking.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

Arguments = Mapping[str, Any]


class Axes(NamedTuple):
    arguments: dict[str, str]
    """Each one's pattern. Where their shardings disagree, the earlier one's is kept.

    A tensor that is not listed is never sharded.
    """
    results: tuple[str, ...]
    pinned: tuple[str, ...] = ()
    """The arguments that are too large to redistribute."""
    addend: tuple[str, str] | None = None
    """An argument that is added to the sum over an axis, and that axis. It joins just one part."""
    places: tuple[str, str] | None = None
    """An argument whose values are places along an axis, and that axis."""


def is_distributed(value: Any) -> bool:
    """Whether it is a DTensor, or one quantised. It imports nothing, and Dynamo can trace it."""
    return not isinstance(value, int | float) and hasattr(value, "device_mesh")


def linear(given: Arguments) -> Axes:
    out = "" if getattr(given.get("weight"), "ndim", 2) == 1 else "out"
    arguments = {"weight": f"{out} in", "x": "... in", "bias": "out?" if out else "_"}
    return Axes(arguments, (f"... {out}",), addend=("bias", "in"))


def quantize(given: Arguments) -> Axes:
    return Axes({"x": "... features"}, ("... features",))


def moe(given: Arguments) -> Axes:
    arguments = {
        "gate": "experts inner _",
        "up": "experts inner _",
        "down": "experts out inner",
        "x": "... _",
        "topk_ids": "... _",
        "topk_weights": "... _",
        "gate_bias": "experts inner",
        "up_bias": "experts inner",
        "down_bias": "experts out",
    }
    return Axes(
        arguments, ("... out",), addend=("down_bias", "inner"), places=("topk_ids", "experts")
    )


def attention(given: Arguments) -> Axes:
    kv_heads = "heads/" if given.get("enable_gqa") else "heads?"
    if given.get("cu_seqlens_q") is not None:
        q, keys, mask, rows = "heads _", f"{kv_heads} _", "heads? _ _", "heads"
    else:
        # A mask by position must know where a shard's queries start.
        queries = "_" if given.get("is_causal") or given.get("window") else "queries"
        q, keys = f"...? heads? {queries} _", f"...? {kv_heads} _ _"
        mask, rows = f"...? heads? {queries}? _", f"... heads {queries}"
    arguments = {"q": q, "k": keys, "v": keys, "attn_mask": mask, "sinks": "heads"}
    return Axes(arguments, (f"{rows} _", rows))


def paged_attention(given: Arguments) -> Axes:
    return _decoding(given, {"k_cache": "heads/ _", "v_cache": "heads/ _"})


def mla_decode(given: Arguments) -> Axes:
    return _decoding(given, {"cache": "_"})


def _decoding(given: Arguments, caches: dict[str, str]) -> Axes:
    batch = "batch" if given.get("cu_seqlens_q") is None else "_"
    queries = "_" if getattr(given.get("q"), "ndim", 3) == 4 else ""
    rows = f"{batch} {queries} heads"
    arguments = {
        **caches,
        "q": f"{rows} _",
        "block_table": f"{batch} _",
        "lengths": batch,
        "indices": f"{batch} {queries} _",
        "attn_mask": f"{batch}? heads? _ _",
        "sinks": "heads",
    }
    return Axes(arguments, (f"{rows} _", rows), pinned=tuple(caches))


def chunk_kkt(given: Arguments) -> Axes:
    batch = "batch" if given.get("cu_seqlens") is None else "_"
    rows = f"{batch} _ heads"
    return Axes({"k": f"{rows}/ _", "beta": rows, "g": rows}, (f"{rows} _",))
