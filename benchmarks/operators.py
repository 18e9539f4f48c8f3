"""The rows of the sweep of operators: each alone, along each axis and in both layouts."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import randint, randn

from layers import rotated
from programs import Inputs, Program, default_dtype

Shape = tuple[int, ...]
_AXES = (0, 1, 2, 3)
_AXES_AND_GROUPS = (*_AXES, (2, 3), (0, 2, 3), _AXES)
_FP8, _DENSE = torch.float8_e4m3fn, torch.contiguous_format


def _positive(shape: Shape) -> torch.Tensor:
    return torch.rand(shape) + 0.5


def _near_one(shape: Shape) -> torch.Tensor:
    return 1 + randn(shape) / 32


def _float32(shape: Shape) -> torch.Tensor:
    return randn(shape, dtype=torch.float32)


def _integers(shape: Shape) -> torch.Tensor:
    return randint(1, 12, shape, dtype=torch.int32)


def _int8(shape: Shape) -> torch.Tensor:
    return randint(-127, 128, shape, dtype=torch.int8)


def _mask(shape: Shape, share: float = 0.5) -> torch.Tensor:
    return torch.rand(shape, dtype=torch.float32) < share


@dataclass(frozen=True)
class Operator:
    # With `axes`, it also takes one of them as `dim`.
    function: Callable
    draw: Callable[[Shape], torch.Tensor] = randn
    # Its other inputs, from the first and the axis.
    others: Callable[[torch.Tensor, int], Inputs] = lambda x, dim: ()
    axes: tuple = (None,)
    # Its first input is a square matrix, not a batch of images.
    takes_matrix: bool = False
    both_layouts: bool = True
    # Its inputs cannot be made wider, so it is compared with eager.
    is_quantized: bool = False


def _alike(x: torch.Tensor, draw: Callable = randn) -> torch.Tensor:
    drawn = draw(x.shape)
    return torch.empty_like(x, dtype=drawn.dtype).copy_(drawn)


def _binary(function: Callable, draw: Callable = randn, axes: tuple = (None,)) -> Operator:
    return Operator(function, draw, lambda x, _: [_alike(x, draw)], axes)


def _along(function: Callable, others=Operator.others, draw: Callable = randn) -> Operator:
    return Operator(function, draw, others, _AXES)


def _named(names: str, make: Callable[[Callable], Operator], home=torch) -> dict[str, Operator]:
    return {name: make(getattr(home, name)) for name in names.split()}


def _resized(x: torch.Tensor, dim: int, length: int) -> Shape:
    return *x.shape[:dim], length, *x.shape[dim + 1 :]


def _vectors(count: int, axis: int) -> Callable:
    return lambda x, _: [_positive((x.shape[axis],)) for _ in range(count)]


def _broadcast(x: torch.Tensor, dim: int) -> Inputs:
    return [randn(_resized(x, dim, 1))]


_ELEMENTWISE = {
    **_named("abs neg sign ceil floor round trunc exp expm1 sin cos atan erf tanh", Operator),
    **_named("sigmoid isinf isnan exp2 sinh cosh asinh", Operator),
    **_named("tan asin acos atanh", partial(Operator, draw=lambda shape: _positive(shape) / 2)),
    "acosh": Operator(torch.acosh, lambda shape: _positive(shape) + 1),
    "bucketize": Operator(
        torch.bucketize, others=lambda x, _: [torch.arange(-8, 8) / 4], both_layouts=False
    ),
    **_named("log log2 log10 log1p sqrt rsqrt reciprocal", partial(Operator, draw=_positive)),
    **_named("relu gelu silu elu leaky_relu hardtanh hardswish softplus mish", Operator, F),
    **_named("add sub mul maximum minimum eq ne lt le gt ge", _binary),
    **_named("div true_divide pow fmod remainder", partial(_binary, draw=_positive)),
    **_named("bitwise_and bitwise_or bitwise_xor", partial(_binary, draw=_integers)),
    **_named("bitwise_left_shift bitwise_right_shift", partial(_binary, draw=_integers)),
    **_named("logical_and logical_or logical_xor", partial(_binary, draw=_mask)),
    "bitwise_not": Operator(torch.bitwise_not, _integers),
    "logical_not": Operator(torch.logical_not, _mask),
    "shift left by a constant": Operator(lambda x: x << 3, _integers),
    "shift right by a constant": Operator(lambda x: x >> 1, _integers),
    "floor division of integers": _binary(partial(torch.div, rounding_mode="floor"), _integers),
    "remainder of integers": _binary(torch.remainder, _integers),
    "gelu by tanh": Operator(partial(F.gelu, approximate="tanh")),
    "cube": Operator(lambda x: x**3),
    "clamp": Operator(lambda x: x.clamp(-1, 1)),
    "where": Operator(torch.where, _mask, lambda x, _: [_alike(x), _alike(x)]),
    "add in f32": _binary(torch.add, _float32),
    "add to channels first": Operator(torch.add, others=lambda x, _: [randn(x.shape)]),
    "add with broadcasting": _along(lambda x, y, dim: x + y, _broadcast),
    "cast to f32": Operator(lambda x: x.float()),
    "cast to bf16": Operator(lambda x: x.bfloat16(), _float32),
    "cast to int8": Operator(lambda x: x.to(torch.int8)),
    "cast to FP8": Operator(lambda x: x.to(_FP8)),
    "full": Operator(lambda x: torch.full(x.shape, 3.0, device=x.device), both_layouts=False),
    "full_like": Operator(lambda x: torch.full_like(x, 3)),
    "fill": Operator(lambda x: torch.fill(x, 3)),
    "arange": Operator(lambda x: torch.arange(x.numel(), device=x.device), both_layouts=False),
}

_REDUCTIONS = {
    **_named("sum mean var amax", partial(Operator, draw=_positive, axes=_AXES_AND_GROUPS)),
    **_named("amin max min argmax argmin var_mean cumsum softmax log_softmax", _along),
    "max of all": Operator(torch.max),
    "argmax of all": Operator(torch.argmax),
    "prod": _along(torch.prod, draw=_near_one),
    "cumprod": _along(torch.cumprod, draw=_near_one),
    "norm": _along(torch.linalg.vector_norm),
    "any": _along(torch.any, draw=partial(_mask, share=0.005)),
    "all": _along(torch.all, draw=partial(_mask, share=0.995)),
    "sort": _along(partial(torch.sort, stable=True)),
    "argsort": _along(partial(torch.argsort, stable=True)),
    # Only the values: torch gives the indices of equal ones in any order.
    "topk": _along(lambda x, dim: x.topk(4, dim).values),
    # With more bins, as with more places in `scatter_add` and `index_add`, torch takes over.
    "histc": Operator(lambda x: torch.histc(x, 4, -4, 4), _float32),
    "layer_norm": Operator(lambda x, w, b: F.layer_norm(x, w.shape, w, b), others=_vectors(2, 3)),
    "layer_norm over channels": Operator(
        lambda x, w, b: F.layer_norm(x.permute(0, 2, 3, 1), w.shape, w, b), others=_vectors(2, 1)
    ),
    "rms_norm": Operator(lambda x, w: F.rms_norm(x, w.shape, w, 1e-6), others=_vectors(1, 3)),
    "group_norm": Operator(lambda x, w, b: F.group_norm(x, 8, w, b), others=_vectors(2, 1)),
    "instance_norm": Operator(F.instance_norm),
    "batch_norm": Operator(F.batch_norm, others=_vectors(4, 1)),
}


def _at(dim: int, index: object) -> tuple:
    return *[slice(None)] * dim, index


def _order(x: torch.Tensor, dim: int) -> Inputs:
    return [torch.randperm(x.shape[dim])]


def _places_and_slices(x: torch.Tensor, dim: int) -> Inputs:
    return torch.randperm(x.shape[dim])[:4].clone(), randn(_resized(x, dim, 4))


def _places_and_elements(x: torch.Tensor, dim: int) -> Inputs:
    """No place comes twice, so the result does not depend on the order of the writes."""
    shape = _resized(x, dim, 4)
    steps = torch.arange(4).view(4, *[1] * (3 - dim))
    return (randint(x.shape[dim], _resized(x, dim, 1)) + steps) % x.shape[dim], randn(shape)


def _assign(x: torch.Tensor, index: object, value: object) -> torch.Tensor:
    result = x.clone()
    result[index] = value
    return result


def _padded(x: torch.Tensor, dim: int) -> torch.Tensor:
    return F.pad(x, (0, 0) * (3 - dim) + (1, 2))


# A view alone runs no kernel, so each is copied.
_LAYOUT = {
    "clone": Operator(torch.clone),
    "copy from channels first": Operator(
        lambda x, y: torch.empty_like(x).copy_(y), others=lambda x, _: [randn(x.shape)]
    ),
    "permute": _along(lambda x, dim: x.movedim(dim, (dim + 2) % 4).clone(memory_format=_DENSE)),
    "reshape": Operator(lambda x: -x.reshape(len(x), -1).unsqueeze(0).squeeze(0)),
    "view as integers": Operator(lambda x: x.view(torch.int32).clone(), _float32),
    "expand": _along(lambda x, y, dim: y.expand_as(x).contiguous(), _broadcast),
    "slice": _along(lambda x, dim: x[_at(dim, slice(1, -2))].clone()),
    "slice with a step": _along(lambda x, dim: x[_at(dim, slice(0, None, 2))].clone()),
    "select": _along(lambda x, dim: x.select(dim, 1).clone()),
    "split": _along(lambda x, dim: [y.clone() for y in x.split([3, x.shape[dim] - 3], dim)]),
    "diagonal": Operator(lambda x: x.diagonal(1, 2, 3).clone()),
    "unfold": _along(lambda x, dim: x.unfold(dim, 4, 2).clone(memory_format=_DENSE)),
    "as_strided": Operator(
        lambda x: x.as_strided((x.numel() // 8 - 1, 16), (8, 1)).clone(), both_layouts=False
    ),
    "cat": _binary(lambda x, y, dim: torch.cat([x, y], dim), axes=_AXES),
    "repeat": _along(lambda x, dim: x.repeat([1 + (axis == dim) for axis in _AXES])),
    "flip": _along(lambda x, dim: x.flip(dim)),
    "roll": _along(lambda x, dim: x.roll(3, dim)),
    "pad": _along(_padded),
    "pad by reflection": Operator(lambda x: F.pad(x, (2, 2, 2, 2), "reflect")),
    "pad by replication": Operator(lambda x: F.pad(x, (2, 2, 2, 2), "replicate")),
    "embedding": Operator(
        lambda x, ids: F.embedding(ids, x), randn, lambda x, _: _order(x, 0), takes_matrix=True
    ),
    "gather": _along(
        lambda x, index, dim: x.gather(dim, index), lambda x, dim: [randint(x.shape[dim], x.shape)]
    ),
    "index": _along(lambda x, index, dim: x[_at(dim, index)], _order),
    "index_select": _along(lambda x, index, dim: x.index_select(dim, index), _order),
    "index_copy": _along(lambda x, i, y, dim: x.index_copy(dim, i, y), _places_and_slices),
    "index_add": _along(lambda x, i, y, dim: x.index_add(dim, i, y), _places_and_slices),
    "index_put": _along(lambda x, i, y, dim: _assign(x, _at(dim, i), y), _places_and_slices),
    "scatter": _along(lambda x, i, y, dim: x.scatter(dim, i, y), _places_and_elements),
    "scatter_add": _along(lambda x, i, y, dim: x.scatter_add(dim, i, y), _places_and_elements),
    "slice_scatter": _along(lambda x, _, y, dim: x.slice_scatter(y, dim, 1, 5), _places_and_slices),
    "select_scatter": _along(
        lambda x, y, dim: x.select_scatter(y.squeeze(dim), dim, 1), _broadcast
    ),
    "masked_scatter": Operator(
        torch.masked_scatter, others=lambda x, _: [_alike(x, _mask), randn(x.shape)]
    ),
    "one value under a mask": Operator(
        lambda x, mask: _assign(x, mask, 2), others=lambda x, _: [_alike(x, _mask)]
    ),
}


def _convolution(function: Callable, window: int, depthwise=False, **options) -> Operator:
    def convolve(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        return function(x, weight, groups=len(weight) if depthwise else 1, **options)

    def filters(x: torch.Tensor, _: None) -> Inputs:
        weight = randn(x.shape[1], 1 if depthwise else x.shape[1], window, window)
        return [weight if x.is_contiguous() else _other_layout(weight)]

    return Operator(convolve, others=filters)


def _interpolation(mode: str, factor: float) -> Operator:
    return Operator(lambda x: F.interpolate(x, scale_factor=factor, mode=mode))


def _antialiased(mode: str) -> Operator:
    return Operator(
        lambda x: F.interpolate(x, scale_factor=0.5, mode=mode, antialias=True), _float32
    )


_VISION = {
    "fold": Operator(lambda x: F.fold(x.flatten(2), [2 * n for n in x.shape[2:]], 4, 1, 1, 2)),
    "convolution": _convolution(F.conv2d, 3, padding=1),
    "pointwise convolution": _convolution(F.conv2d, 1),
    "depthwise convolution": _convolution(F.conv2d, 3, depthwise=True, padding=1),
    "transposed convolution": _convolution(F.conv_transpose2d, 2, stride=2),
    "max_pool2d": Operator(lambda x: F.max_pool2d(x, 3, 2, 1)),
    "avg_pool2d": Operator(lambda x: F.avg_pool2d(x, 3, 1, 1)),
    "adaptive_avg_pool2d": Operator(lambda x: F.adaptive_avg_pool2d(x, 6)),
    "adaptive_max_pool2d": Operator(lambda x: F.adaptive_max_pool2d(x, 2)),
    "adaptive_avg_pool3d": Operator(
        lambda x: F.adaptive_avg_pool3d(x[:, None], (8, 2, 2)), _float32, both_layouts=False
    ),
    "adaptive_max_pool3d": Operator(
        lambda x: F.adaptive_max_pool3d(x[:, None], (8, 2, 2)), both_layouts=False
    ),
    "grid_sample": Operator(
        partial(F.grid_sample, align_corners=False),
        _float32,
        lambda x, _: [_float32((len(x), *x.shape[2:], 2)).tanh()],
    ),
    "max_pool3d": Operator(lambda x: F.max_pool3d(x[:, None], 2), both_layouts=False),
    "avg_pool3d": Operator(lambda x: F.avg_pool3d(x[:, None], 2), _float32, both_layouts=False),
    **{
        f"interpolate, {mode}, by {factor}": _interpolation(mode, factor)
        for mode in ("nearest", "bilinear", "bicubic")
        for factor in (0.5, 2)
    },
    **{f"interpolate, {mode}, antialiased": _antialiased(mode) for mode in ("bilinear", "bicubic")},
}


def _product(function: Callable, count: int = 1) -> Operator:
    """Of the matrix and `count` more."""
    return Operator(
        function, others=lambda x, _: [randn(x.shape) for _ in range(count)], takes_matrix=True
    )


def _quantized_product(function: Callable, draw: Callable, others: Callable) -> Operator:
    options = {"takes_matrix": True, "both_layouts": False, "is_quantized": True}
    return Operator(function, draw, lambda x, _: others(x.shape), **options)


def _batch(x: torch.Tensor) -> torch.Tensor:
    return x.unflatten(0, (4, -1))


def _attention(key_heads: int = 32, **options) -> Operator:
    def attend(query, key, value, *mask):
        query, key, value = (x.unflatten(1, (32, -1)).transpose(0, 1) for x in (query, key, value))
        key, value = (x[None, :key_heads] for x in (key, value))
        return F.scaled_dot_product_attention(query[None], key, value, *mask, **options)

    def others(x: torch.Tensor, _: None) -> Inputs:
        return randn(x.shape), randn(x.shape), *([] if options else [_mask(x.shape)])

    return Operator(attend, others=others, takes_matrix=True, both_layouts=False)


_MATMULS = {
    **_named("mm matmul", _product),
    "linear": _product(F.linear),
    "addmm": _product(lambda x, y, z: torch.addmm(z, x, y), 2),
    "addmv": _product(lambda x, y: torch.addmv(y[0], x, y[1])),
    "bmm": _product(lambda x, y: torch.bmm(_batch(x), _batch(y).mT)),
    "baddbmm": _product(lambda x, y: torch.baddbmm(y[0, : len(x) // 4], _batch(x), _batch(y).mT)),
    "addbmm": _product(lambda x, y: torch.addbmm(y[0, : len(x) // 4], _batch(x), _batch(y).mT)),
    "einsum": _product(lambda x, y: torch.einsum("bik,bjk->ijb", _batch(x), _batch(y))),
    "_int_mm": _quantized_product(
        lambda x, y: torch._int_mm(x, y.T), _int8, lambda shape: [_int8(shape)]
    ),
    "_scaled_mm": _quantized_product(
        lambda x, y, scale: torch._scaled_mm(x, y.T, scale, scale, out_dtype=torch.bfloat16),
        lambda shape: randn(shape).to(_FP8),
        lambda shape: [randn(shape).to(_FP8), torch.tensor(0.5, dtype=torch.float32)],
    ),
    "_weight_int8pack_mm": _quantized_product(
        lambda codes, x, scales: torch._weight_int8pack_mm(x, codes, scales),
        _int8,
        lambda shape: [randn(16, shape[1]), randn(shape[0])],
    ),
    "_grouped_mm": _quantized_product(
        lambda x, weights, ends: torch._grouped_mm(x, _batch(weights).mT, ends),
        randn,
        lambda shape: [randn(shape), torch.arange(1, 5, dtype=torch.int32) * (shape[0] // 4)],
    ),
    "attention with a mask": _attention(),
    "causal attention": _attention(is_causal=True),
    "attention with grouped heads": _attention(8, is_causal=True, enable_gqa=True),
}

OPERATORS = _ELEMENTWISE | _REDUCTIONS | _LAYOUT | _VISION | _MATMULS


def _other_layout(x: torch.Tensor) -> torch.Tensor:
    return x.T.contiguous().T if x.ndim == 2 else x.contiguous(memory_format=torch.channels_last)


def _make(name: str, shape: Shape, dim: int | Shape | None, in_other_layout: bool):
    operator, options = OPERATORS[name], {} if dim is None else {"dim": dim}

    def function(*inputs: torch.Tensor) -> object:
        return operator.function(*inputs, **options)

    def draw() -> Inputs:
        x = _other_layout(operator.draw(shape)) if in_other_layout else operator.draw(shape)
        return x, *operator.others(x, dim)

    with default_dtype(torch.bfloat16):
        return function, rotated(draw)


def programs(images: Shape = (32, 768, 28, 28), side: int = 4096) -> Iterator[Program]:
    for name, operator in OPERATORS.items():
        shape, other = (
            ((side, side), "transposed") if operator.takes_matrix else (images, "channels last")
        )
        exact_dtype = None if operator.is_quantized else torch.float32
        for dim in operator.axes:
            for layout in [None, other][: 1 + operator.both_layouts]:
                words = [" x ".join(map(str, shape)), dim is not None and f"dim {dim}", layout]
                make = partial(_make, name, shape, dim, bool(layout))
                size = ", ".join(filter(None, words))
                yield Program(name, size, make, (("untuned", "eager"),), None, exact_dtype)
