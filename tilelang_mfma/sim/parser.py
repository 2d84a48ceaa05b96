"""Reads the assembly text that clang and Triton print."""

from __future__ import annotations

import codecs
import re
from dataclasses import dataclass, field
from functools import lru_cache
from types import MappingProxyType
from typing import Any

from tilelang_mfma.arch import Arch, get_arch
from tilelang_mfma.sim.program import Argument, Instruction, Kernel, Program, Resources

_TOKEN = re.compile(r"(?:[^\s,\[(]|\[[^\]]*\]|\((?:[^()]|\([^()]*\))*\))+|,")
_MODIFIER = re.compile(r"(\w+):(.+)|(\w+cnt)\((\d+)\)")
_LABEL = re.compile(r'([\w.$]+|"[^"]*"):\s*')
_STRING = re.compile(r'"((?:[^"\\]|\\.)*)"')
_DATA_BYTES = {".byte": 1, ".short": 2, ".long": 4, ".quad": 8}
_CODE_DIRECTIVES = (*_DATA_BYTES, ".word", ".fill", ".rept", ".irp", ".macro", ".if")
_DATA_SECTIONS = (".rodata", ".data", ".bss")


def parse(assembly: str) -> Program:
    """The kernels of one assembly file."""
    target = re.search(r'\.amdgcn_target\s+"[^"]*?(gfx\w+)', assembly)
    if target is None:
        raise ValueError(
            "this text has no .amdgcn_target line: pass AMD assembly, as from clang -S"
        )
    arch = get_arch(target[1])
    body, _, metadata = assembly.partition(".amdgpu_metadata")
    unit = _Unit()
    unit.read(body)
    described = _read_metadata(metadata)
    kernels = {name: unit.kernel(name, arch, entry) for name, entry in described.items()}
    return Program(arch, MappingProxyType(kernels))


def _value(text: str) -> Any:
    if text.startswith("["):
        return tuple(_value(item.strip()) for item in text[1:-1].split(","))
    try:
        return int(text, 0)
    except ValueError:
        return text


@lru_cache(maxsize=1 << 16)
def _split(text: str) -> tuple[str, tuple[str, ...], MappingProxyType[str, Any]]:
    """Mnemonic, operands and modifiers. An operand follows the mnemonic or a comma."""
    mnemonic, *tokens = _TOKEN.findall(re.sub(r":\s+", ":", text))
    operands: list[str] = []
    modifiers: dict[str, Any] = {}
    expects_operand = True
    for token in tokens:
        if token in (",", "&"):
            expects_operand = token == ","
            continue
        if match := _MODIFIER.fullmatch(token):
            modifiers[match[1] or match[3]] = _value(match[2] or match[4])
        elif expects_operand and not mnemonic.startswith(("buffer_wb", "buffer_inv")):
            operands.append(token)
        else:
            modifiers[token] = 1
        expects_operand = False
    if mnemonic == "s_waitcnt" and operands:
        bits = int(operands.pop(), 0)
        modifiers = {"vmcnt": bits & 15 | bits >> 10 & 48, "lgkmcnt": bits >> 8 & 15}
    return mnemonic.lower(), tuple(operands), MappingProxyType(modifiers)


@dataclass
class _Function:
    instructions: list[Instruction] = field(default_factory=list)
    labels: dict[str, int] = field(default_factory=dict)


