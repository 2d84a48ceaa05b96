"""The toolchain pads every hazard, and the sanitizer's own table agrees that there was one."""

import itertools
import re
from pathlib import Path

import numpy as np
import pytest
from gemm_kit import CHIPS, assembly_of, check_matmul

from benchmarks import hazards as command
from tilelang_mfma import sim, toolchain
from tilelang_mfma.intrinsics.catalogue import INSTRUCTIONS, MIXED
from tilelang_mfma.toolchain.wait_states import MARK, padded

ADDED = re.compile(rf"s_nop (\d+) {MARK}")
LOAD = "buffer_load_dword v0, s[4:7], 0 offen lds"
DEEP = "v_mfma_f32_16x16x32_f16 v[0:3], v[8:11], v[12:15], v[0:3]"
SHALLOW = "v_mfma_f32_16x16x16_f16 v[0:3], v[8:9], v[12:13], v[0:3]"
WIDE = "v_mfma_f32_32x32x64_f8f6f4 v[0:15], v[16:23], v[24:31], v[0:15]"
STORE = "buffer_store_dwordx4 v[0:3], v4, s[0:3], {} offen|v_mov_b32_e32 v1, 0"
METADATA = """
\t.section .rodata
\t.amdhsa_kernel k
\t.end_amdhsa_kernel
\t.amdgpu_metadata
  - .symbol: k.kd
    .vgpr_count: 32
    .sgpr_count: 32
    .private_segment_fixed_size: 0
    .group_segment_fixed_size: 0
    .max_flat_workgroup_size: 64
"""


def listing(chip, lines):
    """A file whose kernel has these lines, which `|` parts."""
    head = f'.amdgcn_target "amdgcn-amd-amdhsa--{chip}"|.type k,@function|k:'
    return f"|{head}|{lines}|s_endpgm".replace("|", "\n\t") + METADATA


def added(assembly):
    return sum(int(count) + 1 for count in ADDED.findall(assembly))


def hazards(assembly):
    return [found for k in sim.parse(assembly).kernels.values() for found in sim.hazards(k)]


def assert_lacks(states, assembly):
    """One wait state fewer is a hazard to the sanitizer."""
    mended = padded(assembly)
    assert added(mended) == states
    assert not hazards(mended)
    assert padded(mended) == mended
    if states:
        assert hazards(ADDED.sub(lambda m: f"s_nop {int(m[1]) - 1}" * (m[1] != "0"), mended, 1))
    else:
        assert mended == assembly


