"""What each gloo rank runs for test_distributed.py: `python ranks.py FOLDER`.

A kernel takes seconds to compile for each shape of a shard. So each operator meets its usual
placements on two ranks, and the many others are tried on its float64 twin, on a mesh of 2 by 2.
"""

import datetime
import functools
import importlib.util
import random
import sys
from pathlib import Path

import in_float64
import pytest
import torch
import torch.distributed as dist
from filelock import FileLock
from ops_kit import assert_near, gradients, mxfp4
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.experimental import implicit_replication

from tilelang_mfma.ops import launching, public, sharding

R, P, S0, S1, S2 = Replicate(), Partial(), Shard(0), Shard(1), Shard(2)


def numbers(*shape):
    return (torch.randn(shape) / 2).bfloat16()


def pages(batch):
    return {"block_table": torch.randint(4, (batch, 2)), "lengths": torch.randint(3, 17, (batch,))}


def linear(rows=(5,), n=32, k=64):
    return {"x": numbers(*rows, k), "weight": numbers(n, k), "bias": numbers(n)}


def attention(heads=4, kv_heads=2, batch=3, kv_batch=3, **options):
    k, v = numbers(2, kv_batch, kv_heads, 6, 16)
    return {"q": numbers(batch, heads, 6, 16), "k": k, "v": v, "enable_gqa": True, **options}


def paged_attention(heads=4, kv_heads=2, queries=(), **options):
    k, v = numbers(2, 4, 8, kv_heads, 16)
    return {"q": numbers(3, *queries, heads, 16), "k_cache": k, "v_cache": v, **pages(3), **options}


def mla_decode():
    tensors = {"q": numbers(3, 4, 48), "cache": numbers(4, 8, 48), **pages(3)}
    return {**tensors, "scale": 0.2, "value_size": 32}


def moe(experts=4, inner=16):
    shapes = {"gate": (inner, 16), "up": (inner, 16), "down": (16, inner)}
    weights = {name: numbers(experts, *shape) for name, shape in shapes.items()}
    biases = {f"{name}_bias": numbers(experts, n) for name, (n, _) in shapes.items()}
    routes = {"topk_ids": torch.randint(-1, experts, (5, 2)), "topk_weights": torch.rand(5, 2)}
    return {"x": numbers(5, 16), **weights, **routes, **biases}


def chunk_kkt(heads=2, value_heads=4):
    beta, g = torch.rand(2, 3, 7, value_heads)
    return {"k": numbers(3, 7, heads, 16), "beta": beta, "g": g, "chunk_size": 16}


def spread(mesh, tensor, placements):
    """Makes a DTensor with no communication. A partial sum has unequal parts."""
    whole = [R if placement == P else placement for placement in placements]
    result = distribute_tensor(tensor, mesh, whole, src_data_rank=None)
    local = result.to_local()
    for mesh_dim, placement in enumerate(placements):
        local = local * (2, -1)[mesh.get_local_rank(mesh_dim)] if placement == P else local
    return DTensor.from_local(local, mesh, placements, shape=result.shape, stride=result.stride())


def on_mesh(mesh, given, placed):
    """Replicates each tensor that is not placed."""
    return {
        name: spread(mesh, x, placed.get(name, [R] * mesh.ndim)) if torch.is_tensor(x) else x
        for name, x in given.items()
    }


def widened(given):
    is_float = {name for name, x in given.items() if torch.is_tensor(x) and x.is_floating_point()}
    return {name: x.double() if name in is_float else x for name, x in given.items()}


def check(mesh, operator, reference, given, placed, leaves=(), roundings=4):
    """Compares the results and the leaves' gradients, and returns the first result's placements."""
    placements = []

    def run(function, arguments, *tensors):
        results = function(**arguments | dict(zip(leaves, tensors, strict=True)))
        results = results if isinstance(results, tuple) else (results,)
        placements.append(getattr(results[0], "placements", None))
        return tuple(map(gathered, results))

    def outcome(function, arguments):
        call = functools.partial(run, function, arguments)
        found = gradients(call, [arguments[name] for name in leaves]) if leaves else call()
        return map(gathered, found)

    ours = outcome(operator, on_mesh(mesh, given, placed))
    for found, right in zip(ours, outcome(reference, widened(given)), strict=True):
        assert_near(found, right, roundings, torch.bfloat16)
    return placements[0]


def gathered(x):
    return x.full_tensor() if isinstance(x, DTensor) else x


