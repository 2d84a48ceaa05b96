"""Calls an operator on DTensors: redistributes them, runs it on the shards and wraps its results.

Each dimension of the mesh divides the work along one of the axes that `sharding.py` declares, or
along none. It takes an axis that some argument is already sharded along, if all arguments can be
cut to match. So shapes that disagree are gathered, and the operator refuses them on every rank.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from tilelang_mfma.ops.activations import QuantizedActivation
from tilelang_mfma.ops.sharding import Arguments, Axes, is_distributed
from tilelang_mfma.ops.weights import QuantizedWeight


@dataclasses.dataclass(frozen=True, eq=False)
class DistributedActivation:
    """What `quantize` gives for a DTensor. Each rank holds its own shard, quantised by itself."""

    device_mesh: DeviceMesh
    placements: tuple[Placement, ...]
    shape: tuple[int, ...]
    _local: QuantizedActivation = dataclasses.field(repr=False)

    @property
    def format(self) -> str:
        return self._local.format

    @property
    def dtype(self) -> torch.dtype:
        return self._local.dtype

    @property
    def device(self) -> torch.device:
        return self._local.device

    def to_local(self, *, grad_placements: Any = None) -> QuantizedActivation:
        """Returns this rank's shard, as `DTensor.to_local` does."""
        if self._local._source is None:
            return self._local
        source = self._as_dtensor(self._local._source).to_local(grad_placements=grad_placements)
        return dataclasses.replace(self._local, _source=source)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> DTensor:
        """Returns the tensor that it stands for."""
        return self._as_dtensor(self._local.dequantize(dtype))

    def _as_dtensor(self, local: Tensor) -> DTensor:
        return _from_local(local, self.device_mesh, self.placements, self.shape)


_TENSORS = Tensor, QuantizedActivation, DistributedActivation, QuantizedWeight


def call_on_shards(
    name: str, operator: Callable[[Arguments], Any], axes: Axes, given: Arguments
) -> Any:
    """Calls the operator, which takes its arguments by name. Some of them are DTensors."""
    mesh = _common_mesh(name, given)
    keys = [*axes.arguments, *[key for key in given if key not in axes.arguments]]
    operands = [
        _Argument(key, _distributed(name, key, given[key], mesh), axes, mesh)
        for key in keys
        if isinstance(given.get(key), _TENSORS)
    ]
    plan = _Plan(mesh, operands)
    for operand in operands:
        if operand.is_pinned and plan.placements(operand) != operand.placements:
            raise ValueError(
                f"{name}: {operand.name} has the placements {operand.placements}, which the other "
                "arguments cannot be cut to match, and it is never redistributed: replicate it, or "
                "shard it along an axis that divides the work, such as a cache's heads"
            )
    shards = {operand.name: plan.shard(operand) for operand in operands}
    for rule, apply in ((axes.addend, plan.added_once), (axes.places, plan.renumbered)):
        if rule and rule[0] in shards and rule[1] in plan.split:
            shards[rule[0]] = apply(shards[rule[0]], rule[1])
    result = operator({**given, **shards})
    if isinstance(result, tuple):
        return tuple(plan.whole(part, axes.results[i]) for i, part in enumerate(result))
    return plan.whole(result, axes.results[0])


def _common_mesh(name: str, given: Arguments) -> DeviceMesh:
    meshes = [(key, x.device_mesh) for key, x in given.items() if is_distributed(x)]
    first, mesh = meshes[0]
    for key, other in meshes[1:]:
        if other != mesh:
            raise ValueError(
                f"{name}: {key} is on {other}, but {first} is on {mesh}: put them on one mesh"
            )
    return mesh


def _distributed(name: str, key: str, value: Any, mesh: DeviceMesh) -> Any:
    """Takes a plain tensor to be replicated where torch would, and refuses any other."""
    if is_distributed(value) or isinstance(value, QuantizedWeight):
        return value
    if isinstance(value, Tensor) and (
        value.numel() == 1 or DTensor._op_dispatcher._allow_implicit_replication
    ):
        return DTensor.from_local(value, mesh, [Replicate()] * mesh.ndim, run_check=False)
    raise TypeError(
        f"{name}: {key} is a plain {type(value).__name__}, but other arguments are DTensors: make "
        "it one with DTensor.from_local, or pass every argument's to_local()"
    )


