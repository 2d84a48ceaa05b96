"""Quantises a model with compressed-tensors, and compares our run of the files with that package's.

    pip install compressed-tensors accelerate
    python -m benchmarks.quantized_model W4A16 FP8_DYNAMIC

Each figure is the RMS error of all the prompts' logits, against the package's own run in float32.
"""

from __future__ import annotations

import argparse
import tempfile
from collections.abc import Sequence
from typing import Any

import torch
import transformers
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import (
    QuantizationConfig,
    apply_quantization_config,
    preset_name_to_scheme,
)
from compressed_tensors.quantization.utils import calculate_qparams
from torch import nn

from tilelang_mfma import ops

Model = transformers.AutoModelForCausalLM
_PROMPTS = (
    *("The capital of France is", "Once upon a time there", "def add(a, b"),
    *("Water boils at a temperature", "My favourite book is called", "In 1969, people"),
)
"""In bfloat16 a prompt's first token decides much of its error, so one alone says little."""


def write_checkpoint(name: str, preset: str, group_size: int, folder: str) -> None:
    """Rounds each weight to the nearest code, with scales from the range of its group."""
    model = Model.from_pretrained(name, dtype=torch.bfloat16).requires_grad_(False)
    scheme = preset_name_to_scheme(preset, ["Linear"])
    if scheme.weights.type == "int" and scheme.weights.group_size:
        scheme.weights.group_size = group_size
    config = QuantizationConfig(config_groups={"group_0": scheme}, ignore=["lm_head"])
    apply_quantization_config(model, config)
    for layer in model.modules():
        if hasattr(layer, "weight_scale"):
            rows, groups = (*layer.weight_scale.shape, 1)[:2]
            sharing = layer.weight.view(rows, -1, groups, layer.in_features // groups)
            found = calculate_qparams(sharing.amin((1, 3)), sharing.amax((1, 3)), scheme.weights)
            for name, values in zip(("weight_scale", "weight_zero_point"), found, strict=True):
                getattr(layer, name).copy_(values.view_as(layer.weight_scale))
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)


@torch.no_grad()
def errors(folder: str, prompts: Sequence[torch.Tensor]) -> list[float]:
    """Gives our error, and that of the package's run in bfloat16."""

    def logits(model: Any) -> torch.Tensor:
        model = model.to(prompts[0].device)
        return torch.cat([model(tokens).logits.float() for tokens in prompts], 1)

    exact = Model.from_pretrained(folder, dtype=torch.float32)
    exact.hf_quantizer.compressor.decompress_model(exact)  # MX weights come out in bfloat16.
    right = logits(nn.Module.float(exact))
    ours = logits(ops.patch_model(folder, dtype=torch.bfloat16))
    theirs = logits(Model.from_pretrained(folder, dtype=torch.bfloat16))
    return [float((found - right).square().mean().sqrt()) for found in (ours, theirs)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("presets", nargs="+", help="compressed-tensors' names of schemes")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompts", nargs="+", default=_PROMPTS)
    parser.add_argument("--group-size", type=int, default=64, help="for integer weights in groups")
    options = parser.parse_args()
    device = "cuda" if torch.version.hip and torch.cuda.is_available() else "cpu"
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    prompts = [tokenizer(p, return_tensors="pt").input_ids.to(device) for p in options.prompts]
    for preset in options.presets:
        with tempfile.TemporaryDirectory() as folder:
            write_checkpoint(options.model, preset, options.group_size, folder)
            ours, theirs = errors(folder, prompts)
        print(f"{preset}: ours {ours:.3f}, compressed-tensors in bfloat16 {theirs:.3f}", flush=True)
        if not ours <= 2 * theirs:
            raise SystemExit("our error is over twice the package's own")


if __name__ == "__main__":
    main()
