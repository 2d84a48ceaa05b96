"""Replaces a parameter of a model that is being loaded with a checkpoint's quantised layers."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from tilelang_mfma.ops.models import experts, linears, schemes
from tilelang_mfma.ops.models.placement import Layer, Projections
from tilelang_mfma.ops.models.schemes import WAY_OUT

_FOR_ACTIVATIONS = ("input_", "output_", "activation_scale")
"""How the names of a layer's static scales and zero points for activations begin."""
_OF_EXPERTS = "gate_up_proj", "down_proj"
_DEQUANTIZED = "it is dequantised, since it is neither a plain linear layer nor experts"


class Slot:
    """One parameter, and the stored layers that take its place."""

    def __init__(
        self,
        model: nn.Module,
        target: str,
        placed: Mapping[str, Projections],
        settings: schemes.Settings,
        tensors: Mapping[str, Tensor],
    ) -> None:
        self.name, _, self.attribute = target.rpartition(".")
        self.module: Any = model.get_submodule(self.name)
        self.parameter = getattr(self.module, self.attribute)
        self.projections = projections = placed[target]
        layers = [layer for projection in projections for layer in projection]
        with _naming(layers[0]):
            method = schemes.METHODS[settings["quant_method"]]
            self.scheme, *others = (method(settings, (layer.name, self.name)) for layer in layers)
            if any(other.activation_format != self.scheme.activation_format for other in others):
                raise ValueError(f"its experts are not all quantised alike: {WAY_OUT}")
            self.is_experts = experts.is_experts(self.module)
            if self.is_experts and not {f"{self.name}.{p}" for p in _OF_EXPERTS} <= placed.keys():
                raise ValueError(f"only some of its experts' projections are quantised: {WAY_OUT}")
            if self.is_experts and (obstacle := experts.prepare(self.module)):
                raise ValueError(f"{obstacle}: {WAY_OUT}")
        is_linear = self.attribute == "weight" and linears.is_plain(self.module)
        self.stays_dense = not (self.is_experts or is_linear)
        self.departure = _DEQUANTIZED if self.stays_dense else self.scheme.departure
        keys = [key for layer in layers for key in layer.keys.values()]
        self.kept_keys = [] if self.stays_dense else keys
        self.bytes = sum(tensors[key].nbytes for key in keys)

    def vacate(self) -> None:
        """Takes the parameter out of the model's state, so that it is never allocated.

        A buffer of the stored size stands in for it, which a `device_map` counts and places.
        """
        if self.stays_dense:
            return
        delattr(self.module, self.attribute)
        setattr(self.module, self.attribute, self.parameter.detach())  # For `_init_weights`.
        space = torch.empty(self.bytes, dtype=torch.uint8, device="meta")
        self.module.register_buffer(f"{self.attribute}_space", space, persistent=False)
        self.module.activation_format = self.scheme.activation_format
        if not self.is_experts:
            linears.make_quantized(self.module, self.parameter.dtype)

    def fill(self, tensors: Mapping[str, Tensor]) -> None:
        space = self.attribute if self.stays_dense else f"{self.attribute}_space"
        device = getattr(self.module, space).device
        with _naming(self.projections[0][0]):
            weights = [self.scheme.load(stored) for stored in self._stored(tensors, device)]
            if [tuple(weight.shape) for weight in weights] != list(self._shapes().values()):
                raise ValueError(
                    f"it holds matrices of {[weight.shape for weight in weights]}, but the model "
                    f"has {list(self._shapes().values())}: {WAY_OUT}"
                )
        if self.stays_dense:
            getattr(self.module, space).data.copy_(weights[0].dequantize())
            return
        delattr(self.module, space)
        delattr(self.module, self.attribute)
        for name, weight in zip(self._shapes(), weights, strict=True):
            setattr(self.module, name, weight)
        if self.is_experts:
            self.module.requires_grad_(False)  # `ops.moe` has no gradients for their biases.

    def _shapes(self) -> dict[str, tuple[int, ...]]:
        """Gives the attribute and the shape of each weight that the module gets."""
        if self.stays_dense:
            return {self.attribute: tuple(self.parameter.shape)}
        if not self.is_experts:
            return {self.attribute: (self.module.out_features, self.module.in_features)}
        count, n, k = (self.parameter.mT if self.module.is_transposed else self.parameter).shape
        if self.attribute == "gate_up_proj":
            return dict.fromkeys(("gate_proj", "up_proj"), (count, n // 2, k))
        return {self.attribute: (count, n, k)}

    def _stored(
        self, tensors: Mapping[str, Tensor], device: torch.device
    ) -> Iterator[dict[str, Tensor]]:
        """Reads the tensors of each of those weights, stacked over any experts."""
        for layers in self.projections:
            read = [_read(layer, tensors, device) for layer in layers]
            stored = _stacked(read) if self.is_experts and not layers[0].is_stack else read[0]
            if len(self._shapes()) > len(self.projections):
                yield from self._split(stored)
            else:
                yield stored

    def _split(self, stored: dict[str, Tensor]) -> Iterator[dict[str, Tensor]]:
        """Parts the gate's rows from the up projection's."""
        if not self.projections[0][0].is_stack or any(t.shape[1] % 2 for t in stored.values()):
            raise ValueError(f"its gate and up projections are packed together: {WAY_OUT}")
        halves = (self.module.ops_gating.split(tensor, 1) for tensor in stored.values())
        for half in zip(*halves, strict=True):
            yield dict(zip(stored, half, strict=True))


def _read(layer: Layer, tensors: Mapping[str, Tensor], device: torch.device) -> dict[str, Tensor]:
    wanted = (item for item in layer.keys.items() if not item[0].startswith(_FOR_ACTIVATIONS))
    return {suffix: tensors[key].to(device, copy=True) for suffix, key in wanted}


def _stacked(each: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    kinds = [{suffix: (t.shape, t.dtype) for suffix, t in stored.items()} for stored in each]
    if any(kind != kinds[0] for kind in kinds):
        raise ValueError(f"its experts are not all quantised alike: {WAY_OUT}")
    return {suffix: torch.stack([stored[suffix] for stored in each]) for suffix in each[0]}


@contextlib.contextmanager
def _naming(layer: Layer) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"cannot load {layer.name}, as {error}") from None
