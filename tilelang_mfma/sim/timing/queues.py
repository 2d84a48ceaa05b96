"""The two things that a compute unit's SIMDs share: the LDS, and the way to global memory.

Both serve requests in order, so a request's whole future is known when it is issued. Each
`request` returns when the wave may go on, and when a wait for the request would end.
"""

from __future__ import annotations

from collections import deque

from tilelang_mfma.arch import SIMDS_PER_CU
from tilelang_mfma.sim.results import TraceEntry
from tilelang_mfma.sim.timing.operations import Category, Operation
from tilelang_mfma.sim.timing.parameters import ISSUE, Parameters


class LdsQueue:
    """One set of banks behind a short queue for each pair of SIMDs.

    A read leaves the wave as soon as the queue has room. A write holds the wave until it reaches
    the head of the queue and its data has crossed the pair's bus.
    """

    def __init__(self, chip: Parameters) -> None:
        self._latency = chip.lds_latency
        self._banks_free = 0
        self._served = [
            deque([0] * chip.lds_queue, chip.lds_queue) for _ in range(SIMDS_PER_CU // 2)
        ]

    def request(
        self, now: int, simd: int, operation: Operation, entry: TraceEntry
    ) -> tuple[int, int]:
        served = self._served[simd // 2]
        head = max(now, served[-1])
        self._banks_free = max(self._banks_free, now) + entry.lds_cycles
        accepted = head if operation.kind is Category.LDS_WRITE else max(now, served[0])
        transfer = operation.issue - ISSUE
        served.append(max(self._banks_free, head + max(entry.lds_cycles, transfer)))
        return accepted + operation.issue, served[-1] + self._latency


class MemoryQueue:
    """L1 takes one request at a time, while it has room for the bytes that are on their way."""

    def __init__(self, chip: Parameters) -> None:
        self._chip = chip
        self._free = 0
        self._admitted = deque([0] * chip.l1_queue, chip.l1_queue)
        self._in_flight: deque[tuple[int, int]] = deque()
        self._room = chip.l1_bytes_in_flight

    def request(self, now: int, operation: Operation, entry: TraceEntry) -> tuple[int, int]:
        chip = self._chip
        accepted = max(now, self._admitted[0])
        start = max(now, self._free)
        self._room -= entry.global_bytes
        while self._room < 0:
            returned, size = self._in_flight.popleft()
            start = max(start, returned)
            self._room += size
        self._admitted.append(start)
        if operation.kind is Category.SCRATCH:  # Lanes are interleaved, so it always coalesces.
            cycles, latency = operation.l1, chip.scratch_latency
        else:
            cycles = max(operation.l1, chip.l1_per_line * entry.global_lines)
            latency = chip.memory_latency
        self._free = start + cycles
        self._in_flight.append((self._free + latency, entry.global_bytes))
        return accepted + operation.issue, self._free + latency
