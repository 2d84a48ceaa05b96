"""Operands of any format, and their product with MX scales on either side."""

import ml_dtypes
import numpy as np
import tilelang.language as T
import torch
from gemm_kit import compiled, integers

FORMATS = {
    "e2m1": (4, ml_dtypes.float4_e2m1fn),
    "e2m3": (6, ml_dtypes.float6_e2m3fn),
    "e3m2": (6, ml_dtypes.float6_e3m2fn),
    "e4m3": (8, ml_dtypes.float8_e4m3fn),
    "e5m2": (8, ml_dtypes.float8_e5m2),
}


def packed(name, rows, k, seed):
    """Bytes, low bits first, and the numbers that they hold."""
    bits, kind = FORMATS[name]
    rng = np.random.default_rng(seed)
    if bits == 8:
        codes = rng.integers(-4, 5, (rows, k)).astype(kind).view(np.uint8)
    else:
        codes = rng.integers(0, 1 << bits, (rows, k), np.uint8)
    stream = np.unpackbits(codes[..., None], axis=-1, count=bits, bitorder="little")
    data = np.packbits(stream.reshape(rows, -1), axis=-1, bitorder="little")
    return torch.from_numpy(data), torch.from_numpy(codes.view(kind).astype(np.float64))


def scaled(values, scales, block=32):
    return (
        values * torch.exp2(scales.double() - 127).repeat_interleave(block, 1)[:, : values.shape[1]]
    )


def operand(name, rows, k, seed):
    if name in FORMATS:
        return packed(name, rows, k, seed)
    values = integers((rows, k), name, seed=seed)
    return values, values.double()


def run_gemm(chip, formats, a, b, scales, iterations=1, fragment=""):
    """A·Bᵀ, where `scales` has a tensor or None for each side. `fragment` may name a side."""
    for_a, for_b = (T.alloc_fragment if side == fragment else T.alloc_shared for side in "ab")
    (m, ka), (n, kb) = ((len(x), x.shape[1] // iterations) for x in (a, b))
    a_type, b_type = (str(x.dtype).removeprefix("torch.") for x in (a, b))
    a_format, b_format = (name if name.startswith("e") else None for name in formats)
    has_a, has_b = (given is not None for given in scales)
    ks = next((given.shape[1] // iterations for given in scales if given is not None), 1)

    @T.prim_func
    def main(
        A: T.Tensor((m, iterations * ka), a_type),
        B: T.Tensor((n, iterations * kb), b_type),
        SA: T.Tensor((m, iterations * ks), "uint8"),
        SB: T.Tensor((n, iterations * ks), "uint8"),
        C: T.Tensor((m, n), "float32"),
    ):
        with T.Kernel(1, threads=128):
            x, y = for_a((m, ka), a_type), for_b((n, kb), b_type)
            sa, sb = for_a((m, ks), "uint8"), for_b((n, ks), "uint8")
            c = T.alloc_fragment((m, n), "float32")
            T.clear(c)
            for i in T.Pipelined(iterations, num_stages=2):
                T.copy(A[0, i * ka], x)
                T.copy(B[0, i * kb], y)
                if has_a:
                    T.copy(SA[0, i * ks], sa)
                if has_b:
                    T.copy(SB[0, i * ks], sb)
                T.gemm_v2(
                    x, y, c, transpose_B=True, a_format=a_format, b_format=b_format,
                    scale_a=sa if has_a else None, scale_b=sb if has_b else None,
                )  # fmt: skip
            T.copy(c, C)

    kernel = compiled(main, chip)
    return kernel, kernel(a, b, *scales)
