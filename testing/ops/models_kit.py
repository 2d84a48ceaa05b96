"""Tiny random models, and ways to watch or stand in for the operators that a patched one calls.

All have the same few layer shapes, so that each kernel compiles once.
"""

import copy
import inspect
import os
from collections import defaultdict

import pytest
import torch
from torch.nn import functional

from tilelang_mfma import ops

os.environ["USE_HUB_KERNELS"] = "NO"
transformers = pytest.importorskip("transformers")

ENCODER = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
ENCODER |= {"num_attention_heads": 2, "initializer_range": 0.15}
DECODER = {**ENCODER, "num_key_value_heads": 1, "head_dim": 32}
DECODER |= {"pad_token_id": 0, "bos_token_id": None, "eos_token_id": None}
TWO_LAYERS = {**DECODER, "num_hidden_layers": 2, "sliding_window": 4}
EXPERTS = {"moe_intermediate_size": 64, "num_experts_per_tok": 4}
"""Every token takes all experts, so that no rounding changes its route."""
LATENT = {"q_lora_rank": 64, "kv_lora_rank": 48, "qk_nope_head_dim": 16, "qk_rope_head_dim": 16}
LATENT |= {"v_head_dim": 32, "num_key_value_heads": 2, "first_k_dense_replace": 0}
LATENT |= {"n_group": 1, "topk_group": 1}
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
T5 = {"vocab_size": 64, "d_model": 64, "d_kv": 32, "d_ff": 64, "num_layers": 1, "num_heads": 2}
FAMILIES = {
    "Llama": DECODER,
    "Mistral": {**DECODER, "sliding_window": 4},
    "Qwen3Moe": {**DECODER, **EXPERTS, "num_experts": 4},
    "StableLm": DECODER,
    "Mixtral": {**DECODER, "num_local_experts": 2},
    "Gemma2": {**TWO_LAYERS, "query_pre_attn_scalar": 32, "attn_logit_softcapping": 2.0},
    "GptOss": {**TWO_LAYERS, "num_local_experts": 4, "num_experts_per_tok": 4, "swiglu_limit": 2.0},
    "DeepseekV3": {**ENCODER, **LATENT, **EXPERTS, "n_routed_experts": 4},
    "Bert": {**ENCODER, **NO_DROPOUT},
    "ModernBert": {**DECODER, "num_hidden_layers": 2, "local_attention": 4},
    "GPT2": {"vocab_size": 64, "n_embd": 64, "n_layer": 1, "n_head": 2, "initializer_range": 0.15},
    "T5": {**T5, "decoder_start_token_id": 0, "dropout_rate": 0.0},
    "Bloom": {"vocab_size": 64, "n_layer": 1},
}
CLASSES = {"Bert": "AutoModel", "ModernBert": "AutoModel", "T5": "AutoModelForSeq2SeqLM"}

TOKENS = torch.arange(2, 26).view(2, 12) * 5 % 62 + 2
PADDING = torch.tensor([[1] * 9 + [0] * 3, [0] * 7 + [1] * 5])


def tiny(family, attention="eager", **settings):
    """A bfloat16 model, whose sinks and biases matter too."""
    config = getattr(transformers, f"{family}Config")(**FAMILIES[family] | settings)
    make = getattr(transformers, CLASSES.get(family, "AutoModelForCausalLM")).from_config
    model = make(config, attn_implementation=attention, dtype=torch.bfloat16).eval()
    for name, parameter in model.named_parameters():
        if name.endswith(("sinks", "_bias", ".bias")):
            parameter.data.normal_(std=2.0 if name.endswith("sinks") else 0.3)
    return model


def patched_copy(model):
    return ops.patch_model(copy.deepcopy(model))


def error(found, right):
    return float((found.double() - right.double()).norm() / right.double().norm())


def plain(model):
    if model.config.is_encoder_decoder:
        return model(TOKENS, decoder_input_ids=TOKENS.flip(1))[0]
    return model(TOKENS)[0]


