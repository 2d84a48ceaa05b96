"""Prints the stages of a kernel, for `tilelang-mfma stages`."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

from tilelang.transform.pass_config import normalize_pass_configs

from tilelang_mfma.runtime.lowered import lower_quietly
from tilelang_mfma.seams.stages import watching
from tilelang_mfma.tools.compiled import Compiled
from tilelang_mfma.tools.stages import STAGES, verify


def print_stages(load: Callable[[], Any], wanted: Collection[str]) -> None:
    """Prints and verifies the stages of what `load` compiles, or those that it gets through."""
    reached: list[tuple[str, Any]] = []

    def show(stage: str, value: Any) -> None:
        if stage in wanted:
            print(f"== {stage}\n{STAGES[stage].text(value)}\n")
        verify(stage, value)

    try:
        with watching(lambda *found: reached.append(found)):
            kernel = load()
    except Exception:
        last = max((at for at, (stage, _) in enumerate(reached) if stage == "tir"), default=0)
        for found in reached[last:]:
            show(*found)
        raise
    executable = Compiled(kernel).executable
    with watching(show):  # Again, as the kernel may have come from a cache.
        settings = normalize_pass_configs(kernel.pass_configs)
        lower_quietly(kernel.prim_func, kernel.backend_context, settings)
    texts = {"hip": executable.lowered.source, "assembly": executable.build.assembly}
    for stage, text in texts.items():
        if stage in wanted:
            print(f"== {stage}\n{text}\n")
