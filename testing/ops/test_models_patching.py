"""What a patched model asks of the operators, for which torch stands in."""

# ruff: noqa: F811

import copy
import io
import warnings

import pytest
import torch
from models_kit import (  # noqa: F401
    PADDING,
    TOKENS,
    calls,
    dynamo,
    error,
    padded,
    patched_copy,
    plain,
    tiny,
    transformers,
)
from torch import nn

from tilelang_mfma import ops

pytestmark = pytest.mark.filterwarnings("error:ops.patch_model")
PLACES = torch.tensor([[*range(5), *range(7)], [0, *range(11)]])
STARTS = torch.tensor([0, 5, 12, 13, 24], dtype=torch.int32)
NEAR = 0.03


def packed(model):
    return model(TOKENS, position_ids=PLACES, use_cache=False)[0]


def generated(model, **options):
    options |= {"output_logits": True, "return_dict_in_generate": True, "disable_compile": True}
    options |= {"prefix_allowed_tokens_fn": lambda *_: [3], "max_new_tokens": 3}
    return torch.stack(model.generate(TOKENS, **options).logits)


def generated_padded(model):
    return generated(model, attention_mask=PADDING.sort().values)


def static(model):
    return generated(model, cache_implementation="static", attention_mask=PADDING.sort().values)


def continued(model):
    """Several queries after cached keys, as in chunked prefill."""
    cache = model(TOKENS[:, :7], use_cache=True).past_key_values
    return model(TOKENS[:, 7:], past_key_values=cache)[0]


def biased(model):
    bias = torch.rand(2, 1, 12, 12, generator=torch.Generator().manual_seed(0)) * 4
    return model(TOKENS, attention_mask=bias.to(model.dtype))[0]


def bidirectional(model):
    return model(TOKENS, is_causal=False)[0]


DECODING = [plain, padded, packed, generated, generated_padded, static, continued]


@torch.no_grad()
@pytest.mark.parametrize(
    ("family", "attention", "runs"),
    [
        ("Llama", "sdpa", [*DECODING, biased, bidirectional]),
        ("Mistral", "sdpa", [*DECODING, bidirectional]),
        ("Gemma2", "eager", DECODING),
        ("GptOss", "eager", DECODING),
        ("DeepseekV3", "sdpa", [padded, generated]),
        ("GPT2", "sdpa", [padded, generated_padded]),
        ("Bert", "sdpa", [plain, padded]),
        ("ModernBert", "sdpa", [plain, padded]),
        ("T5", "eager", [plain, padded, generated_padded, static]),
    ],
)
def test_as_the_model_itself(calls, family, attention, runs):
    model = tiny(family, attention)
    ours = patched_copy(model)
    for run in runs:
        calls.clear()
        assert error(run(ours), run(model)) < NEAR, run.__name__
        assert calls["attention"] and calls["linear"], run.__name__


@torch.no_grad()
def test_bands_reach_the_kernel_with_no_mask(calls):
    ours = patched_copy(tiny("Gemma2"))
    for run in (plain, generated, continued, packed, lambda m: m(TOKENS, TOKENS > 0)):
        calls.clear()
        run(ours)
        assert {(c["is_causal"], c["window"]) for c in calls["attention"]} == {
            (True, 4),
            (True, None),
        }
        assert all(call.get("attn_mask") is None for call in calls["attention"])
    packed(ours)
    assert torch.equal(calls["attention"][-1]["cu_seqlens_q"], STARTS)
    padded(ours)
    assert calls["attention"][-1]["attn_mask"].shape == (2, 1, 1, 12)


@torch.no_grad()
@pytest.mark.parametrize("family", ["Mistral", "Bert", "T5"])
def test_cu_seq_lens_part_the_sequences(calls, family):
    model = tiny(family, "sdpa")
    model = model.encoder if family == "T5" else model
    places = {} if family == "T5" else {"position_ids": PLACES}
    found = patched_copy(model)(TOKENS, cu_seq_lens_q=STARTS, cu_seq_lens_k=STARTS, **places)[0]
    right = [model(row[None])[0][0] for row in TOKENS.flatten().split(STARTS.diff().tolist())]
    assert error(found.flatten(0, 1), torch.cat(right)) < NEAR


@torch.no_grad()
@pytest.mark.parametrize("is_in_place", [False, True])
def test_a_model_that_changes_its_mask(calls, is_in_place):
    def hide_a_key(layer, args, kwargs):
        mask = kwargs["attention_mask"]
        if is_in_place:
            mask[..., 8].fill_(-1e30)
            return None
        return args, kwargs | {"attention_mask": mask.masked_fill(torch.arange(12) == 8, -1e30)}

    model = tiny("Mistral")
    before = padded(model)
    model.model.layers[0].register_forward_pre_hook(hide_a_key, with_kwargs=True)
    assert error(padded(patched_copy(model)), padded(model)) < NEAR < error(before, padded(model))


