"""One side of a replay: a tree, the processes that compile with it, and their cached answers."""

from __future__ import annotations

import contextlib
import gzip
import hashlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import uuid
from dataclasses import dataclass
from importlib.metadata import version
from multiprocessing import Pipe
from pathlib import Path
from typing import Any

from benchmarks.files import write_whole
from benchmarks.replay.machine_code import MachineCode
from benchmarks.replay.trees import ReplayError, Tree

_ANSWER_VERSION = 1
"""Raise it when the worker's answers change."""
_TIMEOUT_SECONDS = 600
_ENVIRONMENT = {
    "TILELANG_DISABLE_CACHE": "0",
    "TILELANG_PRINT_ON_COMPILATION": "0",
    "TILELANG_MFMA_COMPILER": "zig",
    "CUDA_VISIBLE_DEVICES": "-1",
    "HIP_VISIBLE_DEVICES": "-1",
    "PYTHONWARNINGS": "ignore",
    **{f"{library}_NUM_THREADS": "1" for library in ("OMP", "OPENBLAS", "MKL")},
}


@dataclass(frozen=True)
class Failure:
    """A refusal, another exception, or the worker's death."""

    kind: str
    """The exception's nearest built-in class, as ours may be renamed; or "crash", or "hang"."""
    message: str
    details: str = ""

    def __str__(self) -> str:
        return f"{self.kind}: {' '.join(self.message.split())[:200]}"


class _Worker:
    """A process that imports one tree's code, and answers one request at a time."""

    def __init__(self, tree: Tree, cache: Path) -> None:
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("TILELANG_")}
        paths = {"PYTHONPATH": str(tree.root), "TILELANG_CACHE_DIR": str(cache / "builds")}
        self._log = tree.root / f"{uuid.uuid4().hex}.log"
        self._connection, theirs = Pipe()
        with theirs, self._log.open("wb") as log:
            self.process = subprocess.Popen(
                [sys.executable, Path(__file__).with_name("worker.py"), str(theirs.fileno())],
                cwd=tree.root,
                env=inherited | _ENVIRONMENT | paths | {"TMPDIR": tempfile.mkdtemp(dir=tree.root)},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )

    def ask(self, request: str, arguments: tuple[Any, ...]) -> Any:
        with contextlib.suppress(ConnectionError):  # `receive` says how the process ended.
            self._connection.send((request, arguments))
        if isinstance(reply := self.receive(), Failure):
            return reply
        answer, error = reply
        return Failure(*error) if error else answer

    def receive(self) -> Any:
        try:
            if self._connection.poll(_TIMEOUT_SECONDS):
                return self._connection.recv()
            kind, message = "hang", f"no answer after {_TIMEOUT_SECONDS} s"
        except (EOFError, ConnectionError):
            kind, message = "crash", f"the process died with status {self.process.wait()}"
        self.stop()
        return Failure(kind, message, self._log.read_text(errors="replace")[-2000:])

    def stop(self) -> None:
        """Ends the process and any compiler that it has started."""
        if self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()


class Side:
    """Gives each calling thread a worker of its own, when the cache first lacks an answer."""

    def __init__(self, tree: Tree, cache: Path, fresh: bool = False) -> None:
        self.tree, self._cache, self._fresh = tree, cache, fresh
        tools = [version(name) for name in ("tilelang", "ziglang", "torch", "numpy")]
        self._answers = cache / "trees" / _digest(_ANSWER_VERSION, tree.digest, tools)
        self._workers: dict[int, _Worker] = {}
        self._lock, self._closed = threading.Lock(), False

    def names(self) -> list[str]:
        """Lists the tree's benchmark rows, examples and operators."""
        return self._required("names")

    def draw(self, seed: int) -> tuple[str, str]:
        """Returns the chip and the source of the tree's program for this seed."""
        chip, source = self._required("drawn", seed)
        return chip, source

    def compile(self, name: str, source: str | None) -> MachineCode | Failure:
        answer = self._answer("compiled", name, source)
        return answer if isinstance(answer, Failure) else MachineCode(**answer)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for worker in self._workers.values():
                worker.stop()

    def _required(self, request: str, *arguments: Any) -> Any:
        if isinstance(answer := self._answer(request, *arguments), Failure):
            raise ReplayError(f"{self.tree.label} cannot list its kernels:\n{answer.details}")
        return answer

    def _answer(self, request: str, *arguments: Any) -> Any:
        """Failures are not cached, since a full disk or a killed compiler may have caused one."""
        path = self._answers / f"{_digest(request, arguments)}.json.gz"
        if not self._fresh:
            with contextlib.suppress(OSError, EOFError, ValueError):
                return json.loads(gzip.decompress(path.read_bytes()))
        if not isinstance(answer := self._worker().ask(request, arguments), Failure):
            write_whole(path, gzip.compress(json.dumps(answer).encode(), compresslevel=3))
        return answer

    def _worker(self) -> _Worker:
        with self._lock:
            if self._closed:
                raise ReplayError("the replay was interrupted")
            worker = self._workers.get(threading.get_ident())
            if worker and worker.process.poll() is None:
                return worker
            worker = self._workers[threading.get_ident()] = _Worker(self.tree, self._cache)
        if isinstance(greeting := worker.receive(), Failure):
            raise ReplayError(f"{self.tree.label} cannot be imported:\n{greeting.details}")
        return worker


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]