class _Unit:
    """The functions, kernel descriptors and data of a file."""

    def __init__(self) -> None:
        self.functions: dict[str, _Function] = {}
        self.descriptors: dict[str, dict[str, int]] = {}
        self.data = bytearray()
        self.symbols: dict[str, int] = {}
        self._function = _Function()
        self._descriptor: dict[str, int] = {}
        self._section = ".text"

    def read(self, body: str) -> None:
        inline = False
        for number, raw in enumerate(body.split("\n"), 1):
            line = raw.strip()
            if line.startswith(";;#ASM"):
                inline = line.startswith(";;#ASMSTART")
                continue
            while label := _LABEL.match(line):
                self._label(label[1].strip('"'))
                line = line[label.end() :]
            if line.startswith(".") and not (inline and self._emits_code(line)):
                self._directive(line)
            elif text := line.partition(";")[0].partition("//")[0].strip():
                self._function.instructions.append(Instruction(*_split(text), text, number, inline))

    def _emits_code(self, directive: str) -> bool:
        """Such a directive is kept as an instruction, so that running it is an error."""
        return self._section.startswith(".text") and directive.startswith(_CODE_DIRECTIVES)

    def _label(self, name: str) -> None:
        if self._section.startswith(".text"):
            self._function = self.functions.get(name, self._function)
            self._function.labels[name] = len(self._function.instructions)
        elif self._section.startswith(_DATA_SECTIONS):
            self.symbols[name] = len(self.data)

    def _directive(self, line: str) -> None:
        name, *rest = line.partition(";")[0].split(None, 1)
        values = [value.strip().strip('"') for value in "".join(rest).split(",")]
        if name in (".text", ".data", ".bss", ".section"):
            self._section = values[0] if name == ".section" else name
        elif name == ".type" and values[-1] == "@function":
            self.functions[values[0]] = _Function()
        elif name == ".amdhsa_kernel":
            self._descriptor = self.descriptors[values[0]] = {}
        elif name.startswith(".amdhsa_"):
            if values[0].isdigit():
                self._descriptor[name.removeprefix(".amdhsa_")] = int(values[0])
        elif self._section.startswith(_DATA_SECTIONS):
            self.data += self._bytes(name, values, line)

    def _bytes(self, name: str, values: list[str], line: str) -> bytes:
        if size := _DATA_BYTES.get(name):
            # The address of a symbol stays null, so a kernel that follows it faults.
            numbers = (n if isinstance(n := _value(value), int) else 0 for value in values)
            return b"".join((n % 256**size).to_bytes(size, "little") for n in numbers)
        if name in (".ascii", ".asciz") and (string := _STRING.search(line)):
            text = codecs.decode(string[1], "unicode_escape")
            return text.encode("latin-1") + bytes(name == ".asciz")
        if name in (".zero", ".space"):
            return bytes([int(values[1], 0) if values[1:] else 0]) * int(values[0], 0)
        if name == ".p2align":
            return bytes(-len(self.data) % (1 << int(values[0], 0)))
        return b""

    def kernel(self, name: str, arch: Arch, entry: dict[str, Any]) -> Kernel:
        instructions: list[Instruction] = []
        labels: dict[str, int] = {}
        for part in (name, *(other for other in self.functions if other not in self.descriptors)):
            function = self.functions[part]
            labels |= {label: at + len(instructions) for label, at in function.labels.items()}
            instructions += function.instructions
        arguments = [
            Argument(arg["value_kind"], arg["offset"], arg["size"], str(arg.get("name", "")))
            for arg in entry["args"]
        ]
        # The metadata counts both register files in `vgpr_count`.
        agprs = entry.get("agpr_count", 0)
        return Kernel(
            name=name,
            arch=arch,
            instructions=tuple(instructions),
            labels=MappingProxyType(labels),
            args=tuple(
                argument for argument in arguments if not argument.kind.startswith("hidden_")
            ),
            resources=Resources(
                vgprs=entry["vgpr_count"] - agprs,
                agprs=agprs,
                sgprs=entry["sgpr_count"],
                scratch_bytes=entry["private_segment_fixed_size"],
                spilled_vgprs=entry.get("vgpr_spill_count", 0),
                spilled_sgprs=entry.get("sgpr_spill_count", 0),
                lds_bytes=entry["group_segment_fixed_size"],
            ),
            hidden_args=tuple(
                argument for argument in arguments if argument.kind.startswith("hidden_")
            ),
            max_threads=entry["max_flat_workgroup_size"],
            descriptor=MappingProxyType(self.descriptors[name]),
            data=bytes(self.data),
            data_symbols=MappingProxyType(self.symbols),
        )


def _read_metadata(text: str) -> dict[str, dict[str, Any]]:
    """The kernels' entries, by name. LLVM prints this YAML with fixed indentation."""
    entries: list[dict[str, Any]] = []
    for indent, key, value in re.findall(r"^([ -]+)\.(\w+):[ \t]*(.*?)\s*$", text, re.MULTILINE):
        of_kernel = len(indent) == 4
        if "-" in indent:
            (entries if of_kernel else entries[-1]["args"]).append({"args": []})
        if key != "args":
            record = entries[-1] if of_kernel else entries[-1]["args"][-1]
            record[key] = _value(value.removeprefix("!str ").strip("'\""))
    return {entry["symbol"].removesuffix(".kd"): entry for entry in entries}
