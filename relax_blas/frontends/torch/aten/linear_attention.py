"""Linear attention as one operator. `ir/linear_attention.py` defines it and its operands."""

from typing import Any

import torch
from torch import Tensor
from tvm import relax

from ....ir import linear_attention as ir
from ....ir.packed_convolution import PackedConvolution
from .registry import Site, lowers


@torch.library.custom_op("relax_blas::linear_attention", mutates_args=())
def linear_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    rates: Tensor | None,
    state: Tensor | None,
    scale: float,
    delta: bool,
    normalizes: bool,
    transposed: bool,
) -> list[Tensor]:
    """The output and the last state. This body runs only where a graph is left to torch."""
    output, last = _results(key, value, transposed)
    last = last.zero_() if state is None else last.copy_(state)
    matrices, group = last.mT if transposed else last, value.shape[2] // key.shape[2]
    query, key = (x.to(last.dtype).repeat_interleave(group, 2) for x in (query, key))
    if normalizes:
        query, key = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (query, key))
    exponents = (log_decay if log_decay.ndim == 4 else log_decay[..., None]).to(last.dtype)
    for step in range(value.shape[1]):
        matrices *= (exponents[:, step] * (1 if rates is None else rates)).exp()[..., None]
        column, update = key[:, step, :, :, None], value[:, step].to(last.dtype)
        if delta:
            update = update - (column * matrices).sum(2)
        matrices += column * (beta[:, step, :, None] * update)[:, :, None]
        output[:, step] = scale * (query[:, step, :, :, None] * matrices).sum(2)
    return [output, last]


def _results(key: Tensor, value: Tensor, transposed: bool) -> list[Tensor]:
    """Kernels need static heads. Asking for a symbolic size's value makes Dynamo guard it."""
    _, key_dim, heads, value_dim = map(int, (*key.shape[2:], *value.shape[2:]))
    matrix = [value_dim, key_dim] if transposed else [key_dim, value_dim]
    shape, dtype = [value.shape[0], heads, *matrix], state_dtype(value.dtype)
    return [value.new_empty(value.shape), value.new_empty(shape, dtype=dtype)]


def state_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


@linear_attention.register_fake
def _shapes(_query: Any, key: Any, value: Any, *others: Any) -> list[Tensor]:
    return _results(key, value, others[-1])


@torch.library.custom_op("relax_blas::packed_linear_attention", mutates_args=())
def packed_linear_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    rates: Tensor | None,
    states: Tensor,
    starts: Tensor,
    rows: Tensor,
    positions: Tensor,
    scale: float,
    delta: bool,
    normalizes: bool,
) -> Tensor:
    """The output of packed sequences. It updates their `states` in place without telling torch.

    So `states` must be an input of the graph, which nothing else in that graph reads.
    """
    output = value.new_empty(value.shape)
    for first, end, row in zip(starts.tolist(), starts[1:].tolist(), rows.tolist(), strict=False):
        if first < end:
            own = (x[:, first:end] for x in (query, key, value, log_decay, beta))
            state = states[row : row + 1] if positions[first] else None
            options = scale, delta, normalizes, False
            output[:, first:end], states.data[row] = linear_attention(*own, rates, state, *options)
    return output


@packed_linear_attention.register_fake
def _packed_shape(_query: Any, _key: Any, value: Any, *_others: Any) -> Tensor:
    return value.new_empty(value.shape)


@torch.library.custom_op("relax_blas::packed_convolution", mutates_args=())
def packed_convolution(
    x: Tensor,
    histories: Tensor,
    starts: Tensor,
    rows: Tensor,
    positions: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    dilation: int,
) -> Tensor:
    """`PackedConvolution`. It too updates its `histories` in place without telling torch."""
    output, ring = x.new_empty(x.shape), histories.shape[1]
    for first, end, row in zip(starts.tolist(), starts[1:].tolist(), rows.tolist(), strict=False):
        if first < end:
            places = torch.arange(-ring, end - first, device=x.device) + positions[first]
            kept = torch.where(places[:ring, None] >= 0, histories[row, places[:ring] % ring], 0)
            inputs = torch.cat([kept, x[0, first:end]])
            own = torch.conv1d(inputs.T, weight[:, None], bias, 1, 0, dilation, len(weight))
            output[0, first:end], histories.data[row, places[-ring:] % ring] = own.T, inputs[-ring:]
    return output


@packed_convolution.register_fake
def _convolved_shape(x: Any, *_others: Any) -> Tensor:
    return x.new_empty(x.shape)


@lowers("relax_blas.packed_convolution.default")
def _packed_convolution(site: Site, *arguments: Any) -> relax.Expr:
    *tensors, dilation = (x for x in arguments if x is not None)
    results = site.blocks.emit(PackedConvolution(dilation).call(site, tensors))
    return site.blocks.emit(results[0])


@lowers("relax_blas.linear_attention.default")
def _linear_attention(site: Site, *arguments: Any) -> list[relax.Expr]:
    options = dict(zip(("scale", "delta", "normalizes", "transposed"), arguments[7:], strict=True))
    return ir.linear_attention(site, ir.Operands(*arguments[:7]), **options)


@lowers("relax_blas.packed_linear_attention.default")
def _packed_linear_attention(site: Site, *arguments: Any) -> relax.Expr:
    options = dict(zip(("scale", "delta", "normalizes"), arguments[10:], strict=True))
    return ir.linear_attention(site, ir.Operands(*arguments[:10]), **options)[0]
