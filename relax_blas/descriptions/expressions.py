"""The expression language: a typed graph that says what is computed for each element.

An expression is evaluated over a frame of rows and columns. It serves as a GEMM's or a
convolution's epilogue, and as the whole of a row kernel. Floats are computed in float32, or in
float64 where the operation is; only `cast` and `store` round.

It is generic in its operands: tensors of the graph while a finder builds it, and `Operand`s in a
description. tuning/evaluation.py evaluates it with numpy, backends/generated/printing.py prints it
as CUDA and tir/printing.py as TIR. On the CPU, src/cblas/epilogue.h runs it in the micro-kernel's
registers, and src/cblas/interpreter.h a row at a time.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, Generic, TypeVar

from .activations import ACTIVATIONS

T = TypeVar("T")
U = TypeVar("U")

ARITHMETIC = ("add", "subtract", "multiply", "divide", "max", "min")
# As in C's math library, but for "rsqrt" and "sigmoid".
FUNCTIONS = ("abs", "exp", "log", "log1p", "tanh", "erf", "sqrt", "rsqrt", "sigmoid")
# They map a row to a row. A norm's `value` is its epsilon, and it has no weight or bias.
# "safe_softmax" gives zeros for a row that is -inf throughout.
NORMS = ("layer_norm", "rms_norm", "softmax", "safe_softmax")

# Exact arithmetic on an int8 GEMM's accumulators, before they become floats: a zero point's term,
# or a bias. It wraps around as int32 does.
INTEGER_ARITHMETIC = {
    **dict.fromkeys(("add_integers", "subtract_integers"), "fi>f"),
    "multiply_integers": "ii>i",
}

# For each operator, the types of its arguments and of its result: float, bool or index.
ELEMENTWISE = {
    **dict.fromkeys(ARITHMETIC, "ff>f"),  # "max" and "min" keep NaN.
    **dict.fromkeys((*ACTIVATIONS, *FUNCTIONS), "f>f"),
    **dict.fromkeys(("less", "equal"), "ff>b"),  # False if either argument is NaN.
    **dict.fromkeys(("and", "or"), "bb>b"),
    "not": "b>b",
    "select": "bff>f",
    "cast": "f>f",  # Rounds to `dtype`.
    "constant": ">f",  # `value`
    "input": ">f",  # What the kernel supplies under the number `value`, such as its accumulators.
    "load": ">f",  # `operand`
}
OPERATORS = {
    **ELEMENTWISE,
    **dict.fromkeys(NORMS, "f>f"),
    **INTEGER_ARITHMETIC,
    # The same in every column or, with a `value`, in each block of so many columns.
    **dict.fromkeys(("row_sum", "row_max"), "f>f"),
    "log_softmax": "f>f",
    "round": "f>f",  # To a whole number, and ties to the even one.
    "load_index": ">i",  # An `operand` of integers.
    "gather": "i>f",  # `operand`, in the column that its argument gives.
    "partner": "f>f",  # Its argument in the other column of a `pairing`, times this column's sign.
    "is_paired": ">b",  # Whether the column is within a `pairing`'s width.
    "store": "f>f",  # Writes its argument to `operand`, and passes it on unrounded.
    "first": "ff>f",  # Its first argument. The second is there for its stores.
}
_DTYPES = {"f": "float32", "b": "bool", "i": "int64"}


@dataclass(frozen=True)
class Pairing:
    """Pairs the first `width` columns: neighbours if `interleaved`, else half the width apart.

    The last two strides of a load with a pairing run over (pair, member) if `interleaved`, and else
    over (member, pair). Beyond the width, such a load and a partner are undefined.
    """

    width: int
    interleaved: bool
    # For the first and the second member of a pair.
    signs: tuple[int, int]


@dataclass(frozen=True, eq=False)
class Expr(Generic[T]):
    """A node, and with it the graph that it depends on. Equal graphs compare equal."""

    op: str
    args: tuple[Expr[T], ...] = ()
    operand: T | None = None
    value: float | None = None
    pairing: Pairing | None = None
    dtype: str = "float32"

    def __post_init__(self) -> None:
        *given, result = (_type_of(node.dtype) for node in (*self.args, self))
        if (signature := f"{''.join(given)}>{result}") != OPERATORS.get(self.op):
            raise TypeError(f"the expression language has no {self.op} of the types {signature}")

    def then(self, op: str, *others: Expr[T], **fields: Any) -> Expr[T]:
        """`op(self, *others)`"""
        return node(op, self, *others, **fields)

    @cached_property
    def nodes(self) -> tuple[Expr[T], ...]:
        """Each once, after its arguments. Kernels number the loads in this order."""
        done: dict[int, Expr[T]] = {}
        pending = [self]
        while pending:
            waiting = next((x for x in pending[-1].args if id(x) not in done), None)
            if waiting is None:
                done[id(pending[-1])] = pending[-1]
                pending.pop()
            else:
                pending.append(waiting)
        return tuple(done.values())

    @cached_property
    def flat(self) -> tuple[tuple[Any, ...], ...]:
        """The fields of `nodes`, with each argument as its position among them."""
        at = {id(x): position for position, x in enumerate(self.nodes)}
        return tuple(
            (x.op, tuple(at[id(y)] for y in x.args), x.operand, x.value, x.pairing, x.dtype)
            for x in self.nodes
        )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expr) and self.flat == other.flat

    def __hash__(self) -> int:
        return hash(self.flat)

    @property
    def operands(self) -> list[T]:
        return [x.operand for x in self.nodes if x.operand is not None]

    def find(self, *ops: str) -> Expr[T] | None:
        return next((x for x in self.nodes if x.op in ops), None)

    @property
    def spine(self) -> list[Expr[T]]:
        """The operators that are applied in turn to the first leaf, each as its first argument."""
        found, x = [], self
        while x.args:
            found.append(x)
            x = x.args[0]
        return found[::-1]

    @property
    def steps(self) -> list[Expr[T] | None]:
        """The spine from input 0, with None for each stretch of the graph that is not a chain."""
        # For each node that depends on the input, the nodes that lie on every path to it.
        passed: dict[int, set[int]] = {}
        for x in self.nodes:
            paths = [passed[id(y)] for y in x.args if id(y) in passed]
            if paths or (x.op == "input" and x.value == 0):
                passed[id(x)] = {id(x)} | (set.intersection(*paths) if paths else set())
        found: list[Expr[T] | None] = []
        for last, x in pairwise(x for x in self.nodes if id(x) in passed[id(self)]):
            has_leaves = not any(y.args or y is last for y in x.args[1:])
            is_step = has_leaves and OPERATORS[x.op] in ("f>f", "ff>f")
            if x.args[0] is last and (is_step or x.op in INTEGER_ARITHMETIC):
                found.append(x)
            elif found[-1:] != [None]:
                found.append(None)
        return found

    @property
    def other(self) -> Expr[T]:
        """The second argument. Without one, a node that has neither an operand nor a value."""
        return self.args[1] if len(self.args) > 1 else _NOTHING

    @property
    def is_chain(self) -> bool:
        """Whether each operator combines the value so far with at most a load or a constant."""
        return self.nodes[0].op == "input" and all(
            x.op in ACTIVATIONS or (x.op in ARITHMETIC and x.other.op in ("load", "constant"))
            for x in self.spine
        )

    def rewritten(self, change: Callable[[Expr[T], tuple[Expr[U], ...]], Expr[U]]) -> Expr[U]:
        """`change` gets each node with its rewritten arguments, and returns its replacement."""
        new: dict[int, Expr[U]] = {}
        for x in self.nodes:
            new[id(x)] = change(x, tuple(new[id(y)] for y in x.args))
        return new[id(self)]

    def with_operands(self, change: Callable[[T], U]) -> Expr[U]:
        def rebuilt(x: Expr[T], args: tuple[Expr[U], ...]) -> Expr[U]:
            operand = None if x.operand is None else change(x.operand)
            return Expr(x.op, args, operand, x.value, x.pairing, x.dtype)

        return self.rewritten(rebuilt)

    def replacing(self, is_old: Callable[[Expr[T]], bool], new: Expr[T]) -> Expr[T]:
        return self.rewritten(
            lambda x, args: new if is_old(x) else replace(x, args=args) if args else x
        )

    def of(self, argument: Expr[T]) -> Expr[T]:
        """This expression as a function of its input 0, applied to `argument`."""
        return self.replacing(lambda x: x.op == "input" and x.value == 0, argument)


def _type_of(dtype: str) -> str:
    return "b" if dtype == "bool" else "i" if dtype == "int64" else "f"


def node(op: str, *args: Expr[T], **fields: Any) -> Expr[T]:
    """Of the operator's own result type, unless the fields name a `dtype`."""
    return Expr(op, args, **{"dtype": _DTYPES[OPERATORS.get(op, "f")[-1]], **fields})


def constant(value: float) -> Expr[Any]:
    return Expr("constant", value=float(value))


def load(operand: T, pairing: Pairing | None = None) -> Expr[T]:
    return Expr("load", operand=operand, pairing=pairing)


def composed(functions: Iterable[Expr[T]]) -> Expr[T]:
    """The functions of input 0, applied one after another."""
    result: Expr[T] = INPUT
    for function in functions:
        result = function.of(result)
    return result


def unsupported(expressions: Iterable[Expr[Any]], ops: Iterable[str]) -> str | None:
    """A backend's reason to decline, if the expressions use any other operator."""
    extra = {x.op for each in expressions for x in each.nodes}.difference(ops)
    return f"it cannot compute {' or '.join(sorted(extra))} here" if extra else None


# In an epilogue: the accumulators, and the previous product's result if that is held for a gate.
INPUT: Expr[Any] = Expr("input", value=0)
HELD: Expr[Any] = Expr("input", value=1)
_NOTHING: Expr[Any] = Expr("input")
