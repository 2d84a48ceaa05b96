"""Finds the quantised layers among a checkpoint's tensors, and where each goes in the model."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from transformers import core_model_loading as conversions
from transformers.conversion_mapping import get_model_conversion_mapping

from tilelang_mfma.ops.models.schemes import WAY_OUT

_ALL_EXPERTS = re.compile(r"(.*\.(?:gate_up|down)_proj)(?:_(blocks|scales|scale_inv))?")
"""A tensor that is stored for all experts at once, as gpt-oss has them."""
_SUFFIXES = {None: "weight", "scale_inv": "weight_scale_inv"}
_MARKS = {"qweight", "weight_packed", "blocks", "weight_scale", "weight_scale_inv"}
"""A layer that has one of these tensors is quantised."""
_STACKING = conversions.MergeModulelist, conversions.Concatenate


@dataclass
class Layer:
    """One stored matrix, or stack of them."""

    name: str
    keys: dict[str, str] = field(default_factory=dict)
    """The checkpoint's key for each of its tensors, such as "qweight"."""
    is_stack: bool = False


Projections = list[list[Layer]]
"""The stored layers that make up one parameter: for each projection, those of each expert."""


class Renamer:
    """Gives the names that `transformers` would give to a checkpoint's tensors."""

    def __init__(self, model: Any) -> None:
        transforms = get_model_conversion_mapping(model)
        self.renamings = [t for t in transforms if isinstance(t, conversions.WeightRenaming)]
        self.converters = [t for t in transforms if isinstance(t, conversions.WeightConverter)]
        self.prefix, self.state = model.base_model_prefix, model.state_dict()

    def renamed(self, key: str) -> str:
        return conversions.rename_source_key(key, self.renamings, [])[0]

    def converted(self, key: str) -> str:
        return conversions.rename_source_key(key, self.renamings, self.converters)[0]

    def target(self, key: str) -> tuple[str | None, str | None]:
        """Gives the key's entry in the model's state, and the pattern of any converter for it."""
        name, pattern = conversions.rename_source_key(
            key, self.renamings, self.converters, self.prefix, self.state
        )
        if name in self.state:
            return name, pattern
        return key if key in self.state else None, None

    def projection(self, layer: Layer, pattern: str | None) -> int:
        """Tells which of a converter's sources a layer is, if that only stacks experts."""
        if pattern is None:
            return 0
        converter = next(c for c in self.converters if pattern in c.source_patterns)
        steps = converter.operations
        if not (isinstance(steps[0], _STACKING[0]) and all(type(s) in _STACKING for s in steps)):
            raise ValueError(f"transformers rearranges {layer.name} as it loads it: {WAY_OUT}")
        return list(converter.source_patterns).index(pattern)


def quantized_layers(tensors: Mapping[str, Tensor]) -> list[Layer]:
    layers: dict[str, Layer] = {}
    for key in tensors:
        if stack := _ALL_EXPERTS.fullmatch(key):
            name, suffix = stack[1], _SUFFIXES.get(stack[2], stack[2])
        else:
            name, _, suffix = key.rpartition(".")
        if suffix != "bias":
            layers.setdefault(name, Layer(name, is_stack=bool(stack))).keys[suffix] = key
    for layer in layers.values():
        if layer.name.endswith(".act") and "scales" in layer.keys:
            raise ValueError(f"AWQ has put scales on the activation {layer.name}: {WAY_OUT}")

    def is_quantized(keys: dict[str, str]) -> bool:
        is_narrow = "weight" in keys and tensors[keys["weight"]].dtype.itemsize == 1
        return is_narrow or not _MARKS.isdisjoint(keys)

    return [layer for layer in layers.values() if is_quantized(layer.keys)]


def place(
    layers: list[Layer], tensors: Mapping[str, Tensor], renamer: Renamer, tied: Mapping[str, str]
) -> dict[str, Projections]:
    """Gives the layers for each parameter. Those that the model has no use for are left out."""
    found: dict[str, dict[int, list[Layer]]] = defaultdict(lambda: defaultdict(list))
    unplaced = []
    for layer in sorted(layers, key=lambda layer: conversions.dot_natural_key(layer.name)):
        target, pattern = renamer.target(layer.name if layer.is_stack else f"{layer.name}.weight")
        if target is None:
            unplaced.append(layer.name)
        else:
            found[target][renamer.projection(layer, pattern)].append(layer)
    if unplaced:
        filled = {*found, *tied, *(renamer.target(key)[0] for key in tensors)}
        if missing := [name for name in renamer.state if name not in filled]:
            raise ValueError(
                f"the model has no place for {unplaced[0]}, and the checkpoint has no "
                f"{missing[0]}: pass the model_class that saved it, or {WAY_OUT}"
            )
    return {target: [parts[i] for i in sorted(parts)] for target, parts in found.items()}
