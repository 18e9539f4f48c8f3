"""Checks and times a generated kernel before it is first chosen where it has never run."""

from __future__ import annotations

import os
import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ..backends.base import Backend, Implementation, Job, Verified
from ..backends.generated import compiler
from ..host import run_as
from ..host.devices import Device
from ..matching.graph import Graph
from . import records
from .plans import Launch, Plan
from .tuner import Tuner, is_empty

VARIABLE = "RELAX_BLAS_VET"


def applies(backends: Sequence[Backend], device: Device) -> bool:
    # A GPU that runs another's code would time it against its own libraries, which tells nothing.
    is_enabled = os.environ.get(VARIABLE, "0" if run_as.requested() else "1") != "0"
    generators = (x for each in backends if each.compiles for x in each.implementations.values())
    return bool(device.info and is_enabled) and not all(_has_run(x, device) for x in generators)


def is_untried(launch: Launch, device: Device) -> bool:
    """Whether it is a generated kernel that no GPU of this architecture has run."""
    return launch.backend.compiles and not _has_run(launch.implementation, device)


def _has_run(implementation: Implementation[Any], device: Device) -> bool:
    support = implementation.support_on(device.tuned_architecture)
    return bool(support and support.verified is Verified.HARDWARE)


class Vetter(Tuner):
    """A tuner that tries only each plan's untuned tactics, and only if the first plan is untried.

    It chooses no plan if all are wrong.
    """

    def choose(self, graph: Graph, plans: list[Plan]) -> Plan:
        first = plans[0][0]
        if not is_untried(first, self._device) or is_empty(plans):
            return plans[0]
        assert self._device.info
        if path := self._folder.find(self._key(plans), self._device.info.name):
            results = records.read(path).results
        else:
            try:
                self._build(plans)
                results = self._record(graph, plans)
            except Exception as error:  # noqa: BLE001  The model may have left the GPU no memory.
                message = f"{first.backend.name} could not be checked on {first.match.description}"
                warnings.warn(f"{message}: {error}", stacklevel=2)
                return next((x for x in plans if not is_untried(x[0], self._device)), plans[0])
        chosen = next(filter(None, (self._plan_of(result, plans) for result in results)), [])
        if not chosen or chosen[0].backend is first.backend:
            return chosen
        is_right = any(result.backend == first.backend.name for result in results)
        note = f"{first.backend.name}: it was {'slower' if is_right else 'wrong'} on this GPU"
        return [replace(launch, note=note) for launch in chosen]

    def _key(self, plans: list[Plan]) -> dict[str, Any]:
        return {**super()._key(plans), "vetted": compiler.find_toolchain().fingerprint}

    def _most_tactics(self) -> int:
        return 1

    def _build(self, plans: list[Plan]) -> None:
        """Compiles the kernels in parallel, which the trials would do one by one."""
        launches = [launch for plan in plans for launch in plan if launch.backend.compiles]
        jobs = [Job(launch.match.description, self._timed_device) for launch in launches]
        launches[0].backend.lower(jobs)
