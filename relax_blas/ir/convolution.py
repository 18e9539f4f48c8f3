"""Reads and rebuilds the calls of Relax's convolutions."""

from tvm import relax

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


def logical_axes(call: relax.Call) -> list[list[int]] | None:
    """Where the source, the weight and the result have the axes of a `Conv`."""
    attrs, pixels = call.attrs, "DHW"[-len(call.attrs.strides) :]
    weight = "IO" if str(op_name(call)).endswith("transpose") else "OI"
    layouts = attrs.data_layout, attrs.kernel_layout, attrs.out_layout
    if not all(map(str.isupper, layouts)):
        return None
    names = ("NC" + pixels, weight + pixels, "NC" + pixels)
    return [[layout.index(x) for x in own] for layout, own in zip(layouts, names, strict=True)]
