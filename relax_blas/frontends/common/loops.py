"""A loop in plain Relax, whose body is compiled once however many steps it takes.

Relax has only recursion, and each call takes a frame of the C++ stack. So a loop's function calls
itself for each half of its steps, and the depth is the logarithm of their number.
"""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any, NamedTuple

from tvm import relax

from ... import tir
from ...ir.builder import Builder
from ...ir.queries import as_index, dtype_of, is_constant, shape_of
from ...ir.shapes import Dimension, same_size, simplify
from ...ir.writing import Write, write_in_place
from ..errors import ModelError
from .outlining import add_function, closure_of, outlined, recorded
from .size_checks import fence
from .slicing import window

# Sizes are assumed to fit 32 bits, so a loop with no limit of its own has this one.
MOST_STEPS = 2**31 - 1
# The rows for the outputs of a loop that ends on a condition. They double whenever they run out.
_FIRST_CAPACITY = 16
_FLAG = relax.TensorType([], "bool")


class Step(NamedTuple):
    """What a loop's body gives."""

    states: Sequence[relax.Expr]
    # Each is stacked with those of the other steps.
    outputs: Sequence[relax.Expr] = ()
    # The positions of the outputs that are stacked from the last row to the first.
    backward: Collection[int] = ()
    # A boolean scalar that ends the loop if it is false.
    proceeds: relax.Expr | None = None
    # Conditions on sizes, each with its wording.
    checks: Sequence[Any] = ()


# From the step's number, a symbolic size, and the states.
Body = Callable[[tir.Variable, Sequence[relax.Expr]], Step]


def loop(
    builder: Builder,
    count: Dimension,
    initial: Sequence[relax.Expr],
    body: Body,
    enters: relax.Expr | None = None,
    outer: Collection[tir.Variable] = (),
    new_size: Callable[[], tir.Variable] = lambda: tir.symbol("size"),
) -> tuple[list[relax.Expr], list[relax.Expr]]:
    """The last states and the stacked outputs, after `count` steps or once a condition is false.

    `enters` is the condition before the first step. `outer` lists the sizes that are defined, if
    the body has checks. `new_size` names each size of a result that is known only after the loop.
    """
    blocks, index = builder.blocks, tir.symbol("step")
    states, block, step, varying = _traced(blocks, index, initial, body)
    at_first = {index: as_index(0)} | varying
    shapes, checks = _output_shapes(step, at_first, _defined_in(block) - {*outer, *at_first})
    proceeds = relax.const(True) if step.proceeds is None else step.proceeds
    enters = relax.const(True) if enters is None else enters
    may_end = not all(is_constant(x) and x.value.numpy().item() for x in (enters, proceeds))
    grows = may_end and bool(step.outputs)

    # What passes from step to step: the condition, the number of steps done, states and buffers.
    def carried(flag: Any, done: Any, states: Sequence[Any], buffers: Sequence[Any]) -> list[Any]:
        return [*[flag] * may_end, *[done] * grows, *states, *buffers]

    def buffer_types(rows: Dimension) -> list[relax.TensorType]:
        return list(map(_tensor_type, ([rows, *x] for x in shapes), map(dtype_of, step.outputs)))

    capacity = tir.symbol("capacity") if grows else count
    buffers = [relax.Var("buffer", ty) for ty in buffer_types(capacity)]
    done = relax.Var("done", relax.ShapeType(ndim=1))
    fields = carried(relax.Var("proceeds", _FLAG), done, states, buffers)

    def finish() -> relax.Expr:
        targets = _with_room(builder, buffers, index, buffer_types) if grows else buffers
        rows = [count - 1 - index if i in step.backward else index for i in range(len(targets))]
        written = list(map(partial(_with_row, builder), targets, rows, step.outputs))
        flag = builder.reshape(proceeds, [])
        return blocks.emit(carried(flag, relax.ShapeExpr([index + 1]), step.states, written))

    ending, result = recorded(blocks, finish)
    sequence = blocks.normalize(relax.SeqExpr([block, ending], result))
    own = [index, *varying, *[capacity] * grows]
    sequence, sizes, read = closure_of(blocks, sequence, [*step.checks, *checks], [*outer, *own])
    shaping = (size for x in fields for size in relax.analysis.tir_vars_in_type(x.ty))
    sizes = [size for size in dict.fromkeys([*sizes, *shaping]) if size not in set(own)]
    captured = [x for x in read if x not in set(fields)]
    function = _step_function(sequence, index, sizes, fields, captured)
    driver = _driver(blocks, add_function(blocks, "loop_step", function), len(captured), may_end)

    empty = [_allocated(builder, ty) for ty in buffer_types(_FIRST_CAPACITY if grows else count)]
    first = carried(builder.reshape(enters, []), relax.ShapeExpr([0]), initial, empty)
    span = relax.ShapeExpr([as_index(0), as_index(count)])
    last = blocks.emit(driver(span, relax.ShapeExpr(sizes), blocks.emit(first), *captured))

    renamed = {size: new_size() for size in varying}
    types = [_tensor_type([_renamed(n, renamed) for n in shape_of(x)], dtype_of(x)) for x in states]
    length, rows = (new_size(), new_size()) if grows else (count, count)
    types = carried(_FLAG, relax.ShapeType([as_index(length)]), types, buffer_types(rows))
    new = {*renamed.values(), *[length, rows] * grows}
    results = []
    for position, ty in enumerate(types):
        is_new = not new.isdisjoint(relax.analysis.tir_vars_in_type(ty))
        field = blocks.emit(_field(last, position, _without_sizes(ty) if is_new else ty))
        results.append(blocks.match_cast(field, ty) if is_new else field)
    results = results[may_end + grows :]
    stacked = [window(builder, x, 0, 0, length, 1) for x in results[len(states) :]]
    return results[: len(states)], stacked


