import copy
import sys

import pytest
import torch


def test_a_tiny_model_generates_and_trains(monkeypatch):
    monkeypatch.setitem(sys.modules, "kernels", None)  # It would take ours for Hugging Face's.
    transformers = pytest.importorskip("transformers")
    from examples import language_model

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
