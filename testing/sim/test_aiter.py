"""The way from a wheel's code objects to the simulator, with a stand-in wheel of our own kernel.

`python -m benchmarks.aiter --explain` finds these faults in AITER's own kernels. Each breaks a rule
of the ISA or of LLVM. Why the chips forgive it is our inference from the code.

- fp4 160×256, 192×256 and 224×256, `race`: LDS reads are not waited for before the barrier after
  which another wave prefetches into that buffer. The prefetch comes from global memory, hundreds of
  clocks after the reads were queued.
- MLA decode, `race`: `lgkmcnt(8)` leaves the last four LDS writes unretired at the barrier after
  which other waves read them. The writes were queued well before any of those reads.
- Causal attention on gfx950, `race`: no barrier parts a workgroup's two blocks of queries, so the
  second's Q is loaded over V tiles that a slower wave may still load or read. A wave first finishes
  its own MFMAs and waits for its stores, and no other lags that far.
- Attention on gfx942, `mfma-hazard`: a 32×32 result is read after 4 to 10 wait states, not 11.
  Register n is never read before 4 + ⌊n/2⌋, which fits a result that arrives two registers a pass.
  The ISA promises only the whole.
- Attention on gfx950, `hazard`: one lane swap's result feeds another after one instruction, not
  two. That instruction is a swap too, which probably takes two issue slots.
- Attention, `soffset-range`: K and V advance by `soffset`, and loads past their end rely on the
  range check. gfx950 is known to count `soffset`, though the ISA says otherwise. gfx942 probably
  does too.
- fp4 without preshuffling, `hazard`: a conversion overwrites the first register of the wide store
  just before it. The ISA excuses a store with an SGPR offset, and the fault seen on gfx950 was in
  the second register.
- fp4 without preshuffling, `global-out-of-bounds`: it stores whole tiles, past the output's end
  unless M is a multiple of 256. No chip forgives that. AITER's tuned table never picks the kernel,
  and our case has M = 256.
- Attention backward, `mfma-hazard`: one wait state is missing, on gfx942 before a move overwrites
  an MFMA's result, and on gfx950 with 16-bit atomics between a lane swap and an MFMA that reads it.
- Causal attention backward, `race`: a wave writes LDS that another is not known to have read. On
  gfx942, `lgkmcnt(4)` leaves the read unretired at the barrier between the two.
- int8 with 128 rows, `hazard`: a DPP multiply reads the result of the instruction before it. That
  is its second operand, which does not cross lanes.
- int8 192×128, `race`: a wave reads LDS before another's direct load is known to have landed.
"""

import shutil
import subprocess
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch

from benchmarks import aiter
from benchmarks.aiter import __main__ as command
from benchmarks.aiter import backward, calls, code_objects, wheel
from benchmarks.aiter.cases import Case
from compatibility import download
from tilelang_mfma import sim, toolchain

needs_llvm = pytest.mark.skipif(not shutil.which("llvm-objdump-22"), reason="needs llvm-22")
SOURCE = """struct alignas(16) Pointer { int* to; };
struct alignas(16) Number { int is; };
extern "C" __global__ void k(Pointer data, Number times) {
    __shared__ int shared[64];
    int t = threadIdx.x;
    for (int i = 0; i < times.is; i++) {
        shared[t] = data.to[t];
        __syncthreads();
        if (t % 2) data.to[t] += shared[63 - t];
    }
}"""
KERNELS = """tile_m,tile_n,splitK,bpreshuffle,knl_name,co_name
256,256,1,1,square,k.co
32,128,0,1,flat,k.co
"""
BF16_KERNELS = "knl_name,knl_file,tileM,tileN\nlow,k.co,48,64\n"
START = np.arange(64, dtype=np.int32)
CALL = aiter.Call(
    "gfx950/f4gemm/k.co", (1, 1, 1), 64, (calls.Buffer("X", 256, START.tobytes()), 3), macs=0
)
ANSWER = START + 3 * START[::-1] * (START % 2)


