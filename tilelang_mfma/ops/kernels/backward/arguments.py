"""Describes what a backward function is compiled for, and holds its arguments."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import tilelang.language as T

from tilelang_mfma.ops.kernels.backward.blocks import (
    BackwardSpec,
    Visible,
)
from tilelang_mfma.ops.kernels.variants import Variant


class BackwardTile(NamedTuple):
    """How a pass is cut into workgroups, and where they keep their operands."""

    own: int
    """The rows that a workgroup owns."""
    other: int
    """The other side's rows in an iteration."""
    threads: int
    is_alone: bool = False
    """It takes all of a compute unit's registers, so the planner is not to add threads."""
    fetches_twice: bool = False
    """A block that GEMMs read along both axes has a copy in LDS for each."""


class Passes(NamedTuple):
    """`by_keys.other` must divide the rows of whichever workgroups store the queries' lines."""

    by_keys: BackwardTile
    by_queries: BackwardTile | None
    """None if dQ is summed by atomics."""
    parts: int = 1
    """The workgroups among which a block of keys deals out its query heads."""


@dataclass(frozen=True)
class Arguments:
    """What the function is compiled for, and its arguments."""

    spec: BackwardSpec
    variant: Variant
    passes: Passes
    rounds_by_adding: bool
    Q: Any
    K: Any
    V: Any
    Mask: Any
    Sinks: Any
    Out: Any
    Lse: Any
    dOut: Any
    dLse: Any
    Lines: Any
    """(batch, heads, block, line, query). No load of a block's lines straddles a row's end."""
    dQ: Any
    dK: Any
    dV: Any
    dMask: Any
    """None if it is not wanted."""
    dSinks: Any
    QSums: Any
    """dQ in float32, in whole blocks like `Lines`, so that no atomic needs a guard."""
    KSums: Any
    VSums: Any
    scale: Any
    softcap: Any
    sides: Any
    reach: Any

    @property
    def group(self) -> int:
        return self.spec.heads // self.spec.kv_heads

    @property
    def parts(self) -> int:
        return self.passes.parts

    @property
    def renormalizes(self) -> bool:
        return adds_mask(self.variant)

    def padded_block(self, start: Any, visible: Visible, number: Any) -> Any:
        """Numbers a sequence's block of queries in `Lines` and `QSums`."""
        block = self.passes.by_keys.other
        return T.min(start // block + visible.sequence + number, self.Lines.shape[2] - 1)


def adds_mask(variant: Variant) -> bool:
    """Whether a mask is added, in which case dQ needs a pass of its own.

    Such a mask may put a whole row so far from zero that its lse has lost the log of the sum, as
    `finfo.min` does to padding. So that pass sums each row's weights again, and divides by that.
    """
    return variant.mask_dtype not in (None, "bool")
