"""What a backend declares and does.

A `Backend` is a library. For each kind of operation that it serves it has one `Implementation`,
which says what it accepts and lowers that to a plan and binaries.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, IntEnum
from typing import Any, ClassVar, Generic, TypeVar

from ..descriptions.signature import Description
from ..host import libraries
from ..host.devices import Device

Kind = TypeVar("Kind", bound=Description)

# (largest M, tactic) in rising order. The last also serves any larger M.
Tactics = tuple[tuple[int, str], ...]
ANY_M = 2**62


def m_buckets(description: Description) -> tuple[int, ...]:
    """The values of M at which tactics are chosen. Each is the upper bound of a bucket."""
    if description.m.static is not None:
        return (max(description.m.factor, 1),)
    steps = description.row_steps
    most = min(description.most_rows or ANY_M, steps[-1])
    buckets = (*(m for m in steps if m < most), most)
    return tuple(m for m in buckets if m >= description.m.factor) or (description.m.factor,)


class Verified(Enum):
    HARDWARE = "run on hardware"
    ON_HOPPER = "its code has run on sm_90"
    STAND_IN = "run against a stand-in"
    COMPILED = "compiled only"


def verified_on(capability: int) -> Verified:
    """For a kernel that Hopper has run both for itself and as older architectures get it."""
    known = {90: Verified.HARDWARE, 80: Verified.ON_HOPPER, 89: Verified.ON_HOPPER}
    return known.get(capability, Verified.COMPILED)


@dataclass(frozen=True)
class Support:
    """The features of an implementation on one architecture, as its kind names them."""

    features: tuple[str, ...]
    verified: Verified = Verified.COMPILED


class Priority(IntEnum):
    """Ranks the backends that need equally many launches for an operation, where none is timed."""

    LAST_RESORT = 0
    IF_IT_FUSES_MORE = 1
    LIBRARY = 2
    FASTER_THAN_LIBRARY = 3


@dataclass(frozen=True)
class Job(Generic[Kind]):
    """One function to generate. Without `tactics` the backend chooses for itself."""

    description: Kind
    device: Device
    tactics: Tactics = ()

    def ranks(self) -> list[dict[str, int]]:
        """Tactics such as "algorithm 3" as the runtime's `Buckets` of a library's heuristic."""
        ranks = [(m, int(tactic.split()[-1])) for m, tactic in self.tactics] or [(ANY_M, 0)]
        return [{"max_m": m, "choice": rank} for m, rank in ranks]


@dataclass(frozen=True)
class Lowered:
    """The backend's part of a runtime module."""

    plan: dict[str, Any]
    binaries: list[bytes] = field(default_factory=list)


class Implementation(ABC, Generic[Kind]):
    """How one backend runs one kind of operation."""

    support: ClassVar[Mapping[str, Support]]

    def check(self, description: Kind, device: Device) -> str | None:
        """None if it can run this on each of the device's architectures, else why not."""
        return self.check_features(description, device) or self.check_description(
            description, device
        )

    def check_features(self, description: Kind, device: Device) -> str | None:
        for name in device.architectures:
            support = self.support_on(name)
            if support is None:
                return f"it does not run on {name}"
            if missing := sorted(description.features().difference(support.features)):
                return f"it has no {' or '.join(missing)} on {name}"
        return None

    def support_on(self, architecture: str) -> Support | None:
        return self.support.get(architecture)

    @abstractmethod
    def check_description(self, description: Kind, device: Device) -> str | None:
        """The rest of `check`: layouts, alignment, output and epilogue."""

    def check_given(self, description: Kind, device: Device) -> str | None:
        """`check` for a function that someone else partitioned, where slow beats failing."""
        return self.check(description, device)

    def priority(self, description: Kind, device: Device) -> Priority:
        return Priority.LIBRARY

    def epilogue_launches(self, description: Kind) -> int:
        """The launches after its kernel that the plan should count against it."""
        return 0

    def overhead(self, description: Kind, device: Device) -> str | None:
        """Work on each call that the report should warn of."""
        return None

    def candidates(self, description: Kind, device: Device, m: int, batch: int) -> list[str]:
        """The tactics for one size, most promising first. The first is the untuned choice."""
        return []

    def has_tactic(self, description: Kind, device: Device, tactic: str) -> bool:
        """Whether a tactic from a record can run this."""
        return any(
            tactic in self.candidates(description, device, m, 1)
            for m in (*m_buckets(description), *(2**power for power in range(13)))
        )

    def plan(self, job: Job[Kind]) -> dict[str, Any]:
        """What its runtime needs besides the description."""
        return {}

    def lower(self, jobs: Sequence[Job[Kind]]) -> list[Lowered]:
        return [Lowered(self.plan(job)) for job in jobs]


class Backend(ABC):
    name: ClassVar[str]
    target_kind: ClassVar[str]
    # Names its shared library, and the CMake option that builds it.
    library: ClassVar[str]
    # How to install what it runs on.
    remedy: ClassVar[str]
    # Whether `lower` waits for a compiler.
    compiles: ClassVar[bool] = False
    # Whether it takes constant weights in the layout of descriptions/panels.py.
    reads_panels: ClassVar[bool] = False
    # By `Description.kind`.
    implementations: ClassVar[Mapping[str, Implementation[Any]]]

    def lower(self, jobs: Sequence[Job[Any]]) -> list[Lowered]:
        """Lowers jobs of any of its kinds."""
        return [self.implementations[job.description.kind].lower([job])[0] for job in jobs]

    def missing_tool(self) -> str | None:
        """What to install before it can generate code."""
        return None

    @abstractmethod
    def version(self) -> str | None:
        """The version of the vendor's library, or None if that is not installed."""

    def status(self) -> str:
        if not libraries.own_library(f"_{self.library}"):
            return f"not built (RELAX_BLAS_{self.library.upper()} was off)"
        return self.missing_tool() or self.version() or f"not installed: {self.remedy}"
