"""Puts a model's attention on `ops.attention`, through `transformers.AttentionInterface`."""

from __future__ import annotations

import functools
import inspect
import re
import sys
from dataclasses import replace
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.utils import output_capturing

from tilelang_mfma import ops
from tilelang_mfma.ops.attention_inputs import LARGEST_HEAD
from tilelang_mfma.ops.models.fallbacks import dtype_obstacle, warn_of_call
from tilelang_mfma.ops.models.masks import Band, BandMask, additive, make_mask

OVER_EAGER, OVER_SDPA = NAMES = "tilelang_mfma+eager", "tilelang_mfma+sdpa"
"""Our implementations, each named with the one that takes the calls that it cannot serve."""

_SERVED = {"scaling", "softcap", "s_aux", "position_bias", "is_causal"}
_SERVED |= {"cu_seq_lens_q", "cu_seq_lens_k"}
_IGNORED = {
    *("sliding_window", "position_ids", "cache_position", "seq_idx"),  # The mask has them.
    *("max_length_q", "max_length_k", "deterministic"),  # For FlashAttention's launches.
    *("cache", "use_cache", "return_dict", "output_hidden_states", "output_router_logits"),
    *("labels", "shift_labels", "num_items_in_batch", "logits_to_keep", "token_type_ids"),
}
"""Keywords that a model hands on to its attention function, and that do not change the result."""
_EXCLUDES_OTHER_NAMES = re.compile(r"""_attn_implementation (!=|not in) [(\["']""")


def attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    is_over_sdpa: bool,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    """Takes (batch, heads, length, head_dim), and gives (batch, length, heads, head_dim)."""
    band, mask = _band_and_mask(module, query, key, attention_mask, is_over_sdpa, options)
    if obstacle := _obstacle(query, key, value, options):
        warn_of_call(obstacle)
        return _as_before(module, query, key, value, band, mask, is_over_sdpa, options)
    q, k, v = query, key[:, :, : band.keys], value[:, :, : band.keys]
    if (bias := options.get("position_bias")) is not None:
        mask = _joined(bias[..., : band.keys], mask)
    attend = functools.partial(
        ops.attention,
        is_causal=band.is_causal,
        window=band.window,
        align_ends=True,
        enable_gqa=True,
        scale=options.get("scaling"),
        softcap=options.get("softcap"),
        sinks=options.get("s_aux"),
    )
    if band.starts is None:
        mask = _joined(mask, band.padding)
    elif mask is None and band.padding is None:
        rows = (x.transpose(1, 2).flatten(0, 1) for x in (q, k, v))
        out = attend(*rows, cu_seqlens_q=band.starts[0], cu_seqlens_k=band.starts[1])
        return out.unflatten(0, (len(q), q.shape[2])).contiguous(), None
    else:
        mask = _joined(mask, band.visible(len(q), q.shape[2], band.keys, q.device))
    return attend(q, k, v, attn_mask=mask).transpose(1, 2).contiguous(), None


def _band_and_mask(
    module: nn.Module,
    q: Tensor,
    k: Tensor,
    mask: Tensor | None,
    is_over_sdpa: bool,
    options: dict[str, Any],
) -> tuple[Band, Tensor | None]:
    """Splits what a query sees into a band, and a mask for anything else."""
    queries, keys = q.shape[2], k.shape[2]
    # A multimodal model hands its text's `cu_seq_lens` to the image encoder too.
    is_text = mask is not None or hasattr(getattr(module, "config", None), "vocab_size")
    if isinstance(mask, BandMask) and mask.shape[2:] == (queries, keys) and mask.is_intact():
        band, mask = mask.band, None
    elif mask is not None:
        band, mask = Band(keys), mask[..., :keys]
    else:  # Eager attention then sees every key, but SDPA asks the layer.
        is_causal = options.get("is_causal")
        is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
        band = Band(keys)
        if is_over_sdpa and is_causal and queries > 1:
            band = Band(min(queries, keys), is_causal=True)
    starts = options.get("cu_seq_lens_q"), options.get("cu_seq_lens_k")
    if is_text and starts[0] is not None and starts[1] is not None:
        band = replace(band, starts=(starts[0], starts[1]))
    return band, mask


