"""A compiled translation unit, its cache, and what its kernels use."""

from __future__ import annotations

import functools
import re
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

from .compilers import Compiler, find_compiler
from .store import Store, digest

_STORE = Store("builds")
_OWN_HEADERS = re.compile(r'^\s*#\s*include\s*(?:"|</)', re.MULTILINE)


class SpillWarning(UserWarning):
    """A kernel keeps values in scratch memory: it is right, but slow."""


@dataclass(frozen=True)
class Resources:
    """What one kernel uses. The fields are named as in the code object's metadata."""

    vgpr_count: int
    """VGPRs and AGPRs together."""
    agpr_count: int
    sgpr_count: int
    vgpr_spill_count: int
    sgpr_spill_count: int
    private_segment_fixed_size: int
    """Scratch bytes per lane."""
    group_segment_fixed_size: int
    """Static LDS bytes."""


@dataclass(frozen=True)
class Build:
    source: str = field(repr=False)
    arch: str
    flags: tuple[str, ...]
    compiler: Compiler

    @functools.cached_property
    def assembly(self) -> str:
        def make() -> bytes:
            return self.compiler.assembly(self.source, self.arch, self.flags).encode()

        return self._cached("s", make).decode()

    @functools.cached_property
    def code_object(self) -> bytes:
        """The loadable binary, linked when first asked for."""
        return self._cached(
            "hsaco",
            lambda: self.compiler.code_object(self.source, self.assembly, self.arch, self.flags),
        )

    @functools.cached_property
    def resources(self) -> Mapping[str, Resources]:
        """By kernel symbol."""
        kernels = {}
        for entry in self.assembly.partition("amdhsa.kernels:")[2].split("\n  - ")[1:]:
            values = dict(re.findall(r"^(?:    )?\.(\w+): +(\S+)$", entry, re.MULTILINE))
            if "name" in values:
                numbers = (int(values.get(name, 0)) for name in Resources.__annotations__)
                kernels[values["name"].strip("'")] = Resources(*numbers)
        return kernels

    def _cached(self, suffix: str, make: Callable[[], bytes]) -> bytes:
        if self._reads_own_headers():
            return make()
        key = f"{digest(self.compiler.identity, self.arch, self.flags, self.source)}.{suffix}"
        if (content := _STORE.get(key)) is None:
            _STORE.put(key, content := make())
        return content

    def _reads_own_headers(self) -> bool:
        """Whether the code depends on files of the user's, which no key covers."""
        searched = any(flag.startswith(("-I", "-i", "--include", "@")) for flag in self.flags)
        return searched or bool(_OWN_HEADERS.search(self.source))


def build(source: str, arch: str, flags: Iterable[str] = ()) -> Build:
    """Compile HIP source for a chip such as `gfx942`, warning of any kernel that spills."""
    if not re.fullmatch(r"gfx[\w-]+(:\w+[+-])*", arch):
        raise ValueError(f"{arch!r} is not an AMD GPU architecture: give one such as 'gfx942'")
    if isinstance(flags, str):
        raise TypeError(f"flags is the string {flags!r}: give a list of arguments")
    result = Build(source, arch, tuple(flags), find_compiler())
    for symbol, used in result.resources.items():
        warn_of_spill(symbol, arch, used.vgpr_spill_count, used.private_segment_fixed_size)
    return result


def warn_of_spill(symbol: str, arch: str, registers: int, scratch_bytes: int) -> None:
    """Registers that spill only as far as the AGPRs use no scratch, and pass in silence."""
    if not scratch_bytes:
        return
    if registers:
        cause, cure = f"spills {registers} vector registers", "use a smaller tile or more threads"
    else:
        cause, cure = "keeps a local array in memory", "index it with constants, or unroll its loop"
    warnings.warn(
        f"{symbol} {cause} on {arch}, using {scratch_bytes} bytes of scratch per lane, which is "
        f"slow: {cure}",
        SpillWarning,
        stacklevel=3,
    )
