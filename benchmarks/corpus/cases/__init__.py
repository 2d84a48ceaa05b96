"""Lists the corpus. Each host function imports its library itself, once the chip is known."""

from benchmarks.corpus.cases import (
    drafts,
    fla,
    sglang,
    tileops_attention,
    tileops_gemms,
    tileops_rows,
    tileops_scans,
)

_MODULES = sglang, fla, tileops_attention, tileops_gemms, tileops_scans, tileops_rows, drafts
CASES = {name: case for module in _MODULES for name, case in module.CASES.items()}
