"""`nn.RNN`, `nn.GRU` and `nn.LSTM` as one operator, which torch would unroll."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from tvm import relax
from tvm.relax import op

from ....ir.queries import dtype_of
from ...common.loops import row_of
from ...common.recurrent import GRU, LSTM, Elman, recurrent_layer
from .registry import Site, lowers

KINDS = ("lstm", "gru", "rnn_tanh", "rnn_relu")


@torch.library.custom_op("relax_blas::recurrent", mutates_args=())
def recurrent(
    kind: str,
    x: torch.Tensor,
    states: Sequence[torch.Tensor],
    weights: Sequence[torch.Tensor],
    has_biases: bool,
    layers: int,
    bidirectional: bool,
) -> list[torch.Tensor]:
    """The outputs and the last states, with time as the first axis of `x` and of the outputs.

    This runs only where a graph is left to torch.
    """
    first = states if kind == "lstm" else states[0]
    options = has_biases, layers, 0.0, False, bidirectional, False
    return [each.contiguous() for each in getattr(torch, kind)(x, first, weights, *options)]


@recurrent.register_fake
def _shapes(_kind: str, x: Any, states: Any, *options: Any) -> list[torch.Tensor]:
    width = states[0].shape[-1] * (2 if options[-1] else 1)
    return [x.new_empty([*x.shape[:2], width]), *(x.new_empty(each.shape) for each in states)]


def is_kept_whole(arguments: Sequence[Any]) -> bool:
    """Whether a call of `torch.lstm` or the like has no packed sequence and applies no dropout."""
    if len(arguments) != 9 or not isinstance(arguments[3], bool):
        return False
    layers, dropout, is_training = arguments[4:7]
    return not (layers > 1 and dropout and is_training)


def kept_whole(kind: str, *arguments: Any) -> Any:
    """Takes the place of `torch.lstm` or the like, with the same arguments and results."""
    if not is_kept_whole(arguments):
        return NotImplemented
    x, first, weights, has_biases, layers, _, _, bidirectional, batch_first = arguments
    states = list(first) if kind == "lstm" else [first]
    x = x.transpose(0, 1) if batch_first else x
    outputs, *last = recurrent(kind, x, states, list(weights), has_biases, layers, bidirectional)
    return outputs.transpose(0, 1) if batch_first else outputs, *last


def recurrent_decompositions() -> dict[Any, Callable[..., Any]]:
    return {getattr(torch.ops.aten, kind).input: partial(kept_whole, kind) for kind in KINDS}


@lowers("relax_blas.recurrent.default")
def _recurrent(
    site: Site,
    kind: str,
    x: relax.Expr,
    states: Sequence[relax.Expr],
    weights: Sequence[relax.Expr],
    has_biases: bool,
    layers: int,
    bidirectional: bool,
) -> list[relax.Expr]:
    sides = 2 if bidirectional else 1
    count, last = len(weights) // (layers * sides), []
    for layer in range(layers):
        outputs = []
        for side in range(sides):
            position = layer * sides + side
            input_weight, weight, *rest = weights[position * count : (position + 1) * count]
            bias, own_bias, *projection = rest if has_biases else [None, None, *rest]
            cell: Any = GRU(weight, own_bias)
            if kind != "gru" and has_biases:
                bias = site.emit(site.upcast(bias) + site.upcast(own_bias))
            if kind == "lstm":
                cell = LSTM(weight, projection=next(iter(projection), None))
            elif kind != "gru":
                cell = Elman(weight, op.tanh if kind == "rnn_tanh" else op.nn.relu)
            first = [site.cast(row_of(site, each, 0, position), dtype_of(x)) for each in states]
            y, own = recurrent_layer(
                site, cell, x, input_weight, bias, first, is_reversed=side == 1
            )
            outputs.append(y)
            last.append([site.emit(op.expand_dims(each, 0)) for each in own])
        x = site.emit(op.concat(outputs, 2)) if bidirectional else outputs[0]
    return [x, *(site.emit(op.concat(list(each), 0)) for each in zip(*last, strict=True))]
