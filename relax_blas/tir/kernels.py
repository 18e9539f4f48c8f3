"""Makes kernels, and the Relax calls of them.

Tensors and symbolic sizes must reach a kernel's definition through `args`, at any depth of lists.
It is given tensors for the former, and the kernel's own variables for the latter.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import tvm
import tvm_ffi
from tvm import relax, s_tir, te, tirx

from .statements import Buffer, Statement, recorded, serial
from .tensors import Tensor, compute
from .values import Value, Variable, alike, dtype_of, is_static, is_symbol, like, substitute, symbol

Kernel = Any
# The attributes of a kernel that TVM fuses with nothing: 8 is `OpPatternKind.kOpaque`.
OPAQUE = {"op_pattern": 8}
_IS_SCHEDULED = "tirx.is_scheduled"
SCHEDULED = {**OPAQUE, _IS_SCHEDULED: True}


def is_kernel(function: Any) -> bool:
    return isinstance(function, tirx.PrimFunc)


def is_scheduled(kernel: Kernel) -> bool:
    return _IS_SCHEDULED in kernel.attrs


def call(
    blocks: relax.BlockBuilder,
    name: str,
    definition: Callable[..., Any],
    *args: Any,
    attrs: Mapping[str, Any] | None = None,
) -> relax.Call:
    """Calls a kernel that computes the tensor, or the list of them, that `definition` returns."""
    return blocks.call_te(definition, *args, primfunc_name_hint=name, primfunc_attrs=attrs)


def call_scheduled(
    blocks: relax.BlockBuilder,
    name: str,
    body: Callable[..., None],
    inputs: Sequence[relax.Expr],
    outputs: Sequence[tuple[Sequence[Any], str]],
    *sizes: Any,
) -> relax.Call:
    """Calls a kernel whose statements `body(*inputs, *outputs, *sizes)` emits, given buffers.

    An output is a shape and a dtype.
    """
    dtypes = [dtype for _, dtype in outputs]

    def definition(tensors: list[Tensor], shapes: list[Any], *sizes: Any) -> Any:
        def statement(given: list[Variable], results: list[Variable]) -> Statement:
            return recorded(body, *map(Buffer, [*given, *results]), *sizes)

        return te.extern(shapes, tensors, statement, name, dtypes)

    shapes = [[alike(size)[0] for size in shape] for shape, _ in outputs]
    return call(blocks, name, definition, list(inputs), shapes, *sizes, attrs=SCHEDULED)


def scheduled_kernel(
    body: Callable[..., None], types: Sequence[relax.TensorType], inputs: int, counters: int = 0
) -> tuple[Kernel, list[Variable]]:
    """The kernel whose statements `body(buffers, *counters)` emits, and the symbols that they use.

    Its parameters are the counters, the first `inputs` buffers, those symbols, and the rest.
    """
    leading, buffers = [symbol("counter") for _ in range(counters)], list(map(declared, types))
    statement = root_block(statement_of(body, buffers, *leading))
    symbols = list(tirx.analysis.undefined_vars(statement, [*leading, *buffers]))
    kernel = tirx.PrimFunc([*leading, *buffers[:inputs], *symbols, *buffers[inputs:]], statement)
    kernel = substitute(kernel, {x: symbol(x.name, dtype_of(x)) for x in symbols})
    return kernel.with_attrs({**SCHEDULED, "tirx.noalias": True, "s_tir": True}), symbols


def declared(ty: relax.TensorType) -> Variable:
    """A kernel's parameter for such a tensor, with a new variable for each symbolic size."""
    shape = [size if is_static(size) else symbol("n") for size in ty.shape.values]
    return tirx.decl_buffer(shape, ty.dtype)


def statement_of(body: Callable[..., None], *arguments: object) -> Statement:
    """All that `body(*arguments)` emits."""

    def whole() -> None:
        with serial(1):  # A builder records one statement.
            body(*arguments)

    return recorded(whole).body


