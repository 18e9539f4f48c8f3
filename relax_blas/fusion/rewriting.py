"""Builds nodes, folding the conditions that an axis's range decides, and rewrites their graphs."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from ..descriptions.dtypes import HALF
from .indices import Index, Node, Term, as_index, make, new_axis, ordered, unflattened

DIVISIONS = ("divide", "mod", "floor_divide", "floor_mod")
_INDICES, _KNOWN = ("int32", "int64"), {"index", "constant"}


def constant(number: float, dtype: str) -> Node:
    # Two floats that compare equal may differ, as 0 and -0 do.
    value = float(number).hex() if "float" in dtype else int(number)
    return make("constant", dtype=dtype, attribute=value)


TRUE, FALSE = constant(True, "bool"), constant(False, "bool")


def is_masked(node: Node) -> bool:
    """Whether it could fault, and so ends with a mask that says where it is needed."""
    return node.op in ("load", "check") or (node.op in DIVISIONS and len(node.args) == 3)


def as_node(x: Node | Index, dtype: str = "int64") -> Node:
    if isinstance(x, Node):
        return x
    return make("index", x, dtype=dtype) if x.static is None else constant(x.static, dtype)


def nonnegative(x: Index) -> Node:
    if x.is_nonnegative or (x * -1 - 1).is_nonnegative:
        return TRUE if x.is_nonnegative else FALSE
    # 8 * i + lane >= 64 is i >= 8, which holds for a whole vector or for none of it.
    for factor in sorted({abs(n) for (atom, _), n in x.terms.items() if atom}, reverse=True):
        if factor > 1 and (coarse := x.coarsened(as_index(factor))) is not None:
            return nonnegative(coarse)
    return make("nonnegative", x, dtype="bool")


def below(x: Index, limit: Index) -> Node:
    return nonnegative(limit - 1 - x)


def negated(x: Node) -> Node:
    if x.op == "constant":
        return constant(not x.attribute, "bool")
    return (
        nonnegative(x.args[0] * -1 - 1) if x.op == "nonnegative" else make("not", x, dtype="bool")
    )


def all_of(*conditions: Node) -> Node:
    parts = {y: None for x in conditions for y in (x.args if x.op == "and" else [x])}
    left = [x for x in parts if x is not TRUE]
    if FALSE in parts or len(left) < 2:
        return FALSE if FALSE in parts else next(iter(left), TRUE)
    return make("and", *left, dtype="bool")


def select(condition: Node, yes: Node, no: Node) -> Node:
    if condition.op == "constant":
        return yes if condition.attribute else no
    return _as_atom(make("select", condition, yes, no, dtype=yes.dtype))


def _as_atom(choice: Node) -> Node:
    """A choice between indices is an index, and so has bounds."""
    is_index = choice.dtype in _INDICES and as_index(choice).bounds
    return as_node(as_index(choice), choice.dtype) if is_index else choice


def cast(x: Node, dtype: str, op: str = "cast") -> Node:
    if x.op == op and x.args[0].dtype == dtype and (op == "reinterpret" or dtype in HALF):
        return x.args[0]
    return x if x.dtype == dtype else make(op, x, dtype=dtype)


def load(tensor: Any, address: Index, mask: Node = TRUE) -> Node:
    return make("load", address, mask, dtype=tensor.dtype, attribute=tensor)


_COMPARISONS = {
    "less": below,
    "greater": lambda a, b: below(b, a),
    "less_equal": lambda a, b: nonnegative(b - a),
    "greater_equal": lambda a, b: nonnegative(a - b),
}


def on_indices(op: str, dtype: str, operands: Sequence[Node | Index]) -> Node | Index | None:
    """The result of an operator that keeps indices polynomials, or that compares them."""
    if op == "cast":
        return as_index(operands[0]) if dtype in _INDICES else None
    if op in ("minimum", "maximum"):
        return _as_atom(make(op, *(as_node(x, dtype) for x in operands), dtype=dtype))
    if op not in ("add", "subtract", "multiply", *DIVISIONS, *_COMPARISONS):
        return None
    a, b = map(as_index, operands[:2])
    if op in ("add", "subtract"):
        return a + b if op == "add" else a - b
    if op in _COMPARISONS:
        # Their difference could overflow if one is loaded, or is a limit of its dtype.
        is_small = all(x.bounds and abs(x.bounds[1].estimate(1)) < 2**62 for x in (a, b))
        return _COMPARISONS[op](a, b) if is_small else None
    if op == "multiply":
        return None if a.atoms and b.atoms else a * b
    is_size = not b.atoms and len(b.terms) == 1 and b.is_nonnegative
    if not is_size or not (op.startswith("floor") or a.is_nonnegative):
        return None
    return a % b if op.endswith("mod") else a // b


def checked(value: Node, check: Node) -> Node:
    return value if check is TRUE else make("checked", value, check, dtype=value.dtype)


_FOLDING: dict[str, Callable[..., Node | Index]] = {
    "quotient": Index.__floordiv__,
    "nonnegative": nonnegative,
    "not": negated,
    "and": all_of,
    "select": select,
    "checked": checked,
}
# Gets a node whose arguments have been rewritten, and returns what replaces it.
Change = Callable[[Node], "Node | Index"]


class Rewritten:
    """The graphs of `roots` with `axes` substituted, and then `change` applied to each node."""

    def __init__(
        self,
        roots: Iterable[Node | Index],
        axes: Mapping[Node, Index] | None = None,
        change: Change | None = None,
    ) -> None:
        self._new: dict[Node, Node | Index] = dict(axes or {})
        nodes = (y for x in roots for y in (x.atoms if isinstance(x, Index) else [x]))
        for node in ordered(nodes, self._new.__contains__):
            new = self._rebuilt(node)
            self._new[node] = change(new) if change and isinstance(new, Node) else new

    def _rebuilt(self, node: Node) -> Node | Index:
        if all(self._new[x] is x for x in node.operands):
            return node
        args: list[Any] = [
            self.index(x) if isinstance(x, Index) else self.node(x) for x in node.args
        ]
        if node.op in _FOLDING:
            return _FOLDING[node.op](*args)
        if node.op == "check" and args[0] is TRUE:
            return TRUE
        if node.op == "index" or (node.op == "bounded" and args[0].op in _KNOWN):
            return as_node(as_index(args[0]), node.dtype)
        # Inlining may have put indices in the place of loads.
        ops = {x.op for x in args[:2] if isinstance(x, Node)}
        if "index" in ops and ops <= _KNOWN and args[0].dtype in _INDICES:
            if (folded := on_indices(node.op, node.dtype, args)) is not None:
                return as_node(folded, node.dtype)
        if node.op in ("cast", "reinterpret"):
            return cast(args[0], node.dtype, node.op)
        return make(node.op, *args, dtype=node.dtype, attribute=node.attribute)

    def node(self, x: Node) -> Node:
        return as_node(self._new[x], x.dtype)

    def index(self, x: Index) -> Index:
        terms: list[tuple[Term, int]] = []
        for (atom, sizes), factor in x.terms.items():
            scale = Index([((None, sizes), factor)])
            terms += (scale * as_index(self._new[atom]) if atom else scale).terms.items()
        return Index(terms)


def masking(mask: Callable[[Node], Node]) -> Change:
    """Adds a condition to the mask of each node that has one."""

    def change(x: Node) -> Node:
        if not is_masked(x):
            return x
        narrowed = all_of(mask(x), x.args[-1])
        return make(x.op, *x.args[:-1], narrowed, dtype=x.dtype, attribute=x.attribute)

    return change


def substituted(x: Node, axes: Mapping[Node, Index], mask: Node = TRUE) -> Node:
    """`x` at other indices, which need be valid only where `mask` holds."""
    return Rewritten([x], axes, None if mask is TRUE else masking(lambda _: mask)).node(x)


def cut_of(condition: Node) -> tuple[Node, int, bool] | None:
    """If it compares a static axis with a number: both, and whether it holds from there on."""
    x = condition.args[0] if condition.op == "nonnegative" else Index()
    if len(x.atoms) != 1 or (axis := x.atoms[0]).op != "axis" or not axis.extent.static:
        return None
    stride, offset = x.stride(axis).static, (x - as_index(axis) * x.stride(axis)).static
    if stride not in (1, -1) or offset is None:
        return None
    return (axis, -offset, True) if stride == 1 else (axis, offset + 1, False)


def unflattened_where(mask: Node, address: Index, axes: Sequence[Node]) -> dict[Node, Index]:
    """`unflattened`, valid where `mask` holds. Inside a pad or a concat it needs no division."""
    ranges: dict[Node, tuple[int, int]] = {}
    for axis, at, is_start in filter(None, map(cut_of, mask.args if mask.op == "and" else [mask])):
        start, end = ranges.get(axis, (0, axis.extent.estimate()))
        ranges[axis] = (max(start, at), end) if is_start else (start, min(end, at))
    if not ranges:
        return unflattened(address, axes)
    there, back = {}, {}
    for axis, (start, end) in ranges.items():
        part = new_axis(max(1, end - start), axis.attribute.is_column)
        there[axis], back[part] = as_index(part) + start, as_index(axis) - start
    place = unflattened(Rewritten([address], there).index(address), axes)
    restored = Rewritten(place.values(), back)
    return {axis: restored.index(x) for axis, x in place.items()}
