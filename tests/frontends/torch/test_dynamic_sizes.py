"""Sizes that torch would fix, or that an export only asserts to be equal."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import relax_blas
from support.models import Function, compile_module


def pools(x):
    return [
        nn.MaxPool1d(3, 1)(x),
        F.max_pool1d(x[0], [3], padding=1, ceil_mode=True),
        F.adaptive_max_pool1d(x, 1),
        F.avg_pool1d(x, 4, 3, 1, ceil_mode=True),
        F.avg_pool2d(x, 2, 3, 1, ceil_mode=True, divisor_override=5),
    ]


def strided_write(cache, y):
    cache[:, :, : 2 * y.shape[2] : 2] = y
    return [cache[:, :, : 2 * y.shape[2]] + 1]


def transposed(x, weight):
    return [F.conv_transpose2d(x, weight, None, 2, groups=2)]


def transposed_by_a_constant(x):
    return transposed(x, torch.arange(72.0).reshape(4, 2, 3, 3))


def equal_sizes(q, cos, a, b):
    return [q[..., :4] * cos, a[1:] * b[::2]]


# The shapes of each function's arguments, for a length.
SHAPES = {
    pools: lambda n: [(n - 2, 4, n + 5)],
    strided_write: lambda n: [(2, 3, n + 20, 4), (2, 3, n, 4)],
    transposed: lambda n: [(2, 4, n, 7), (4, 3, 3, 3)],
    transposed_by_a_constant: lambda n: [(2, 4, n, 7)],
    equal_sizes: lambda n: [(2, 3, n, 8), (n, 4), (n + 1,), (2 * n,)],
}


def arguments(function, length):
    return [torch.randint(-9, 9, shape).float() for shape in SHAPES[function](length)]


def compiled(function, target):
    args = tuple(arguments(function, 5))
    axes = tuple(dict.fromkeys(range(x.ndim), Dim.AUTO) for x in args)
    return compile_module(relax_blas.from_torch(Function(function), args, (axes,)), target)


@pytest.mark.parametrize("function", SHAPES)
def test_every_axis_is_automatic(target, function):
    main = compiled(function, target)
    for length in (5, 8):
        args = arguments(function, length)
        torch.testing.assert_close(main(*args), function(*(x.clone() for x in args)))
    if function is equal_sizes:
        q, cos, a, b = args
        with pytest.raises(ValueError, match="the model requires"):
            main(q, cos, a[1:], b)
        with pytest.raises((RuntimeError, ValueError), match="mismatch"):
            main(q, cos[:, :3], a, b)


def test_a_strided_write_to_a_cache_of_fixed_size(target):
    cache, axes = torch.zeros(2, 3, 20, 4), (None, {2: Dim("length", max=9)})
    mod = relax_blas.from_torch(Function(strided_write), (cache, torch.ones(2, 3, 5, 4)), (axes,))
    main = compile_module(mod, target)
    for length in (2, 9):
        y = torch.randn(2, 3, length, 4)
        torch.testing.assert_close(main(cache, y), strided_write(cache.clone(), y))


@pytest.mark.usefixtures("fresh_dynamo")
@pytest.mark.filterwarnings("error:relax_blas leaves")
def test_bucketize_is_compiled_for_each_number_of_boundaries():
    fast = torch.compile(torch.bucketize, backend="relax_blas", dynamic=True, fullgraph=True)
    for length, count in (5, 3), (9, 6):
        x, edges = torch.randn(length), torch.randn(count).sort().values
        assert torch.equal(fast(x, edges), torch.bucketize(x, edges))
