"""Each instruction is traced to the user's line, and findings name it."""

import linecache
import re
import runpy
from dataclasses import replace

import pytest
import tilelang
import tilelang.language as T
import torch
from runtime_kernels import hip, matmul

from tilelang_mfma import sim
from tilelang_mfma.runtime import executable_of

RACY = """\
import tilelang.language as T

@T.macro
def post(board, thread):
    board[thread % 64] = thread

@T.prim_func
def racy(Out: T.Tensor((128,), "int32")):
    with T.Kernel(1, threads=128):
        board = T.alloc_shared((64,), "int32")
        post(board, T.get_thread_binding())
        Out[T.get_thread_binding()] = board[1]
"""


def compiled(function, chip="gfx942", **options):
    return tilelang.compile(function, target=hip(chip), execution_backend="simulator", **options)


def written(path, text):
    path.write_text(text, encoding="utf-8")
    return runpy.run_path(str(path))["racy"]


def statements(kernel, pattern):
    """The start of each statement of the user's that has instructions like this."""
    executable = executable_of(kernel)
    (code,) = executable.program.kernels.values()
    matching = (i for i in code.instructions if re.match(pattern, i.mnemonic))
    places = {executable.source_lines()[i.line].rpartition(":") for i in matching}
    return {linecache.getline(file, int(line)).strip()[:8] for file, _, line in places}


@pytest.mark.parametrize("chip", ["gfx942", "gfx950"])
def test_a_scheduled_loops_instructions_belong_to_its_copies_and_its_gemm(chip):
    kernel = compiled(matmul(256, 256, 1024, 128, 128, 64, threads=256), chip)
    assert "#line" not in kernel.get_kernel_source()
    assert statements(kernel, "buffer_load|ds_write") == {"T.copy(A", "T.copy(B"}
    assert statements(kernel, "ds_read|v_mfma") == {"T.gemm(a"}
    assert statements(kernel, "global_store") == {"T.copy(c"}


def test_tilelangs_own_macros_belong_to_their_caller():
    @tilelang.jit(target=hip(), execution_backend="simulator")
    def totals():
        @T.prim_func
        def totals(A: T.Tensor((4, 64), "float32"), B: T.Tensor((4,), "float32")):
            with T.Kernel(1, threads=64):
                a, b = T.alloc_fragment((4, 64), "float32"), T.alloc_fragment((4,), "float32")
                T.copy(A, a)
                T.reduce_max(a, b)
                T.copy(b, B)

        return totals

    kernel = totals()
    assert statements(kernel, "global_load") == {"T.copy(A"}
    assert statements(kernel, "v_max") == {"T.reduce"}
    assert statements(kernel, "global_store") == {"T.copy(b"}


def test_a_race_names_both_lines_as_they_are_now_whatever_the_path(tmp_path):
    kernels = []  # Kept alive, so that the cache in memory has them.
    for shift, name in enumerate(["racy.py", 'a "b" \\n é 日本:3.py']):
        path = tmp_path / name
        kernels.append(compiled(written(path, "\n" * shift + RACY)))
        with pytest.raises(sim.SanitizerError) as called:
            kernels[-1](torch.zeros(128, dtype=torch.int32))
        with pytest.raises(sim.SanitizerError) as sampled:
            executable_of(kernels[-1]).launches()[0].sample()
        for error in (called.value, sampled.value):
            assert error.findings[0].source == f"{path}:{5 + shift}"
            assert str(error.findings[0]).count(f"from {path}:{5 + shift}") == 2
            assert str(error.findings[0]) in str(error)


def test_other_errors_name_the_line_too():
    launch = executable_of(compiled(matmul(K=4096))).launches()[0]
    with pytest.raises(sim.InstructionLimitExceeded, match=r"from \S+runtime_kernels.py:\d+"):
        launch.sample(instruction_limit=1)


def test_directives_that_the_user_asks_for_are_never_stale(tmp_path):
    for shift in range(2):
        function = written(tmp_path / f"{shift}.py", "\n" * shift + RACY)
        kernel = compiled(function, pass_configs={"tl.emit_line_directives": True})
        assert f'#line {5 + shift} "{tmp_path}/{shift}.py"' in kernel.get_kernel_source()
    assert f"{tmp_path}/1.py:6" in executable_of(kernel).source_lines().values()


def test_a_finding_is_raised_where_lines_cannot_be_had(tmp_path, monkeypatch):
    kernel = compiled(written(tmp_path / "racy.py", RACY.replace("[1]", "[2]")))
    monkeypatch.setenv("TILELANG_MFMA_COMPILE_SECONDS", "1e-9")
    with pytest.raises(sim.SanitizerError, match="race") as raised:
        kernel(torch.zeros(128, dtype=torch.int32))
    assert raised.value.findings[0].source == ""
    assert not executable_of(kernel).source_lines()


def test_a_run_with_no_finding_looks_for_no_lines():
    launch = executable_of(compiled(matmul())).launches()[0]
    assert replace(launch, source_lines=pytest.fail).sample().workgroups == 1
