"""Prints an elementwise expression as the body of a CUDA device function."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ...descriptions.activations import ACTIVATIONS
from ...descriptions.expressions import ELEMENTWISE, Expr, unsupported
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
    **{name: _activation(name) for name in ACTIVATIONS},
}
_LARGEST_FLOAT32 = 3.4028234663852886e38


def instruction_count(x: Expr[Operand]) -> int:
    """An estimate for one element, without its loads."""
    return sum(_FORMS[node.op].instructions for node in x.nodes if node.args)


def check(expressions: Iterable[Expr[Operand]]) -> str | None:
    """Why they cannot be printed, if so."""
    nodes = [x for each in expressions for x in each.nodes]
    if any(x.op == "constant" and not abs(x.value or 0) <= _LARGEST_FLOAT32 for x in nodes):
        return "a constant is beyond the range of float32"
    if any(x.op == "cast" and x.dtype not in ("float16", "bfloat16") for x in nodes):
        return "it rounds to f16 and bf16 only"
    return unsupported(nodes, ELEMENTWISE)


def body(x: Expr[Operand], result: str, inputs: Sequence[str] = ("x",), first_load: int = 0) -> str:
    """Statements that return `x`. Its loads are `in[first_load]` and those that follow.

    `inputs` name its inputs. `result` is the dtype to which it will be rounded, which decides how
    precise a function has to be.
    """
    names: dict[int, str] = {}
    lines: list[str] = []
    for node in x.nodes:
        if node.op == "input":
            name = inputs[int(node.value or 0)]
        elif node.op == "constant":
            name = f"float({node.value!r})"
        elif node.op == "load":
            name, first_load = f"in[{first_load}]", first_load + 1
        else:
            name, arguments = f"v{len(lines)}", [names[id(each)] for each in node.args]
            lines.append(f"const auto {name} = {_printed(node, arguments, result)};")
        names[id(node)] = name
    return "".join(f"    {line}\n" for line in [*lines, f"return {names[id(x)]};"])


def _printed(node: Expr[Operand], arguments: Sequence[str], result: str) -> str:
    form = _FORMS[node.op]
    template = form.template if result == "float32" else form.for_half or form.template
    if node.op == "divide" and node.other.op in ("load", "constant"):
        template = "{} / {}"  # It may be a quantization's scale, for which every bit counts.
    return template.format(*arguments, element=ELEMENTS.get(node.dtype))
