"""Describes attention's variants as hooks, which every forward and backward kernel calls.

    score = q · k
    logit = variant.masked(variant.capped(score * scale, softcap), Mask[b, h, query, column])

A hook that a variant lacks returns its argument, so it costs nothing. A sink is one more logit in
each row, with no value: see `softmax.finish`.
"""

from typing import Any, NamedTuple

import tilelang.language as T


class Variant(NamedTuple):
    """What a kernel is compiled for, beyond plain attention."""

    mask_dtype: str | None = None
    """A mask of "bool" hides a key where it is false. One of floats is added."""
    mask_is_contiguous: bool = False
    """Along the keys."""
    is_capped: bool = False
    sinks_dtype: str | None = None

    @property
    def changes_logits(self) -> bool:
        """If not, the softmax can fuse the scale into its exponent."""
        return self.is_capped or self.mask_dtype is not None

    def mask_type(self, heads: int) -> Any:
        """Gives the type of (batch, heads, queries, columns). A broadcast axis has stride 0."""
        batch, queries, columns = (T.dynamic(f"mask_{n}") for n in ("batch", "rows", "columns"))
        strides = [T.dynamic(f"mask_stride_{axis}", "int64") for axis in range(4)]
        strides[3] = 1 if self.mask_is_contiguous else strides[3]
        return T.StridedTensor((batch, heads, queries, columns), strides, self.mask_dtype or "bool")

    def sinks_type(self, heads: int) -> Any:
        return T.Tensor((heads,), self.sinks_dtype or "float32")

    def capped(self, logit: Any, softcap: Any) -> Any:
        return softcap * T.tanh(logit * (1 / softcap)) if self.is_capped else logit

    def masked(self, logit: Any, entry: Any) -> Any:
        """Applies the mask's entry for this query and key."""
        if self.mask_dtype == "bool":
            return T.Select(entry, logit, -T.infinity("float32"))
        return logit if self.mask_dtype is None else logit + T.cast(entry, "float32")


def first_masked_key(Mask: Any, keys: Any) -> Any:
    """Gives the key of column 0. A mask narrower than a sequence's `keys` covers the last ones."""
    return T.max(keys - Mask.shape[3], 0)
