"""Spells out a matmul of many rows by tiny matrices, such as one that mixes attention's heads.

A GPU's GEMM kernels would leave nearly all of each tile empty. As elementwise work it runs at the
memory's speed, in one fusion with the permutes around it.
"""

import math
from typing import Any

from tvm import relax

from ... import tir
from ...ir.queries import compute_dtype, dtype_of, shape_of
from ...ir.shapes import is_static
from ..patterns import is_real
from ..rules import Rewrite
from .table import EXPANSIONS

_LONGEST_SIDE, _FEWEST_ROWS = 8, 1 << 17


@EXPANSIONS.on("matmul")
def _small_matmul(rewrite: Rewrite, call: relax.Call) -> relax.Expr | None:
    a, b = call.args
    if rewrite.target.kind.name not in ("cuda", "rocm") or not is_real(call, a, b):
        return None
    if min(a.ty.ndim, b.ty.ndim) < 2 or not is_static(shape_of(a) + shape_of(b)):
        return None
    (k, n), rows = shape_of(b)[-2:], math.prod(shape_of(call)[:-1])
    if not 0 < k <= _LONGEST_SIDE or not 0 < n <= _LONGEST_SIDE or rows < _FEWEST_ROWS:
        return None

    def element(index: list[Any], a: tir.Tensor, b: tir.Tensor) -> Any:
        *batch, row, column = index
        terms = [
            tir.read_broadcast(a, [*batch, row, i]) * tir.read_broadcast(b, [*batch, i, column])
            for i in map(tir.const, range(k))
        ]
        return sum(terms[1:], terms[0])

    wide = (rewrite.cast(x, compute_dtype(dtype_of(call))) for x in (a, b))
    product = rewrite.compute("small_matmul", shape_of(call), element, *wide)
    return rewrite.cast(product, dtype_of(call))
