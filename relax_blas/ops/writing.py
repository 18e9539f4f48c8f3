"""Overwrites some elements of a tensor, with TVM's `call_tir_inplace`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import tvm
import tvm_ffi
from tvm import relax, s_tir, te, tirx

from .builder import ERROR_ATTRIBUTE, OPAQUE, Builder, read_broadcast
from .expressions import as_index, dtype_of, is_empty, is_integer, is_tensor, op_name, shape_of
from .gathering import INDEX_ERROR, Locate, checked_position
from .shapes import Dimension, inverse_order, same_size


class Reindexing(NamedTuple):
    """`apply(index, sizes)` is an index into another tensor. A kernel renames the `sizes`."""

    apply: Callable[[list[Any], Any], list[Any]]
    sizes: Any = ()


def reindexing_of(call: relax.Expr | None) -> Reindexing | None:
    """From the result of a reshape or a permutation to its operand."""
    if call is None or op_name(call) not in ("reshape", "permute_dims"):
        return None
    if op_name(call) == "permute_dims":
        return permuted([int(axis) for axis in call.attrs.axes or range(call.ty.ndim)[::-1]])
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


class _Inlined(NamedTuple):
    """Stands for a tensor in a kernel that computes each element where it is read."""

    shape: Any
    element: Callable[[list[Any]], Any]

    def __call__(self, *index: Any) -> Any:
        return self.element(list(index))


Definitions = Callable[[relax.Expr], "relax.Expr | None"]


def inlined(x: Any, definition: Definitions) -> tuple[Any, Callable[[Any], Any]]:
    """A kernel's arguments for `x`, and what makes `x` of them.

    TVM fuses nothing into a write, so this looks through moves, and sums of positions.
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


def write_in_place(
    builder: Builder,
    writes: Sequence[Write],
    definition: Definitions = lambda _: None,
    after: Sequence[relax.Expr] = (),
) -> list[relax.Expr]:
    """One kernel for writes whose values have one shape. It returns the targets as they then are.

    TVM orders kernels only by what they read, so it takes the tensors `after`, and ignores them.
    """
    targets, shape = [write.target for write in writes], shape_of(writes[0].values)
    if is_empty(shape):
        return targets
    read = [[inlined(x, definition) for x in (w.values, *w.indices)] for w in writes]

    def kernel(shape: Any, targets: Any, given: Any, bounds: Any, routes: Any, _after: Any) -> Any:
        def element(*index: Any) -> Any:
            terms = []
            for i, write in enumerate(writes):
                values, *indices = (make(x) for (_, make), x in zip(read[i], given[i], strict=True))
                wanted = write.locate([x.astype("int64") for x in index], indices)
                position, inside = checked_position(wanted, bounds[i], write.wrap)
                for step, sizes in zip(write.route, routes[i], strict=True):
                    position = step.apply(position, sizes)
                terms += [inside, targets[i](*position), values(*index)]
            return tirx.call_extern("int32", "write", *terms)

        return te.compute(shape, element, name="write")

    function, arguments, _ = relax.utils.gen_call_tir_inputs(
        kernel,
        [as_index(size) for size in shape],
        targets,
        [[arguments for arguments, _ in each] for each in read],
        [write.bounds for write in writes],
        [[step.sizes for step in write.route] for write in writes],
        list(after),
    )
    name = builder.blocks.add_func(_with_stores(function, len(writes)), "write")
    places = list(range(len(writes)))
    result = builder.blocks.emit(
        relax.op.call_tir_inplace(name, relax.Tuple(arguments), places, [x.ty for x in targets])
    )
    if len(writes) == 1:
        return [result]
    return [builder.blocks.emit(relax.TupleGetItem(result, place)) for place in places]


def _with_stores(function: tirx.PrimFunc, count: int) -> tirx.PrimFunc:
    """`te` stores only in order, so the kernel lists a condition, a place and a value for each."""

    def scattered(block: s_tir.SBlock) -> s_tir.SBlock:
        if not isinstance(block.body, tirx.BufferStore):
            return block
        terms = list(block.body.value.args)[1:]
        stores = [
            tirx.IfThenElse(inside, tirx.BufferStore(place.source, value, place.indices), None)
            for inside, place, value in zip(terms[::3], terms[1::3], terms[2::3], strict=True)
        ]
        written = [_region_of(place) for place in terms[1::3]]
        targets = set(function.params[:count])
        read = [region for region in block.reads if region.source not in targets]
        body = tirx.SeqStmt(stores) if count > 1 else stores[0]
        return s_tir.SBlock(block.iter_vars, read, written, block.name_hint, body)

    body = tvm_ffi.structural_map(function.body, (s_tir.SBlock, scattered))
    scatter = tirx.PrimFunc(function.params[:-1], body, attrs=function.attrs)
    attributes = {"op_pattern": OPAQUE, ERROR_ATTRIBUTE: INDEX_ERROR}
    return scatter.without_attr("tirx.noalias").with_attrs(attributes)


def _region_of(load: Any) -> Any:
    ranges = [tvm.ir.Range.from_min_extent(i, tirx.const(1, dtype_of(i))) for i in load.indices]
    return tirx.BufferRegion(load.source, ranges)


def copy_of(builder: Builder, x: relax.Expr) -> relax.Expr:
    """In memory of its own. TVM would turn a plain copy into a view, or fold it to a constant."""
    shape = shape_of(x)
    sizes = relax.ShapeExpr([as_index(size) for size in shape])
    fresh = builder.emit(relax.op.builtin.alloc_tensor(sizes, dtype_of(x), 0))
    return write_in_place(builder, [Write(fresh, x, shape)])[0]


def same_volume(a: relax.Expr, b: relax.Expr) -> bool:
    volumes = [as_index(1), as_index(1)]
    for side, x in enumerate((a, b)):
        for size in shape_of(x):
            volumes[side] *= size
    return same_size(*volumes)
