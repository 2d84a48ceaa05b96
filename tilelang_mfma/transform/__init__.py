"""Whole-kernel passes. `pipeline` shows the order in which they run."""

from tilelang_mfma.transform.pipeline import lower_module
from tilelang_mfma.transform.survey import survey

__all__ = ["lower_module", "survey"]
