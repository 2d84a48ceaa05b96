"""Makes a function a `torch.library` operator whose derivatives are right, or refused.

Such an operator alone drops a forward-mode tangent without a word, and cannot be differentiated
under `torch.func`. So a call looks for tangents. Under `torch.func`, where an outer transform's are
hidden, it goes through an `autograd.Function` instead, which torch consults at every level. That
would double the host's time for any other call, and Dynamo cannot trace its `jvp`.

A call that nothing could observe skips the dispatcher: see `warm_calls.py`. If it needs a
gradient, it takes a bare `autograd.Function`, which costs a fraction of the operator's.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import torch
from torch.autograd import forward_ad
from torch.utils._pytree import tree_map

from tilelang_mfma.ops.launching import current_recorder
from tilelang_mfma.ops.recording import needs_gradient
from tilelang_mfma.ops.warm_calls import is_observed, recorded, wrapping

Function = Callable[..., Any]


def refuse_tangents(label: str, values: Iterable[Any]) -> None:
    tensors = (value for value in values if isinstance(value, torch.Tensor))
    if any(forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors):
        _refuse_forward_mode(label)


def _refuse_forward_mode(label: str) -> NoReturn:
    raise NotImplementedError(
        f"{label} has no forward-mode derivative, but an input has a tangent: detach that input, "
        "or use torch's own operators under jvp, jacfwd and forward_ad"
    )


def _one_at_a_time(op: Function, info: Any, axes: Any, *inputs: Any) -> tuple[Any, Any]:
    """Loops over `vmap`'s batch. torch's own loop refuses an operator that takes a list."""

    def sample(value: Any, axis: Any, index: int) -> Any:
        if isinstance(axis, list | tuple):
            return [sample(*pair, index) for pair in zip(value, axis, strict=True)]
        return value if axis is None else value.select(axis, index)

    results = [op(*sample(inputs, axes, index)) for index in range(info.batch_size)]
    stacked = tree_map(lambda *parts: torch.stack(parts), *results)
    return stacked, tree_map(lambda _: 0, stacked)


def operator(
    name: str,
    label: str,
    fake: Function,
    backward: Function | None = None,
    keep: Function = lambda ctx, inputs, output: (),
) -> Callable[[Function], Function]:
    """Registers `tilelang_mfma::name`.

    Args:
        label: What a refusal calls it.
        fake: Makes the outputs, without their values.
        backward: As for `autograd.Function`.
        keep: As its `setup_context`, but it returns the tensors to save.
    """

    def refuse_backward(*_: Any) -> NoReturn:
        raise NotImplementedError(
            f"{label} has no derivative, but a gradient through it is needed: detach its inputs, "
            "or use torch's own operators for this step"
        )

    derivative = backward or refuse_backward

    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.save_for_backward(*keep(ctx, inputs, output))

    def forward(ctx: Any, *inputs: Any) -> Any:
        """Takes the operator's inputs, and then a function that makes its output."""
        setup_context(ctx, inputs[:-1], output := inputs[-1]())
        return output

    def gradients(ctx: Any, *outputs: Any) -> Any:
        return *derivative(ctx, *outputs), None

    unobserved = _autograd_function(name, forward=forward, backward=gradients)

    def register(function: Function) -> Function:
        schema = torch.library.infer_schema(function, mutates_args=())
        op = torch.library.custom_op(
            f"tilelang_mfma::{name}", recorded(function), mutates_args=(), schema=schema
        )
        op.register_fake(fake)
        op.register_autograd(derivative, setup_context=setup_context)
        op.register_vmap(functools.partial(_one_at_a_time, op))
        run = recorded(function, op)

        transformed = _autograd_function(
            name,
            forward=lambda *inputs: op(*inputs),
            setup_context=setup_context,
            backward=derivative,
            jvp=lambda *_: _refuse_forward_mode(label),
            vmap=lambda *inputs: _one_at_a_time(dispatch, *inputs),
        )

        def dispatch(*inputs: Any) -> Any:
            if not torch.compiler.is_compiling():
                if torch._C._are_functorch_transforms_active():
                    return transformed.apply(*inputs)
                recorder = current_recorder()
                if recorder or not is_observed():
                    if not needs_gradient(inputs):
                        return run(*inputs)
                    if recorder:
                        return recorder.differentiate(unobserved, function, inputs)
                    return unobserved.apply(*inputs, functools.partial(run, *inputs))
            refuse_tangents(label, inputs)
            return op(*inputs)

        return wrapping(function, dispatch)

    return register


def _autograd_function(name: str, **methods: Function) -> Any:
    members = {key: staticmethod(method) for key, method in methods.items()}
    return type(name, (torch.autograd.Function,), members)
