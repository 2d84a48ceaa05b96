"""One tuning run: prune, then time or estimate what is left, and save the outcome."""

from __future__ import annotations

import dataclasses
import functools
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tilelang
import torch
from tilelang.env import env
from tilelang.transform.pass_config import normalize_pass_configs
from tqdm.auto import tqdm

from tilelang_mfma import sim, toolchain
from tilelang_mfma.runtime.adapter import executable_of, package_stamp
from tilelang_mfma.runtime.devices import copies
from tilelang_mfma.sim import timing
from tilelang_mfma.toolchain.store import Store, digest, digest_files

from .pruning import prune
from .records import Config, Trial, Tuning, describe, summary

_STORE = Store("tuning")

Timer = Callable[[list[Config]], list[Trial]]


@dataclass(frozen=True)
class Search:
    configs: Sequence[Config]
    elaborate: Callable[[Config], Any]
    """Makes a configuration's `T.prim_func`."""
    compile: Callable[[Config], Any]
    target: Any
    compile_args: Any
    profile_args: Any
    """These two are TileLang's records of the tuner's options."""
    timer: Timer | None
    """Compiles, checks and times configurations on the GPU. None where there is no such GPU."""

    def run(self) -> Tuning:
        funcs, reasons = self._elaborate_all()
        key = self._key(funcs)
        saving = not env.is_autotune_cache_disabled()
        if saving and (saved := _STORE.get(key)) is not None:
            tuning = Tuning.loads(saved, self.configs)
            _announce(tuning, f"from {_STORE.path(key)}")
            return tuning

        options = normalize_pass_configs(self.compile_args.pass_configs)
        reasons |= prune(self.configs, funcs, self.target, options)
        for index, reason in sorted(reasons.items()):
            _say(f"dropped {describe(self.configs[index])}: {reason}")
        kept = [config for index, config in enumerate(self.configs) if index not in reasons]
        if self.timer is None:
            outcomes, checked = self._estimate(kept)
        else:
            outcomes, checked = self.timer(kept) if kept else [], self._checks
        results = iter(outcomes)
        trials = tuple(
            Trial(config, reason=reasons[index]) if index in reasons else next(results)
            for index, config in enumerate(self.configs)
        )
        tuning = Tuning("estimated" if self.timer is None else "timed", trials, checked)
        if not tuning.ranking:
            causes = "".join(f"\n  {describe(trial.config)}: {trial.reason}" for trial in trials)
            raise RuntimeError(f"none of the {len(trials)} configurations can be used:{causes}")
        if saving:
            _STORE.put(key, tuning.dumps())
        _announce(tuning, f"of {len(trials)} configurations")
        return tuning

    @property
    def _checks(self) -> bool:
        return self.profile_args.ref_prog is not None and not self.profile_args.skip_check

    def _elaborate_all(self) -> tuple[dict[int, Any], dict[int, str]]:
        funcs, errors = {}, {}
        for index, config in enumerate(self.configs):
            try:
                funcs[index] = self.elaborate(config)
            except Exception as error:
                errors[index] = error
        if not funcs:
            raise errors[0]
        return funcs, {i: f"its function raised: {summary(error)}" for i, error in errors.items()}

    def _key(self, funcs: Mapping[int, Any]) -> str:
        """An estimate's key names the model and a timing's the GPU, so neither finds the other."""
        if self.timer is None:
            judge = ("estimated", _model_stamp())
        else:
            judge = ("timed", torch.cuda.get_device_name())
        return digest(
            judge,
            [(index, func.script(show_meta=True)) for index, func in funcs.items()],
            list(map(describe, self.configs)),
            (str(self.target), hash(self.compile_args), hash(self.profile_args), self._checks),
            (package_stamp(), tilelang.__version__, toolchain.find_compiler().identity),
        )

    def _estimate(self, configs: Sequence[Config]) -> tuple[list[Trial], bool]:
        """Traces one workgroup of each. Only the best is run in full, and only to check it."""
        trials = [
            self._estimate_one(config)
            for config in tqdm(configs, desc="Estimating (no GPU)", delay=1, leave=False)
        ]
        ranked = [index for index, trial in enumerate(trials) if trial.cost is not None]
        for index in sorted(ranked, key=lambda i: trials[i].cost or 0) if self._checks else ():
            try:
                self._check(self.compile(configs[index]))
            except sim.LaunchTooLarge:
                _say("the problem is too large to simulate, so ref_prog was not used")
                break
            except (AssertionError, sim.SimulationError) as error:
                trials[index] = Trial(configs[index], reason=f"is wrong: {summary(error)}")
            else:
                return trials, True
        return trials, False

    def _estimate_one(self, config: Config) -> Trial:
        try:
            with warnings.catch_warnings(action="ignore", category=toolchain.SpillWarning):
                kernel = self.compile(config)
        except toolchain.MissingCompilerError:
            raise
        except (ValueError, RuntimeError) as error:
            return Trial(config, reason=f"does not compile: {summary(error)}")
        executable = executable_of(kernel)
        try:
            inputs = self._supplied(kernel) or executable.signature.made_up_inputs({})
        except ValueError as error:
            raise ValueError(
                f"tuning {executable.signature.name} needs example inputs for its dynamic sizes "
                "and scalars: call it under `with set_autotune_inputs(...)`, or give supply_prog"
            ) from error
        launches = executable.launches(inputs)
        try:
            runs = [launch.sample(sanitize=False) for launch in launches]
            cycles = sum(timing.estimate(run).kernel_cycles for run in runs)
        except (ValueError, sim.SimulationError) as error:
            return Trial(config, reason=f"does not run: {summary(error)}")
        return Trial(config, cost=cycles)

    def _supplied(self, kernel: Any) -> list[Any] | None:
        if (supply := self.profile_args.supply_prog) is None:
            return None
        wanted = [param for i, param in enumerate(kernel.params) if i not in kernel.out_idx]
        return copies(supply(wanted), "cpu")

    def _check(self, kernel: Any) -> None:
        options = self.profile_args
        profiler = kernel.get_profiler(options.supply_type)
        inputs = self._supplied(kernel) or profiler.run_once(lambda *made: list(made))
        # The kernel goes first, so that one too large to simulate costs no reference run.
        outputs = kernel(*copies(inputs, "cpu"))
        profiler = dataclasses.replace(profiler, adapter=lambda *_: outputs)
        if options.manual_check_prog is not None:
            profiler.manual_assert_close(options.ref_prog, inputs, options.manual_check_prog)
        else:
            tolerances = options.atol, options.rtol, options.max_mismatched_ratio
            profiler.assert_allclose(options.ref_prog, inputs, *tolerances)


@functools.cache
def _model_stamp() -> str:
    return digest_files(Path(sim.__file__).parent.rglob("*.py"))


def _announce(tuning: Tuning, origin: str) -> None:
    if tuning.method == "timed":
        basis = f"timed at {tuning.latency:.4f} ms"
    else:
        basis = f"estimated at {tuning.best.cost:,.0f} cycles, not timed: there is no such GPU here"
    _say(f"best {origin}: {describe(tuning.best.config)} ({basis})")


def _say(message: str) -> None:
    tqdm.write(f"tilelang-mfma: {message}", file=sys.stderr)
