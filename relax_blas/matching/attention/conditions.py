"""Reads a boolean mask as bounds on positions, so that it need not be stored.

A part that is not understood becomes a flag: a boolean tensor that TVM computes and the kernel
reads.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from ... import tir
from ...descriptions.sizes import ONE, ZERO, Size
from ..producers import Term
from .cursor import Bindings, Cursor, Readings

_INTEGERS = ("int32", "int64")
_OPPOSITES = {"less": "greater_equal", "less_equal": "greater", "equal": "not_equal"}
_OPPOSITES |= {no: yes for yes, no in _OPPOSITES.items()}
_MAX_LIMITS, _MAX_FLAGS = 6, 3


@dataclass(frozen=True)
class Limit:
    """A `Bound` whose tensors of positions each have several readings, or none for the index."""

    is_last: bool
    offset: tuple[Size, ...]
    positions: Readings = ()
    key_positions: Readings = ()


@dataclass(frozen=True)
class Condition:
    """A query attends to a key if all of these limits and flags allow it.

    A flag is the readings of a boolean tensor, and whether true masks the key out.
    """

    limits: tuple[Limit, ...] = ()
    flags: tuple[tuple[Readings, bool], ...] = ()
    bindings: Bindings = ()

    def __and__(self, other: Condition) -> Condition:
        return Condition(
            self.limits + other.limits, self.flags + other.flags, self.bindings + other.bindings
        )

    @property
    def masks_out(self) -> bool:
        return bool(self.limits or self.flags)

    @property
    def is_small(self) -> bool:
        return len(self.limits) <= _MAX_LIMITS and len(self.flags) <= _MAX_FLAGS


@dataclass(frozen=True)
class _Position:
    sign: int
    of_key: bool
    readings: Readings = ()


@dataclass(frozen=True)
class _Sum:
    positions: tuple[_Position, ...] = ()
    constants: tuple[Size, ...] = ()
    bindings: Bindings = ()

    def __neg__(self) -> _Sum:
        positions = tuple(replace(each, sign=-each.sign) for each in self.positions)
        return _Sum(positions, tuple(each * Size(-1) for each in self.constants), self.bindings)

    def __add__(self, other: _Sum) -> _Sum:
        positions, constants = self.positions + other.positions, self.constants + other.constants
        return _Sum(positions, constants, self.bindings + other.bindings)


def condition_of(cursor: Cursor, holds: bool = True) -> Condition | None:
    """The condition under which the tensor is nonzero or, without `holds`, is zero."""
    spelled = _spelled(cursor.before_views(), holds)
    if spelled and spelled.is_small:
        return spelled
    terms = tuple(term for term in cursor.terms() if term.dtype == "bool")
    return Condition(flags=((terms, not holds),)) if terms else None


def _both(left: Condition | None, right: Condition | None) -> Condition | None:
    return left & right if left and right else None


def _spelled(at: Cursor, holds: bool) -> Condition | None:
    name, is_bool = at.name, at.dtype == "bool"
    if uniform := at.uniform():
        return Condition(bindings=uniform[1]) if bool(uniform[0]) == holds else None
    if name == "astype" and at.argument(0).dtype == "bool":
        return condition_of(at.argument(0), holds)
    if is_bool and name in ("logical_not", "bitwise_not"):
        return condition_of(at.argument(0), not holds)
    if is_bool and name in [f"{x}_{'and' if holds else 'or'}" for x in ("logical", "bitwise")]:
        return _both(*(condition_of(at.argument(index), holds) for index in (0, 1)))
    if name == "where":
        return _selected(at, holds)
    if name in ("tril", "triu"):
        if holds:
            return _both(triangle(at, inside=True), condition_of(at.argument(0)))
        full = at.argument(0).uniform()
        outside = triangle(at, inside=False)
        return outside & Condition(bindings=full[1]) if full and full[0] and outside else None
    if name in _OPPOSITES:
        return _compared(at, name if holds else _OPPOSITES[name])
    return None


def _selected(at: Cursor, holds: bool) -> Condition | None:
    """A `where` with a constant branch that never has the wanted value, as in torch's `tril`."""
    for never, other in ((2, 1), (1, 2)):
        if (uniform := at.argument(never).uniform()) and bool(uniform[0]) != holds:
            chosen = condition_of(at.argument(0), other == 1)
            both = _both(chosen, condition_of(at.argument(other), holds))
            return _both(both, Condition(bindings=uniform[1]))
    return None


def diagonal_limit(is_last: bool, offset: tuple[Size, ...]) -> Limit:
    """Query i attends to the keys up to, or else from, i plus the sum of `offset`."""
    return Limit(is_last, _collected(offset))


