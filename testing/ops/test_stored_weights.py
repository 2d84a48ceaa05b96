"""Quantised weights in modules and in files."""

import copy
import io
import pickle
from pathlib import Path

import pytest
import safetensors.torch
import torch
from ops_kit import awq, fp8, gptq, mxfp4

import tilelang_mfma
from tilelang_mfma import ops
from tilelang_mfma.ops import weights

OCP, FNUZ = torch.float8_e4m3fn, torch.float8_e4m3fnuz
SHAPE = 8, 256
MAKERS = {
    "int4": lambda: gptq(SHAPE, act_order=True)[0],
    "int8": lambda: ops.load_int8(torch.randint(-128, 128, SHAPE).char(), torch.rand(8, 2)),
    "fp8": lambda: ops.load_fp8(torch.randn(SHAPE).to(OCP), torch.rand(8)),
    "fp8_block": lambda: fp8(SHAPE)[0],
    "mxfp4": lambda: mxfp4((2, *SHAPE))[0],
    "mxfp8": lambda: ops.load_fp8(torch.randn(SHAPE).to(OCP), torch.randint(200, (8, 8)).byte()),
}
every_format = pytest.mark.parametrize("format", MAKERS)


def holding(weight):
    module = torch.nn.Module()
    module.weight, module.bias = weight, torch.nn.Parameter(torch.randn(8))
    return module


def assert_same(weight, other):
    assert (weight.format, weight.shape) == (other.format, other.shape)
    assert torch.equal(weight.dequantize(torch.float64), other.dequantize(torch.float64))


def saved_and_loaded(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def through_safetensors(state):
    return safetensors.torch.load(safetensors.torch.save(state))


@every_format
@pytest.mark.parametrize("through", [saved_and_loaded, through_safetensors])
def test_state_dict_round_trip(format, through):
    source, target, empty = (holding(MAKERS[format]()) for _ in range(3))
    state, address = through(source.state_dict()), target.weight.numbers.data_ptr()
    target.load_state_dict(state)
    assert_same(target.weight, source.weight)
    assert target.weight.numbers.data_ptr() == address

    empty.to("meta").load_state_dict(state, assign=True)
    assert_same(empty.weight, source.weight)
    empty.to("meta").to_empty(device="cpu").load_state_dict(state)
    assert_same(empty.weight, source.weight)


def test_safetensors_saves_a_model_with_a_tied_weight(tmp_path):
    def tied(weight):
        return torch.nn.Sequential(holding(weight), holding(weight))

    source, target = tied(MAKERS["int4"]()), tied(MAKERS["int4"]())
    safetensors.torch.save_model(source, tmp_path / "file")
    safetensors.torch.load_model(target, tmp_path / "file")
    assert_same(target[1].weight, source[1].weight)


@every_format
@pytest.mark.parametrize(
    "copied", [copy.deepcopy, saved_and_loaded, lambda w: pickle.loads(pickle.dumps(w))]
)
def test_a_copy_is_whole_and_apart(format, copied):
    weight = MAKERS[format]()
    other = copied(weight)
    assert_same(other, weight)
    assert other.numbers.data_ptr() != weight.numbers.data_ptr()


@every_format
def test_a_module_s_casts_leave_it_as_it_is(format):
    module = holding(MAKERS[format]())
    original = copy.deepcopy(module.weight)
    module.half().to(torch.bfloat16).type(torch.float64).to(memory_format=torch.channels_last)
    assert module.bias.dtype == torch.float64
    assert_same(module.weight, original)
    assert module.share_memory().weight.scales.is_shared()
    moved = module.to("meta", torch.float16).weight
    for part, before in zip(moved.buffers(), original.buffers(), strict=True):
        assert part.is_meta and (part.dtype, part.shape) == (before.dtype, before.shape)


def test_to_leaves_the_original_alone():
    weight, matrix = awq(SHAPE)
    assert weight.to("meta").device.type == "meta" and weight.device.type == "cpu"
    assert torch.equal(weight.dequantize(torch.float64), matrix)


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("chips", [("gfx942", "gfx950"), ("gfx950", "gfx942")])
@pytest.mark.parametrize("format", ["fp8", "fp8_block"])
def test_fp8_moves_between_chips(format, chips, assign):
    def built_on(chip):
        tilelang_mfma.enable(chip)
        return holding(MAKERS[format]())

    source, target = map(built_on, chips)
    encoding = target.weight.dtype
    target.load_state_dict(source.state_dict(), assign=assign)
    assert_same(target.weight, source.weight)
    assert target.weight.dtype == encoding


def beyond_ocp():
    return ops.load_fp8(torch.full(SHAPE, 240.0).to(FNUZ), torch.ones(1))


def in_ocp():
    return weights.QuantizedWeight(
        "fp8", SHAPE, 0, (torch.zeros(1, 1, 16, 16, 16).to(OCP), torch.ones(1, 1, 8), None, None)
    )


@pytest.mark.parametrize(
    ("make_source", "make_target", "message"),
    [
        (MAKERS["int4"], lambda: awq(SHAPE)[0], "stored with .* int32 order"),
        (lambda: awq(SHAPE)[0], MAKERS["int4"], "module has .* int32 order"),
        (lambda: awq(SHAPE, 64)[0], lambda: awq(SHAPE)[0], "groups of 64, .* groups of 128"),
        (beyond_ocp, in_ocp, "stored with float8_e4m3fnuz numbers"),
        (MAKERS["int8"], lambda: MAKERS["int8"]().to("meta"), "on the meta device"),
    ],
)
def test_what_a_copy_would_change_needs_assign(make_source, make_target, message):
    source, target = make_source(), make_target()
    with pytest.raises(RuntimeError, match=f"{message}.*pass assign=True"):
        target.load_state_dict(source.state_dict(), strict=False)
    target.load_state_dict(source.state_dict(), assign=True)
    assert_same(target, source)


def without(name):
    return lambda state: {key: value for key, value in state.items() if key != name}


def with_header(old, new):
    def change(state):
        text = bytes(state["_extra_state"].tolist()).replace(old, new)
        return {**state, "_extra_state": torch.tensor(list(text)).byte()}

    return change


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda _: MAKERS["int8"]().state_dict(), "stored as int8 .* the module has int4"),
        (lambda _: awq((16, 256))[0].state_dict(), r"stored as int4 of \(16, 256\)"),
        (without("order"), "lacks order"),
        (without("_extra_state"), "lacks _extra_state"),
        (with_header(b'"version": 2', b'"version": 3'), "format version 3"),
        (lambda state: {**state, "numbers": state["numbers"].float()}, "numbers has dtype"),
        (lambda state: {**state, "scales": state["scales"][..., :4]}, "scales has shape"),
    ],
)
def test_a_wrong_state_is_refused_whole(change, message, assign):
    target = MAKERS["int4"]()
    before, state = copy.deepcopy(target), change(MAKERS["int4"]().state_dict())
    with pytest.raises(RuntimeError, match=message):
        target.load_state_dict(state, strict=False, assign=assign)
    assert_same(target, before)


