"""Makes a `pad` with zeros part of the convolution that reads it, as "same" padding is exported."""

from tvm import relax

from ...ir.convolution import convolved, logical_axes
from ...ir.queries import dtype_of, is_empty, shape_of
from ..patterns import is_known
from ..rules import Rewrite
from .table import CANONICAL


@CANONICAL.on("nn.conv1d", "nn.conv2d", "nn.conv3d")
def _padded_convolution(rewrite: Rewrite, call: relax.Call) -> relax.Expr | None:
    """Only on the CPU, since cuDNN pads both ends of an axis alike."""
    if rewrite.target.kind.name != "llvm" or (orders := logical_axes(call)) is None:
        return None
    x = call.args[0]
    cast = rewrite.graph.call(x, "astype")
    pad = rewrite.graph.call(x if cast is None else cast.args[0], "nn.pad")
    if pad is None or pad.attrs.pad_mode != "constant" or float(pad.attrs.pad_value) != 0:
        return None
    source, widths = pad.args[0], [int(width) for width in pad.attrs.pad_width]
    if not is_known(source) or is_empty(shape_of(source)) or min(widths) < 0:
        return None
    if any(widths[2 * axis + end] for axis in orders[0][:2] for end in (0, 1)):
        return None
    added = [widths[2 * axis + end] for end in (0, 1) for axis in orders[0][2:]]
    padding = [int(own) + more for own, more in zip(call.attrs.padding, added, strict=True)]
    return convolved(call, rewrite.cast(source, dtype_of(x)), call.args[1], padding=padding)
