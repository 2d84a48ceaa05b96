"""One kernel of the corpus: how to call it at a small size and at a real one."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch

import tilelang_mfma
from benchmarks.corpus.calls import Call, caught
from benchmarks.corpus.libraries import importable
from tilelang_mfma.arch import get_arch

CHIPS = ("gfx942", "gfx950")

Outcome = tuple[Any, Callable[[], Any]]
"""A tensor or several, and a function that computes what they should be with torch."""


@dataclass(frozen=True)
class Case:
    name: str
    """`library/kernel`."""
    kind: str
    host: Callable[..., Outcome]
    """Takes the chip and the sizes. It makes inputs, and calls the library as its users do."""
    small: Mapping[str, Any]
    real: Mapping[str, Any]
    index: int = 0
    """Which of the host's kernel calls is timed. The check covers them all."""
    tolerance: float = 0.01
    chips: tuple[str, ...] = CHIPS

    @property
    def library(self) -> str:
        return self.name.partition("/")[0]

    def run(self, chip: str, small: bool, answer: Callable[[Call], Any]) -> Outcome:
        """Runs the host code on seeded inputs. `answer` takes the place of each kernel."""
        tilelang_mfma.enable(chip)
        # On a whole chip, a library would split a small problem, or give it other tiles.
        arch = replace(get_arch(chip), compute_units=1) if small else get_arch(chip)
        with importable(self.library, arch), caught(chip, answer), _repeatable():
            return self.host(arch, **(self.small if small else self.real))

    def calls(self, chip: str, small: bool) -> tuple[list[Call], Outcome]:
        """Lists the host's kernel calls, and runs none: each returns zeros."""
        calls: list[Call] = []
        return calls, self.run(chip, small, lambda call: calls.append(call) or call.zeros())

    def call(self, chip: str, small: bool) -> Call:
        return self.calls(chip, small)[0][self.index]


class Cases(dict[str, Case]):
    def add(
        self, name: str, kind: str, small: Mapping[str, Any], real: Mapping[str, Any], **more: Any
    ) -> Callable[[Callable[..., Outcome]], Callable[..., Outcome]]:
        """Adds the decorated host function. `small` gives only the sizes that differ."""

        def decorate(host: Callable[..., Outcome]) -> Callable[..., Outcome]:
            self[name] = Case(name, kind, host, {**real, **small}, real, **more)
            return host

        return decorate


@contextmanager
def _repeatable() -> Iterator[None]:
    """Seeds torch, and has `torch.empty` fill tensors with NaN or the largest integer."""
    before = torch._C._get_deterministic_algorithms()
    torch._C._set_deterministic_algorithms(True)  # The public name imports all of Inductor.
    try:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            yield
    finally:
        torch._C._set_deterministic_algorithms(before)