def _joined(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    """Applies two masks, each of which is boolean, additive or absent."""
    if first is None or second is None:
        return second if first is None else first
    if first.dtype == torch.bool:
        return first & second if second.dtype == torch.bool else _joined(second, first)
    if second.dtype == torch.bool:
        return torch.where(second, first, torch.finfo(first.dtype).min)
    return first + second


def _wants_weights(options: dict[str, Any]) -> bool:
    """Whether `output_attentions` is set. Not every model hands it on to its layers."""
    collector = output_capturing._active_collector
    collected = collector.global_var if torch.compiler.is_compiling() else collector.get()
    return bool(options.get("output_attentions")) or "attentions" in (collected or ())


def _obstacle(q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> str | None:
    if _wants_weights(options):
        return "output_attentions asks for weights that flash attention never stores"
    if options.get("dropout"):
        return "attention has dropout: set it to 0 in the model's config"
    if max(q.shape[-1], v.shape[-1]) > LARGEST_HEAD:
        return f"attention's head_dim is over {LARGEST_HEAD}"
    for name, value in options.items():
        is_known = name in _SERVED or name in _IGNORED or name == "dropout"
        if not (is_known or value is None or value is False):
            return f"attention is given the unknown keyword {name}"
    return dtype_obstacle(q, k, v)


def _as_before(
    module: nn.Module,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    band: Band,
    mask: Tensor | None,
    is_over_sdpa: bool,
    options: dict[str, Any],
) -> tuple[Tensor, Tensor | None]:
    """Calls SDPA if the model had it and it will do, or else the model's eager attention."""
    queries, keys, eager = q.shape[2], k.shape[2], _eager_of(type(module))
    needs_eager = _wants_weights(options) or any(
        options.get(name) is not None for name in ("softcap", "s_aux")
    )
    uses_sdpa = eager is None or (is_over_sdpa and not needs_eager)
    is_plain = band.window is None and band.padding is None and band.starts is None
    is_causal = band.is_causal and (queries > 1 or band.keys < keys)
    sdpa_masks = uses_sdpa and is_plain and mask is None and band.keys == queries > 1
    if not (sdpa_masks or (is_plain and not is_causal)):
        mask = _joined(mask, band.visible(len(q), queries, keys, q.device))
    if uses_sdpa or eager is None:
        options = {**options, "is_causal": is_causal and sdpa_masks}
        return sdpa_attention_forward(module, q, k, v, mask, **options)
    if mask is not None and mask.dtype == torch.bool:
        mask = additive(mask, q.dtype)
    return getattr(sys.modules[eager[0]], eager[1])(module, q, k, v, mask, **options)


@torch.compiler.assume_constant_result
def _eager_of(layer: type) -> tuple[str, str] | None:
    """Names the module and the function that a layer gives the interface as its default."""
    for base in layer.__mro__[:-2]:
        for method in map(inspect.unwrap, filter(inspect.isfunction, vars(base).values())):
            if "ALL_ATTENTION_FUNCTIONS" in method.__code__.co_names:
                for name in method.__code__.co_names:
                    if "eager" in name and name in method.__globals__:
                        return method.__module__, name
    return None


def obstacle_in(model: Any) -> str | None:
    """Says why a `PreTrainedModel` must keep its attention, if it must."""
    fused = model._supports_sdpa or model._supports_flash_attn or model._supports_flex_attn
    if not (model._can_set_attn_implementation() and (fused or model._supports_attention_backend)):
        return "its attention is its own, and not one that transformers can replace"
    if model.config.output_attentions:
        return "its config sets output_attentions, and flash attention never stores those"
    files = {sys.modules[base.__module__] for base in type(model).__mro__}
    models = (file for file in files if file.__name__.startswith("transformers.models."))
    if any(_EXCLUDES_OTHER_NAMES.search(inspect.getsource(file)) for file in models):
        return "its attention works only with the implementations that it names"
    return None


def name_for(config: Any, supports_sdpa: bool) -> str:
    """Picks the implementation that falls back on the config's own, or the nearest to that."""
    before = config._attn_implementation
    if before in NAMES:
        return str(before)
    return OVER_SDPA if supports_sdpa and before not in ("eager", None) else OVER_EAGER


for _name in NAMES:
    _function = functools.partial(attention, is_over_sdpa=_name == OVER_SDPA)
    transformers.AttentionInterface.register(_name, _function)
    transformers.AttentionMaskInterface.register(_name, make_mask)
