"""Scaled dot-product attention, and the kernels that torch chooses for it.

They differ in their signatures, their layouts, and the corner that a causal mask starts from.
"""

import math
from typing import Any

from tvm import relax
from tvm.relax import op

from ....ir.attention import HEADS_FIRST, AttentionComposite
from ....ir.queries import compute_dtype, shape_of
from ...common.attention import attention
from ...errors import ModelError
from .registry import Site, lowers

_MASK_TYPES = {0: None, 1: "TopLeft", 2: "BottomRight"}


def _refuse(dropout: float, **unsupported: Any) -> None:
    if dropout:
        raise ModelError("attention with dropout is not supported (call model.eval() first)")
    if given := [name for name, value in unsupported.items() if value is not None]:
        raise ModelError(f"attention with {' and '.join(given)} is not supported")


@lowers("scaled_dot_product_attention")
def _top_left(site: Site, q: Any, k: Any, v: Any, mask: Any, *options: Any) -> relax.Expr:
    dropout, causal, scale, *_grouped = options
    _refuse(dropout)
    composite = AttentionComposite(scale, causal="TopLeft" if causal else None)
    return attention(site, composite, (q, k, v), [] if mask is None else [mask])


@lowers("_scaled_dot_product_flash_attention_for_cpu")
def _cpu(site: Site, q: Any, k: Any, v: Any, *options: Any) -> Any:
    dropout, causal, mask, scale = options
    return [_top_left(site, q, k, v, mask, dropout, causal, scale)]


@lowers("_scaled_dot_product_efficient_attention", "_scaled_dot_product_cudnn_attention")
def _with_mask(site: Site, q: Any, k: Any, v: Any, mask: Any, *options: Any) -> Any:
    _logsumexp, dropout, causal, *_debug, scale = options
    return [_top_left(site, q, k, v, mask, dropout, causal, scale)]


@lowers("_scaled_dot_product_flash_attention")
def _flash(site: Site, q: Any, k: Any, v: Any, *options: Any) -> Any:
    dropout, causal, _debug, scale = options
    _refuse(dropout)
    composite = AttentionComposite(scale, causal="BottomRight" if causal else None)
    return [attention(site, composite, (q, k, v))]


def _lengths_first(
    site: Site, operands: Any, mask: Any, scale: Any, causal: str | None, reach: Any = (None, None)
) -> list[relax.Expr]:
    """On [batch, length, heads, head_dim]. `reach` is how many keys before and after its own
    position a query attends to, or None for all.
    """
    lengths, masks = [shape_of(x)[1] for x in operands[:2]], [] if mask is None else [mask]
    offset = 0 if causal == "TopLeft" else lengths[1] - lengths[0]
    for distance, sign, triangle in zip(reach, (-1, 1), (op.tril, op.triu), strict=True):
        if distance is not None:
            fill = site.broadcast(
                relax.const(-math.inf, compute_dtype(site.dtype)), [1, 1, *lengths]
            )
            masks.append(site.emit(triangle(fill, offset + sign * distance + sign)))
    operands = [site.permute(x, HEADS_FIRST) for x in operands]
    result = attention(site, AttentionComposite(scale, causal=causal), operands, masks)
    return [site.permute(result, HEADS_FIRST)]


@lowers("_efficient_attention_forward")
def _efficient_forward(site: Site, q: Any, k: Any, v: Any, bias: Any, *options: Any) -> Any:
    starts, _, _, _, dropout, mask_type, _logsumexp, scale, lengths, window = options
    _refuse(dropout, cu_seqlens_q=starts, seqlen_k=lengths)
    if mask_type not in _MASK_TYPES or (window and not mask_type):
        raise ModelError(f"custom_mask_type {mask_type} with window_size {window} is not supported")
    reach = (window - 1 if window else None, None)
    return _lengths_first(site, (q, k, v), bias, scale, _MASK_TYPES[mask_type], reach)


@lowers("_flash_attention_forward")
def _flash_forward(site: Site, q: Any, k: Any, v: Any, starts: Any, *options: Any) -> Any:
    _, _, _, dropout, causal, _debug, scale, before, after, lengths, slopes, *paged = options
    table = paged[0] if paged else None
    _refuse(dropout, cum_seq_q=starts, seqused_k=lengths, alibi_slopes=slopes, block_table=table)
    reach = [None if isinstance(n, int) and n < 0 else n for n in (before, after)]
    return _lengths_first(site, (q, k, v), None, scale, "BottomRight" if causal else None, reach)
