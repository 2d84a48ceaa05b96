"""Runs models of `transformers` on the operators, as `docs/models.md` describes.

The other files here import `transformers`, so none is imported before it is needed.
"""

from __future__ import annotations

import os
from typing import Any

import torch


def patch_model(model: torch.nn.Module | str | os.PathLike[str], **options: Any) -> Any:
    """Puts a model on `linear`, `attention` and `moe`, in place, and returns it.

    What they cannot serve stays as it was, with a warning.

    Args:
        model: A model, or the folder or hub name of one to load. A quantised checkpoint's weights
            are loaded as they are stored.
        options: For loading: those of `from_pretrained`, and `model_class`, which is by default
            the class that saved the checkpoint.
    """
    from tilelang_mfma.ops.models import fallbacks, loading, patching

    if isinstance(model, str | os.PathLike):
        model = loading.load(model, **options)
    elif not isinstance(model, torch.nn.Module):
        raise TypeError(
            f"model is a {type(model).__name__}: pass a torch.nn.Module, a folder or a hub name"
        )
    elif options:
        raise TypeError(
            f"{', '.join(options)} can only apply to loading, but the model is already loaded: "
            "pass its folder or hub name, or no options"
        )
    fallbacks.warn_of_parts([*loading.departures(model), *patching.patch(model)])
    return model
