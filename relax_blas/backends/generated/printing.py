"""Prints an elementwise expression as the body of a CUDA device function."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from ...descriptions.activations import ACTIVATIONS
from ...descriptions.dtypes import itemsize
from ...descriptions.expressions import ELEMENTWISE, INTEGER_ARITHMETIC, Expr, unsupported
from ...descriptions.operands import Operand
from .text import ELEMENTS


class _Form(NamedTuple):
    """How an operator is printed. src/kernels/math has the functions that are not CUDA's."""

    template: str
    # About how many instructions it takes, for a result of 16 bits.
    instructions: int = 1
    # A cheaper form that suffices for such a result.
    for_half: str | None = None


def camel_case(name: str) -> str:
    return name.title().replace("_", "")


def _activation(name: str) -> _Form:
    struct = camel_case(name)
    return _Form(f"{struct}::Fast({{}})", 1 if name == "relu" else 10, f"{struct}::ForHalf({{}})")


_FORMS = {
    "add": _Form("{} + {}"),
    "subtract": _Form("{} - {}"),
    "multiply": _Form("{} * {}"),
    "divide": _Form("Divide({}, {})", 8),
    "max": _Form("Max({}, {})"),
    "min": _Form("Min({}, {})"),
    "abs": _Form("fabsf({})"),
    "exp": _Form("expf({})", 8),
    "log": _Form("logf({})", 5, "LogForHalf({})"),
    "log1p": _Form("log1pf({})", 11, "Log1pForHalf({})"),
    "tanh": _Form("tanhf({})", 11, "TanhForHalf({})"),
    "erf": _Form("erff({})", 24),
    "sqrt": _Form("SquareRoot({})", 5),
    "rsqrt": _Form("rsqrtf({})", 5),
    "sigmoid": _Form("Divide(1, 1 + expf(-{}))", 5, "Logistic(1, {} * -1.44269504f)"),
    "less": _Form("{} < {}"),
    "equal": _Form("{} == {}"),
    "and": _Form("{} && {}"),
    "or": _Form("{} || {}"),
    "not": _Form("!{}"),
    "select": _Form("{} ? {} : {}"),
    "cast": _Form("Round<Element::k{element}>({})", 2),
    "round": _Form("rintf({})", 4),
    "add_integers": _Form("int(uint32_t({}) + uint32_t({}))"),
    "subtract_integers": _Form("int(uint32_t({}) - uint32_t({}))"),
    "multiply_integers": _Form("int(uint32_t({}) * uint32_t({}))", 0),
    "store": _Form("stored[{index}] = {}"),
    **{name: _activation(name) for name in ACTIVATIONS},
}
_BYTE_RANGES = {"int8": (-128, 127), "uint8": (0, 255)}
_LARGEST_FLOAT32 = 3.4028234663852886e38


def instruction_count(x: Expr[Operand]) -> int:
    """An estimate for one element, without its loads."""
    return sum(_FORMS[node.op].instructions for node in x.nodes if node.args)


def check(expressions: Iterable[Expr[Operand]], more: Iterable[str] = ()) -> str | None:
    """Why they cannot be printed, if so. `more` are the kernel's further operators."""
    nodes = [x for each in expressions for x in each.nodes]
    if any(x.op == "constant" and not abs(x.value or 0) <= _LARGEST_FLOAT32 for x in nodes):
        return "a constant is beyond the range of float32"
    if any(x.op == "cast" and x.dtype not in ("float16", "bfloat16") for x in nodes):
        return "it rounds to f16 and bf16 only"
    return unsupported(nodes, (*ELEMENTWISE, *more))


def before_packing(x: Expr[Operand], dtype: str) -> Expr[Operand]:
    """Without the last steps that a store of bytes takes by itself: it rounds, and saturates."""
    if dtype not in _BYTE_RANGES:
        return x
    if x.op == "round":
        return before_packing(x.args[0], dtype)
    if x.op not in ("max", "min") or x.other.op != "constant" or (bound := x.other.value or 0) % 1:
        return x
    inner, (least, most) = before_packing(x.args[0], dtype), _BYTE_RANGES[dtype]
    is_needed = bound > least if x.op == "max" else bound < most
    return replace(x, args=(inner, x.other)) if is_needed else inner


def body(
    x: Expr[Operand],
    result: str,
    inputs: Sequence[str] = ("x",),
    first_load: int = 0,
    is_integer: bool = False,
) -> str:
    """Statements that return `x`. Its loads are `in[first_load]` and those that follow.

    `inputs` name its inputs, and its stores go to `stored`. `result` is the dtype to which it will
    be rounded, which decides how precise a function has to be. An int32 travels as the bits of a
    float: a load of integers, such a result, and the first input if it `is_integer`.
    """
    names: dict[int, str] = {}
    integers: set[int] = set()
    lines: list[str] = []
    stores = 0

    def as_float(node: Expr[Operand]) -> str:
        return f"float({names[id(node)]})" if id(node) in integers else names[id(node)]

    for node in x.nodes:
        if node.op == "input":
            name = inputs[int(node.value or 0)]
        elif node.op == "constant":
            name = f"float({node.value!r})"
        elif node.op in ("load", "load_index"):
            name, first_load = f"in[{first_load}]", first_load + 1
        else:
            is_exact = node.op in INTEGER_ARITHMETIC
            arguments = [names[id(each)] if is_exact else as_float(each) for each in node.args]
            name = f"v{len(lines)}"
            lines.append(f"const auto {name} = {_printed(node, arguments, result, stores)};")
            integers.update([id(node)] * is_exact)
            stores += node.op == "store"
        if node.op == "load_index" or (is_integer and node.op == "input" and not node.value):
            name = f"__float_as_int({name})"
            integers.add(id(node))
        names[id(node)] = name
    last = f"__int_as_float({names[id(x)]})" if result == "int32" else as_float(x)
    return "".join(f"    {line}\n" for line in [*lines, f"return {last};"])


def _printed(node: Expr[Operand], arguments: Sequence[str], result: str, stores: int) -> str:
    form = _FORMS[node.op]
    template = form.template if result == "float32" else form.for_half or form.template
    if node.op == "divide" and (node.other.op in ("load", "constant") or itemsize(result) == 1):
        template = "DivideByScale({}, {})"  # In a quantization every bit counts.
    return template.format(*arguments, element=ELEMENTS.get(node.dtype), index=stores)
