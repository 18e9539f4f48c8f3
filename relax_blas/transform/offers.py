"""What the finders offer around each operator, as far as the backends accept it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from tvm import relax

from ..backends.base import Backend
from ..descriptions.signature import Description, Precision
from ..host.devices import Device
from ..ir.convolution import is_convolution
from ..matching.graph import Graph
from ..matching.match import Finder, Match
from ..tuning.plans import Launch


@dataclass(frozen=True)
class Declined:
    kind: str
    var: relax.Var
    reason: str
    # The least that was offered, if the operation could be described.
    match: Match | None = None

    @property
    def overhead(self) -> str | None:
        return self.match.description.overhead_if_declined() if self.match else None


@dataclass(frozen=True)
class Offer:
    """The ways to offload the operator `var` alone."""

    kind: str
    var: relax.Var
    # The first reading of the operands that a backend accepts, with ever fewer neighbours.
    matches: list[Match]
    # Each backend's longest.
    launches: list[Launch]
    # Whether that reading leaves some of the operands' producers to TVM.
    is_fallback: bool

    def holds_in(self, graph: Graph) -> bool:
        """Whether no claim has touched it, so that its finder would offer the same again."""
        bindings = frozenset().union(*(match.bindings for match in self.matches))
        inner = bindings.difference(self.matches[0].outputs)
        is_untouched = graph.claimed.isdisjoint(bindings) and graph.pinned.isdisjoint(inner)
        return is_untouched and not self.is_fallback


def precision_of(graph: Graph, match: Match, allowed: Precision) -> Precision:
    """What holds for one launch, which may have both matmuls and convolutions."""
    if allowed.conv_tf32 is None:
        return allowed
    convolves = (is_convolution(graph.values[part.var]) for part in match.parts)
    tf32 = all(allowed.conv_tf32 if each else allowed.tf32 for each in convolves)
    return Precision(tf32, allowed.fast_accumulation)


class Backends:
    """The backends that the plan may use, for one device and precision."""

    def __init__(self, backends: Sequence[Backend], device: Device, precision: Precision) -> None:
        self.usable, self._device, self._precision = list(backends), device, precision
        self._rejected: set[tuple[Backend, Description]] = set()

    def serving(self, kind: str) -> list[Backend]:
        return [backend for backend in self.usable if kind in backend.implementations]

    def refusal(self, backend: Backend, description: Description) -> str | None:
        implementation = backend.implementations[description.kind]
        description = description.with_precision(self._precision)
        if self._rejected and (backend, description) in self._rejected:
            return "it was wrong on this GPU"
        return implementation.check(description, self._device)

    def reject(self, launch: Launch) -> None:
        """From now on its backend refuses it."""
        description = launch.match.description.with_precision(self._precision)
        self._rejected.add((launch.backend, description))

    def accept(self, backend: Backend, description: Description) -> bool:
        return self.refusal(backend, description) is None

    def any_accepts(self, description: Description) -> bool:
        return any(self.accept(each, description) for each in self.serving(description.kind))

    def launch(
        self, backend: Backend, graph: Graph, match: Match, note: str | None = None
    ) -> Launch:
        description = match.description.with_precision(precision_of(graph, match, self._precision))
        overhead = backend.implementations[description.kind].overhead(description, self._device)
        return Launch(backend, replace(match, description=description), note, overhead=overhead)

    def offer(self, finder: Finder, var: relax.Var) -> Offer | Declined:
        if isinstance(readings := self._readings(finder, var), str):
            return Declined(finder.kind, var, readings)
        declined = None
        for matches in readings:
            answers = [self._longest(x, finder.graph, matches) for x in self.serving(finder.kind)]
            if launches := [answer for answer in answers if isinstance(answer, Launch)]:
                if declined:
                    note, overhead = declined.reason, declined.overhead
                    launches = [replace(x, note=note, overhead=overhead) for x in launches]
                return Offer(finder.kind, var, matches, launches, is_fallback=bool(declined))
            reason = "; ".join(map(str, answers)) or f"no backend that was named has {finder.kind}"
            least = matches[-1] if matches else None
            declined = declined or Declined(finder.kind, var, reason, least)
        assert declined
        return declined

    def _readings(self, finder: Finder, var: relax.Var) -> Iterator[list[Match]] | str:
        placed = var.ty.vdevice if isinstance(var.ty, relax.TensorType) else None
        if placed is not None and placed.target.kind.name != self._device.kind:
            return f"it is placed on a {placed.target.kind.name} device"
        return finder.alone(var)

    def _longest(self, backend: Backend, graph: Graph, matches: list[Match]) -> Launch | str:
        reason = None
        for match in matches:
            refusal = self.refusal(backend, match.description)
            if refusal is None:
                return self.launch(backend, graph, match, reason)
            reason = f"{backend.name}: {refusal}"
        return reason or f"{backend.name}: it cannot read the scales"
