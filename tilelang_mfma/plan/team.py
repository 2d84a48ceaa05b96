"""The threads that run a statement together."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from tilelang_mfma.arch import WAVE
from tilelang_mfma.layout.distribution import Index


@dataclass(frozen=True)
class Team:
    members: frozenset[int] | None
    """None where that depends on values known only at run time."""
    block: int
    """Threads in the workgroup."""

    @staticmethod
    def of(first: int, count: int) -> Team:
        return Team(frozenset(range(first, first + count)), first + count)

    def keeping(self, members: Iterable[int] | None) -> Team:
        if members is None or self.members is None:
            return Team(None, self.block)
        return Team(self.members & frozenset(members), self.block)

    @property
    def everyone(self) -> bool:
        return self.members is not None and len(self.members) == self.block

    @cached_property
    def waves(self) -> tuple[int, ...]:
        """Those with all 64 lanes in the team."""
        members, starts = self.members or frozenset(), range(0, self.block, WAVE)
        return tuple(s // WAVE for s in starts if members.issuperset(range(s, s + WAVE)))

    @property
    def threads(self) -> int:
        """In whole waves."""
        return len(self.waves) * WAVE

    def wave_count(self) -> int:
        """The waves that share a GEMM. A last wave that the block leaves partly empty sits out."""
        if self.members is None:
            raise ValueError(
                "a GEMM is under a condition on both the thread index and a run-time value, but "
                "the waves that share it must be known: test the two in separate `if`s"
            )
        split = sorted(t for t in self.members if t // WAVE not in self.waves)
        if split and split[0] < self.block // WAVE * WAVE:
            raise ValueError(
                f"a GEMM is under a condition that holds in only some lanes of wave "
                f"{split[0] // WAVE}, but MFMA needs all {WAVE}: pick whole waves, as "
                f"`tx < {2 * WAVE}` does, or move the GEMM out of the `if`"
            )
        if not self.waves:
            raise ValueError(
                f"a GEMM runs on {len(self.members)} threads, but MFMA needs a whole wavefront: "
                f"give T.Kernel at least threads={WAVE}"
            )
        return len(self.waves)

    def rank(self, thread: Index) -> Index:
        """A member's number within the whole waves."""
        rank, expected = thread - self.waves[0] * WAVE, self.waves[0]
        for wave in self.waves:
            if wave > expected:  # Close the gap, for this wave and those after it.
                rank = rank - (thread + self.block - wave * WAVE) // self.block * (
                    (wave - expected) * WAVE
                )
            expected = wave + 1
        return rank

    def guard(self, thread: Index) -> list[Index]:
        """Conditions that keep a partly empty last wave out."""
        return [thread < self.block // WAVE * WAVE] if self.block % WAVE else []