@torch.no_grad()
def test_no_layer_reads_a_value():
    """Tensors on the meta device have none, so a wait for the GPU would fail."""
    ours = patched_copy(tiny("GptOss")).to("meta")
    assert ours(TOKENS.to("meta")).logits.shape == (2, 12, 64)


@torch.no_grad()
@pytest.mark.parametrize("family", ["GptOss", "T5"])
@pytest.mark.usefixtures("dynamo")
def test_compiles_whole(family):
    model = tiny(family)
    targets = []

    def backend(graph, inputs):
        targets.extend(str(node.target) for node in graph.graph.nodes)
        raise LookupError

    with pytest.raises(Exception, match="LookupError"):
        compiled = torch.compile(patched_copy(model), backend=backend, fullgraph=True)
        compiled(TOKENS, PADDING, **{"decoder_input_ids": TOKENS} if family == "T5" else {})
    wanted = {"linear", "attention", *["moe"] * (family == "GptOss")}
    assert all(any(f"tilelang_mfma.{name}" in target for target in targets) for name in wanted)


def gradients(model, **inputs):
    model.train().zero_grad()
    model(input_ids=TOKENS, labels=TOKENS, **inputs).loss.backward()
    return torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad])


@pytest.mark.parametrize("family", ["Mistral", "T5"])
@pytest.mark.parametrize("is_reentrant", [False, True])
def test_gradient_checkpointing(calls, family, is_reentrant):
    model = tiny(family)
    model.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
    ours = patched_copy(model)
    assert error(gradients(ours), gradients(model)) < 2 * NEAR
    assert len(calls["attention"]) == 2 * (3 if family == "T5" else 1)


@pytest.mark.parametrize("family", ["Qwen3Moe", "GptOss"])
def test_autocast_of_float32_weights(calls, family):
    model = tiny(family).float()
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(".experts." not in name)
    ours = patched_copy(model)
    with torch.autocast("cpu", torch.bfloat16):
        found = gradients(ours, attention_mask=PADDING.sort(descending=True).values)
    right = gradients(model, attention_mask=PADDING.sort(descending=True).values)
    assert error(found, right) < 2 * NEAR
    assert set(calls) == {"linear", "attention", "moe"}


@pytest.mark.parametrize("is_patched_first", [False, True])
@pytest.mark.parametrize("family", ["Qwen3Moe", "GPT2"])
def test_lora(calls, family, is_patched_first):
    peft = pytest.importorskip("peft")

    def adapted(model):
        torch.manual_seed(0)
        config = peft.LoraConfig(
            target_modules=["c_attn"] if family == "GPT2" else ["q_proj", "v_proj"],
            fan_in_fan_out=family == "GPT2",
            init_lora_weights=False,
        )
        return peft.get_peft_model(copy.deepcopy(model), config, autocast_adapter_dtype=False)

    model = tiny(family, **dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.0))
    ours = adapted(patched_copy(model)) if is_patched_first else ops.patch_model(adapted(model))
    assert error(gradients(ours), gradients(adapted(model))) < 2 * NEAR
    used = {call["weight"].data_ptr() for call in calls["linear"]}
    bases = [layer.base_layer for layer in ours.modules() if hasattr(layer, "base_layer")]
    assert bases and all(base.weight.data_ptr() in used for base in bases)


@torch.no_grad()
def test_patching_keeps_the_model_and_touches_no_other(calls, tmp_path):
    model = tiny("Qwen3Moe", "sdpa")
    sibling, before, seen = (
        type(model)(model.config).bfloat16(),
        model.state_dict(keep_vars=True),
        [],
    )
    model.lm_head.register_forward_hook(lambda *_: seen.append("hook"))
    right = plain(model)
    assert ops.patch_model(ops.patch_model(model)) is model
    after = model.state_dict(keep_vars=True)
    assert list(after) == list(before) and all(after[name] is before[name] for name in before)
    assert model.config is model.model.config is model.model.layers[0].self_attn.config
    plain(sibling)
    assert not calls
    found = plain(model)
    assert seen == ["hook"] * 2 and error(found, right) < NEAR

    model.lm_head._forward_hooks.clear()
    torch.save(model, file := io.BytesIO())
    model.save_pretrained(tmp_path)
    assert "tilelang" not in (tmp_path / "config.json").read_text()
    pickled = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for again in (copy.deepcopy(model), pickled, ops.patch_model(tmp_path)):
        calls.clear()
        assert torch.equal(plain(again), found) and set(calls) == {"linear", "attention", "moe"}
    assert torch.equal(plain(type(model).from_pretrained(tmp_path)), right)


