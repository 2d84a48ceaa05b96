"""Compiled kernels that take torch tensors."""

from .adapter import executable_of
from .executable import Executable, Launch

__all__ = ["Executable", "Launch", "executable_of"]
