"""The two compilers, and the choice between them."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import itertools
import os
import platform
import re
import shutil
import subprocess
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from tilelang.contrib import rocm
from tilelang.env import TILELANG_TEMPLATE_PATH

from tilelang_mfma import snapshot
from tilelang_mfma.arch import find_arch

from . import hoisting, processes, scales
from .store import digest, digest_files
from .units import Generate, Unit
from .waves import with_preferred_waves

CODE_OBJECT_VERSION = 5
"""ROCm 6.0 and 6.1 refuse version 6, which adds only the generic targets."""

_CHOICE = "TILELANG_MFMA_COMPILER"
_SOURCE = "kernel.hip"
_SHOWN_LINES = 30
_CLANGS_FOLDER = re.compile(r"^InstalledDir: (.+)", re.MULTILINE)
_OPENING_INCLUDES = re.compile(r"(?:#include <(?:hip|tl_templates/hip)/\w+\.h>\n)*")
_PRECOMPILING = (
    *("-Xclang", "-emit-pch", "-fpch-instantiate-templates"),
    # The result must outlive its temporary source, and any change to a header's date.
    *("-Xclang", "-fmodules-embed-all-files", "-Xclang", "-fno-pch-timestamp"),
)
_TO_BITCODE = "-Xclang", "-emit-llvm-bc", "-Xclang", "-emit-llvm-uselists"
"""With the order of each value's uses, the code comes out as from a single run."""
_FENCE_FAULT = "illegal VGPR to SGPR copy"
"""What LLVM says of an arithmetic fence of a value that all lanes share."""
_NO_DOT4_COMBINE = "-Xclang", "-target-feature", "-Xclang", "-dot7-insts"
"""Stops LLVM from forming a wrong `v_dot4` of byte products. It also disables `udot` builtins."""


class MissingCompilerError(RuntimeError):
    """No compiler for AMD GPUs is installed."""


class CompileError(RuntimeError, ValueError):
    """The compiler refused a kernel. `source` and `log` hold the full source and log."""

    def __init__(self, message: str, source: str = "", log: str = "") -> None:
        super().__init__(message)
        self.source, self.log = source, log