def twin(name):
    return public.published(getattr(in_float64, name), getattr(sharding, name))


def operators(mesh):
    """Each takes its usual placements, uneven where no new kernel is needed for that."""
    qkv = "q", "k", "v"
    variants = {"sinks": torch.randn(4), "return_lse": True}
    caches = {"k_cache": S2, "v_cache": S2}
    for name, given, placed, leaves, wanted in [
        ("linear", linear(n=64), {"weight": S0, "bias": S0}, ("x", "weight", "bias"), S1),
        ("linear", linear(k=128), {"weight": S1, "x": S1}, ("x", "weight", "bias"), P),
        ("linear", linear(), {"x": S0}, ("x", "weight", "bias"), S0),
        ("attention", attention(**variants), dict.fromkeys(qkv, S1), (*qkv, "sinks"), S1),
        ("paged_attention", paged_attention(), caches, (), S1),
        ("mla_decode", mla_decode(), {"q": S1}, (), S1),
        ("moe", moe(), {"x": S0}, (), S0),
        ("moe", moe(inner=32), {"gate": S1, "up": S1, "down": S2}, (), P),
        ("moe", moe(experts=8), {"gate": S0, "up": S0, "down": S0}, ("x", "topk_weights"), P),
        ("chunk_kkt", chunk_kkt(), {"k": S2}, (), S2),
    ]:
        pair = getattr(public, name), getattr(in_float64, name)
        placed = {key: [placement] for key, placement in placed.items()}
        assert check(mesh, *pair, given, placed, leaves) == (wanted,), name


def quantized(mesh):
    """Each rank quantises its own shard. A quantised weight is whole on every rank."""
    for given, placed, wanted in [
        (linear(n=64), {"weight": [S0]}, S1),
        (linear(k=128), {"weight": [S1], "x": [S1]}, P),
    ]:

        def ours(x, **others):
            return public.linear(public.quantize(x, "mxfp4"), **others)

        def reference(x, **others):
            halves = (public.quantize(half.bfloat16(), "mxfp4") for half in x.detach().split(32, 1))
            rounded = torch.cat([half.dequantize(x.dtype) for half in halves], 1)
            return in_float64.linear(rounded + (x - x.detach()), **others)

        assert check(mesh, ours, reference, given, placed, ("x", "bias")) == (wanted,)
    x, (weight, matrix) = numbers(5, 64), mxfp4((32, 64))
    rows = public.quantize(spread(mesh, x, [S0]), "mxfp4")
    assert (rows.shape, rows.dtype, rows.format) == (x.shape, x.dtype, "mxfp4")
    assert torch.equal(gathered(rows.dequantize()), public.quantize(x, "mxfp4").dequantize())
    assert_near(gathered(public.linear(spread(mesh, x, [S1]), weight)), x.double() @ matrix.T)


def compiled(mesh):
    operator = torch.compile(public.linear, fullgraph=True, backend="aot_eager")
    given = linear(k=128)
    check(mesh, operator, in_float64.linear, given, {"weight": [S1]}, tuple(given))


def refusals(mesh):
    x, weight, bias = linear().values()
    rows = spread(mesh, x, [S0])
    with pytest.raises(TypeError, match=r"ops\.linear: weight is a plain Tensor"):
        public.linear(rows, weight, bias)
    with implicit_replication():
        assert torch.equal(
            gathered(public.linear(rows, weight, bias)), public.linear(x, weight, bias)
        )
    elsewhere = init_device_mesh("cpu", (1, 2))
    with pytest.raises(ValueError, match="put them on one mesh"):
        public.linear(rows, spread(elsewhere, weight, [R, R]))
    with pytest.raises(ValueError, match=r"weight has shape \(32, 2\)"):  # A shard would fit.
        public.linear(spread(mesh, x[:, :1], [R]), spread(mesh, weight[:, :2], [S1]))
    with pytest.raises(ValueError, match="q has 4 heads, and k and v have 2"):
        public.attention(**on_mesh(mesh, attention(enable_gqa=False), {"q": [S1]}))
    with pytest.raises(ValueError, match=r"k_cache has the placements .* never redistributed"):
        public.paged_attention(**on_mesh(mesh, paged_attention(), {"k_cache": [S0]}))
    with pytest.raises(TypeError, match="multiple values for argument 'x'"):
        public.linear(rows, x=rows)


