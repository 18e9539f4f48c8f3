"""Passes a kernel's arguments by name.

The kernel declares a C++ struct, and its generator gives a value for each field:

    Size, int or bool      an integer
    float                  a float
    tuple of Size          abi::Sizes
    Operand or None        abi::Tensor, or a type that can be assigned from one
    dict                   a nested struct
    list                   an array

The values go in the plan, and only the names in the source. So operations share a binary even if
their sizes, their tuples' lengths or their absent operands differ.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ...descriptions.dtypes import itemsize
from ...descriptions.operands import Operand
from ...descriptions.sizes import ZERO, Size
from ...descriptions.stored import to_json

Fields = Mapping[str, object]

_ENTRY = """\
RELAX_BLAS_ENTRY(const relax_blas::abi::Call& call) {{
  relax_blas::abi::Reader reader(call);
  {struct} arguments{{}};
{assignments}  return {launch}(call, arguments);
}}"""


def entry_source(struct: str, launch: str, fields: Fields) -> str:
    """The kernel's entry, which fills a `struct` and returns `launch(call, arguments)`."""
    lines = (f"  {path} = reader.Next{_encode(x)[0]}();\n" for path, x in _leaves(fields))
    return _ENTRY.format(struct=struct, launch=launch, assignments="".join(lines))


def plan_of(fields: Fields) -> dict[str, Any]:
    """The buffers and the sizes that the runtime hands to that entry."""
    values = [value for _, value in _leaves(fields)]
    return {
        "buffers": [value.argument for value in values if isinstance(value, Operand)],
        "sizes": [to_json(size) for value in values for size in _encode(value)[1]],
    }


def _leaves(value: object, path: str = "arguments") -> Iterator[tuple[str, object]]:
    if isinstance(value, Mapping):
        for name, member in value.items():
            yield from _leaves(member, f"{path}.{name}")
    elif isinstance(value, list):
        for index, element in enumerate(value):
            yield from _leaves(element, f"{path}[{index}]")
    else:
        yield path, value


def _encode(value: object) -> tuple[str, list[Size]]:
    """Which method of `Reader` in src/kernels/abi/arguments.h reads the value, and from what."""
    match value:
        case Size():
            return "Size", [value]
        case int():
            return "Size", [Size(int(value))]
        case float():
            return "Float", [Size(int(np.float32(value).view("uint32")))]
        case tuple():
            return "Sizes", [Size(len(value)), *value]
        case None:
            return "Tensor", [ZERO]
        case Operand():
            strides = _encode(value.strides)[1]
            return "Tensor", [Size(itemsize(value.dtype)), value.offset, *strides]
    raise TypeError(f"a kernel cannot take {value!r}")
