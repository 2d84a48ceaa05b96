"""Finds a sequence's keys and values, in tensors of (batch, heads, tokens, size).

A cache's pages take the place of the batch.
"""

from dataclasses import dataclass
from typing import Any, ClassVar

import tilelang.language as T

from tilelang_mfma.ops.kernels.sequences import packed_extent, unsimplified


@dataclass(frozen=True)
class Keys:
    """The keys of one sequence and head."""

    sequence: Any
    head: Any
    start: Any
    length: Any
    last_entry: Any = None
    """In the sequence's row of the table."""


@dataclass(frozen=True)
class Dense:
    """A sequence is one element of the batch."""

    K: Any
    Extents: Any
    Table: Any
    has_table: ClassVar[bool] = False

    def extent(self, sequence: Any) -> tuple[Any, Any]:
        """Gives a sequence's first token, and its number of keys."""
        return 0, self.K.shape[2]

    def keys(self, sequence: Any, head: Any) -> Keys:
        return Keys(sequence, head, *self.extent(sequence))

    def element(self, X: Any, keys: Keys, key: Any, d: Any, stops: bool) -> Any:
        """Loads from K or V. If it `stops`, a key past the end gives no other sequence's number."""
        return X[keys.sequence, keys.head, key, d]


class Packed(Dense):
    """Sequences lie end to end, and `Extents` says where each starts."""

    def extent(self, sequence: Any) -> tuple[Any, Any]:
        return packed_extent(self.Extents, sequence, self.K.shape[2])

    def keys(self, sequence: Any, head: Any) -> Keys:
        start, length = self.extent(sequence)
        return Keys(sequence, head, T.max(unsimplified(start), 0), unsimplified(length))

    def element(self, X: Any, keys: Keys, key: Any, d: Any, stops: bool) -> Any:
        value = X[0, keys.head, keys.start + key, d]
        return T.if_then_else(key < keys.length, value, 0) if stops else value


class Paged(Dense):
    """`Table` lists each sequence's pages, and `Extents` counts its keys."""

    has_table = True

    @property
    def keys_per_entry(self) -> Any:
        return self.K.shape[2]

    def extent(self, sequence: Any) -> tuple[Any, Any]:
        room = self.Table.shape[1] * self.keys_per_entry
        return 0, T.max(T.min(self.Extents[sequence], room), 0)

    def keys(self, sequence: Any, head: Any) -> Keys:
        length = unsimplified(self.extent(sequence)[1])
        last = T.max(unsimplified((length - 1) // self.keys_per_entry), 0)
        return Keys(sequence, head, 0, length, T.min(last, self.Table.shape[1] - 1))

    def element(self, X: Any, keys: Keys, key: Any, d: Any, stops: bool) -> Any:
        token = T.min(key, keys.length - 1) if stops else key
        return X[self.page(keys, key, stops), keys.head, token % X.shape[2], d]

    def page(self, keys: Keys, key: Any, stops: bool) -> Any:
        entry = key // self.keys_per_entry
        return self.Table[keys.sequence, T.min(entry, keys.last_entry) if stops else entry]

    def has_page(self, page: Any) -> Any:
        return T.cast(page, "uint32") < T.cast(self.K.shape[0], "uint32")  # Not if negative.


class Sparse(Paged):
    """`Table` lists the keys themselves, each as `page * page_size + offset`."""

    keys_per_entry = 1

    def extent(self, sequence: Any) -> tuple[Any, Any]:
        return 0, self.Table.shape[1]

    def element(self, X: Any, keys: Keys, key: Any, d: Any, stops: bool) -> Any:
        row = super().page(keys, key, stops)
        return X[row // X.shape[2], keys.head, row % X.shape[2], d]

    def page(self, keys: Keys, key: Any, stops: bool) -> Any:
        return super().page(keys, key, stops) // self.K.shape[2]
