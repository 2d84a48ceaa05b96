"""Finds what is worth changing in a kernel, the most promising first."""

from tilelang_mfma.tools.advice.ranking import advise

__all__ = ["advise"]
