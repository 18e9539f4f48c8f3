"""Chooses among the planner's plans by their recorded or measured times."""

from __future__ import annotations

import statistics
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import tvm
from tvm import relax

from ..backends.base import m_buckets
from ..descriptions.sizes import volume
from ..descriptions.stored import record_key
from ..host.cache import cache_folder
from ..host.devices import Device
from ..matching.functions import leftover_function
from ..matching.graph import Graph
from ..target_libs import stock_pipeline
from . import records, stopwatch, trials
from .plans import Launch, Plan
from .records import Record, Result, Timing
from .sizes import TrialSizes

_TACTICS_PER_SIZE = 8
_LARGEST_TRIAL_ELEMENTS = 1 << 30
# Plans this close to the fastest are timed again.
_FINALISTS_WITHIN = 1.25


@dataclass(eq=False)
class _Candidate:
    plan: Plan
    timings: list[list[Timing]]
    # What the plan leaves to TVM, and what that reads.
    rest: Callable[..., object] | None
    inputs: list[relax.Expr]
    microseconds: float


def _with_margin(microseconds: float, is_untuned: bool) -> float:
    """The untuned choice stays unless another is faster by more than noise."""
    return microseconds * (0.99 if is_untuned else 1)


def _widest(plans: list[Plan]) -> Launch:
    """The launch that fuses most, whose description is the key of the record."""
    return max((plan[0] for plan in plans), key=lambda launch: len(launch.match.computed))


def is_empty(plans: list[Plan]) -> bool:
    signature = _widest(plans).match.description.signature
    return any(volume(signature.passed[index].shape).factor == 0 for index in signature.written)