@pytest.fixture(autouse=True)
def downloads(tmp_path, monkeypatch):
    """Puts the stand-in where pip would leave the wheel, and lists pip's runs."""
    runs = []

    def pip(scratch, *arguments):
        runs.append(arguments)
        with zipfile.ZipFile(Path(scratch, "stand_in.whl"), "w") as archive:
            folder = "aiter_meta/hsa/gfx950/f4gemm"
            archive.writestr(f"{folder}/k.co", toolchain.build(SOURCE, "gfx950").code_object)
            archive.writestr(f"{folder}/f4gemm_bf16_per1x32Fp4.csv", KERNELS)
            archive.writestr("aiter_meta/hsa/gfx942/i8gemm/i8gemm_bf16_perTokenI8.csv", KERNELS)
            archive.writestr("aiter_meta/hsa/gfx942/bf16gemm/bf16gemm_outf32.csv", BF16_KERNELS)
            table = "M,N,K,splitK,kernelName\n64,512,1024,1,square\n"
            archive.writestr("aiter/configs/a4w4_blockscale_tuned_gemm.csv", table)
            archive.writestr("aiter/__init__.py", "")
        return subprocess.CompletedProcess(arguments, 0, "")

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(download, "_pip", pip)
    yield runs
    wheel.kernel_list.cache_clear()
    calls._with_struct.cache_clear()


def test_the_pinned_wheel_is_fetched_once_and_its_python_is_left_out(downloads, tmp_path):
    assert aiter.fp4_kernels() == ["square", "flat"]
    assert aiter.fp4_table().exists()
    assert [arguments[-1] for arguments in downloads] == [f"amd-aiter=={wheel.VERSION}"]
    assert not list(tmp_path.rglob("*.py"))


def test_a_failed_download_is_explained(monkeypatch, capsys):
    monkeypatch.setattr(download, "_pip", lambda *_: subprocess.CompletedProcess((), 1, "offline"))
    with pytest.raises(SystemExit):
        command.main([])
    assert "offline" in capsys.readouterr().err


@needs_llvm
def test_a_code_object_runs_as_its_assembly_does():
    tensors = CALL.allocate()
    run = CALL.launch(tensors)
    np.testing.assert_array_equal(tensors["X"].view(np.int32), ANSWER)
    (compiled,) = sim.parse(toolchain.build(SOURCE, "gfx950").assembly).kernels.values()
    assert run.kernel.resources.lds_bytes == compiled.resources.lds_bytes
    assert run.kernel.resources.vgprs >= compiled.resources.vgprs
    assert len(CALL.sample([0]).trace[0]) == run.instructions


@needs_llvm
def test_disassembly_is_kept_for_a_machine_that_loses_the_tools(monkeypatch):
    text = CALL.assembly
    monkeypatch.setenv("PATH", "")
    assert CALL.assembly == text


def test_missing_tools_are_named(monkeypatch):
    path = wheel.kernel_file(CALL.code_object)
    monkeypatch.setenv("PATH", "")
    with pytest.raises(aiter.DisassemblyError, match="apt-get install llvm-22"):
        code_objects.load(path)


@needs_llvm
def test_a_file_that_is_no_code_object_is_refused():
    with pytest.raises(aiter.DisassemblyError, match="must be an AMD code object"):
        code_objects.load(aiter.fp4_table())


@needs_llvm
@pytest.mark.parametrize(("slip", "status", "word"), [(0, 0, "matches"), (1, 1, "DIFFERS")])
def test_the_command_fails_on_a_mismatch(slip, status, word, monkeypatch, capsys):
    def result(tensors):
        return torch.from_numpy(tensors["X"].view(np.int32))

    case = Case(CALL, {}, result, torch.from_numpy(ANSWER + slip))
    monkeypatch.setattr(command, "cases", lambda: [("ours", lambda: case)])
    assert command.main([]) == status
    assert f"| ours | {word} |" in capsys.readouterr().out


