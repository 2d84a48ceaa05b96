"""Races in global memory between waves or workgroups are reported; legal look-alikes are not."""

import mmap
import tracemalloc

import numpy as np
import pytest
from sim_kit import CHIPS, kernels, run

from tilelang_mfma import sim
from tilelang_mfma.sim.sanitizer import global_races, overwrites

# The bodies of kernels of two waves. Each workgroup has 256 words of `g` and 128 of `out`.
RACY = {
    "write_write": "g[LANE] = t;",
    "write_read": "g[t] = t; fence(); out[t] = g[t ^ 64];",
    "read_write": "int x = g[t ^ 64]; fence(); g[t] = x;",
    "running_total": "int old = g[LANE]; g[LANE] = old + 1; out[t] = old;",
    "after_a_barrier": "g[t] = 1; sync(); g[LANE] = t;",
    "before_a_barrier": "g[LANE] = t; sync(); g[t] = 1;",
    "one_lane": "if (t == 70) g[3] = 1; fence(); out[t] = g[t];",
    "last_workgroup_only": "g[blockIdx.x == 2 ? LANE : t] = t;",
    "byte_in_a_word": "if (WAVE) ((u8*)g)[4 * LANE + 1] = 1; else g[LANE] = 0;",
    "upper_half_of_a_wide_store": "((vec<int, 4>*)g)[LANE] = {1, 2, 3, t};",
    "wide_stores_askew": "if (!LANE) *(vec<int, 4>*)(g + 3 * WAVE) = t;",
    "atomic_and_read": "atomicAdd(g + LANE, 1); fence(); out[t] = g[LANE];",
    "atomic_and_write": "if (WAVE) atomicAdd(g + LANE, 1); else g[LANE] = 0;",
    "buffer_store": "BUILTIN(raw_buffer_store_b32)(t, buffer(1024), 4 * LANE, 0, 0);",
    "flat_store": 'asm volatile("flat_store_dword %0, %1" :: "v"(g + LANE), "v"(t));',
    "scalar_load": r"""int x;
        asm volatile("s_load_dword %0, %1, 0\n s_waitcnt lgkmcnt(0)" : "=s"(x) : "s"(g) : "memory");
        g[t] = x;""",
    "direct_load": r"""
        asm volatile("s_mov_b32 m0, %0\n s_nop 0\n buffer_load_dword %1, %2, 0 offen lds"
            :: "s"(256 * WAVE), "v"(4 * LANE), "s"(buffer(1024)) : "memory");
        g[t] = t;""",
    "workgroups_overlap": "all[t + 64 * blockIdx.x] = t;",
    "workgroups_byte_in_a_word": "if (blockIdx.x) ((u8*)all)[4 * t + 1] = 1; else all[t] = 0;",
    "workgroups_beside_atomics": "atomicAdd(out, 1); if (t == 70) all[9] = blockIdx.x;",
    "another_workgroups_barrier": """
        if (!WAVE) g[LANE] = 1;
        if (WAVE && !blockIdx.x) {
            for (int i = 0; i < 3000; i++) asm volatile("s_nop 0" ::: "memory");
            out[t] = g[LANE];
        }
        sync();""",
}
LEGAL = {
    "shared_reads": "g[128 + t] = g[LANE];",
    "own_elements": "g[t] += 1; fence(); out[t] = g[t];",
    "within_a_wave": "g[t] = t; fence(); out[t] = g[t ^ 1];",
    "barrier_between": "g[t] = t; sync(); int x = g[t ^ 64]; sync(); g[t] = x;",
    "barrier_with_no_wait": 'g[t] = t; asm volatile("s_barrier" ::: "memory"); out[t] = g[t ^ 64];',
    "writer_ends_early": "if (WAVE) { g[LANE] = t; return; } sync(); out[t] = g[t];",
    "replicated_writes": "((vec<int, 4>*)g)[LANE] = LANE;",
    "replica_reads_its_own_copy": "g[LANE] = LANE; fence(); out[t] = g[63 - LANE];",
    "neighbouring_bytes": "((u8*)g)[2 * LANE + WAVE] = t;",
    "atomics": "atomicAdd(g, 1); atomicMax(g, t); sync(); out[t] = g[0];",
    "compare_and_swap_loop": "atomicMax((float*)g + LANE, (float)t);",
    "atomic_flag": """
        if (WAVE) __hip_atomic_store(g, 1, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
        else while (!__hip_atomic_load(g, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT));""",
    "dropped_stores": "BUILTIN(raw_buffer_store_b32)(t, buffer(128), t < 32 ? 4 * t : 128, 0, 0);",
    "workgroups_that_agree": "all[t] = t;",
    "workgroups_that_agree_at_last": "all[t] = blockIdx.x; fence(); all[t] = t;",
    "workgroups_bytes_side_by_side": "((u8*)all)[4 * t + blockIdx.x] = blockIdx.x;",
    "workgroups_atomics": "atomicAdd(all + t, blockIdx.x); g[128 + t] = blockIdx.x;",
    "workgroups_that_take_turns": """
        while (__hip_atomic_load(all + 200, __ATOMIC_ACQUIRE, __HIP_MEMORY_SCOPE_AGENT)
            != blockIdx.x);
        all[t] += blockIdx.x + 1; __threadfence(); sync();
        if (!t) atomicAdd(all + 200, 1);""",
    "released_one_by_one": """
        g[t] = t;
        if (WAVE && !blockIdx.x) for (int i = 0; i < 3000; i++) asm volatile("s_nop 0");
        sync(); out[t] = g[t ^ 64];""",
}
SOURCE = "".join(
    f"""KERNEL {name}(int* g, int* out) {{
        extern __shared__ int lds[]; int t = threadIdx.x;
        int* all = g; g += 256 * blockIdx.x; out += 128 * blockIdx.x;
        auto sync = [] {{ __syncthreads(); }};
        auto fence = [] {{ asm volatile("" ::: "memory"); }};
        auto buffer = [&](int size) {{ return BUILTIN(make_buffer_rsrc)(g, 0, size, 0x27000); }};
        {body} }}"""
    for name, body in (RACY | LEGAL).items()
)
SOURCE += """
KERNEL shift(u8* source, u8* target, long at) {
    target[at + threadIdx.x] = source[at + threadIdx.x];
}
KERNEL scatter(int* target, const int* places) {
    int number = blockIdx.y * gridDim.x + blockIdx.x;
    target[128 * places[number] + threadIdx.x] = number;
}
KERNEL stream(int* total, const int* x, int iterations) {
    int t = threadIdx.x, sum = total[t];
    _Pragma("nounroll") for (int i = 0; i < iterations; i++) sum += x[i * 1024 + t];
    total[t ^ 64] = sum;
}"""


