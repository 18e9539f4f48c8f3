"""Chooses the family of kernels for an architecture, and passes it the operands."""

from __future__ import annotations

from dataclasses import replace
from math import ceil, sqrt
from types import ModuleType

from ....descriptions.gemm import Gemm
from ....host.devices import Device
from ...base import Priority, Support
from ..arguments import Fields
from ..compiler import Source
from ..generator import Generator
from . import blackwell, hopper, portable, problem

# Up to so many rows, the portable kernel is also the faster one on Hopper.
_PORTABLE_FIRST, _FEW_ROUTES = 16, 32
# Below this a GEMM is over too soon to be worth the seconds that its kernel takes to compile.
_LEAST_WEIGHTS = 1 << 18


def _family(architecture: str) -> ModuleType | None:
    return next((each for each in (hopper, blackwell) if architecture in each.SUPPORT), None)


def _own_refusal(gemm: Gemm, architecture: str) -> str | None:
    """That of the architecture's own family."""
    if not (family := _family(architecture)):
        return f"on {architecture} it has only the portable kernel"
    if missing := sorted(gemm.features().difference(family.SUPPORT[architecture].features)):
        return f"it has {' or '.join(missing)} on {architecture} only in the portable kernel"
    return family.check(gemm, architecture)


def _has_few_rows(gemm: Gemm, most: int) -> bool:
    """An expert has few rows, as far as it matters: no library could run it instead."""
    is_few = gemm.most_rows is not None and gemm.most_rows <= most
    return (is_few or bool(gemm.routing)) and not portable.check(gemm)


def _support() -> dict[str, Support]:
    merged = portable.SUPPORT | hopper.SUPPORT
    for name, own in blackwell.SUPPORT.items():
        merged[name] = replace(own, features=merged[name].features + own.features)
    return merged


class GemmGenerator(Generator[Gemm]):
    support = _support()

    def check_description(self, gemm: Gemm, device: Device) -> str | None:
        if not device.architectures:
            return "it needs to know the architecture; run RunCodegen inside `with target:`"
        reason = next(filter(None, (_own_refusal(gemm, x) for x in device.architectures)), None)
        if not reason or _has_few_rows(gemm, portable.MOST_ROWS):
            return None
        if reason.endswith("portable kernel"):
            few = f"M must be known to be at most {portable.MOST_ROWS}"
            return f"{reason}, for which {portable.check(gemm) or few}"
        return reason

    def priority(self, gemm: Gemm, device: Device) -> Priority:
        names = device.architectures
        if gemm.routing or gemm.has_narrow_weights:
            return Priority.FASTER_THAN_LIBRARY
        if gemm.is_fp8 and any(_family(name) is blackwell for name in names):
            return Priority.LAST_RESORT  # These kernels have never been run.
        if any(_family(name) is not hopper for name in names):
            return Priority.IF_IT_FUSES_MORE
        weights = gemm.products[0].n.factor * gemm.k.factor
        is_decode = weights >= _LEAST_WEIGHTS and (
            _has_few_rows(gemm, _PORTABLE_FIRST)
            or (bool(gemm.m.symbols) and _has_few_rows(gemm, portable.MOST_ROWS))
        )
        is_faster = is_decode or (not _own_refusal(gemm, names[0]) and hopper.beats_library(gemm))
        return Priority.FASTER_THAN_LIBRARY if is_faster else Priority.IF_IT_FUSES_MORE

    def tactics(
        self, gemm: Gemm, architecture: str, m: int, batch: int, sm_count: int
    ) -> list[str]:
        is_few = m <= (
            _FEW_ROUTES if gemm.routing else 8 if gemm.has_narrow_weights else _PORTABLE_FIRST
        )
        if gemm.routing:  # The experts that have rows, and how many those have.
            batch, each = min(batch, m), m / batch
            # One more tile for an expert costs most where it has few.
            m = ceil(each + sqrt(each)) if each < 192 else round(each)
        family = None if _own_refusal(gemm, architecture) else _family(architecture)
        own = family.tactics(gemm, architecture, m, batch, sm_count) if family else []
        if portable.check(gemm) or (own and m > portable.MOST_ROWS):
            return own
        others = portable.tactics(gemm, m, batch, sm_count)
        first, second = (others, own) if is_few or not own else (own, others)
        # The tuner times only the first few, among which both kernels should be.
        return [*first[:3], *second[:2], *first[3:], *second[2:]]

    def source(self, gemm: Gemm, architecture: str, tactic: str) -> Source:
        family = portable if portable.is_tactic(tactic) else _family(architecture)
        assert family
        return family.source(gemm, architecture, tactic)

    def arguments(self, gemm: Gemm) -> Fields:
        return problem.fields(gemm)
