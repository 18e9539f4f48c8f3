"""Pads attention's heads with zeros to a multiple of 16 bytes, which a GPU's kernels need."""

from dataclasses import replace

from tvm import relax

from ...descriptions.attention import MAX_HEAD_DIM, head_multiple
from ...descriptions.dtypes import HALF
from ...ir.attention import AttentionComposite
from ...ir.queries import dtype_of, is_empty, shape_of
from ...ir.shapes import is_static
from ..rules import Rewrite
from .table import EXPANSIONS


@EXPANSIONS.on(AttentionComposite.name)
def _padded_heads(rewrite: Rewrite, call: relax.Call) -> relax.Expr | None:
    query, key, value, *others = call.args
    if rewrite.target.kind.name != "cuda" or dtype_of(query) not in (*HALF, "float32"):
        return None
    (*_, queries, head_dim), value_head_dim = shape_of(query), shape_of(value)[-1]
    head_dims, multiple = (head_dim, value_head_dim), head_multiple(dtype_of(query))
    if not is_static(head_dims) or is_empty([*shape_of(query), *shape_of(value)]):
        return None
    if max(head_dims) > MAX_HEAD_DIM or not any(size % multiple for size in head_dims):
        return None
    # The scores of so few queries are less to store than a copy of the keys and the values.
    if isinstance(queries, int) and queries < head_dim:
        return None

    composite = AttentionComposite.of(call)
    if composite.scale is None:
        composite = replace(composite, scale=head_dim**-0.5)
    padded = [rewrite.pad_to_multiple(x, -1, multiple) for x in (query, key, value)]
    wide = composite.call(rewrite, [*padded, *others], tagged=True)
    if value_head_dim % multiple == 0:
        return wide
    result = rewrite.blocks.emit(wide, rewrite.var.name)
    return relax.op.strided_slice(result, [3], [0], [value_head_dim], assume_inbound=True)