@pytest.mark.parametrize(
    ("lines", "states"),
    [
        (f"v_readfirstlane_b32 s4, v1|{LOAD}", (5, 5, 5)),
        (f"v_readlane_b32 s7, v1, 3|s_mov_b32 m0, s1|s_nop 0|{LOAD}", (3, 3, 3)),
        (f"v_readfirstlane_b32 s8, v1|v_mov_b32_e32 v1, s4|{LOAD}", (0, 0, 0)),
        ("v_add_co_u32_e64 v1, s[4:5], v1, v2|global_load_dword v0, v3, s[4:5]", (5, 5, 5)),
        ("s_mov_b32 m0, 0|global_load_lds_dword v[0:1], off", (1, 1, 1)),
        ("v_readfirstlane_b32 s4, v1|v_add_u32_e32 v0, s4, v2", (0, 2, 2)),
        ("v_cmp_eq_u32_e32 vcc, v0, v1|v_div_fmas_f32 v0, v1, v2, v3", (4, 4, 4)),
        ("v_readfirstlane_b32 s4, v1|v_readlane_b32 s5, v2, s4", (4, 4, 4)),
        ("v_mov_b32_e32 v1, 0|v_readlane_b32 s5, v1, 0", (0, 1, 1)),
        ("v_cmpx_eq_u32_e32 vcc, v0, v1|v_readfirstlane_b32 s5, v1", (0, 4, 4)),
        ("v_mov_b32_e32 v1, 0|v_mov_b32_dpp v2, v1 row_ror:8", (2, 2, 2)),
        ("v_cmpx_eq_u32_e32 vcc, v0, v1|v_mov_b32_dpp v2, v1 row_ror:8", (5, 5, 5)),
        ("v_exp_f32_e32 v0, v0|v_add_f32_e32 v0, v0, v0", (0, 1, 1)),
        ("v_exp_f32_e32 v0, v0|v_log_f32_e32 v0, v0", (0, 0, 0)),
        ("v_mov_b32_sdwa v0, v1 dst_sel:WORD_1|v_not_b32_e32 v2, v0", (0, 1, 1)),
        ("v_fma_f16 v0, v1, v2, v3 op_sel:[0,0,0,1]|v_not_b32_e32 v2, v0", (0, 1, 1)),
        ("v_pk_add_f16 v0, v1, v2 op_sel:[0,1]|v_not_b32_e32 v2, v0", (0, 0, 0)),
        ("v_dot4_i32_i8 v0, v1, v2, v0|v_dot4_i32_i8 v0, v1, v2, v0", (0, 0, 0)),
        ("v_dot4_i32_i8 v0, v1, v2, v0|ds_write_b32 v1, v0", (3, 3, 3)),
        (STORE.format("0"), (1, 2, 2)),
        (STORE.format("s4"), (0, 1, 1)),
    ],
)
def test_a_pair_gets_the_wait_states_of_the_isa_guides(lines, states):
    for chip, count in zip(CHIPS, states, strict=True):
        assert_lacks(count, listing(chip, lines))


@pytest.mark.parametrize(
    ("lines", "states"),
    [
        (f"{DEEP}|{DEEP}", 0),
        (f"{DEEP}|{SHALLOW}", 6),
        (f"{SHALLOW}|;;#ASMSTART|;;#ASMEND|s_waitcnt lgkmcnt(0)|{DEEP}", 5),
        (f"{DEEP}|v_mfma_f32_16x16x32_f16 v[4:7], v[0:3], v[12:15], 0", 8),
        ("v_mfma_f32_16x16x32_f16 v[4:7], v[8:11], v[12:15], v[0:3]|v_mov_b32_e32 v1, 0", 3),
        (f"{WIDE}|{'s_mov_b32 s0, 0|' * 19}v_mov_b32_e32 v32, v15", 1),
        (f"{WIDE}|v_mov_b32_e32 v32, v15", 20),
        # A nearer and shorter MFMA does not hide an older one.
        (f"{WIDE}|v_mfma_f32_16x16x32_f16 v[0:3], v[32:35], v[32:35], 0|ds_write_b32 v40, v0", 19),
        ("v_mov_b32_e32 v1, 0|v_permlane32_swap_b32_e32 v1, v2", 2),
        # The shorter side of a branch, a loop's back edge, a long branch, a call and a return.
        (f"{DEEP}|s_cbranch_scc0 .LBB0_1|s_nop 7|.LBB0_1: ; joined|{SHALLOW}", 5),
        (f"{DEEP}|s_cbranch_scc0 .LBB0_1|s_branch .LBB0_2|.LBB0_1:|{SHALLOW}|.LBB0_2:", 5),
        (f"{DEEP}|s_branch .LBB0_2|.LBB0_1:|{SHALLOW}|.LBB0_2:", 0),
        (f".LBB0_1: {SHALLOW}|s_nop 7|{DEEP}|s_cbranch_scc0 .LBB0_1", 5),
        (
            f"{DEEP}|s_getpc_b64 s[0:1]|.Lpc:|s_add_u32 s0, s0, (.Lfar-.Lpc)&4294967295|"
            f"s_addc_u32 s1, s1, (.Lfar-.Lpc)>>32|s_setpc_b64 s[0:1]|s_nop 7|.Lfar:|{SHALLOW}",
            2,
        ),
        (f"{DEEP}|s_swappc_b64 s[30:31], s[0:1]|s_endpgm|.type f,@function|f:|{SHALLOW}", 5),
        (
            f"s_swappc_b64 s[30:31], s[0:1]|{SHALLOW}|s_endpgm|"
            f".type f,@function|f:|{DEEP}|s_setpc_b64 s[30:31]",
            5,
        ),
    ],
)
def test_every_path_is_padded_on_gfx950(lines, states):
    assert_lacks(states, listing("gfx950", lines))