def triangle(at: Cursor, inside: bool) -> Condition | None:
    """The condition for being `inside` the triangle that a `tril` or `triu` keeps, or outside."""
    view, shape = at.view(), at.shape
    diagonal = at.graph.sizes([at.call.args[1]])
    if not view or not shape or not diagonal or shape[-2:] != view.shape[1:]:
        return None
    own = view.contiguous(shape)
    if view.axes[1:] != own.axes[-2:] or view.offset != ZERO:
        return None
    is_last = (at.name == "tril") == inside
    step = () if inside else (Size(-1 if is_last else 1),)
    return Condition((diagonal_limit(is_last, (*diagonal, *step)),), (), (*at.path, at.expr))


def _compared(at: Cursor, relation: str) -> Condition | None:
    left, right = at.argument(0), at.argument(1)
    if relation in ("equal", "not_equal") and (zero := right.uniform()) and zero[0] == 0:
        return _both(condition_of(left, relation == "not_equal"), Condition(bindings=zero[1]))
    if relation.startswith("greater"):
        left, right, relation = right, left, relation.replace("greater", "less")
    is_distance = relation.startswith("less") and left.before_views().name == "abs"
    low, high = _sum(left.before_views().argument(0) if is_distance else left), _sum(right)
    if low is None or high is None or relation == "not_equal":
        return None
    margin = -high + _Sum(constants=(Size(relation == "less"),))
    sums = [low + margin]
    if is_distance:
        sums.append(-low + margin)
    elif relation == "equal":
        sums.append(-sums[0])
    conditions = [_at_most_zero(each, at) for each in sums]
    return conditions[0] if len(conditions) == 1 else _both(*conditions)


def _at_most_zero(total: _Sum, at: Cursor) -> Condition | None:
    keys = [each for each in total.positions if each.of_key]
    queries = [each for each in total.positions if not each.of_key]
    constants = _collected(total.constants)
    if all(each.sign < 0 and not each.readings for each in total.positions):
        if all(not each.symbols and each.factor <= 0 for each in constants):
            return Condition(bindings=total.bindings)  # No index is negative.
    view = at.view()
    if len(keys) == 1 and not queries and view and view.shape[1] == ONE:
        queries = [_Position(-keys[0].sign, False)]  # The index of a single query is zero.
    if len(keys) != 1 or len(queries) != 1 or keys[0].sign == queries[0].sign:
        return None
    is_last = keys[0].sign > 0
    offset = tuple(each * Size(-1 if is_last else 1) for each in constants)
    limit = Limit(is_last, offset, queries[0].readings, keys[0].readings)
    return Condition((limit,), (), total.bindings)


def _collected(sizes: tuple[Size, ...]) -> tuple[Size, ...]:
    factors: dict[tuple[int, ...], int] = {}
    for size in sizes:
        factors[size.symbols] = factors.get(size.symbols, 0) + size.factor
    return tuple(Size(factor, symbols) for symbols, factor in factors.items() if factor)


def _sum(cursor: Cursor) -> _Sum | None:
    """An integer tensor as a sum of a key's position, a query's position and constants."""
    if cursor.dtype not in _INTEGERS:
        return None
    at = cursor.before_views()
    if uniform := at.uniform():
        # A far larger constant could overflow the position that it is added to.
        return _Sum((), (Size(int(uniform[0])),), uniform[1]) if abs(uniform[0]) < 2**30 else None
    if at.name == "arange" and (index := _index(at)):
        return index
    if at.name in ("add", "subtract"):
        left, right = _sum(at.argument(0)), _sum(at.argument(1))
        if left and right:
            total = left + (right if at.name == "add" else -right)
            read = [each.readings[-1] for each in total.positions if each.readings]
            # An offset for each sequence is no position by itself, so the whole sum is then read as
            # one tensor.
            shifts = any(not _varies(t, 1) and not _varies(t, 2) for t in read)
            sides = {each.of_key for each in total.positions}
            if len(sides) == len(total.positions) and not shifts:
                if at.dtype == "int64" or not read:
                    return total
    terms = tuple(term for term in cursor.terms() if term.dtype in _INTEGERS)
    if not terms or (_varies(terms[0], 1) and _varies(terms[0], 2)):
        return None
    of_key = _varies(terms[0], 2)
    narrow = tuple(term for term in terms if not _varies(term, 1 if of_key else 2))
    return _Sum((_Position(1, of_key, narrow),))


def _varies(term: Term, axis: int) -> bool:
    return any(run.stride != ZERO for run in term.view.axes[axis])


def _index(at: Cursor) -> _Sum | None:
    start, _, step = at.call.args
    view = at.view()
    strides = view and view.strides()
    if not view or not all(tir.is_static(x) for x in (start, step)) or step.value != 1:
        return None
    sides = {(ZERO, ZERO, ZERO): (), (ZERO, ONE, ZERO): (False,), (ZERO, ZERO, ONE): (True,)}
    if not strides or strides not in sides or abs(start.value) >= 2**30:
        return None
    positions = tuple(_Position(1, of_key) for of_key in sides[strides])
    return _Sum(positions, (Size(start.value), view.offset), (*at.path, at.expr))