def row_of(builder: Builder, x: relax.Expr, axis: int, position: Dimension) -> relax.Expr:
    """The slice of `x` at a position that exists, without that axis."""

    def element(index: list[Any], x: Any, position: Any) -> Any:
        return x(*index[:axis], position, *index[axis:])

    shape = [size for other, size in enumerate(shape_of(x)) if other != axis]
    if same_size(shape_of(x)[axis], 0):  # Then no step runs.
        return builder.broadcast(relax.const(0, dtype_of(x)), shape)
    return builder.compute("row", shape, element, x, as_index(position))


def _traced(
    blocks: relax.BlockBuilder, index: tir.Variable, initial: Sequence[relax.Expr], body: Body
) -> tuple[list[relax.Var], relax.BindingBlock, Step, dict[tir.Variable, Any]]:
    """Traces the body. Where it changes a state's size, that becomes a symbol for the next try.

    It also gives the initial value of each such symbol.
    """
    shapes, varying = list(map(shape_of, initial)), dict[tuple[int, int], tir.Variable]()
    while True:
        types = map(_tensor_type, shapes, map(dtype_of, initial))
        states = [relax.Var("state", ty) for ty in types]
        block, step = recorded(blocks, partial(body, index, states))
        known = len(varying)
        for i, (old, new) in enumerate(zip(states, step.states, strict=True)):
            if (dtype_of(old), old.ty.ndim) != (dtype_of(new), new.ty.ndim):
                raise ModelError(f"its body changes the dtype or the rank of state {i}")
            for axis, size in enumerate(shape_of(new)):
                if (i, axis) not in varying and not same_size(shapes[i][axis], size):
                    shapes[i][axis] = varying[i, axis] = tir.symbol(f"state{i}_{axis}")
        if len(varying) == known:
            starts = {x: as_index(shape_of(initial[i])[axis]) for (i, axis), x in varying.items()}
            return states, block, step, starts


def _output_shapes(
    step: Step, at_first: dict[tir.Variable, Any], inner: set[tir.Variable]
) -> tuple[list[list[Dimension]], list[Any]]:
    """The shapes in the first step, and the checks that every step gives those."""
    shapes, checks = list(map(shape_of, step.outputs)), []
    for shape in shapes:
        if inner.intersection(tir.symbols_in(*shape)):
            raise ModelError("the shape of a stacked output depends on a tensor's values")
        for axis, size in enumerate(shape):
            if at_first.keys() & set(tir.symbols_in(size)):
                shape[axis] = simplify(tir.substitute(size, at_first))
                holds = tir.equal(size, as_index(shape[axis]))
                checks.append((holds, "a loop's stacked output to have one shape in every step"))
    return shapes, checks


def _defined_in(block: relax.BindingBlock) -> set[tir.Variable]:
    """The sizes that a block may define."""
    casts = (x for x in block.bindings if isinstance(x, relax.MatchCast))
    return {size for x in casts for size in relax.analysis.definable_tir_vars_in_type(x.ty)}


def _renamed(size: Dimension, names: dict[tir.Variable, tir.Variable]) -> Dimension:
    return size if isinstance(size, int) else names.get(size, size)


def _tensor_type(shape: Sequence[Dimension], dtype: str) -> relax.TensorType:
    return relax.TensorType(list(map(as_index, shape)), dtype)


def _allocated(builder: Builder, ty: relax.TensorType) -> relax.Expr:
    return builder.emit(relax.op.builtin.alloc_tensor(ty.shape, str(ty.dtype), 0))


def _with_row(builder: Builder, buffer: relax.Expr, row: Dimension, x: relax.Expr) -> relax.Expr:
    write = Write(buffer, x, shape_of(buffer), [row], lambda index, rows: [rows[0], *index])
    return write_in_place(builder, [write])[0]


