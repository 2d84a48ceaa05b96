"""Runs a function in a forked process, so that a crash or a hang costs one case."""

from __future__ import annotations

import faulthandler
import os
import pickle
import signal
import sys
import tempfile
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import IO, Generic, NoReturn, TypeVar

Value = TypeVar("Value")

_LOG_BYTES = 6000


@dataclass(frozen=True)
class Finished(Generic[Value]):
    value: Value | None
    error: str
    """Empty if the function returned."""
    log: str
    """The end of what it printed."""
    seconds: float


def isolated(function: Callable[[], Value], timeout: int = 0) -> Finished[Value]:
    """Runs the function in a forked process. A `timeout` of 0 sets no limit."""
    with tempfile.TemporaryFile() as reply, tempfile.TemporaryFile() as log:
        sys.stdout.flush()
        sys.stderr.flush()
        if (child := os.fork()) == 0:
            _serve(function, timeout, reply, log)
        _, status, usage = os.wait4(child, 0)
        code = os.waitstatus_to_exitcode(status)
        reply.seek(0)
        if content := reply.read():
            value, error = pickle.loads(content)
        elif code == -signal.SIGALRM:
            value, error = None, f"timed out after {timeout} s"
        else:
            value, error = None, f"crashed: {signal.Signals(-code).name if code < 0 else code}"
        log.seek(max(0, log.seek(0, os.SEEK_END) - _LOG_BYTES))
        printed = log.read().decode(errors="replace")
    return Finished(value, error, printed, usage.ru_utime + usage.ru_stime)


def summary(error: BaseException) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())[:300]


def _serve(
    function: Callable[[], object], timeout: int, reply: IO[bytes], log: IO[bytes]
) -> NoReturn:
    try:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
        sys.stdout = sys.stderr = os.fdopen(1, "w", buffering=1, closefd=False)
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        faulthandler.register(signal.SIGALRM, 2, chain=True)
        signal.alarm(timeout)
        try:
            answer = function(), ""
        except BaseException as error:
            traceback.print_exc()
            answer = None, summary(error)
        pickle.dump(answer, reply)
        reply.flush()
    finally:
        os._exit(0)