def _named(pattern: str, rank: int) -> dict[str, tuple[int, str]]:
    """Gives the dimension and the mark of each axis of a tensor that can be sharded."""
    words = pattern.split()
    if words and words[0].startswith("..."):
        leading = range(rank - len(words) + 1, 0, -1)
        words = [f"{place}{words[0]}" for place in leading] + words[1:]
    found = {}
    for dim, word in enumerate(words, rank - len(words)):
        if dim >= 0 and (axis := word.rstrip("?/")) != "_":
            found[axis] = dim, word[len(axis) :]
    return found


class _Argument:
    def __init__(self, name: str, value: Any, axes: Axes, mesh: DeviceMesh) -> None:
        self.name, self.value = name, value
        self.axes = _named(axes.arguments.get(name, ""), len(value.shape))
        self.is_pinned = name in axes.pinned or not isinstance(value, DTensor)
        """A quantised tensor cannot be cut, and a quantised weight is whole on every rank."""
        self.is_distributed = is_distributed(value)
        whole = (Replicate(),) * mesh.ndim
        self.placements = tuple(value.placements) if self.is_distributed else whole

    def size(self, axis: str) -> int:
        return self.value.shape[self.axes[axis][0]]

    def sharded_axis(self, mesh_dim: int) -> str | None:
        for axis, (dim, _) in self.axes.items():
            if self.placements[mesh_dim] == Shard(dim):
                return axis
        return None


