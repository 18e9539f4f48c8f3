"""A `Fusion`, which is what one kernel computes, and how its accesses lie in memory."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from ..descriptions.dtypes import FLOAT, itemsize
from .indices import Index, Node, as_index, flattened, new_axis, ordered, volume
from .rewriting import TRUE, Change, Rewritten, below

# The elements of a run that fills a sector of memory.
_LONG_RUN = 16
# Runs of so few elements are transposed as if each were one.
_MOST_SHARED = 4


@dataclass(frozen=True, eq=False)
class Tensor:
    """Dense memory. All reshapes of it are the same `Tensor`, since addresses are flat."""

    dtype: str
    volume: Index

    @property
    def bytes(self) -> int:
        return self.volume.estimate() * itemsize(self.dtype)


class Store(NamedTuple):
    tensor: Tensor
    address: Index
    value: Node
    mask: Node = TRUE

    @property
    def nodes(self) -> list[Node]:
        return [self.value, self.mask, *self.address.atoms]


class Access(NamedTuple):
    """A load or a store, with an estimate of the bytes that it touches."""

    tensor: Tensor
    address: Index
    bytes: int

    def stride(self, axis: Node) -> int:
        return abs(self.address.stride(axis).estimate())

    def by_stride(self, axes: Sequence[Node]) -> list[Node]:
        """The axes in its order of memory. Those that it is broadcast along come first."""
        return sorted(axes, key=lambda x: (self.stride(x) > 0, -self.stride(x)))

    def run(self, axes: Sequence[Node]) -> list[Node]:
        """The axes, from the innermost, over which it is contiguous."""
        found: list[Node] = []
        for axis in reversed(self.by_stride(axes)):
            if self.stride(axis) == volume(found).estimate():
                found.append(axis)
        return found


@dataclass(frozen=True)
class Fusion:
    """Stores over a frame of rows and columns. Reductions and scans run along the columns.

    A store has an element for each row, or for each row and column. An elementwise fusion has no
    columns.
    """

    rows: tuple[Node, ...]
    columns: tuple[Node, ...]
    stores: tuple[Store, ...]

    @property
    def axes(self) -> tuple[Node, ...]:
        return self.rows + self.columns

    @cached_property
    def nodes(self) -> list[Node]:
        return ordered(x for store in self.stores for x in store.nodes)

    def find(self, *ops: str) -> list[Node]:
        return [x for x in self.nodes if x.op in ops]

    @cached_property
    def inputs(self) -> list[Tensor]:
        return list(dict.fromkeys(x.attribute for x in self.find("load")))

    @property
    def outputs(self) -> list[Tensor]:
        return [store.tensor for store in self.stores]

    @property
    def signature(self) -> Hashable:
        """Equal for fusions that compute the same from their inputs, whatever their tensors."""
        names: dict[Any, int] = {
            x: i for i, x in enumerate([*self.axes, *self.inputs, *self.nodes])
        }

        def named(x: Any) -> Hashable:
            if isinstance(x, Index):
                return frozenset(
                    (names.get(atom), sizes, n) for (atom, sizes), n in x.terms.items()
                )
            return names[x] if isinstance(x, Node | Tensor) else x

        nodes = (
            (x.op, x.dtype, *map(named, (x.attribute, *x.args)))
            for x in self.nodes
            if x.op != "axis"
        )
        frame = (tuple((x.extent, names[x]) for x in each) for each in (self.rows, self.columns))
        return *frame, *nodes, *(tuple(map(named, x[1:])) for x in self.stores)

    def access(self, tensor: Tensor, address: Index) -> Access:
        touched = volume(address.axes).estimate() * itemsize(tensor.dtype)
        return Access(tensor, address, min(touched, tensor.bytes))

    @cached_property
    def loads(self) -> list[Access]:
        return [self.access(x.attribute, x.args[0]) for x in self.find("load")]

    @cached_property
    def accesses(self) -> list[Access]:
        return [*(self.access(*store[:2]) for store in self.stores), *self.loads]

    def read_inside(self) -> set[Tensor]:
        """The float inputs whose addresses are valid over the whole frame, whatever their masks."""

        def is_inside(tensor: Tensor, address: Index) -> bool:
            is_computed = all(x.op in ("axis", "quotient") for x in ordered(address.atoms))
            return is_computed and address.is_nonnegative and below(address, tensor.volume) is TRUE

        outside = {x.tensor for x in self.loads if not is_inside(x.tensor, x.address)}
        return {x for x in self.inputs if x.dtype in FLOAT} - outside

    def has_columns(self, x: Node | Index) -> bool:
        return any(axis.attribute.is_column for axis in x.axes)

    @cached_property
    def depths(self) -> dict[Node, int]:
        """For each node, how many passes over the columns must end before it is known."""
        found: dict[Node, int] = {}
        for x in self.nodes:
            found[x] = max((found[y] for y in x.operands), default=0) + (x.op == "reduce")
        return found

    @cached_property
    def passes(self) -> list[tuple[list[Node], list[Store]]]:
        """The reductions and the stores of each pass over the columns."""
        reductions, depths = self.find("reduce"), self.depths
        stores = [x for x in self.stores if self.has_columns(x.address)]
        found = (
            (
                [x for x in reductions if depths[x] == i + 1],
                [x for x in stores if depths[x.value] == i],
            )
            for i in range(max(depths.values()) + 1)
        )
        return [each for each in found if any(each)]

    @property
    def row_stores(self) -> list[Store]:
        return [x for x in self.stores if not self.has_columns(x.address)]

    def mapped(self, axes: Mapping[Node, Index] | None, change: Change | None = None) -> Fusion:
        """With the same frame, which the caller replaces if it has substituted axes."""
        new = Rewritten((x for store in self.stores for x in store[1:]), axes, change)
        stores = (Store(x.tensor, new.index(x.address), *map(new.node, x[2:])) for x in self.stores)
        return replace(self, stores=tuple(stores))

    def with_axes(self, parts: Mapping[Node, Sequence[Node]]) -> Fusion:
        """With each of these axes divided into its parts."""
        rows, columns = (
            tuple(y for x in axes for y in parts.get(x, [x])) for axes in (self.rows, self.columns)
        )
        new = self.mapped({axis: flattened(own) for axis, own in parts.items()})
        return Fusion(rows, columns, new.stores)

    def refined(self) -> Fusion:
        """Splits axes wherever that removes a division, so that most addresses become affine."""
        for numerator, divisor in (x.args for x in self.find("quotient")):
            for axis in (x for x in numerator.atoms if x.op == "axis"):
                stride = numerator.stride(axis)
                if len(stride.terms) > 1 or not stride.is_nonnegative:
                    continue
                inner = divisor.divided_by(stride)
                outer = inner and axis.extent.divided_by(inner)
                if inner and outer and outer != 1 != inner:
                    parts = [new_axis(x, axis.attribute.is_column) for x in (outer, inner)]
                    return self.with_axes({axis: parts}).refined()
        return self

    def coalesced(self) -> Fusion:
        """Joins neighboring axes that every index takes as one."""
        indices = [x for node in self.nodes for x in node.args if isinstance(x, Index)]
        indices += [store.address for store in self.stores]
        values, frame = dict[Node, Index](), []
        for axes in self.rows, self.columns:
            runs: list[list[Node]] = []
            for axis in axes:
                if runs and all(
                    x.stride(runs[-1][-1]) == x.stride(axis) * axis.extent for x in indices
                ):
                    runs[-1].append(axis)
                else:
                    runs.append([axis])
            frame.append(tuple(new_axis(volume(x), x[0].attribute.is_column) for x in runs))
            for run, joined in zip(runs, frame[-1], strict=True):
                values |= dict.fromkeys(run, Index()) | {run[-1]: as_index(joined)}
        return Fusion(frame[0], frame[1], self.mapped(values).stores)

    def in_memory_order(self) -> Fusion:
        """A reduction with its axes ordered as in its largest access. A scan keeps its columns'."""
        if not self.columns:
            return self
        rows, columns = (tuple(self.largest.by_stride(x)) for x in (self.rows, self.columns))
        return Fusion(rows, self.columns if self.find("scan") else columns, self.stores)

    @cached_property
    def largest(self) -> Access:
        """For a reduction, the access that decides the order of its loops."""
        return max(self.accesses[::-1], key=lambda x: (self.has_columns(x.address), x.bytes))

    def is_along_columns(self, least: int) -> bool:
        """Whether a reduction reads whole rows that are contiguous, or runs of `least` columns."""
        run = self.largest.run(self.columns)
        strides = [self.largest.stride(x) for x in self.rows if self.largest.stride(x)]
        is_whole = (
            len(run) == len(self.columns) and min(strides, default=0) >= volume(run).estimate()
        )
        return volume(run).estimate() >= least or is_whole or not strides

    def scatters_stores(self) -> bool:
        """Whether a reduction stores its whole frame across the axis along which it reads."""
        read = max(self.loads, key=lambda x: x.bytes, default=None)
        innermost = read.run(self.axes)[:1] if read else []
        whole = (self.access(*x[:2]) for x in self.stores if self.has_columns(x.address))
        return any(x.stride(axis) >= _LONG_RUN for x in whole for axis in innermost)

    def transposition(self) -> Transposition | None:
        """How an elementwise fusion transposes between a large access and its first store."""
        first, *others = self.accesses
        stored = first.run(self.rows)
        for other in sorted(others, key=lambda x: -x.bytes):
            own, theirs = stored, other.run(self.rows)
            # Even from a cache, a thread's strided loads would take a request for each element.
            is_large = 8 * other.bytes >= first.bytes or volume(theirs).estimate() >= _LONG_RUN
            shared = own[:1] if own[:1] == theirs[:1] else []
            if shared:
                if (length := volume(shared).static) is None or length > _MOST_SHARED:
                    continue
                # Windows that overlap have no gaps either.
                steps = (x for x in self.rows if x not in shared and 0 < other.stride(x) <= length)
                own, theirs = own[1:], theirs[1:] or [*steps][:1]
            if own and theirs and is_large and theirs[0] is not own[0] and other.stride(own[0]):
                return Transposition(*_disjoint(theirs, own), shared)
        return None


class Transposition(NamedTuple):
    """The axes along which each side is contiguous, from the innermost, after any `shared` one."""

    loaded: list[Node]
    stored: list[Node]
    shared: list[Node]


def _disjoint(first: list[Node], second: list[Node]) -> tuple[list[Node], list[Node]]:
    """The starts of two runs. The shorter takes its next axis, until they meet."""
    runs = first[:1], second[:1]
    while growing := [
        (run, whole[len(run)])
        for run, whole in zip(runs, (first, second), strict=True)
        if len(run) < len(whole) and whole[len(run)] not in runs[0] + runs[1]
    ]:
        run, axis = min(growing, key=lambda x: volume(x[0]).estimate())
        run.append(axis)
    return runs
