"""What `trace` says of a chain of views, against numpy doing the same to the indices."""

import numpy as np
import pytest

from relax_blas.matching.graph import Graph as Bindings
from relax_blas.matching.producers import trace
from support.cases.plain import CASES
from support.graphs import Graph, module_of
from support.slices import selected, sliced, split


def _moved(x, random):
    shape = x.exact.shape
    axis = int(random.integers(len(shape)))
    size, kind = shape[axis], random.integers(7)
    start = int(random.integers(size))
    if kind == 0:
        return x.permute(random.permutation(len(shape)).tolist())
    if kind == 1 and axis > 0:
        return x.reshape(*shape[: axis - 1], shape[axis - 1] * size, *shape[axis + 1 :])
    if kind == 2 and size % 2 == 0:
        return x.reshape(*shape[:axis], 2, size // 2, *shape[axis + 1 :])
    if kind == 3 and len(shape) > 1:
        return selected(x, axis, start)
    if kind == 4 and size > 4:
        parts = split(x, [2, 3, [1, size // 2]][random.integers(3)], axis)
        return parts[random.integers(len(parts))]
    if kind == 5:
        return x.repeat(2, axis)
    stop, step = int(random.integers(start, size + 2)) + 1, int(random.choice([1, 1, 2, 3]))
    return sliced(x, axis - len(shape) * (step == 2), start - size * (stop % 2), stop, step)


def _indices(view):
    total = np.array(view.offset.static)
    for size, runs in zip(view.shape, view.axes, strict=True):
        along = np.zeros(1, int)
        for run in runs:
            along = np.add.outer(along, np.arange(run.size.static) * run.stride.static).ravel()
        total = np.add.outer(total, along[: size.static])
    return total


def test_every_reading_names_the_right_elements():
    whole = 0
    for seed in range(150):
        graph = Graph(seed)
        x = graph.given(np.arange(6 * 8 * 12, dtype="float32").reshape(6, 8, 12))
        values = {x.expr: x.exact}
        for _ in range(5):
            x = _moved(x, graph.random)
            values[x.expr] = x.exact
        terms = trace(Bindings(graph._bindings), x.expr)
        whole += terms[0].source.same_as(graph.parameters[0])
        for term in terms:
            np.testing.assert_array_equal(values[term.source].ravel()[_indices(term.view)], x.exact)
    assert whole > 120


@pytest.mark.parametrize("name", ["a slice in every operand", "heads of a packed tensor"])
def test_slices_are_not_copied(cpu, name):
    main = cpu.offload(module_of(CASES[name].build, m=1))["main"].script()
    assert not any(word in main for word in ("slice", "split", "take", "call_tir"))
