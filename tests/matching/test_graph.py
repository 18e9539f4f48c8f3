"""The questions that finders and rewrite rules share."""

import math

import pytest
from tvm import relax
from tvm.relax import op

from relax_blas.matching.graph import Graph
from support.functions import function_of

THIRD = relax.const(1 / 3, "float32")


def graph_of(expr):
    bindings = function_of(lambda: {"y": expr}, {})["main"].body.blocks[0].bindings
    return Graph(bindings), bindings[-2].var


@pytest.mark.parametrize(
    ("expr", "value", "is_scalar"),
    [
        (op.reshape(op.astype(THIRD, "bfloat16"), [1, 1]), 0.333984375, True),
        (op.sqrt(op.full([1], relax.const(4), "float16")), 2, True),
        (op.divide(relax.const(1, "float16"), op.astype(THIRD, "float16")), 3, True),
        (op.sqrt(op.multiply(relax.const(12, "float32"), THIRD)), 2, True),
        (op.permute_dims(op.broadcast_to(op.astype(THIRD, "int32"), [2, 3])), 0, False),
        (op.split(op.ones([4], "float32"), 2)[1], 1, False),
        (op.astype(relax.const(1e9, "float32"), "float16"), math.inf, False),
    ],
)
def test_a_uniform_value_is_rounded_as_the_graph_rounds_it(expr, value, is_scalar):
    graph, var = graph_of(expr)
    assert graph.uniform(var) == (value, list(graph.values)[:-1])
    assert graph.scalar(var) == (graph.uniform(var) if is_scalar else None)


def test_what_is_claimed_cannot_be_looked_through():
    graph, var = graph_of(op.reshape(op.ones([4], "float32"), [2, 2]))
    ones = graph.values[var].args[0]
    assert graph.sole_user(ones).same_as(var) and graph.call(var, "reshape") is not None
    with graph.claiming([var], [ones]):
        assert graph.sole_user(ones) is graph.call(var, "reshape") is graph.uniform(var) is None
    assert graph.uniform(var)[0] == 1
