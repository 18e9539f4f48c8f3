"""The algebra of addresses, against Python's integers."""

import itertools
import math
import random

from relax_blas import tir
from relax_blas.fusion.indices import as_index, extent_of, flattened, new_axis, unflattened
from relax_blas.fusion.rewriting import below, nonnegative


def evaluated(x, values):
    def of(node):
        if node.op == "quotient":
            return evaluated(node.args[0], values) // evaluated(node.args[1], values)
        return values[node] if node in values else values[node.attribute.key.name]

    terms = x.terms.items()
    return sum(
        math.prod(map(of, filter(None, [atom, *sizes])), start=n) for (atom, sizes), n in terms
    )


def test_divisions_bounds_and_conditions_are_exact():
    rng, n = random.Random(0), extent_of(tir.symbol("n"))
    for _ in range(150):
        sizes = [as_index(rng.choice([2, 3, 4, 8])) * rng.choice([1, 1, n]) for _ in range(3)]
        axes, symbols = list(map(new_axis, sizes)), {"n": rng.choice([1, 2, 3])}
        points = list(itertools.product(*(range(evaluated(x, symbols)) for x in sizes)))
        points = [symbols | dict(zip(axes, x, strict=True)) for x in rng.sample(points, 8)]
        x = flattened(rng.sample(axes, 3))
        exact = [evaluated(x, point) for point in points]
        for _ in range(4):
            divisor, scale, offset = (
                rng.choice(sizes),
                rng.choice([1, 1, -1, 2]),
                rng.randint(-3, 8),
            )
            by, axis = evaluated(divisor, symbols), rng.choice(axes)
            if rng.random() < 0.5:
                x, exact = (
                    (x * scale + offset) // divisor,
                    [(y * scale + offset) // by for y in exact],
                )
            else:
                x = x % divisor * axis.extent + as_index(axis)
                length = evaluated(axis.extent, symbols)
                exact = [
                    y % by * length + point[axis] for y, point in zip(exact, points, strict=True)
                ]
            assert [evaluated(x, point) for point in points] == exact
            if x.bounds:
                low, high = (evaluated(each, symbols) for each in x.bounds)
                assert low <= min(exact) <= max(exact) <= high
            holds = nonnegative(x - offset)
            for point, y in zip(points, exact, strict=True):
                found = evaluated(holds.args[0], point) >= 0 if holds.args else holds.attribute
                assert found == (y >= offset)


def test_a_reshape_and_its_inverse_cancel():
    n = extent_of(tir.symbol("n"))
    number, axes = as_index(new_axis(n * 35)), [new_axis(x) for x in (5, n, 7)]
    place = unflattened(number, axes)
    assert flattened([place[x] for x in axes], [x.extent for x in axes]) == number
    assert unflattened(flattened(axes), axes) == {x: as_index(x) for x in axes}


def test_a_bound_between_vectors_does_not_depend_on_the_lane():
    vector, lane = new_axis(100), new_axis(8)
    assert below(flattened([vector, lane]), as_index(64)).axes == {vector}
    assert below(flattened([vector, lane]), as_index(65)).axes == {vector, lane}
