"""Calls TileOPs' norms, elementwise operators and routing."""

from __future__ import annotations

import torch
from torch.nn import functional

from benchmarks.corpus.case import Cases, Outcome
from benchmarks.corpus.tensors import (
    F32,
    normal,
    positive,
)
from tilelang_mfma.arch import Arch

CASES = Cases()
case = CASES.add


_ROWS = {"M": 8192, "N": 8192}


@case("tileops/layer-norm", "norm", {"M": 2}, _ROWS)
def _layer_norm(arch: Arch, M: int, N: int) -> Outcome:
    from tileops.norm import LayerNormFwdOp

    x, weight, bias = normal(M, N, mean=1), normal(N), normal(N)
    found = LayerNormFwdOp((N,))(x, weight, bias)
    return found, lambda: functional.layer_norm(x.float(), [N], weight.float(), bias.float())


@case("tileops/add-rms-norm", "norm", {"M": 2}, _ROWS)
def _add_rms_norm(arch: Arch, M: int, N: int) -> Outcome:
    from tileops.norm import FusedAddRMSNormFwdOp

    x, residual, weight = normal(M, N), normal(M, N), normal(N)

    def reference() -> tuple[torch.Tensor, ...]:
        total = x.float() + residual
        return functional.rms_norm(total, [N], weight.float(), 1e-6), total

    return FusedAddRMSNormFwdOp()(x, residual, weight), reference


@case("tileops/gelu", "elementwise", {"M": 37}, {"M": 2048, "N": 14336})
def _gelu(arch: Arch, M: int, N: int) -> Outcome:
    from tileops.elementwise import GELUFwdOp

    x = normal(M, N)
    return GELUFwdOp()(x), lambda: functional.gelu(x.float())


@case(
    "tileops/top-k-routing",
    "routing",
    {"tokens": 8},
    {"tokens": 8192, "experts": 128},
    tolerance=1e-4,
)
def _top_k(arch: Arch, tokens: int, experts: int) -> Outcome:
    from tileops.moe import FusedTopKFwdOp

    logits = normal(tokens, experts, dtype=F32)

    def reference() -> tuple[torch.Tensor, ...]:
        top = logits.topk(8)
        return top.values.softmax(-1), top.indices

    return FusedTopKFwdOp(8, renormalize=True)(logits), reference


@case("tileops/unpermute", "routing", {"tokens": 3}, {"tokens": 2048, "width": 7168})
def _unpermute(arch: Arch, tokens: int, width: int) -> Outcome:
    """Sums each token's rows from its 8 experts."""
    from tileops.moe import ContiguousLayoutSpec, MoEPostPermuteFwdOp

    rows, weights = normal(tokens * 8, width), positive(tokens, 8)
    places = torch.randperm(tokens * 8).int()
    found = MoEPostPermuteFwdOp(ContiguousLayoutSpec.tight_physical_psum())(rows, weights, places)
    return found, lambda: (rows[places.view(-1, 8)] * weights[..., None]).sum(1)
