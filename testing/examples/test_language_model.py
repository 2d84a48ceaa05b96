import copy
import importlib
import sys

import pytest
import torch

SIZES = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
ENCODER = {**SIZES, "num_attention_heads": 2, "initializer_range": 0.15}
DECODER = {**ENCODER, "num_key_value_heads": 1, "head_dim": 32, "pad_token_id": 0}
TOKENS = torch.arange(2, 26).view(2, 12) * 5 % 62 + 2
PADDING = torch.tensor([[1] * 9 + [0] * 3, [0] * 7 + [1] * 5])


@pytest.fixture
def transformers(monkeypatch):
    monkeypatch.setitem(sys.modules, "kernels", None)  # It would take ours for Hugging Face's.
    return pytest.importorskip("transformers")


@pytest.fixture
def language_model(transformers):
    return importlib.import_module("examples.language_model")


def test_a_tiny_model_generates_and_trains(transformers, language_model):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "vocab_size": 64, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    exact = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, **heads))
    exact, tokens = exact.bfloat16().float(), torch.randint(64, (2, 8))
    _, errors = language_model.compare(exact, tokens, count=2)
    assert 0 < errors[0] <= 2 * errors[1]

    ours = language_model.on_our_operators(copy.deepcopy(exact).bfloat16())
    for model in (exact, ours):
        (loss := model(tokens, labels=tokens).loss).backward()
    for found, right in zip(ours.parameters(), exact.parameters(), strict=True):
        assert (found.grad - right.grad).norm() < 0.03 * right.grad.norm()
    torch.optim.SGD(ours.parameters(), lr=0.05).step()
    assert ours(tokens, labels=tokens).loss < loss - 0.05


def plain(model):
    return model(TOKENS)[0]


def padded(model):
    return model(TOKENS, attention_mask=PADDING)[0][PADDING.bool()]


def packed(model):
    places = torch.tensor([[*range(5), *range(7)], [0, *range(11)]])
    return model(TOKENS, position_ids=places, use_cache=False)[0]


def with_a_static_cache(model):
    options = {"output_logits": True, "return_dict_in_generate": True, "disable_compile": True}
    options |= {"cache_implementation": "static", "prefix_allowed_tokens_fn": lambda *_: [3]}
    return torch.stack(model.generate(TOKENS, max_new_tokens=3, **options).logits)


def biased(model):
    return model(TOKENS, attention_mask=torch.rand(2, 1, 12, 12))[0]


def eager(transformers, family, settings):
    config = getattr(transformers, f"{family}Config")(**settings)
    auto = {"Bert": "AutoModel", "T5": "AutoModelForTextEncoding"}.get(family)
    make = getattr(transformers, auto or "AutoModelForCausalLM").from_config
    return make(config, attn_implementation="eager", dtype=torch.bfloat16).eval()


@torch.no_grad()
@pytest.mark.parametrize(
    ("family", "settings", "runs"),
    [
        ("Llama", DECODER, [padded, packed, with_a_static_cache]),
        ("Mistral", {**DECODER, "sliding_window": 4}, [padded, with_a_static_cache]),
        ("GptOss", {**DECODER, "num_local_experts": 2, "num_experts_per_tok": 2}, [padded]),
        ("Bert", ENCODER, [plain, padded]),
    ],
)
def test_as_eager_attention(transformers, language_model, family, settings, runs):
    model = eager(transformers, family, settings)
    for name, parameter in model.named_parameters():
        if name.endswith("sinks"):
            parameter.copy_(torch.tensor([3.0, 1.0]))
    ours = language_model.on_our_operators(copy.deepcopy(model))
    for run in runs:
        found, right = run(ours).float(), run(model).float()
        assert (found - right).norm() < 0.03 * right.norm(), run.__name__


@pytest.mark.parametrize(
    ("family", "settings", "run", "message"),
    [
        ("Gemma2", DECODER, plain, "cannot apply the model's softcap"),
        (
            "T5",
            {"vocab_size": 64, "d_model": 64, "d_ff": 64, "d_kv": 32, "num_heads": 2},
            plain,
            "position_bias",
        ),
        ("Llama", DECODER, biased, "the mask adds a bias"),
        ("Llama", {**DECODER, "attention_dropout": 0.1}, lambda m: plain(m.train()), "dropout"),
        ("Bloom", {"vocab_size": 64, "n_layer": 1}, plain, "an attention of its own"),
    ],
)
def test_refusals(transformers, language_model, family, settings, run, message):
    with pytest.raises(ValueError, match=message):
        run(language_model.on_our_operators(eager(transformers, family, settings)))


def test_runs_give_any_mask_without_gaps(language_model):
    def attend(q, k, v, is_causal=False, align_ends=False, window=99):
        """Which keys each query sees, as `docs/operators.md` has it."""
        ahead = torch.arange(k.shape[2]) - torch.arange(q.shape[2])[:, None]
        ahead -= (k.shape[2] - q.shape[2]) * align_ends
        return ((ahead.abs() < window) & ((ahead <= 0) | (not is_causal))).float() @ v

    keys, v = torch.arange(9), torch.eye(9)[None, None]
    for _ in range(300):
        first, end = (torch.randint(2, (9, 1)).cumsum(0) + torch.randint(3, ()) for _ in range(2))
        seen = (first <= keys) & (keys < end + 1)
        assert torch.equal(
            language_model.masked_attention(v, v, v, seen, attend)[0, 0], seen.float()
        )
    with pytest.raises(ValueError, match="the mask hides keys between"):
        language_model.masked_attention(v, v, v, (keys[:, None] + keys) % 2 == 0, attend)
