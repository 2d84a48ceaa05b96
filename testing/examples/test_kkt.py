import functools
import itertools
import re

import pytest
import torch
from gemm_kit import compiled, target
from tilelang.autotuner import set_autotune_inputs

from examples import kkt
from tilelang_mfma.runtime import executable_of
from tilelang_mfma.seams import passes

CHIPS = ("gfx942", "gfx950")


def inputs(batch, tokens, H, HV, K, dtype=torch.bfloat16):
    k, beta = torch.randn(batch, tokens, H, K), torch.rand(batch, tokens, HV)
    return k.to(dtype), beta.to(dtype), -torch.rand(batch, tokens, HV).cumsum(dim=1)


def check(result, *arguments):
    torch.testing.assert_close(result, kkt.reference(*arguments), rtol=1e-4, atol=1e-4)


@functools.cache
def ragged(chip):
    kernel = compiled(kkt.kkt(2, 6, 72, varlen=True, BK=32), chip)
    return lambda k, beta, g, starts: kernel(k, beta, g, starts.int())


def test_the_reference_is_the_formula():
    k, beta, g = inputs(1, 9, 2, 4, 3, torch.float32)
    a = kkt.reference(k, beta, g, torch.tensor([0, 6, 9]), BT=4)[0]
    chunk_starts = [0, 0, 0, 0, 4, 4, 6, 6, 6]
    for i, h, column in itertools.product(range(9), range(4), range(4)):
        j, expected = chunk_starts[i] + column, 0
        if i > j:
            product = k[0, i, h // 2] @ k[0, j, h // 2]
            expected = float(beta[0, i, h] * product * (g[0, i, h] - g[0, j, h]).exp())
        assert float(a[i, h, column]) == pytest.approx(expected, abs=1e-6)


def test_main():
    kkt.main(target=target("gfx950"))


@pytest.mark.parametrize(
    ("chip", "K", "BT", "BK", "gated", "dtype"),
    [
        ("gfx942", 101, 64, 64, False, "bfloat16"),
        ("gfx950", 1, 16, 32, False, "float16"),
        ("gfx950", 256, 32, 128, True, "float16"),
    ],
)
def test_equal_lengths_with_a_partial_last_chunk(chip, K, BT, BK, gated, dtype):
    kernel = compiled(kkt.kkt(2, 2, K, BT, gated=gated, dtype=dtype, BK=BK), chip)
    k, beta, g = inputs(2, 2 * BT + 5, 2, 2, K, getattr(torch, dtype))
    g = g if gated else None
    check(kernel(k, beta, g, None), k, beta, g, None, BT)


@pytest.mark.parametrize("chip", CHIPS)
def test_sequences_are_kept_apart(chip):
    starts = torch.tensor([0, 1, 1, 65, 135, 140])
    k, beta, g = inputs(1, 140, 2, 6, 72)
    for tensor in (k, beta, g):
        tensor[:, 135:] = torch.nan
    a = ragged(chip)(k, beta, g, starts)
    check(a[:, :135], k[:, :135], beta[:, :135], g[:, :135], starts[:-1])


@pytest.mark.parametrize("chip", CHIPS)
def test_a_gate_that_overflows_above_the_diagonal_gives_zero(chip):
    k, beta, g = inputs(1, 64, 2, 6, 72)
    g *= 20
    assert (g[:, 0] - g[:, -1]).exp().isinf().all()
    starts = torch.tensor([0, 64])
    check(ragged(chip)(k, beta, g, starts), k, beta, g, starts)


def test_tuning_is_keyed_on_heads_and_not_on_lengths():
    tuned, kernels = kkt.tuner(target("gfx942")), []

    def recording(*key):
        kernels.append(tuned(*key))
        return kernels[-1]

    for batch, tokens, HV in [(1, 20, 1), (3, 33, 1), (1, 20, 2)]:
        k, beta, _ = inputs(batch, tokens, 1, HV, 16)
        check(kkt.chunked_kkt(recording, k, beta, BT=16), k, beta, None, None, 16)
    first, longer, more_heads = kernels
    assert first is longer is not more_heads
    assert [trial.config["BK"] for trial in first.tuning.trials] == [32, 64, 128]
    (name,) = executable_of(first).lowered.kernels
    assert name.endswith(f"_BK{first.config['BK']}")


def test_tuning_never_compiles_what_exceeds_lds(monkeypatch):
    """At BK=128, the tile of k has 80 KiB, and gfx942 has 64."""
    lowered, lower = [], passes.lower_module

    def recording(module, *options):
        lowered.append(module.script())
        return lower(module, *options)

    monkeypatch.setattr(passes, "lower_module", recording)
    supplied = [*inputs(1, 130, 1, 1, 256, torch.float32), None]
    with set_autotune_inputs(*supplied):
        kernel = kkt.tuner(target("gfx942"))(1, 1, 256, 160, False, True, "float32")
    (dropped,) = kernel.tuning.dropped
    assert dropped.config == {"BK": 128}
    assert "LDS" in dropped.reason
    assert {re.search(r"\bk = .*\(\(160, (\d+)\)", text)[1] for text in lowered} == {"32", "64"}
    check(kernel(*supplied), *supplied, 160)


def test_heads_must_divide():
    with pytest.raises(ValueError, match="HV=3 must be a multiple of H=2"):
        kkt.kkt(2, 3, 64)
