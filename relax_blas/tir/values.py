"""Scalar expressions: symbolic sizes, indices, conditions and the elements of tensors.

They take Python's arithmetic operators and `astype`. Where a function here takes a Python number,
that number gets the dtype of the operand beside it, or int64 if there is none.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import reduce
from numbers import Real
from typing import Any

import tvm
import tvm_ffi
from tvm import relax, tirx
from tvm.ir.prim import expr as prim

from ..descriptions.dtypes import itemsize

Value = Any
# A symbolic size, a loop's counter or a buffer.
Variable = Any

# Compares and hashes an expression by its structure. `key` is the expression.
Key = tvm_ffi.StructuralKey

# By Relax's names. These are not simplified as they are built, whereas `a < b` is.
CLASSES = {
    "equal": tirx.EQ,
    "not_equal": tirx.NE,
    "less": tirx.LT,
    "less_equal": tirx.LE,
    "greater": tirx.GT,
    "greater_equal": tirx.GE,
    "add": tirx.Add,
    "subtract": tirx.Sub,
    "multiply": tirx.Mul,
    "divide": tirx.Div,
    "mod": tirx.Mod,
    "floor_divide": tirx.FloorDiv,
    "floor_mod": tirx.FloorMod,
    "maximum": tirx.Max,
    "minimum": tirx.Min,
    "and": tirx.And,
    "or": tirx.Or,
    "not": tirx.Not,
    "select": tirx.Select,
    "bitwise_and": prim.BitwiseAnd,
    "bitwise_or": prim.BitwiseOr,
    "bitwise_xor": prim.BitwiseXor,
    "bitwise_not": prim.BitwiseNot,
    "left_shift": prim.LShift,
    "right_shift": prim.RShift,
}
_KINDS = {
    **{kind: name for name, kind in CLASSES.items()},
    tvm.ir.expr.TensorLoad: "load",
    tirx.BufferStore: "store",
    tirx.Var: "variable",
    tirx.IntImm: "constant",
    tirx.FloatImm: "constant",
    tirx.Cast: "cast",
    tirx.Let: "let",
}


def dtype_of(x: Value) -> str:
    return str(x.ty.dtype)


def const(number: float, dtype: str = "int64") -> Value:
    return tirx.const(number, dtype)


def like(x: Value, number: float) -> Value:
    """A constant with the dtype of `x`."""
    return const(number, dtype_of(x))


def alike(*operands: Any) -> list[Value]:
    dtype = next((dtype_of(x) for x in operands if not isinstance(x, Real)), "int64")
    return [tirx.const(x, dtype) if isinstance(x, Real) else x for x in operands]


def limit(dtype: str, *, highest: bool) -> Value:
    """The highest or the lowest finite number."""
    return (tirx.max_value if highest else tirx.min_value)(dtype)


def symbol(name: str, dtype: str = "int64") -> Variable:
    return tirx.Var(name, dtype)


def symbols_in(*values: Any) -> list[Variable]:
    """The free variables, each once and in order. What is not a scalar expression has none."""
    expressions = filter(tvm.ir.is_prim_expr, values)
    return list({var: None for x in expressions for var in tirx.analysis.undefined_vars(x)})


def is_symbol(x: Any) -> bool:
    return isinstance(x, tirx.Var)


def is_static(size: Any) -> bool:
    return isinstance(size, int | tirx.IntImm)


def is_one(size: Any) -> bool:
    if is_static(size):
        return as_size(size) == 1
    return bool(tvm.sym.Analyzer().can_prove_equal(size, like(size, 1)))


def as_size(size: Any) -> Any:
    """A Python int if the size is static."""
    return int(size.value) if isinstance(size, tirx.IntImm) else size


def kind_of(node: Any) -> str | None:
    """What a node is: "load", "store", "constant", "cast", "add", or an intrinsic such as "erf"."""
    if isinstance(node, tvm.ir.Call) and isinstance(node.op, tvm.ir.Op):
        return node.op.name.rpartition(".")[2]
    return _KINDS.get(type(node))


def substitute(node: Any, values: Mapping[Variable, Any]) -> Any:
    """An expression or a statement with these values, each cast to its variable's dtype."""

    def replace(var: Variable) -> Value:
        value = values.get(var)
        return var if value is None else relax.prim_value(value, dtype_of(var)).astype(var.ty)

    return tvm_ffi.structural_map(node, (tirx.Var, replace))


def let(value: Value, body: Callable[[Value], Value]) -> Value:
    """`body(value)`. TVM would otherwise visit a shared expression once for each use."""
    var = symbol("value", dtype_of(value))
    return tirx.Let(var, value, body(var))


def compare(relation: str, a: Any, b: Any) -> Value:
    return CLASSES[relation](*alike(a, b))


def equal(a: Any, b: Any) -> Value:
    return compare("equal", a, b)


def not_equal(a: Any, b: Any) -> Value:
    return compare("not_equal", a, b)


def all_of(*conditions: Any) -> Value:
    return tirx.all(*conditions) if conditions else const(True, "bool")


def any_of(*conditions: Any) -> Value:
    return tirx.any(*conditions) if conditions else const(False, "bool")


def logical_not(condition: Value) -> Value:
    return tirx.Not(condition)


def in_bounds(index: Iterable[Value], shape: Iterable[Any]) -> Value:
    return all_of(*(all_of(i >= 0, i < size) for i, size in zip(index, shape, strict=True)))


def select(condition: Value, a: Any, b: Any) -> Value:
    """Evaluates both values, so it has no branch."""
    return tirx.Select(condition, *alike(a, b))


def if_then_else(condition: Value, a: Any, b: Any) -> Value:
    """Evaluates only the value that is chosen, so it can guard a load or a division."""
    return tirx.if_then_else(condition, *alike(a, b))


def minimum(first: Any, *others: Any) -> Value:
    return reduce(tirx.min, others, *alike(first))


def maximum(first: Any, *others: Any) -> Value:
    return reduce(tirx.max, others, *alike(first))


def clamp(x: Any, low: Any, high: Any) -> Value:
    """`low` wins if it is above `high`."""
    return maximum(minimum(x, high), low)


def total(terms: Iterable[Value]) -> Value:
    """The sum, in order."""
    return reduce(tirx.Add, terms)


def intrinsic(name: str, *operands: Any) -> Value:
    """TVM's own form of a C function, such as "abs", "floor" or "isnan", or of a division:
    "truncdiv", "truncmod", "floordiv" or "floormod". See `Scalars` for the IEEE 754 forms.
    """
    return getattr(tirx, name)(*operands)


def reinterpret(x: Value, dtype: str) -> Value:
    return tirx.reinterpret(dtype, x)


def bits_of(x: Value) -> Value:
    """A float's bits, as a signed integer."""
    return reinterpret(x, f"int{8 * itemsize(dtype_of(x))}")


def unflatten(number: Any, shape: Sequence[Any]) -> list[Any]:
    """The index of the element with this number, in row-major order."""
    quotients = (number // math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    return [x % shape[axis] if axis else x for axis, x in enumerate(quotients)]
