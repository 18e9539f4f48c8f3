"""Gives convolutions the channels-last layout that is fast on NVIDIA GPUs and on the CPU.

A convolution is put between two permutes. The one after it is then sunk through the operators that
follow, until it cancels with the one before the next convolution.
"""

from tvm import relax

from ...descriptions.dtypes import HALF
from ...ir.convolution import CONVOLUTIONS, convolved, logical_axes
from ...ir.queries import dtype_of, is_empty, op_name, shape_of
from ...ir.shapes import inverse_order, is_static
from ..patterns import is_known, is_real
from ..rules import Rewrite
from .convolution import ALIGNMENT, operands_before_upcast
from .ragged_channels import narrowed, widened
from .table import EXPANSIONS

_MOST_COPIES = 4


@EXPANSIONS.on(*CONVOLUTIONS)
def _with_result_last(rewrite: Rewrite, call: relax.Call) -> relax.Expr | None:
    """The CPU's kernel copies its source and packs its weight, and so reads them in any layout."""
    if rewrite.target.kind.name != "llvm" or not is_known(call, *call.args):
        return None
    if (orders := logical_axes(call)) is None or any(is_empty(shape_of(x)) for x in call.args):
        return None
    stored = [orders[2][0], *orders[2][2:], orders[2][1]]
    if stored == sorted(stored):
        return None
    result = rewrite.blocks.emit(call, rewrite.var.name)
    return _moved(rewrite, _moved(rewrite, result, stored), inverse_order(stored))


@EXPANSIONS.on(*CONVOLUTIONS)
def _with_channels_last(rewrite: Rewrite, call: relax.Call) -> relax.Expr | None:
    if rewrite.target.kind.name != "cuda" or not is_real(call, *call.args):
        return None
    if (orders := logical_axes(call)) is None or any(is_empty(shape_of(x)) for x in call.args):
        return None
    if dtype_of(call) not in (*HALF, "float32"):
        return None
    stored = [[order[0], *order[2:], order[1]] for order in orders]
    x, weight = map(rewrite.permute, operands_before_upcast(rewrite, *call.args), stored)
    padding, rank = [int(count) for count in call.attrs.padding], len(call.attrs.strides)
    is_transposed = str(op_name(call)).endswith("transpose")
    if padding[:rank] != padding[rank:] and not is_transposed:
        even = list(map(min, padding[:rank], padding[rank:]))
        rest = (padding[end + i] - even[i] for i in range(rank) for end in (0, rank))
        x, padding = rewrite.emit(relax.op.nn.pad(x, [0, 0, *rest, 0, 0])), even * 2
    groups, filters = int(call.attrs.groups), shape_of(call)[orders[2][1]]
    if not is_transposed and is_static(shape_of(weight)):
        if groups > 1:
            x, weight, groups = _with_fast_groups(rewrite, x, weight, groups)
        elif dtype_of(x) in HALF:
            x, weight = widened(rewrite, call, x, weight, orders[2][1])
    # An upcast comes first, so that cuDNN can take it in float32 if no rounding can be fused.
    operands = (
        _moved(rewrite, rewrite.cast(operand, dtype_of(given)), inverse_order(order))
        for operand, order, given in zip((x, weight), stored, call.args, strict=False)
    )
    result = rewrite.emit(convolved(call, *operands, padding=padding, groups=groups))
    result = narrowed(rewrite, _moved(rewrite, result, stored[2]), filters)
    return _moved(rewrite, result, inverse_order(stored[2]))


def _with_fast_groups(
    rewrite: Rewrite, x: relax.Expr, weight: relax.Expr, groups: int
) -> tuple[relax.Expr, relax.Expr, int]:
    """cuDNN has only slow kernels for these groups. A wider copy of the images costs less."""
    (filters, *_, channels), pixels = shape_of(weight), shape_of(x)[:-1]
    if channels == 1 and 1 < filters // groups <= _MOST_COPIES:  # It becomes depthwise.
        return rewrite.emit(relax.op.repeat(x, filters // groups, len(pixels))), weight, filters
    zeros = -channels % ALIGNMENT
    is_ragged = 0 < zeros < _MOST_COPIES * channels and filters // groups % ALIGNMENT == 0
    if not is_ragged or dtype_of(x) not in HALF:
        return x, weight, groups
    x, weight = (
        rewrite.pad_to_multiple(each, -1, ALIGNMENT)
        for each in (rewrite.reshape(x, [*pixels, groups, channels]), weight)
    )
    return rewrite.reshape(x, [*pixels, groups * (channels + zeros)]), weight, groups


def _moved(rewrite: Rewrite, x: relax.Expr, order: list[int]) -> relax.Expr:
    """A permute that is not merged with the one before."""
    return x if order == sorted(order) else rewrite.emit(relax.op.permute_dims(x, order))
