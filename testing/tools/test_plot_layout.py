import io
import json

import numpy as np
import pytest
import tilelang.language as T
import tools_kernels as made
from gemm_kit import compiled
from matplotlib.colors import to_rgb
from matplotlib.image import imread
from mfma_reference import MFMAS, MIXED
from tilelang.layout import make_swizzled_layout
from tvm import tirx

from tilelang_mfma import plot_layout, report
from tilelang_mfma.arch import GFX942
from tilelang_mfma.layout import drawing
from tilelang_mfma.tools.compiled import Compiled
from tilelang_mfma.tools.grids import difference, grid_of
from tilelang_mfma.tools.instructions import find_instruction, operand_view
from tilelang_mfma.tools.layouts import layout_view, read_by_a_gemm

F16 = "f32_16x16x16_f16"


def fragment(thread, register, shape=(16, 16)):
    return T.Fragment(shape, forward_thread_fn=thread, forward_index_fn=register)


def operand_a():
    return fragment(lambda i, j: i + j // 4 * 16, lambda i, j: j % 4)


def view_of(layout, dtype=None):
    return layout_view("layout", layout, dtype, GFX942)


def words(figure):
    legends = [text for legend in figure.legends for text in legend.texts]
    return " ".join(text.get_text() for text in [*figure.texts, *legends]).replace("\n", " ")


def pixels(figure):
    return imread(io.BytesIO(figure._repr_png_()))[..., :3]


@pytest.mark.parametrize("mfma", MFMAS.values(), ids=MFMAS)
def test_instructions_are_drawn_as_the_hardware_has_them(mfma):
    instruction = find_instruction(mfma.name)
    assert {find_instruction(mfma.mnemonic(chip)) for chip in mfma.cycles} == {instruction}
    for role in "ABD" if mfma.blocks == 1 else "":
        row, column, _ = np.moveaxis(mfma.lane_map(role), -1, 0)
        dtype = "e4m3" if mfma.types == MIXED and role != "D" else None
        holders = operand_view(instruction, role, dtype).holders
        found = holders.thread[0, row, column], holders.register[0, row, column]
        assert np.array_equal(found, np.indices(row.shape)), role


@pytest.mark.parametrize(
    ("ending", "start"), [("png", b"\x89PNG"), ("svg", b"<?xml"), ("PDF", b"%PDF")]
)
def test_each_format_is_saved(tmp_path, ending, start):
    path = tmp_path / f"a picture.{ending}"
    figure = plot_layout("f32_32x32x2_f32", path, operand="A", title=made.MARKUP)
    assert path.read_bytes().startswith(start)
    assert made.MARKUP in words(figure)


def test_an_instruction_shows_three_operands_with_named_axes():
    figure = plot_layout(f"v_mfma_{F16}")
    names = [axes.get_ylabel() + axes.get_xlabel() for axes in figure.axes]
    assert names == ["MK", "KN", "MN"]


def test_narrow_formats_change_the_lane_map():
    instruction = find_instruction("f32_16x16x128_f8f6f4")
    lanes = [operand_view(instruction, "A", f).holders.thread[0, 0, 16] for f in ("e4m3", "e2m1")]
    assert lanes == [16, 0]


def test_cells_name_lane_wave_register_and_replicas():
    assert grid_of(view_of(operand_a())).label(3, 6) == ("19", "r2")
    grid = grid_of(view_of(operand_a().repeat([2, 1], repeat_on_thread=True).replicate(2)))
    assert grid.label(19, 6) == ("w1,3", "19", "r2")
    colours = {tuple(grid.colours[row, 0, stripe]) for row in (0, 16) for stripe in (0, 1)}
    assert len(colours) == 4


def test_labels_are_inked_in_their_own_cells():
    def picture(register):
        layout = fragment(lambda i, j: i * 4 + j, register, (4, 4))
        figure = plot_layout(layout)
        return figure, pixels(figure)

    figure, plain = picture(lambda i, j: 0)
    _, changed = picture(lambda i, j: (i * 4 + j) // 15)
    y, x = np.nonzero((plain != changed).any(axis=2))
    cells = figure.axes[0].transData.inverted().transform(np.c_[x, len(plain) - y]).round()
    assert {tuple(cell) for cell in cells} == {(3, 3)}


def test_a_large_tile_gets_an_overview_and_a_labelled_window():
    layout = fragment(
        lambda i, j: i % 16 + j // 4 % 16 * 16,
        lambda i, j: i // 16 * 16 + j // 64 * 4 + j % 4,
        (256, 256),
    )
    detail, overview = plot_layout(layout, window=np.s_[32:40, -16:]).axes
    assert (overview.get_xlim(), overview.get_ylim()) == ((-0.5, 255.5), (255.5, -0.5))
    assert (detail.get_xlim(), detail.get_ylim()) == ((239.5, 255.5), (39.5, 31.5))


@pytest.mark.parametrize("shape", [(1,), (100,), (2, 3, 8)])
def test_any_rank_is_drawn(shape):
    layout = T.Layout(shape, lambda *at: list(at))
    assert "×".join(map(str, shape)) in words(plot_layout(layout, dtype="float32"))


def test_conflicts_are_marked_until_a_swizzle_removes_them():
    plain = T.Layout((16, 64), lambda i, j: [i, j])
    swizzled = make_swizzled_layout(tirx.decl_buffer((16, 64), "float16"))
    solved = T.Layout((16, 64), lambda i, j: [i, (j // 8 ^ i % 4 * 2) * 8 + j % 8])
    assert read_by_a_gemm(view_of(plain)).memory.ways.max() == 4
    assert read_by_a_gemm(view_of(swizzled)).memory.ways.max() < 4
    for layout, marked in ((plain, True), (solved, False)):
        figure = plot_layout(layout, axes="MK")
        assert ("up to 4-way" if marked else "No bank conflicts") in words(figure)
        assert (abs(pixels(figure) - to_rgb(drawing.ALARM)).max(axis=2) < 0.01).any() == marked


def test_banks_follow_the_chip_and_the_dtype():
    plain = T.Layout((2, 64), lambda i, j: [i, j])
    assert grid_of(view_of(plain, "float32")).label(1, 35) == ("3", "99")
    assert "gfx950 has 64 banks" in words(plot_layout(plain, arch="gfx950"))


def test_a_difference_tells_registers_lanes_and_waves_apart():
    def severities(thread, register):
        grid = difference(view_of(operand_a()), view_of(fragment(thread, register)))
        return set(grid.groups.ravel()), grid.label(1, 0)

    assert severities(lambda i, j: i + j // 4 * 16, lambda i, j: j % 4) == ({0}, ("=", ""))
    assert severities(lambda i, j: i + j // 4 * 16, lambda i, j: 3 - j % 4) == ({1}, ("r0", "→r3"))
    assert severities(lambda i, j: i * 4 + j // 4, lambda i, j: j % 4) == ({0, 2}, ("1", "→4"))
    assert 3 in severities(lambda i, j: i * 16 + j, lambda i, j: 0)[0]
    assert set(difference(view_of(operand_a()), view_of(operand_a().replicate(2))).groups.flat) == {
        3
    }


def test_a_result_lies_as_b_does_and_not_as_a_does():
    assert "The layouts agree" in words(plot_layout(F16, operand="C", against="B"))
    assert "240 of 256" in words(plot_layout(operand_a(), against=(F16, "C")))


def test_a_kernels_buffers_are_drawn_as_planned():
    figure = plot_layout(made.conflicted(), buffer="a", against="b")
    assert "up to 4-way" in words(figure) and "No bank conflicts" in words(figure)
    assert [axes.get_ylabel() for axes in figure.axes[:4:2]] == ["M", "N"]


def test_a_tile_shows_the_conflicts_of_every_access_as_the_report_counts_them():
    @T.prim_func
    def main(X: T.Tensor((64, 64), "float32"), Y: T.Tensor((64,), "float32")):
        with T.Kernel(1, threads=64):
            rows, columns = T.alloc_shared((32, 64), "float32"), T.alloc_shared((32, 64), "float32")
            lane, total = T.get_thread_binding(), T.alloc_var("float32", init=0)
            for i in T.serial(32):
                rows[i, lane] = X[i, lane]
            total += rows[3, 63 - lane]
            for i in T.serial(32):
                columns[i, lane] = X[32 + i, lane] + total
            if lane < 8:
                total += columns[lane, 5]
            Y[lane] = total

    kernel = compiled(main)
    counted = json.loads(report(kernel).json())["kernels"][0]["sample"]["bank_conflicts"]["cycles"]
    assert "No bank conflicts" in words(plot_layout(kernel, buffer="rows"))
    assert f"up to {counted + 1}-way" in words(plot_layout(kernel, buffer="columns"))
    marked = Compiled(kernel).buffer("columns").memory.ways > 1
    assert np.argwhere(marked).tolist() == [[row, 5] for row in range(8)]


def test_buffers_that_tilelang_lays_out_are_drawn_too():
    buffers = Compiled(made.two_launches()).buffers()
    assert {name: view.shape for name, view in buffers.items()} == {
        "a": (32, 32),
        "b": (32, 32),
        "c": (32, 32),
        "c#2": (16, 32),
        "sums": (16,),
    }
    assert plot_layout(made.two_launches(), buffer="sums").axes[0].get_ylabel() == "replica"
    assert "agree" in words(plot_layout(made.by_hand(), buffer="c", against=operand_a()))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: plot_layout("16x16x16"), "try f32_16x16x16_f16"),
        (lambda: plot_layout(F16, "a.jpg"), r"\.png, \.svg or \.pdf"),
        (lambda: plot_layout(F16, operand="scale_a"), "use one of A, B, C"),
        (lambda: plot_layout(F16, operand="A", dtype="int8"), "does not take i8"),
        (lambda: plot_layout(F16, buffer="A"), "operand= goes with an instruction"),
        (lambda: plot_layout("f32_16x16x32_f16", arch="gfx942"), "use gfx950"),
        (lambda: plot_layout(F16, window=np.s_[20:, :]), "0×16 cells of a 16×16 tile"),
        (lambda: plot_layout(F16, window=3), "two slices"),
        (lambda: plot_layout(F16, axes="MNK"), "rows and the columns"),
        (lambda: plot_layout(operand_a(), against=("f32_32x32x8_f16", "A")), "one shape"),
        (lambda: plot_layout(operand_a(), against=T.Layout((16, 16), lambda i, j: [i, j])), "LDS"),
        (lambda: plot_layout(T.Layout((4, 4), lambda i, j: [i, j]), dtype="real"), "not a dtype"),
        (lambda: plot_layout(T.Layout((8192, 8192), lambda i, j: [i, j])), "one tile"),
        (lambda: plot_layout(made.conflicted()), "one of a, b, c"),
        (lambda: plot_layout(made.conflicted(), buffer="d"), "one of a, b, c"),
        (lambda: plot_layout(3), "cannot draw"),
    ],
)
def test_bad_requests_say_what_would_work(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
