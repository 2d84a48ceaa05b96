"""A compiled translation unit, its cache, and what its kernels use."""

from __future__ import annotations

import contextlib
import functools
import re
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from tilelang_mfma.arch import REGISTERS_PER_LANE, get_arch

from . import scales
from .compilers import (
    CompileError,
    Compiler,
    Hipcc,
    Zig,
    compilers_for,
    find_zig,
    refuse_simulators_print,
    require_hipcc,
)
from .store import Store, digest
from .wait_states import padded

_STORE = Store("builds")
_GRID_SYNC = "cooperative_groups::this_grid"
_OWN_HEADERS = re.compile(r'^\s*#\s*include\s*(?:"|</)', re.MULTILINE)
_KERNEL = re.compile(
    r"(?P<opening>__global__ void __launch_bounds__\((?P<threads>\d+))\) (?P<name>\w+)\("
)
_OCCUPANCY = re.compile(
    r"(__launch_bounds__\(\d+)(?=\)(?:(?!__global__).)*waves_per_simd<(\d+)>)", re.S
)
_PREFERENCE = re.compile(
    _KERNEL.pattern + r"(?=(?:(?!__global__).)*prefers_waves<(?P<waves>\d+)>)", re.S
)
_SCRATCH = re.compile(r"^\s+(?:scratch_|buffer_.*Folded)", re.MULTILINE)
_FEW_BYTES = 64
"""Of scratch for each lane. If a third wave could have them too, the corpus's
`drafts/conv2d-gather` would be estimated 10% slower on gfx950."""
_NEAR = 64
"""Bounds compile time: with so many registers too many for a second wave, a kernel would spill. A
third wave is worth less, and gets a quarter of them."""
_VGPRS = 256
_FENCE_FAULT = "illegal VGPR to SGPR copy"
"""What LLVM says of an arithmetic fence of a value that all lanes share."""
_AN_AGPR = re.compile(r"^\s+(?:v|ds)_\w+ [^;\n]*\ba(?:\d|\[)", re.MULTILINE)
_NO_PAIRING = "-Xclang", "-target-feature", "-Xclang", "-load-store-opt"
"""A failed try at pairing an LDS write of an AGPR leaves its neighbour with a wrong offset."""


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
class Listing:
    """Machine code as text."""

    arch: str
    assembly: str = field(repr=False)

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
        given = for_hipcc(source, arch, flags) if isinstance(compiler, Hipcc) else _bounded(source)
        text = _assembly(compiler, given, arch, flags)
        if isinstance(compiler, Zig):
            text = _with_preferred_waves(compiler, given, Listing(arch, text), flags)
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


def _assembly(compiler: Compiler, source: str, arch: str, flags: Sequence[str]) -> str:
    """Compiles again with a guard, for the two faults of LLVM that only its output shows."""
    try:
        text = compiler.assembly(source, arch, flags)
    except CompileError as error:
        if _FENCE_FAULT not in error.log:
            raise
        text = compiler.assembly(source, arch, flags := [*flags, "-DTL_MFMA_NO_FENCES"])
    if "ds_write2" in text and _AN_AGPR.search(text):
        return compiler.assembly(source, arch, [*flags, *_NO_PAIRING])
    return text


def _with_preferred_waves(
    compiler: Compiler, source: str, free: Listing, flags: Sequence[str]
) -> str:
    """Compiles again where a few registers cost a wave that the plan counts on.

    It keeps the result if nothing spills. A second wave is worth a few spills outside loops.
    """
    allowed: list[int] = []

    def bounded(kernel: re.Match[str]) -> str:
        arch, threads = get_arch(free.arch), int(kernel["threads"])
        used = free.resources[kernel["name"]].vgpr_count
        most = arch.registers_per_lane(threads, arch.workgroups_per_cu(threads, 0, used) + 1)
        waves = REGISTERS_PER_LANE // most
        if waves > int(kernel["waves"]) or used - most > _NEAR / (waves - 1) ** 2:
            return kernel[0]
        allowed.append(_FEW_BYTES if waves == 2 else 0)
        return f"{kernel['opening']}, {waves}) {kernel['name']}("

    if (tighter := _PREFERENCE.sub(bounded, source)) == source:
        return free.assembly
    held = _assembly(compiler, tighter, free.arch, flags)
    scratch = (
        used.private_segment_fixed_size for used in Listing(free.arch, held).resources.values()
    )
    return free.assembly if max(scratch) > min(allowed) or _spills_in_a_loop(held) else held


def _spills_in_a_loop(assembly: str) -> bool:
    """Whether a scratch instruction stands in a block that LLVM's comments place in a loop."""
    blocks = re.split(r"^(?=\.LBB|; %bb\.)", assembly, flags=re.MULTILINE)
    return any(re.search("Loop(:| Header)", block) and _SCRATCH.search(block) for block in blocks)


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

    return _KERNEL.sub(bounded, _bounded(source))


def _bounded(source: str) -> str:
    """Adds the waves on each SIMD that a kernel asks for to its launch bounds. One is no bound."""
    return _OCCUPANCY.sub(lambda k: k[1] if k[2] == "1" else f"{k[1]}, {k[2]}", source)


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
        is_slight = scratch_bytes <= _FEW_BYTES and used.vgpr_spill_count
        if not scratch_bytes or (is_slight and not _spills_in_a_loop(build.assembly)):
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
