"""The loaders, on what each format's makers wrote, and on shapes that leave room for doubt."""

import functools
from pathlib import Path

import numpy as np
import pytest
import torch
from ops_kit import AWQ_COLUMNS, evenly, int4, on, words
from safetensors.torch import load_file

from tilelang_mfma import ops
from tilelang_mfma.ops.launching import arch_for

OCP, FNUZ, E8M0 = torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e8m0fnu


def layer(package, name):
    """A layer's tensors, by the names in its checkpoint, and its makers' reading of them."""
    file = load_file(Path(__file__).with_name("checkpoint_files") / f"{package}.safetensors")
    tensors = {k.removeprefix(f"{name}."): v for k, v in file.items() if k.startswith(f"{name}.")}
    return tensors, tensors.pop("matrix")


def in_order(load, *names):
    return lambda **tensors: load(*(tensors[name] for name in names))


INT4, INT8 = (functools.partial(ops.load_compressed_tensors, num_bits=bits) for bits in (4, 8))
FP8 = in_order(ops.load_fp8, "weight", "weight_scale")
COMPRESSED_TENSORS = {  # The loader, the format, and the group.
    "int4_groups": (INT4, "int4", 32),
    "int4_groups_asymmetric": (INT4, "int4", 32),
    "int4_act_order": (INT4, "int4", 32),
    "int4_rows": (INT4, "int4", 128),
    "int4_rows_asymmetric": (INT4, "int4", 128),
    "int4_tensor_asymmetric": (INT4, "int4", 128),
    "int8_groups": (INT8, "int8", 32),
    "int8_act_order": (INT8, "int8", 32),
    "int8_rows": (INT8, "int8", 0),
    "int8_rows_asymmetric": (INT8, "int8", 128),
    "plain_int8_tensor": (ops.load_int8, "int8", 0),
    "plain_int8_rows": (ops.load_int8, "int8", 0),
    "plain_int8_groups_asymmetric": (ops.load_int8, "int8", 32),
    "fp8_tensor": (FP8, "fp8", 0),
    "fp8_rows": (FP8, "fp8", 0),
    "fp8_blocks": (FP8, "fp8_block", 128),
    "mxfp8": (FP8, "mxfp8", 32),
    "mxfp4": (in_order(ops.load_mxfp4, "weight_packed", "weight_scale"), "mxfp4", 32),
}
LAYERS = {
    **{("compressed_tensors", name): case for name, case in COMPRESSED_TENSORS.items()},
    ("autoawq", "gemm"): (ops.load_awq, "int4", 32),
    ("torchao", "mxfp8"): (in_order(ops.load_fp8, "qdata", "scale"), "mxfp8", 32),
    ("torchao", "mxfp4"): (in_order(ops.load_mxfp4, "qdata", "scale"), "mxfp4", 32),
}


@pytest.mark.parametrize(("package", "name"), LAYERS)
def test_what_its_makers_wrote(package, name):
    (tensors, matrix), (load, format, group) = layer(package, name), LAYERS[package, name]
    weight = load(**tensors)
    assert (weight.format, weight._group, weight.shape) == (format, group, matrix.shape)
    assert torch.equal(weight.dequantize(matrix.dtype), matrix)

    experts = {key: torch.stack([tensor] * 3) for key, tensor in tensors.items()}
    assert torch.equal(load(**experts).dequantize(matrix.dtype), matrix.expand(3, -1, -1))
    empty = {key: x if key == "weight_shape" else x.to("meta") for key, x in tensors.items()}
    assert load(**empty).dequantize().shape == matrix.shape


@on("gfx942", "gfx950")
@pytest.mark.parametrize("name", ["blocks", "blocks_e8m0", "tensor"])
def test_what_transformers_wrote(chip, name):
    tensors, some_rows = layer("transformers", name)
    weight = ops.load_fp8(**tensors)
    assert weight.format == ("fp8" if name == "tensor" else "fp8_block")
    assert torch.equal(weight.dequantize()[::37], some_rows)


def test_compressed_tensors_other_spellings():
    tensors, matrix = layer("compressed_tensors", "int4_groups")
    for spelling in [
        {"weight_shape": (10, 96), "group_size": 32},
        {"weight_g_idx": torch.full((96,), -1)},
        {"weight_zero_point": torch.zeros(10, 3, dtype=torch.int8)},
        {"weight_packed": tensors["weight_packed"].T.contiguous().T},
    ]:
        assert torch.equal(INT4(**tensors | spelling).dequantize(), matrix)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"num_bits": 3}, "num_bits is 3"),
        ({"num_bits": 8}, r"for 8 bits of \(10, 96\), has shape \(10, 12\): pass \(10, 24\)"),
        ({"weight_shape": [2, 10, 96]}, r"weight_shape is \[2, 10, 96\]"),
        ({"weight_shape": torch.empty(2, device="meta")}, "weight_shape is on the meta device"),
        ({"weight_scale": torch.ones(3, 10)}, r"weight_scale has shape \(3, 10\)"),
        ({"weight_scale": torch.ones(10, 6)}, "groups of 16"),
        ({"weight_scale": torch.ones(10, 2)}, "may have 48 of the 96 in_features each, or 64"),
        ({"weight_zero_point": torch.ones(10, 3).int()}, r"\(10, 3\): pass \(2, 3\)"),
        ({"weight_zero_point": torch.full((10, 3), 8).char()}, "not within -8 to 7"),
        ({"weight_g_idx": torch.arange(96) % 2}, "does not deal 96 columns"),
        ({"group_size": 64}, "group_size is 64"),
    ],
)
def test_compressed_tensors_that_do_not_fit_are_refused(change, message):
    tensors, _ = layer("compressed_tensors", "int4_groups")
    with pytest.raises(ValueError, match=message):
        INT4(**tensors | change)


