"""Reads a checkpoint's `quantization_config`: each layer's loader and its activations' format."""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from tilelang_mfma import ops

Settings = dict[str, Any]
WAY_OUT = "load it with from_pretrained, and pass that model"

_STATIC = "its activations stay in 16 bits, since ops.quantize takes no static scales"
_OTHER = "its activations stay in 16 bits, since ops.quantize lacks their format"
_KV_CACHE = "the KV cache stays in 16 bits, so its stored scales are unused"
_FUSED_TRANSFORMS = ("weight_input", "weight_output")
_ACTIVATION_FORMATS = {
    ("float", 8, None): "fp8",
    ("float", 8, 128): "fp8_block",
    ("float", 8, 32): "mxfp8",
    ("float", 4, 32): "mxfp4",
    ("int", 8, None): "int8",
}
"""By compressed-tensors' type, bits and group size."""


@dataclass(frozen=True)
class Scheme:
    """How one layer is quantised."""

    loader: Callable[..., ops.QuantizedWeight]
    """Takes the layer's tensors, by the names that they are stored under."""
    activation_format: str | None = None
    departure: str | None = None
    """Where we compute more exactly than the checkpoint asks."""

    def load(self, tensors: dict[str, Tensor]) -> ops.QuantizedWeight:
        try:
            inspect.signature(self.loader).bind(**tensors)
        except TypeError:
            raise ValueError(f"no loader takes {', '.join(tensors)}: {WAY_OUT}") from None
        return self.loader(**tensors)


def _awq(settings: Settings, names: Sequence[str]) -> Scheme:
    _expect(settings, "bits", 4)
    _expect(settings, "version", "gemm")
    _expect(settings, "format", "gemm")
    return Scheme(functools.partial(ops.load_awq, group_size=settings.get("group_size")))


def _gptq(settings: Settings, names: Sequence[str]) -> Scheme:
    for pattern, overrides in (settings.get("dynamic") or {}).items():  # GPTQModel's, by layer.
        if re.match(pattern.removeprefix("+:"), names[0]):
            settings = settings | overrides
            break
    _expect(settings, "bits", 4)
    format = settings.get("checkpoint_format") or settings.get("format") or "gptq"
    size = settings.get("group_size")
    return Scheme(functools.partial(ops.load_gptq, checkpoint_format=format, group_size=size))


def _fp8(settings: Settings, names: Sequence[str]) -> Scheme:
    block = tuple(settings.get("weight_block_size") or ())
    formats = {(): "fp8", (128, 128): "fp8_block", (1, 32): "mxfp8"}
    if block not in formats:
        raise ValueError(
            f"weight_block_size is {list(block)}, but we read 128×128 and 1×32: {WAY_OUT}"
        )
    if settings.get("activation_scheme") == "static":
        return Scheme(_load_fp8, departure=_STATIC)
    return Scheme(_load_fp8, formats[block])


def _load_fp8(weight: Tensor, **scale: Tensor) -> ops.QuantizedWeight:
    """Takes the scale by either of its names, which mean the same."""
    if list(scale) not in (["weight_scale"], ["weight_scale_inv"]):
        raise ValueError(f"no loader takes {', '.join(['weight', *scale])}: {WAY_OUT}")
    return ops.load_fp8(weight, *scale.values())


def _mxfp4(settings: Settings, names: Sequence[str]) -> Scheme:
    return Scheme(ops.load_mxfp4)


def _compressed_tensors(settings: Settings, names: Sequence[str]) -> Scheme:
    group = _group_for(settings, names)
    weights, inputs = group["weights"], group.get("input_activations")
    kind, bits, size = weights["type"], weights["num_bits"], weights.get("group_size")
    loader: Callable[..., ops.QuantizedWeight]
    if kind == "int" and (group.get("format") or settings["format"]) == "pack-quantized":
        loader = functools.partial(ops.load_compressed_tensors, num_bits=bits, group_size=size)
    elif kind == "int":
        loader = functools.partial(ops.load_int8, group_size=size)
    elif (kind, bits) == ("float", 8) and weights.get("block_structure") in (None, [128, 128]):
        loader = _load_fp8
    elif (kind, bits, size) == ("float", 4, 32):
        loader = _load_packed_mxfp4
    else:
        raise ValueError(f"no loader takes weights of {weights}: {WAY_OUT}")
    if not inputs:
        return Scheme(loader, departure=_OTHER if group.get("output_activations") else None)
    if inputs.get("dynamic") is not True:
        return Scheme(loader, departure=_STATIC)
    wanted = inputs["type"], inputs["num_bits"], inputs.get("group_size")
    if wanted in _ACTIVATION_FORMATS and inputs.get("symmetric", True):
        return Scheme(loader, _ACTIVATION_FORMATS[wanted])
    return Scheme(loader, departure=_OTHER)


def _load_packed_mxfp4(weight_packed: Tensor, weight_scale: Tensor) -> ops.QuantizedWeight:
    return ops.load_mxfp4(weight_packed, weight_scale)


def _group_for(settings: Settings, names: Sequence[str]) -> Settings:
    """Finds a layer's group as compressed-tensors does: by name, then by pattern, then by class."""
    groups = [group for group in settings["config_groups"].values() if group.get("weights")]
    by_target = {target: group for group in groups for target in group["targets"]}
    for target in sorted(by_target, key=lambda target: (target.startswith("re:"), target)):
        pattern = target[3:] if target.startswith("re:") else f"{re.escape(target)}$"
        if any(re.match(pattern, name) for name in names):
            return dict(by_target[target])
    if len(groups) > 1 and "Linear" not in by_target:
        raise ValueError(f"none of the config_groups has it among its targets: {WAY_OUT}")
    return dict(by_target.get("Linear", groups[0]))


def _expect(settings: Settings, name: str, served: Any) -> None:
    if str(value := settings.get(name, served)).lower() != str(served):
        raise ValueError(f"{name} is {value!r}, but we read only {served!r}: {WAY_OUT}")


METHODS = {
    "awq": _awq,
    "gptq": _gptq,
    "fp8": _fp8,
    "mxfp8": lambda settings, names: _fp8({"weight_block_size": (1, 32)} | settings, names),
    "mxfp4": _mxfp4,
    "compressed-tensors": _compressed_tensors,
}
"""By `quant_method`. Each takes the config, and a layer's names in the checkpoint and the model."""


def check_model(settings: Settings) -> None:
    """Refuses what the config asks of the whole model, if leaving it out would be wrong."""
    for name, group in (
        (settings.get("transform_config") or {}).get("config_groups") or {}
    ).items():
        if any(use["location"] not in _FUSED_TRANSFORMS for use in group["apply"]):
            raise ValueError(f"the checkpoint's transform {name!r} acts at run time: {WAY_OUT}")
    if (sparsity := (settings.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        raise ValueError(f"the checkpoint is stored as {sparsity!r}: {WAY_OUT}")


def departures_of_model(settings: Settings) -> Iterator[str]:
    if settings.get("kv_cache_scheme"):
        yield _KV_CACHE
