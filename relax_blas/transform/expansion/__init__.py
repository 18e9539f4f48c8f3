"""Spells out the operators that hold matmuls, so that the matmuls can be offloaded.

What it leaves is right under TVM's own pipeline, without the lowering that follows offloading.
"""

from tvm import relax

from ...ir.queries import dtype_of, op_name
from ...matching.effects import RESHAPES
from ..lowering.layers.norms import lower_norm
from ..lowering.layers.softmax import lower_softmax
from ..lowering.routers import is_short_top
from ..rules import Rewrite
from . import (
    bias_gathers,
    channels_last,
    convolution,
    einsum,
    groups,
    heads,
    linear_attention,
    permutes,
    small_matmuls,
)
from .table import EXPANSIONS

__all__ = [
    "EXPANSIONS",
    "bias_gathers",
    "channels_last",
    "convolution",
    "einsum",
    "groups",
    "heads",
    "linear_attention",
    "permutes",
    "small_matmuls",
]


@EXPANSIONS.on("nn.layer_norm", "nn.rms_norm")
def _float64_norm(rewrite: Rewrite, call: relax.Call) -> relax.Expr | None:
    """Lowers a float64 norm now, since TVM would refuse it or round it to float32."""
    return lower_norm(rewrite, call) if dtype_of(call) == "float64" else None


@EXPANSIONS.on("nn.softmax")
def _softmax_of_router(rewrite: Rewrite, call: relax.Call) -> relax.Expr | None:
    """Lowers a router's softmax now, so that on a GPU it shares the kernel of its `topk`."""
    if rewrite.target.kind.name == "llvm":
        return None
    graph, before = rewrite.graph, call.args[0]
    while (step := graph.value_of(before)) is not None and _is_view_or_cast(step):
        before = step.tuple_value if isinstance(step, relax.TupleGetItem) else step.args[0]
    after = [rewrite.var]
    for var in after:
        after += [user for user in graph.users[var] if _is_view_or_cast(graph.values.get(user))]
    beside = [step, *(graph.values.get(user) for var in after for user in graph.users[var])]
    return lower_softmax(rewrite, call) if any(map(is_short_top, beside)) else None


def _is_view_or_cast(value: relax.Expr | None) -> bool:
    return isinstance(value, relax.TupleGetItem) or op_name(value) in ("astype", *RESHAPES)
