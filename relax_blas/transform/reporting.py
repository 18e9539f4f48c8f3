"""Turns the planner's decisions into the rows of a report."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tvm import relax

from ..descriptions.sizes import Size
from ..ir.queries import dtype_of, op_name
from ..matching.graph import Graph
from ..matching.match import Match, Part
from ..matching.signatures import argument_shape
from ..tuning.plans import Launch
from .offers import Declined
from .report import Entry, Operation, Report

_SHORT_NAMES = {"float8_": "", "bfloat": "bf", "float": "f", "uint": "u", "int": "i"}


class Reporter:
    def __init__(self) -> None:
        self.report = Report([], [])
        # For each function, the names of its shape variables.
        self._names: dict[str, dict[relax.Var, str]] = {}

    def add(self, function: str, graph: Graph, decisions: Sequence[Launch | Declined]) -> None:
        """Rows for one block, in the block's order."""
        entries: list[tuple[int, Entry]] = []
        operations: list[tuple[int, Operation]] = []
        for decision in decisions:
            if isinstance(decision, Launch):
                kind, parts = decision.match.description.kind, decision.match.parts
                outcome = _outcome(decision)
            else:
                kind, parts = decision.kind, (_declined_part(graph, decision),)
                outcome = {"reason": decision.reason, "overhead": decision.overhead}
            for part in parts:
                if part.inner_name or op_name(graph.values[part.var]) == "matmul":
                    shape = self._shape(function, graph, decision.match, part)
                    row = function, part.name, shape, _dtypes_text(*part.dtypes)
                    entries.append(
                        (graph.position[part.var], Entry(*row, fused=part.fused, **outcome))
                    )
            variables = tuple(part.name for part in parts)
            fused = tuple(dict.fromkeys(name for part in parts for name in part.fused))
            operation = Operation(kind, function, variables, fused=fused, **outcome)
            operations.append((graph.position[parts[0].var], operation))
        self.report.entries.extend(each for _, each in sorted(entries, key=lambda x: x[0]))
        self.report.operations.extend(each for _, each in sorted(operations, key=lambda x: x[0]))

    def _shape(self, function: str, graph: Graph, match: Match | None, part: Part) -> str:
        if match is None:
            return "?"
        names: list[str] = []
        for symbol in match.description.signature.symbols:
            if symbol.op == "axis":
                shape = argument_shape(graph, match.inputs[symbol.left.factor])
                (index,) = shape[symbol.right.factor].symbols
                names.append(self._name(function, graph.atoms[index]))
            else:
                op, left, right = symbol.op, _text(symbol.left, names), _text(symbol.right, names)
                right = f"({right})" if "*" in right and op in ("//", "%") else right
                names.append(f"{op}({left}, {right})" if op.isalpha() else f"({left} {op} {right})")
        return " x ".join(_text(size, names) for size in part.sizes)

    def _name(self, function: str, variable: relax.Var) -> str:
        """The variable's own name, primed while another of its function has that."""
        known = self._names.setdefault(function, {})
        if variable not in known:
            name = variable.name or "size"
            while name in known.values():
                name += "'"
            known[variable] = name
        return known[variable]


def _text(size: Size, names: Sequence[str]) -> str:
    factors = sorted(names[index] for index in size.symbols)
    return "*".join(factors if size.factor == 1 and factors else [str(size.factor), *factors])


def _outcome(launch: Launch) -> dict[str, Any]:
    several = len(launch.tactics) > 1
    tactics = (f"M≤{m}: {tactic}" if several else tactic for m, tactic in launch.tactics)
    return {
        "backend": launch.backend.name,
        "note": launch.note,
        "overhead": launch.overhead,
        "tactic": "; ".join(tactics) or None,
        "microseconds": launch.microseconds,
    }


def _declined_part(graph: Graph, declined: Declined) -> Part:
    """As the graph has it: nothing is fused, and no cast is looked through."""
    dtypes = tuple(map(dtype_of, [*graph.values[declined.var].args, declined.var]))
    return Part(declined.var, declined.match.parts[0].sizes if declined.match else (), dtypes, ())


def _dtypes_text(a: str, b: str, output: str) -> str:
    text = f"{a} -> {output}" if a == b else f"{a}, {b} -> {output}"
    for long, short in _SHORT_NAMES.items():
        text = text.replace(long, short)
    return text
