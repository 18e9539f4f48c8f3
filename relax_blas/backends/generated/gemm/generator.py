"""Chooses among the families of GEMM kernels that an architecture has."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from math import ceil, sqrt
from typing import Protocol

from ....descriptions.gemm import Gemm
from ....host.devices import Device
from ...base import ANY_M, Priority, Support
from ..arguments import Fields
from ..compiler import Source
from ..generator import Generator
from . import blackwell, hopper, problem, sm80


class Kernels(Protocol):
    """The module of one family."""

    SUPPORT: dict[str, Support]
    TACTIC: re.Pattern[str]  # Matches the start of its tactics, and of no other family's.

    def check(self, gemm: Gemm, architecture: str) -> str | None:
        """Why it cannot run a GEMM whose features it supports, if so."""

    def priority(self, gemm: Gemm, architecture: str) -> Priority: ...

    def tactics(
        self, gemm: Gemm, architecture: str, m: int, batch: int, sm_count: int
    ) -> list[str]: ...

    def source(self, gemm: Gemm, architecture: str, tactic: str) -> Source: ...


@dataclass(frozen=True)
class Family:
    name: str
    kernels: Kernels
    # Beyond this M it is slow, so it takes only experts there, which no library could run.
    most_rows: int = ANY_M
    # Up to this M it is faster than the families before it.
    leading_rows: Callable[[Gemm], int] = lambda _: 0

    def refusal(self, gemm: Gemm, architecture: str) -> str | None:
        reason = self.kernels.check(gemm, architecture)
        rows = ANY_M if gemm.most_rows is None else min(gemm.most_rows, ANY_M)
        if not (reason or gemm.routing) and rows > self.most_rows:
            return f"M must be known to be at most {self.most_rows}"
        return reason


# In order of preference.
FAMILIES = (
    Family("Hopper", hopper),
    Family("Blackwell", blackwell),
    Family("sm80", sm80, sm80.MOST_ROWS, sm80.leading_rows),
)


def _on(architecture: str) -> list[Family]:
    return [family for family in FAMILIES if architecture in family.kernels.SUPPORT]


def _with_features(gemm: Gemm, architecture: str) -> list[Family]:
    needed = gemm.features()
    return [x for x in _on(architecture) if needed <= {*x.kernels.SUPPORT[architecture].features}]


def _refusal(gemm: Gemm, architecture: str) -> str | None:
    """None if any family accepts it; else the reason of the preferred one."""
    families, features = _with_features(gemm, architecture), " with ".join(sorted(gemm.features()))
    reasons = [family.refusal(gemm, architecture) for family in families]
    if not families:
        return f"it has no kernel for {features} on {architecture}"
    if not all(reasons):
        return None
    if families[0].most_rows == ANY_M:
        return reasons[0]
    only = f"it has {features} on {architecture} only in the {families[0].name} kernel"
    return f"{only}, for which {reasons[0]}"


def _support() -> Mapping[str, Support]:
    """The features of all families, verified as far as the preferred one's are."""
    merged: dict[str, Support] = {}
    for family in reversed(FAMILIES):
        for name, own in family.kernels.SUPPORT.items():
            others = merged[name].features if name in merged else ()
            features = (*(x for x in others if x not in own.features), *own.features)
            merged[name] = replace(own, features=features)
    return merged


class GemmGenerator(Generator[Gemm]):
    support = _support()

    def check_description(self, gemm: Gemm, device: Device) -> str | None:
        if not device.architectures:
            return "it needs to know the architecture; run RunCodegen inside `with target:`"
        return next(filter(None, (_refusal(gemm, name) for name in device.architectures)), None)

    def priority(self, gemm: Gemm, device: Device) -> Priority:
        if gemm.routing or gemm.is_weight_only:
            return Priority.FASTER_THAN_LIBRARY

        def best(name: str) -> Priority:
            able = (x.kernels for x in _with_features(gemm, name) if not x.refusal(gemm, name))
            return max((x.priority(gemm, name) for x in able), default=Priority.LAST_RESORT)

        return min(map(best, device.architectures))

    def tactics(
        self, gemm: Gemm, architecture: str, m: int, batch: int, sm_count: int
    ) -> list[str]:
        families = _with_features(gemm, architecture)
        families.sort(key=lambda family: max(m, 1) > family.leading_rows(gemm))
        if gemm.routing:  # The experts that have rows, and how many those have.
            batch, each = min(batch, m), m / batch
            # One more tile for an expert costs most where it has few.
            m = ceil(each + sqrt(each)) if each < 192 else round(each)
        able = [x for x in families if not x.kernels.check(gemm, architecture)]
        offers = [(x, x.kernels.tactics(gemm, architecture, m, batch, sm_count)) for x in able]
        fast = [offer for family, offer in offers if offer and m <= family.most_rows]
        first, *others = fast or [offer for _, offer in offers if offer] or [[]]
        # The tuner times only the first few, among which every family should be.
        heads = [*first[:3], *(tactic for offer in others for tactic in offer[:2])]
        return [*heads, *first[3:], *(tactic for offer in others for tactic in offer[2:])]

    def source(self, gemm: Gemm, architecture: str, tactic: str) -> Source:
        for family in _on(architecture):
            if family.kernels.TACTIC.match(tactic):
                return family.kernels.source(gemm, architecture, tactic)
        raise ValueError(f'"{tactic}" is not a tactic of a GEMM on {architecture}')

    def arguments(self, gemm: Gemm) -> Fields:
        return problem.fields(gemm)
