"""The one way to ask about a run of bindings, for finders and for rewrite rules alike."""

from __future__ import annotations

import copy
import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
import tvm_ffi
from tvm import relax

from .. import tir
from ..descriptions.dtypes import FLOAT
from ..descriptions.sizes import ONE, Size
from ..ir.queries import dtype_of, is_constant, is_integer, op_name
from .effects import RESHAPES, Aliases, may_write
from .view import Shape, View
from .view_operators import Change, ViewOf, view_of

_SIZE_OPS = {
    "add": "+",
    "subtract": "-",
    "floor_divide": "//",
    "floor_mod": "%",
    "minimum": "min",
    "maximum": "max",
}
# The operators with which models compute a constant, such as attention's scale.
_FORMULAS: dict[str | None, Callable[..., Any]] = {
    "astype": np.array,
    "full": np.array,
    "sqrt": np.sqrt,
    "multiply": np.multiply,
    "divide": np.divide,
}

# A shape variable, or an operation on two sizes.
Atom: TypeAlias = relax.Var | tuple[str, Size, Size]
# The attribute in which a function gives the largest value of its shape variables, by name.
UPPER_BOUNDS = "tir_var_upper_bound"


def upper_bounds(function: relax.Function) -> dict[str, int]:
    return {str(name): int(most) for name, most in function.attrs.get(UPPER_BOUNDS, {}).items()}


