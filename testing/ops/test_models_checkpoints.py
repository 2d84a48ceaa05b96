"""Quantised checkpoints, loaded from their folders. Torch stands in for most kernels."""

# ruff: noqa: F811

import copy
import json
import re
import warnings

import ml_dtypes
import numpy as np
import pytest
import torch
from models_kit import TOKENS, calls, error, kernel_calls, plain, tiny, transformers  # noqa: F401
from ops_kit import AWQ_COLUMNS, evenly, int4, words
from safetensors.torch import load_file, save_file

from tilelang_mfma import ops

pytestmark = pytest.mark.filterwarnings("error:ops.patch_model")
LAYERS = r".*(_proj|\.w[123])\.weight"


def awq(n, k):
    codes, zeros, scales, matrix = int4((n, k), evenly((n, k), 32))
    packed = {"qweight": words(codes, AWQ_COLUMNS), "qzeros": words(zeros, AWQ_COLUMNS)}
    return {**packed, "scales": scales}, matrix


def gptq(n, k):
    codes, zeros, scales, matrix = int4((n, k), g_idx := torch.randperm(k) // 32)
    packed = {"qweight": words(codes.mT).mT, "qzeros": (words(zeros).long() - 0x11111111).int()}
    return {**packed, "scales": scales, "g_idx": g_idx.int()}, matrix


def fp8(scale_name, scale_shape, **others):
    def write(n, k):
        codes = torch.randn(n, k).to(torch.float8_e4m3fn)
        scale = (torch.rand([size or n for size in scale_shape]) + 1) / 8
        return {"weight": codes, scale_name: scale, **others}, codes.double() * scale

    return write


def int8(n, k):
    codes, scale = torch.randint(-128, 128, (n, k), dtype=torch.int8), (torch.rand(n, 1) + 1) / 512
    return {"weight": codes, "weight_scale": scale}, codes * scale.double()


def packed_int4(n, k):
    codes, scale = torch.randint(16, (n, k)), (torch.rand(n, k // 32) + 1) / 32
    stored = {"weight_packed": words(codes), "weight_shape": torch.tensor([n, k])}
    return {**stored, "weight_scale": scale}, (codes - 8) * scale.double().repeat_interleave(32, 1)


def mx(bits):
    def write(*shape):
        scale = torch.randint(122, 125, (*shape[:-1], shape[-1] // 32), dtype=torch.uint8)
        powers = 2.0 ** (scale.double().repeat_interleave(32, -1) - 127)
        if bits == 8:
            codes = (2 * torch.randn(shape)).to(torch.float8_e4m3fn)
            return {"weight": codes, "weight_scale": scale}, codes.double() * powers
        codes = torch.randint(16, shape, dtype=torch.uint8)
        values = torch.from_numpy(codes.numpy().view(ml_dtypes.float4_e2m1fn).astype(np.float64))
        packed = codes[..., ::2] | codes[..., 1::2] << 4
        return {"weight_packed": packed, "weight_scale": scale}, values * powers

    return write


def compressed(format, kind, bits, size=None, inputs=None, **others):
    weights = {"type": kind, "num_bits": bits, "group_size": size, "symmetric": True}
    inputs = inputs and weights | inputs
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    settings = {"format": f"{format}-quantized", "config_groups": {"group_0": group}}
    return {"quant_method": "compressed-tensors", **settings, **others}


DYNAMIC, STATIC = {"dynamic": True}, {"dynamic": False}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm"}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": True}
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
SCHEMES = {  # The config, a layer's writer, and the format of its activations.
    "awq": (AWQ, awq, None),
    "gptq": (GPTQ, gptq, None),
    "fp8": (FP8, fp8("weight_scale_inv", (1, 1)), "fp8_block"),
    "fp8 by tensor": (compressed("float", "float", 8), fp8("weight_scale", (1,)), None),
    "fp8 by row": (
        compressed("float", "float", 8, None, DYNAMIC),
        fp8("weight_scale", (0, 1)),
        "fp8",
    ),
    "int8": (compressed("int", "int", 8, None, DYNAMIC), int8, "int8"),
    "int4": (compressed("pack", "int", 4, 32), packed_int4, None),
    "mxfp8": (compressed("mxfp8", "float", 8, 32, DYNAMIC), mx(8), "mxfp8"),
    "mxfp4": (compressed("mxfp4-pack", "float", 4, 32, DYNAMIC), mx(4), "mxfp4"),
}


def store(folder, tensors, settings):
    save_file({k: t.clone().contiguous() for k, t in tensors.items()}, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))


def checkpoint(folder, family, settings, write, layers=LAYERS, extra=None, **options):
    """Writes a quantised checkpoint, and returns the float32 model that it stands for."""
    (model := tiny(family, **options)).save_pretrained(folder)
    dense, stored = load_file(folder / "model.safetensors"), dict(extra or {})
    for key, tensor in list(dense.items()):
        if re.fullmatch(layers, key):
            is_transposed = family == "GPT2"
            parts, matrix = write(*(tensor.T if is_transposed else tensor).shape)
            dense[key] = matrix.T if is_transposed else matrix
            stored |= {key.replace(".weight", f".{name}"): part for name, part in parts.items()}
        else:
            dense[key] = stored[key] = tensor.clone()
    store(folder, stored, settings)
    return type(model).from_pretrained(None, config=model.config, state_dict=dense).float()


@pytest.fixture
def formats(monkeypatch):
    """The formats that activations would be quantised to."""
    asked = set()
    monkeypatch.setattr(ops, "quantize", lambda x, format: asked.add(format) or x)
    return asked


@torch.no_grad()
@pytest.mark.parametrize("scheme", SCHEMES)
def test_layers_and_experts_load_as_stored(calls, formats, tmp_path, monkeypatch, caplog, scheme):
    settings, write, format = SCHEMES[scheme]
    right = plain(checkpoint(tmp_path, "Qwen3Moe", settings, write))
    with monkeypatch.context() as patch:
        patch.delattr(ops.QuantizedWeight, "dequantize")
        patch.setattr(transformers.logging.get_logger(), "propagate", True)
        model = ops.patch_model(tmp_path)
    assert "LOAD REPORT" not in caplog.text
    assert error(plain(model), right) < 0.05
    assert formats == {format} - {None}
    weights = [call["weight"] for call in calls["linear"][:-1]]
    weights += [calls["moe"][0][name] for name in ("gate", "up", "down")]
    assert [type(weight) for weight in weights] == [ops.QuantizedWeight] * 7
    assert not [name for name, _ in model.named_parameters() if "proj" in name]


@torch.no_grad()
def test_on_the_kernels(kernel_calls, tmp_path):
    right = checkpoint(tmp_path, "Llama", AWQ, awq, r".*(mlp.*|[qo]_proj)\.weight")
    found, torchs = plain(ops.patch_model(tmp_path)), plain(copy.deepcopy(right).bfloat16())
    assert error(found, plain(right)) < 2 * error(torchs, plain(right))
    assert sum(isinstance(c["weight"], ops.QuantizedWeight) for c in kernel_calls["linear"]) == 5


@torch.no_grad()
def test_gpt_oss(calls, tmp_path):
    (right := tiny("GptOss")).save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    for name, parameter in right.float().named_parameters():
        if name.endswith("_proj"):
            stored, matrix = mx(4)(*parameter.mT.shape)
            parameter.copy_(matrix.mT)
            tensors[f"{name}_blocks"] = stored["weight_packed"].unflatten(-1, (-1, 16))
            tensors[f"{name}_scales"] = stored["weight_scale"]
            del tensors[name]
    store(tmp_path, tensors, {"quant_method": "mxfp4"})
    assert error(plain(ops.patch_model(tmp_path)), plain(right)) < 0.05
    assert calls["moe"][0]["gate"].format == "mxfp4"


@torch.no_grad()
@pytest.mark.parametrize(
    ("family", "layers"),
    [
        ("Mixtral", LAYERS),
        ("DeepseekV3", r".*(mlp.*|[qo]_.*)_proj\.weight"),
        ("GPT2", r".*\.c_\w+\.weight"),
        ("T5", r".*\.w?[qkvio]\.weight"),
    ],
)
def test_saves_in_the_checkpoints_format(calls, tmp_path, family, layers):
    right = plain(checkpoint(tmp_path / "a", family, GPTQ, gptq, layers))
    model = copy.deepcopy(ops.patch_model(tmp_path / "a", use_cache=False))
    assert error(plain(model), right) < 0.1 and not model.config.use_cache
    model.save_pretrained(tmp_path / "b")
    before, after = (load_file(tmp_path / name / "model.safetensors") for name in "ab")
    assert before.keys() == after.keys() and all(torch.equal(before[k], after[k]) for k in before)
    assert torch.equal(plain(ops.patch_model(tmp_path / "b")), plain(model))


@torch.no_grad()
def test_another_class_and_a_device_map(calls, tmp_path):
    pytest.importorskip("accelerate")
    right = checkpoint(tmp_path, "Llama", AWQ, awq, f"{LAYERS}|lm_head.weight")
    model = ops.patch_model(tmp_path, model_class=transformers.AutoModel, device_map="cpu")
    assert error(plain(model), plain(right.model)) < 0.05


def test_lora_on_quantised_weights(calls, formats, tmp_path):
    peft = pytest.importorskip("peft")
    right, gradients = checkpoint(tmp_path, "Qwen3Moe", *SCHEMES["fp8"][:2]), []
    for model in (right, ops.patch_model(tmp_path)):
        torch.manual_seed(0)
        config = peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)
        model = peft.get_peft_model(model, config)
        model(TOKENS, labels=TOKENS).loss.backward()
        gradients.append(
            torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad])
        )
    assert error(*gradients) < 0.1


