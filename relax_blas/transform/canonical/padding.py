"""Makes a `pad` with zeros part of the convolution that reads it, as "same" padding is exported."""

import math

from tvm import relax

from ...ir.convolution import convolved, logical_axes
from ...ir.numbers import ARITHMETIC, number_of
from ...ir.queries import dtype_of, is_empty, shape_of
from ..patterns import is_known
from ..rules import Rewrite, Rules

PADDING = Rules()


@PADDING.on("nn.conv1d", "nn.conv2d", "nn.conv3d")
def _padded_convolution(rewrite: Rewrite, call: relax.Call) -> relax.Expr | None:
    """Only on the CPU, since cuDNN pads both ends of an axis alike."""
    if rewrite.target.kind.name != "llvm" or (orders := logical_axes(call)) is None:
        return None
    x, steps = call.args[0], list[relax.Call]()
    while (step := rewrite.graph.call(x, *ARITHMETIC)) is not None:
        x, steps = step.args[0], [step, *steps]
    pad = rewrite.graph.call(x, "nn.pad")
    if pad is None or pad.attrs.pad_mode != "constant" or float(pad.attrs.pad_value) != 0:
        return None
    zero = relax.const(0, dtype_of(x))

    def in_the_padding(y: relax.Expr) -> relax.Expr | None:
        return zero if y.same_as(x) else rewrite.graph.producer(y)

    # The steps between the two, such as a quantization and its inverse, must keep the zeros.
    others = (number_of(y, rewrite.graph.producer) for step in steps for y in step.args[1:])
    if any(map(math.isnan, others)) or number_of(call.args[0], in_the_padding) != 0:
        return None
    source, widths = pad.args[0], [int(width) for width in pad.attrs.pad_width]
    if not is_known(source) or is_empty(shape_of(source)) or min(widths) < 0:
        return None
    if any(widths[2 * axis + end] for axis in orders[0][:2] for end in (0, 1)):
        return None
    added = [widths[2 * axis + end] for end in (0, 1) for axis in orders[0][2:]]
    padding = [int(own) + more for own, more in zip(call.attrs.padding, added, strict=True)]
    for step in steps:
        source = rewrite.emit(relax.Call(step.op, [source, *step.args[1:]], step.attrs))
    return convolved(call, source, call.args[1], padding=padding)
