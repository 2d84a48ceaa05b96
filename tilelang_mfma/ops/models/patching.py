"""Walks a model, and patches each part that the operators can serve."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from typing import Any

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from tilelang_mfma.ops.models import attention, experts, linears
from tilelang_mfma.ops.models.fallbacks import Unserved


def patch(model: nn.Module) -> list[Unserved]:
    """Patches the model in place, and lists what it has left."""
    _copy_configs(model)
    return [*_patch_linears(model), *_patch_attention(model), *_patch_experts(model)]


def _configs(module: nn.Module) -> dict[str, PreTrainedConfig]:
    return {name: c for name, c in vars(module).items() if isinstance(c, PreTrainedConfig)}


def _copy_configs(model: nn.Module) -> None:
    """Gives the model configs of its own, since they choose its attention and may be shared."""
    copies: dict[int, Any] = {}
    for module in model.modules():
        vars(module).update(copy.deepcopy(_configs(module), copies))


def _patch_linears(model: nn.Module) -> Iterator[Unserved]:
    for name, module in model.named_modules():
        if isinstance(module, linears.KINDS) and (obstacle := linears.patch(module)):
            yield Unserved(name or type(module).__name__, obstacle)


def _own_modules(module: nn.Module) -> Iterator[nn.Module]:
    """Lists a module and those within it, short of any other `PreTrainedModel`."""
    yield module
    for child in module.children():
        if not isinstance(child, PreTrainedModel):
            yield from _own_modules(child)


def _patch_attention(model: nn.Module) -> Iterator[Unserved]:
    """Switches each config, unless an attention layer that must stay as it is shares it."""
    chosen, kept = {}, set[int]()
    for name, part in model.named_modules():
        if isinstance(part, PreTrainedModel):
            obstacle = attention.obstacle_in(part)
        elif part is model:
            obstacle = "its attention is not within a PreTrainedModel"
        else:
            continue
        modules = list(_own_modules(part))
        configs = {id(c): c for module in modules for c in _configs(module).values()}
        if obstacle is None:
            chosen.update({key: (c, part._supports_sdpa) for key, c in configs.items()})
        elif any("attention" in type(module).__name__.lower() for module in modules):
            kept.update(configs)
            yield Unserved(name or type(part).__name__, obstacle)
    for key, (config, supports_sdpa) in chosen.items():
        if key not in kept:  # The key "" leaves its sub-configs to their own models.
            config._attn_implementation = {"": attention.name_for(config, supports_sdpa)}


def _patch_experts(model: nn.Module) -> Iterator[Unserved]:
    """Switches each config all of whose experts can be served."""
    chosen, kept = {}, set[int]()
    for name, module in model.named_modules():
        if experts.is_experts(module):
            config: Any = module.config
            chosen[id(config)] = config
            if obstacle := experts.prepare(module):
                kept.add(id(config))
                yield Unserved(name or type(module).__name__, obstacle)
        elif type(module).__name__.endswith("Experts") and list(module.parameters(recurse=False)):
            yield Unserved(
                name, "its experts are its own, and not ones that transformers can replace"
            )
    for key, config in chosen.items():
        if key not in kept:
            config._experts_implementation = {"": experts.NAME}