def launch(name, chip="gfx942", **options):
    tensors = {"g": np.zeros(3 * 256, np.int32), "out": np.zeros(3 * 128, np.int32)}
    run(kernels(SOURCE, chip)[name], 3, 128, {"dynamic_lds": 512, **options}, **tensors)


def race_in(function, *args, **kwargs):
    with pytest.raises(sim.SanitizerError) as caught:
        function(*args, **kwargs)
    (finding,) = caught.value.findings
    assert finding.kind == "race"
    return finding


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("name", RACY)
def test_a_race_is_reported(name, chip):
    assert race_in(launch, name, chip).buffer == "g"
    launch(name, chip, sanitize=False)


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("name", LEGAL)
def test_a_look_alike_passes(name, chip):
    launch(name, chip)


def test_the_finding_names_the_byte_and_both_accesses():
    finding = race_in(launch, "one_lane")
    assert (finding.workgroup, finding.wave) == ((2, 0, 0), 0)
    assert finding.instruction.mnemonic == "global_load_dword"
    assert f"it reads byte {4 * (512 + 3)} of g in global memory" in finding.detail
    assert "wave 1 writes it at `global_store_dword" in finding.detail


def test_an_overwrite_names_both_workgroups_in_any_batch():
    def scatter(places, **options):
        target, kernel = np.zeros(200 * 128, np.int32), kernels(SOURCE, "gfx942")["scatter"]
        run(kernel, (100, 2), 128, options, target=target, places=places)

    places = np.arange(200, dtype=np.int32)
    scatter(places)
    places[199] = 3
    for options in ({}, {"sanitize": False, "overwrites": True}):
        finding = race_in(scatter, places, **options)
        assert (finding.workgroup, finding.wave, finding.buffer) == ((99, 1, 0), 0, "target")
        assert f"byte {3 * 128 * 4} of target" in finding.detail
        assert "workgroup (3, 0, 0) leaves another value there at `global_store" in finding.detail
    scatter(places, workgroups=[3, 3, 4])


def test_a_full_log_of_stores_is_examined_and_accuses_no_unfinished_workgroup(monkeypatch):
    monkeypatch.setattr(overwrites, "_LOGGED_LANES", 100)
    launch("workgroups_that_agree_at_last")
    monkeypatch.setattr(overwrites, "_LOGGED_LANES", 64 * 128)
    places, target = np.arange(300, dtype=np.int32), np.zeros(300 * 128, np.int32)
    places[1] = 0
    race_in(run, kernels(SOURCE, "gfx942")["scatter"], 300, 128, target=target, places=places)
    assert not target[-128:].any(), "the run stopped early"


def test_tensors_may_overlap_and_exceed_four_gibibytes():
    data = np.frombuffer(mmap.mmap(-1, 5 << 30, flags=mmap.MAP_PRIVATE), np.uint8)
    shift, at = kernels(SOURCE, "gfx942")["shift"], 1 << 32
    run(shift, 1, 128, source=data, target=data, at=at)
    finding = race_in(run, shift, 1, 128, source=data, target=data[1:], at=at)
    assert f"reads byte {at + 64} of source" in finding.detail
    assert "wave 0 writes it through target" in finding.detail


def test_a_long_stream_of_reads_neither_fills_memory_nor_hides_a_race(monkeypatch):
    monkeypatch.setattr(global_races, "_LOGGED_LANES", 1 << 14)
    stream, iterations = kernels(SOURCE, "gfx942")["stream"], 2000
    args = {"total": np.zeros(1024, np.int32), "x": np.zeros(iterations * 1024, np.int32)}
    tracemalloc.start()
    try:
        finding = race_in(run, stream, 1, 1024, **args, iterations=iterations)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert finding.buffer == "total"
    assert peak < args["x"].nbytes