class Graph:
    """The producers, users, shapes and constants of some bindings.

    Each index is built on first use, so a graph that is asked nothing costs nothing.
    """

    def __init__(
        self,
        bindings: Sequence[relax.Binding],
        aliases: Aliases | None = None,
        bounds: Mapping[str, int] | None = None,
    ) -> None:
        """Without `aliases`, any write may overwrite any tensor. `bounds` are the function's."""
        self._bindings, self._aliases, self.bounds = bindings, aliases, bounds or {}
        self.atoms: list[Atom] = []
        self._atom_index: dict[Atom, int] = {}
        # By address, as TVM compares expressions slowly. Holding each keeps its address its own.
        self._shapes: dict[int, tuple[relax.Expr, Shape | None]] = {}
        # What the plan has given to a match, and so hides from finders; and the matches' inputs,
        # which must stay in memory.
        self.claimed: set[relax.Var] = set()
        self.pinned: set[relax.Expr] = set()
        self._has_scalars = True

    @cached_property
    def position(self) -> dict[relax.Var, int]:
        return {binding.var: index for index, binding in enumerate(self._bindings)}

    @cached_property
    def values(self) -> dict[relax.Var, relax.Expr]:
        """What each variable is bound to, unless by a `MatchCast`."""
        return {b.var: b.value for b in self._bindings if isinstance(b, relax.VarBinding)}

    @cached_property
    def users(self) -> dict[relax.Var, list[relax.Var]]:
        """The variables whose bindings read each one, in order."""
        users = defaultdict(list)
        for binding in self._bindings:
            for used in relax.analysis.free_vars(binding.value):
                users[used].append(binding.var)
        return users

    @cached_property
    def _writes(self) -> dict[relax.Expr | None, list[int]]:
        """The positions that overwrite each group of aliases, or under None, any tensor."""
        if self._aliases is None:
            return {None: [i for i, each in enumerate(self._bindings) if may_write(each.value)]}
        writes = defaultdict(list)
        for index, binding in enumerate(self._bindings if self._aliases.has_writes else ()):
            for group in self._aliases.overwritten_by(binding.value):
                writes[group].append(index)
        return writes

    @cached_property
    def _size_position(self) -> dict[relax.Var, int]:
        """Where a `MatchCast` first defines each shape variable."""
        return {
            size: index
            for index, binding in reversed(list(enumerate(self._bindings)))
            if isinstance(binding, relax.MatchCast)
            for size in relax.analysis.definable_tir_vars_in_type(binding.ty)
        }

    def calls_of(self, *operators: str) -> list[relax.Var]:
        return [var for var, value in self.values.items() if op_name(value) in operators]

    def producer(self, expr: relax.Expr) -> relax.Expr | None:
        """What `expr` is bound to, if the caller may look through it."""
        return None if expr in self.claimed else self.values.get(expr)

    def value_of(self, expr: relax.Expr | None) -> relax.Expr | None:
        """`producer`, through any aliases. What is not a variable is its own value."""
        while isinstance(expr, relax.Var):
            expr = self.producer(expr)
        return expr

    def call(self, expr: relax.Expr | None, *operators: str) -> relax.Call | None:
        """The call that computes `expr`, if it is to one of these operators."""
        value = self.value_of(expr)
        return value if op_name(value) in operators else None

    def is_internal(self, var: relax.Var) -> bool:
        """Whether `users` is all that needs this value."""
        return isinstance(var, relax.DataflowVar) and var not in self.pinned

    def sole_user(self, var: relax.Expr) -> relax.Var | None:
        """The one binding that needs `var`, if there is only one."""
        users = self.users.get(var, ())
        return users[0] if len(users) == 1 and self.is_internal(var) else None

    def consumer(self, var: relax.Expr) -> relax.Expr | None:
        """The value of `sole_user`."""
        return self.values.get(self.sole_user(var))

    def exists_before(self, expr: relax.Expr, position: int) -> bool:
        if isinstance(expr, relax.ShapeExpr):
            return all(self._size_position.get(size, -1) < position for size in expr.values)
        return self.position.get(expr, -1) < position

    def is_overwritten(self, tensor: relax.Expr, first: int, last: int) -> bool:
        """Whether a binding at one of the positions from `first` to `last` may write to it."""
        writes = self._writes.get(self._aliases.group(tensor) if self._aliases else None, [])
        index = bisect_left(writes, first)
        return index < len(writes) and writes[index] <= last

    def can_gather(self, bindings: Collection[relax.Var], place: relax.Var) -> bool:
        """Whether these bindings read the same values when all are computed at `place`."""
        if not any(self._writes.values()):
            return True
        members = set(bindings)
        for var in members:
            for read in relax.analysis.free_vars(self.values[var]):
                other = read if read in members else place
                if self.is_overwritten(read, *sorted([self.position[var], self.position[other]])):
                    return False
        return True

    def claim(self, computed: Sequence[relax.Var], read: Sequence[relax.Expr]) -> None:
        self.claimed.update(computed)
        self.pinned.update(read)

    @contextmanager
    def claiming(self, computed: Sequence[relax.Var], read: Sequence[relax.Expr]) -> Iterator[None]:
        """A claim that is undone on exit."""
        newly_pinned = set(read) - self.pinned
        self.claim(computed, read)
        yield
        self.claimed.difference_update(computed)
        self.pinned.difference_update(newly_pinned)

    def shape(self, expr: relax.Expr) -> Shape | None:
        if (address := hash(expr)) not in self._shapes:
            declared = expr.ty.shape if isinstance(expr.ty, relax.TensorType) else None
            known = isinstance(declared, relax.ShapeExpr)
            self._shapes[address] = expr, self.sizes(expr.ty.shape.values) if known else None
        return self._shapes[address][1]

    def sizes(self, dimensions: Sequence[relax.Expr]) -> Shape | None:
        sizes = [size for size in map(self._size, dimensions) if size]
        return tuple(sizes) if len(sizes) == len(dimensions) else None

    def _size(self, expr: relax.Expr) -> Size | None:
        if tir.is_static(expr):
            return Size(tir.as_size(expr))
        if isinstance(expr, relax.Var):
            return self._symbol(expr)
        kind = tir.kind_of(expr) or ""
        if (kind != "multiply" and kind not in _SIZE_OPS) or not (
            both := self.sizes([expr.a, expr.b])
        ):
            return None
        left, right = both
        if kind == "multiply":
            return left * right
        quotient = left.divided_by(right) if kind == "floor_divide" else None
        return quotient or self._symbol((_SIZE_OPS[kind], left, right))

    def _symbol(self, atom: Atom) -> Size:
        if atom not in self._atom_index:
            self._atom_index[atom] = len(self.atoms)
            self.atoms.append(atom)
        return Size(1, (self._atom_index[atom],))

    def before_views(self, expr: relax.Expr) -> ViewOf:
        """`expr` as a view of the tensor before all its aliases and view operators."""
        changes: list[Change] = []
        bindings: tuple[relax.Var, ...] = ()
        while (value := self.producer(expr)) is not None:
            if isinstance(value, relax.Var) or is_constant(value):
                expr, bindings = value, (expr, *bindings)
            elif step := view_of(self, expr):
                expr, bindings = step.source, step.bindings + bindings
                changes.append(step.change)
            else:
                break

        def change(whole: View) -> View | None:
            view: View | None = whole
            for each in reversed(changes):
                view = view and each(view)
            return view

        return ViewOf(expr, change, bindings)

    def keeps_order(self, var: relax.Var) -> bool:
        """Whether `var` is an alias or a reshape, or permutes only axes of size one."""
        value, shape = self.producer(var), self.shape(var)
        if isinstance(value, relax.Var) or op_name(value) in RESHAPES:
            return True
        step = view_of(self, var) if op_name(value) == "permute_dims" else None
        if not step or not shape or not (source := self.shape(step.source)):
            return False
        return step.change(View.contiguous(source)) == View.contiguous(shape)

    def uniform(self, expr: relax.Expr) -> tuple[float, list[relax.Var]] | None:
        """The value that all elements have, rounded as the graph does, and the bindings for it."""
        source, _, bindings = self.before_views(expr)
        if is_constant(source):
            is_single = math.prod(source.value.shape) == 1
            return (source.value.numpy().item(), [*bindings]) if is_single else None
        name, dtype = op_name(call := self.producer(source)), dtype_of(source)
        if name in ("ones", "zeros"):
            return int(name == "ones"), [source, *bindings]
        is_cast = name in ("astype", "full") and (is_integer(dtype) or dtype == "bool")
        if call is None or name not in _FORMULAS or not (is_cast or dtype in FLOAT):
            return None
        operands = call.args[name == "full" :]
        # The product of two tensors is seldom uniform, and to find that out may take long.
        if len(operands) > 1 and not self._is_single(source):
            return None
        values, inner = [], list[relax.Var]()
        for operand in operands:
            if not (found := self.uniform(operand)):
                return None
            values.append(found[0])
            inner += found[1]
        with np.errstate(all="ignore"):
            exact = _FORMULAS[name](*values)
            return exact.astype(dtype).item(), [*dict.fromkeys(inner), source, *bindings]

    def scalar(self, expr: relax.Expr) -> tuple[float, list[relax.Var]] | None:
        """`uniform` for a tensor of one finite element, which a kernel can hold as a constant."""
        is_number = is_constant(expr) or dtype_of(expr) in FLOAT
        found = self._has_scalars and is_number and self._is_single(expr) and self.uniform(expr)
        return (float(found[0]), found[1]) if found and math.isfinite(found[0]) else None

    def without_scalars(self) -> Graph:
        """This graph, with its claims, in which nothing is a `scalar`, so a kernel loads each."""
        other = copy.copy(self)
        other._has_scalars = False
        return other

    def _is_single(self, expr: relax.Expr) -> bool:
        return (shape := self.shape(expr)) is not None and all(size == ONE for size in shape)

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
