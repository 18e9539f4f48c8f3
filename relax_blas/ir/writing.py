"""Overwrites some elements of a tensor, with TVM's `call_tir_inplace`."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tvm import relax

from .. import tir
from ..tir import read_broadcast
from .builder import ERROR_ATTRIBUTE, Builder
from .gathering import INDEX_ERROR, Locate, checked_position
from .queries import (
    as_index,
    dtype_of,
    is_empty,
    is_integer,
    is_tensor,
    op_name,
    permutation,
    shape_of,
    sum_dtype,
)
from .shapes import Dimension, inverse_order, same_size

# The attribute of a kernel that copies a tensor to new memory, and so must never become a view.
FRESH_COPY = "relax_blas.fresh_copy"


class Reindexing(NamedTuple):
    """`apply(index, sizes)` is an index into another tensor. A kernel renames the `sizes`."""

    apply: Callable[[list[Any], Any], list[Any]]
    sizes: Any = ()


def reindexing_of(call: relax.Expr | None) -> Reindexing | None:
    """Maps an index into the result of a reshape or a permutation to one into its operand."""
    if call is None or op_name(call) not in ("reshape", "permute_dims"):
        return None
    if op_name(call) == "permute_dims":
        return permuted(permutation(call))
    return Reindexing(_reshaped, [shape_of(call), shape_of(call.args[0])])


def permuted(axes: Sequence[int]) -> Reindexing:
    order = [axis % len(axes) for axis in axes]
    return Reindexing(lambda index, _: [index[axis] for axis in inverse_order(order)])


def _reshaped(index: list[Any], shapes: Any) -> list[Any]:
    flat, position = as_index(0), list[Any]()
    for i, size in zip(index, shapes[0], strict=True):
        flat = flat * size + i
    for size in reversed(shapes[1][1:]):
        position.insert(0, flat % size)
        flat //= size
    return [flat, *position][: len(shapes[1])]


@dataclass(frozen=True, eq=False)
class Write:
    """Element `index` of `values` goes to `locate(index, indices)` in a tensor of `bounds`.

    That tensor is `target`, or the view of it from which `route` leads to it. A position out of
    range is not written, and the lowering pass makes it an error.
    """

    target: relax.Expr
    values: relax.Expr
    bounds: list[Dimension]
    # Tensors and sizes.
    indices: Sequence[Any] = ()
    locate: Locate = lambda index, _: index
    wrap: bool = False
    route: tuple[Reindexing, ...] = ()
    # The values are added to the target. Only those along this short axis may share a position.
    adds_along: int | None = None

    @property
    def frame(self) -> list[Dimension]:
        """A kernel's thread for each element of this takes all the values that may collide."""
        return [1 if i == self.adds_along else n for i, n in enumerate(shape_of(self.values))]


class _Inlined(NamedTuple):
    """Stands for a tensor in a kernel that computes each element where it is read."""

    shape: Any
    element: Callable[[list[Any]], Any]

    def __call__(self, *index: Any) -> Any:
        return self.element(list(index))


Definitions = Callable[[relax.Expr], "relax.Expr | None"]


def inlined(x: Any, definition: Definitions) -> tuple[Any, Callable[[Any], Any]]:
    """The kernel arguments that `x` needs, and a function that rebuilds `x` from them.

    TVM fuses nothing into a write, so this inlines view operators and sums of indices.
    """
    call = definition(x) if is_tensor(x) else None
    if call is not None and (step := reindexing_of(call)):
        arguments, source = inlined(call.args[0], definition)
        return [shape_of(x), step.sizes, arguments], lambda given: _Inlined(
            given[0], lambda index: source(given[2])(*step.apply(index, given[1]))
        )
    if call is not None and op_name(call) == "add" and is_integer(dtype_of(call)):
        (first, left), (second, right) = (inlined(term, definition) for term in call.args)
        return [shape_of(x), first, second], lambda given: _Inlined(
            given[0],
            lambda i: read_broadcast(left(given[1]), i) + read_broadcast(right(given[2]), i),
        )
    return x, lambda given: given


