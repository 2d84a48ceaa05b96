"""Answers questions about the GPU as the chip would, and makes timing free."""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any
from unittest import mock

import tilelang
import torch

import tilelang_mfma

LDS_BYTES = {"gfx942": 64 * 1024, "gfx950": 160 * 1024}
_COMPUTE_UNITS = 4
"""Few, so that a persistent kernel runs several iterations on a small problem."""


def pretend(chip: str) -> None:
    """Makes torch and TileLang see this chip as the local GPU, for the rest of the process."""
    tilelang_mfma.enable(chip)
    capability = int(chip[3]), int(chip[4])
    properties = SimpleNamespace(
        name=chip,
        gcnArchName=chip,
        major=capability[0],
        minor=capability[1],
        multi_processor_count=_COMPUTE_UNITS,
        shared_memory_per_block=LDS_BYTES[chip],
        shared_memory_per_block_optin=LDS_BYTES[chip],
        warp_size=64,
    )
    event = SimpleNamespace(record=_answer(None), synchronize=_answer(None))
    event.elapsed_time = _answer(1.0)
    limits = SimpleNamespace(smem_cap=LDS_BYTES[chip], reg_cap=128 * 1024)
    answers = {
        "torch.cuda": {
            "Event": event,
            "Stream": None,
            "current_device": "cpu",
            "default_stream": None,
            "device": contextlib.nullcontext(),
            "empty_cache": None,
            "get_device_capability": capability,
            "get_device_name": chip,
            "get_device_properties": properties,
            "set_device": None,
            "stream": contextlib.nullcontext(),
            "synchronize": None,
        },
        "torch.cuda.profiler": {"start": None, "stop": None},
        "torch.profiler": {"profile": mock.MagicMock()},
        "tilelang.carver.arch": {"get_arch": limits},
        "tilelang.carver.arch.driver": {"get_num_sms": _COMPUTE_UNITS},
        "tilelang.profiler": {"do_bench": 1.0},
        "tilelang.profiler.bench": {"do_bench": 1.0},
        "tilelang.utils.device": {"get_max_dynamic_shared_memory": LDS_BYTES[chip]},
    }
    for module, functions in answers.items():
        for name, value in functions.items():
            setattr(importlib.import_module(module), name, _answer(value))
    torch.version.hip = "7.0"
    torch.compile = lambda function=None, **_: function or (lambda function: function)

    suffix = {"gfx942": ("fnuz", "fnuz"), "gfx950": ("fn", "")}[chip]
    fp8 = dict(zip(("e4m3", "e5m2"), suffix, strict=True))
    importlib.import_module("tilelang.language.fp8").determine_fp8_type = (
        lambda kind="e4m3", device=None: getattr(tilelang.language, f"float8_{kind}{fp8[kind]}")
    )


def _answer(value: Any) -> Callable[..., Any]:
    return lambda *_, **__: value