class _Plan:
    """Chooses how the mesh divides a call, and moves tensors to and from that division."""

    def __init__(self, mesh: DeviceMesh, operands: Sequence[_Argument]) -> None:
        self._mesh, self._operands = mesh, operands
        self.split: list[str | None] = []
        """For each dimension of the mesh, the axis along which it divides the work."""
        for mesh_dim in range(mesh.ndim):
            self.split.append(None)
            for operand in operands:
                self.split[mesh_dim] = axis = operand.sharded_axis(mesh_dim)
                if axis and self._can_divide(axis):
                    break
                self.split[mesh_dim] = None

    def placements(self, operand: _Argument) -> tuple[Placement, ...]:
        return tuple(
            Shard(operand.axes[axis][0]) if axis and self._is_cut(operand, axis) else Replicate()
            for axis in self.split
        )

    def shard(self, operand: _Argument) -> Any:
        """Returns what this rank needs of an argument."""
        value, placements = operand.value, self.placements(operand)
        if not operand.is_distributed:
            return value
        if placements != operand.placements:
            value = value.redistribute(self._mesh, placements)
        gradient = [  # Ranks that share a replica each have a part of its gradient.
            Partial() if axis and placement.is_replicate() else placement
            for axis, placement in zip(self.split, placements, strict=True)
        ]
        local = value.to_local(grad_placements=gradient)
        for axis, (dim, _) in operand.axes.items():
            if axis in self.split and not self._is_cut(operand, axis):
                group = self._size(axis) // operand.size(axis)
                length = max(self._lengths(axis)[self._index(axis)] // group, 1)
                local = local.narrow(dim, self._start(axis) // group, length)
        return local

    def added_once(self, addend: Tensor, axis: str) -> Tensor:
        """Zeroes it on all but the axis's first shard. Every rank keeps one autograd graph."""
        return torch.where(addend.new_full((), self._index(axis) == 0, dtype=torch.bool), addend, 0)

    def renumbered(self, places: Tensor, axis: str) -> Tensor:
        """Counts them from this rank's shard. Those of other shards fall outside it."""
        return places - self._start(axis)

    def whole(self, local: Any, pattern: str) -> Any:
        """Wraps this rank's part of a result."""
        axes, shape = _named(pattern, len(local.shape)), list(local.shape)
        placements: list[Placement] = []
        for axis in self.split:
            if axis in axes:
                placements.append(Shard(dim := axes[axis][0]))
                shape[dim] = self._size(axis)
            else:
                placements.append(Partial() if axis else Replicate())
        if isinstance(local, Tensor):
            return _from_local(local, self._mesh, placements, shape)
        return DistributedActivation(self._mesh, tuple(placements), tuple(shape), local)

    def _index(self, axis: str) -> int:
        """Returns which of an axis's shards is this rank's."""
        index = 0
        for mesh_dim in self._mesh_dims(axis):
            index = index * self._mesh.size(mesh_dim) + self._mesh.get_local_rank(mesh_dim)
        return index

    def _start(self, axis: str) -> int:
        return sum(self._lengths(axis)[: self._index(axis)])

    def _can_divide(self, axis: str) -> bool:
        """Whether the split so far gives each rank some of this axis, and arguments to match."""
        return all(length > 0 for length in self._lengths(axis)) and all(
            (self._is_aligned(operand, axis) or self._is_shared(operand, axis))
            and not (operand.is_pinned and self._moves(operand))
            for operand in self._operands
        )

    def _moves(self, operand: _Argument) -> bool:
        return self.placements(operand) != operand.placements[: len(self.split)]

    def _is_cut(self, operand: _Argument, axis: str) -> bool:
        """Whether it is sharded along this axis. Otherwise a rank views its part of a replica."""
        is_replica = all(operand.placements[dim].is_replicate() for dim in self._mesh_dims(axis))
        is_viewed = is_replica and operand.is_pinned and isinstance(operand.value, DTensor)
        return self._is_aligned(operand, axis) and not is_viewed

    def _is_aligned(self, operand: _Argument, axis: str) -> bool:
        """Whether the argument's own shards along this axis are just what the ranks need."""
        if axis not in operand.axes:
            return False
        size, total = operand.size(axis), self._size(axis)
        is_grouped = operand.axes[axis][1] == "/" and size > 0 and total % size == 0
        return size == total or (is_grouped and size % self._ways(axis) == 0)

    def _is_shared(self, operand: _Argument, axis: str) -> bool:
        """Whether the argument lacks this axis, or each rank needs just one place along it."""
        if axis not in operand.axes:
            return True
        size, mark, ways = operand.size(axis), operand.axes[axis][1], self._ways(axis)
        if size <= 1:
            return size == 1 and mark != ""
        return mark == "/" and ways % size == 0 and self._size(axis) % ways == 0

    def _size(self, axis: str) -> int:
        return max([operand.size(axis) for operand in self._operands if axis in operand.axes])

    def _mesh_dims(self, axis: str) -> list[int]:
        return [mesh_dim for mesh_dim, other in enumerate(self.split) if other == axis]

    def _ways(self, axis: str) -> int:
        return math.prod([self._mesh.size(mesh_dim) for mesh_dim in self._mesh_dims(axis)])

    def _lengths(self, axis: str) -> list[int]:
        """Lists every shard's length. Each dimension of the mesh cuts as `torch.chunk` does."""
        lengths = [self._size(axis)]
        for mesh_dim in self._mesh_dims(axis):
            count, pieces = self._mesh.size(mesh_dim), []
            for length in lengths:
                step = (length + count - 1) // count
                pieces += [min(step, length - i * step) for i in range(count)]
            lengths = pieces
        return lengths


def _from_local(
    local: Tensor, mesh: DeviceMesh, placements: Sequence[Placement], shape: Sequence[int]
) -> DTensor:
    ways = [1] * len(shape)
    for mesh_dim, placement in enumerate(placements):
        if isinstance(placement, Shard):
            ways[placement.dim] *= mesh.size(mesh_dim)
    if all(size % count == 0 for size, count in zip(shape, ways, strict=True)):
        return DTensor.from_local(local, mesh, placements, run_check=False)  # It keeps the layout.
    strides = tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))
    return DTensor.from_local(
        local.contiguous(), mesh, placements, shape=torch.Size(shape), stride=strides
    )