def test_grids_are_the_hosts():
    assert aiter.fp4_gemm("square", 257, 512, 1280, log2_split=2).grid == (2, 2, 3)
    assert aiter.fp4_gemm("flat", 33, 512, 1280, log2_split=2).grid == (4, 2, 1)
    assert aiter.tuned_fp4_gemm(64, 512, 1024).grid == (2, 1, 2)
    assert aiter.attention("gfx942", 2, 8, 4, 1025, 1025, causal=False).grid == (5, 8, 2)
    assert aiter.attention("gfx950", 2, 8, 4, 1025, 1025, causal=True).grid == (3, 8, 2)
    assert aiter.int8_gemm("flat", 33, 256, 1024, splits=6).grid == (2 * 4, 2, 1)
    tile = aiter.bf16_tile("gfx942", "low")
    assert aiter.bf16_gemm("gfx942", tile, 80, 256, 640, splits=5).grid == (4, 2, 5)


@pytest.mark.parametrize(
    ("arch", "causal", "atomics", "grids"),
    [
        ("gfx942", False, 16, [(7, 8, 2)]),
        ("gfx942", True, 32, [(4, 8, 2)]),
        ("gfx950", False, 32, [(5, 8, 2)]),
        ("gfx950", True, 16, [(3, 8, 2), (20, 8, 2)]),
    ],
)
def test_attention_backward_launches_what_the_host_does(arch, causal, atomics, grids):
    launches = aiter.attention_backward(arch, 2, 8, 4, 1280, 1280, causal, atomics=atomics)
    assert [call.grid for call in launches] == grids
    counted = backward.published_flops(2, 8, 1280, 1280, causal)
    assert counted <= 2 * sum(call.macs for call in launches) <= counted * (1.2 if causal else 1)


def test_only_32_bit_sums_are_converted_by_a_compiled_kernel():
    assert [step[1:] for step in backward.compiled_steps(1, 1, 1, atomics=16)] == [(512, 4)]
    assert [step[1:] for step in backward.compiled_steps(1, 1, 1)] == [(512, 4), (512, 256)]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: aiter.fp4_gemm("round", 1, 1, 256), r"fp4_kernels\(\)"),
        (lambda: aiter.fp4_gemm("flat", 0, 1, 256), "m is 0"),
        (lambda: aiter.fp4_gemm("square", 1, 1, 256, log2_split=9), "log2_split is 9"),
        (lambda: aiter.tuned_fp4_gemm(1, 2, 3), "has not tuned 1×2×3"),
        (lambda: aiter.attention("gfx90a", 1, 8, 8, 64, 64, False), "use gfx942 or gfx950"),
        (lambda: aiter.attention("gfx950", 1, 8, 3, 64, 64, False), "multiple of kv_heads=3"),
        (lambda: aiter.attention("gfx950", 1, 8, 8, 64, 64, False, rounding="rtz"), "rtne"),
        (lambda: aiter.mla_decode("gfx950", 1, 64, page_size=3), "power of two"),
        (lambda: aiter.attention_backward("gfx942", 1, 8, 8, 64, 128, False), "same multiple"),
        (lambda: aiter.attention_backward("gfx950", 1, 8, 8, 65, 64, True), "keys is 64"),
        (lambda: backward.compiled_steps(1, 8, 64, atomics=8), "pass 16 or 32"),
        (lambda: aiter.int8_gemm("round", 1, 128, 128), r"int8_kernels\(\)"),
        (lambda: aiter.int8_gemm("flat", 1, 128, 64), "pad them"),
        (lambda: aiter.bf16_tile("gfx942", "high"), "GEMMs are low"),
    ],
)
def test_a_bad_call_is_explained(make, message):
    with pytest.raises(ValueError, match=message):
        make()
