"""`MatrixCoreIntrinEmitter` gives a tiling's layouts and code, to `GemmMFMA` or to a kernel."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from operator import add
from typing import Any

import tilelang.language as T
from tilelang.backend.target import determine_target
from tilelang.layout import Fragment
from tilelang.utils.language import to_buffer_region
from tvm import tirx
from tvm.tirx.script.builder import ir as builder

from tilelang_mfma.arch import WAVE, Arch, get_arch
from tilelang_mfma.device import ir
from tilelang_mfma.device.formats import format_of
from tilelang_mfma.intrinsics import nest
from tilelang_mfma.intrinsics.catalogue import Instruction
from tilelang_mfma.intrinsics.preshuffle import blocked
from tilelang_mfma.intrinsics.tiling import Problem, Segment, Tiling, deal_k
from tilelang_mfma.layout.distribution import Axis, Distribution, Index, registers, threads
from tilelang_mfma.layout.tir import as_expr, to_fragment


@dataclass(frozen=True, init=False, eq=False)
class MatrixCoreIntrinEmitter:
    """Emits the MFMA code of a block of `block_row_warps` × `block_col_warps` waves.

    Each wave owns `warp_row_tiles` × `warp_col_tiles` elements of C. The block's `chunk` of K is
    multiplied in slices of `k_pack * micro_size_k`, numbered by `ki` and `k_inner`. A slice has the
    same size on every chip, and becomes whichever instructions the chip has for it.
    """

    _tiling: Tiling
    """The tiling of one slice of K."""
    chunk: int
    k_pack: int
    thread_var: Index | None

    def __init__(
        self,
        a_dtype: Any = "float16",
        b_dtype: Any = "float16",
        accum_dtype: Any = "float32",
        a_transposed: bool = False,
        b_transposed: bool = False,
        block_row_warps: int = 2,
        block_col_warps: int = 2,
        warp_row_tiles: int = 16,
        warp_col_tiles: int = 16,
        chunk: int = 16,
        *,
        k_pack: int | None = None,
        thread_var: Index | None = None,
        target: Any = None,
        is_m_first: bool | None = False,
        mfma_shape: tuple[int, int, int] | None = None,
        a_preshuffle: bool | None = False,
        b_preshuffle: bool | None = False,
    ) -> None:
        """Ignores `a_preshuffle` and `b_preshuffle`, since a buffer's rank decides that."""
        arch = _arch_of(target)
        formats = (format_of("A", str(a_dtype), arch), format_of("B", str(b_dtype), arch))
        waves, tile = (block_row_warps, block_col_warps), (warp_row_tiles, warp_col_tiles)
        rows = mfma_shape[0] if mfma_shape else 16
        depth = mfma_shape[2] if mfma_shape else _portable_k(formats[0].bits)
        k_pack = 1 if k_pack is None else k_pack
        if k_pack < 1 or chunk % (k_pack * depth):
            raise ValueError(
                f"chunk={chunk} is not a multiple of k_pack={k_pack} times the instruction's K of "
                f"{depth}: change one of them, or use T.gemm_v2, which takes any K"
            )
        if min(waves) < 1 or any(extent < rows or extent % rows for extent in tile):
            raise ValueError(
                f"{waves[0]}×{waves[1]} waves of {tile[0]}×{tile[1]} are not made of whole "
                f"{rows}×{rows} instructions: round the wave's tile up, or use T.gemm_v2, which "
                "takes any tile"
            )
        k_last = (not a_transposed, bool(b_transposed))
        problem = Problem(
            arch, waves[0] * tile[0], waves[1] * tile[1], k_pack * depth, formats, k_last
        )
        family = tuple(i for i in problem.instructions(True) if i.m == rows and i.blocks == 1)
        if not family or (mfma_shape and (mfma_shape[1] != rows or depth % family[0].groups)):
            raise ValueError(
                f"{arch.name} has no instruction of shape {mfma_shape} for {a_dtype}: use "
                "(16, 16, K) or (32, 32, K), or leave mfma_shape out"
            )
        if str(accum_dtype) not in family[0].accumulator.dtypes:
            raise ValueError(
                f"accum_dtype is {accum_dtype}, but {a_dtype} accumulates in "
                f"{family[0].accumulator.dtypes[0]}: use that, and convert when storing"
            )
        c = _contiguous_waves(family[0], waves, tile, bool(is_m_first))
        segment = Segment(0, problem.k, deal_k(problem, family[0], problem.k // family[0].groups))
        tiling = Tiling(problem, family, True, c, (segment,))
        vars(self).update(_tiling=tiling, chunk=chunk, k_pack=k_pack, thread_var=thread_var)

    @classmethod
    def for_tiling(cls, tiling: Tiling, thread: Index | None = None) -> MatrixCoreIntrinEmitter:
        """Makes the emitter of a planned GEMM, whose one slice is all of K."""
        emitter = cls.__new__(cls)
        vars(emitter).update(_tiling=tiling, chunk=tiling.problem.k, k_pack=1, thread_var=thread)
        return emitter

    @property
    def threads(self) -> int:
        return self._tiling.c.threads

    @property
    def micro_size_x(self) -> int:
        return self._tiling.instructions[0].m

    micro_size_y = micro_size_x

    @property
    def micro_size_k(self) -> int:
        return self._tiling.problem.k // self.k_pack

    @property
    def warp_rows(self) -> int:
        return self._tiling.blocks[0]

    @property
    def warp_cols(self) -> int:
        return self._tiling.blocks[1]

    @property
    def local_size_a(self) -> int:
        """Counts a lane's elements of one block and `micro_size_k` of K."""
        return self.micro_size_k // self._tiling.instructions[0].groups

    local_size_b = local_size_a

    @property
    def local_size_out(self) -> int:
        return self._tiling.instructions[0].results

    def get_thread_binding(self) -> Index:
        """Gives `thread_var`, or else the thread index of the enclosing `T.Kernel`."""
        if self.thread_var is not None:
            return self.thread_var
        frame = T.KernelLaunchFrame.Current()
        if frame is None:
            raise ValueError(
                "the emitter has no thread index: use it in T.Kernel or pass thread_var"
            )
        return frame.get_thread_binding()

    def get_store_index_map(self, inverse: bool = False) -> tirx.IndexMap:
        """Maps (lane, register) to (row, column) within one instruction's C, or the other way."""
        block = self._tiling.instructions[0].result().transposed(self._tiling.swapped)

        def forward(lane: Index, register: Index) -> list[Index]:
            return list(block.coordinates(lane, register))

        def backward(row: Index, column: Index) -> list[Index]:
            return list(block.locate((row, column)))

        return tirx.IndexMap.from_func(backward if inverse else forward, index_dtype="int32")

    def make_mfma_load_layout(self, local_buf: tirx.Buffer, matrix: str = "A") -> Fragment:
        """Gives the layout in which `mfma` takes a fragment as A or B, or as their MX scales."""
        if matrix not in (roles := self._tiling.problem.roles):
            raise ValueError(
                f"matrix is {matrix!r}: use 'A' or 'B', or make_mfma_store_layout for C"
            )
        return to_fragment(self._operand(roles.index(matrix), local_buf), ir.shape_of(local_buf))

    def make_mfma_store_layout(self, local_buf: tirx.Buffer) -> Fragment:
        """Gives the layout in which `mfma` leaves a fragment as C."""
        c, shape = self._tiling.c, ir.shape_of(local_buf)
        if shape not in (c.shape, c.padded_shape):
            raise ValueError(f"{local_buf.name} has shape {shape}, but this block's C is {c.shape}")
        return to_fragment(c, shape)

    def ldmatrix_a(
        self,
        A_local_buf: tirx.Buffer,
        A_shared_buf: Any,
        ki: Index,
        rk: Index = 0,
        pid_m: Index | None = None,
        pid_n: Index | None = None,
    ) -> None:
        """Loads slice `ki` of chunk `rk` of A. `pid_m` picks a block of a whole matrix."""
        self._load(0, A_local_buf, A_shared_buf, ki, rk, pid_m)

    def ldmatrix_b(
        self,
        B_local_buf: tirx.Buffer,
        B_shared_buf: Any,
        ki: Index,
        rk: Index = 0,
        pid_m: Index | None = None,
        pid_n: Index | None = None,
    ) -> None:
        """Loads slice `ki` of chunk `rk` of B. `pid_n` picks a block of a whole matrix."""
        self._load(1, B_local_buf, B_shared_buf, ki, rk, pid_n)

    def mfma(
        self,
        A_local_buf: tirx.Buffer,
        B_local_buf: tirx.Buffer,
        C_local_buf: tirx.Buffer,
        k_inner: Index | None = 0,
    ) -> None:
        """Multiplies one slice of K. `k_inner` picks the slice of an operand that is a fragment."""
        sources = []
        for side, buffer in enumerate((A_local_buf, B_local_buf)):
            one_slice = self._tiling.operand(side)
            if ir.is_fragment(buffer):
                start = _start(one_slice.counts[self._tiling.problem.k_dim(side)], k_inner)
                sources.append(nest.InRegisters(buffer, self._operand(side, buffer), start))
            else:
                sources.append(nest.InRegisters(_checked(buffer, one_slice), one_slice))
        for mfma in ir.statements(self.multiply(sources, _checked(C_local_buf, self._tiling.c))):
            builder.evaluate(mfma.value)

    def multiply(
        self,
        sources: Sequence[nest.Source],
        c: tirx.Buffer,
        arrange: nest.Arrangement = nest.Nest.in_order,
    ) -> tirx.Stmt:
        """Emits the LDS reads and the MFMAs of one slice of K, in the order of `arrange`."""
        return nest.multiply(self._tiling, sources, c, self.get_thread_binding(), arrange)

    def stmatrix(
        self,
        C_local_buf: tirx.Buffer,
        C_buf: tirx.Buffer,
        pid_m: Index | None = None,
        pid_n: Index | None = None,
    ) -> None:
        """Stores C to a matrix, or to [M / 16, N / 16, 16, 16]; at a block's place if given."""
        c = self._tiling.c
        corner = [_start(c.shape[0], pid_m), _start(c.shape[1], pid_n)]
        self._move(c, _checked(C_local_buf, c), C_buf, corner, store=True)

    def _operand(self, operand: int, buffer: tirx.Buffer) -> Distribution:
        one_slice, shape = self._tiling.operand(operand), ir.shape_of(buffer)
        k_dim = self._tiling.problem.k_dim(operand)
        if shape in (one_slice.shape, one_slice.padded_shape):
            return one_slice
        if (
            len(shape) != 2
            or shape[1 - k_dim] != one_slice.shape[1 - k_dim]
            or shape[k_dim] % one_slice.shape[k_dim]
        ):
            raise ValueError(
                f"{buffer.name} has shape {shape}, but {'AB'[operand]} of this block is "
                f"{one_slice.shape}, or a multiple of that along K"
            )
        return Distribution(shape, one_slice.axes, one_slice.threads)

    def _load(
        self, side: int, local: tirx.Buffer, source: Any, ki: Index, rk: Index, pid: Index | None
    ) -> None:
        problem, one_slice = self._tiling.problem, self._tiling.operand(side)
        corner = [_start(problem.outer(side), pid), rk * self.chunk + ki * problem.k]
        corner = corner if problem.k_dim(side) else corner[::-1]
        self._move(one_slice, _checked(local, one_slice), source, corner, store=False)

    def _move(
        self,
        distribution: Distribution,
        local: tirx.Buffer,
        memory: Any,
        corner: Sequence[Index],
        *,
        store: bool,
    ) -> None:
        """Copies in plain loops for TileLang to vectorise, as the memory has no layout yet."""
        region = to_buffer_region(memory)
        origin = [r.min for r in region.region]
        in_blocks = len(origin) >= 4 and not all(ir.is_one(r.extent) for r in region.region[-4:-2])
        minor = distribution.order[-1]
        run = distribution.axes[minor].run(distribution.shape[minor])
        with T.unroll(distribution.registers // run) as vector, T.vectorized(run) as lane:
            first = distribution.coordinates(self.get_thread_binding(), vector * run)
            at = [
                c + start + (lane if i == minor else 0)
                for i, (c, start) in enumerate(zip(first, corner, strict=True))
            ]
            if in_blocks:
                at = blocked(at, [int(n) for n in list(region.buffer.shape)[-2:]])
            indices = [*origin[: -len(at)], *map(add, origin[-len(at) :], at)]
            mine: list[Index] = [vector * run + lane]
            if ir.is_fragment(local):
                mine = list(distribution.coordinates(0, mine[0]))
            ends = [(local, [as_expr(i) for i in mine]), (region.buffer, indices)]
            (source, where), (target, place) = ends if store else ends[::-1]
            builder.buffer_store(target, tirx.BufferLoad(source, where).astype(target.dtype), place)


def _arch_of(target: Any) -> Arch:
    resolved = determine_target("auto" if target is None else target, return_object=True)
    return get_arch(str(resolved.attrs.get("mcpu", resolved.kind.name)))


def _portable_k(bits: int) -> int:
    """Gives the K of gfx942's 16×16 instruction for operands of this width."""
    return {8: 32, 16: 16}.get(bits, 4)


def _contiguous_waves(
    instruction: Instruction, waves: tuple[int, int], tile: tuple[int, int], m_first: bool
) -> Distribution:
    """Distributes C so that each wave owns one rectangle of it."""
    block = instruction.result().transposed()
    strides = (waves[1], 1) if m_first else (1, waves[0])
    axes = tuple(
        Axis.of(*axis.digits, registers(extent // axis.period), threads(count, WAVE * stride))
        for axis, extent, count, stride in zip(block.axes, tile, waves, strides, strict=True)
    )
    return Distribution((waves[0] * tile[0], waves[1] * tile[1]), axes, WAVE * waves[0] * waves[1])


def _start(extent: int, block: Index | None) -> Index:
    return extent * (0 if block is None else block)


def _checked(buffer: tirx.Buffer, distribution: Distribution) -> tirx.Buffer:
    if buffer.scope() == "local" and ir.shape_of(buffer) < (distribution.registers,):
        raise ValueError(
            f"{buffer.name} has shape {ir.shape_of(buffer)}, but each thread holds "
            f"{distribution.registers} elements: allocate that many with T.alloc_local"
        )
    return buffer
