"""Seeded programs of reads, writes, views and clones leave what eager leaves."""

import random

import pytest
import torch

import relax_blas
from support.models import Function, device_of, load

pytestmark = [
    pytest.mark.filterwarnings("error:relax_blas leaves"),
    pytest.mark.usefixtures("fresh_dynamo"),
]

# Each takes two 4 x 4 tensors, two positions and a number below 4. It writes to the first tensor,
# or gives a new one.
STEPS = [
    lambda a, b, ids, n: a.index_copy_(n % 2, ids, b.index_select(n % 2, ids) + 1),
    lambda a, b, ids, n: a.__setitem__(ids, b[n] * 2),
    lambda a, b, ids, n: a.__setitem__(n, b[3 - n].clone()),
    lambda a, b, ids, n: a.T.__setitem__((slice(1, 3), ids), b[2:, :2] - 1),
    lambda a, b, ids, n: a.add_(1) if n % 2 else a.copy_(b.T.clone()),
    lambda a, b, ids, n: [a.clone(), a * 1, a.T, a[None][0]][n],
    lambda a, b, ids, n: (a @ b).remainder(7),
    lambda a, b, ids, n: a[n] + b.flip(0),
]


def drawn(seed):
    draw = random.Random(seed)
    choices = [[draw.randrange(1 << 20) for _ in range(4)] for _ in range(9)]

    def program(first, second, ids):
        values = [first, second]
        for step, a, b, n in choices:
            target = values[a % (2 if step % len(STEPS) < 4 and a // 9 % 3 else len(values))]
            result = STEPS[step % len(STEPS)](target, values[b % len(values)], ids, n % 4)
            if result is not None:
                values.append(result)
        return [values[a % len(values)].clone() for _, a, _, _ in choices[:3]]

    return program


@pytest.mark.parametrize(
    "seed", [pytest.param(n, marks=pytest.mark.exhaustive if n > 3 else ()) for n in range(100)]
)
def test_a_drawn_program(target, seed):
    program, device = drawn(seed), device_of(target)

    def operands():
        return [*(torch.arange(n, n + 16.0).view(4, 4) % 5 for n in (0, 3)), torch.tensor([2, 0])]

    main = load(relax_blas.from_torch(Function(program), tuple(operands())), target)["main"]
    for run in (torch.compile(program, backend="relax_blas", fullgraph=True), main):
        ours, theirs = ([x.to(device) for x in operands()] for _ in range(2))
        results = [[*map(torch.from_dlpack, run(*ours))] for _ in range(2)]
        expected = [program(*theirs) for _ in range(2)]
        torch.testing.assert_close([results, ours], [expected, theirs], rtol=0, atol=0)
