"""Parts of a `Value`, in Relax and in its reference alike."""

import numpy as np
from tvm import relax

from support.values import op


def leading(x, *shape):
    """The first `shape` elements of each axis."""
    axes, sizes = range(len(shape)), x.graph.concrete(shape)
    ends = x.graph.symbolic(shape)
    expr = op.strided_slice(x.expr, list(axes), [0 for _ in axes], ends, assume_inbound=True)
    return x._moved(expr, lambda values: values[tuple(map(slice, sizes))])


def sliced(x, axis, *bounds):
    """`bounds` are those of a Python slice."""
    start, stop, step = (*bounds, 1)[:3]
    index = (*[slice(None)] * (axis % x.exact.ndim), slice(start, stop, step))
    expr = op.strided_slice(x.expr, [axis], [start], [stop], [step])
    return x._moved(expr, lambda values: values[index])


def split(x, cuts, axis=-1):
    """Into so many parts, or at these positions."""
    parts = x.graph.emit(op.split(x.expr, cuts, axis))
    if isinstance(cuts, int):
        length = -(-x.exact.shape[axis] // cuts)
        cuts = range(length, length * cuts, length)
    return [
        x._moved(relax.TupleGetItem(parts, i), lambda v, i=i: np.split(v, cuts, axis)[i])
        for i in range(len(cuts) + 1)
    ]


def selected(x, axis, index):
    expr = op.take(x.expr, relax.const(index, "int64"), axis)
    return x._moved(expr, lambda values: values.take(index, axis))
