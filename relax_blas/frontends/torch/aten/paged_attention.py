"""`torch.ops.relax_blas.paged_attention`, through which a traced model uses a paged KV cache.

descriptions/paged_attention.py defines it. It writes to the pages but is declared pure, as vLLM's
operator is, so that a traced graph has no new value of a whole cache to copy back.
"""

import math
from typing import Any

import torch
from torch import Tensor
from tvm import relax

from ....ir.paged_attention import PagedArguments, PagedAttentionComposite
from ....ir.queries import shape_of
from .registry import Site, lowers

_FLOATS = (torch.float32, torch.float16, torch.bfloat16)


@torch.library.custom_op("relax_blas::paged_attention", mutates_args=())
def paged_attention(
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    key_pages: Tensor,
    value_pages: Tensor,
    slots: Tensor,
    page_table: Tensor,
    query_starts: Tensor,
    lengths: Tensor,
    scale: float | None = None,
    causal: bool = True,
    window: int | None = None,
    chunk: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
) -> Tensor:
    """This runs only where a graph is left to torch."""
    cache, indices = (key_pages, value_pages), (slots, page_table, query_starts, lengths)
    options = scale, causal, window, chunk, softcap, sinks, alibi_slopes
    result = _checked(query, key, value, *cache, *indices, *options).zero_()
    starts, page_size = query_starts.tolist(), key_pages.shape[2]
    is_real = (slots >= 0) & (torch.arange(len(slots), device=slots.device) < starts[-1])
    for pages, new in zip(cache, (key, value), strict=True):
        if new is not None:
            most = torch.finfo(pages.dtype).max if pages.itemsize == 1 else math.inf
            rows, places = new[is_real].clamp(-most, most).to(pages.dtype), slots[is_real].long()
            pages[places // page_size, :, places % page_size] = rows
    for sequence, length in enumerate(lengths.tolist()):
        tokens = slice(starts[sequence], starts[sequence + 1])
        keys = torch.arange(length, device=query.device)
        positions = length + torch.arange(tokens.start - tokens.stop, 0, device=query.device)
        ages = positions[:, None] - keys
        attends = is_real[tokens, None] & ((ages >= 0) | (not causal))
        attends &= ages < (window or math.inf)
        if chunk:
            attends &= keys // chunk == positions[:, None] // chunk
        if not (used := attends.any(0)).any():
            continue
        keys, ages, attends = keys[used], ages[:, used], attends[:, used]
        k, v = (x[page_table[sequence, keys // page_size], :, keys % page_size] for x in cache)
        k, v = (x.float().repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (k, v))
        scores = torch.einsum("qhd,khd->hqk", query[tokens].float(), k)
        scores *= query.shape[2] ** -0.5 if scale is None else scale
        scores = softcap * torch.tanh(scores / softcap) if softcap else scores
        if alibi_slopes is not None:
            scores -= alibi_slopes.float()[:, None, None] * ages.abs()
        total = scores.masked_fill(~attends, -math.inf).logsumexp(2, keepdim=True)
        total = total if sinks is None else total.logaddexp(sinks.float()[:, None, None])
        weights = (scores - total).exp().masked_fill(~attends, 0)
        result[tokens] = torch.einsum("hqk,khd->qhd", weights, v)
    return result


@paged_attention.register_fake
def _checked(
    query: Tensor, key: Any, value: Any, keys: Tensor, values: Tensor, *rest: Any
) -> Tensor:
    """An uninitialized result. The dispatcher leaves out the last options if they are defaults."""
    slots, table, starts, lengths, *options = rest
    options += (None, True, None, None, None, None, None)[len(options) :]
    _, causal, window, chunk, softcap, sinks, slopes = options
    if (query.ndim, keys.ndim, values.ndim, table.ndim) != (3, 4, 4, 2):
        raise ValueError(
            "paged_attention needs 3 axes in query, 4 in the pages and 2 in page_table"
        )
    (tokens, heads, head_dim), (pages, kv_heads, page_size, _) = query.shape, keys.shape
    sequences, width, same = table.shape[0], values.shape[3], (query.dtype,)
    wanted = {
        "query": (query, query.shape, _FLOATS),
        "key": (key, (tokens, kv_heads, head_dim), same),
        "value": (value, (tokens, kv_heads, width), same),
        "key_pages": (keys, (*keys.shape[:3], head_dim), (*same, torch.float8_e4m3fn)),
        "value_pages": (values, (pages, kv_heads, page_size, width), (keys.dtype,)),
        "slots": (slots, (tokens,), (torch.int32,)),
        "page_table": (table, table.shape, (torch.int32,)),
        "query_starts": (starts, (sequences + 1,), (torch.int32,)),
        "lengths": (lengths, (sequences,), (torch.int32,)),
        "sinks": (sinks, (heads,), _FLOATS),
        "alibi_slopes": (slopes, (heads,), _FLOATS),
    }
    for name, (x, shape, dtypes) in wanted.items():
        if x is not None and x.dtype not in dtypes:
            raise TypeError(f"{name} must be {' or '.join(map(str, dtypes))}, not {x.dtype}")
        if x is not None and tuple(x.shape) != tuple(shape):
            raise ValueError(f"{name} must have the shape {tuple(shape)}, not {tuple(x.shape)}")
    if (key is None) != (value is None):
        raise ValueError("paged_attention needs both key and value, or neither")
    if heads % kv_heads:
        raise ValueError(f"{heads} query heads cannot share {kv_heads} KV heads")
    if any(x is not None and (x < 1 or not causal) for x in (window, chunk)):
        raise ValueError("window and chunk must be positive, and need causal=True")
    if softcap is not None and softcap <= 0:
        raise ValueError(f"softcap must be positive, not {softcap}")
    return query.new_empty(tokens, heads, width)


@lowers("relax_blas.paged_attention.default")
def _lowered(site: Site, query: Any, key: Any, value: Any, *rest: Any) -> relax.Expr:
    *cache, scale, causal, window, chunk, cap, sinks, slopes = rest
    scale = shape_of(query)[2] ** -0.5 if scale is None else scale
    present = (x is not None for x in (key, sinks, slopes))
    composite = PagedAttentionComposite(scale, causal, window, chunk, cap, *present)
    arguments = PagedArguments._make([query, *cache, key, value, sinks, slopes])
    return site.emit(composite.call(site, [x for x in arguments if x is not None]))
