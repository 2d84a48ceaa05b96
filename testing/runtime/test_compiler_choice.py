"""Which compiler builds a kernel for a GPU. ROCm is a script that hands the work to zig."""

import re
import shlex
from pathlib import Path

import pytest
import tilelang
import tilelang.language as T
from gemm_kit import matmul
from runtime_kernels import add_constant, hip, scaled_on_one_side
from tilelang.contrib import rocm as tilelangs

from examples import mxfp4
from tilelang_mfma import toolchain
from tilelang_mfma.runtime import executable_of, targets
from tilelang_mfma.toolchain import builds, compilers
from tilelang_mfma.tools import doctor

CHOICE = "TILELANG_MFMA_COMPILER"
LOSES_SELECTORS = r"s/ op_sel:\[[01,]*\]//"
SCALE_IN_SGPR = r"/^probe:/,$b; /v_mfma_scale/s/\], v[0-9]*, /], s4, /"


class Rocm:
    """With HIP 6.4's headers, as Debian's is. `fault` is what `sed` does to its assembly."""

    def __init__(self, root, fault):
        self.root, self._log = root, root / "log"
        (root / "bin").mkdir(parents=True)
        zig = compilers.find_zig()
        prelude = Path(compilers.__file__).with_name("include")
        clang = shlex.join([str(zig.path), "clang", "-isystem", str(prelude), *zig._flags])
        self._script(
            "hipcc",
            f"""[ "$1" = --version ] && echo "HIP version: 6.4.43484" &&
                echo "InstalledDir: $(dirname "$0")" && exit
            echo "$@"
            for word; do [[ $word = *.hip ]] && cat "$word"; done
            [[ $* = *--cuda-host-only* ]] && exit 1
            sed -i '/cooperative_groups/d; /^#ifdef _WIN32/,$d' "${{@: -1}}"  # And the host code.
            {clang} "$@" && sed -i -e '/simulator printf/d' -e {shlex.quote(fault)} "${{@: -2:1}}"
            """,
        )
        self._script("clang-offload-bundler", "")
        for tool in ("clang", "ld.lld"):
            self._script(
                tool,
                f"""for word; do [[ $word = *.s ]] && cat "$word"; done
                exec {shlex.quote(str(zig.path))} {tool} "$@"
                """,
            )
        self._log.touch()

    def _script(self, name, body):
        log = f'[ "$1" = --version ] || exec >> {shlex.quote(str(self._log))}'
        (self.root / "bin" / name).write_text(f"#!/bin/bash\n{log}\n{body}")
        (self.root / "bin" / name).chmod(0o755)

    @property
    def given(self):
        """The arguments and the source of every compilation, and all that was assembled."""
        return self._log.read_text()


@pytest.fixture
def rocm(request, tmp_path, monkeypatch):
    found = Rocm(tmp_path / "a rocm", getattr(request, "param", ""))
    monkeypatch.setenv("ROCM_PATH", str(found.root))
    monkeypatch.setenv("TILELANG_DISABLE_CACHE", "1")
    monkeypatch.delenv(CHOICE, raising=False)
    monkeypatch.setattr(targets, "local_chips", lambda: ("gfx942", "gfx950", "gfx1100"))
    return found


def calling(function):
    @T.prim_func
    def main(A: T.Tensor((64,), "float32")):
        with T.Kernel(1, threads=64):
            A[T.get_thread_binding()] = 1
            function(A)

    return main


def compile_for_cython(function, chip="gfx942"):
    with pytest.raises(toolchain.CompileError, match="status 1"):  # The script has no host code.
        tilelang.compile(function, target=hip(chip), execution_backend="cython")


def test_the_bundled_compiler_is_the_default_beside_rocm(rocm):
    kernel = tilelang.compile(add_constant(1), target=hip())
    assert (kernel.execution_backend, toolchain.find_compiler().name) == ("tvm_ffi", "zig")
    tilelang.compile(calling(lambda A: T.print(A[0])), execution_backend="simulator")
    assert not rocm.given


@pytest.mark.parametrize(
    ("function", "chip", "sign"),
    [
        (lambda A: T.print(A[0]), "gfx942", "debug_print"),
        (lambda A: None, "gfx1100", "--offload-arch=gfx1100"),
    ],
)
def test_hipcc_builds_what_needs_rocm(rocm, function, chip, sign):
    tilelang.compile(calling(function), target=hip(chip))
    assert sign in rocm.given
    assert ".amdhsa_code_object_version 5" in rocm.given
    assert "prelude.h" not in rocm.given


@pytest.mark.parametrize(
    ("tile", "bounds"),
    [((128, 128, 64), "__launch_bounds__(256, 2)"), ((256, 256, 32), "__launch_bounds__(256)")],
)
def test_hipcc_is_limited_to_256_registers_where_those_are_enough(rocm, monkeypatch, tile, bounds):
    monkeypatch.setenv(CHOICE, "hipcc")
    tilelang.compile(matmul(tile, (256, 256, 512), stages=2), target=hip())
    assert rocm.given.count(bounds) == rocm.given.count("__launch_bounds__") > 0


