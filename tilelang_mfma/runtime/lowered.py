"""What the simulator keeps of a lowered function, in a form that can be stored."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from tilelang import tvm
from tilelang.engine.lower import lower_with_context

from .expressions import operation, tirx
from .pointers import pointer_tables

_VERSION = 1


@dataclass(frozen=True)
class DeviceFunction:
    """One `T.Kernel` block."""

    dtypes: list[str]
    launch_tags: list[str]
    """What each value after the arguments is: `blockIdx.x` and so on."""
    plan: str | None
    lds_offsets: Mapping[str, int]
    """Where each buffer starts in the dynamic LDS."""
    pointer_tables: list[int]
    """Which arguments hold addresses."""


@dataclass(frozen=True, eq=False)
class Lowered:
    source: str
    host: Any
    kernels: Mapping[str, DeviceFunction]

    @classmethod
    def from_artifact(cls, artifact: Any) -> Lowered:
        (host,) = artifact.host_mod.functions.values()
        kernels = {
            str(func.attrs["global_symbol"]): DeviceFunction(
                dtypes=[str(var.dtype) for var in func.params],
                launch_tags=list(map(str, func.attrs["tirx.kernel_launch_params"])),
                plan=str(func.attrs["mfma.plan"]) if "mfma.plan" in func.attrs else None,
                lds_offsets=_lds_offsets(func.body),
                pointer_tables=pointer_tables(func),
            )
            for func in artifact.device_mod.functions.values()
        }
        return cls(artifact.kernel_source, tirx.PrimFunc(host.params, host.body), kernels)

    def dumps(self) -> bytes:
        kernels = {symbol: dataclasses.asdict(kernel) for symbol, kernel in self.kernels.items()}
        host = as_json(self.host)
        record = {"version": _VERSION, "source": self.source, "host": host, "kernels": kernels}
        return json.dumps(record).encode()

    @classmethod
    def loads(cls, content: bytes) -> Lowered:
        record = json.loads(content)
        kernels = {symbol: DeviceFunction(**fields) for symbol, fields in record["kernels"].items()}
        return cls(record["source"], tvm.ir.load_json(record["host"]), kernels)


def as_json(node: Any) -> str:
    """Serializes a TIR node without the paths of its source files, which must not be shipped."""
    graph = json.loads(tvm.ir.save_json(node))
    for entry in graph["nodes"]:
        if entry["type"] == "ir.SourceName":
            entry["data"] = ""
    return json.dumps(graph)


@contextlib.contextmanager
def lowering(context: Any, settings: Mapping[str, Any]) -> Iterator[None]:
    """Sets up TVM to lower a kernel again, without the warnings that compiling it gives."""
    passes = tvm.transform.PassContext(opt_level=3, config=dict(settings))
    with warnings.catch_warnings(), passes, context.target:
        warnings.simplefilter("ignore")
        yield


def lower_quietly(function: Any, context: Any, settings: Mapping[str, Any]) -> Lowered:
    with lowering(context, settings):
        return Lowered.from_artifact(lower_with_context(function, context))


def _lds_offsets(body: Any) -> dict[str, int]:
    """Finds each buffer's offset in the one allocation into which TileLang merges LDS."""
    whole, parts = {}, {}
    for node in _outer_statements(body):
        match node:
            case tirx.AllocBuffer(buffer=buffer) if buffer.scope() == "shared.dyn":
                whole[buffer.data] = buffer.name
            case tirx.Bind(value=tirx.Call(args=args) as call) if (
                operation(call) == "handle_add_byte_offset"
                and args[0] in whole
                and isinstance(args[1], tirx.IntImm)
            ):
                parts[node.var.name] = args[1].value
    return parts or dict.fromkeys(whole.values(), 0)


def _outer_statements(node: Any) -> Iterator[Any]:
    if isinstance(node, tirx.SeqStmt):
        for statement in node.seq:
            yield from _outer_statements(statement)
    elif isinstance(node, tirx.AttrStmt):
        yield from _outer_statements(node.body)
    else:
        yield node
