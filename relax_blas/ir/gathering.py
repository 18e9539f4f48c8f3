"""Reads a tensor at positions held in other tensors."""

from collections.abc import Callable, Sequence
from typing import Any

from tvm import relax

from .. import tir
from .builder import Builder
from .fp8_codes import reinterpret
from .queries import as_index, dtype_of, is_float, op_name, shape_of
from .shapes import Dimension

Locate = Callable[[list[Any], Any], list[Any]]
INDEX_ERROR = "IndexError: an index is out of range"
_VALID_INDICES = "valid_indices"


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
    if dtype.startswith("float8"):  # TVM's llvm kernels cannot move those.
        codes = builder.emit(reinterpret(x, "uint8"))
        gathered = gather(builder, codes, indices, shape, locate, wrap=wrap)
        return builder.emit(reinterpret(gathered, dtype))
    missing = relax.const(float("nan") if is_float(dtype) else 0, dtype)

    def element(index: list[Any], x: Any, indices: Any, missing: Any) -> Any:
        position, inside = checked_position(locate(index, indices), x.shape, wrap)
        return tir.if_then_else(inside, x(*position), missing())

    return builder.compute("gather", shape, element, x, indices, missing, error=INDEX_ERROR)


def valid_indices(
    builder: Builder, ids: relax.Expr, sizes: Sequence[Dimension], *, wrap: bool
) -> relax.Expr:
    """`ids` counted from the start, for an operator that would write wherever they say.

    With several `sizes`, the last axis of `ids` has an index for each. One that is out of range
    becomes 0, unless the lowering pass makes it an error.
    """

    def element(index: list[Any], ids: Any, sizes: list[Any]) -> Any:
        size = sizes[-1]
        for axis, other in enumerate(sizes[:-1]):
            size = tir.select(tir.equal(index[-1].astype("int64"), axis), other, size)
        (position,), inside = checked_position([ids(*index)], [size], wrap)
        return tir.if_then_else(inside, position, 0)

    limits = [as_index(size) for size in sizes]
    return builder.compute(_VALID_INDICES, shape_of(ids), element, ids, limits, error=INDEX_ERROR)


def is_gather(call: Any) -> bool:
    """Whether it is a `take`, or a call that `gather` has emitted."""
    is_ours = op_name(call) == "call_tir" and call.args[0].name_hint.startswith("gather")
    return is_ours or op_name(call) == "take"


def is_index_check(call: Any) -> bool:
    """Whether it is a call that `valid_indices` has emitted."""
    return op_name(call) == "call_tir" and call.args[0].name_hint.startswith(_VALID_INDICES)


def checked_position(wanted: list[Any], shape: Sequence[Any], wrap: bool) -> tuple[list[Any], Any]:
    """The position counted from the start, and whether it is in range."""
    position, inside = [], []
    for i, size in zip(wanted, shape, strict=True):
        i = as_index(i).astype("int64")
        inside += [i >= (-size if wrap else 0), i < size]
        position.append(tir.select(i < 0, i + size, i) if wrap else i)
    return position, tir.all_of(*inside)
