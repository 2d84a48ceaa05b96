"""Operators for models, which `docs/operators.md` describes."""

from tilelang_mfma.ops.activations import QuantizedActivation, quantize
from tilelang_mfma.ops.checkpoints import (
    load_awq,
    load_compressed_tensors,
    load_fp8,
    load_gptq,
    load_int8,
    load_mxfp4,
)
from tilelang_mfma.ops.decoding import mla_decode, paged_attention
from tilelang_mfma.ops.experts import moe
from tilelang_mfma.ops.kkt import chunk_kkt
from tilelang_mfma.ops.matmul import linear
from tilelang_mfma.ops.prefill import attention
from tilelang_mfma.ops.weights import QuantizedWeight

__all__ = [
    "QuantizedActivation",
    "QuantizedWeight",
    "attention",
    "chunk_kkt",
    "linear",
    "load_awq",
    "load_compressed_tensors",
    "load_fp8",
    "load_gptq",
    "load_int8",
    "load_mxfp4",
    "mla_decode",
    "moe",
    "paged_attention",
    "quantize",
]
