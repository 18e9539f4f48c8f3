"""What `explain` returns."""

from __future__ import annotations

import html
from collections import Counter, defaultdict
from dataclasses import dataclass, field

_COLUMNS = ("matmul", "batch x M x N x K", "dtypes", "backend", "fused", "tactic", "µs", "remarks")


@dataclass(frozen=True)
class Entry:
    """What became of one matmul."""

    function: str
    variable: str
    shape: str
    dtypes: str
    backend: str | None = None
    fused: tuple[str, ...] = ()
    # Why it was declined.
    reason: str | None = None
    # Why no more was fused.
    note: str | None = None
    # From tuning. The time covers all that shares the launch, and what that leaves to TVM.
    tactic: str | None = None
    microseconds: float | None = None
    # Work on each call that a better kernel would spare, such as dequantizing the weight.
    overhead: str | None = None

    def cells(self) -> tuple[str, ...]:
        return (
            f"{self.function}.{self.variable}",
            self.shape,
            self.dtypes,
            self.backend or "declined",
            ", ".join(self.fused),
            self.tactic or "",
            "" if self.microseconds is None else f"{self.microseconds:.1f}",
            "; ".join(filter(None, (self.overhead, self.reason or self.note))),
        )


@dataclass(frozen=True)
class Operation:
    """One launch, or one candidate that every backend declined. Its fields are as an `Entry`'s."""

    kind: str
    function: str
    # The operators around which it has grown, such as the two matmuls of a gated pair.
    variables: tuple[str, ...]
    backend: str | None = None
    fused: tuple[str, ...] = ()
    reason: str | None = None
    note: str | None = None
    tactic: str | None = None
    microseconds: float | None = None
    overhead: str | None = None


@dataclass(frozen=True)
class Report:
    """It prints as a table of its entries, and renders as one in a notebook."""

    entries: list[Entry]
    operations: list[Operation] = field(default_factory=list)

    def _rows(self) -> list[tuple[str, ...]]:
        columns = zip(_COLUMNS, *(entry.cells() for entry in self.entries), strict=True)
        return list(zip(*(column for column in columns if any(column[1:])), strict=True))

    def _summary(self) -> list[str]:
        convolutions = [each for each in self.operations if each.kind == "conv"]
        counted = {"matmuls": self.entries} | (
            {"convolutions": convolutions} if convolutions else {}
        )
        counts = (
            f"{sum(x.backend is not None for x in each)} of {len(each)} {name} offloaded"
            for name, each in counted.items()
        )
        # A declined matmul has its row in the table.
        left: dict[tuple[str, str | None], list[str]] = defaultdict(list)
        for each in self.operations:
            if each.kind != "gemm" and not each.backend:
                left[each.kind, each.reason].append(f"{each.function}.{each.variables[0]}")
        lines = (
            f"Left to TVM: {first}{f' and {len(rest)} more' if rest else ''} ({kind}): {reason}"
            for (kind, reason), (first, *rest) in left.items()
        )
        overheads = Counter(entry.overhead for entry in self.entries if entry.overhead)
        warnings = (f"for {count} of the matmuls {text}" for text, count in overheads.items())
        return [*lines, "; ".join([", ".join(counts), *warnings])]

    def __repr__(self) -> str:
        rows = self._rows()
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        return "\n".join([*lines, *self._summary()])

    def _repr_html_(self) -> str:
        rows = [
            "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in row)
            for index, row in enumerate(self._rows())
            for tag in ["td" if index else "th"]
        ]
        body = "".join(f"<tr>{row}</tr>" for row in rows)
        caption = "<br>".join(map(html.escape, self._summary()))
        return f"<table><caption>{caption}</caption>{body}</table>"
