"""What the rules share: their table, and the kernel that replaces an elementwise operator."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from tvm import relax, te, tirx
from tvm.script.ir_builder import tirx as T

from ....ops.builder import OPAQUE, read_broadcast
from ....ops.expressions import (
    as_index,
    dtype_of,
    has_shape,
    is_constant,
    is_tensor,
    op_name,
    shape_of,
)
from ....ops.shapes import ceil_div
from ...rules import Rewrite, Rule, Rules
from .scalars import Scalars
from .usage import usage_in

PRIMITIVES = Rules()
# The attributes of a kernel that has its own loops and threads.
SCHEDULED = {"op_pattern": OPAQUE, "tirx.is_scheduled": True}
_THREADS = 128


def rule(*operators: str) -> Callable[[Rule], Rule]:
    """Registers a rule for the calls whose shapes are known, as a kernel's must be."""

    def register(function: Rule) -> Rule:
        @PRIMITIVES.on(*operators)
        def if_shaped(rewrite: Rewrite, call: relax.Call) -> relax.Expr | None:
            shaped = all(has_shape(x) for x in (call, *call.args) if is_tensor(x))
            return function(rewrite, call) if shaped and is_tensor(call) else None

        return function

    return register


def device_kind(rewrite: Rewrite) -> str:
    """The kind of target that computes a call. TVM folds constants on the host."""
    kind = rewrite.target.kind.name
    return "llvm" if kind == "cuda" and rewrite.var in usage_in(rewrite.function).folded else kind


def scalars_for(rewrite: Rewrite) -> Scalars:
    coarse = rewrite.var in usage_in(rewrite.function).coarse
    kind = device_kind(rewrite)
    return Scalars(kind, precise=not coarse, is_folded=kind != rewrite.target.kind.name)


def mapped(
    rewrite: Rewrite,
    call: relax.Call,
    function: Callable[..., Any],
    operands: Sequence[relax.Expr] | None = None,
    error: str | None = None,
) -> relax.Expr | None:
    """`function` of the elements of `operands`, which are the call's by default."""
    operands = call.args if operands is None else operands
    if not all(map(is_tensor, operands)):
        return None

    def element(index: list[Any], *tensors: Any) -> Any:
        return function(*(read_broadcast(tensor, index) for tensor in tensors))

    name = f"tir_{op_name(call)}".replace(".", "_")
    return rewrite.compute(name, shape_of(call), element, *operands, error=error)


def copied(rewrite: Rewrite, x: relax.Expr, dtype: str) -> relax.Expr:
    """A cast, as a kernel that no rule will meet again."""
    if dtype_of(x) == dtype:
        return x
    return rewrite.compute("tir_cast", shape_of(x), lambda i, x: x(*i).astype(dtype), x)


@contextmanager
def each_thread(count: Any) -> Iterator[Any]:
    """Within an `IRBuilder`: statements for so many threads, given the number of each."""
    with (
        T.thread_binding(tirx.max(ceil_div(count, _THREADS), 1), thread="blockIdx.x") as block,
        T.thread_binding(as_index(_THREADS), thread="threadIdx.x") as thread,
        T.If(block * _THREADS + thread < count),
        T.Then(),
    ):
        yield block * _THREADS + thread


def vector_kernel(
    shape: Sequence[Any], x: te.Tensor, dtype: str, body: Callable[..., Any]
) -> te.Tensor:
    """The buffers start at no offset, or TVM could not prove a vector aligned."""
    buffers = [[tirx.decl_buffer(*each)] for each in ((x.shape, x.dtype), (shape, dtype))]
    return te.extern(
        shape,
        [x],
        lambda i, o: body(*i, *o),
        dtype=dtype,
        in_buffers=buffers[0],
        out_buffers=buffers[1],
    )


def origin(rewrite: Rewrite, x: relax.Expr) -> relax.Expr:
    """What a variable was bound to, or the variable itself if it is a parameter."""
    while isinstance(x, relax.Var) and (bound := rewrite.graph.producer(x)) is not None:
        x = bound
    return x


def scalar_value(rewrite: Rewrite, x: relax.Expr) -> Any:
    """The number in a constant of rank 0, which TVM writes into its kernel. Otherwise None."""
    x = origin(rewrite, x)
    return x.value.numpy().item() if is_constant(x) and x.ty.ndim == 0 else None
