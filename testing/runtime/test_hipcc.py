"""Builds with a real hipcc. `docs/running.md` says how to get one; without it these skip."""

import re
from pathlib import Path

import pytest
import tilelang
import tilelang.language as T
import torch
from runtime_kernels import hip, matmul, scaled_on_one_side
from tilelang.jit.adapter.libgen import LibraryGenerator

from tilelang_mfma import toolchain
from tilelang_mfma.runtime import executable_of, targets
from tilelang_mfma.toolchain.wait_states import padded

pytestmark = pytest.mark.skipif(not toolchain.find_hipcc(), reason="needs hipcc")


@pytest.fixture(autouse=True)
def _chosen(monkeypatch):
    monkeypatch.setenv("TILELANG_MFMA_COMPILER", "hipcc")


def test_a_kernel_that_prints_and_loads_straight_into_lds_has_its_wait_states():
    source = tilelang.lower(matmul(K=256, block_K=64), target=hip("gfx950")).kernel_source
    source += 'extern "C" __global__ void show(int value) { printf("%d", value); }'
    built = toolchain.build_for_gpu(source, "gfx950")
    assert re.search(r"buffer_load_\w+ .* lds", built.assembly)
    assert "hidden_hostcall_buffer" in built.assembly
    assert padded(built.assembly) == built.assembly
    assert (built.code_object[:4], built.code_object[8]) == (b"\x7fELF", 3)


def test_a_scale_that_all_lanes_share_is_in_a_vgpr():
    if not toolchain.require_hipcc().builds_mx_scales:
        pytest.skip("this hipcc is refused MX scales")
    options = {"target": hip("gfx950"), "execution_backend": "simulator"}
    kernel = tilelang.compile(scaled_on_one_side(), [3], **options)
    found = re.findall(
        r"v_mfma_scale_.*, (\w+), (\w+) op_sel", executable_of(kernel).build.assembly
    )
    assert {register[0] for pair in found for register in pair} == {"v"}
    ones = torch.ones(32, 256).to(torch.float8_e4m3fn)
    assert kernel(ones, ones, torch.full((32, 8), 128, dtype=torch.uint8)).eq(512).all()


def test_the_cython_library_holds_our_code_object_and_launches_it_cooperatively(monkeypatch):
    @T.prim_func
    def main(A: T.Tensor((128,), "float16"), value: T.float16):
        with T.Kernel(2, threads=64) as block:
            A[block * 64 + T.get_thread_binding()] = value
            T.sync_grid()
            A[127 - block * 64 - T.get_thread_binding()] += 1

    class BuiltError(Exception):
        """Loading the library would need a GPU."""

    def stop(generator):
        raise BuiltError(generator.lib_code, Path(generator.libpath).read_bytes())

    monkeypatch.setattr(targets, "local_chips", lambda: ("gfx942",))
    monkeypatch.setattr(LibraryGenerator, "load_lib", stop)
    with pytest.raises(BuiltError) as caught:
        tilelang.compile(main, target=hip(), execution_backend="cython")
    source, library = caught.value.args
    assert toolchain.build_with_hipcc(source, "gfx942", []).code_object in library
    assert b"hipLaunchCooperativeKernel" in library
