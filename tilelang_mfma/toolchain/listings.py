"""Reads from assembly text what its kernels use."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass, field

FEW_BYTES = 64
"""Of scratch for each lane. If a third wave could have them too, the corpus's
`drafts/conv2d-gather` would be estimated 10% slower on gfx950."""
_SCRATCH = re.compile(r"^\s+(?:scratch_|buffer_.*Folded)", re.MULTILINE)


@dataclass(frozen=True)
class Resources:
    """What one kernel uses. The fields are named as in the code object's metadata."""

    vgpr_count: int
    """VGPRs and AGPRs together."""
    agpr_count: int
    sgpr_count: int
    vgpr_spill_count: int
    sgpr_spill_count: int
    private_segment_fixed_size: int
    """Scratch bytes per lane."""
    group_segment_fixed_size: int
    """Static LDS bytes."""


@dataclass(frozen=True)
class Listing:
    """Machine code as text."""

    arch: str
    assembly: str = field(repr=False)

    @functools.cached_property
    def resources(self) -> Mapping[str, Resources]:
        """By kernel symbol."""
        kernels = {}
        for entry in self.assembly.partition("amdhsa.kernels:")[2].split("\n  - ")[1:]:
            values = dict(re.findall(r"^(?:    )?\.(\w+): +(\S+)$", entry, re.MULTILINE))
            if "name" in values:
                numbers = (int(values.get(name, 0)) for name in Resources.__annotations__)
                kernels[values["name"].strip("'")] = Resources(*numbers)
        return kernels


def spills_in_a_loop(assembly: str) -> bool:
    """Whether a scratch instruction stands in a block that LLVM's comments place in a loop."""
    blocks = re.split(r"^(?=\.LBB|; %bb\.)", assembly, flags=re.MULTILINE)
    return any(re.search("Loop(:| Header)", block) and _SCRATCH.search(block) for block in blocks)
