"""Chooses a backend for each operation, and how much of its surroundings to give it."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial

from tvm import relax

from ..backends.base import Backend, Priority
from ..descriptions.signature import Description, Precision
from ..host.devices import Device
from ..matching.finders import FINDERS
from ..matching.graph import Graph
from ..matching.match import Finder, Match
from ..tuning.plans import Launch, Plan


@dataclass(frozen=True)
class Declined:
    kind: str
    var: relax.Var
    reason: str
    # The least that was offered, if the operation could be described.
    match: Match | None = None


# Picks from plans that are in the order of the untuned preference.
Chooser = Callable[[Graph, list[Plan]], Plan]


class Planner:
    def __init__(
        self,
        backends: Sequence[Backend],
        device: Device,
        precision: Precision,
        choose: Chooser | None = None,
    ) -> None:
        self.device, self.precision = device, precision
        self._backends, self._choose = list(backends), choose

    def plan(self, graph: Graph) -> Iterator[Launch | Declined]:
        for finder in (finder(graph) for finder in FINDERS.values()):
            for var in finder.anchors():
                if var in graph.claimed:
                    continue
                if isinstance(plans := self._plans(finder, var), Declined):
                    yield plans
                    continue
                for launch in self._choose(graph, plans) if self._choose else plans[0]:
                    graph.claim(launch.match.computed, launch.match.inputs)
                    yield launch

    def _readings(self, finder: Finder, var: relax.Var) -> Iterator[list[Match]] | str:
        placed = var.ty.vdevice if isinstance(var.ty, relax.TensorType) else None
        if placed is not None and placed.target.kind.name != self.device.kind:
            return f"it is placed on a {placed.target.kind.name} device"
        return finder.alone(var)

    def _launch(self, backend: Backend, match: Match, note: str | None = None) -> Launch:
        description = match.description.with_precision(self.precision)
        return Launch(backend, replace(match, description=description), note)

    def _refusal(self, backend: Backend, description: Description) -> str | None:
        implementation = backend.implementations[description.kind]
        return implementation.check(description.with_precision(self.precision), self.device)

    def _plans(self, finder: Finder, var: relax.Var) -> list[Plan] | Declined:
        if isinstance(readings := self._readings(finder, var), str):
            return Declined(finder.kind, var, readings)
        backends = [each for each in self._backends if finder.kind in each.implementations]
        first_refusal = None
        for matches in readings:
            answers = [self._longest(backend, matches) for backend in backends]
            if accepted := [answer for answer in answers if isinstance(answer, Launch)]:
                if first_refusal:
                    plans = [[replace(launch, note=first_refusal.reason)] for launch in accepted]
                else:
                    plans = self._widened(finder, var, accepted)
                plans.sort(key=self._preference, reverse=True)
                return plans if self._with_tools(plans) else self._plans(finder, var)
            reason = "; ".join(map(str, answers)) or f"no backend that was named has {finder.kind}"
            least = matches[-1] if matches else None
            first_refusal = first_refusal or Declined(finder.kind, var, reason, least)
        assert first_refusal
        return first_refusal

    def _longest(self, backend: Backend, matches: list[Match]) -> Launch | str:
        reason = None
        for match in matches:
            refusal = self._refusal(backend, match.description)
            if refusal is None:
                return self._launch(backend, match, reason)
            reason = f"{backend.name}: {refusal}"
        return reason or f"{backend.name}: it cannot read the scales"

    def _widened(self, finder: Finder, var: relax.Var, launches: list[Launch]) -> list[Plan]:
        """Each backend's plan for all the operators that one of them can run in a single launch."""
        groups = [
            self._launch(launch.backend, group)
            for launch in launches
            if (group := finder.together(var, partial(self._accepts, launch.backend)))
        ]
        widest = max((group.match.parts for group in groups), key=len, default=())
        others = [part.var for part in widest[1:]]
        one_by_one = [self._one_by_one(finder, launch, others) for launch in launches]
        return [[group] for group in groups] + one_by_one

    def _accepts(self, backend: Backend, description: Description) -> bool:
        return self._refusal(backend, description) is None

    def _one_by_one(self, finder: Finder, first: Launch, others: list[relax.Var]) -> Plan:
        plan = [first]
        with ExitStack() as trial:
            for var in others:
                last = plan[-1].match
                trial.enter_context(finder.graph.claiming(last.computed, last.inputs))
                readings = self._readings(finder, var)
                matches = [] if isinstance(readings, str) else next(readings)
                if isinstance(launch := self._longest(first.backend, matches), str):
                    break
                plan.append(launch)
        return plan

    def _preference(self, plan: Plan) -> tuple[bool, int, int, Priority]:
        priority = min(x.implementation.priority(x.match.description, self.device) for x in plan)
        parts = [part for launch in plan for part in launch.match.parts]
        fused = sum(len(set(part.fused) - {"cast"}) for part in parts)
        return priority != Priority.LAST_RESORT, len(parts) - len(plan), fused, priority

    def _with_tools(self, plans: list[Plan]) -> bool:
        """False if a backend that would be used lacks its compiler, and so has been dropped."""
        for plan in plans if self._choose else plans[:1]:
            backend = plan[0].backend
            if missing := backend.missing_tool():
                self._backends.remove(backend)
                if not self._backends:
                    raise RuntimeError(f"the {backend.name} backend cannot compile: {missing}")
                kind = plan[0].match.description.kind
                rest = (other.name for other in self._backends if kind in other.implementations)
                others = ", ".join(rest) or "TVM"
                warnings.warn(f"using {others} instead of {backend.name}: {missing}", stacklevel=2)
                return False
        return True
