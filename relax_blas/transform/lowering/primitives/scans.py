"""`cumsum` and `cumprod`: long ones do not drift, and a GPU takes any axis and any shape.

TVM has two scans for a GPU. One cannot launch more than 65535 rows. In the other, all threads
share their scalars through one global word, and an index overflows beyond 2^21 elements.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

from tvm import relax, te, tirx
from tvm.script.ir_builder import IRBuilder
from tvm.script.ir_builder import tirx as T

from ....descriptions.dtypes import FLOAT
from ....ops.expressions import as_index, dtype_of, is_empty, is_integer, op_name, shape_of, widened
from ....ops.shapes import ceil_div
from ...rules import Rewrite
from .kernels import SCHEDULED, copied, each_thread, rule
from .reductions import accumulator

# The elements that one thread scans.
_RUN = 64
# The last level of a symbolic length is a single run, however long.
_SYMBOLIC_LEVELS = 3
_COMBINE = {"cumsum": (operator.add, 0), "cumprod": (operator.mul, 1)}

# The term at an outer index, a position and an inner index, from a buffer with those three axes.
Reader = Callable[[Any, Any, Any, Any], Any]


@rule("cumsum", "cumprod")
def _scan(rewrite: Rewrite, call: relax.Call) -> relax.Expr | None:
    (x,), dtype, kind = call.args, dtype_of(call), rewrite.target.kind.name
    shape, axis = shape_of(x), call.attrs.axis
    shape, axis = ([math.prod(shape)], 0) if axis is None else (shape, int(axis) % len(shape))
    if kind in ("cuda", "rocm") and (dtype in FLOAT or is_integer(dtype)):
        if is_empty(shape):
            return rewrite.empty(shape, dtype)
        sizes = [math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])]
        return rewrite.reshape(_on_gpu(rewrite, call, rewrite.reshape(x, sizes)), shape)
    wide = accumulator(dtype, shape[axis], kind)
    if dtype not in FLOAT or wide == dtype:
        return None
    scan = getattr(relax.op, str(op_name(call)))
    scanned = rewrite.emit(scan(x, call.attrs.axis, wide, bool(call.attrs.exclusive)))
    return copied(rewrite, scanned, dtype)


def _on_gpu(rewrite: Rewrite, call: relax.Call, x: relax.Expr) -> relax.Expr:
    """Scans the middle of three axes in runs, then the ends of those, and carries these back."""
    (combine, identity), dtype = _COMBINE[str(op_name(call))], dtype_of(call)

    def term(x: Any, outer: Any, at: Any, inner: Any) -> Any:
        if not call.attrs.exclusive:
            return x[outer, at, inner]
        before = x[outer, tirx.max(at - 1, 0), inner].astype(widened(dtype))
        return tirx.Select(at > 0, before, tirx.const(identity, widened(dtype)))

    def end(x: Any, outer: Any, run: Any, inner: Any) -> Any:
        return x[outer, tirx.min(run * _RUN + _RUN, x.shape[1]) - 1, inner]

    def carried(index: list[Any], runs: te.Tensor, ends: te.Tensor) -> Any:
        outer, at, inner = index
        carry = ends(outer, tirx.max(at // _RUN - 1, 0), inner).astype(runs.dtype)
        return tirx.Select(at < _RUN, runs(*index), combine(carry, runs(*index)))

    def level(depth: int, source: relax.Expr, read: Reader, length: Any, wide: str) -> relax.Expr:
        is_last = length <= _RUN if isinstance(length, int) else depth == _SYMBOLIC_LEVELS

        def kernel(source: te.Tensor, length: Any) -> te.Tensor:
            return _scanned_runs(source, read, combine, length, is_last, wide)

        runs = rewrite.blocks.emit_te(
            kernel, source, as_index(length), primfunc_name_hint="scan", primfunc_attrs=SCHEDULED
        )
        if is_last:
            return runs
        count = ceil_div(length, _RUN)
        if dtype in FLOAT:
            wide = accumulator(wide, count, rewrite.target.kind.name)
        ends = level(depth + 1, runs, end, count, wide)
        return rewrite.compute("carry", shape_of(runs), carried, runs, ends)

    return copied(rewrite, level(1, x, term, shape_of(x)[1], widened(dtype)), dtype)


def _scanned_runs(
    source: te.Tensor, read: Reader, combine: Callable, length: Any, is_whole: bool, dtype: str
) -> te.Tensor:
    """Each thread scans a run of the `length` terms, or the whole, and shares nothing."""
    outers, _, inners = source.shape
    run, runs = (length, 1) if is_whole else (_RUN, ceil_div(length, _RUN))

    def body(inputs: list[Any], outputs: list[Any]) -> Any:
        (terms,), (result,) = inputs, outputs
        with IRBuilder() as statements, each_thread(outers * runs * inners) as number:
            outer, inner = number // inners // runs, number % inners
            first = number // inners % runs * run
            total = T.alloc_local([1], dtype)
            with T.serial(tirx.min(run, length - first)) as step:
                value = read(terms, outer, first + step, inner).astype(dtype)
                so_far = tirx.if_then_else(step > 0, combine(total[0], value), value)
                T.buffer_store(total, so_far, [0])
                T.buffer_store(result, total[0], [outer, first + step, inner])
        return statements.get()

    return te.extern([outers, length, inners], [source], body, dtype=dtype, name="scan")
