"""What the generators of every kind share: the plan, and building its kernels."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

from ...descriptions.sizes import volume
from ...host import arch
from ...host.devices import Device, assembled_for
from ..base import Implementation, Job, Kind, Lowered, Tactics, m_buckets
from . import compiler
from .arguments import Fields, plan_of

# An H100's, for compiling without the GPU.
_TYPICAL_SM_COUNT = 132


class Generator(Implementation[Kind]):
    @abstractmethod
    def tactics(
        self, description: Kind, architecture: str, m: int, batch: int, sm_count: int
    ) -> list[str]:
        """Every tactic on one architecture, the untuned choice first."""

    @abstractmethod
    def source(self, description: Kind, architecture: str, tactic: str) -> compiler.Source:
        """A kernel that exports the entry of src/kernels/abi/entry.h."""

    @abstractmethod
    def arguments(self, description: Kind) -> Fields:
        """A value for each field of the struct that the kernel's entry fills."""

    def candidates(self, description: Kind, device: Device, m: int, batch: int) -> list[str]:
        return self.tactics(description, device.tuned_architecture, m, batch, _sm_count(device))

    def lower(self, jobs: Sequence[Job[Kind]]) -> list[Lowered]:
        return built([self.generate(job) for job in jobs])

    def generate(self, job: Job[Kind]) -> tuple[dict[str, Any], list[compiler.Source]]:
        """The plan, and the distinct sources that it indexes."""
        indices: dict[compiler.Source, int] = {}
        architectures = []
        for name in job.device.architectures:
            binaries = []
            for max_m, tactic in self._chosen(job, name):
                index = indices.setdefault(self.source(job.description, name, tactic), len(indices))
                binaries.append({"max_m": max_m, "choice": index, "tactic": tactic})
            capability = arch.parse(assembled_for(name))[0]
            architectures.append({"capability": capability, "binaries": binaries})
        passed = plan_of(self.arguments(job.description))
        return {"architectures": architectures, **passed}, list(indices)

    def _chosen(self, job: Job[Kind], architecture: str) -> Tactics:
        if job.tactics and architecture == job.device.tuned_architecture:
            return job.tactics
        batch, sm_count = volume(job.description.batch).factor, _sm_count(job.device)
        return tuple(
            (m, self.tactics(job.description, architecture, m, batch, sm_count)[0])
            for m in m_buckets(job.description)
        )


def built(generated: Sequence[tuple[dict[str, Any], list[compiler.Source]]]) -> list[Lowered]:
    """Compiles the sources of all these plans in parallel."""
    flat = [source for _, sources in generated for source in sources]
    binaries = dict(zip(flat, compiler.build(flat), strict=True))
    return [Lowered(plan, [binaries[s] for s in sources]) for plan, sources in generated]


def _sm_count(device: Device) -> int:
    return device.info.sm_count if device.info else _TYPICAL_SM_COUNT
