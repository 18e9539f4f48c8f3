"""What the generators of every kind share: the plan, and building its kernels."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from ...descriptions.sizes import Size, volume
from ...descriptions.stored import to_json
from ...host import arch
from ...host.devices import Device
from ..base import Implementation, Job, Kind, Lowered, Tactics, m_buckets
from . import compiler
from .arguments import Fields, plan_of

# An H100's, for compiling without the GPU.
_TYPICAL_SM_COUNT = 132


@dataclass
class Parameters:
    """What the runtime hands to a kernel's entry: these arguments' addresses, and these sizes.

    They are not in the source, so that operations of different sizes can share a binary.
    """

    buffers: list[int] = field(default_factory=list)
    sizes: list[Size] = field(default_factory=list)


class Generator(Implementation[Kind]):
    @abstractmethod
    def tactics(
        self, description: Kind, architecture: str, m: int, batch: int, sm_count: int
    ) -> list[str]:
        """Every tactic on one architecture, the untuned choice first."""

    @abstractmethod
    def source(self, description: Kind, architecture: str, tactic: str) -> compiler.Source:
        """A kernel that exports the entry of src/kernels/abi/entry.h."""

    def arguments(self, description: Kind) -> Fields:
        """A value for each field of the struct that the kernel's entry fills."""
        return {}

    def parameters(self, description: Kind) -> Parameters:
        """In the order in which the kernel reads them, if it has no named `arguments`."""
        raise NotImplementedError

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
            architectures.append({"capability": arch.parse(name)[0], "binaries": binaries})
        fields = self.arguments(job.description)
        passed = plan_of(fields) if fields else to_json(self.parameters(job.description))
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
