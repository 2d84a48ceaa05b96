"""Chooses among a kernel's configurations."""

from .candidates import gemm_configs
from .records import Trial, Tuning
from .search import Search

__all__ = ["Search", "Trial", "Tuning", "gemm_configs"]
