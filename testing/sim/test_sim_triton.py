"""Another compiler's kernels must run exactly, and must stop doing so when they are broken."""

import functools
import re

import numpy as np
import pytest
from sim_kit import CHIPS, run

from tilelang_mfma import sim

triton = pytest.importorskip("triton", minversion="3.9")
tl = triton.language
pytestmark = pytest.mark.filterwarnings("ignore:TRITON_DEFAULT_FP_FUSION")


@triton.jit
def matmul(a, b, c, m, n, k, TILE: tl.constexpr):
    rows = tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None]
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    total = tl.zeros((TILE, TILE), tl.float32)
    for start in range(0, k, 64):
        ks = start + tl.arange(0, 64)
        x = tl.load(a + rows * k + ks[None, :], (rows < m) & (ks[None, :] < k), 0)
        y = tl.load(b + ks[:, None] * n + columns, (ks[:, None] < k) & (columns < n), 0)
        total = tl.dot(x, y, total)
    tl.store(c + rows * n + columns, total, (rows < m) & (columns < n))


@functools.cache
def compiled(chip, tile, waves):
    signature = {"a": "*fp16", "b": "*fp16", "c": "*fp32", "m": "i32", "n": "i32", "k": "i32"}
    facts = {
        (n,): [["tt.divisibility", 16]] + [["tt.pointer_range", 32]] * (n < 3) for n in range(6)
    }
    source = triton.compiler.ASTSource(
        matmul, signature | {"TILE": "constexpr"}, {"TILE": tile}, facts
    )
    target = triton.backends.compiler.GPUTarget("hip", chip, 64)
    result = triton.compile(source, target, {"num_warps": waves, "num_stages": 2})
    return result.asm["amdgcn"], result.metadata.shared


def is_exact(chip, tile=128, waves=4, edit=str, **options):
    text, lds_bytes = compiled(chip, tile, waves)
    m, n, k = tile + 16, tile + 48, 208
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-4, 5, shape).astype(np.float16) for shape in ((m, k), (k, n)))
    c = np.zeros((m, n), np.float32)
    kernel = sim.parse(edit(text)).kernels["matmul"]
    options["dynamic_lds"] = lds_bytes
    run(kernel, (2, 2), 64 * waves, options, a=a, b=b, c=c, m=m, n=n, k=k, scratch=0, profile=0)
    return (c == a.astype(np.float32) @ b.astype(np.float32)).all()


def without_last(line):
    """Removes the last such line of the main loop."""

    def edit(text):
        header = re.search(r"^(\.LBB\w+):.*Loop Header", text, re.MULTILINE)
        end = re.search(rf"s_c?branch\w* {header[1]}\n", text[header.end() :]).end() + header.end()
        found = list(re.compile(line).finditer(text, header.end(), end))[-1]
        return text[: found.start()] + text[found.end() :]

    return edit


@pytest.mark.parametrize("chip", CHIPS)
def test_gemm_is_exact(chip):
    assert is_exact(chip)


@pytest.mark.parametrize("chip", ["gfx942", "gfx950"])
def test_gemm_on_eight_waves_is_exact(chip):
    assert is_exact(chip, 256, 8)


@pytest.mark.parametrize("chip", CHIPS)
def test_gemm_without_one_wait_is_wrong_and_reported(chip):
    edit = without_last(r"s_waitcnt vmcnt\(0\)")
    assert not is_exact(chip, edit=edit, sanitize=False)
    with pytest.raises(sim.SanitizerError) as caught:
        is_exact(chip, edit=edit)
    assert caught.value.findings[0].kind == ("race" if chip == "gfx950" else "missing-wait")


@pytest.mark.parametrize("chip", CHIPS)
def test_gemm_without_one_barrier_is_reported(chip):
    with pytest.raises(sim.SanitizerError, match="race"):
        is_exact(chip, edit=without_last("s_barrier"))


@pytest.mark.parametrize("chip", CHIPS)
def test_without_the_compilers_own_wait_states_there_is_a_hazard(chip):
    with pytest.raises(sim.SanitizerError, match="hazard"):
        is_exact(chip, edit=lambda text: re.sub(r"s_nop \d+", "", text))
