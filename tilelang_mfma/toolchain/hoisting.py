"""Keeps LLVM's structurizer from hoisting values out of irregular branches.

It hoists a free instruction out of an `else` if a phi of the next block takes it, and then patches
the phis as if the branch were a plain diamond. In any other shape, some path gets a wrong value. No
flag turns that off, but an empty block between the `else` and the phi does.
"""

from __future__ import annotations

import re
import textwrap
from collections import defaultdict

PRINTING = "-mllvm", "-print-after=unify-loop-exits"
"""Logs each function as the structurizer gets it."""
_LAST_STOP = "amdgpu-unify-divergent-exit-nodes"
"""The last pass before the structurizer at which clang can stop."""
STOPPING = "-mllvm", f"-stop-after={_LAST_STOP}"
"""Writes the module at that point, within a file of machine IR."""
RESUMING = "-mllvm", f"-start-after={_LAST_STOP}"

_NAME = r'(?:[-\w.$]+|"[^"]*")'
_FUNCTION = re.compile(r"^define .*?^}$", re.MULTILINE | re.DOTALL)
_LABEL = re.compile(rf"^({_NAME}):", re.MULTILINE)
_TARGET = re.compile(rf"\blabel %({_NAME})")
_VALUE = re.compile(rf"%({_NAME})")
_DEFINITION = re.compile(rf"^  %({_NAME}) = (.*)", re.MULTILINE)
_STAYING = re.compile(r"(?:phi|load|f?(?:add|sub|mul)|shl|[al]shr|and|x?or|[if]cmp|select) ")
"""Instructions that are never hoisted, as LLVM counts none of them as free."""


def is_exposed(log: str) -> bool:
    """Whether the fault can strike a function that `PRINTING` logged."""
    graphs = map(_FlowGraph, _FUNCTION.findall(log))
    return any(graph.is_irregular(block) for graph in graphs for block in graph.feeding_phis())


def module_of(machine_ir: str) -> str:
    """Takes the module from what `STOPPING` wrote."""
    return textwrap.dedent(machine_ir.partition("--- |\n")[2].partition("\n...\n")[0])


def guarded(module: str) -> str:
    """Leaves nothing in a stopped module to hoist."""
    return _FUNCTION.sub(lambda function: _with_empty_blocks(function[0]), module)


def _with_empty_blocks(function: str) -> str:
    for index, block in enumerate(_FlowGraph(function).feeding_phis()):
        empty = f"unhoisted.{index}"
        function = re.sub(
            rf"^({re.escape(block)}:.*?)(?=^  br )",
            rf"\1  br label %{empty}\n{empty}:\n",
            function.replace(f", %{block} ]", f", %{empty} ]"),
            count=1,
            flags=re.MULTILINE | re.DOTALL,
        )
    return function


class _FlowGraph:
    """A function's blocks, by label. The entry has none."""

    def __init__(self, function: str) -> None:
        entry, *labelled = _LABEL.split(function)
        self._text = {"": entry, **dict(zip(labelled[::2], labelled[1::2], strict=True))}
        self._after = {block: _TARGET.findall(text) for block, text in self._text.items()}
        self._before = defaultdict[str, list[str]](list)
        for block, targets in self._after.items():
            for target in targets:
                self._before[target].append(block)

    def feeding_phis(self) -> list[str]:
        """Lists the blocks that give a phi of their one successor a value that might be hoisted."""
        return [
            block
            for block, targets in self._after.items()
            if len(targets) == 1
            and any(
                f"[ %{value}, %{block} ]" in self._text[targets[0]]
                for value in _movable_values(self._text[block])
            )
        ]

    def is_irregular(self, block: str) -> bool:
        """Whether the block can be the `else` of a branch that is not a diamond."""
        (join,) = self._after[block]
        others = {other for fork in self._before[block] for other in self._after[fork]} - {block}
        return not all(
            self._is_diamond((block, other), join) or self._precedes(block, other)
            for other in others
        )

    def _is_diamond(self, arms: tuple[str, str], join: str) -> bool:
        are_plain = all(len(self._before[arm]) == len(self._after[arm]) == 1 for arm in arms)
        return are_plain and sorted(self._before[join]) == sorted(arms)

    def _precedes(self, first: str, second: str) -> bool:
        """Whether a path leads from one to the other, without going back through a loop's top."""
        earlier = self._reached("", {first, second})
        return second in self._reached(first, earlier)

    def _reached(self, start: str, avoided: set[str]) -> set[str]:
        reached, frontier = set[str](), {start}
        while frontier:
            reached |= frontier
            frontier = {b for block in frontier for b in self._after[block]} - reached - avoided
        return reached


def _movable_values(block: str) -> list[str]:
    """Names the block's instructions that use nothing else of it, and so might be hoisted."""
    definitions = dict(_DEFINITION.findall(block))
    return [
        value
        for value, instruction in definitions.items()
        if not _STAYING.match(instruction)
        and definitions.keys().isdisjoint(_VALUE.findall(instruction))
    ]
