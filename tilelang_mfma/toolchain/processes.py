"""Runs a compiler, so that neither a hopeless kernel nor an interrupt leaves it running."""

from __future__ import annotations

import contextlib
import math
import os
import signal
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import psutil

from tilelang_mfma.forks import NO_FORK

_LIMIT = "TILELANG_MFMA_COMPILE_SECONDS"
_DEFAULT_SECONDS = 600
_LONGEST_WAIT_SECONDS = 2**31 // 1000
"""The system's waits count milliseconds in 32 bits."""


class CompileTimeoutError(ValueError):
    """The compiler ran past its time limit, and was stopped."""


def start(*args: Any, **options: Any) -> subprocess.Popen[Any]:
    """Calls `Popen` while no thread can fork.

    A child forked meanwhile would hold the pipes open, and we would wait for it.
    """
    with NO_FORK:
        return subprocess.Popen(*args, **options)


def run(command: Sequence[str | Path]) -> subprocess.CompletedProcess[str]:
    """Runs a compiler under the time limit, and kills it and its children on any exception.

    The compiler stays in our process group, where Ctrl-C reaches it from any thread.
    """
    seconds = _time_limit()
    with start(
        command,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        errors="replace",
    ) as process:
        try:
            output, log = process.communicate(timeout=seconds)
        except subprocess.TimeoutExpired:
            raise CompileTimeoutError(
                f"{Path(command[0]).name} was still compiling after {seconds:g} seconds, and was "
                "stopped. The likely cause is tiles far beyond the registers: use smaller tiles or "
                f"more threads. To wait longer, set {_LIMIT} to more seconds, or to 0 for no limit"
            ) from None
        finally:
            if process.poll() is None:
                _kill_with_children(psutil.Process(process.pid))
                process.wait()
    if process.returncode == -signal.SIGINT:
        raise KeyboardInterrupt
    return subprocess.CompletedProcess(command, process.returncode, output, log)


def _time_limit() -> float | None:
    given = os.environ.get(_LIMIT, "")
    try:
        seconds = float(given or _DEFAULT_SECONDS)
    except ValueError:
        seconds = math.nan
    if math.isnan(seconds) or seconds < 0:
        raise ValueError(
            f"{_LIMIT} is {given!r}: set it to a number of seconds, or to 0 for no limit, "
            "or unset it"
        )
    return seconds if 0 < seconds < _LONGEST_WAIT_SECONDS else None


def _kill_with_children(process: psutil.Process) -> None:
    with contextlib.suppress(psutil.NoSuchProcess):
        process.suspend()  # So that it starts no child once they are listed.
        for child in process.children():
            _kill_with_children(child)
        process.kill()
