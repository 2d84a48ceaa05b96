"""A compiled function's machine code and launches, in a form that ignores names.

This module imports only the standard library, because replay loads it beside any commit's compiler.
"""

from __future__ import annotations

import ast
import hashlib
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

_CODE = re.compile(r'(?:[^";]+|"(?:[^"\\]|\\.)*")*')
"""A line up to its comment."""
_LABEL = re.compile(r"([A-Za-z_.$][\w.$]*):")
_WORD = re.compile(r'"(?:[^"\\]|\\.)*"|[\w.$]+')
_SECTION = re.compile(r'\.section "?(\.\w+)|(\.text|\.data|\.bss|\.amdgpu_metadata)$')
_DEBUG_SECTION = re.compile(r"\.(debug_|note|comment)")
_NAMES_ONLY = re.compile(
    r"\.(file|loc|ident|cfi_\w+|set|size|type|globl|weak|protected|hidden|addrsig\w*)\b"
    r"|\.(name|symbol|type_name):"
)
_TYPE_OR_SCOPE = re.compile(r"(u?int|b?float)\d+(_e\w+)?(x\d+)?|bool|handle|global")


@dataclass(frozen=True)
class MachineCode:
    assembly: str
    host: str
    """The TVMScript that checks the arguments, and computes each grid, block and dynamic LDS."""
    launch_tags: Mapping[str, list[str]]
    """By kernel symbol, what each value after the kernel's arguments sets, such as `blockIdx.x`."""

    @classmethod
    def of(cls, executable: Any) -> MachineCode:
        """Takes the result of `tilelang_mfma.runtime.executable_of`."""
        lowered = executable.lowered
        tags = {symbol: list(kernel.launch_tags) for symbol, kernel in lowered.kernels.items()}
        return cls(executable.build.assembly, lowered.host.script(), tags)

    def canonical(self) -> list[str]:
        """Returns the lines to compare: no comments, no debug data, and numbers for names."""
        lines = list(_significant_lines(self.assembly))
        names = _numbered_labels(lines)
        host = _HostRenamer({symbol: names[symbol] for symbol in self.launch_tags})
        return [
            *_renamed(lines, names),
            *sorted(f"{names[s]} takes {' '.join(tags)}" for s, tags in self.launch_tags.items()),
            *ast.unparse(host.visit(ast.parse(self.host))).splitlines(),
        ]

    def fingerprint(self) -> str:
        return hashlib.sha256("\n".join(self.canonical()).encode()).hexdigest()


def _significant_lines(assembly: str) -> Iterator[str]:
    is_debug = False
    for whole in assembly.splitlines():
        line = _CODE.match(whole)[0].strip()
        if '"' not in line or line.startswith(".section"):
            line = " ".join(line.split())
        if section := _SECTION.match(line):
            line = section[1] or section[2]  # The rest of a section's name may be a symbol's.
            is_debug = bool(_DEBUG_SECTION.match(line))
        if line and not is_debug and not _NAMES_ONLY.match(line):
            yield line


def _numbered_labels(lines: list[str]) -> dict[str, str]:
    """Numbers the symbols, and the local labels that are used, which start anew at each symbol."""
    code = lines[: lines.index(".amdgpu_metadata")]
    used = {word for line in code if ".L" in line[1:] for word in _WORD.findall(line)}
    names, symbols, labels = {}, 0, 0
    for name in (label[1] for label in map(_LABEL.fullmatch, code) if label):
        if not name.startswith(".L"):
            symbols, labels = symbols + 1, 0
            names[name] = f"symbol{symbols}"
        elif name in used:
            labels += 1
            names[name] = f".L{symbols}_{labels}"
    return names


def _renamed(lines: list[str], names: Mapping[str, str]) -> Iterator[str]:
    for line in lines:
        if not (line.startswith(".L") and line.endswith(":") and line[:-1] not in names):
            yield _WORD.sub(lambda word: names.get(word[0], word[0]), line)


class _HostRenamer(ast.NodeTransformer):
    """Numbers the host code's variables, and blanks its messages and its helpers' names."""

    def __init__(self, symbols: Mapping[str, str]) -> None:
        self._symbols, self._variables = symbols, {"T": "T"}

    def _variable(self, name: str) -> str:
        return self._variables.setdefault(name, f"x{len(self._variables)}")

    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Name(self._variable(node.id))

    def visit_arg(self, node: ast.arg) -> ast.AST:
        return ast.arg(self._variable(node.arg))

    def visit_Assert(self, node: ast.Assert) -> ast.AST:
        return ast.Assert(self.visit(node.test))

    def visit_Constant(self, node: ast.Constant) -> ast.AST:
        if isinstance(node.value, str) and not _TYPE_OR_SCOPE.fullmatch(node.value):
            return ast.Constant("")
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        callee = getattr(node.args[0], "value", None) if node.args else None
        self.generic_visit(node)
        if callee in self._symbols:
            node.args[0] = ast.Constant(self._symbols[callee])
        return node
