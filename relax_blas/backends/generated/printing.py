"""Prints an elementwise expression as the body of a CUDA device function."""

from collections.abc import Iterable, Sequence

from ...descriptions.activations import ACTIVATIONS
from ...descriptions.expressions import ELEMENTWISE, Expr, unsupported
from ...descriptions.operands import Operand
from .text import ELEMENTS

_TEMPLATES = {
    "add": "{} + {}",
    "subtract": "{} - {}",
    "multiply": "{} * {}",
    "divide": "{} / {}",
    "max": "Max({}, {})",
    "min": "Min({}, {})",
    "exp": "expf({})",
    "less": "{} < {}",
    "equal": "{} == {}",
    "select": "{} ? {} : {}",
}
_LARGEST_FLOAT32 = 3.4028234663852886e38


def camel_case(name: str) -> str:
    return name.title().replace("_", "")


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
    precise an activation has to be.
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
            lines.append(f"const auto {name} = {_template(node, result).format(*arguments)};")
        names[id(node)] = name
    return "".join(f"    {line}\n" for line in [*lines, f"return {names[id(x)]};"])


def _template(node: Expr[Operand], result: str) -> str:
    if node.op in ACTIVATIONS:
        return f"{camel_case(node.op)}::{'Fast' if result == 'float32' else 'ForHalf'}({{}})"
    if node.op == "cast":
        return f"Round<Element::k{ELEMENTS[node.dtype]}>({{}})"
    return _TEMPLATES[node.op]
