"""Keeps the channels last through a group norm that is spelled as a layer norm."""

import math

from tvm import relax

from ...ir.queries import dtype_of, shape_of
from ...ir.shapes import Dimension, same_shape, same_size
from ..patterns import before_upcast, is_real, keeps_shape, operand, uniform_value
from ..rules import Rewrite
from .permutes import from_channels_last, images_before
from .table import EXPANSIONS


def _is_bare(rewrite: Rewrite, norm: relax.Call) -> bool:
    """Whether it normalizes all but two axes, and has no weight and no bias."""
    (x, weight, bias), attrs = norm.args, norm.attrs
    return (
        is_real(x)
        and dtype_of(x) != "float64"
        and [int(axis) % x.ty.ndim for axis in attrs.axes] == [*range(2, x.ty.ndim)]
        and (not attrs.scale or uniform_value(rewrite, weight) == 1)
        and (not attrs.center or uniform_value(rewrite, bias) == 0)
    )


def _group_norm(
    rewrite: Rewrite, norm: relax.Call, images: relax.Expr, groups: Dimension
) -> relax.Expr | None:
    channels, dtype = shape_of(images)[-1], dtype_of(norm)
    if not (isinstance(groups, int) and isinstance(channels, int) and groups) or channels % groups:
        return None
    weight, bias = relax.op.ones([channels], dtype), relax.op.zeros([channels], dtype)
    pixels, x = [*range(1, images.ty.ndim - 1)], rewrite.cast(images, dtype)
    return rewrite.emit(
        relax.op.nn.group_norm(x, weight, bias, groups, -1, pixels, norm.attrs.epsilon)
    )


@EXPANSIONS.on("nn.layer_norm")
def _instance_norm(rewrite: Rewrite, call: relax.Call) -> relax.Expr | None:
    if (images := images_before(rewrite, call.args[0])) is None or not _is_bare(rewrite, call):
        return None
    result = _group_norm(rewrite, call, images, shape_of(images)[-1])
    return None if result is None else from_channels_last(rewrite, result)


@EXPANSIONS.on("reshape")
def _regrouped_norm(rewrite: Rewrite, call: relax.Call) -> relax.Expr | None:
    steps: list[relax.Call] = []
    x = call.args[0]
    while (step := rewrite.graph.call(x, "astype", "multiply", "add")) is not None:
        if rewrite.graph.sole_user(x) is None or not keeps_shape(step, step.args[0]):
            return None
        steps, x = [step, *steps], step.args[0]
    norm = rewrite.graph.call(x, "nn.layer_norm")
    if norm is None or rewrite.graph.sole_user(x) is None or not _is_bare(rewrite, norm):
        return None
    source, frame = (
        operand(rewrite, before_upcast(rewrite, norm.args[0]), "reshape"),
        shape_of(norm),
    )
    if source is None or (images := images_before(rewrite, source)) is None:
        return None
    if not keeps_shape(call, source) or not same_size(frame[0], shape_of(source)[0]):
        return None
    if (result := _group_norm(rewrite, norm, images, frame[1])) is None:
        return None
    for step in steps:
        vectors = [_by_channel(rewrite, y, frame, shape_of(images)[-1]) for y in step.args[1:]]
        if any(vector is None for vector in vectors):
            return None
        result = rewrite.emit(relax.Call(step.op, [result, *vectors], step.attrs))
    return from_channels_last(rewrite, result)


def _by_channel(
    rewrite: Rewrite, x: relax.Expr, frame: list[Dimension], channels: int
) -> relax.Expr | None:
    """As a vector, if it broadcasts to `frame` with one value for each channel or each group."""
    shape, count = [*[1] * len(frame), *shape_of(x)][-len(frame) :], math.prod(shape_of(x))
    leading = ([1, *frame[1:end], *[1] * (len(frame) - end)] for end in range(1, len(frame)))
    if not isinstance(count, int) or not count or channels % count:
        return None
    if not any(same_shape(shape, each) for each in leading):
        return None
    vector = rewrite.reshape(x, [count])
    return (
        vector if count == channels else rewrite.emit(relax.op.repeat(vector, channels // count, 0))
    )
