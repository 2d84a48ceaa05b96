"""Describes the threads that run a statement together."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property, reduce
from operator import or_

from tilelang_mfma.arch import WAVE
from tilelang_mfma.layout.distribution import Index


@dataclass(frozen=True)
class ThreadGroup:
    members: frozenset[int]
    block: int
    """Threads in the workgroup."""

    @staticmethod
    def of(first: int, count: int) -> ThreadGroup:
        return ThreadGroup(frozenset(range(first, first + count)), first + count)

    def keeping(self, members: Iterable[int]) -> ThreadGroup:
        return ThreadGroup(self.members & frozenset(members), self.block)

    @property
    def size(self) -> int:
        return len(self.members)

    @property
    def everyone(self) -> bool:
        return self.size == self.block

    @cached_property
    def runs(self) -> list[range]:
        starts = sorted(t for t in self.members if t - 1 not in self.members)
        ends = sorted(t + 1 for t in self.members if t + 1 not in self.members)
        return list(map(range, starts, ends))

    def _aligned(self, count: int) -> list[range]:
        blocks = (range(start, start + count) for start in range(0, self.block, count))
        return [block for block in blocks if self.members.issuperset(block)]

    @cached_property
    def waves(self) -> tuple[int, ...]:
        """The waves that have all their lanes in the group."""
        return tuple(block.start // WAVE for block in self._aligned(WAVE))

    @cached_property
    def workers(self) -> ThreadGroup:
        """The members that can hold a fragment: the whole waves, or else an aligned part of one."""
        if self.waves:
            return self.keeping(t for t in self.members if t // WAVE in self.waves)
        sizes = (WAVE >> shift for shift in range(1, WAVE.bit_length()))
        return self.keeping(next(block for size in sizes for block in self._aligned(size)))

    def check_for_mfma(self) -> None:
        """Refuses a group that splits a wave. A last wave that is partly empty just sits out."""
        split = sorted(t for t in self.members if t // WAVE not in self.waves)
        if split and (split[0] < self.block // WAVE * WAVE or not self.waves):
            raise ValueError(
                f"a GEMM is under a condition that holds in only some lanes of wave "
                f"{split[0] // WAVE}, but MFMA needs all {WAVE}: pick whole waves, as "
                f"`tx < {2 * WAVE}` does, or move the GEMM out of the `if`"
            )

    def rank(self, thread: Index) -> Index:
        """Computes a member's number within the group."""
        rank, end = thread, 0
        for run in self.runs:
            after = (thread + self.block - run.start) // self.block if end else 1
            rank, end = rank - after * (run.start - end), run.stop
        return rank

    def has(self, thread: Index) -> list[Index]:
        """Lists the conditions for a thread to be a member."""
        tests = ((thread >= run.start) & (thread < run.stop) for run in self.runs)
        return [] if self.everyone else [reduce(or_, tests)]
