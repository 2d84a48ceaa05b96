"""Makes a model's attention masks, through `transformers.AttentionMaskInterface`.

A causal or sliding-window mask, with any padding or packing, is only described: it is a `Band`.
The model carries that to its layers inside a `BandMask`. Any other mask is the additive one of
eager attention.
"""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from transformers import masking_utils
from transformers.utils.import_utils import is_tracing

MaskFunction = Callable[..., Any]


@dataclass(frozen=True)
class Band:
    """The keys that each query sees, in the terms of `ops.attention` with `align_ends`."""

    keys: int
    """How many keys there are up to the last query's own. A static cache has more."""
    is_causal: bool = False
    window: int | None = None
    padding: Tensor | None = None
    """Of (batch, 1, 1, keys), and False for padding."""
    starts: tuple[Tensor, Tensor] | None = None
    """Where packed sequences start, among the whole batch's queries and among its keys."""

    def visible(self, batch: int, queries: int, keys: int, device: torch.device) -> Tensor:
        """Writes it out, as booleans that broadcast to (batch, 1, queries, keys)."""
        places = torch.arange(keys, device=device)
        behind = torch.arange(self.keys - queries, self.keys, device=device)[:, None] - places
        seen = behind >= 0 if self.is_causal else (places < self.keys)[None]
        if self.window is not None:
            seen = seen & (behind.abs() < self.window)
        if self.padding is not None:
            seen = seen & _padded(self.padding, keys)
        if self.starts is not None:
            of_query = _sequences(self.starts[0], batch, queries)
            of_key = _padded(_sequences(self.starts[1], batch, self.keys), keys)
            seen = seen & (of_query.mT == of_key)
        return seen.expand(batch, 1, queries, keys)


def _padded(tensor: Tensor, size: int) -> Tensor:
    return torch.nn.functional.pad(tensor, (0, size - tensor.shape[-1]))


def _sequences(starts: Tensor, batch: int, length: int) -> Tensor:
    """Numbers each token's sequence, as (batch, 1, 1, length)."""
    tokens = torch.arange(batch * length, device=starts.device).view(batch, 1, 1, length)
    return torch.searchsorted(starts.long(), tokens, right=True)


def additive(visible: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.where(visible, visible.new_zeros((), dtype=dtype), torch.finfo(dtype).min)


class BandMask(Tensor):
    """Eager attention's mask, which takes no memory until something other than ours reads it.

    Some models cut, extend or add to their masks. They get the true values, so need not be known.
    """

    band: Band
    written: Tensor | None

    @staticmethod
    def of(band: Band, shape: tuple[int, ...], dtype: torch.dtype, device: Any) -> BandMask:
        mask = torch.zeros((), dtype=dtype, device=device).expand(shape).as_subclass(BandMask)
        mask.band, mask.written = band, None
        return mask

    def written_out(self) -> Tensor:
        if self.written is None:
            batch, _, queries, keys = self.shape
            visible = self.band.visible(batch, queries, keys, self.device)
            self.written = additive(visible, self.dtype).contiguous()
        return self.written

    def is_intact(self) -> bool:
        """Whether it is certain that nothing has changed it in place."""
        if self.written is None:
            return True
        is_counted = not (torch.compiler.is_compiling() or self.written.is_inference())
        return is_counted and self.written._version == 0

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is Tensor.contiguous:  # `generate` calls it on the masks of a static cache.
            return args[0]
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        if not _METADATA.fullmatch(name):
            args, kwargs = tree_map_only(BandMask, BandMask.written_out, (args, kwargs))
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))


_METADATA = re.compile(
    r"_?is_(?!nonzero)\w+|shape|size|ndim|dim|numel|dtype|device|layout|stride|storage_offset"
    r"|untyped_storage|_base|_version|requires_grad|grad|grad_fn"
)
"""What can be asked of a tensor without reading it, as Dynamo does of a graph's inputs."""


def make_mask(**given: Any) -> Tensor | None:
    """Takes the place of `masking_utils.eager_mask`."""
    band = _band(**given)
    if band is None:
        return masking_utils.eager_mask(**given)
    if not (band.is_causal or band.window) and band.padding is None and band.starts is None:
        return None
    shape = given["batch_size"], 1, given["q_length"], given["kv_length"]
    return BandMask.of(band, shape, given.get("dtype", torch.float32), given.get("device"))


def _band(
    *,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: MaskFunction = masking_utils.causal_mask_function,
    attention_mask: Tensor | None = None,
    local_size: int | None = None,
    allow_is_causal_skip: bool = False,
    allow_is_bidirectional_skip: bool = False,
    use_vmap: bool = False,
    config: Any = None,
    **_: Any,
) -> Band | None:
    """Describes the mask, if that is proven to be a band.

    `transformers` allows a skip only where it has laid nothing over a causal or bidirectional mask
    but a `local_size`, which is a sliding window or a chunk.
    """
    is_chunked = local_size == getattr(config, "attention_chunk_size", None)
    is_sliding = local_size == getattr(config, "sliding_window", None) and not is_chunked
    if use_vmap or not (local_size is None or is_sliding):
        return None
    starts, is_causal = None, allow_is_causal_skip
    if not (allow_is_causal_skip or allow_is_bidirectional_skip):
        if (packing := _packing(mask_function)) is None:
            return None
        starts, is_causal = packing
    band = Band(kv_length, is_causal, starts=None if starts is None else (starts, starts))
    if is_causal or local_size is not None:
        if isinstance(q_offset, Tensor):  # A static cache keeps its length on the device.
            return None
        keys = q_offset + q_length - kv_offset
        if keys > kv_length or (keys < kv_length and not is_causal):
            return None
        window = local_size if local_size is None or is_causal else local_size + 1
        band = replace(band, keys=keys, window=window)
    if attention_mask is None:
        return band
    padding = _padded(attention_mask[:, kv_offset:].bool(), band.keys)
    if not is_tracing(padding) and padding.all():  # One wait for the GPU, before the first layer.
        return band
    return replace(band, padding=padding[:, None, None])


def _packing(function: MaskFunction) -> tuple[Tensor, bool] | None:
    """Gives the starts of a band that is packed by `position_ids`, and whether it is causal.

    `transformers` has then made `and_masks(remap_positions_for_packed_sequence(band),
    packed_sequence_mask_function(numbers))`. Dynamo cannot look into those closures.
    """
    if torch.compiler.is_compiling():
        return None
    parts = _arguments(function, masking_utils.and_masks).get("mask_functions", ())
    if len(parts) != 2:
        return None
    band = _arguments(parts[0], masking_utils.remap_positions_for_packed_sequence)
    packed = _arguments(parts[1], masking_utils.packed_sequence_mask_function)
    if not (band and packed) or is_tracing(numbers := packed["packed_sequence_mask"]):
        return None
    is_start = numbers.diff(prepend=numbers[:, :1] - 1).flatten() != 0
    starts = torch.cat([is_start, is_start.new_ones(1)]).nonzero().flatten().int()
    first, second = torch.arange(2, device="cpu")
    return starts, not band["mask_function"](first, first, first, second)


def _arguments(closure: MaskFunction, maker: Callable[..., MaskFunction]) -> dict[str, Any]:
    """Gives the arguments with which `maker` made this closure, or none if it did not."""
    is_made = getattr(closure, "__code__", None) in maker.__code__.co_consts[1:]
    return dict(inspect.getclosurevars(closure).nonlocals) if is_made else {}
