"""The instruction catalogue, and the emitter that turns a tiling into layouts and TIR."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tilelang_mfma.intrinsics.emitter import MatrixCoreIntrinEmitter

__all__ = ["MatrixCoreIntrinEmitter"]


def __getattr__(name: str) -> Any:
    """Imports the emitter on first use: it loads TileLang, which the catalogue does not need."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(".emitter", __name__), name)
