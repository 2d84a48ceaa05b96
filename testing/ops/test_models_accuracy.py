"""Patched models on the real kernels."""

# ruff: noqa: F811

import copy
import subprocess
import sys

import pytest
import torch
from models_kit import TOKENS, dynamo, error, kernel_calls, padded, patched_copy, plain, tiny  # noqa: F401

pytestmark = pytest.mark.filterwarnings("error:ops.patch_model")


def test_the_operators_do_not_import_transformers():
    code = "import sys, tilelang_mfma.ops; print('transformers' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code]).split()[-1] == b"False"


@torch.no_grad()
@pytest.mark.parametrize(
    ("family", "run", "operators"),
    [
        ("Llama", plain, set()),
        ("Qwen3Moe", plain, {"moe"}),
        ("Gemma2", plain, set()),
        ("GptOss", plain, {"moe"}),
        ("DeepseekV3", plain, {"moe"}),
        ("Bert", padded, set()),
        ("T5", plain, set()),
    ],
)
def test_as_near_float32_as_torch(kernel_calls, family, run, operators):
    model = tiny(family)
    right = run(copy.deepcopy(model).float())
    assert error(run(patched_copy(model)), right) < 2 * error(run(model), right)
    assert set(kernel_calls) == {"linear", "attention", *operators}


@pytest.mark.usefixtures("dynamo")
def test_gradients_of_a_compiled_model():
    model = tiny("Llama").train()
    ours, right = patched_copy(model), copy.deepcopy(model).float()
    for run in (torch.compile(ours, fullgraph=True, backend="aot_eager"), model, right):
        run(TOKENS, labels=TOKENS).loss.backward()
    found, torchs, exact = (
        torch.cat([parameter.grad.flatten() for parameter in each.parameters()])
        for each in (ours, model, right)
    )
    assert error(found, exact) < 2 * error(torchs, exact)
    assert not torch.equal(found, torchs)
