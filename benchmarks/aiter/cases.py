"""Small problems for AITER's kernels, with random data and torch's answers."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import product

import numpy as np
import torch

from benchmarks.aiter import backward, bf16, forward, fp4, int8, mla, wheel
from benchmarks.aiter.calls import Call, padded
from examples import mxfp4

Tensors = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class Case:
    call: Call
    inputs: Mapping[str, torch.Tensor]
    result: Callable[[Tensors], torch.Tensor]
    """Reads the answer from the tensors after the launch."""
    expected: torch.Tensor
    tolerance: float = 0.0
    """The error allowed, as a share of the largest result."""
    then: tuple[Call, ...] = ()
    """Later launches, which share the tensors of the same name."""

    def error(self, sanitize: bool) -> float:
        """Runs the kernel, and gives its largest error as such a share."""
        calls = self.call, *self.then
        tensors = {name: data for call in calls for name, data in call.allocate().items()}
        for name, values in self.inputs.items():
            data = values.contiguous().view(torch.uint8).flatten().numpy()
            tensors[name][: data.size] = data
        for call in calls:
            call.launch(tensors, sanitize=sanitize, progress=False)
        expected = self.expected.double()
        return float((self.result(tensors).double() - expected).abs().max() / expected.abs().max())


def cases() -> Iterator[tuple[str, Callable[[], Case]]]:
    """Each one's name, and how to make it."""
    for name in fp4.fp4_kernels():
        kernel = fp4.describe(name)
        label = "gfx950/fp4-{}x{}".format(*kernel.tile) + ("" if kernel.preshuffled else "-plain")
        yield label, partial(_fp4, name, log2_split=0)
        if kernel.splits_k:
            yield f"{label}-split", partial(_fp4, name, log2_split=1)
    for name in int8.int8_kernels():
        label = "gfx942/int8-{}x{}".format(*int8.int8_tile(name))
        yield label, partial(_int8, partial(int8.int8_gemm, name))
        yield f"{label}-split", partial(_int8, partial(int8.int8_gemm, name, splits=3))
    for arch in wheel.CHIPS:
        for rounding, causal in product(forward.ROUNDINGS[arch], (False, True)):
            label = f"{arch}/attention-{rounding}" + ("-causal" if causal else "")
            yield label, partial(_attention, arch, rounding, causal)
        for atomics, causal in product(backward.ATOMICS, (False, True)):
            label = f"{arch}/backward-a{atomics}" + ("-causal" if causal else "")
            yield label, partial(_backward, arch, atomics, causal, 320, 320)
            if arch == "gfx950":
                yield f"{label}-ragged", partial(_backward, arch, atomics, causal, 75, 270)
        yield f"{arch}/mla-decode", partial(_mla, arch, splits=1)
        yield f"{arch}/mla-decode-split", partial(_mla, arch, splits=2)
        for tile in bf16.bf16_tiles(arch):
            label = "{}/bf16-{}x{}".format(arch, *tile)
            yield label, partial(_bf16, arch, tile, splits=1)
            yield f"{label}-split", partial(_bf16, arch, tile, splits=2)


def _view(tensors: Tensors, name: str, dtype: torch.dtype, *shape: int) -> torch.Tensor:
    return torch.from_numpy(tensors[name]).view(dtype).view(shape)


