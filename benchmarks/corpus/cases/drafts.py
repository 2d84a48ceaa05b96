"""Calls our drafts, and the plain copies that some are compared with."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tilelang
import torch
from torch.nn import functional

from benchmarks.corpus import drafts, references
from benchmarks.corpus.case import Cases, Outcome
from benchmarks.corpus.tensors import BF16, F32, fp8, integers, normal, positive
from tilelang_mfma.arch import Arch

CASES = Cases()
case = CASES.add

_GEMM = {"M": 8192, "N": 8192, "K": 1024}
_SMALL_FP8, _FP8 = {"M": 128, "N": 128, "K": 640}, {"M": 4096, "N": 4096, "K": 7168}
_SMALL_CONV, _CONV = {"B": 2, "S": 9, "C": 64}, {"B": 32, "S": 56, "C": 128, "F": 128}
_SMALL_HEADS, _HEADS = {"H": 1, "S": 256}, {"H": 32, "S": 4096, "D": 128}
_SMALL_MATRIX = {"M": 128, "N": 256}


def _kernel(factory: Callable[..., Any], outputs: list[int], *sizes: Any, **more: Any) -> Any:
    return tilelang.jit(out_idx=outputs)(factory)(*sizes, **more)


@case("drafts/gemm", "GEMM", {"M": 256, "N": 256, "K": 256}, _GEMM | {"loop": "none"})
@case("drafts/gemm-persistent", "GEMM", {"M": 256, "N": 768, "K": 192, "cus": 2}, _GEMM)
def _persistent(arch: Arch, M: int, N: int, K: int, cus: int = 0, **spelling: str) -> Outcome:
    a, b = normal(M, K), normal(N, K)
    kernel = _kernel(drafts.persistent_gemm, [2], M, N, K, cus or arch.compute_units, **spelling)
    return kernel(a, b), lambda: a.float() @ b.float().T


@case(
    "drafts/gemm-stream-k",
    "GEMM",
    {"M": 256, "N": 512, "K": 256, "cus": 3},
    dict.fromkeys("MNK", 4096),
)
def _stream_k(arch: Arch, M: int, N: int, K: int, cus: int = 0) -> Outcome:
    a, b, c = normal(M, K), normal(N, K), torch.zeros(M, N)
    _kernel(drafts.stream_k, [], M, N, K, cus or arch.compute_units)(a, b, c)
    return c, lambda: a.float() @ b.float().T


@case("drafts/fp8-gemm-shared-scales", "quantised GEMM", _SMALL_FP8, _FP8 | {"scales": "shared"})
@case("drafts/fp8-gemm-copied-scales", "quantised GEMM", _SMALL_FP8, _FP8 | {"scales": "copied"})
@case("drafts/fp8-gemm-direct-scales", "quantised GEMM", _SMALL_FP8, _FP8 | {"scales": "direct"})
def _fp8_gemm(arch: Arch, M: int, N: int, K: int, scales: str) -> Outcome:
    a, b = normal(M, K, dtype=fp8(arch)), normal(N, K, dtype=fp8(arch))
    sa, sb = positive(M, K // 128), positive(N // 128, K // 128)

    def reference() -> torch.Tensor:
        weight = b.float() * sb.repeat_interleave(128, 0).repeat_interleave(128, 1)
        return (a.float() * sa.repeat_interleave(128, 1)) @ weight.T

    return _kernel(drafts.fp8_block_gemm, [4], M, N, K, scales=scales)(a, b, sa, sb), reference


@case("drafts/conv2d-im2col", "convolution", _SMALL_CONV, _CONV | {"gather": "im2col"})
@case("drafts/conv2d-gather", "convolution", _SMALL_CONV, _CONV | {"gather": "flat"})
def _conv2d(arch: Arch, B: int, S: int, C: int, F: int, gather: str) -> Outcome:
    x, w = normal(B, S, S, C), normal(F, 3, 3, C)

    def reference() -> torch.Tensor:
        y = functional.conv2d(*(each.float().permute(0, 3, 1, 2) for each in (x, w)), padding=1)
        return y.permute(0, 2, 3, 1).reshape(-1, F)

    return _kernel(drafts.conv2d, [2], B, S, C, F, gather=gather)(x, w.view(F, -1)), reference


@case("drafts/attention-softcap-alibi-mask", "attention", _SMALL_HEADS, _HEADS | {"extras": True})
@case(
    "drafts/attention-skip-list",
    "sparse attention",
    {"H": 1, "S": 384},
    _HEADS | {"sparse": "list"},
)
@case("drafts/attention-skip-if", "sparse attention", {"H": 1, "S": 384}, _HEADS | {"sparse": "if"})
@case("drafts/attention", "attention", _SMALL_HEADS, _HEADS)
def _attention(
    arch: Arch, H: int, S: int, D: int, sparse: str = "", extras: bool = False
) -> Outcome:
    """Each row of 128 queries sees a random half of the blocks of 64 keys, if it is sparse."""
    q, k, v = normal(H, S, D, scale=4), normal(H, S, D), normal(H, S, D)
    order = torch.rand(S // 128, S // 64).argsort()
    flags = (order < S // 128).int()
    blocks = (1 - flags).argsort(stable=True).int() if sparse == "list" else flags
    slope, mask = positive(H, scale=0.02), integers(4, S, S, dtype=torch.uint8)

    def reference() -> torch.Tensor:
        logits = references.scores(q.transpose(0, 1), k.transpose(0, 1))
        if extras:
            distance = (torch.arange(S)[:, None] - torch.arange(S)).abs()
            logits = 30 * torch.tanh(logits / 30) - slope[:, None, None] * distance
            logits = logits.masked_fill(mask == 0, -torch.inf)
        if sparse:
            seen = flags.repeat_interleave(128, 0).repeat_interleave(64, 1)
            logits = logits.masked_fill(seen == 0, -torch.inf)
        return references.weighted(logits, v.transpose(0, 1)).transpose(0, 1)

    spelling = dict.fromkeys(("softcap", "alibi", "mask"), extras)
    kernel = _kernel(drafts.attention, [6], H, S, D, sparse=sparse, **spelling)
    return kernel(q, k, v, blocks, slope, mask), reference


@case("drafts/attention-backward", "attention backward", {"H": 1, "S": 128, "exact": True}, _HEADS)
def _backward(arch: Arch, H: int, S: int, D: int, exact: bool = False) -> Outcome:
    """Only a checked run needs the `exact` results of the forward pass."""
    q, k, v, do = (normal(H, S, D) for _ in range(4))
    lse, delta, dq = positive(H, S, scale=12), normal(H, S, dtype=F32), torch.zeros(H, S, D)

    def forward(*qkv: torch.Tensor) -> torch.Tensor:
        return references.attention(*(each.transpose(0, 1) for each in qkv)).transpose(0, 1)

    if exact:
        lse = references.log2_sum_exp(references.scores(q.transpose(0, 1), k.transpose(0, 1)))
        delta = (forward(q, k, v) * do).sum(-1)
    dk, dv = _kernel(drafts.attention_backward, [7, 8], H, S, D)(q, k, v, do, lse, delta, dq)
    return (dq, dk, dv), lambda: references.gradients(forward, (q, k, v), do)


@case("drafts/linear-attention", "linear attention", _SMALL_HEADS, _HEADS | {"H": 152})
def _linear_attention(arch: Arch, H: int, S: int, D: int) -> Outcome:
    q, k, v = (normal(H, S, D) for _ in range(3))
    found = _kernel(drafts.linear_attention, [3], H, S, D)(q, k, v)
    return found, lambda: (q.float() @ k.float().mT).tril() @ v.float()


@case(
    "drafts/linear-cross-entropy",
    "GEMM",
    {"M": 128, "V": 256, "K": 192},
    {"M": 38912, "V": 1024, "K": 2048},
)
def _cross_entropy(arch: Arch, M: int, V: int, K: int) -> Outcome:
    x, w, label = normal(M, K), normal(V, K, scale=2 * K**-0.5), integers(V, M)
    found = _kernel(drafts.linear_cross_entropy, [3], M, V, K)(x, w, label)
    return found, lambda: functional.cross_entropy(
        x.float() @ w.float().T, label.long(), reduction="none"
    )


@case("drafts/softmax", "norm", {"M": 2}, {"M": 16384, "N": 8192})
def _softmax(arch: Arch, M: int, N: int) -> Outcome:
    x = normal(M, N)
    return _kernel(drafts.softmax, [1], M, N)(x), lambda: x.float().softmax(-1)


@case("drafts/rmsnorm-quant", "norm", {"M": 2}, {"M": 16384, "N": 7168})
def _rmsnorm_quant(arch: Arch, M: int, N: int) -> Outcome:
    x, weight = normal(M, N), positive(N, dtype=BF16)

    def reference() -> tuple[torch.Tensor, ...]:
        y = functional.rms_norm(x.float(), [N], weight.float(), 1e-6)
        scale = y.abs().amax(-1) / 224
        return y / scale[:, None], scale

    return _kernel(drafts.rmsnorm_quant, [2, 3], M, N)(x, weight), reference


@case("drafts/cast", "cast", {"M": 64, "N": 512}, {"M": 16384, "N": 7168})
def _cast(arch: Arch, M: int, N: int) -> Outcome:
    x, scale = normal(M, N), torch.tensor([0.013])
    return _kernel(drafts.cast, [2], M, N)(x, scale), lambda: (x.float() / scale).clamp(-224, 224)


@case("drafts/transpose", "transpose", _SMALL_MATRIX, {"M": 8192, "N": 8192}, tolerance=0)
def _transpose(arch: Arch, M: int, N: int) -> Outcome:
    x = normal(M, N)
    return _kernel(drafts.transpose, [1], M, N)(x), lambda: x.T


@case("drafts/transpose-threads", "transpose", _SMALL_MATRIX, {"M": 8192, "N": 4096}, tolerance=0)
def _thread_transpose(arch: Arch, M: int, N: int) -> Outcome:
    x = normal(M, N, dtype=F32)
    return _kernel(drafts.thread_transpose, [1])(x), lambda: x.T


@case("drafts/transpose-rotated", "transpose", _SMALL_MATRIX, {"M": 8192, "N": 8192}, tolerance=0)
def _rotated_transpose(arch: Arch, M: int, N: int) -> Outcome:
    x = normal(M, N)
    return _kernel(drafts.rotated_transpose, [1])(x), lambda: x.T


@case("drafts/row-scan", "scan", {"M": 16}, {"M": 8192, "N": 512}, tolerance=1e-5)
def _row_scan(arch: Arch, M: int, N: int) -> Outcome:
    x = normal(M, N, dtype=F32)
    return _kernel(drafts.row_scan, [1], M, N)(x), lambda: x.cumsum(-1)


def _copy(arch: Arch, N: int) -> Outcome:
    x = normal(N, dtype=F32)
    return _kernel(drafts.plain_copy, [1], N)(x), lambda: x


for _mib in (256, 336, 512):  # Read and written.
    case(f"copy/{_mib}-mib", "copy", {"N": 8192}, {"N": _mib * 2**20 // 8}, tolerance=0)(_copy)
