"""Cuts a pooling window down to its image.

With `ceil_mode` a window may be far larger, as EfficientNet's 1280 x 1280 over 7 x 7 pixels is.
TVM would pad the image to that size.
"""

from tvm import relax

from ...ir.queries import has_shape, shape_of
from ..rules import Rewrite
from .table import CANONICAL


@CANONICAL.on(*(f"nn.{kind}_pool{rank}d" for kind in ("max", "avg") for rank in (1, 2, 3)))
def _oversized(_rewrite: Rewrite, call: relax.Call) -> relax.Expr | None:
    attrs, (x,), name = call.attrs, call.args, call.op.name.removeprefix("relax.nn.")
    layout, rank = attrs.layout, len(attrs.pool_size)
    if not attrs.ceil_mode or not has_shape(call) or layout != attrs.out_layout:
        return None
    if not layout.isupper():
        return None
    window, strides, padding, dilation = (
        [*map(int, each)]
        for each in (attrs.pool_size, attrs.strides, attrs.padding, attrs.dilation)
    )
    axes, whole = [layout.index(each) for each in "DHW"[-rank:]], 0
    for i, axis in enumerate(axes):
        padded, count = shape_of(x)[axis] + padding[i] + padding[rank + i], shape_of(call)[axis]
        if isinstance(padded, int) and 0 < padded < window[i] and dilation[i] == count == 1:
            window[i], strides[i], whole = padded, 1, whole + 1
    if not whole:
        return None
    if name.startswith("avg") and whole == rank and not any(padding):
        return getattr(relax.op.nn, f"adaptive_{name}")(x, 1, layout)
    pool = getattr(relax.op.nn, name)
    return pool(x, window, strides, padding, dilation, True, attrs.count_include_pad, layout)
