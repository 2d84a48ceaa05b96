"""Describes all that a forward attention kernel is compiled for."""

from enum import Enum
from typing import Any, NamedTuple

import tilelang.language as T

from tilelang_mfma.layout.distribution import ceil_div
from tilelang_mfma.ops.kernels.key_sources import Dense
from tilelang_mfma.ops.kernels.strides import strided
from tilelang_mfma.ops.kernels.variants import Variant

THREADS = 256
TALL = 64
"""From so many rows, each of the four waves can have an MFMA's 16 to itself."""
_PARTIAL_BYTES_PER_BLOCK = 2.5e6
"""So many bytes of partial results, stored and loaded again, delay a launch by one iteration."""


class TensorForm(NamedTuple):
    """Q, K or V, as (batch, heads, tokens, size). The call gives whatever is None."""

    dtype: str
    heads: int
    tokens: int | None
    size: int
    strides: tuple[int | None, int | None, int]
    alignment: int = 1
    """Divides each stride that the call gives."""
    is_scaled: bool = False

    def tensor(self, name: str, batch: Any, tokens: Any) -> Any:
        strides = [
            T.dynamic(f"{name}_stride_{axis}", "int64") if step is None else step
            for axis, step in enumerate(self.strides)
        ]
        shape = batch, self.heads, self.tokens or tokens, self.size
        return strided(shape, (*strides, 1), self.dtype)

    def alignments(self, X: Any) -> list[Any]:
        pairs = zip(X.strides, self.strides, strict=False)
        return [step % self.alignment == 0 for step, known in pairs if known is None]


class ForwardSpec(NamedTuple):
    q: TensorForm
    k: TensorForm
    v: TensorForm | None
    """None where each key starts with its value."""
    value_size: int
    is_packed: bool
    """Of the queries."""
    source: type[Dense]
    variant: Variant
    has_positive_scale: bool

    @property
    def group(self) -> int:
        """The query heads that share one head of keys."""
        return self.q.heads // self.k.heads

    def tiles_across(self, tile: "QueryTile") -> int:
        """Counts the tiles that it takes to cover the heads."""
        return self.k.heads * ceil_div(self.group, tile.heads)

    def part_cost(self, tile: "QueryTile") -> float:
        """Gives the iterations that a partial result of each tile across adds to a launch."""
        size = self.tiles_across(tile) * tile.rows * self.value_size * 4
        return size / _PARTIAL_BYTES_PER_BLOCK


class QueryTile(NamedTuple):
    """A tile's rows are some queries of `heads` heads of one group, head by head in each query."""

    rows: int
    heads: int
    keys: int
    """In a block, which is one iteration."""
    keys_in_registers: bool = False

    @property
    def queries(self) -> int:
        return self.rows // self.heads

    @property
    def is_tall(self) -> bool:
        """If so, the waves divide the rows. If not, they divide the keys and then the columns."""
        return self.rows >= TALL

    @property
    def summing(self) -> Any:
        """Gives the warp policy of P·V."""
        return T.GemmWarpPolicy.FullRow if self.is_tall else T.GemmWarpPolicy.FullCol

    @property
    def scoring(self) -> Any:
        """Gives that of Q·Kᵀ. With too few keys for four waves, they are free to split K."""
        return self.summing if max(self.rows, self.keys) >= TALL else T.GemmWarpPolicy.Square


class Schedule(Enum):
    """What one workgroup does."""

    WHOLE = "a tile"
    SPLIT = "a part of a tile, where all tiles have as many parts"
    SHARED = "an equal share of all the tiles' blocks"


class Pass(NamedTuple):
    """One run of the loop, over the sequences with `fewest` to `most` queries."""

    tile: QueryTile
    schedule: Schedule
    is_long: bool = False
    """See `grids.py`."""
    fewest: int = 0
    most: int = 2**31 - 1

    def takes(self, queries: Any) -> Any:
        return T.And(queries >= self.fewest, queries <= self.most)
