"""Writes `version_1.pt`, which has weights as `torch.save` stored them in format version 1.

git worktree add /tmp/released 28ad9bb
PYTHONPATH=/tmp/released python testing/ops/checkpoint_files/write_version_1.py
"""

from pathlib import Path

import torch

import tilelang_mfma
from tilelang_mfma import ops


def words(*shape):
    return torch.randint(-(2**31), 2**31, shape).int()


def weights():
    scales = torch.rand(2, 8).half()
    yield "awq", ops.load_awq(words(64, 1), words(2, 1), scales)
    yield "gptq", ops.load_gptq(words(8, 8), words(2, 1), scales, torch.randperm(64) // 32)
    codes, exponents = torch.randint(256, (2, 3, 32)).byte(), torch.randint(120, 130, (2, 3, 2))
    yield "mxfp4 experts", ops.load_mxfp4(codes, exponents.byte())
    for chip in ("gfx942", "gfx950"):
        tilelang_mfma.enable(chip)
        codes = torch.randn(3, 136).to(torch.float8_e4m3fn)
        yield f"fp8 on {chip}", ops.load_fp8(codes, torch.rand(1, 2))


if __name__ == "__main__":
    torch.manual_seed(0)
    stored = {name: (weight, weight.dequantize()) for name, weight in weights()}
    assert all(weight.version == 1 for weight, _ in stored.values())
    torch.save(stored, Path(__file__).with_name("version_1.pt"))