@pytest.mark.parametrize("backend", ["tvm_ffi", "cython"])
def test_what_hipcc_assembles_has_been_padded(rocm, monkeypatch, backend):
    monkeypatch.setenv(CHOICE, "hipcc")
    monkeypatch.setattr(
        builds, "padded", lambda text: text.replace("s_endpgm", "s_nop 9\ns_endpgm")
    )
    if backend == "cython":
        compile_for_cython(add_constant(1))
    else:
        tilelang.compile(add_constant(1), target=hip())
    assert rocm.given.count("s_nop 9\ns_endpgm") == rocm.given.count("s_endpgm") == 1


def test_a_hipcc_that_keeps_mx_scales_builds_them_whatever_its_headers(rocm, monkeypatch):
    monkeypatch.setenv(CHOICE, "hipcc")
    tilelang.compile(mxfp4.mxfp4(128, 128, 256), target=hip("gfx950"))
    assert re.search(r"v_mfma_scale.* op_sel:\[1,1,0\]", rocm.given)


@pytest.mark.parametrize("rocm", [LOSES_SELECTORS], indirect=True)
@pytest.mark.parametrize("backend", ["tvm_ffi", "cython"])
def test_a_hipcc_that_loses_byte_selectors_is_refused_mx_scales(rocm, monkeypatch, backend):
    monkeypatch.setenv(CHOICE, "hipcc")
    with pytest.raises(ValueError, match=r"miscompiles MX scales.* ROCm 7"):
        tilelang.compile(mxfp4.mxfp4(64, 64, 256), target=hip("gfx950"), execution_backend=backend)
    tilelang.compile(add_constant(1), target=hip("gfx950"))


@pytest.mark.parametrize("rocm", [SCALE_IN_SGPR], indirect=True)
def test_a_scale_in_an_sgpr_never_reaches_the_chip(rocm, monkeypatch):
    monkeypatch.setenv(CHOICE, "hipcc")
    with pytest.raises(ValueError, match="MX scale in an SGPR"):
        tilelang.compile(scaled_on_one_side(), target=hip("gfx950"))
    assert "vgpr_scales.h" in rocm.given


@pytest.mark.parametrize("choice", ["", "hipcc"])
@pytest.mark.parametrize("backend", ["auto", "simulator"])
def test_a_grid_barrier_is_refused_a_plain_launch(rocm, monkeypatch, choice, backend):
    monkeypatch.setenv(CHOICE, choice)
    function = calling(lambda A: T.evaluate(T.sync_grid()))
    with pytest.raises(ValueError, match=r"T\.sync_grid needs a cooperative launch.*'cython'"):
        tilelang.compile(function, target=hip(), execution_backend=backend)


def test_the_cython_backend_launches_cooperatively_only_for_a_grid_barrier(rocm):
    @T.prim_func
    def both(A: T.Tensor((64,), "float32")):
        with T.Kernel(2, threads=64, name="waits"):
            T.sync_grid()
            A[T.get_thread_binding()] = 1
        with T.Kernel(1, threads=64, name="plain"):
            A[T.get_thread_binding()] = 2

    compile_for_cython(both)
    assert re.search(r"launch_cooperatively\(waits\w*, dim3\(2, 1, 1\), .*, A\)", rocm.given)
    assert set(re.findall(r"(waits|plain)\w*<<<", rocm.given)) == {"plain"}


def test_findings_in_hipccs_code_have_source_lines(rocm, monkeypatch):
    monkeypatch.setenv(CHOICE, "hipcc")
    kernel = tilelang.compile(add_constant(1), target=hip(), execution_backend="simulator")
    assert any("runtime_kernels.py:" in at for at in executable_of(kernel).source_lines().values())


def test_replacing_hipcc_changes_the_key_of_kernels_that_may_need_it(rocm):
    before = toolchain.stamp()
    with (rocm.root / "bin/hipcc").open("a") as file:
        file.write("# A later release.")
    assert toolchain.stamp() != before


@pytest.mark.parametrize(
    ("rocm", "said"),
    [("", "builds T.print and MX scales"), (LOSES_SELECTORS, "MX scales need ROCm 7")],
    indirect=["rocm"],
)
def test_doctor_says_what_hipcc_can_build(rocm, said):
    assert said in doctor._hipcc()


def test_tilelang_and_we_find_the_same_hipcc_in_rocm_home(rocm, monkeypatch):
    monkeypatch.delenv("ROCM_PATH")
    monkeypatch.setenv("ROCM_HOME", str(rocm.root))
    monkeypatch.setenv(CHOICE, "hipcc")
    assert str(toolchain.find_compiler().path) == tilelangs.find_hipcc()


def test_the_cython_backend_gets_bounds_and_every_argument(rocm):
    @T.prim_func
    def scaled(
        A: T.Tensor((64,), "float16"), B: T.Tensor((64,), "float16"), flag: T.bool, n: T.int8
    ):
        with T.Kernel(1, threads=64):
            for i in T.Parallel(64):
                B[i] = T.if_then_else(flag, A[i], T.cast(n, "float16"))

    compile_for_cython(scaled)
    assert "__launch_bounds__(64, 2) scaled" in rocm.given
    assert ">>>(A, B, flag, n);" in rocm.given