def tensors_in(arguments: Any) -> list[relax.Expr]:
    if isinstance(arguments, list | tuple):
        return [x for each in arguments for x in tensors_in(each)]
    return [arguments] if is_tensor(arguments) else []


class _Store(NamedTuple):
    inside: Any
    element: Any
    value: Any
    position: list[Any]


def _line(write: Write, index: list[Any]) -> list[list[Any]]:
    """The indices of the values that a thread takes."""
    if (axis := write.adds_along) is None:
        return [index]
    steps = range(shape_of(write.values)[axis])
    return [[*index[:axis], as_index(step), *index[axis + 1 :]] for step in steps]


def _summed(line: list[_Store], axis: int) -> Iterator[_Store]:
    """The first store to a position adds all of its values, so that they are rounded once."""
    for i, store in enumerate(line):
        dtype = tir.dtype_of(store.element)
        wide = sum_dtype(dtype)
        total = store.element.astype(wide) + store.value.astype(wide)
        collides = [tir.equal(x.position[axis], store.position[axis]) for x in line]
        for later, is_same in zip(line[i + 1 :], collides[i + 1 :], strict=True):
            total += tir.select(is_same, later.value.astype(wide), 0)
        value = total.astype(dtype)
        for is_same in collides[:i]:
            value = tir.select(is_same, store.element, value)
        yield store._replace(value=value)


def write_in_place(
    builder: Builder,
    writes: Sequence[Write],
    definition: Definitions = lambda _: None,
    after: Sequence[relax.Expr] = (),
    is_fresh: bool = False,
) -> list[relax.Expr]:
    """One kernel for writes that have one frame. It returns the targets as they then are.

    TVM orders kernels only by what they read, so it takes the tensors `after`, and ignores them.
    """
    targets, shape = [write.target for write in writes], writes[0].frame
    if is_empty(shape):
        return targets
    read = [[inlined(x, definition) for x in (w.values, *w.indices)] for w in writes]

    def stores(index: Any, targets: Any, given: Any, bounds: Any, routes: Any, _after: Any) -> Any:
        for i, write in enumerate(writes):
            values, *indices = (make(x) for (_, make), x in zip(read[i], given[i], strict=True))
            line = []
            for at in _line(write, [x.astype("int64") for x in index]):
                wanted = write.locate(at, indices)
                position, inside = checked_position(wanted, bounds[i], write.wrap)
                stored = position
                for step, sizes in zip(write.route, routes[i], strict=True):
                    stored = step.apply(stored, sizes)
                line.append(_Store(inside, targets[i](*stored), values(*at), position))
            for store in line if write.adds_along is None else _summed(line, write.adds_along):
                yield store.inside, store.element, store.value

    call = tir.call_scatter(
        builder.blocks,
        "write",
        stores,
        [as_index(size) for size in shape],
        targets,
        [[arguments for arguments, _ in each] for each in read],
        [write.bounds for write in writes],
        [[step.sizes for step in write.route] for write in writes],
        list(after),
        attrs={ERROR_ATTRIBUTE: INDEX_ERROR} | ({FRESH_COPY: True} if is_fresh else {}),
    )
    result = builder.blocks.emit(call)
    if len(writes) == 1:
        return [result]
    return [builder.blocks.emit(relax.TupleGetItem(result, i)) for i in range(len(writes))]


def copy_of(builder: Builder, x: relax.Expr) -> relax.Expr:
    """A copy in new memory. TVM would turn a plain copy into a view, or fold it to a constant."""
    shape = shape_of(x)
    sizes = relax.ShapeExpr([as_index(size) for size in shape])
    fresh = builder.emit(relax.op.builtin.alloc_tensor(sizes, dtype_of(x), 0))
    return write_in_place(builder, [Write(fresh, x, shape)], is_fresh=True)[0]


def same_volume(a: relax.Expr, b: relax.Expr) -> bool:
    return same_size(math.prod(shape_of(a)), math.prod(shape_of(b)))
