"""Turns an AMDGPU code object into a kernel for the simulator, with LLVM's disassembler."""

from __future__ import annotations

import hashlib
import os
import re
import shutil
import subprocess
from dataclasses import replace
from functools import cache
from pathlib import Path

from compatibility import download
from tilelang_mfma import sim

_LLVM = 22
_INSTRUCTION = re.compile(r"^\t(.*?)\s*// ([0-9A-F]{12}): ([0-9A-F]{8})", re.MULTILINE)


class DisassemblyError(RuntimeError):
    """LLVM's tools are missing, or could not read the file."""


@cache
def load(path: Path) -> sim.Kernel:
    """The one kernel of a code object, which may not call functions or read constant data."""
    (kernel,) = sim.parse(assembly(path)).kernels.values()
    # The chip goes by the descriptor. Metadata that was written by hand can say otherwise.
    facts = kernel.descriptor
    vgprs = min(facts["accum_offset"], facts["next_free_vgpr"])
    resources = replace(
        kernel.resources,
        vgprs=vgprs,
        agprs=facts["next_free_vgpr"] - vgprs,
        sgprs=facts["next_free_sgpr"],
        lds_bytes=facts["group_segment_fixed_size"],
        scratch_bytes=facts["private_segment_fixed_size"],
    )
    return replace(kernel, resources=resources)


def assembly(path: Path) -> str:
    """The code object as the text that a compiler would have printed, kept on disk."""
    key = hashlib.sha256(path.read_bytes() + Path(__file__).read_bytes()).hexdigest()[:16]
    kept = download.cache_folder("disassembly") / f"{path.stem}-{key}.s"
    if not kept.exists():
        text = _disassemble(path)
        kept.parent.mkdir(parents=True, exist_ok=True)
        draft = kept.with_suffix(f".{os.getpid()}")
        draft.write_text(text)
        draft.replace(kept)
    return kept.read_text()


def _disassemble(path: Path) -> str:
    header = _llvm("readelf", "--file-header", "--notes", path)
    constants = _llvm("objdump", "--disassemble-all", "--section=.rodata", path)
    chip = re.search(r"Flags:.*?(gfx\w+)", header)
    metadata = re.search(r"^amdhsa\.kernels:.*?^\.\.\.", header, re.MULTILINE | re.DOTALL)
    kernels = list(re.finditer(r"\.amdhsa_kernel (\S+).*?\.end_amdhsa_kernel", constants, re.S))
    if not chip or not metadata or len(kernels) != 1:
        raise DisassemblyError(
            f"{path} describes {len(kernels)} AMD kernels: pass a code object with exactly one"
        )
    descriptor, name = kernels[0].group(0, 1)
    lines = [
        f'\t.amdgcn_target "amdgcn-amd-amdhsa--{chip[1]}"',
        f"\t.type {name},@function",
        f"{name}:",
        *_code(_llvm("objdump", "--disassemble", "--disassemble-zeroes", path)),
        "\t.section .rodata",
        descriptor,
        "\t.amdgpu_metadata",
        metadata[0],
    ]
    return "\n".join(lines) + "\n"


def _code(listing: str) -> list[str]:
    """The instructions, with labels worked out from each branch's own 16 bits of offset."""
    texts, targets = {}, set()
    for text, place, word in _INSTRUCTION.findall(listing):
        address = int(place, 16)
        if text.startswith(("s_branch", "s_cbranch")):
            target = address + 4 + 4 * int.from_bytes(bytes.fromhex(word[4:]), "big", signed=True)
            targets.add(target)
            text = f"{text.split()[0]} .L{target:x}"
        texts[address] = text
    return [(f".L{at:x}:\n" if at in targets else "") + f"\t{text}" for at, text in texts.items()]


def _llvm(tool: str, *arguments: str | Path) -> str:
    name = f"llvm-{tool}-{_LLVM}"
    program = shutil.which(name) or shutil.which(f"llvm-{tool}")
    if program is None:
        raise DisassemblyError(
            f"{name} is not on PATH, and reading a code object needs it: install the package "
            f"llvm-{_LLVM}, as with `apt-get install llvm-{_LLVM}`"
        )
    done = subprocess.run([program, *arguments], capture_output=True, text=True)
    if done.returncode:
        raise DisassemblyError(
            f"{program} could not read {arguments[-1]}, which must be an AMD code object that "
            f"LLVM {_LLVM} (the package llvm-{_LLVM}) knows:\n{done.stderr}"
        )
    return done.stdout
