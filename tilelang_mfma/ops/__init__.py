"""Operators for models, which `docs/operators.md` describes."""

from tilelang_mfma.ops.activations import QuantizedActivation
from tilelang_mfma.ops.checkpoints import (
    load_awq,
    load_compressed_tensors,
    load_fp8,
    load_gptq,
    load_int8,
    load_mxfp4,
)
from tilelang_mfma.ops.models import patch_model
from tilelang_mfma.ops.public import (
    attention,
    chunk_kkt,
    linear,
    mla_decode,
    moe,
    paged_attention,
    quantize,
)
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
    "patch_model",
    "quantize",
]