def _fp4(name: str, log2_split: int) -> Case:
    """Accumulation is exact, so only a split, which rounds each part to bf16, has an error."""
    kernel = fp4.describe(name)
    ragged = 9 if kernel.preshuffled else 0  # The other kernel would store past the end of D.
    m, n, k = kernel.tile[0] + ragged, 2 * kernel.tile[1], 2560
    a, b = (torch.randint(256, (rows, k // 2), dtype=torch.uint8) for rows in (m, n))
    sa, sb = (torch.randint(126, 129, (rows, k // 32), dtype=torch.uint8) for rows in (m, n))
    return Case(
        fp4.fp4_gemm(name, m, n, k, log2_split),
        {
            "A": a,
            "B": _in_lane_order(b) if kernel.preshuffled else b,
            "A_scale": _scales_in_lane_order(sa),
            "B_scale": _scales_in_lane_order(sb),
        },
        lambda tensors: _view(tensors, "D", torch.bfloat16, -1, n)[:m],
        (mxfp4.dequantize(a, sa) @ mxfp4.dequantize(b, sb).T).bfloat16(),
        tolerance=2**-7 if log2_split else 0,
    )


def _in_lane_order(weights: torch.Tensor, rows: int = 16) -> torch.Tensor:
    """So many rows are stored together, 16 bytes of each in turn."""
    return weights.unflatten(1, (-1, 16)).unflatten(0, (-1, rows)).transpose(1, 2)


def _scales_in_lane_order(scales: torch.Tensor) -> torch.Tensor:
    """In a block of 32 rows by 8 scales, a lane's dword serves two steps of two MFMA tiles."""
    rows, columns = scales.shape
    grown = torch.nn.functional.pad(scales, (0, -columns % 8, 0, padded(rows, 256) - rows))
    digits = grown.unflatten(1, (-1, 2, 4)).unflatten(0, (-1, 2, 16))
    return torch.einsum("mtrksg->mkgrst", digits)


def _int8(gemm: Callable[[int, int, int], Call]) -> Case:
    """D starts as ones, which shows that the kernel clears it."""
    m, n, k = 201, 256, 1024
    a, b = (torch.randint(-128, 128, (rows, k), dtype=torch.int8) for rows in (m, n))
    sa, sb, bias = torch.rand(m, 1) / 512, torch.rand(n) / 512, torch.randn(n)
    return Case(
        gemm(m, n, k),
        {
            "D": torch.ones(m, n).bfloat16(),
            "A": a,
            "B": _in_lane_order(b, rows=32),
            "A_scale": sa,
            "B_scale": sb,
            "Bias": bias,
        },
        lambda tensors: _view(tensors, "D", torch.bfloat16, m, n),
        a.double() @ b.double().T * sa * sb + bias,
        tolerance=1e-2,
    )


def _attention(arch: str, rounding: str, causal: bool) -> Case:
    batch, heads, kv_heads, queries, keys = 1, 8, 2, 300, 341
    q = torch.randn(batch, queries, heads, forward.HEAD_DIM).bfloat16()
    k, v = torch.randn(2, batch, keys, kv_heads, forward.HEAD_DIM).bfloat16()
    seen = torch.ones(queries, keys, dtype=torch.bool).tril(keys - queries) if causal else None
    qs, ks, vs = (x.transpose(1, 2).float() for x in (q, k, v))
    sdpa = torch.nn.functional.scaled_dot_product_attention
    return Case(
        forward.attention(arch, batch, heads, kv_heads, queries, keys, causal, rounding=rounding),
        {"Q": q, "K": k, "V": v},
        lambda tensors: _view(tensors, "O", torch.bfloat16, *q.shape),
        sdpa(qs, ks, vs, attn_mask=seen, enable_gqa=True).transpose(1, 2),
        tolerance=1e-2,
    )


def _backward(arch: str, atomics: int, causal: bool, queries: int, keys: int) -> Case:
    """Compares dQ, dK and dV, each as a share of its own largest value."""
    batch, heads, kv_heads, size = 2, 4, 2, forward.HEAD_DIM
    q, do = torch.randn(2, batch, queries, heads, size).bfloat16()
    k, v = torch.randn(2, batch, keys, kv_heads, size).bfloat16()
    leaves = [
        x.transpose(1, 2).float().repeat_interleave(heads // x.shape[2], 1).requires_grad_()
        for x in (q, k, v)
    ]
    scores = leaves[0] @ leaves[1].mT * size**-0.5
    if causal:
        scores = scores + torch.full((queries, keys), -torch.inf).triu(keys - queries + 1)
    products = scores.softmax(-1) @ leaves[2] * do.transpose(1, 2)
    expected = torch.autograd.grad(products.sum(), leaves)

    def joined(gradients: Iterable[torch.Tensor]) -> torch.Tensor:
        return torch.cat([x / y.abs().max() for x, y in zip(gradients, expected, strict=True)], 2)

    def gradient(tensors: Tensors, name: str) -> torch.Tensor:
        if name == "dQ" and atomics == 32:
            return _view(tensors, "dQ_sums", torch.float32, batch, heads, queries, size)
        return _view(tensors, name, torch.bfloat16, batch, -1, heads, size).transpose(1, 2).float()

    main, *then = backward.attention_backward(
        arch, batch, heads, kv_heads, queries, keys, causal, atomics=atomics
    )
    by_query = {"LogSumExp": scores.detach().logsumexp(-1), "O_dot_dO": products.detach().sum(-1)}
    return Case(
        main,
        {"Q": q, "K": k, "V": v, "dO": do, **by_query},
        lambda tensors: joined(gradient(tensors, name) for name in ("dQ", "dK", "dV")),
        joined(expected),
        tolerance=1e-2,
        then=tuple(then),
    )


def _mla(arch: str, splits: int) -> Case:
    batch, tokens = 2, 333
    q = torch.randn(batch, mla.HEADS, mla.KEY_SIZE).bfloat16()
    cache = torch.randn(batch * tokens, mla.KEY_SIZE).bfloat16()
    pages = torch.randperm(batch * tokens, dtype=torch.int32).view(batch, tokens)
    keys = cache[pages].float()
    weights = (q.float() @ keys.mT * mla.KEY_SIZE**-0.5).softmax(-1)

    def merged(tensors: Tensors) -> torch.Tensor:
        parts, totals = (
            _view(tensors, name, torch.float32, batch, splits, mla.HEADS, -1)
            for name in ("Parts", "LogSumExp")
        )
        return (parts * totals.softmax(1)).sum(1)

    return Case(
        mla.mla_decode(arch, batch, tokens, splits=splits),
        {"Q": q, "Cache": cache, "Pages": pages},
        merged,
        weights @ keys[..., : mla.VALUE_SIZE],
        tolerance=1e-2,
    )


def _bf16(arch: str, tile: tuple[int, int], splits: int) -> Case:
    m, n, k = tile[0] + 9, 2 * tile[1], 1024
    a, b = (torch.randint(-3, 4, (rows, k)).bfloat16() for rows in (m, n))
    return Case(
        bf16.bf16_gemm(arch, tile, m, n, k, splits),
        {"A": a, "B": b},
        lambda tensors: _view(tensors, "D", torch.float32, m, n),
        a.float() @ b.float().T,
    )