@dataclass(frozen=True)
class Compiler(ABC):
    path: Path
    _driver: ClassVar[tuple[str, ...]]
    _flags: ClassVar[tuple[str, ...]]
    _headers: ClassVar[str]
    """The folder of this package that is searched for headers before the system's."""

    @property
    def name(self) -> str:
        return type(self).__name__.lower()

    @functools.cached_property
    def version(self) -> str:
        return self._run(self.path, *self._driver, "--version").stdout.strip()

    @property
    def identity(self) -> str:
        """A cache key that changes whenever the same source and flags could give other code.

        A build reads our files as they were loaded, but TileLang's headers as they are now.
        """
        templates = digest_files(Path(TILELANG_TEMPLATE_PATH, "tl_templates", "hip").iterdir())
        return digest(self.name, self.version, snapshot.stamp("toolchain/", "arch.py"), templates)

    def assembly(self, source: str, arch: str, flags: Sequence[str]) -> str:
        """Compiles HIP to assembly. The result may lack wait states, which a `Build` adds."""
        try:
            return self._assembly(source, arch, flags)
        except CompileError as error:
            if _FENCE_FAULT not in error.log:
                raise
            return self._assembly(source, arch, [*flags, "-DTL_MFMA_NO_FENCES"])

    def code_object(self, source: str, arch: str, flags: Sequence[str], assembly: str) -> bytes:
        """Assembles and links what `hipModuleLoadData` takes. `source` is only for errors."""
        refuse_simulators_print(assembly, source)
        versions = (flag for flag in flags if flag.startswith("-mcode-object-version="))
        target = *_target(arch), *versions
        with _scratch_folder() as folder:
            text, unlinked, linked = (folder / f"kernel.{end}" for end in ("s", "o", "hsaco"))
            text.write_text(assembly, encoding="utf-8")
            self._run(*self._tool("clang"), *target, "-c", text, "-o", unlinked, source=source)
            linking = "-shared", "--no-undefined", unlinked, "-o", linked
            self._run(*self._tool("ld.lld"), *linking, source=source)
            return linked.read_bytes()

    @abstractmethod
    def _tool(self, name: str) -> tuple[str | Path, ...]:
        """Returns the command that runs one of this compiler's LLVM tools."""

    def _assembly(self, source: str, arch: str, flags: Sequence[str]) -> str:
        return self._unit(source, arch, flags).assembly()

    def _unit(self, source: str, arch: str, flags: Sequence[str]) -> Unit:
        def resume(module: str) -> str:
            options = *flags, *hoisting.RESUMING
            return self._backend(source, arch, "kernel.ll", module.encode(), options)[0].decode()

        return Unit(self._generator(source, arch, flags), resume)

    def _generator(self, source: str, arch: str, flags: Sequence[str]) -> Generate:
        return lambda more: self._compile(source, arch, [*_to_assembly(source), *flags, *more])

    def _backend(
        self, source: str, arch: str, name: str, module: bytes, flags: Sequence[str]
    ) -> tuple[bytes, str]:
        """Generates code for optimised IR, and returns it and the log.

        Of the flags, only LLVM's own apply. `source` is only for errors.
        """
        pairs = itertools.pairwise((*self._flags, *flags))
        for_llvm = (word for pair in pairs if pair[0] == "-mllvm" for word in pair)
        options = *_target(arch), "-S", "-O3", "-nogpulib", "-Xclang", "-disable-llvm-passes"
        with _scratch_folder() as folder:
            (file := folder / name).write_bytes(module)
            command = *self._tool("clang"), *options, *for_llvm, "-o", folder / "output", file
            log = self._run(*command, source=source).stderr
            return (folder / "output").read_bytes(), log

    def _compile(self, source: str, arch: str, flags: Sequence[str]) -> tuple[bytes, str]:
        """Returns the output and the log."""
        common = [
            *("-O3", "-std=c++17", f"--offload-arch={arch}", _version_flag(arch)),
            "-fuse-cuid=none",  # Otherwise a hash of the temporary path ends up in the output.
            f"-I{TILELANG_TEMPLATE_PATH}",
        ]
        with _scratch_folder() as folder:
            include, file, output = folder / "include", folder / _SOURCE, folder / "output"
            for name, content in snapshot.files(self._headers).items():
                (include / name).parent.mkdir(parents=True, exist_ok=True)
                (include / name).write_bytes(content)
            file.write_text(f'#line 1 "{_SOURCE}"\n{source}', encoding="utf-8")
            options = *common, "-isystem", str(include), *self._flags, *flags
            done = self._run(self.path, *self._driver, *options, "-o", output, file, source=source)
            return output.read_bytes(), done.stderr

    def _run(self, *command: str | Path, source: str = "") -> subprocess.CompletedProcess[str]:
        try:
            done = processes.run(command)
        except OSError as error:
            raise MissingCompilerError(
                f"cannot run {command[0]} ({error.strerror}): install it again"
            ) from None
        if done.returncode:
            log = done.stderr or done.stdout
            summary = f"{self.name} failed with status {done.returncode}:\n{_abridge(log)}"
            raise CompileError(summary, source, log)
        return done


