"""MFMA matrix kernels for TileLang on AMD Instinct GPUs."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from . import forks, snapshot

if TYPE_CHECKING:
    from . import ops
    from .intrinsics.preshuffle import preshuffle
    from .runtime.libraries import load
    from .runtime.naming import named_by
    from .runtime.tuning import gemm_configs
    from .seams.backend import disable, enable
    from .tools.plot import plot_layout
    from .tools.reporting import report

__all__ = [
    "disable",
    "enable",
    "gemm_configs",
    "load",
    "named_by",
    "ops",
    "plot_layout",
    "preshuffle",
    "report",
]

# Each name is imported on first use: TileLang takes seconds to load, and the simulator needs none
# of it.
_HOMES = {
    "disable": "seams.backend",
    "enable": "seams.backend",
    "gemm_configs": "runtime.tuning",
    "load": "runtime.libraries",
    "named_by": "runtime.naming",
    "ops": "ops",
    "plot_layout": "tools.plot",
    "preshuffle": "intrinsics.preshuffle",
    "report": "tools.reporting",
}
_TILELANG = "0.1.16"


def _require_tilelang() -> None:
    try:
        found = importlib.import_module("tilelang").__version__
    except ModuleNotFoundError as error:
        if error.name != "tilelang":
            raise
        found = "none"
    if found.partition("+")[0] != _TILELANG:
        pinned = ", after any package that pins another, such as vLLM or SGLang" * (found != "none")
        raise ImportError(
            f"tilelang-mfma needs TileLang {_TILELANG}, and found {found}: "
            f"run `pip install tilelang=={_TILELANG}`{pinned}"
        ) from None


snapshot.serve_imports(explain_failure=_require_tilelang)
forks.install()


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name != "plot_layout":  # It draws instructions without TileLang.
        _require_tilelang()
    home = importlib.import_module(f".{_HOMES[name]}", __name__)
    globals()[name] = value = home if name == _HOMES[name] else getattr(home, name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
