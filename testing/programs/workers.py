"""Checks programs in other processes, so that an abort or a hang costs only that program."""

import gc
import multiprocessing
import os
import signal
import time
from multiprocessing.connection import wait

from .check import CRASHED, Outcome

_CONTEXT = multiprocessing.get_context("fork")  # A new worker then has nothing to import.


def _serve(check, connection, other_end):
    other_end.close()
    os.setpgid(0, 0)
    silence = os.open(os.devnull, os.O_WRONLY)
    os.dup2(silence, 1)
    os.dup2(silence, 2)
    gc.freeze()  # Else each full collection walks all of torch.
    while True:
        connection.send(check(connection.recv()))


class Worker:
    """A process that starts when it is first needed, and again if it dies."""

    def __init__(self, check, timeout):
        self._check, self._timeout, self._process = check, timeout, None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()

    def begin(self, case):
        if self._process is None:
            self.connection, theirs = _CONTEXT.Pipe()
            arguments = self._check, theirs, self.connection
            self._process = _CONTEXT.Process(target=_serve, args=arguments)
            self._process.start()
            os.setpgid(self._process.pid, self._process.pid)
            theirs.close()
        self.case, self._deadline = case, time.monotonic() + self._timeout
        self.connection.send(case)

    @property
    def time_left(self):
        return max(self._deadline - time.monotonic(), 0)

    def finish(self):
        if not self.connection.poll(self.time_left):
            self.stop()
            return Outcome(CRASHED, f"still running after {self._timeout:g} s")
        try:
            return self.connection.recv()
        except (EOFError, ConnectionError):
            return Outcome(CRASHED, f"the process died with status {self.stop()}")

    def check(self, case):
        self.begin(case)
        return self.finish()

    def stop(self):
        """Ends the process and any compiler that it has started. Returns its exit status."""
        if (process := self._process) is None:
            return None
        self._process = None
        os.killpg(process.pid, signal.SIGKILL)
        process.join()
        self.connection.close()
        return process.exitcode


def check_all(cases, workers):
    """Yields each case with its outcome, as they finish."""
    waiting, idle, busy = list(cases)[::-1], list(workers), []
    while waiting or busy:
        while waiting and idle:
            busy.append(idle.pop())
            busy[-1].begin(waiting.pop())
        ready = wait([one.connection for one in busy], min(one.time_left for one in busy))
        for worker in [one for one in busy if one.connection in ready or not one.time_left]:
            busy.remove(worker)
            idle.append(worker)
            yield worker.case, worker.finish()