class Hipcc(Compiler):
    """ROCm's compiler, with ROCm's headers and device library."""

    _driver = ()
    _flags = ("-Wno-unused-command-line-argument", "--no-offload-new-driver")
    _headers = "toolchain/include/rocm"

    @functools.cached_property
    def builds_mx_scales(self) -> bool:
        """Whether it compiles MX scales correctly, as found by compiling a probe.

        Its version would not tell, as Debian pairs a recent compiler with an older HIP's headers.
        """
        try:
            text = super().assembly(scales.PROBE, scales.CHIP, ["-nogpuinc", "-nogpulib"])
            return scales.probe_is_right(self.code_object(scales.PROBE, scales.CHIP, (), text))
        except CompileError:
            return False

    def assembly(self, source: str, arch: str, flags: Sequence[str]) -> str:
        text = super().assembly(source, arch, flags)
        if scales.are_in(text) and not self.builds_mx_scales:
            raise CompileError(
                f"{self.path} miscompiles MX scales, as it loses their byte selectors: use the "
                f"hipcc of ROCm 7 or later, or the bundled compiler, with {_CHOICE} unset, the "
                "default execution_backend and no T.print",
                source,
            )
        if scales.are_in_vgprs(text):
            return text
        return super().assembly(source, arch, [*flags, "-include", "vgpr_scales.h"])

    def shared_library(self, source: str, arch: str, flags: Sequence[str], device: bytes) -> bytes:
        """Builds only the source's host code, which launches the kernels of this code object."""
        targets = f"host-{platform.machine()}-unknown-linux-gnu,hipv4-amdgcn-amd-amdhsa--{arch}"
        with _scratch_folder() as folder:
            code, bundle = folder / "kernel.hsaco", folder / "kernel.hipfb"
            code.write_bytes(device)
            self._run(
                *self._tool("clang-offload-bundler"),
                *("-type=o", "-bundle-align=4096", f"-targets={targets}"),
                *(f"-input={os.devnull}", f"-input={code}", f"-output={bundle}"),
            )
            embedding = "-Xclang", "-fcuda-include-gpubinary", "-Xclang", str(bundle)
            host = "--cuda-host-only", "-fPIC", "-c", "-include", "cooperative_launch.h"
            unlinked, linked = folder / "host.o", folder / "host.so"
            unlinked.write_bytes(self._compile(source, arch, [*host, *embedding, *flags])[0])
            linking = *self._flags, f"--offload-arch={arch}", "-shared"
            self._run(self.path, *linking, unlinked, *flags, "-o", linked, source=source)
            return linked.read_bytes()

    def _tool(self, name: str) -> tuple[str | Path, ...]:
        if not (folder := _CLANGS_FOLDER.search(self.version)):
            raise MissingCompilerError(
                f"`{self.path} --version` names no clang, so it does not build for AMD GPUs: set "
                "HIP_PLATFORM=amd, or set ROCM_PATH to a whole ROCm"
            )
        return (Path(folder[1], name),)


class Zig(Compiler):
    """The clang and lld inside the ziglang wheel, with our prelude in place of every header."""

    _driver = ("clang",)
    _flags = (
        *("-nostdinc", "-nogpuinc", "-nogpulib", "-include", "prelude/prelude.h"),
        *("-mllvm", "-amdgpu-function-calls=false"),
    )
    _headers = "toolchain/include"

    def _assembly(self, source: str, arch: str, flags: Sequence[str]) -> str:
        text = with_preferred_waves(self._unit(source, arch, flags), source, arch)
        for name in re.findall(r"^\s*\.(?:hidden|protected)\s+([\w.$]+)", text, re.MULTILINE):
            if f"{name}@rel32" in text and f"\n{name}:" not in text:
                raise CompileError(
                    f"{name} is called but not defined: without ROCm there is no library to link, "
                    "so define it in the kernel's prelude",
                    source,
                )
        return text

    def _tool(self, name: str) -> tuple[str | Path, ...]:
        return self.path, name

    def _generator(self, source: str, arch: str, flags: Sequence[str]) -> Generate:
        """Optimises once, with precompiled headers, which halve a small kernel's time."""
        if flags:  # They may change what the headers mean, or what the backend does.
            return super()._generator(source, arch, flags)
        opening = _OPENING_INCLUDES.match(source)
        parsed = _precompiled(self, self.identity, opening[0] if opening else "", arch)
        with _scratch_folder() as folder:
            (headers := folder / "headers.pch").write_bytes(parsed)
            options = "-include-pch", str(headers), "-Xclang", "-fno-validate-pch", *_TO_BITCODE
            bitcode, _ = self._compile(source, arch, [*_to_assembly(source), *options])
        return functools.partial(self._backend, source, arch, "kernel.bc", bitcode)


@functools.lru_cache(maxsize=32)
def _precompiled(zig: Zig, identity: str, includes: str, arch: str) -> bytes:
    """Compiles the prelude and these includes to a precompiled header, of about 1 MB."""
    return zig._compile(includes, arch, ["--cuda-device-only", "-S", *_PRECOMPILING])[0]


