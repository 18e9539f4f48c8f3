"""Upsampling. TVM's own has one element to a thread, and may crash on symbolic sizes."""

import math
import operator
from collections.abc import Sequence
from itertools import product
from typing import Any

from tvm import relax

from .... import tir
from ....ir.queries import as_index, compute_dtype, dtype_of, op_name, shape_of
from ....ir.resampling import resampled
from ...rules import Rewrite
from .images import Tap, averaged_dtype, vector_images, windows
from .kernels import LAYERS, has_rows

_MODES = ("half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric")


@LAYERS.on("repeat")
def _enlarge(rewrite: Rewrite, call: relax.Call) -> relax.Expr | None:
    """A chain of repeats along several spatial axes is one kernel, emitted at the last."""
    if op_name(rewrite.graph.consumer(rewrite.var)) == "repeat" or call.ty.ndim < 4:
        return None
    first, counts, earlier = call, [1] * call.ty.ndim, call
    while earlier is not None and earlier.attrs.axis is not None:
        counts[int(earlier.attrs.axis)] *= int(earlier.attrs.repeats)
        first, earlier = earlier, rewrite.graph.call(earlier.args[0], "repeat")
    if call.attrs.axis is None or counts[-1] > 1 or (x := vector_images(rewrite, first)) is None:
        return None

    def taps(pixel: list[Any], *_shapes: Sequence[Any]) -> list[Tap]:
        return [Tap([i // n for i, n in zip(pixel, counts, strict=False)])]

    return windows(rewrite, call, x, dtype_of(x), taps, 0, lambda _, value: value)


def _position(mode: str, at: Any, source: Any, result: Any) -> tuple[Any, Any]:
    """The numerator and the denominator of an output pixel's position in the input, plus one."""
    if mode == "asymmetric":
        return at * source + result, result
    if mode == "align_corners":
        gaps = tir.maximum(result - 1, 1)
        return at * (source - 1) + gaps, gaps
    numerator = (2 * at + 1) * source + result
    if mode == "pytorch_half_pixel":
        numerator = tir.select(result > 1, numerator, 2 * result)
    return numerator, 2 * result


@LAYERS.on("image.resize2d")
def _resize(rewrite: Rewrite, call: relax.Call) -> relax.Expr | None:
    (x, _), attrs, mode = call.args, call.attrs, call.attrs.coordinate_transformation_mode
    is_linear = attrs.method == "linear" and mode in _MODES
    is_nearest = attrs.method == "nearest_neighbor" and mode == "asymmetric"
    is_floor = is_nearest and attrs.rounding_method == "floor"
    if not (is_linear or is_floor) or attrs.layout not in ("NCHW", "NHWC"):
        return None
    if not has_rows(call, x) or dtype_of(call) != dtype_of(x):
        return None
    first, wide = attrs.layout.index("H"), compute_dtype(dtype_of(x))

    def neighbours(*along: Any) -> list[tuple[Any, Any]]:
        numerator, denominator = _position(mode, *along)
        after = numerator // denominator
        # TVM crashes if it can bound a float that is divided by a symbol. `abs` hides the bounds.
        remainder = tir.intrinsic("abs", (numerator % denominator).astype(wide))
        share = remainder / denominator.astype(wide)
        return [(after - 1, 1 - share), (after, share)] if is_linear else [(after - 1, 1)]

    def taps(pixel: list[Any], source: Sequence[Any], result: Sequence[Any]) -> list[Tap]:
        axes = (neighbours(pixel[i], source[i], result[i]) for i in (first, first + 1))
        return [
            Tap([*pixel[:first], i, j, *pixel[first + 2 :]], weight=p * q)
            for (i, p), (j, q) in product(*axes)
        ]

    if rewrite.target.kind.name == "llvm" and is_linear:

        def run(*along: Any) -> tuple[Any, list[Any]]:
            places, weights = zip(*neighbours(*along), strict=True)
            return places[0], list(weights)

        by_axis = dict.fromkeys((first, first + 1), run)
        result = resampled(rewrite, rewrite.upcast(x), shape_of(call), 2, by_axis)
        return rewrite.cast(result, dtype_of(call))
    if attrs.layout == "NHWC" and (images := vector_images(rewrite, call)) is not None:
        dtype = averaged_dtype(rewrite, call, images) if is_linear else dtype_of(images)
        return windows(rewrite, call, images, dtype, taps, -0.0, operator.add)
    if isinstance(math.prod([*shape_of(x)[first:][:2], *shape_of(call)[first:][:2]]), int):
        return None

    def element(index: list[Any], x: Any, shape: list[Any]) -> Any:
        terms = (
            x(*tap.clamped(x.shape)).astype(wide) * tap.weight
            for tap in taps(index, x.shape, shape)
        )
        return tir.total(terms).astype(x.dtype)

    shape = [as_index(size) for size in shape_of(call)]
    return rewrite.compute("resize2d", shape, element, x, shape)