def test_a_loop_does_not_pay_for_a_hazard_on_the_way_in():
    mended = padded(listing("gfx950", f"{DEEP}|.LBB0_1:|{SHALLOW}|s_cbranch_scc0 .LBB0_1"))
    assert [added(part) for part in mended.split(".LBB0_1:")] == [6, 0]


@pytest.mark.parametrize(
    ("chip", "lines", "states"),
    [
        ("gfx942", f"1: {LOAD.upper()} // x|V_READFIRSTLANE_B32 s4, v1|s_cbranch_scc0 1b", 4),
        ("gfx942", "v_mov_b32 v[1+1], 0|v_add_f32 v3, v2, v2 row_shr:1", 2),
        ("gfx950", f"{DEEP}|s_set_gpr_idx_on s0, gpr_idx(DST)|v_mov_b32_e32 v4, v5", 0),
        (
            "gfx950",
            "v_mfma_f32_16x16x32_f16 v[4:7], v[8:11], v[12:15], 0|"
            "s_set_gpr_idx_on s0, gpr_idx(SRC0)|v_mov_b32_e32 v20, v0",
            7,
        ),
        (
            "gfx90a",
            "v_mov_b32_e32 v20, 0|v_mfma_f64_16x16x4f64 v[0:7], v[8:9], v[8:9], 0|"
            "ds_write_b32 v21, v20",
            1,
        ),
        ("gfx1100", f"v_readfirstlane_b32 s4, v1|{LOAD}", 0),
    ],
)
def test_spellings_and_cases_that_only_the_toolchain_knows(chip, lines, states):
    assert added(padded(listing(chip, lines))) == states


@pytest.mark.parametrize("chip", CHIPS)
def test_the_table_asks_what_llvm_gives_after_each_mfma(chip):
    """With LLVM's `s_nop` taken out, ours add up to the same, kernel by kernel."""
    source = "template <class T, int N> using V = T __attribute__((ext_vector_type(N)));\n"
    for number, each in enumerate(i for i in INSTRUCTIONS if chip in i.cycles):
        x, d = (f"V<{name}, {count}>" if count > 1 else name for name, count in each.c_types)
        tail = (
            "4, 4, 0, 1, 0, 1" if each.scaled else "0, 0, 0" + ", 0, 0, 0" * (MIXED in each.kinds)
        )
        twice = f"{each.builtin}(x, x, {each.builtin}(x, x, d[t], {tail}), {tail})"
        for name, value in (("stored", twice), ("squared", f"{twice} * {twice}")):
            source += (
                f'extern "C" __global__ void {name}{number}({x}* in, {d}* d) {{\n'
                f"  int t = threadIdx.x; {x} x = in[t]; d[t] = {value}; }}\n"
            )
    llvm = toolchain.find_compiler().assembly(source, chip, ())
    ours = padded(re.sub(r"s_nop \d+", "", llvm))

    def totals(assembly):
        """From each kernel's first MFMA on. Before it, LLVM parts clauses of loads."""
        kernels = re.findall(r"v_mfma.*?s_endpgm", assembly, re.DOTALL)
        assert len(kernels) == source.count("__global__")
        return [sum(int(n) + 1 for n in re.findall(r"s_nop (\d+)", text)) for text in kernels]

    assert not added(llvm)
    assert totals(ours) == totals(llvm)
    assert not hazards(ours)