def padded(model):
    if model.config.is_encoder_decoder:
        return model(TOKENS, attention_mask=PADDING, decoder_input_ids=TOKENS[:, :5])[0]
    return model(TOKENS, attention_mask=PADDING)[0][PADDING.bool()]


def attention(q, k, v, *, cu_seqlens_q=None, cu_seqlens_k=None, **options):
    """`ops.attention` as `docs/operators.md` has it, in torch."""
    if cu_seqlens_q is None:
        return _attention(q, k, v, **options)
    lengths = [starts.diff().tolist() for starts in (cu_seqlens_q, cu_seqlens_k, cu_seqlens_k)]
    parts = (x.transpose(0, 1).split(n, 1) for x, n in zip((q, k, v), lengths, strict=True))
    outs = [_attention(*sequence, **options) for sequence in zip(*parts, strict=True)]
    return torch.cat(outs, 1).transpose(0, 1)


def _attention(q, k, v, is_causal, window, scale, softcap, sinks, attn_mask=None, **others):
    assert others == {"align_ends": True, "enable_gqa": True}
    k, v = (x.double().repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    scores = q.double() @ k.mT * (scale or q.shape[-1] ** -0.5)
    scores = softcap * (scores / softcap).tanh() if softcap else scores
    behind = torch.arange(-q.shape[-2], 0)[:, None] - torch.arange(-k.shape[-2], 0)
    seen = (behind.abs() < (window or 1e9)) & ((behind >= 0) | (not is_causal))
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        seen = seen & attn_mask
    elif attn_mask is not None:
        scores = scores + attn_mask
    last = torch.tensor(-1e30) if sinks is None else sinks[:, None, None]
    logits = torch.cat([scores.where(seen, -torch.inf), last.expand(*scores.shape[:-1], 1)], -1)
    return (logits.softmax(-1)[..., :-1] @ v).to(_result_type(q))


def linear(x, weight, bias=None):
    y = _wide(x) @ _wide(weight).T
    return (y if bias is None else y + bias).to(_result_type(x))


def moe(x, gate, up, down, ids, shares, *, activation, limit, alpha, **biases):
    def project(rows, weight, name):
        y = (_wide(weight)[ids] @ rows[..., None]).squeeze(-1)
        return y + biases[name][ids] if name in biases else y

    g, u = project(_wide(x)[:, None], gate, "gate_bias"), project(_wide(x)[:, None], up, "up_bias")
    g, u = (g, u) if limit is None else (g.clamp(max=limit), u.clamp(-limit, limit))
    hidden = {
        "silu": functional.silu(g) * u,
        "gelu": functional.gelu(g) * u,
        "gelu_tanh": functional.gelu(g, approximate="tanh") * u,
        "swiglu_oai": (u + 1) * g * (alpha * g).sigmoid(),
    }[activation]
    return (project(hidden, down, "down_bias") * shares[..., None]).sum(1).to(_result_type(x))


def _wide(x):
    return (x if isinstance(x, torch.Tensor) else x.dequantize()).double()


def _result_type(x):
    dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else x.dtype
    assert dtype in (torch.float16, torch.bfloat16)
    return dtype


def _watch(monkeypatch, functions):
    calls = defaultdict(list)

    def watched(name, function, signature):
        def call(*args, **kwargs):
            calls[name].append(signature.bind(*args, **kwargs).arguments)
            return function(*args, **kwargs)

        return call

    for name, function in functions.items():
        monkeypatch.setattr(
            ops, name, watched(name, function, inspect.signature(getattr(ops, name)))
        )
    return calls


@pytest.fixture
def kernel_calls(monkeypatch):
    """The arguments of each call of each operator."""
    return _watch(monkeypatch, {"linear": ops.linear, "attention": ops.attention, "moe": ops.moe})


@pytest.fixture
def calls(monkeypatch):
    """The same, with torch standing in for the operators, so that nothing is compiled."""
    return _watch(monkeypatch, {"linear": linear, "attention": attention, "moe": moe})


@pytest.fixture
def dynamo(request):
    if request.config.getoption("--device") == "standin":
        pytest.skip("Dynamo cannot trace the stand-in's Tensor.to")
