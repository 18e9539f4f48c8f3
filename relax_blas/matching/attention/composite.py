"""Outlines a call of the attention composite from its parameters and its arguments."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np
from tvm import relax

from ...descriptions.dtypes import HALF
from ...descriptions.sizes import ONE, volume
from ...ir.attention import AttentionComposite
from ...ir.queries import dtype_of, shape_of
from ..graph import Graph
from ..view import View
from .conditions import Condition, condition_of, diagonal_limit
from .cursor import Cursor
from .outline import Outline, framing
from .scores import Addend, Scores, addends_of


def read_composite(graph: Graph, var: relax.Var) -> Outline | None:
    call = graph.values[var]
    composite, arguments = AttentionComposite.of(call), tuple(call.args)
    shapes = [shape for x in arguments if (shape := graph.shape(x)) is not None]
    if len(shapes) < len(arguments) or not (head_dim := shapes[0][3].static):
        return None
    (batch, heads, queries, _), keys = shapes[0], shapes[1][2]

    def over_scores(view: View | None) -> View | None:
        whole = view and view.broadcast((batch, heads, queries, keys))
        return whole and whole.reshape((volume((batch, heads)), queries, keys))

    addends: list[Addend] = []
    for mask in (Cursor(graph, x, over_scores) for x in composite.masks(arguments)):
        visible = condition_of(mask) if mask.dtype == "bool" else None
        if not (own := [Addend(visible=visible)] if visible else addends_of(mask)):
            return None
        addends += own
    diagonals = composite.diagonals(*(shape_of(x)[2] for x in arguments[:2]))
    for is_last, diagonal in zip((False, True), diagonals, strict=True):
        if diagonal is not None:
            if not (offset := graph.sizes([relax.prim_value(diagonal, "int64")])):
                return None
            addends.append(Addend(visible=Condition((diagonal_limit(is_last, offset),))))

    scale, cap = _scale_and_cap(composite, head_dim)
    if not scale or not math.isfinite(scale):  # Kernels multiply masked scores by it.
        return None
    scores = Scores(var, (), scale=scale, cap=cap, addends=tuple(addends))
    found = Outline((batch, heads), queries, keys, scores, var, (var,))
    shares = [None, *(heads.divided_by(shape[1]) for shape in shapes[1:3])]
    if not all(shares[1:]):
        return None
    frames = (framing(found, shape, share) for shape, share in zip(shapes, shares, strict=False))
    operands = tuple(Cursor(graph, x, frame) for x, frame in zip(arguments, frames, strict=False))
    found = replace(found, operands=operands, rounded_to=frozenset({dtype_of(var)} & set(HALF)))
    if not composite.has_sinks:
        return replace(found, zeroes_empty_rows=True)
    column = Cursor(graph, arguments[-1], lambda view: over_scores(view.reshape((heads, ONE, ONE))))
    return replace(found, sinks=sinks) if (sinks := column.float_terms) else None


def _scale_and_cap(composite: AttentionComposite, head_dim: int) -> tuple[float, float | None]:
    """With each factor rounded to float32, as the body's constants are."""
    scale = float(np.float32(head_dim**-0.5 if composite.scale is None else composite.scale))
    if not composite.cap:
        return scale, None
    inverse, cap = (float(np.float32(x)) for x in (1 / composite.cap, composite.cap))
    return scale * inverse * cap, cap
