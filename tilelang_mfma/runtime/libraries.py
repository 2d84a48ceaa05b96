"""A kernel as one file, which runs with no compiler. `docs/shipping.md` has the format."""

from __future__ import annotations

import dataclasses
import hashlib
import importlib
import json
import os
import re
import tempfile
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tilelang

from tilelang_mfma import toolchain
from tilelang_mfma.arch import ARCHS

from . import targets
from .adapter import build_options, settings_of
from .executable import Executable
from .expressions import tvm
from .launcher import Launcher
from .lowered import Lowered, as_json, lowering
from .overlaps import header_of
from .signature import Signature

_VERSION = 1
_TRAILER = re.compile(rb"\ntilelang-mfma library (\d+) ([ -~]*)\n\Z")
_LONGEST_TRAILER = 256


@dataclass(frozen=True, eq=False)
class Library:
    binary: bytes
    """TileLang's own shared library: the host code, with the code object inside."""
    listing: toolchain.Listing
    lowered: Lowered
    header: Any
    """The function as it was written, without its body."""
    outputs: list[int]

    def dumps(self) -> bytes:
        record = {
            "chip": self.listing.arch,
            "tilelang": tilelang.__version__,
            "assembly": self.listing.assembly,
            "lowered": self.lowered.dumps().decode(),
            "header": as_json(self.header),
            "outputs": self.outputs,
        }
        content = self.binary + zlib.compress(json.dumps(record).encode())
        fields = f"{len(self.binary)} {hashlib.sha256(content).hexdigest()}"
        return content + f"\ntilelang-mfma library {_VERSION} {fields}\n".encode()

    @classmethod
    def read(cls, path: Path) -> Library:
        data = path.read_bytes()
        if not (trailer := _TRAILER.search(data, max(len(data) - _LONGEST_TRAILER, 0))):
            raise ValueError(
                f"{path} is cut short or damaged, or is no library of tilelang-mfma's: write it "
                "again with kernel.export_library(path), after tilelang_mfma.enable()"
            )
        if (version := int(trailer[1])) > _VERSION:
            raise ValueError(
                f"{path} has format version {version}, and this release reads up to {_VERSION}: "
                "upgrade tilelang-mfma, or export the kernel again"
            )
        content, (size, _, checksum) = data[: trailer.start()], trailer[2].partition(b" ")
        try:
            if not version or checksum != hashlib.sha256(content).hexdigest().encode():
                raise ValueError("its checksum is wrong")
            record = json.loads(zlib.decompress(content[int(size) :]))
        except (ValueError, zlib.error) as error:
            raise ValueError(f"{path} is damaged ({error}): copy or export it again") from None
        return cls(
            content[: int(size)],
            toolchain.Listing(record["chip"], record["assembly"]),
            Lowered.loads(record["lowered"].encode()),
            tvm.ir.load_json(record["header"]),
            record["outputs"],
        )


def export(kernel: Any, path: str | os.PathLike[str]) -> None:
    """Writes a kernel's library atomically.

    The file is for a GPU, whatever runs the kernel here.
    """
    engine = importlib.import_module("tilelang.engine.lower")  # A function hides its name.
    function, context = kernel.prim_func, kernel.backend_context
    with lowering(context, settings_of(kernel)):
        artifact = engine.lower_with_context(function, context)
        build = toolchain.build_for_gpu(artifact.kernel_source, *build_options(kernel))
        module = engine.host_codegen(artifact.host_mod, context)
        module.import_module(engine.device_codegen(artifact.device_mod, context))
    header = header_of(function, kernel.out_idx)
    lowered = dataclasses.replace(Lowered.from_artifact(artifact), source="")

    (target := Path(path)).parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".tilelang-mfma-", dir=target.parent) as folder:
        module.export_library(str(draft := Path(folder, "kernel.so")))
        library = Library(draft.read_bytes(), build, lowered, header, list(kernel.out_idx))
        draft.write_bytes(library.dumps())
        draft.replace(target)


def load(path: str | os.PathLike[str]) -> Callable[..., Any]:
    """Loads a kernel that `export_library` wrote, to run on the GPU or else on the simulator.

    It needs no compiler and no `enable()`. The file holds code, so load only one that you trust.
    """
    library = Library.read(Path(path))
    chip, present = library.listing.arch, targets.local_chips()
    signature = Signature(library.header, library.outputs, chip)
    if chip in present:
        # The system knows a loaded library by its path, which may since hold another kernel.
        with tempfile.TemporaryDirectory(prefix="tilelang-mfma-") as folder:
            (copy := Path(folder, "kernel.so")).write_bytes(library.binary)
            return Launcher(signature, chip, tvm.runtime.load_module(str(copy)))
    if targets.served_chips() or chip not in ARCHS:
        here = f"this machine has {', '.join(present)}" if present else "there is no GPU here"
        way = f"export it for {present[0]}" if present else f"we simulate only {', '.join(ARCHS)}"
        raise ValueError(f"{path} is built for {chip}, but {here}: {way}")
    return Executable(library.lowered, signature, library.listing)
