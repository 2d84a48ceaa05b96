"""No main loop of an example or a workload reads LDS 16 bits at a time, or has bank conflicts."""

from collections import Counter

import pytest
import torch
from gemm_kit import compiled, target

from benchmarks.workloads import decode_gemm, flash_attention_backward, mla_decode, w4a16
from examples import (
    dataflows,
    emitter_gemm,
    flash_attention,
    gemm,
    kkt,
    mxfp4,
    preshuffled_weights,
    split_k,
    torch_library,
)
from tilelang_mfma.runtime import executable_of
from tilelang_mfma.sim.timing import count

SHAPE = 128, 128, 2048


def attention_inputs():
    q = torch.zeros(512, 1, 64, dtype=torch.float16)
    return [q, q, q, torch.tensor([0, 512], dtype=torch.int32), 512]


def mla_inputs():
    q, cache = (torch.zeros(n, 16, 576, dtype=torch.bfloat16) for n in (1, 16))
    return [q, cache, torch.arange(16).int()[None], torch.tensor([256]).int()]


EXAMPLES = {
    **{flow: (lambda _, f=flow: dataflows.matmul(*SHAPE, f), {}) for flow in dataflows.POLICIES},
    "decode": (lambda _: decode_gemm.decode_gemm(4, 64, 2048), {}),
    "emitter": (lambda chip: emitter_gemm.emitter_gemm(*SHAPE, target(chip)), {}),
    "attention": (lambda _: flash_attention.flash_attention(1, 1, 64, False), attention_inputs),
    "backward": (
        lambda _: flash_attention_backward.attention_backward(1, 64),
        {"batch": 1, "length": 256},
    ),
    "gemm": (lambda _: gemm.matmul(*SHAPE), {}),
    "kkt": (lambda _: kkt.kkt(1, 1, 128), {"batch": 1, "tokens": 64, "bounds": 2}),
    "mla": (lambda _: mla_decode.mla_decode(16, 16, 1.0), mla_inputs),
    "mxfp4": (lambda _: mxfp4.mxfp4(*SHAPE), {}),
    "preshuffled": (lambda _: preshuffled_weights.preshuffled(*SHAPE), {}),
    "split_k": (lambda _: split_k.split_k(*SHAPE), {}),
    "linear": (lambda _: torch_library.linear_kernel.get_tir(64, 1024), {"M": 64}),
    "w4a16": (lambda _: w4a16.w4a16(*SHAPE), {}),
}


@pytest.mark.parametrize("chip", ["gfx942", "gfx950"])
@pytest.mark.parametrize("name", EXAMPLES)
def test_lds_reads_are_wide_and_free_of_conflicts(name, chip):
    if (name, chip) == ("mxfp4", "gfx942"):
        pytest.skip("it is written for gfx950's scaled instruction")
    function, given = EXAMPLES[name]
    kernel = executable_of(compiled(function(chip), chip))
    (launch,) = kernel.launches(given()) if callable(given) else kernel.launches(**given)
    loop = count(launch.sample(sanitize=False))
    scales = 8 * (name == "mxfp4")  # A lane has too few of a row's bytes to fill a dword.
    assert (loop.narrow_lds_reads, loop.conflict_cycles) == (scales, 0)


def test_interleaved_accumulators_and_operands_stay_in_their_registers():
    """gfx942 reads V along its rows, so a lane's neighbouring columns go to different MFMAs."""
    kernel = compiled(mla_decode.mla_decode(16, 16, 1.0), "gfx942")
    (launch,) = executable_of(kernel).launches(mla_inputs())
    run = launch.sample(sanitize=False)
    executed = Counter()
    for instruction, times in zip(run.kernel.instructions, run.executed, strict=True):
        executed[instruction.mnemonic.split("_")[1]] += times
    assert executed["mov"] + executed["lshrrev"] < executed["mfma"]


def test_the_tile_shares_its_barriers_with_the_exchanges():
    """The waves exchange the scores, their maxima, their sums and the weights."""
    kernel = compiled(mla_decode.mla_decode(16, 16, 1.0), "gfx942")
    (launch,) = executable_of(kernel).launches(mla_inputs())
    assert count(launch.sample(sanitize=False)).barriers <= 4