def usual_placements_need_no_communication(mesh):
    by_heads = {"q": [S0, S1], "k": [S0, S1], "v": [S0, S1]}
    for name, given, placed, wanted in [
        ("linear", linear((3, 5), n=7), {"x": [S0, R], "weight": [R, S0]}, (S0, S2)),
        ("linear", linear(k=7), {"x": [S1, S1], "weight": [S1, S1]}, (P, P)),
        ("attention", attention(sinks=torch.randn(4)), by_heads, (S0, S1)),
        ("attention", attention(3, 3), by_heads, (S0, S1)),
        ("attention", attention(8, 2), {"q": [S1, S1]}, (S1, S1)),
        ("attention", attention(4, 1, kv_batch=1), {"q": [S0, S1]}, (S0, S1)),
        ("attention", attention(), {"q": [S2, S1]}, (S2, S1)),
        ("paged_attention", paged_attention(8), {"q": [S1, S1]}, (S1, S1)),
        ("mla_decode", mla_decode(), {"q": [S0, S1]}, (S0, S1)),
        ("moe", moe(5), {"gate": [S0, S1], "up": [S0, S1], "down": [S0, S2]}, (P, P)),
        ("moe", moe(7), {"gate": [S0, S0]}, (P, P)),
        ("chunk_kkt", chunk_kkt(), {"k": [S0, S2]}, (S0, S2)),
    ]:
        arguments = on_mesh(mesh, given := widened(given), placed)
        with CommDebugMode() as communication:
            twin(name)(**arguments)
        assert not communication.get_total_counts(), (name, placed)
        assert check_twin(mesh, name, given, placed) == wanted, (name, placed)


def drawn_placements(mesh):
    draw, starts = random.Random(0), torch.tensor([0, 2, 5])
    packed = dict(zip("qkv", numbers(3, 5, 4, 16), strict=True))
    variants = {"sinks": torch.randn(4), "return_lse": True}
    for name, given in 2 * [
        ("linear", linear((3, 5), 7, 9)),
        ("linear", linear((1,), 3, 1) | {"bias": numbers(1)}),
        ("linear", {"x": numbers(4, 6), "weight": numbers(6)}),
        ("attention", attention(6, 3, is_causal=True)),
        ("attention", attention(kv_batch=1, attn_mask=numbers(3, 1, 6, 6), **variants)),
        ("attention", attention(attn_mask=numbers(4, 1, 6))),
        ("attention", {**packed, "cu_seqlens_q": starts, **variants}),
        ("paged_attention", paged_attention(queries=(2,), **variants)),
        ("mla_decode", mla_decode()),
        ("moe", moe(3, 5)),
        ("chunk_kkt", chunk_kkt(3, 6)),
    ]:
        placed = {
            key: draw.choices([R, *[P] * x.is_floating_point(), *map(Shard, range(x.ndim))], k=2)
            for key, x in given.items()
            if torch.is_tensor(x) and "cache" not in key
        }
        check_twin(mesh, name, widened(given), placed)


def check_twin(mesh, name, given, placed):
    leaves = [key for key, x in given.items() if torch.is_tensor(x) and x.is_floating_point()]
    try:
        return check(mesh, twin(name), getattr(in_float64, name), given, placed, leaves, 1e-6)
    except Exception as error:
        raise AssertionError(f"{name} with {placed}") from error


CASES = {
    (2, 2): [usual_placements_need_no_communication, drawn_placements],
    (2,): [operators, quantized, compiled, refusals],
}


def run_rank(rank, shape, folder, names):
    size = torch.Size(shape).numel()
    store = dist.FileStore(str(folder / f"store of {size}"), size)
    wait = datetime.timedelta(minutes=5)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=wait)
    mesh, compile = init_device_mesh("cpu", shape), launching.compiled

    def in_turn(*parameters):
        with FileLock(folder / "lock"):  # The second rank then finds the kernel on disk.
            return compile(*parameters)

    launching.compiled = in_turn
    for case in CASES[shape]:
        if case.__name__ in names or not names:
            torch.manual_seed(0)
            case(mesh)
            print(f"{case.__name__} passed on rank {rank}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    if importlib.util.find_spec("transformers"):
        CASES[2,] += importlib.import_module("ranks_llama").CASES
    for shape in CASES:  # Forks share the seconds that the imports take.
        arguments, size = (shape, Path(sys.argv[1]), sys.argv[2:]), torch.Size(shape).numel()
        torch.multiprocessing.start_processes(run_rank, arguments, size, start_method="fork")
