"""Brings operands of any rank to the attention composite."""

import math
from collections.abc import Sequence

from tvm import relax

from ...ir.attention import AttentionComposite
from ...ir.builder import Builder
from ...ir.queries import dtype_of, is_empty, shape_of
from ...ir.shapes import Dimension, differ, same_size


def _broadcast_shape(*shapes: list[Dimension]) -> list[Dimension]:
    rank = max(map(len, shapes))
    columns = zip(*([1] * (rank - len(shape)) + shape for shape in shapes), strict=True)
    return [next((size for size in sizes if not same_size(size, 1)), 1) for sizes in columns]


def _with_one_batch_axis(builder: Builder, x: relax.Expr, batch: list[Dimension]) -> relax.Expr:
    inner = [1, 1, 1, *shape_of(x)][-3:]
    if len(batch) > 1 and x.ty.ndim > 3:
        x = builder.broadcast(x, [*batch, *inner])
    return builder.reshape(x, [math.prod(shape_of(x)[:-3]), *inner])


def attention(
    builder: Builder,
    composite: AttentionComposite,
    operands: Sequence[relax.Expr],
    masks: Sequence[relax.Expr] = (),
    sinks: Sequence[relax.Expr] = (),
) -> relax.Expr:
    """The query, the key and the value are [..., heads, length, head_dim], and broadcast."""
    shapes = [shape_of(x) for x in operands]
    batch = _broadcast_shape(*(shape[:-3] for shape in shapes))
    heads = _broadcast_shape(*(shape[-3:-2] for shape in shapes))
    result_shape = [*batch, *heads, shapes[0][-2], shapes[2][-1]]
    if is_empty([shapes[1][-2], *result_shape]):
        return builder.broadcast(relax.const(0, dtype_of(operands[0])), result_shape)
    query, key, value, *masks = (
        _with_one_batch_axis(builder, x, batch) for x in (*operands, *masks)
    )
    query = builder.broadcast(query, [math.prod(batch), math.prod(heads), *shape_of(query)[2:]])
    pair = [builder.broadcast(x, [math.prod(batch), *shape_of(x)[1:]]) for x in (key, value)]
    counts = [shape_of(x)[1] for x in pair]
    if differ(*counts):  # Kernels take one number of KV heads for both.
        repeats = [math.lcm(*counts) // count for count in counts]
        pair = [
            builder.emit(relax.op.repeat(x, n, 1)) if n > 1 else x
            for x, n in zip(pair, repeats, strict=True)
        ]
    result = builder.emit(composite.call(builder, [query, *pair, *masks, *sinks]))
    return builder.reshape(result, result_shape)
