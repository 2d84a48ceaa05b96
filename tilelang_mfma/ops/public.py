"""Gives the operators as users call them: with DTensors, and with their warm calls recorded."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from tilelang_mfma.ops import activations, decoding, experts, kkt, matmul, prefill, sharding
from tilelang_mfma.ops.warm_calls import Function, recorded, wrapping


def published(
    function: Function, axes_of: Callable[[sharding.Arguments], sharding.Axes]
) -> Function:
    """Wraps an operator that takes plain tensors. Its signature and docstring stay."""
    name, parameters = f"ops.{function.__name__}", tuple(inspect.signature(function).parameters)

    def observable(*args: Any, **kwargs: Any) -> Any:
        if not any(sharding.is_distributed(value) for value in (*args, *kwargs.values())):
            return function(*args, **kwargs)
        from tilelang_mfma.ops.distributed import call_on_shards  # It imports torch's DTensor.

        def on_shards(shards: sharding.Arguments) -> Any:
            positional = [shards[key] for key in parameters[: len(args)]]
            return local(*positional, *args[len(parameters) :], **{k: shards[k] for k in kwargs})

        given = {**dict(zip(parameters, args, strict=False)), **kwargs}
        return call_on_shards(name, on_shards, axes_of(given), given)

    local = recorded(function)
    return recorded(function, wrapping(function, observable))


attention = published(prefill.attention, sharding.attention)
chunk_kkt = published(kkt.chunk_kkt, sharding.chunk_kkt)
linear = published(matmul.linear, sharding.linear)
mla_decode = published(decoding.mla_decode, sharding.mla_decode)
moe = published(experts.moe, sharding.moe)
paged_attention = published(decoding.paged_attention, sharding.paged_attention)
quantize = published(activations.quantize, sharding.quantize)
