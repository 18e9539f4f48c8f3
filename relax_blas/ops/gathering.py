"""Reads a tensor at positions held in other tensors."""

from collections.abc import Callable, Sequence
from typing import Any

from tvm import relax, tirx

from .builder import Builder
from .expressions import as_index, dtype_of, is_float
from .shapes import Dimension

Locate = Callable[[list[Any], Any], list[Any]]
INDEX_ERROR = "IndexError: an index is out of range"


def gather(
    builder: Builder,
    x: relax.Expr,
    indices: Any,
    shape: Sequence[Dimension],
    locate: Locate,
    *,
    wrap: bool,
) -> relax.Expr:
    """Element `index` is that of `x` at `locate(index, indices)`, counted from the end if it is
    negative and `wrap` is set.

    A position out of range is not read. It gives NaN, or 0 for an integer, unless the lowering pass
    makes it an error.
    """
    dtype = dtype_of(x)
    missing = relax.const(float("nan") if is_float(dtype) else 0, dtype)

    def element(index: list[Any], x: Any, indices: Any, missing: Any) -> Any:
        position, inside = checked_position(locate(index, indices), x.shape, wrap)
        return tirx.if_then_else(inside, x(*position), missing())

    return builder.compute("gather", shape, element, x, indices, missing, error=INDEX_ERROR)


def checked_position(wanted: list[Any], shape: Sequence[Any], wrap: bool) -> tuple[list[Any], Any]:
    """The position counted from the start, and whether it is in range."""
    position, inside = [], []
    for i, size in zip(wanted, shape, strict=True):
        i = as_index(i).astype("int64")
        inside += [i >= (-size if wrap else 0), i < size]
        position.append(tirx.Select(i < 0, i + size, i) if wrap else i)
    return position, tirx.all(*inside) if inside else tirx.const(True, "bool")
