"""`cumsum` and `cumprod`: long ones do not drift, and a GPU takes any axis and any shape.

TVM has two scans for a GPU. One cannot launch more than 65535 rows. In the other, all threads
share their scalars through one global word, and an index overflows beyond 2^21 elements.
"""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from tvm import relax

from .... import tir
from ....descriptions.dtypes import FLOAT
from ....ir.queries import compute_dtype, dtype_of, is_empty, is_integer, op_name, shape_of
from ....ir.shapes import ceil_div
from ...rules import Rewrite
from .kernels import copied, rule
from .reductions import accumulator_dtype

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
    wide = accumulator_dtype(dtype, shape[axis], kind)
    if dtype not in FLOAT or wide == dtype:
        return None
    scan = getattr(relax.op, str(op_name(call)))
    scanned = rewrite.emit(scan(x, call.attrs.axis, wide, bool(call.attrs.exclusive)))
    return copied(rewrite, scanned, dtype)


def _on_gpu(rewrite: Rewrite, call: relax.Call, x: relax.Expr) -> relax.Expr:
    """Scan-then-propagate along the middle of three axes: runs, their totals, then the carries."""
    (combine, identity), dtype = _COMBINE[str(op_name(call))], dtype_of(call)

    def term(x: Any, outer: Any, at: Any, inner: Any) -> Any:
        if not call.attrs.exclusive:
            return x[outer, at, inner]
        before = x[outer, tir.maximum(at - 1, 0), inner].astype(compute_dtype(dtype))
        return tir.select(at > 0, before, identity)

    def end(x: Any, outer: Any, run: Any, inner: Any) -> Any:
        return x[outer, tir.minimum(run * _RUN + _RUN, x.shape[1]) - 1, inner]

    def carried(index: list[Any], runs: tir.Tensor, ends: tir.Tensor) -> Any:
        outer, at, inner = index
        carry = ends(outer, tir.maximum(at // _RUN - 1, 0), inner).astype(runs.dtype)
        return tir.select(at < _RUN, runs(*index), combine(carry, runs(*index)))

    def level(depth: int, source: relax.Expr, read: Reader, length: Any, wide: str) -> relax.Expr:
        is_last = length <= _RUN if isinstance(length, int) else depth == _SYMBOLIC_LEVELS

        outers, _, inners = shape_of(source)
        body = partial(_scan_runs, read, combine, is_last)
        runs = rewrite.launch("scan", body, [source], [([outers, length, inners], wide)])
        if is_last:
            return runs
        count = ceil_div(length, _RUN)
        if dtype in FLOAT:
            wide = accumulator_dtype(wide, count, rewrite.target.kind.name)
        ends = level(depth + 1, runs, end, count, wide)
        return rewrite.compute("carry", shape_of(runs), carried, runs, ends)

    return copied(rewrite, level(1, x, term, shape_of(x)[1], compute_dtype(dtype)), dtype)


def _scan_runs(
    read: Reader, combine: Callable, is_whole: bool, terms: tir.Buffer, result: tir.Buffer
) -> None:
    """Each thread scans a run of the middle axis, or all of it, and shares nothing."""
    outers, length, inners = result.shape
    run, runs = (length, 1) if is_whole else (_RUN, ceil_div(length, _RUN))
    with tir.each_thread(outers * runs * inners) as number:
        outer, inner = number // inners // runs, number % inners
        first = number // inners % runs * run
        total = tir.local([1], result.dtype)
        with tir.serial(tir.minimum(run, length - first)) as step:
            value = read(terms, outer, first + step, inner).astype(result.dtype)
            total[0] = tir.if_then_else(step > 0, combine(total[0], value), value)
            result[outer, first + step, inner] = total[0]
