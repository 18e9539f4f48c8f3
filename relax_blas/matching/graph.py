"""A run of pure bindings, indexed so that the matcher can walk it in both directions."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TypeAlias

import tvm
import tvm_ffi
from tvm import relax

from ..descriptions.dtypes import FLOAT
from ..descriptions.sizes import Size
from ..ops.expressions import dtype_of, is_constant, op_name
from .effects import RESHAPES, Aliases
from .view import Shape

_SIZE_OPS = {"Add": "+", "Sub": "-", "FloorDiv": "//", "FloorMod": "%", "Min": "min", "Max": "max"}

# A shape variable, or an operation on two sizes.
Atom: TypeAlias = relax.Var | tuple[str, Size, Size]
# The attribute in which a function gives the largest value of its shape variables, by name.
UPPER_BOUNDS = "tir_var_upper_bound"


def upper_bounds(function: relax.Function) -> dict[str, int]:
    return {str(name): int(most) for name, most in function.attrs.get(UPPER_BOUNDS, {}).items()}


class Graph:
    """Definitions, users and shapes, and what earlier matches have taken."""

    def __init__(
        self,
        bindings: Sequence[relax.Binding],
        aliases: Aliases | None = None,
        bounds: Mapping[str, int] | None = None,
    ) -> None:
        """Without `aliases`, no binding overwrites a tensor. `bounds` are the function's own."""
        self.bounds = bounds or {}
        self.position = {binding.var: index for index, binding in enumerate(bindings)}
        self.values = {b.var: b.value for b in bindings if isinstance(b, relax.VarBinding)}
        self.users: dict[relax.Var, list[relax.Var]] = defaultdict(list)
        for binding in bindings:
            for used in relax.analysis.free_vars(binding.value):
                self.users[used].append(binding.var)
        self._aliases = aliases
        # The positions at which each group of aliases is overwritten.
        self._writes: dict[relax.Expr, list[int]] = defaultdict(list)
        for index, binding in enumerate(bindings):
            for group in aliases.overwritten_by(binding.value) if aliases else ():
                self._writes[group].append(index)
        self._size_position: dict[relax.Var, int] = {}
        for index, binding in enumerate(bindings):
            if isinstance(binding, relax.MatchCast):
                for size in relax.analysis.definable_tir_vars_in_type(binding.ty):
                    self._size_position.setdefault(size, index)
        self.atoms: list[Atom] = []
        self._atom_index: dict[Atom, int] = {}
        self._shapes: dict[relax.Expr, Shape | None] = {}
        # Variables that a match computes, and those that one reads and so must stay visible.
        self.claimed: set[relax.Var] = set()
        self.pinned: set[relax.Expr] = set()

    def calls_of(self, *operators: str) -> list[relax.Var]:
        return [var for var, value in self.values.items() if op_name(value) in operators]

    def can_gather(self, bindings: Collection[relax.Var], place: relax.Var) -> bool:
        """Whether these bindings read the same values when all are computed at `place`."""
        if not self._writes or not self._aliases:
            return True
        members = set(bindings)
        for var in members:
            for read in relax.analysis.free_vars(self.values[var]):
                other = read if read in members else place
                first, last = sorted([self.position[var], self.position[other]])
                writes = self._writes.get(self._aliases.group(read), ())
                if any(first <= write <= last for write in writes):
                    return False
        return True

    def producer(self, expr: relax.Expr) -> relax.Expr | None:
        return None if expr in self.claimed else self.values.get(expr)

    def exists_before(self, expr: relax.Expr, position: int) -> bool:
        if isinstance(expr, relax.ShapeExpr):
            return all(self._size_position.get(size, -1) < position for size in expr.values)
        return self.position.get(expr, -1) < position

    def is_internal(self, var: relax.Var) -> bool:
        """Whether `users` is all that needs this value."""
        return isinstance(var, relax.DataflowVar) and var not in self.pinned

    def claim(self, computed: Sequence[relax.Var], read: Sequence[relax.Expr]) -> None:
        self.claimed.update(computed)
        self.pinned.update(read)

    @contextmanager
    def claiming(self, computed: Sequence[relax.Var], read: Sequence[relax.Expr]) -> Iterator[None]:
        """A claim on trial."""
        newly_pinned = set(read) - self.pinned
        self.claim(computed, read)
        yield
        self.claimed.difference_update(computed)
        self.pinned.difference_update(newly_pinned)

    def shape(self, expr: relax.Expr) -> Shape | None:
        if expr not in self._shapes:
            declared = expr.ty.shape if isinstance(expr.ty, relax.TensorType) else None
            known = isinstance(declared, relax.ShapeExpr)
            self._shapes[expr] = self.sizes(expr.ty.shape.values) if known else None
        return self._shapes[expr]

    def sizes(self, dimensions: Sequence[relax.Expr]) -> Shape | None:
        sizes = [size for size in map(self._size, dimensions) if size]
        return tuple(sizes) if len(sizes) == len(dimensions) else None

    def _size(self, expr: relax.Expr) -> Size | None:
        if isinstance(expr, tvm.tirx.IntImm):
            return Size(expr.value)
        if isinstance(expr, relax.Var):
            return self._symbol(expr)
        kind = type(expr).__name__
        if (kind != "Mul" and kind not in _SIZE_OPS) or not (both := self.sizes([expr.a, expr.b])):
            return None
        left, right = both
        if kind == "Mul":
            return left * right
        quotient = left.divided_by(right) if kind == "FloorDiv" else None
        return quotient or self._symbol((_SIZE_OPS[kind], left, right))

    def _symbol(self, atom: Atom) -> Size:
        if atom not in self._atom_index:
            self._atom_index[atom] = len(self.atoms)
            self.atoms.append(atom)
        return Size(1, (self._atom_index[atom],))

    def scalar(self, expr: relax.Expr) -> tuple[float, list[relax.Var]] | None:
        """The finite value of a one-element constant, and the bindings that lead to it."""
        if is_constant(expr):
            if math.prod(expr.value.shape) != 1:
                return None
            value = float(expr.value.numpy().reshape(()))
            return (value, []) if math.isfinite(value) else None
        call = self.producer(expr)
        name = op_name(call)
        if call is None or name not in ("astype", "sqrt", *RESHAPES) or dtype_of(expr) not in FLOAT:
            return None
        if not (inner := self.scalar(call.args[0])) or (name == "sqrt" and inner[0] < 0):
            return None
        exact = math.sqrt(inner[0]) if name == "sqrt" else inner[0]
        rounded = self.scalar(relax.const(exact, dtype_of(expr)))
        return (rounded[0], [*inner[1], expr]) if rounded else None

    def unify(
        self, expr: relax.Expr, template: relax.Expr, hole: relax.Var
    ) -> tuple[relax.Expr, list[relax.Var]] | None:
        """If `expr` is the nested calls of `template`: what fills `hole`, and the bindings."""
        fillers: set[relax.Expr] = set()
        bindings: list[relax.Var] = []

        def same(actual: relax.Expr, wanted: relax.Expr) -> bool:
            if wanted.same_as(hole):
                fillers.add(actual)
                return True
            if not isinstance(wanted, relax.Call):
                return tvm_ffi.structural_equal(actual, wanted)
            call = self.producer(actual)
            bindings.append(actual)
            return (
                call is not None
                and op_name(call) == op_name(wanted)
                and tvm_ffi.structural_equal(call.attrs, wanted.attrs)
                and all(same(x, y) for x, y in zip(call.args, wanted.args, strict=True))
            )

        return (fillers.pop(), bindings) if same(expr, template) and len(fillers) == 1 else None