def _to_assembly(source: str) -> tuple[str, ...]:
    return "--cuda-device-only", "-S", *(() if "udot" in source else _NO_DOT4_COMBINE)


def _target(arch: str) -> tuple[str, ...]:
    return "-target", "amdgcn-amd-amdhsa", f"-mcpu={arch}", _version_flag(arch)


def _version_flag(arch: str) -> str:
    return f"-mcode-object-version={6 if 'generic' in arch else CODE_OBJECT_VERSION}"


@contextlib.contextmanager
def _scratch_folder() -> Iterator[Path]:
    """Makes a temporary folder, and removes it afterwards.

    A `TemporaryDirectory` would also be removed by a forked child's exit, in mid-build.
    """
    folder = tempfile.mkdtemp(prefix="tilelang-mfma-")
    try:
        yield Path(folder)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def refuse_simulators_print(assembly: str, source: str) -> None:
    if "; simulator printf" in assembly:
        raise CompileError(
            "T.print on a GPU needs ROCm's device library: install ROCm, or compile with "
            "execution_backend='simulator'",
            source,
        )


def find_compiler() -> Compiler:
    """Returns the compiler for our chips' kernels, except those that need ROCm's libraries."""
    return _allowed()[0]


def stamp() -> str:
    """Hashes every compiler that a kernel may get, without running a hipcc that is not chosen."""
    hipcc = find_hipcc()
    return digest(find_compiler().identity, hipcc and _installation(hipcc.path))


def compilers_for(arch: str) -> list[Compiler]:
    """Lists the compilers in the order to try them.

    hipcc comes first for a chip that we do not simulate, as our prelude is not tested there.
    """
    return _allowed()[:: 1 if find_arch(arch) else -1]


def find_hipcc() -> Hipcc | None:
    """Returns the hipcc that TileLang finds, if any."""
    try:
        return _shared(Hipcc, Path(rocm.find_hipcc()))
    except RuntimeError:
        return None


def require_hipcc() -> Hipcc:
    if hipcc := find_hipcc():
        return hipcc
    raise MissingCompilerError("hipcc was not found: install ROCm, or set ROCM_PATH to it")


def find_zig() -> Zig | None:
    """Finds the ziglang wheel's binary.

    `python -m ziglang` would start an interpreter each time.
    """
    spec = importlib.util.find_spec("ziglang")
    found = spec and spec.origin and shutil.which("zig", path=Path(spec.origin).parent)
    return _shared(Zig, Path(found)) if found else None


def _allowed() -> list[Compiler]:
    finders = {"zig": find_zig, "hipcc": find_hipcc}
    if (choice := os.environ.get(_CHOICE, "")) not in ("", *finders):
        raise ValueError(f"{_CHOICE} is {choice!r}: set it to hipcc or zig, or unset it")
    found = [find() for name, find in finders.items() if choice in ("", name)]
    if any(found):
        return [compiler for compiler in found if compiler]
    if choice == "hipcc":
        return [require_hipcc()]
    raise MissingCompilerError("no compiler for AMD GPUs: run `pip install ziglang==0.17.1`")


def _shared(kind: type[Compiler], path: Path) -> Any:
    """Returns one instance for each installed program, which caches its version and probes."""
    return _instance(kind, path, _installation(path))


@functools.cache
def _instance(kind: type[Compiler], path: Path, installation: object) -> Compiler:
    return kind(path)


def _installation(program: Path) -> tuple[str, int, float]:
    found = program.stat()
    return str(program.resolve()), found.st_size, found.st_mtime


def _abridge(log: str) -> str:
    """Shortens a log to its errors and notes, without the candidates of overload resolution."""
    messages = re.split(r"^(?=\S.*\b(?:error|warning|note): )", log, flags=re.MULTILINE)
    kept = [
        message
        for message in messages
        if re.match(r".*\b(error: |note: (?!candidate))", message.partition("\n")[0])
    ]
    lines = [line[:200] for line in ("".join(kept) or log).splitlines()]
    more = ["... (the error's `log` has the rest)"] if len(lines) > _SHOWN_LINES else []
    return "\n".join(lines[:_SHOWN_LINES] + more)
