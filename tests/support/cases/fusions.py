"""Graphs of a matrix of 1024 columns, and the kernels that each takes on a GPU."""

from tvm.relax import op


def by_blocks(x):
    blocks = op.reshape(x, [1024, 8, 128])
    scales = op.max(op.abs(blocks), 2, True)
    return {"codes": op.reshape(op.astype(blocks / scales, "int8"), [1024, 1024]), "scales": scales}


def between_extremes(x):
    return {"y": (x - op.min(x)) / (op.max(x) - op.min(x))}


def tall(x):
    return op.repeat(x, 2, 0)


def with_transposed_bias(x):
    bias = op.permute_dims(op.strided_slice(x, [0, 1], [0, 0], [256, 256]))
    return {"y": op.nn.softmax(op.reshape(tall(x), [32, 256, 256]) + bias)}


LAUNCHES = {
    "a transposed product": (lambda x: {"y": op.permute_dims(x) * x + x}, 1),
    "two results": (lambda x: {"y": x + x, "z": op.exp(x + x)}, 1),
    "rows": (lambda x: {"y": x / op.sqrt(op.sum(x * x, 1, True))}, 1),
    "blocks": (by_blocks, 1),
    "a softmax along short columns": (
        lambda x: {"y": op.nn.softmax(op.reshape(x, [16, -1]), 0)},
        1,
    ),
    "a scan of a softmax": (lambda x: {"y": op.cumsum(op.nn.softmax(x), 1) > x}, 1),
    "everything": (between_extremes, 3),
    "long columns": (lambda x: {"y": x - op.mean(x, 0)}, 3),
    "rows, stored transposed": (lambda x: {"y": op.permute_dims(op.nn.softmax(tall(x)))}, 2),
    "a scan of a transpose": (lambda x: {"y": op.cumsum(op.permute_dims(tall(x)), 1)}, 2),
    "a transposed bias": (with_transposed_bias, 2),
    "rows, then columns": (lambda x: {"y": op.sum(x, 1, True) + op.max(x, 0)}, 3),
}
