"""HIP source to AMD machine code, with the ziglang wheel or, where ROCm is needed, hipcc."""

from .builds import (
    Build,
    SpillWarning,
    build,
    build_for_gpu,
    build_with,
    build_with_hipcc,
    for_hipcc,
)
from .compilers import (
    CODE_OBJECT_VERSION,
    CompileError,
    Compiler,
    MissingCompilerError,
    find_compiler,
    find_hipcc,
    require_hipcc,
    stamp,
)
from .listings import Listing, Resources
from .processes import CompileTimeoutError

__all__ = [
    "CODE_OBJECT_VERSION",
    "Build",
    "CompileError",
    "CompileTimeoutError",
    "Compiler",
    "Listing",
    "MissingCompilerError",
    "Resources",
    "SpillWarning",
    "build",
    "build_for_gpu",
    "build_with",
    "build_with_hipcc",
    "find_compiler",
    "find_hipcc",
    "for_hipcc",
    "require_hipcc",
    "stamp",
]
