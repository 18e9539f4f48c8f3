"""What the planner offers, and the tuner chooses among."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from ..backends.base import Backend, Implementation, Tactics
from ..matching.match import Match


@dataclass(frozen=True)
class Launch:
    """A match that a backend accepted, with `note` on why it took no more."""

    backend: Backend
    match: Match
    note: str | None = None
    tactics: Tactics = ()
    microseconds: float | None = None
    # Work on each call that a better kernel would spare.
    overhead: str | None = None

    @property
    def implementation(self) -> Implementation[Any]:
        return self.backend.implementations[self.match.description.kind]


# One backend's launches for an operation and its siblings: a shared one, or one for each.
Plan = list[Launch]