@on("gfx942", "gfx950")
@pytest.mark.parametrize(
    ("stack", "stored", "meant"),
    [
        *(((), shape, ()) for shape in [(), (1,), (1, 1)]),
        *(((), shape, (5, 1)) for shape in [(5,), (5, 1)]),
        *(((5,), shape, ()) for shape in [(), (1,)]),
        *(((5,), shape, (5, 1, 1)) for shape in [(5,), (5, 1), (5, 1, 1)]),
        *(((5,), shape, (5, 5, 1)) for shape in [(5, 5), (5, 5, 1)]),
    ],
)
def test_scales_for_the_tensor_each_expert_or_each_row(chip, stack, stored, meant):
    codes, scales = torch.randint(-8, 8, (*stack, 5, 130)), torch.rand(stored).bfloat16()
    matrix = codes * scales.float().reshape(meant)
    for weight in [
        ops.load_fp8(codes.to(OCP), scales),
        ops.load_fp8(codes.to(FNUZ), scales),
        ops.load_int8(codes.char(), scales),
    ]:
        assert weight._group == 0 and torch.equal(weight.dequantize(), matrix)


@pytest.mark.parametrize("dtype", [torch.uint8, E8M0])
@pytest.mark.parametrize(
    ("format", "rows", "columns"), [("fp8_block", 128, 128), ("mxfp8", 1, 32), ("fp8", 1, 384)]
)
def test_e8m0_scales(dtype, format, rows, columns):
    codes = torch.randn(256, 384).to(OCP)
    exponents = torch.randint(110, 140, (256 // rows, 384 // columns), dtype=torch.uint8)
    exponents[:2, 0] = torch.tensor([0, 255])
    scales = exponents.view(E8M0).double().repeat_interleave(rows, 0).repeat_interleave(columns, 1)
    weight = ops.load_fp8(codes, exponents.view(dtype))
    assert weight.format == format
    matrix, right = weight.dequantize(torch.float64), codes.double() * scales
    torch.testing.assert_close(matrix, right, rtol=0, atol=0, equal_nan=True)


@on("gfx942", "gfx950")
@pytest.mark.parametrize("dtype", [OCP, FNUZ])
@pytest.mark.parametrize("largest", [0x7E, 0x7F])
def test_fp8_takes_the_chip_s_encoding_where_that_is_exact(chip, dtype, largest):
    codes = torch.arange(256).byte()
    codes = codes[codes & 0x7F <= largest].view(dtype)[None]
    weight, right = ops.load_fp8(codes, torch.tensor(0.75)), codes.float() * 0.75
    torch.testing.assert_close(weight.dequantize(), right, rtol=0, atol=0, equal_nan=True)
    is_beyond_ocp = dtype == FNUZ and largest == 0x7F
    assert weight.dtype == (FNUZ if is_beyond_ocp or arch_for(codes).fp8 == "fnuz" else OCP)


@pytest.mark.parametrize(
    ("codes", "scales"),
    [
        (torch.ones(8, 64).to(OCP), torch.ones(8, 2)),
        (torch.ones(8, 64).to(FNUZ), torch.ones(8, 2).to(E8M0)),
        (torch.ones(8, 70).to(OCP), torch.ones(8, 2).to(E8M0)),
        (torch.ones(8, 8).to(OCP), torch.ones(1, 8)),
        (torch.ones(3, 8, 64).to(OCP), torch.ones(8, 1)),
        (torch.ones(3, 8, 256).to(OCP), torch.ones(1, 2)),
    ],
)
def test_fp8_scales_of_no_known_layout_are_refused(codes, scales):
    with pytest.raises(ValueError, match=r"weight_scale_inv has shape .* for 128×128 blocks"):
        ops.load_fp8(codes, scales)


def test_a_weight_shares_nothing_with_its_checkpoint():
    codes, scales = torch.ones(16, 16).char(), torch.ones(16, 1, requires_grad=True)
    weight = ops.load_int8(codes, scales)
    codes.zero_(), scales.detach().zero_()
    assert weight.dequantize().eq(1).all() and not weight.dequantize().requires_grad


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
