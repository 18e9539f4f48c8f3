"""Takes a scalar expression apart, one operator at a time, and puts an operator together again."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import tvm
from tvm import tirx

from . import cuda_math
from .values import CLASSES, Value, dtype_of, kind_of

_CUDA_CALL, _LLVM_CALL = "tirx.cuda.func_call", "tirx.call_llvm_pure_intrin"
_PURE = 1  # `CallEffectKind.kPure`
_OPERANDS = {
    **dict.fromkeys(("constant", "variable", "let"), ()),
    **dict.fromkeys(("not", "bitwise_not"), ("a",)),
    "cast": ("value",),
    "select": ("condition", "true_value", "false_value"),
}


class Function(NamedTuple):
    """What a call calls. `literals` has None in the place of each operand."""

    op: str
    literals: tuple[str | int | None, ...]


def decomposed(x: Value) -> tuple[str, list[Value], Function | None] | None:
    """Its operator, as `kind_of` names it, and its operands. None if it may have an effect.

    A call is "call" with its function, unless it is `if_then_else` or `reinterpret`.
    """
    kind = kind_of(x)
    if not isinstance(x, tvm.ir.Call):
        if kind is None or kind == "load":
            return (kind, list(x.indices), None) if kind else None
        return kind, [getattr(x, name) for name in _OPERANDS.get(kind, ("a", "b"))], None
    if kind in ("if_then_else", "reinterpret"):
        return kind, list(x.args), None
    if kind is None or not (_is_ours(x) or x.op.get_attr("TCallEffectKind") == _PURE):
        return None
    literals = [y.value if isinstance(y, tvm.ir.StringImm) else None for y in x.args]
    if x.op.name == _LLVM_CALL:
        literals[0] = x.args[0].value
    operands = [y for y, literal in zip(x.args, literals, strict=True) if literal is None]
    return "call", operands, Function(x.op.name, tuple(literals))


def _is_ours(call: Value) -> bool:
    return call.op.name == _CUDA_CALL and call.args[0].value.startswith(cuda_math.PREFIX)


def composed(op: str, dtype: str, operands: Sequence[Value], function: Any = None) -> Value:
    """The inverse of `decomposed`, for an operator with operands."""
    if op in ("cast", "reinterpret"):
        return operands[0].astype(dtype) if op == "cast" else tirx.reinterpret(dtype, operands[0])
    if op != "call":
        return CLASSES[op](*operands)
    rest = iter(operands)

    def argument(literal: str | int | None) -> Any:
        if isinstance(literal, str):
            return tvm.ir.StringImm(literal)
        return next(rest) if literal is None else tirx.const(literal, "uint32")

    return tvm.ir.Call(function.op, list(map(argument, function.literals)), ret_ty=dtype)


def is_instruction(function: Function) -> bool:
    """Whether a call takes about one instruction, unlike a division or an exponential."""
    name = function.literals[0] if function.op == _CUDA_CALL else function.op
    return function.op == _LLVM_CALL or any(x in str(name) for x in _INSTRUCTIONS)


_INSTRUCTIONS = (
    *("abs", "add", "cast", "ceil", "equal", "floor", "greater", "isnan", "less"),
    *("maximum", "minimum", "mul", "negative", "round", "sub", "trunc"),
)


def shuffled(x: Value, lane_mask: int) -> Value:
    """The `x` of the thread of a CUDA warp whose lane differs in the bits of `lane_mask`."""
    body = "return __shfl_xor_sync(0xffffffff, a, b);"
    return cuda_math.call("shuffle", dtype_of(x), body, x, tirx.const(lane_mask, "int32"))
