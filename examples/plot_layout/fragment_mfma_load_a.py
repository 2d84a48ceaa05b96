"""Draws which thread and register hold each element of A: in an instruction, a wave and a block.

python examples/plot_layout/fragment_mfma_load_a.py [DIRECTORY]
"""

import sys
from pathlib import Path

from tilelang import tvm

import tilelang_mfma
from tilelang_mfma.intrinsics import MatrixCoreIntrinEmitter


def layouts(target="auto", warp_rows=2, k_steps=2, block_row_warps=2, block_col_warps=2):
    emitter = MatrixCoreIntrinEmitter(
        a_dtype="float16", block_row_warps=1, block_col_warps=1, target=target
    )
    a = tvm.tirx.decl_buffer((emitter.micro_size_x, emitter.micro_size_k), "float16")
    instruction = emitter.make_mfma_load_layout(a, "A")
    # A wave holds the operands of several MFMAs, in more registers of the same lanes.
    wave = instruction.repeat([warp_rows, k_steps], repeat_on_thread=False)
    # Waves along M hold other rows. Waves along N need the same rows, so each holds a replica.
    block = wave.repeat([block_row_warps, 1], repeat_on_thread=True).replicate(block_col_warps)
    return {"instruction": instruction, "wave": wave, "block": block}


def main(directory=".", target="auto"):
    tilelang_mfma.enable()
    Path(directory).mkdir(parents=True, exist_ok=True)
    for name, fragment in layouts(target).items():
        path = Path(directory, f"mfma_load_a_{name}.png")
        tilelang_mfma.plot_layout(fragment, path, axes="MK", title=f"A of one {name}")
        print(f"Wrote {path}")


if __name__ == "__main__":
    main(*sys.argv[1:2])