def test_missing_and_unexpected_keys():
    module = holding(MAKERS["fp8"]())
    keys = module.load_state_dict({"bias": module.bias}, strict=False)
    assert keys.missing_keys == ["weight.numbers", "weight.scales", "weight._extra_state"]
    keys = module.load_state_dict({**module.state_dict(), "weight.other": 0}, strict=False)
    assert (keys.missing_keys, keys.unexpected_keys) == ([], ["weight.other"])


def test_a_later_version_s_pickle_is_refused(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(weights, "VERSION", 3)
        stored = pickle.dumps(MAKERS["int4"]())
    with pytest.raises(ValueError, match="format version 3"):
        pickle.loads(stored)


def test_version_1_opens():
    stored = torch.load(Path(__file__).with_name("checkpoint_files") / "version_1.pt")
    formats = [weight.format for weight, _ in stored.values()]
    assert formats == ["int4", "int4", "mxfp4", "fp8_block", "fp8_block"]
    for weight, matrix in stored.values():
        assert torch.equal(weight.dequantize(), matrix)
        assert_same(saved_and_loaded(weight), weight)


def test_compiled_code_sees_the_parts_that_are_loaded_later():
    module, other = holding(MAKERS["int8"]()), holding(MAKERS["int8"]())
    matrix = torch.compile(lambda: module.weight.dequantize(), backend="eager", fullgraph=True)
    assert torch.equal(matrix(), module.weight.dequantize())
    module.load_state_dict(other.state_dict(), assign=True)
    assert torch.equal(matrix(), other.weight.dequantize())
