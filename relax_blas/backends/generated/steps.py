"""Steps as the C++ that applies them to one element, `x`."""

from collections.abc import Sequence

from ...descriptions.activations import ACTIVATIONS
from ...descriptions.gemm import Step

_STATEMENTS = {
    "multiply": "x *= {y};",
    "divide": "x /= {y};",
    "add": "x += {y};",
    "subtract": "x -= {y};",
    "max": "x = Max(x, {y});",
    "min": "x = Min(x, {y});",
}


def camel_case(name: str) -> str:
    return name.title().replace("_", "")


def statements(steps: Sequence[Step], index: int, dtype: str) -> str:
    """For a result of `dtype`. The steps' operands are `in[index]` and those that follow."""
    lines = []
    for step in steps:
        if step.op in ACTIVATIONS:
            precision = "Fast" if dtype == "float32" else "Narrow"
            lines.append(f"x = {camel_case(step.op)}::{precision}(x);")
            continue
        terms = [f"in[{index}]"] if step.operand else []
        terms += [] if step.constant is None else [f"float({float(step.constant)!r})"]
        index += step.operand is not None
        lines.append(_STATEMENTS[step.op].format(y=" + ".join(terms)))
    return "".join(f"    {line}\n" for line in lines)
