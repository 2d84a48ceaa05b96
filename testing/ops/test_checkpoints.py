"""The 4-bit loaders, on what GPTQModel's own packer wrote, and where a group's size is in doubt."""

from pathlib import Path

import numpy as np
import pytest
import torch
from ops_kit import AWQ_COLUMNS, evenly, int4, words

from tilelang_mfma import ops


def written(name):
    with np.load(Path(__file__).with_name("gptqmodel_files") / f"{name}.npz") as file:
        return {key: torch.from_numpy(file[key]) for key in file}


@pytest.mark.parametrize("version", ["gptq", "gptq_v2"])
@pytest.mark.parametrize("name", ["whole_groups", "short_last_group", "act_order", "one_group"])
def test_what_gptqmodel_wrote(name, version):
    file = written(name)
    g_idx, size = {"g_idx": file["g_idx"]}, {"group_size": int(file["group_size"])}
    tensors = file["qweight"], file[version], file["scales"]
    for hints in [g_idx, g_idx | size, *[size] * (name != "act_order")]:
        weight = ops.load_gptq(*tensors, checkpoint_format=version, **hints)
        assert torch.equal(weight.dequantize(torch.float16), file["matrix"])


def stored(kind, k, group):
    """A loader that lacks only its keywords, and the matrix."""
    codes, zeros, scales, matrix = int4((8, k), evenly((8, k), group))
    if kind == "awq":
        tensors = words(codes, AWQ_COLUMNS), words(zeros, AWQ_COLUMNS), scales
        return lambda **hints: ops.load_awq(*tensors, **hints), matrix
    tensors = words(codes.mT).mT, words(zeros), scales
    return lambda **hints: ops.load_gptq(*tensors, checkpoint_format="gptq_v2", **hints), matrix


@pytest.mark.parametrize("kind", ["awq", "gptq"])
@pytest.mark.parametrize(("k", "group"), [(192, 128), (192, 96), (320, 256), (576, 128)])
def test_a_size_in_doubt_is_asked_for(kind, k, group):
    load, matrix = stored(kind, k, group)
    with pytest.raises(ValueError, match="pass the group_size"):
        load()
    assert torch.equal(load(group_size=group).dequantize(torch.float64), matrix)


@pytest.mark.parametrize("kind", ["awq", "gptq"])
@pytest.mark.parametrize(("k", "group"), [(256, 128), (384, 96), (200, 256)])
def test_a_size_that_the_shapes_tell(kind, k, group):
    load, matrix = stored(kind, k, group)
    for hints in ({}, {"group_size": group}):
        assert torch.equal(load(**hints).dequantize(torch.float64), matrix)


def test_a_wrong_size_is_refused():
    load, _ = stored("gptq", 192, 128)
    for size in (64, -1, 0, -2):
        with pytest.raises(ValueError, match=f"group_size is {size}, which does not cut 192"):
            load(group_size=size)
    with pytest.raises(ValueError, match="group_size is 96, but g_idx has groups of 128"):
        load(g_idx=torch.arange(192) // 128, group_size=96)
    with pytest.raises(TypeError, match="group_size is '128'"):
        load(group_size="128")