@torch.no_grad()
def test_a_part_of_a_model(calls):
    model = tiny("Llama", "sdpa")
    right = [generated(model, cache_implementation="static"), static(model)]
    ops.patch_model(model.model)
    assert error(generated(model, cache_implementation="static"), right[0]) < NEAR
    assert error(static(model), right[1]) < NEAR


def test_linear_layers_that_others_have_wrapped(calls):
    hooks = pytest.importorskip("accelerate.hooks")
    from transformers.distributed.tensor_parallel import TensorParallelLayer

    layers = nn.Sequential(*(nn.Linear(8, 8) for _ in range(3))).bfloat16()
    hooks.add_hook_to_module(layers[0], hooks.ModelHook())
    TensorParallelLayer().install_forward(layers[1], mesh=None)
    nn.utils.parametrizations.weight_norm(layers[2])
    right = layers(x := torch.randn(3, 8).bfloat16())
    assert error(ops.patch_model(ops.patch_model(layers))(x), right) < NEAR
    assert len(calls["linear"]) == 3


@torch.no_grad()
@pytest.mark.parametrize(
    ("function", "activation"), [("gelu", "gelu"), ("gelu_pytorch_tanh", "gelu_tanh")]
)
def test_the_experts_activation(calls, function, activation):
    model = tiny("Qwen3Moe", hidden_act=function)
    assert error(plain(patched_copy(model)), plain(model)) < NEAR
    assert calls["moe"][0]["activation"] == activation


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


@torch.no_grad()
def test_one_warning_lists_what_is_left(calls):
    model = tiny("Qwen3Moe", hidden_act="relu", num_hidden_layers=2, output_attentions=True)
    model.lm_head.__class__ = Doubled
    with pytest.warns(UserWarning) as caught:
        ours = patched_copy(model)
    (lines,) = (str(warning.message).splitlines()[1:] for warning in caught)
    assert lines == [
        "- lm_head: Doubled has a forward of its own",
        "- model: its config sets output_attentions, and flash attention never stores those",
        "- model.layers.0.mlp.experts and 1 more: ops.moe lacks its activation",
    ]
    assert error(plain(ours), plain(model)) < NEAR and set(calls) == {"linear"}


@torch.no_grad()
def test_attention_of_its_own(calls):
    with pytest.warns(UserWarning, match="transformer: its attention is its own"):
        ours = patched_copy(model := tiny("Bloom"))
    assert error(padded(ours), padded(model)) < NEAR and set(calls) == {"linear"}


@torch.no_grad()
def test_a_subclass_with_no_source(calls):
    """As in a notebook. `transformers` cannot tell whether its attention can be replaced."""
    model = tiny("Llama")
    model.__class__ = type("Mine", (type(model),), {"__module__": "builtins"})
    model.__class__._can_set_attn_implementation_cached_value = None
    assert error(plain(patched_copy(model)), plain(model)) < NEAR and calls["attention"]
    with pytest.warns(UserWarning, match="LlamaDecoderLayer: its attention is not within"):
        ops.patch_model(model.model.layers[0])


def with_dropout(model):
    torch.manual_seed(0)
    return torch.cat([plain(model.train()).flatten(0, 1), padded(model), packed(model)[0]])


def with_weights(model):
    return torch.stack(model(TOKENS, output_attentions=True).attentions)


def everything(model):
    return torch.cat([run(model).flatten() for run in DECODING])


@pytest.mark.parametrize(
    ("family", "settings", "run", "left", "reason"),
    [
        (
            "Llama",
            {"attention": "sdpa", "attention_dropout": 0.5},
            with_dropout,
            "attention",
            "drop",
        ),
        ("Gemma2", {"attention_dropout": 0.5}, with_dropout, "attention", "dropout"),
        ("StableLm", {}, with_weights, "attention", "output_attentions"),
        ("Llama", {"attention": "sdpa", "head_dim": 264}, everything, "attention", "over 256"),
        ("Llama", {}, lambda m: m(TOKENS, temperature=2)[0], "attention", "keyword temperature"),
        ("GptOss", {}, lambda m: everything(m.float()), "linear attention moe", "float32"),
        ("Qwen3Moe", {}, gradients, "moe", "need gradients"),
    ],
)
def test_calls_that_are_left(calls, family, settings, run, left, reason):
    ours = patched_copy(model := tiny(family, **settings))
    with warnings.catch_warnings(record=True) as caught, torch.set_grad_enabled(run is gradients):
        warnings.simplefilter("default")
        found = run(ours)
        (message,) = {str(w.message) for w in caught if "patch_model" in str(w.message)}
        assert error(found, run(model)) < 2 * NEAR
    assert reason in message and not set(left.split()) & set(calls)


def test_bad_arguments():
    with pytest.raises(TypeError, match="model is a dict"):
        ops.patch_model({})
    with pytest.raises(TypeError, match="dtype can only apply to loading"):
        ops.patch_model(nn.Linear(2, 2), dtype=torch.bfloat16)
