"""A fusion's body in SSA form: `Node`s for values, and `Index` polynomials for addresses.

An address is kept in a normal form, with `x % d` spelled `x - d * (x // d)`. So a reshape and its
inverse cancel, equal addresses compare equal, and a stride is a coefficient.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import cached_property, lru_cache
from typing import Any, NamedTuple, TypeAlias
from weakref import WeakValueDictionary

from .. import tir
from ..ir.shapes import Dimension, simplify

_numbers = itertools.count()


class Node:
    """Nodes are interned, so equal subexpressions are one object. `make` creates them.

    | `op`        | `args`                  | `attribute`                                     |
    | axis        |                         | an `Axis`                                       |
    | size        |                         | the key of a symbolic size, which is never < 0  |
    | symbol      |                         | the key of any other symbolic value             |
    | constant    |                         | an int or a bool, or a float's `hex()`          |
    | index       | an `Index`              |                                                 |
    | bounded     | a loaded index          | the extent of the axis that it is valid for     |
    | quotient    | two of them, floored    |                                                 |
    | nonnegative | an `Index`              |                                                 |
    | load        | address, mask           | the tensor. Where masked out, it gives 0        |
    | check       | condition, mask         | the error that a false condition raises         |
    | checked     | a value, and its check  |                                                 |
    | reduce      | term, identity          | the reducer, which runs over the columns        |
    | scan        | term, identity, column  | the reducer. It is inclusive                    |

    Any other is one of TIR's operators, as `tir.decomposed` names it. An integer division has a
    mask as well.
    """

    def __init__(self, op: str, args: tuple[Any, ...], dtype: str, attribute: Any) -> None:
        self.op, self.args, self.dtype, self.attribute = op, args, dtype, attribute
        self.number = next(_numbers)
        self.operands = [y for x in args for y in (x.atoms if isinstance(x, Index) else [x])]
        # The axes along which the value varies.
        self.axes: frozenset[Node] = frozenset().union(*(x.axes for x in self.operands))
        if op == "axis":
            self.axes = frozenset([self])
        elif op == "reduce":
            self.axes = frozenset(x for x in self.axes if not x.attribute.is_column)

    @property
    def extent(self) -> Index:
        return self.attribute.extent


class Axis(NamedTuple):
    number: int
    extent: Index
    is_column: bool


_interned: WeakValueDictionary[Hashable, Node] = WeakValueDictionary()


def make(op: str, *args: Node | Index, dtype: str = "int64", attribute: Hashable = None) -> Node:
    key = op, args, dtype, attribute
    return _interned.get(key) or _interned.setdefault(key, Node(*key))


def new_axis(extent: Index | int, is_column: bool = False) -> Node:
    return make("axis", attribute=Axis(next(_numbers), as_index(extent), is_column))


def ordered(roots: Iterable[Node], is_known: Callable[[Node], bool] | None = None) -> list[Node]:
    """The nodes that `roots` need, each after its operands. It does not enter a known one."""
    done: dict[Node, None] = {}
    pending = [(x, False) for x in roots][::-1]
    while pending:
        node, is_ready = pending.pop()
        if is_ready:
            done[node] = None
        elif node not in done and not (is_known and is_known(node)):
            pending += [(node, True), *((x, False) for x in reversed(node.operands))]
    return list(done)


# An integer node or none, times some symbolic sizes.
Term: TypeAlias = tuple[Node | None, tuple[Node, ...]]
_NUMBER: Term = (None, ())


class Index:
    """A sum of terms with integer coefficients. An extent is one term of sizes alone."""

    def __init__(self, terms: Iterable[tuple[Term, int]] = ()) -> None:
        sums: dict[Term, int] = {}
        for term, factor in terms:
            sums[term] = sums.get(term, 0) + factor
        self.terms = {term: factor for term, factor in sums.items() if factor}

    @cached_property
    def _hash(self) -> int:
        return hash(frozenset(self.terms.items()))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        if isinstance(other, int):
            return self.static == other
        return isinstance(other, Index) and self.terms == other.terms

    @cached_property
    def atoms(self) -> list[Node]:
        return list({atom: None for atom, _ in self.terms if atom})

    @cached_property
    def axes(self) -> frozenset[Node]:
        return frozenset().union(*(x.axes for x in self.atoms))

    @cached_property
    def static(self) -> int | None:
        return self.terms.get(_NUMBER, 0) if self.terms.keys() <= {_NUMBER} else None

    @property
    def factor(self) -> int:
        """The largest number that is known to divide it."""
        return math.gcd(*self.terms.values())

    def estimate(self, size: int = 256) -> int:
        """An extent's or a stride's value if each symbolic size were `size`."""
        return sum(factor * size ** len(sizes) for (_, sizes), factor in self.terms.items())

    def stride(self, atom: Node) -> Index:
        return Index(((None, sizes), n) for (own, sizes), n in self.terms.items() if own is atom)

    def __add__(self, other: Index | int) -> Index:
        return Index([*self.terms.items(), *as_index(other).terms.items()])

    def __sub__(self, other: Index | int) -> Index:
        return self + other * -1

    def __mul__(self, other: Index | int) -> Index:
        """At most one side may have atoms."""
        return Index(
            ((a or b, tuple(sorted(s + t, key=lambda x: x.number))), m * n)
            for (a, s), m in self.terms.items()
            for (b, t), n in as_index(other).terms.items()
        )

    def split(self, divisor: Index | int) -> tuple[Index, Index]:
        """It as `whole * divisor + rest`, with every term that divides in `whole`."""
        (((_, theirs), by),) = as_index(divisor).terms.items()
        whole, rest = [], []
        for (atom, sizes), factor in self.terms.items():
            left = _without(sizes, theirs)
            if left is not None and (factor % by == 0 or (atom, sizes) == _NUMBER):
                whole.append(((atom, left), factor // by))
                factor %= by
            rest.append(((atom, sizes), factor))
        return Index(whole), Index(rest)

    def divided_by(self, divisor: Index | int) -> Index | None:
        """The quotient, if it is known to be whole."""
        whole, rest = self.split(divisor)
        return whole if rest == 0 else None

    def __floordiv__(self, divisor: Index | int) -> Index:
        return _floor_divided(self, as_index(divisor))

    def __mod__(self, divisor: Index | int) -> Index:
        return self - self // divisor * divisor

    @cached_property
    def bounds(self) -> tuple[Index, Index] | None:
        """The least and the greatest value, in terms of sizes. None if it depends on data."""
        for quotient in (x for x in self.atoms if x.op == "quotient"):
            # A multiple of a remainder is bounded by its divisor, and not by its two terms.
            numerator, divisor = quotient.args
            scale = (self.stride(quotient) * -1).divided_by(divisor)
            rest = scale and self - (numerator - as_index(quotient) * divisor) * scale
            if scale and rest and set(rest.atoms).isdisjoint(numerator.atoms) and rest.bounds:
                (low, high), reach = rest.bounds, (divisor - 1) * scale
                if scale.is_nonnegative or (scale * -1).is_nonnegative:
                    return (low, high + reach) if scale.is_nonnegative else (low + reach, high)
        low = high = Index()
        for (atom, sizes), factor in self.terms.items():
            scale = Index([((None, sizes), factor)])
            if (own := _bounds_of(atom)) is None:
                return None
            least, most = own if factor > 0 else own[::-1]
            low, high = low + scale * least, high + scale * most
        return low, high

    @property
    def is_nonnegative(self) -> bool:
        return bool(self.bounds and all(n > 0 for n in self.bounds[0].terms.values()))

    def coarsened(self, divisor: Index) -> Index | None:
        """`self // divisor`, if that needs no new quotient."""
        result = self // divisor
        return result if set(result.atoms) <= set(self.atoms) else None


def as_index(x: Index | Node | int) -> Index:
    if isinstance(x, Index):
        return x
    if isinstance(x, int):
        return Index([(_NUMBER, x)])
    if x.op in ("index", "constant"):
        return x.args[0] if x.args else as_index(int(x.attribute))
    return Index([((None, (x,)) if x.op == "size" else (x, ()), 1)])


def _without(sizes: tuple[Node, ...], others: tuple[Node, ...]) -> tuple[Node, ...] | None:
    left = list(sizes)
    for size in others:
        if size not in left:
            return None
        left.remove(size)
    return tuple(left)


def _bounds_of(atom: Node | None) -> tuple[Index, Index] | None:
    if atom is None:
        return as_index(1), as_index(1)
    if atom.op in ("axis", "bounded"):
        return Index(), (atom.extent if atom.op == "axis" else atom.attribute) - 1
    if atom.op in ("select", "minimum", "maximum"):
        return _bounds_of_choice(atom)
    if atom.op != "quotient" or not (bounds := atom.args[0].bounds):
        return None
    (low, high), divisor = bounds, atom.args[1]
    if None not in (low.static, high.static, divisor.static):
        return low // divisor, high // divisor
    if not atom.args[0].is_nonnegative:
        return None
    count = (high + 1).divided_by(divisor)
    return Index(), high if count is None else count - 1


def _bounds_of_choice(atom: Node) -> tuple[Index, Index] | None:
    """For a choice between two static ranges, as in a reflection or a clamp."""
    lows, highs, condition = [], [], atom.args[0]
    for is_first, branch in zip((True, False), map(as_index, atom.args[-2:]), strict=True):
        low, high = (x.static for x in branch.bounds) if branch.bounds else (None, None)
        if low is None or high is None:
            return None
        if condition.op == "nonnegative":
            known = condition.args[0] if is_first else condition.args[0] * -1 - 1
            least, most = (branch - known).static, (branch + known).static
            low, high = (
                low if least is None else max(low, least),
                high if most is None else min(high, most),
            )
        lows.append(low)
        highs.append(high)
    low_of, high_of = {"minimum": (min, min), "maximum": (max, max)}.get(atom.op, (min, max))
    return as_index(low_of(lows)), as_index(high_of(highs))


def _common_factors(x: Index, size: Index) -> Iterator[Index]:
    """What each of the terms with an atom has in common with `size`, the largest first."""
    (((_, theirs), by),) = size.terms.items()
    found: dict[Index, None] = {}
    for (atom, sizes), factor in x.terms.items():
        shared = tuple(s for i, s in enumerate(sizes) if sizes[: i + 1].count(s) <= theirs.count(s))
        if atom:
            found[Index([((None, shared), math.gcd(factor, by))])] = None
    return iter(sorted((x for x in found if x != 1), key=Index.estimate, reverse=True))


@lru_cache(maxsize=1 << 14)
def _floor_divided(x: Index, divisor: Index) -> Index:
    whole, rest = x.split(divisor)
    if rest == 0 or (rest.is_nonnegative and (divisor - 1 - rest).is_nonnegative):
        return whole
    # x // (f * g) is (x // f) // g.
    for factor in _common_factors(rest, divisor):
        if (coarse := rest.coarsened(factor)) is not None:
            return whole + coarse // divisor.split(factor)[0]
    if len(rest.atoms) == 1 and (inner := rest.atoms[0]).op == "quotient":
        if (offset := rest - as_index(inner)).static is not None:
            return whole + (inner.args[0] + offset * inner.args[1]) // (inner.args[1] * divisor)
    quotient = as_index(make("quotient", rest, divisor))
    is_fixed = quotient.bounds and quotient.bounds[0] == quotient.bounds[1]
    return whole + (quotient.bounds[0] if quotient.bounds and is_fixed else quotient)


def volume(extents: Iterable[Index | Node]) -> Index:
    """The product of some extents, or of those of some axes."""
    sizes = (x.extent if isinstance(x, Node) else x for x in extents)
    return math.prod(sizes, start=as_index(1))


def flattened(index: Sequence[Index | Node], extents: Sequence[Index] | None = None) -> Index:
    """The row-major number of an index. Axes have their own extents."""
    number = Index()
    for position, each in enumerate(index):
        extent = extents[position] if extents else volume([each])
        number = number * extent + as_index(each)
    return number


def unflattened(number: Index, axes: Sequence[Node]) -> dict[Node, Index]:
    """The inverse of `flattened`. A number that is too large overflows the first axis."""
    found = {}
    for axis in reversed(axes[1:]):
        found[axis], number = number % axis.extent, number // axis.extent
    return found | dict.fromkeys(axes[:1], number)


def extent_of(size: Dimension) -> Index:
    """A size of Relax as an extent. Each factor that is not a number becomes one node."""
    size = tir.as_size(size)
    if not isinstance(size, int) and tir.kind_of(size) != "multiply":
        size = size if tir.is_symbol(size) else simplify(size)
    if isinstance(size, int):
        return as_index(max(size, 0))
    if tir.kind_of(size) == "multiply":
        return extent_of(size.a) * extent_of(size.b)
    return as_index(make("size", attribute=tir.Key(size)))


def as_dimension(size: Index) -> Dimension:
    """The inverse of `extent_of`, for any polynomial of sizes."""
    terms = size.terms.items()
    return sum(math.prod((x.attribute.key for x in sizes), start=n) for (_, sizes), n in terms)


def ceil_div(size: Index, divisor: int) -> Index:
    whole = size.divided_by(divisor)
    return extent_of((as_dimension(size) + (divisor - 1)) // divisor) if whole is None else whole
