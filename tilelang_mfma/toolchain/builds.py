"""Builds a source with the first compiler that can, caches the result, and warns of spills."""

from __future__ import annotations

import contextlib
import functools
import re
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from . import scales
from .compilers import (
    CompileError,
    Compiler,
    Hipcc,
    compilers_for,
    find_zig,
    refuse_simulators_print,
    require_hipcc,
)
from .listings import FEW_BYTES, Listing, Resources, spills_in_a_loop
from .store import Store, digest
from .wait_states import padded
from .waves import KERNEL, with_launch_bounds

_STORE = Store("builds")
_GRID_SYNC = "cooperative_groups::this_grid"
_OWN_HEADERS = re.compile(r'^\s*#\s*include\s*(?:"|</)', re.MULTILINE)
_VGPRS = 256


class SpillWarning(UserWarning):
    """A kernel keeps values in scratch memory: it is right, but slow."""


@dataclass(frozen=True)
class Build(Listing):
    source: str = field(repr=False)
    flags: tuple[str, ...]
    compiler: Compiler

    @functools.cached_property
    def code_object(self) -> bytes:
        """The loadable binary, linked when first asked for."""
        inputs = self.source, self.arch, self.flags
        make = functools.partial(self.compiler.code_object, assembly=self.assembly)
        return _cached(self.compiler, "hsaco", make, *inputs)


def build(source: str, arch: str, flags: Iterable[str] = ()) -> Build:
    """Compile HIP source for a chip such as `gfx942`, warning of any kernel that spills."""
    return _first_build(source, arch, flags, for_gpu=False)


def build_for_gpu(source: str, arch: str, flags: Iterable[str] = ()) -> Build:
    """The same build, unless it prints, which on a GPU takes ROCm's library."""
    return _first_build(source, arch, flags, for_gpu=True)


def build_with_hipcc(source: str, arch: str, flags: Sequence[str]) -> Build:
    """The device code of a source that may have host code too, which makes its own launches."""
    result = build_with(require_hipcc(), source, arch, flags)
    _warn_of_spills(result)
    return result


def build_with(compiler: Compiler, source: str, arch: str, flags: Sequence[str]) -> Build:
    """Every build is made here, and its code object is assembled from the padded text."""

    def make(source: str, arch: str, flags: Sequence[str]) -> bytes:
        if isinstance(compiler, Hipcc):
            text = compiler.assembly(for_hipcc(source, arch, flags), arch, flags)
        else:
            text = compiler.assembly(with_launch_bounds(source), arch, flags)
        if ".amdgcn_target" not in text:
            raise CompileError(
                f"{compiler.name} wrote no machine code with compile_flags {list(flags)}, so its "
                "wait states cannot be checked: leave out any flag that defers code generation to "
                "the linker, such as -fgpu-rdc or -flto",
                source,
            )
        if not scales.are_in_vgprs(text):
            raise CompileError(
                f"{compiler.name} keeps an MX scale in an SGPR or a constant, which {arch} "
                "misreads: pass the scales through a VGPR, or use a newer compiler",
                source,
            )
        return padded(text).encode()

    text = _cached(compiler, "s", make, source, arch, flags)
    return Build(arch, text.decode(), source, tuple(flags), compiler)


def for_hipcc(source: str, arch: str, flags: Sequence[str]) -> str:
    """The source with the launch bounds that keep its loops.

    Given room for more than 256 registers, ROCm's LLVM keeps accumulators in AGPRs and copies them
    on every iteration. So a kernel that the bundled compiler fits in 256 asks for two waves a SIMD.
    """
    fitting: Mapping[str, Resources] = {}
    if zig := find_zig():
        with contextlib.suppress(CompileError):  # It needs ROCm, so nothing is known of it.
            fitting = build_with(zig, source, arch, flags).resources

    def bounded(kernel: re.Match[str]) -> str:
        used = fitting.get(kernel["name"])
        fits = used is not None and not used.agpr_count and used.vgpr_count <= _VGPRS
        return f"{kernel['opening']}, 2) {kernel['name']}(" if fits else kernel[0]

    return KERNEL.sub(bounded, with_launch_bounds(source))


def _first_build(source: str, arch: str, flags: Iterable[str], for_gpu: bool) -> Build:
    if not re.fullmatch(r"gfx[\w-]+(:\w+[+-])*", arch):
        raise ValueError(f"{arch!r} is not an AMD GPU architecture: give one such as 'gfx942'")
    if isinstance(flags, str):
        raise TypeError(f"flags is the string {flags!r}: give a list of arguments")
    if _GRID_SYNC in source:
        raise CompileError(
            "T.sync_grid needs a cooperative launch, which the default backend, the simulator and "
            "exported libraries do not make: split the kernel into two T.Kernel blocks, or compile "
            "it with execution_backend='cython', on a GPU with ROCm's hipcc",
            source,
        )
    flags = tuple(flags)

    def attempt(compiler: Compiler) -> Build:
        result = build_with(compiler, source, arch, flags)
        if for_gpu:
            refuse_simulators_print(result.assembly, source)
        return result

    first, *second = compilers_for(arch)
    try:
        result = attempt(first)
    except CompileError:
        if not second:
            raise
        result = attempt(*second)
    _warn_of_spills(result)
    return result


def _cached(
    compiler: Compiler,
    suffix: str,
    make: Callable[[str, str, Sequence[str]], bytes],
    source: str,
    arch: str,
    flags: Sequence[str],
) -> bytes:
    searches = any(flag.startswith(("-I", "-i", "--include", "@")) for flag in flags)
    if searches or _OWN_HEADERS.search(source):  # No key covers the user's files.
        return make(source, arch, flags)
    key = f"{digest(compiler.identity, arch, tuple(flags), source)}.{suffix}"
    if (content := _STORE.get(key)) is None:
        _STORE.put(key, content := make(source, arch, flags))
    return content


def _warn_of_spills(build: Build) -> None:
    """Registers that spill only as far as the AGPRs pass in silence, as do a few outside loops."""
    for symbol, used in build.resources.items():
        scratch_bytes = used.private_segment_fixed_size
        is_slight = scratch_bytes <= FEW_BYTES and used.vgpr_spill_count
        if not scratch_bytes or (is_slight and not spills_in_a_loop(build.assembly)):
            continue
        cause, cure = "keeps a local array in memory", "index it with constants, or unroll its loop"
        if used.vgpr_spill_count:
            cause = f"spills {used.vgpr_spill_count} vector registers"
            cure = "use a smaller tile or more threads"
        warnings.warn(
            f"{symbol} {cause} on {build.arch}, using {scratch_bytes} bytes of scratch per lane, "
            f"which is slow: {cure}",
            SpillWarning,
            stacklevel=4,
        )
