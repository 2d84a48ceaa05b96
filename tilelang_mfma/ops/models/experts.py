"""Puts a model's experts on `ops.moe`, through the `ExpertsInterface` of `transformers`."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, silu
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS, ExpertsInterface

from tilelang_mfma import ops
from tilelang_mfma.ops.checks import autocast
from tilelang_mfma.ops.experts import OAI_ALPHA
from tilelang_mfma.ops.models.fallbacks import dtype_obstacle, warn_of_call, weight_obstacle
from tilelang_mfma.ops.models.linears import as_half, quantized

NAME = "tilelang_mfma"
_ACTIVATIONS = {
    "silu": lambda gate, up, alpha: silu(gate) * up,
    "gelu": lambda gate, up, alpha: gelu(gate) * up,
    "gelu_tanh": lambda gate, up, alpha: gelu(gate, approximate="tanh") * up,
    "swiglu_oai": lambda gate, up, alpha: (up + 1) * gate * torch.sigmoid(alpha * gate),
}


@dataclass(frozen=True)
class ModuleGating:
    """How a module of experts joins its gate and up projections, in the terms of `ops.moe`."""

    activation: str
    limit: float | None
    alpha: float
    is_interleaved: bool

    def split(self, gate_up: Tensor, axis: int) -> tuple[Tensor, ...]:
        """Gives views of the gate's and the up projection's parts. `axis` counts from the first."""
        if self.is_interleaved:
            return gate_up.unflatten(axis, (-1, 2)).unbind(axis + 1)
        return gate_up.unflatten(axis, (2, -1)).unbind(axis)

    def __call__(self, gate_up: Tensor) -> Tensor:
        gate, up = self.split(gate_up, 1)
        if self.limit is not None:
            gate, up = gate.clamp(max=self.limit), up.clamp(-self.limit, self.limit)
        return _ACTIVATIONS[self.activation](gate, up, self.alpha)


def is_experts(module: nn.Module) -> bool:
    """Whether `use_experts_implementation` made the module's class."""
    return hasattr(module, "_apply_gate") and hasattr(module, "has_gate")


def gating_of(module: Any) -> ModuleGating | None:
    """Finds the gating that gives what the module's own does, on numbers from 0.01 to 10,000."""
    has_state = any(part.state_dict() for part in module.children() if part is not None)
    if has_state or not module.has_gate or getattr(module, "has_post_expert_norm", False):
        return None
    # `from_pretrained` may have given the activation a kernel that runs only on the weights' GPU.
    device = "cpu" if module.down_proj.is_meta else module.down_proj.device
    sizes = torch.logspace(-2, 4, 25, device=device, dtype=torch.float32)
    pairs = torch.cartesian_prod(*[torch.cat([-sizes, sizes])] * 2)
    gate_up = torch.cat([pairs, pairs.flip(0)], 1)
    expected = module._apply_gate(gate_up)

    def settings(word: str) -> list[float]:
        numbers = (value for name, value in vars(module).items() if word in name)
        return [float(value) for value in numbers if isinstance(value, int | float)]

    choices = _ACTIVATIONS, [None, *settings("limit")], [*settings("alpha"), OAI_ALPHA]
    for gating in itertools.starmap(ModuleGating, itertools.product(*choices, (False, True))):
        slack = 1e-5 * gating.split(gate_up, 1)[1].abs().clamp(min=1)  # GELU's tail cancels.
        if ((gating(gate_up) - expected).abs() <= 3e-5 * expected.abs() + slack).all():
            return gating
    return None


def prepare(module: Any) -> str | None:
    """Notes what `experts` needs to know of a module, or says why it cannot serve it."""
    if hasattr(module, "ops_gating"):
        return None
    if obstacle := weight_obstacle(module.down_proj):
        return obstacle
    if (gating := gating_of(module)) is None:
        return "ops.moe lacks its activation"
    module.ops_gating, module.ops_fallback = gating, module.config._experts_implementation
    return None


def experts(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """Takes (tokens, features), and each token's experts and their weights."""
    if isinstance(module.down_proj, ops.QuantizedWeight):
        x = quantized(as_half(hidden_states), module.activation_format)
        gate, up, down = module.gate_proj, module.up_proj, module.down_proj
    elif obstacle := _obstacle(module, hidden_states):
        warn_of_call(obstacle)
        return _as_before(module, hidden_states, top_k_index, top_k_weights)
    else:
        x, gate_up, down = map(autocast, (hidden_states, module.gate_up_proj, module.down_proj))
        gate_up, down = (gate_up.mT, down.mT) if module.is_transposed else (gate_up, down)
        gate, up = module.ops_gating.split(gate_up, 1)
    gating = module.ops_gating
    options = {"activation": gating.activation, "limit": gating.limit, "alpha": gating.alpha}
    if module.has_bias:
        gate_up_bias, options["down_bias"] = (bias.to(x.dtype) for bias in _biases(module))
        options["gate_bias"], options["up_bias"] = gating.split(gate_up_bias, 1)
    y = ops.moe(x, gate, up, down, top_k_index, top_k_weights, **options)
    return y.to(hidden_states.dtype)


def _biases(module: Any) -> list[Tensor]:
    return [module.gate_up_proj_bias, module.down_proj_bias] if module.has_bias else []


def _obstacle(module: Any, x: Tensor) -> str | None:
    if not hasattr(module, "ops_gating"):
        return "the experts were made from a patched model's config: patch their own model too"
    weights = module.gate_up_proj, module.down_proj
    if torch.is_grad_enabled() and any(w.requires_grad for w in (*weights, *_biases(module))):
        return "the experts' weights need gradients: freeze them, or use torch.no_grad()"
    return dtype_obstacle(x, *weights)


def _as_before(module: Any, *inputs: Tensor) -> Tensor:
    name = getattr(module, "ops_fallback", NAME)
    if name in (NAME, "eager", None):
        return type(module).forward.__wrapped__(module, *inputs)
    return ALL_EXPERTS_FUNCTIONS[name](module, *inputs)


ExpertsInterface.register(NAME, experts)
