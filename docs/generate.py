"""Makes the manual's pictures, and its page of types: run `python docs/generate.py`."""

import io
import itertools
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import tilelang
import tilelang.language as T
from PIL import Image

import tilelang_mfma
from tilelang_mfma.arch import ARCHS
from tilelang_mfma.device.formats import OPERAND_FORMATS, XF32
from tilelang_mfma.intrinsics.tiling import Problem
from tilelang_mfma.runtime.tuning.sketch import peak_rate
from tilelang_mfma.tools.instructions import Filter

DOCS = Path(__file__).parent

TYPES = """\
# Types and instructions

`python docs/generate.py` writes this page from the instruction catalogue.

## Operand types

Each chip's column has the multiply-adds that one compute unit can do in a clock, from the cycles of
its fastest instruction. "As" names the type that both operands are converted to, exactly, where the
chip cannot multiply them.

{formats}

- A and B have one type, except that any two of the 8-, 6- and 4-bit floats may be paired. A pair
  runs at the rate of its wider type, and is converted if the chip lacks either.
- One of those may also be paired with f16 or bf16, and is then widened to that, exactly.
- Converting to bf16 costs vector instructions, so it comes with a warning that names the chip's own
  type. Bits are never reinterpreted.
- `float8_e4m3`, with no suffix, means e4m3fnuz on gfx942 and e4m3 elsewhere.
- A format is named with `a_format` and `b_format` of `T.gemm_v2`. Those below a byte are packed
  along K, low bits first. An 8-bit float may be stored as `uint8` in the same way.
- xf32 keeps 10 bits of each operand's mantissa, so it is used only when asked for.
- A `float16` or `bfloat16` C is accumulated in f32.
- MX block scales, one E8M0 byte to 32 numbers along K, have an instruction on gfx950.
  [Elsewhere](api.md#packed-formats-and-mx-scales) they take vector instructions.

## Instructions

Each chip's column has the cycles for which one instruction holds a matrix core. The second figure
of an f8f6f4 form holds when neither operand has 8 bits. In names, fp8 is e4m3 and bf8 is e5m2, in
the chip's own encoding.

`T.gemm_v2(..., instruction=...)` takes a name from the first column, or a shape such as
`"32x32x8"`. `tilelang-mfma instructions` prints this table, and [layouts.md](layouts.md) explains
the lanes.

{instructions}
"""


def markdown(rows, figures=3):
    """A table whose last columns are aligned to the right."""
    rule = ["---"] * (len(rows[0]) - figures) + ["--:"] * figures
    return "\n".join(f"| {' | '.join(row)} |" for row in [rows[0], rule, *rows[1:]])


def format_row(number):
    stored = f"`{number.dtypes[0]}`" if number.dtypes else "`uint8`, packed"
    if number is XF32 or not number.dtypes:
        stored = f'{"`float32`" if number is XF32 else stored}, with format `"{number.name}"`'
    rates = []
    for arch in ARCHS.values():
        problem = Problem(arch, 16, 16, 128, (number, number), (True, True))
        used = problem.multiplied_as[0]
        rates.append(f"as {used.name}: " * (used is not number) + str(peak_rate(arch, used, used)))
    return [number.name, stored, problem.instructions(False)[0].accumulator.name, *rates]


def types_page():
    chips = [f"{arch.name} ({arch.product})" for arch in ARCHS.values()]
    formats = [
        ["Format", "Buffer's dtype", "Accumulator", *chips],
        *map(format_row, OPERAND_FORMATS),
    ]
    heading, *rows = Filter().table()
    instructions = [heading, *([f"`{name}`", *rest] for name, *rest in rows)]
    return TYPES.format(formats=markdown(formats), instructions=markdown(instructions))


def gemm(m, n, k):
    @T.prim_func
    def main(
        A: T.Tensor((m, k), "float16"),
        B: T.Tensor((n, k), "float16"),
        C: T.Tensor((m, n), "float32"),
    ):
        with T.Kernel(1, threads=256):
            a = T.alloc_shared((m, k), "float16")
            b = T.alloc_shared((n, k), "float16")
            c = T.alloc_fragment((m, n), "float32")
            T.copy(A, a)
            T.copy(B, b)
            T.gemm_v2(a, b, c, transpose_B=True, clear_accum=True)
            T.copy(c, C)

    return tilelang.compile(main, out_idx=-1, target={"kind": "hip", "mcpu": "gfx942"})


def save(name, *figures):
    save_images(name, *(Image.open(io.BytesIO(figure._repr_png_())) for figure in figures))


def save_images(name, *images):
    """Sets them side by side, with a palette of 256 colours to keep the file small."""
    lefts = [0, *itertools.accumulate(image.width for image in images)]
    sheet = Image.new("RGB", (lefts[-1], max(image.height for image in images)), "white")
    for image, left in zip(images, lefts, strict=False):
        sheet.paste(image, (left, 0))
    small = sheet.quantize(256, Image.Quantize.FASTOCTREE, dither=Image.Dither.NONE)
    small.save(DOCS / "images" / f"{name}.png", optimize=True)


def pictures():
    tilelang_mfma.enable()
    plot, kernel, instruction = tilelang_mfma.plot_layout, gemm(128, 128, 64), "f32_16x16x16_f16"
    plain, corner = T.Layout((16, 64), lambda m, k: [m, k]), np.s_[:8, :32]
    save("instruction", plot(instruction))
    save("accumulator", plot(kernel, buffer="c"))
    save("difference", plot(instruction, operand="C", against="A"))
    save("lds-plain", plot(plain, axes="MK", window=corner, title="A row-major 16×64 float16 tile"))
    save("lds-swizzled", plot(kernel, buffer="a", window=corner))
    save(
        "overview",
        plot(instruction, operand="A", title="One instruction's A, on 64 lanes"),
        plot(kernel, buffer="c", window=np.s_[12:28, 12:28], title="A kernel's C, on 4 waves"),
    )


def tutorial():
    """Runs each step of the tutorial, prints its report, and keeps the plots that it saves."""
    scripts = runpy.run_path(str(DOCS / "snippets.py"))["scripts"]
    with tempfile.TemporaryDirectory() as folder:
        for script in scripts(DOCS / "attention-tutorial.md"):
            Path(folder, "attention.py").write_text(script, encoding="utf-8")
            subprocess.run([sys.executable, "attention.py"], cwd=folder, check=True)
        for path in Path(folder).glob("*.png"):
            save_images(f"attention-{path.stem}", Image.open(path))


if __name__ == "__main__":
    (DOCS / "types.md").write_text(types_page(), encoding="utf-8")
    pictures()
    tutorial()
