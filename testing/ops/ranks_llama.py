"""A tiny patched Llama on two ranks, against the whole model in float32 on torch's operators.

The sizes let every way of sharding it use the same kernels.
"""

import copy
import tempfile

import torch
from models_kit import transformers
from test_as_torch_operators import Calls
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers.distributed import DistributedConfig

from tilelang_mfma import ops

IDS = torch.randint(32, (2, 6), generator=torch.Generator().manual_seed(0))


def llama(shards):
    config = transformers.LlamaConfig(
        vocab_size=32 * shards,
        hidden_size=64,
        intermediate_size=32 * shards,
        num_hidden_layers=1,
        num_attention_heads=2 * shards,
        head_dim=16,
        initializer_range=0.15,
        use_cache=False,
    )
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def assert_close(found, right, name):
    found = found.full_tensor() if isinstance(found, DTensor) else found
    error = (found.float() - right).norm() / right.norm()
    assert error < 0.04, f"{name} is off by {error:.3f}"


def check(model, whole, rows=slice(None)):
    """Compares logits and gradients. The ranks' losses average to that of the whole batch."""
    (right := whole(IDS, labels=IDS)).loss.backward()
    with Calls() as calls:
        (found := model(IDS[rows], labels=IDS[rows])).loss.backward()
    names = [function.__name__ for function, _ in calls.found]
    assert names.count("weight_gradient.default") == 8 and "attention.default" in names
    assert_close(found.logits, right.logits[rows], "logits")
    for name, parameter in model.named_parameters():
        assert_close(parameter.grad, whole.get_parameter(name).grad, name)
    assert isinstance(model.model.layers[0].mlp.down_proj.weight.grad, DTensor)
    with torch.no_grad():
        assert_close(model(IDS[rows]).logits, right.logits[rows], "logits without gradients")


def torchs_tensor_parallelism(mesh):
    whole = copy.deepcopy(model := llama(2)).float()
    styles = {"colwise": ColwiseParallel, "rowwise": RowwiseParallel}
    plan = {f"model.{k}": styles[style]() for k, style in model.config.base_model_tp_plan.items()}
    plan["lm_head"] = ColwiseParallel(output_layouts=Replicate())
    check(parallelize_module(ops.patch_model(model), mesh, plan), whole)


def transformers_tensor_parallelism(mesh):
    with tempfile.TemporaryDirectory() as folder:
        (whole := llama(2)).config.save_pretrained(folder)
        torch.save(whole.state_dict(), f"{folder}/pytorch_model.bin")
        sharded = transformers.AutoModelForCausalLM.from_pretrained(
            folder, distributed_config=DistributedConfig(tp_size=2)
        )
    check(ops.patch_model(sharded), whole.float())


def fsdp(mesh):
    whole = copy.deepcopy(model := llama(1)).float()
    ops.patch_model(model)
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    check(model, whole, slice(rank := mesh.get_local_rank(), rank + 1))


CASES = [torchs_tensor_parallelism, transformers_tensor_parallelism, fsdp]
