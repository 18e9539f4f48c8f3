"""What the rules share: their table, and the kernel that replaces an elementwise operator."""

from collections.abc import Callable, Sequence
from typing import Any

from tvm import relax

from ....ir.queries import dtype_of, has_shape, is_constant, is_tensor, op_name, shape_of
from ....tir import Scalars, read_broadcast
from ...rules import Rewrite, Rule, Rules
from ..usage import usage_in

PRIMITIVES = Rules()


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


def origin(rewrite: Rewrite, x: relax.Expr) -> relax.Expr:
    """What a variable was bound to, or the variable itself if it is a parameter."""
    while isinstance(x, relax.Var) and (bound := rewrite.graph.producer(x)) is not None:
        x = bound
    return x


def scalar_value(rewrite: Rewrite, x: relax.Expr) -> Any:
    """The number in a constant of rank 0, which TVM writes into its kernel. Otherwise None."""
    x = origin(rewrite, x)
    return x.value.numpy().item() if is_constant(x) and x.ty.ndim == 0 else None
