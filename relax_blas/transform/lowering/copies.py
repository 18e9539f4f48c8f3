"""Makes a GPU's copies to new memory part of the fusions. TVM's kernel moves single elements.

On the CPU, TVM might fold such a fusion into a constant, which the write after it would change.
"""

from tvm import relax

from ... import tir
from ...descriptions.dtypes import FP8
from ...ir.queries import dtype_of
from ...ir.writing import FRESH_COPY
from ..rules import Rewrite, Rules
from .usage import is_folded

COPIES = Rules()


@COPIES.on("call_tir_inplace")
def _copy(rewrite: Rewrite, call: relax.Call) -> relax.Expr | None:
    if rewrite.target.kind.name not in ("cuda", "rocm"):
        return None
    if FRESH_COPY not in rewrite.blocks.get()[call.args[0]].attrs:
        return None
    x = call.args[1].fields[1]
    if is_folded(rewrite.function, x) or dtype_of(x) in FP8:
        return None

    def copied(x: tir.Tensor) -> tir.Tensor:
        return tir.compute("copy", x.shape, lambda *index: x(*index))

    return rewrite.kernel("copy", copied, x, attrs={FRESH_COPY: True})
