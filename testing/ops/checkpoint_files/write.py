"""Writes the `.safetensors` files beside it, each with the package that it is named for.

    pip install compressed-tensors==0.17.1 transformers==5.27.1 torchao==0.18.0 accelerate
    pip install --no-deps autoawq==0.2.9
    python testing/ops/checkpoint_files/write.py

A file has several layers, under the names that their checkpoints give the tensors. A layer's
`matrix` is that package's own reading of them. Later compressed-tensors no longer write `g_idx`.
"""

import importlib.util
import sys
from pathlib import Path
from types import SimpleNamespace

import torch
from compressed_tensors.compressors.base import compress_module, decompress_module
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from compressed_tensors.quantization.lifecycle import initialize_module_for_quantization
from compressed_tensors.quantization.utils import calculate_qparams
from safetensors.torch import save_file
from torchao.prototype.mx_formats.mx_tensor import to_dtype, to_mx
from transformers import FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

GROUPS = {"strategy": "group", "group_size": 32}
ROWS, WHOLE, ASYMMETRIC = {"strategy": "channel"}, {"strategy": "tensor"}, {"symmetric": False}
ACT_ORDER = {**GROUPS, "actorder": "group"}
FP8, MX = {"type": "float"}, {"type": "float", "scale_dtype": torch.uint8, **GROUPS}
COMPRESSED_TENSORS = {  # The format, the matrix's shape, the bits, and the rest of the scheme.
    "int4_groups": ("pack", (10, 96), 4, GROUPS),
    "int4_groups_asymmetric": ("pack", (10, 96), 4, GROUPS | ASYMMETRIC),
    "int4_act_order": ("pack", (10, 96), 4, ACT_ORDER | ASYMMETRIC),
    "int4_rows": ("pack", (10, 45), 4, ROWS),
    "int4_rows_asymmetric": ("pack", (10, 45), 4, ROWS | ASYMMETRIC),
    "int4_tensor_asymmetric": ("pack", (10, 45), 4, WHOLE | ASYMMETRIC),
    "int8_groups": ("pack", (10, 96), 8, GROUPS),
    "int8_act_order": ("pack", (10, 96), 8, ACT_ORDER | ASYMMETRIC),
    "int8_rows": ("pack", (10, 45), 8, ROWS),
    "int8_rows_asymmetric": ("pack", (10, 45), 8, ROWS | ASYMMETRIC),
    "plain_int8_tensor": ("int", (10, 45), 8, WHOLE),
    "plain_int8_rows": ("int", (10, 45), 8, ROWS),
    "plain_int8_groups_asymmetric": ("int", (10, 96), 8, GROUPS | ASYMMETRIC),
    "fp8_tensor": ("float", (10, 45), 8, FP8 | WHOLE),
    "fp8_rows": ("float", (10, 45), 8, FP8 | ROWS),
    "fp8_blocks": ("float", (4, 256), 8, FP8 | {"strategy": "block", "block_structure": [128] * 2}),
    "mxfp8": ("mxfp8", (10, 96), 8, MX),
    "mxfp4": ("mxfp4-pack", (10, 96), 4, MX),
}


def drawn(*shape):
    """A matrix whose rows, and stretches of a row, differ in size and in mean."""
    return (torch.randn(shape) + 1) * torch.rand(shape[0], 1) * torch.linspace(0.1, 4, shape[1])


def compressed_tensors(format, shape, bits, options):
    args = QuantizationArgs(num_bits=bits, **options)
    scheme = QuantizationScheme(targets=["Linear"], weights=args, format=f"{format}-quantized")
    layer = torch.nn.Linear(*reversed(shape), bias=False).requires_grad_(False)
    layer.weight.data = columns = drawn(*shape)
    initialize_module_for_quantization(layer, scheme)
    if args.actorder:
        layer.weight_g_idx.data = (torch.randperm(shape[1]) // args.group_size).int()
        columns = columns[:, layer.weight_g_idx.argsort()]
    rows, groups = (*layer.weight_scale.shape, 1)[:2]
    sharing = columns.view(rows, -1, groups, shape[1] // groups)
    scales, zeros = calculate_qparams(sharing.amin((1, 3)), sharing.amax((1, 3)), args)
    layer.weight_scale.data = scales.view_as(layer.weight_scale)
    layer.weight_zero_point.data = zeros.view_as(layer.weight_zero_point)
    compress_module(layer)
    stored = {name: tensor.clone() for name, tensor in layer.state_dict().items()}
    decompress_module(layer)
    return {**stored, "matrix": layer.weight.data}


def autoawq():
    for name in ("awq", "awq.modules.linear"):  # Their `__init__` needs an old transformers.
        sys.modules[name] = importlib.util.module_from_spec(importlib.util.find_spec(name))
    from awq.modules.linear.gemm import WQLinear_GEMM, dequantize_gemm

    zeros, scales = torch.randint(16, (3, 32)).half(), torch.randint(1, 9, (3, 32)).half() / 64
    linear = torch.nn.Linear(96, 32, bias=False)
    zero, scale = (x.T.repeat_interleave(32, 1) for x in (zeros, scales))
    linear.weight.data = (torch.randint(16, (32, 96)) - zero) * scale
    stored = WQLinear_GEMM.from_linear(linear, 4, 32, scales=scales, zeros=zeros).state_dict()
    return {**stored, "matrix": dequantize_gemm(**stored, bits=4, group_size=32).T}


def transformers(shape, block, scale_fmt):
    config = FineGrainedFP8Config(weight_block_size=block, scale_fmt=scale_fmt)
    quantizer = SimpleNamespace(quantization_config=config)
    codes, scales = Fp8Quantize(quantizer).convert({"weight": drawn(*shape)}).values()
    matrix = Fp8Dequantize(quantizer)._dequantize_one(codes, scales, torch.float32)
    every = slice(None, None, 37)  # A few rows tell as much as all.
    return {"weight": codes, "weight_scale_inv": scales, "matrix": matrix[every]}


def torchao(dtype):
    scales, codes = to_mx(drawn(10, 96), dtype, 32)
    matrix = to_dtype(codes, scales, dtype, 32, torch.float32)
    return {"qdata": codes, "scale": scales, "matrix": matrix}


def write(package, layers):
    tensors = {f"{a}.{b}": x.contiguous() for a, layer in layers.items() for b, x in layer.items()}
    save_file(tensors, Path(__file__).with_name(f"{package}.safetensors"))


if __name__ == "__main__":
    torch.manual_seed(0)
    write("compressed_tensors", {k: compressed_tensors(*v) for k, v in COMPRESSED_TENSORS.items()})
    write("autoawq", {"gemm": autoawq()})
    fine_grained = {
        "blocks": transformers((128, 256), (128, 128), "float"),
        "blocks_e8m0": transformers((128, 256), (128, 128), "ue8m0"),
        "tensor": transformers((4, 160), None, "float"),
    }
    write("transformers", fine_grained)
    kinds = {"mxfp8": torch.float8_e4m3fn, "mxfp4": torch.float4_e2m1fn_x2}
    write("torchao", {name: torchao(dtype) for name, dtype in kinds.items()})
