"""Bilinear and nearest resizing. TVM's own may crash on symbolic sizes."""

from itertools import product
from typing import Any

from tvm import relax

from .... import tir
from ....ir.queries import as_index, compute_dtype, dtype_of, shape_of
from ....ir.resampling import resampled
from ...rules import Rewrite
from .kernels import LAYERS, has_rows

_MODES = ("half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric")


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

    def run(*along: Any) -> tuple[Any, list[Any]]:
        places, weights = zip(*neighbours(*along), strict=True)
        return places[0], list(weights)

    if rewrite.target.kind.name == "llvm" and is_linear:
        by_axis = dict.fromkeys((first, first + 1), run)
        result = resampled(rewrite, rewrite.upcast(x), shape_of(call), 2, by_axis)
        return rewrite.cast(result, dtype_of(call))

    def element(index: list[Any], x: Any, shape: list[Any]) -> Any:
        def along(axis: int) -> list[tuple[Any, Any]]:
            found = neighbours(index[axis], x.shape[axis], shape[axis])
            return [(tir.clamp(at, 0, x.shape[axis] - 1), weight) for at, weight in found]

        terms = (
            x(*index[:first], i, j, *index[first + 2 :]).astype(wide) * (p * q)
            for (i, p), (j, q) in product(along(first), along(first + 1))
        )
        return tir.total(terms).astype(x.dtype)

    shape = [as_index(size) for size in shape_of(call)]
    return rewrite.compute("resize2d", shape, element, x, shape)