def test_the_sanitizer_finds_the_gfx950_chain_once_its_padding_is_removed():
    kernel = check_matmul("gfx950", (16, 16, 160), dtype="float8_e4m3fn", threads=64)
    assembly = assembly_of(kernel)
    assert not hazards(assembly)
    (unpadded,) = sim.parse(ADDED.sub("", assembly)).kernels.values()
    tensors = [sim.Tensor(str(n), np.zeros(1 << 16, np.uint8)) for n in range(len(unpadded.args))]
    with pytest.raises(sim.SanitizerError, match="after `v_mfma_f32_16x16x") as caught:
        sim.launch(unpadded, 1, 64, tensors, dynamic_lds=1 << 16)
    assert caught.value.findings[0].kind == "mfma-hazard"


@pytest.mark.parametrize(("dtype", "k"), [("float16", 48), ("bfloat16", 40), ("int8", 96)])
def test_a_lone_accumulator_keeps_to_one_opcode(dtype, k):
    assembly = assembly_of(check_matmul("gfx950", (16, 16, k), dtype=dtype, threads=64))
    assert len({*re.findall(r"v_mfma\w+", assembly)}) == 1
    assert not added(assembly)


def packed_forms():
    """Each choice of `op_sel`. Source 0 is the result's registers too, and 3 is a pair of SGPRs."""
    shapes = [("mul", "12"), ("add", "01"), *(("fma", s) for s in ("120", "012", "033", "001"))]
    for operation, sources in shapes:
        for low, high in itertools.product(itertools.product("01", repeat=len(sources)), repeat=2):
            operands = ", ".join(f"%{number}" for number in sources)
            modifiers = f"op_sel:[{','.join(low)}] op_sel_hi:[{','.join(high)}]"
            signs = "neg_lo:[1,0,0] neg_hi:[0,1,1]" if operation == "fma" else "neg_lo:[0,1]"
            yield f"v_pk_{operation}_f32 %0, {operands} {modifiers} {signs}"


def test_gfx950_gets_no_faulty_op_sel_and_the_same_results():
    forms = list(packed_forms())
    body = "".join(
        f'd = x[0]; asm volatile("{form}" : "+v"(d) : "v"(x[1]), "v"(x[2]), "s"(x[1]));'
        f"out[{n}] = d;\n"
        for n, form in enumerate(forms)
    )
    source = (
        "typedef float V __attribute__((ext_vector_type(2)));\n"
        f'extern "C" __global__ void k(const V* __restrict x, V* out) {{ V d;\n{body}}}'
    )
    x, results = np.float32([2, 3, 5, 7, 11, 13]), []
    for chip in ("gfx942", "gfx950"):
        build = toolchain.build(source, chip)
        assert build.code_object
        results.append(np.zeros(2 * len(forms), np.float32))
        tensors = sim.Tensor("x", x.view(np.uint8)), sim.Tensor("out", results[-1].view(np.uint8))
        sim.launch(sim.parse(build.assembly).kernels["k"], 1, 1, tensors)
    np.testing.assert_array_equal(*results)
    assert hazards(listing("gfx950", "v_pk_mul_f32 v[0:1], v[2:3], v[4:5] op_sel:[0,1]"))


def test_a_faulty_op_sel_that_has_no_other_form_is_refused():
    fma = "v_pk_fma_f32 v[0:1], v[0:1], v[0:1], v[0:1] op_sel:[0,0,1] op_sel_hi:[1,1,0]"
    with pytest.raises(ValueError, match="packed-fp32-ops"):
        padded(listing("gfx950", fma))


def test_the_command_covers_every_example_and_can_fail(capsys):
    names = " ".join(name for name, _ in command.kernels())
    root = Path(command.__file__).parents[1]
    for folder in (root / "examples", root / "benchmarks/workloads"):
        files = {path.stem for path in folder.glob("*.py")} - {"language_model", "__init__"}
        assert {*re.findall(rf"gfx950/{folder.name}/(\w+)", names)} == files
    chain = "gfx950/workloads/flash_attention_backward-80"
    assert command.main([chain]) == 0
    assert "1 padded, 0 with a hazard" in capsys.readouterr().out
    assert command.main([chain, "--unpadded"]) == 1