class Tuner:
    def __init__(
        self, target: tvm.target.Target, device: Device, folder: str | Path | None
    ) -> None:
        self._target, self._device = target, device
        self._folder = records.Folder(Path(folder) if folder else cache_folder("tuning"))
        self._warned = False

    def _key(self, plans: list[Plan]) -> dict[str, Any]:
        backends = sorted((plan[0].backend for plan in plans), key=lambda backend: backend.name)
        return {
            "architecture": self._device.tuned_architecture,
            "libraries": {backend.name: backend.version() for backend in backends},
            **record_key(_widest(plans).match.description),
        }

    def choose(self, graph: Graph, plans: list[Plan]) -> Plan:
        description = _widest(plans).match.description
        if not trials.REFERENCES[description.kind].is_tunable or is_empty(plans):
            return plans[0]
        key = self._key(plans)
        gpu = self._device.info.name if self._device.info else None
        if gpu and not self._folder.find(key, gpu):
            self._record(graph, plans)
        # An older record may have been made when only the libraries accepted the problem.
        libraries = [plan for plan in plans if plan[0].backend.name != "cutlass"]
        for known in plans, libraries:
            if known and (path := self._folder.find(self._key(known), gpu)):
                return self._recorded(path, plans)
        if not self._warned:
            self._warned = True
            warnings.warn(
                f"some operations stay untuned: there is no {key['architecture']} GPU here, and "
                f"{self._folder.path} has no record for {description} with {key['libraries']}",
                stacklevel=2,
            )
        return plans[0]

    def _record(self, graph: Graph, plans: list[Plan]) -> list[Result]:
        assert self._device.info
        with stopwatch.on_gpu(self._device.index):
            results = self._measure(graph, plans, _widest(plans))
        self._folder.write(Record(self._key(plans), self._device.info.name, results))
        return results

    def _most_tactics(self) -> int:
        return _TACTICS_PER_SIZE

    @staticmethod
    def _plan_of(result: Result, plans: list[Plan]) -> Plan | None:
        form = result.backend, len(result.launches)
        return next((plan for plan in plans if (plan[0].backend.name, len(plan)) == form), None)

    def _recorded(self, path: Path, plans: list[Plan]) -> Plan:
        if not (results := records.read(path).results):
            description = _widest(plans).match.description
            raise RuntimeError(f"no candidate gave the right result for {description}; see {path}")
        for result in results:
            if plan := self._plan_of(result, plans):
                pairs = zip(plan, result.launches, strict=True)
                return [self._tuned(launch, timings, result, path) for launch, timings in pairs]
        return plans[0]

    def _tuned(self, launch: Launch, timings: list[Timing], result: Result, path: Path) -> Launch:
        for timing in timings:
            if not launch.implementation.has_tactic(
                launch.match.description, self._device, timing.tactic
            ):
                raise ValueError(
                    f"the tuning record {path} has the unknown tactic {timing.tactic!r}"
                )
        tactics = tuple((timing.max_m, timing.tactic) for timing in timings)
        return replace(launch, tactics=tactics, microseconds=result.microseconds)

    def _measure(self, graph: Graph, plans: list[Plan], widest: Launch) -> list[Result]:
        all_sizes = [
            TrialSizes.with_m(graph, widest.match, m) for m in m_buckets(widest.match.description)
        ]
        all_sizes[1:] = [sizes for sizes in all_sizes[1:] if _is_affordable(widest, sizes)]
        region = {var for plan in plans for launch in plan for var in launch.match.computed}
        candidates = []
        for plan in plans:
            launches = [[self._fastest(launch, sizes) for sizes in all_sizes] for launch in plan]
            if not all(map(all, launches)):
                continue
            timings = [list(filter(None, each)) for each in launches]
            totals = [sum(t.microseconds for t in same) for same in zip(*timings, strict=True)]
            rest, inputs = None, list[relax.Expr]()
            if left := region.difference(*(launch.match.computed for launch in plan)):
                function, inputs = leftover_function(graph, left)
                rest = self._compile(function)
                for index, sizes in enumerate(all_sizes):
                    specs = list(map(sizes.spec, inputs))
                    totals[index] += trials.time_function(rest, specs, self._device)
            candidates.append(
                _Candidate(plan, timings, rest, inputs, statistics.geometric_mean(totals))
            )
        if not candidates:
            return []
        best = min(each.microseconds for each in candidates)
        finalists = [each for each in candidates if each.microseconds <= _FINALISTS_WITHIN * best]
        if len(finalists) > 1:
            self._retime(finalists, all_sizes)
        untuned = candidates[0]
        candidates.sort(
            key=lambda x: (x not in finalists, _with_margin(x.microseconds, x is untuned))
        )
        return [
            Result(x.plan[0].backend.name, x.timings, round(x.microseconds, 2)) for x in candidates
        ]

    def _retime(self, finalists: list[_Candidate], all_sizes: list[TrialSizes]) -> None:
        """Times them again, interleaved, as the GPU's clock drifts with its temperature."""

        def trials_of(candidate: _Candidate, index: int) -> Iterator[trials.Trial]:
            sizes = all_sizes[index]
            for launch, timings in zip(candidate.plan, candidate.timings, strict=True):
                problem = launch.backend, launch.match.description, self._timed_device
                yield trials.of_tactic(*problem, sizes.symbols(launch.match), timings[index].tactic)
            if candidate.rest:
                specs = list(map(sizes.spec, candidate.inputs))
                yield trials.of_function(candidate.rest, specs, self._device)

        by_size = [
            trials.take_turns([list(trials_of(each, index)) for each in finalists], self._device)
            for index in range(len(all_sizes))
        ]
        for candidate, times in zip(finalists, zip(*by_size, strict=True), strict=True):
            candidate.microseconds = statistics.geometric_mean(times)

    @property
    def _timed_device(self) -> Device:
        return replace(self._device, architectures=(self._device.tuned_architecture,))

    def _fastest(self, launch: Launch, sizes: TrialSizes) -> Timing | None:
        description, symbols = launch.match.description, sizes.symbols(launch.match)
        device = self._timed_device
        m, batch = description.m.value(symbols), volume(description.batch).value(symbols)
        tactics = launch.implementation.candidates(description, device, m, batch)[
            : self._most_tactics()
        ]
        times = trials.time_tactics(launch.backend, description, device, symbols, tactics)
        best = min(times, key=lambda t: _with_margin(times[t], t == tactics[0]), default=None)
        return Timing(m, best, round(times[best], 2)) if best else None

    def _compile(self, function: relax.Function) -> Callable[..., object]:
        mod = tvm.IRModule({"main": function.with_attr("global_symbol", "main")})
        executable = tvm.compile(mod, self._target, relax_pipeline=stock_pipeline(self._target))
        return relax.VirtualMachine(executable, tvm.cuda(self._device.index))["main"]


def _is_affordable(launch: Launch, sizes: TrialSizes) -> bool:
    description = launch.match.description
    symbols = sizes.symbols(launch.match)
    elements = [volume(tensor.shape).value(symbols) for tensor in description.signature.passed]
    return sum(elements) <= _LARGEST_TRIAL_ELEMENTS
