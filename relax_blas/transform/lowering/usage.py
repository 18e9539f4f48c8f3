"""What a rule must know about the rest of its function."""

import math
from functools import lru_cache
from typing import NamedTuple

from tvm import relax

from ...descriptions.dtypes import FP8, HALF
from ...ir.queries import (
    bindings_of,
    dtype_of,
    has_shape,
    is_constant,
    is_tensor,
    op_name,
    shape_of,
)
from ...matching.graph import Graph

# These do not magnify an error in the last bits of an operand much.
_STABLE = {
    *("add", "multiply", "divide", "negative", "where", "astype"),
    *("reshape", "permute_dims", "broadcast_to"),
    *("tanh", "sigmoid", "nn.relu", "nn.silu", "nn.gelu", "nn.gelu_tanh"),
}
# TVM does not fold a larger tensor that is made from nothing.
_LARGEST_CREATED = 1024
# These become a GPU's kernels before TVM folds anything.
_DISPATCHED = {"cumsum", "cumprod", "sort", "argsort", "topk", "bucketize"}


class Usage(NamedTuple):
    # Values that are rounded to 16 bits or fewer before anything depends on their last bits.
    coarse: set[relax.Var]
    # Values that TVM computes while it compiles.
    folded: set[relax.Var]


@lru_cache(maxsize=1)
def usage_in(function: relax.Function) -> Usage:
    graph = Graph(bindings_of(function))
    blocks = (block for block in function.body.blocks if isinstance(block, relax.DataflowBlock))
    dataflow = [x.var for block in blocks for x in block.bindings if x.var in graph.values]
    folded: set[relax.Var] = set()
    for var in dataflow:
        if _folds(graph.values[var], folded):
            folded.add(var)
    coarse: set[relax.Var] = set()
    for var in reversed(dataflow):
        tolerant = (x in coarse and op_name(graph.values[x]) in _STABLE for x in graph.users[var])
        if dtype_of(var) in (*HALF, *FP8) or (graph.is_internal(var) and all(tolerant)):
            coarse.add(var)
    return Usage(coarse, folded)


def is_folded(function: relax.Function, x: relax.Expr) -> bool:
    return is_constant(x) or x in usage_in(function).folded


def _folds(value: relax.Expr, folded: set[relax.Var]) -> bool:
    name = op_name(value)
    if name is None or name in ("memory.view", *_DISPATCHED) or not has_shape(value):
        return False
    if name.startswith("call_") and name != "call_tir":
        return False
    operands = [x for each in value.args for x in getattr(each, "fields", [each]) if is_tensor(x)]
    shape = shape_of(value)
    if not all(isinstance(size, int) for size in shape) or relax.analysis.free_symbolic_vars(value):
        return False
    known = all(is_constant(x) or x in folded for x in operands)
    return known and (bool(operands) or math.prod(shape) <= _LARGEST_CREATED)
