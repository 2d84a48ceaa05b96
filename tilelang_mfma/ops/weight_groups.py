"""Works out which of a checkpoint's columns share a scale, and refuses to guess."""

from __future__ import annotations

from numbers import Integral

import torch

from tilelang_mfma.layout.distribution import ceil_div


def grouping(
    k: int, groups: int, group_size: int | None, g_idx: torch.Tensor | None = None
) -> tuple[int, torch.Tensor | None]:
    """Returns the size of a group, and the order that sorts the columns by group, if any is needed.

    `g_idx` has each column's group. All groups but the last must have one size.
    """
    if g_idx is None or g_idx.is_meta:
        return _size(k, groups, group_size), None
    ranked, order = g_idx.sort(stable=True)
    group, columns = int((ranked == 0).sum(-1).max()), torch.arange(k, device=g_idx.device)
    if not group or ceil_div(k, group) != groups or (ranked != columns // group).any():
        raise ValueError(
            f"g_idx does not deal {k} columns into the {groups} groups of scales evenly, with only "
            "the last one short: load the whole matrix, not a shard of its columns"
        )
    if group_size is not None and _size(k, groups, group_size) != group:
        raise ValueError(
            f"group_size is {group_size}, but g_idx has groups of {group}: pass the size in this "
            "model's quantization_config, or none"
        )
    return group, None if (order == columns).all() else order


def _size(k: int, groups: int, given: int | None) -> int:
    """Counts the columns in each group but the last, which may be short."""
    if given is None:
        return _even_size(k, groups)
    if isinstance(given, bool) or not isinstance(given, Integral):
        raise TypeError(f"group_size is {given!r}: pass an int")
    group = k if given == -1 else min(int(given), k)
    if group < 1 or ceil_div(k, group) != groups:
        raise ValueError(
            f"group_size is {given}, which does not cut {k} in_features into the {groups} groups "
            "of scales: pass the size in this model's quantization_config, or -1 for one group"
        )
    return group


def _even_size(k: int, groups: int) -> int:
    """Divides K evenly, and refuses if a power of two with a short last group would fit too."""
    if not groups or k % groups:
        raise ValueError(
            f"scales has {groups} groups, which do not divide {k} in_features: pass the "
            "group_size in the model's quantization_config"
        )
    even = k // groups
    power = 1 << (even - 1).bit_length()
    if groups > 1 and power != even and ceil_div(k, power) == groups:
        raise ValueError(
            f"the {groups} groups of scales may have {even} of the {k} in_features each, or "
            f"{power} and a short last one: pass the group_size in the model's quantization_config"
        )
    return even
