"""Chooses among the families of GEMM kernels that an architecture has."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace
from math import ceil, sqrt
from typing import Protocol

from ....descriptions.gemm import Gemm
from ....host.devices import Device
from ...base import Priority, Support
from ..arguments import Fields
from ..compiler import Source
from ..generator import Generator
from . import blackwell, hopper, multistage, problem, sm80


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


# In order of preference. The first that accepts a GEMM takes it, but for the few rows at which the
# sm80 kernel is faster.
FAMILIES: tuple[Kernels, ...] = (hopper, blackwell, multistage)


def _with_features(gemm: Gemm, architecture: str) -> list[Kernels]:
    supports = ((family, family.SUPPORT.get(architecture)) for family in FAMILIES)
    return [family for family, own in supports if own and gemm.features() <= {*own.features}]


def _family(gemm: Gemm, architecture: str) -> Kernels | str:
    """The family that takes it, or else the reason of the preferred one."""
    reasons = []
    for family in _with_features(gemm, architecture):
        if not (reason := family.check(gemm, architecture)):
            return family
        reasons.append(reason)
    features = " with ".join(sorted(gemm.features()))
    return reasons[0] if reasons else f"it has no kernel for {features} on {architecture}"


def _support() -> Mapping[str, Support]:
    """The features of all families, verified as far as the preferred one's are."""
    merged: dict[str, Support] = {}
    for family in reversed(FAMILIES):
        for name, own in family.SUPPORT.items():
            others = merged[name].features if name in merged else ()
            features = (*(x for x in others if x not in own.features), *own.features)
            merged[name] = replace(own, features=features)
    return merged


class GemmGenerator(Generator[Gemm]):
    support = _support()

    def check_description(self, gemm: Gemm, device: Device) -> str | None:
        if not device.architectures:
            return "it needs to know the architecture; run RunCodegen inside `with target:`"
        families = (_family(gemm, name) for name in device.architectures)
        return next((reason for reason in families if isinstance(reason, str)), None)

    def priority(self, gemm: Gemm, device: Device) -> Priority:
        if gemm.routing or gemm.is_weight_only:
            return Priority.FASTER_THAN_LIBRARY

        def on(name: str) -> Priority:
            family = _family(gemm, name)
            own = Priority.LAST_RESORT if isinstance(family, str) else family.priority(gemm, name)
            if own is Priority.LAST_RESORT and not sm80.is_memory_bound(gemm):
                return own
            return max(own, sm80.priority(gemm, name))

        return min(map(on, device.architectures))

    def tactics(
        self, gemm: Gemm, architecture: str, m: int, batch: int, sm_count: int
    ) -> list[str]:
        if isinstance(family := _family(gemm, architecture), str):
            return []
        is_leading = max(m, 1) <= sm80.leading_rows(gemm, architecture)
        if gemm.routing:  # The experts that have rows, and how many those have.
            batch, each = min(batch, m), m / batch
            # One more tile for an expert costs most where it has few.
            m = ceil(each + sqrt(each)) if each < 192 else round(each)
        general = family.tactics(gemm, architecture, m, batch, sm_count)
        few = sm80.tactics(gemm, m, batch, sm_count)
        first, second = (few, general) if few and is_leading else (general, few)
        # The tuner times only the first few, among which both kernels should be.
        return [*first[:3], *second[:2], *first[3:], *second[2:]]

    def has_tactic(self, gemm: Gemm, device: Device, tactic: str) -> bool:
        """Records of earlier releases have the sm80 kernel's taller tiles, which still run."""
        is_older = sm80.TACTIC.fullmatch(tactic) and sm80.accepts(gemm)
        return bool(is_older) or super().has_tactic(gemm, device, tactic)

    def source(self, gemm: Gemm, architecture: str, tactic: str) -> Source:
        if sm80.TACTIC.match(tactic):
            return sm80.source(gemm, architecture, tactic)
        for family in FAMILIES:
            if architecture in family.SUPPORT and family.TACTIC.match(tactic):
                return family.source(gemm, architecture, tactic)
        raise ValueError(f'"{tactic}" is not a tactic of a GEMM on {architecture}')

    def arguments(self, gemm: Gemm) -> Fields:
        return problem.fields(gemm)