def _with_room(
    builder: Builder,
    buffers: Sequence[relax.Expr],
    row: tir.Variable,
    types: Callable[[Dimension], list[relax.TensorType]],
) -> list[relax.Expr]:
    """The buffers, or copies with twice their rows if they lack this one."""
    blocks, capacity = builder.blocks, shape_of(buffers[0])[0]

    def doubled() -> relax.Expr:
        fresh = [_allocated(builder, ty) for ty in types(2 * capacity)]
        writes = (Write(new, old, shape_of(new)) for new, old in zip(fresh, buffers, strict=True))
        return blocks.emit([write_in_place(builder, [write])[0] for write in writes])

    block, result = recorded(blocks, doubled)
    grown = outlined(blocks, "loop_grow", blocks.normalize(relax.SeqExpr([block], result)))
    either = blocks.emit(_if(row < capacity, relax.Tuple(buffers), grown))
    typed = blocks.match_cast(either, relax.TupleType(types(tir.symbol("rows"))))
    return [blocks.emit(relax.TupleGetItem(typed, i)) for i in range(len(buffers))]


def _if(condition: Any, then: relax.Expr, otherwise: relax.Expr) -> relax.Expr:
    """A condition on sizes is evaluated on the host, so that a GPU is not waited for."""
    is_tensor = isinstance(condition, relax.Call) and condition.ty_args
    test = condition if is_tensor else relax.prim_value(condition)
    return relax.If(test, relax.SeqExpr([], then), relax.SeqExpr([], otherwise))


def _field(packed: relax.Expr, position: int, ty: Any) -> relax.Expr:
    """A field of an untyped tuple. It is not checked, and so costs a step next to nothing."""
    return relax.op.call_pure_packed("vm.builtin.tuple_getitem", packed, position, ty_args=ty)


def _without_sizes(ty: Any) -> Any:
    if isinstance(ty, relax.ShapeType):
        return relax.ShapeType(ndim=ty.ndim)
    return relax.TensorType(ndim=ty.ndim, dtype=ty.dtype)


def _retyped(x: relax.Expr, ty: Any) -> relax.Expr:
    return relax.op.call_pure_packed("vm.builtin.copy", x, ty_args=ty)


def _defining(var: relax.Var, value: Callable[[Any], relax.Expr]) -> list[relax.Binding]:
    """Binds `value(type)` to `var`, and so defines the sizes in its type."""
    unsized = relax.Var("unsized", _without_sizes(var.ty))
    return [relax.VarBinding(unsized, value(unsized.ty)), relax.MatchCast(var, unsized, var.ty)]


def _sizes_from(x: relax.Expr, sizes: list[tir.Variable]) -> list[relax.Binding]:
    return _defining(relax.Var("sizes", relax.ShapeType(sizes)), partial(_retyped, x))


def _parameters(captures: int) -> list[relax.Var]:
    """Those of a step and of a driver. TVM's passes leave a signature without types as it is."""
    names = ["span", "sizes", "carried", *["captured"] * captures]
    return [relax.Var(name, relax.AnyType()) for name in names]


def _step_function(
    body: relax.SeqExpr,
    index: tir.Variable,
    sizes: list[tir.Variable],
    fields: list[relax.Var],
    captured: list[relax.Var],
) -> relax.Function:
    span, given_sizes, carried, *untyped = parameters = _parameters(len(captured))
    defining = [*_sizes_from(span, [index, tir.symbol("one")]), *_sizes_from(given_sizes, sizes)]
    typed = [relax.VarBinding(x, _retyped(y, x.ty)) for x, y in zip(captured, untyped, strict=True)]
    for position, field in enumerate(fields):
        if set(sizes).issuperset(relax.analysis.tir_vars_in_type(field.ty)):
            typed.append(relax.VarBinding(field, _field(carried, position, field.ty)))
        else:
            defining += _defining(field, partial(_field, carried, position))
    # Without the fence, TVM's fusion may move a kernel to before the definition of its sizes.
    blocks = [relax.BindingBlock([*defining, fence()]), relax.DataflowBlock(typed), *body.blocks]
    return relax.Function(parameters, relax.SeqExpr(blocks, body.body), relax.AnyType())


def _driver(
    blocks: relax.BlockBuilder, step: relax.GlobalVar, captures: int, may_end: bool
) -> relax.GlobalVar:
    """The function that runs the steps of a span, which is the first's number and their count."""
    span, sizes, carried, *captured = parameters = _parameters(captures)
    first, count = tir.symbol("first"), tir.symbol("count")

    def function(body: relax.Expr) -> relax.Function:
        sequence = relax.SeqExpr([relax.BindingBlock(_sizes_from(span, [first, count]))], body)
        whole = relax.Function(parameters, sequence, relax.AnyType())
        return blocks.normalize(whole.with_attr("relax.force_pure", True))

    def part(first: Any, count: Any, carried: relax.Expr) -> relax.Expr:
        # As a closure, since TVM's `RunCodegen` would follow a recursive call without end.
        arguments = relax.Tuple([name, relax.ShapeExpr([first, count]), sizes, carried, *captured])
        invoke = "vm.builtin.invoke_closure"
        return relax.op.call_builtin_with_ctx(invoke, arguments, ty_args=relax.AnyType())

    name, half = blocks.add_func(function(step(*parameters)), "loop"), count // 2
    halves = part(first + half, count - half, part(first, half, carried))
    body = _if(count > 1, halves, _if(count > 0, step(*parameters), carried))
    if may_end:
        body = _if(_field(carried, 0, _FLAG), body, carried)
    blocks.update_func(name, function(body))
    return name
