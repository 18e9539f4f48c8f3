"""Reads and rebuilds the calls of Relax's convolutions."""

from collections.abc import Sequence
from typing import Any

from tvm import relax

from .. import tir
from .queries import dtype_of, op_name

CONVOLUTIONS = tuple(f"nn.conv{rank}d{kind}" for rank in (1, 2, 3) for kind in ("", "_transpose"))
_OPTIONS = (
    *("strides", "padding", "output_padding", "dilation", "groups"),
    *("data_layout", "kernel_layout", "out_layout"),
)


def convolved(call: relax.Call, x: relax.Expr, weight: relax.Expr, **changes: object) -> relax.Call:
    """The same convolution of other operands."""
    options = {key: getattr(call.attrs, key) for key in _OPTIONS if hasattr(call.attrs, key)}
    convolve = getattr(relax.op.nn, call.op.name.rpartition(".")[2])
    return convolve(x, weight, **options | {"out_dtype": dtype_of(call)} | changes)


def read_window(
    images: tir.Tensor, at: Sequence[Any], taps: Sequence[Any], attrs: Any, fill: Any = 0
) -> Any:
    """An element of im2col. `images` are channels first, and `at` is (image, channel, *window)."""
    steps = zip(at[2:], attrs.strides, taps, attrs.dilation, attrs.padding, strict=False)
    places = [window * stride + tap * step - before for window, stride, tap, step, before in steps]
    value = images(*at[:2], *places)
    if not any(attrs.padding):
        return value
    return tir.if_then_else(tir.in_bounds(places, images.shape[2:]), value, fill)


# Every pass hands a call's attributes on as they are, so their identity can mark a matmul.
_IM2COL = relax.op.matmul(relax.Var("a"), relax.Var("b"), "float32").attrs


def im2col_matmul(a: relax.Expr, b: relax.Expr, dtype: str) -> relax.Call:
    """The matmul that a convolution is expanded into."""
    call = relax.op.matmul(a, b, dtype)
    return relax.Call(call.op, call.args, _IM2COL) if dtype == "float32" else call


def is_convolution(value: relax.Expr) -> bool:
    """Whether it is one, or is the float32 matmul that one was expanded into."""
    name = op_name(value)
    return name in CONVOLUTIONS or (name == "matmul" and _IM2COL.same_as(value.attrs))


def logical_axes(call: relax.Call) -> list[list[int]] | None:
    """Where the source, the weight and the result have the axes of a `Conv`."""
    attrs, pixels = call.attrs, "DHW"[-len(call.attrs.strides) :]
    weight = "IO" if str(op_name(call)).endswith("transpose") else "OI"
    layouts = attrs.data_layout, attrs.kernel_layout, attrs.out_layout
    if not all(map(str.isupper, layouts)):
        return None
    names = ("NC" + pixels, weight + pixels, "NC" + pixels)
    return [[layout.index(x) for x in own] for layout, own in zip(layouts, names, strict=True)]
