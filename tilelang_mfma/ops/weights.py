"""Holds a quantised weight as the kernels take it, in a module that can be moved and stored."""

from __future__ import annotations

import copy
import json
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

import torch

from tilelang_mfma.intrinsics.preshuffle import unshuffled
from tilelang_mfma.ops.checks import expect
from tilelang_mfma.ops.launching import dtype_of
from tilelang_mfma.ops.weight_parts import (
    PART_NAMES,
    WeightParts,
    check_parts,
    e2m1_values,
    fields,
    powers,
    recoded,
)

VERSION = 2
_HEADER = "_extra_state"
"""The key under which torch stores what `get_extra_state` returns."""


class QuantizedWeight(torch.nn.Module):
    """A matrix of (out_features, in_features), or a stack of them, from a `load_` function.

    Its parts are buffers. They follow a parent module to any device, but never change dtype.
    """

    version = VERSION
    numbers: torch.Tensor
    scales: torch.Tensor

    def __init__(self, format: str, shape: Sequence[int], group: int, parts: WeightParts) -> None:
        super().__init__()
        check_parts(format, shape, group, parts)
        self.format = format
        self.shape = tuple(shape)
        self._group = group
        """Numbers along K that share a scale, or 0 for the whole row."""
        for name, part in zip(PART_NAMES, parts, strict=True):
            self.register_buffer(name, part if part is None else part.contiguous())

    @property
    def _parts(self) -> WeightParts:
        parts: Any = self._buffers  # Much quicker than `Module.__getattr__`.
        return parts["numbers"], parts["scales"], parts["zeros"], parts["order"]

    @property
    def device(self) -> torch.device:
        return self._parts[0].device

    @property
    def dtype(self) -> torch.dtype:
        """The dtype that holds the numbers. Libraries such as peft ask any weight for one."""
        return self._parts[0].dtype

    def contents(self) -> tuple[Hashable, Iterable[Any]]:
        """Returns all that an operator reads of it."""
        return (self.format, self.shape, self._group), self._buffers.values()

    def extra_repr(self) -> str:
        return f"format={self.format!r}, shape={self.shape}, device={self.device}"

    def dequantize(self, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        """Returns the matrix that it stands for."""
        *_, n, k = self.shape
        return dequantized(self.format, self._parts, self._group, n, k, dtype).reshape(self.shape)

    def to(self, *args: Any, **kwargs: Any) -> QuantizedWeight:
        """Returns a weight on that device and, as a tensor does, leaves this one where it is."""
        return torch.nn.Module.to(copy.copy(self), *args, **kwargs)

    def _apply(
        self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True
    ) -> QuantizedWeight:
        """Does what a parent's `to`, `half` and the like do, less any change of dtype or layout."""
        for name, part in self._buffers.items():
            if part is not None:
                sample = fn(part.new_empty(0))
                is_cast = sample.dtype != part.dtype
                moved = part.to(sample.device) if is_cast else fn(part.flatten()).view(part.shape)
                self._buffers[name] = moved
        return self

    def _header(self) -> dict[str, Any]:
        return {
            "version": VERSION,
            "format": self.format,
            "shape": self.shape,
            "group": self._group,
        }

    def __getstate__(self) -> dict[str, Any]:
        numbers, *others = self._parts  # `pickle` cannot read back a tensor of fp8.
        parts = numbers.view(torch.uint8), *others
        return {**self._header(), "dtype": self.dtype, "parts": parts}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = _from_version_1(state) if state["version"] == 1 else state
        _check_version(state)
        numbers, *others = state["parts"]
        parts: Any = numbers.view(state["dtype"]), *others
        QuantizedWeight.__init__(self, state["format"], state["shape"], state["group"], parts)

    def get_extra_state(self) -> torch.Tensor:
        """Returns the header as the bytes of JSON, since safetensors stores only tensors."""
        text = json.dumps({**self._header(), "names": list(dict(self.named_buffers()))})
        return torch.tensor(list(text.encode()), dtype=torch.uint8, device="cpu")

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        """Loads the whole weight or none of it, where torch would cast each buffer by itself."""
        entries = {k.removeprefix(prefix): v for k, v in state_dict.items() if k.startswith(prefix)}
        unexpected_keys += (prefix + key for key in entries if key not in (*PART_NAMES, _HEADER))
        if entries.keys().isdisjoint(PART_NAMES):  # Of a tied weight, safetensors leaves a header.
            missing_keys += (prefix + key for key in self.state_dict() if key not in entries)
            return
        try:
            self._take(
                _from_entries(entries), local_metadata.get("assign_to_params_buffers", False)
            )
        except (TypeError, ValueError) as error:
            error_msgs.append(f"While loading the quantised weight {prefix[:-1]!r}: {error}")

    def _take(self, stored: QuantizedWeight, assign: bool) -> None:
        if (stored.format, stored.shape) != (self.format, self.shape):
            raise ValueError(
                f"it is stored as {stored.format} of {stored.shape}, but the module has "
                f"{self.format} of {self.shape}: build the module as the one that was saved"
            )
        if self.format in ("fp8", "fp8_block"):
            stored.numbers, stored.scales = recoded(stored.numbers, stored.scales, self.dtype)
        if assign:
            self._group, self._buffers = stored._group, stored._buffers
        elif stored._storage() != self._storage():
            raise ValueError(
                f"it is stored with {stored._storage()}, but the module has {self._storage()}: "
                "pass assign=True to take it as it is stored"
            )
        elif self.device.type == "meta" and stored.device.type != "meta":
            raise ValueError("the module is on the meta device: pass assign=True")
        else:
            for name, part in self.named_buffers():
                part.copy_(stored.get_buffer(name).detach())

    def _storage(self) -> str:
        """Describes what may differ between two weights of one format and shape."""
        parts = (f"{dtype_of(part)} {name}" for name, part in self.named_buffers())
        return f"{', '.join(parts)} and groups of {self._group or self.shape[-1]}"


torch.serialization.add_safe_globals([QuantizedWeight])


def _check_version(header: Mapping[str, Any]) -> None:
    if header["version"] != VERSION:
        raise ValueError(
            f"the weight has format version {header['version']}, and this release reads up to "
            f"{VERSION}: upgrade tilelang-mfma, or load the checkpoint again"
        )


def _from_version_1(state: Mapping[str, Any]) -> dict[str, Any]:
    """Upgrades a pickle's state. Version 1 had three formats, told apart by the numbers' dtype."""
    dtype = state["_parts"][0].dtype
    return {
        "version": 2,
        "format": {torch.int32: "int4", torch.uint8: "mxfp4"}.get(dtype, "fp8_block"),
        "shape": state["shape"],
        "group": state["_group"],
        "dtype": dtype,
        "parts": state["_parts"],
    }


def _from_entries(entries: Mapping[str, Any]) -> QuantizedWeight:
    """Builds the weight that these entries of a `state_dict` hold."""
    _expect_entries(entries, _HEADER)
    expect(_HEADER, entries[_HEADER], [torch.uint8], ["bytes"])
    header = json.loads(bytes(entries[_HEADER].tolist()))
    _check_version(header)
    _expect_entries(entries, *header["names"])
    parts: Any = tuple(entries.get(name) for name in PART_NAMES)
    return QuantizedWeight(header["format"], header["shape"], header["group"], parts)


def _expect_entries(entries: Mapping[str, Any], *names: str) -> None:
    if missing := [name for name in names if name not in entries]:
        raise ValueError(f"it lacks {' and '.join(missing)}: load all of its entries in one call")


def dequantized(
    format: str, parts: WeightParts, group: int, n: int, k: int, dtype: torch.dtype
) -> torch.Tensor:
    """Returns the (experts, n, k) matrices that the parts stand for."""
    codes, scales, zeros, order = parts
    assert scales is not None
    numbers, wide = unshuffled(codes)[:, :n], torch.promote_types(dtype, torch.float32)

    def spread(by_group: torch.Tensor) -> torch.Tensor:
        return by_group.repeat_interleave(group, -1)[..., :k] if group else by_group

    if format == "int4":
        numbers = fields(numbers)
    if format == "mxfp4":
        numbers = e2m1_values(numbers, wide)
    matrix = numbers[..., :k].to(wide)
    if zeros is not None:
        matrix = matrix - spread(zeros.mT)
    is_e8m0 = format in ("mxfp4", "mxfp8")
    matrix = matrix * spread(powers(unshuffled(scales)[:, :n], wide) if is_e8m0 else scales.mT)
    if order is not None:
        matrix = matrix.take_along_dim(order.argsort(-1)[:, None], -1)
    return matrix.to(dtype)