@torch.no_grad()
def test_departures_are_listed(calls, formats, tmp_path):
    settings = compressed("float", "float", 8, None, STATIC, kv_cache_scheme={"num_bits": 8})
    write = fp8("weight_scale", (1,), input_scale=torch.ones(1))
    extra = {"model.layers.0.self_attn.k_scale": torch.ones(1)}
    right = checkpoint(tmp_path, "Llama", settings, write, f"{LAYERS}|.*embed.*", extra)
    with pytest.warns(UserWarning) as caught:
        model = ops.patch_model(tmp_path)
    (text,) = (str(warning.message) for warning in caught)
    assert "and 6 more: its activations stay in 16 bits" in text and "the KV cache stays" in text
    assert "model.embed_tokens: it is dequantised" in text
    assert error(plain(model), plain(right)) < 0.05 and not formats


ROTATION = {"config_groups": {"r4": {"apply": [{"location": "input"}]}}}


@pytest.mark.parametrize(
    ("settings", "write", "options", "message"),
    [
        (AWQ | {"version": "gemv"}, awq, {}, "version is 'gemv'"),
        (GPTQ | {"dynamic": {"+:.*o_proj": {"bits": 8}}}, gptq, {}, "o_proj, as bits is 8"),
        (FP8 | {"weight_block_size": [64, 64]}, SCHEMES["fp8"][1], {}, "weight_block_size"),
        (compressed("int", "int", 8, transform_config=ROTATION), int8, {}, "acts at run time"),
        (compressed("nvfp4-pack", "float", 4, 16), mx(4), {}, "no loader takes weights"),
        (FP8, fp8("weight_scale", (1,), weight_global_scale=torch.ones(1)), {}, "no loader takes"),
        (AWQ, awq, {"extra": {"model.mlp.act.scales": torch.ones(1)}}, "scales on the activation"),
        (AWQ, awq, {"layers": r".*down_proj\.weight"}, "only some of its experts"),
        (AWQ, awq, {"hidden_act": "relu"}, "lacks its activation"),
        (AWQ, lambda n, k: (awq(2 * n, k)[0], torch.zeros(n, k)), {}, "but the model has"),
    ],
)
def test_what_would_be_wrong_is_refused(tmp_path, settings, write, options, message):
    checkpoint(tmp_path, "Qwen3Moe", settings, write, **options)
    with pytest.raises(ValueError, match=f"{message}.*from_pretrained"):
        ops.patch_model(tmp_path)


@torch.no_grad()
def test_other_loads_are_as_they_were(calls, tmp_path):
    """With no GPU, `transformers` dequantises fp8. With one, it makes layers of its own."""
    pytest.importorskip("accelerate")
    from transformers.integrations.finegrained_fp8 import FP8Linear, replace_with_fp8_linear

    right = plain(checkpoint(tmp_path, "Llama", *SCHEMES["fp8"][:2]))
    ops.patch_model(tmp_path)
    config = transformers.FineGrainedFP8Config(dequantize=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=config)
    assert not any(isinstance(module, ops.QuantizedWeight) for module in model.modules())
    assert error(plain(ops.patch_model(model)), right) < 0.05

    model = replace_with_fp8_linear(tiny("Qwen3Moe"), [], transformers.FineGrainedFP8Config())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        ops.patch_model(model)
    assert "experts: its weight is stored as torch.float8_e4m3fn" in str(caught[0].message)
    assert type(model.model.layers[0].self_attn.q_proj) is FP8Linear
    assert model.config._experts_implementation == "auto"
