"""Writes the `.npz` files beside it with GPTQModel's own packer. They are from its release 7.7.0.

    pip install gptqmodel==7.7.0 && python testing/ops/gptqmodel_files/write.py

That package needs a newer torch than the tests may have, and much else, so its output is kept. A
file has the matrix that was packed, and the tensors of both formats, which differ only in qzeros.
"""

from pathlib import Path

import numpy as np
import torch
from gptqmodel import QuantizeConfig
from gptqmodel.nn_modules.qlinear.torch import TorchLinear
from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

CASES = {  # In features, group_size, and whether the columns are in act order.
    "whole_groups": (128, 32, False),
    "short_last_group": (192, 128, False),
    "act_order": (160, 64, True),
    "one_group": (64, -1, False),
}
OUT_FEATURES = 32


def packed(k, group_size, act_order):
    g_idx = torch.arange(k) // (k if group_size == -1 else group_size)
    g_idx = (g_idx[torch.randperm(k)] if act_order else g_idx).int()
    shape = OUT_FEATURES, int(g_idx.max()) + 1
    zeros, scales = torch.randint(16, shape).float(), torch.randint(1, 9, shape) / 64
    zeros[:16, 0] = torch.tensor([0, 0, 1, 15, 0, 15, 1, 0, *[0] * 8])  # Each kind of borrow.
    linear = torch.nn.Linear(k, OUT_FEATURES, bias=False)
    linear.weight.data = (torch.randint(16, (OUT_FEATURES, k)) - zeros[:, g_idx]) * scales[:, g_idx]

    layer = TorchLinear(4, group_size, False, act_order, k, OUT_FEATURES)
    layer.pack_original(linear, scales, zeros, g_idx)
    tensors = {name: getattr(layer, name) for name in ("qweight", "scales", "g_idx")}
    tensors["gptq_v2"] = layer.qzeros.clone()
    convert_gptq_v2_to_v1_format_module(layer, QuantizeConfig(bits=4, group_size=group_size))
    tensors |= {"gptq": layer.qzeros, "matrix": linear.weight.data.half()}
    return {"group_size": group_size, **{name: x.numpy() for name, x in tensors.items()}}


if __name__ == "__main__":
    torch.manual_seed(0)
    for name, case in CASES.items():
        np.savez_compressed(Path(__file__).with_name(f"{name}.npz"), **packed(*case))
