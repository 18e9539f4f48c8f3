"""Convolution."""

from tvm import relax
from tvm.relax import op

from ....ir.queries import shape_of
from ....ir.shapes import is_static
from ...common.slicing import concatenate, replaced, window
from .registry import Site, lowers


def per_axis(values: list[int], rank: int) -> list[int]:
    return list(values) * (rank if len(values) == 1 else 1)


@lowers("convolution")
def _convolution(
    site: Site,
    x: relax.Expr,
    weight: relax.Expr,
    bias: relax.Expr | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    output_padding: list[int],
    groups: int,
) -> relax.Expr:
    rank = weight.ty.ndim - 2
    stride, padding, dilation = (per_axis(each, rank) for each in (stride, padding, dilation))
    # An export may leave the channels symbolic, although the weight decides them.
    expected = shape_of(weight)[0] if transposed else shape_of(weight)[1] * groups
    if isinstance(expected, int):
        x = site.with_shape(x, replaced(shape_of(x), 1, expected))
    options = {"strides": stride, "padding": padding, "dilation": dilation, "groups": groups}
    if transposed:
        # TVM takes less than a stride. Each whole one is a pixel of zeros at the images' end.
        ends = list(map(divmod, per_axis(output_padding, rank), stride))
        options["output_padding"] = [rest for _, rest in ends]
        if any(widths := [0] * 4 + [width for whole, _ in ends for width in (0, whole)]):
            x = site.emit(op.nn.pad(site.upcast(x), widths))
    convolve = getattr(op.nn, f"conv{rank}d_transpose" if transposed else f"conv{rank}d")
    x, weight, channels = site.upcast(x), site.upcast(weight), shape_of(weight)[0] // groups
    if transposed and groups > 1 and not is_static(shape_of(weight)[:2]):
        # TVM wants to see that the groups divide the channels.
        parts = []
        for start in (group * channels for group in range(groups)):
            own = (
                window(site, x, 1, start, channels, 1),
                window(site, weight, 0, start, channels, 1),
            )
            part = site.emit(convolve(*own, **options | {"groups": 1}))
            parts.append(site.reshape(part, replaced(site.shape, 1, shape_of(weight)[1])))
        result = concatenate(site, parts, 1, site.shape)
    else:
        result = site.emit(convolve(x, weight, **options))
    if bias is None:
        return result
    return site.emit(op.add(result, site.reshape(site.upcast(bias), [site.shape[1], *[1] * rank])))