def call_scatter(
    blocks: relax.BlockBuilder,
    name: str,
    stores: Callable[..., Iterable[tuple[Value, Value, Value]]],
    shape: Sequence[Any],
    targets: list[relax.Expr],
    *args: Any,
    attrs: dict[str, Any],
) -> relax.Call:
    """Calls a kernel that updates `targets` in place, for each index below `shape`.

    `stores(index, targets, *args)` gives a condition, an element of a target, and its new value.
    """

    # `te` has no scattered stores, so it is given a call that only carries their parts.
    def definition(shape: Any, *args: Any) -> Tensor:
        def element(*index: Value) -> Value:
            parts = (part for store in stores(index, *args) for part in store)
            return tirx.call_extern("int32", name, *parts)

        return compute(name, shape, element)

    def region(load: Value) -> Any:
        ranges = [tvm.ir.Range.from_min_extent(i, like(i, 1)) for i in load.indices]
        return tirx.BufferRegion(load.source, ranges)

    def with_stores(block: s_tir.SBlock) -> s_tir.SBlock:
        if not isinstance(block.body, tirx.BufferStore):
            return block
        parts, written = list(block.body.value.args)[1:], set(carrier.params[: len(targets)])
        body = sequence(
            tirx.IfThenElse(holds, tirx.BufferStore(place.source, value, place.indices), None)
            for holds, place, value in zip(parts[::3], parts[1::3], parts[2::3], strict=True)
        )
        reads, writes = [x for x in block.reads if x.source not in written], parts[1::3]
        return s_tir.SBlock(block.iter_vars, reads, [*map(region, writes)], block.name_hint, body)

    carrier, arguments, _ = relax.utils.gen_call_tir_inputs(definition, shape, targets, *args)
    body = tvm_ffi.structural_map(carrier.body, (s_tir.SBlock, with_stores))
    kernel = tirx.PrimFunc(carrier.params[:-1], body, attrs=carrier.attrs)
    added = blocks.add_func(kernel.without_attr("tirx.noalias").with_attrs(OPAQUE | attrs), name)
    places, types = list(range(len(targets))), [x.ty for x in targets]
    return relax.op.call_tir_inplace(added, relax.Tuple(arguments), places, types)


def sequence(statements: Iterable[Statement]) -> Statement:
    first, *others = statements
    return tirx.SeqStmt([first, *others]) if others else first


def root_block(body: Statement) -> Statement:
    return s_tir.SBlockRealize([], True, s_tir.SBlock([], [], [], "root", body))


def kernel_of(parameters: Sequence[Variable], nest: Statement) -> Kernel:
    """An unscheduled kernel of one loop nest from another, with fresh variables."""
    kernel = tirx.PrimFunc(parameters, root_block(nest))
    return s_tir.renew_defs(kernel.with_attrs({"tirx.noalias": True, "s_tir": True}))


class BoundCall(NamedTuple):
    """What a call gives each of its kernel's variables."""

    arguments: dict[Variable, relax.Expr]
    # A variable of each result's type. A call in place has the argument that it overwrites.
    results: dict[Variable, relax.Expr]
    sizes: dict[Variable, Value]


def bind_call(kernel: Kernel, call: relax.Call) -> BoundCall | None:
    """For a `call_tir` or a `call_tir_inplace`. None unless all its shapes are known."""
    if not isinstance(call.args[1], relax.Tuple):
        return None
    given, overwritten = list(call.args[1].fields), getattr(call.attrs, "inplace_indices", None)
    types = call.ty.fields if isinstance(call.ty, relax.TupleType) else [call.ty]
    fresh = [] if overwritten else [relax.Var("result", each) for each in types]
    if len(kernel.params) != len(given) + len(fresh):
        return None
    pairs, sizes = list(zip(kernel.params, [*given, *fresh], strict=True)), []
    for parameter, x in pairs:
        if tvm.ir.is_prim_expr(x):
            sizes.append((parameter, x))
        elif isinstance(getattr(x.ty, "shape", None), relax.ShapeExpr):
            sizes += zip(parameter.shape, x.ty.shape.values, strict=True)
        else:
            return None
    results = [pairs[int(i)] for i in overwritten] if overwritten else pairs[len(given) :]
    symbols = {own: size for own, size in sizes if is_symbol(own)}
    return BoundCall(dict(pairs[: len(given)]), dict(results), symbols)
