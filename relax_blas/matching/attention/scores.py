"""Reads what lies between the first matmul and the softmax: scale, cap, biases and masks."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from tvm import relax

from ...descriptions.attention import MAX_STORED_BIASES
from ...descriptions.dtypes import FLOAT, HALF, is_exact_upcast
from .biases import MAX_TENSORS
from .conditions import Condition, condition_of, triangle
from .cursor import Bindings, Cursor

_MAX_DEPTH = 24
# In float32, adding any sane score to a number below this leaves that number unchanged.
ABSORBING = -1e30


@dataclass(frozen=True)
class Addend:
    """What is added to the scores. `tensor` holds it, unless that cannot be read.

    If it amounts to a mask, it adds `fill` to the scores that are not `visible`, or `replaces` them
    by that.
    """

    tensor: Cursor | None = None
    visible: Condition | None = None
    fill: float = -math.inf
    replaces: bool = False
    # The bias that it adds to the visible scores, unless that is zero.
    within: Cursor | None = None


@dataclass(frozen=True)
class Scores:
    matmul: relax.Var
    # The bindings from the matmul to the scores, and the constants' that were looked through.
    chain: Bindings
    bindings: Bindings = ()
    scale: float = 1.0
    cap: float | None = None
    addends: tuple[Addend, ...] = ()
    # The half-precision dtypes that the scores went through, and the one that they were rounded to
    # after the last addend.
    rounded_to: frozenset[str] = frozenset()
    rounding: str | None = None

    def times(self, factor: float) -> Scores | None:
        if any(factor < 0 or not each.visible or math.isfinite(each.fill) for each in self.addends):
            return None
        return replace(self, scale=self.scale * factor, cap=self.cap and self.cap * factor)

    def plus(self, addends: list[Addend]) -> Scores | None:
        earlier = list(self.addends)
        if any(not each.visible or math.isfinite(each.fill) for each in addends):
            for index, each in enumerate(earlier):
                if each.replaces and not all(x.replaces and x.fill == each.fill for x in addends):
                    if each.fill > ABSORBING:
                        return None
                    earlier[index] = replace(each, replaces=False)
        return replace(self, addends=(*earlier, *addends), rounding=None)

    def split(self) -> tuple[Addend, list[Cursor]] | None:
        """Merges the addends into one mask and a few biases, if that is possible."""
        if len(self.addends) == 1 and (only := self.addends[0]).within:
            return replace(only, replaces=True), [only.within]
        addends = [Addend(each.tensor) if each.within else each for each in self.addends]
        masks = [each for each in addends if each.visible and each.visible.masks_out]
        lead = min(masks, key=lambda each: (each.fill > -math.inf, not each.replaces), default=None)
        visible, biases = Condition(), []
        for each in addends:
            alike = lead and (each.fill, each.replaces) == (lead.fill, lead.replaces)
            merges = each is lead or (alike and (each.replaces or each.fill == -math.inf))
            if (
                each.visible
                and (merges or not each.visible.masks_out)
                and (visible & each.visible).is_small
            ):
                visible &= each.visible
            elif each.tensor:
                biases.append(each.tensor)
            else:
                return None
        mask = replace(lead or Addend(), visible=visible)
        return (mask, biases) if len(biases) <= MAX_TENSORS else None


def read_scores(at: Cursor, depth: int = _MAX_DEPTH) -> Scores | None:
    if not depth or at.shape is None or at.dtype not in FLOAT:
        return None
    scores = Scores(at.expr, ()) if at.name == "matmul" else _step(at.restarted(), depth - 1)
    if scores and at.dtype in HALF:
        scores = replace(scores, rounded_to=scores.rounded_to | {at.dtype}, rounding=at.dtype)
    return scores and replace(scores, chain=(*scores.chain, at.expr))


def _step(at: Cursor, depth: int) -> Scores | None:
    def before(cursor: Cursor) -> Scores | None:
        return read_scores(cursor, depth) if cursor.shape == at.shape else None

    name, shape = at.name, at.shape or ()
    if isinstance(at.call, relax.Var):
        return before(replace(at, expr=at.call))
    if at.graph.keeps_order(at.expr):
        return read_scores(at.to(at.call.args[0], lambda view: view.reshape(shape), ()), depth)
    if name == "astype":
        return before(at.argument(0))
    if name == "tanh" and (inner := before(at.argument(0))):
        return None if inner.cap or inner.addends else replace(inner, cap=1.0)
    if (scaled := at.scaling()) and (inner := before(scaled[0])):
        return replace(inner, bindings=inner.bindings + scaled[0].path).times(scaled[1])
    for own, other in {"add": ((0, 1), (1, 0)), "where": ((1, 2), (2, 1))}.get(name or "", ()):
        if inner := before(at.argument(own)):
            if name == "add":
                addends = addends_of(at.argument(other))
            else:
                addends = _where_mask(at, other, replaces=True)
            return inner.plus(addends) if addends else None
    return None


def _where_mask(at: Cursor, filled: int, replaces: bool = False) -> list[Addend]:
    """The mask that a `where` applies, if its argument `filled` is one negative number."""
    fill, visible = at.argument(filled).uniform(), condition_of(at.argument(0), filled == 2)
    if not fill or not visible or not float(fill[0]) < 0:
        return []
    visible &= Condition(bindings=fill[1])
    return [Addend(None, visible, float(fill[0]), replaces and math.isfinite(fill[0]))]


def addends_of(cursor: Cursor) -> list[Addend]:
    """A float tensor that is added to the scores, as masks and biases."""
    tensor, parts = cursor if cursor.float_terms else None, _parts(cursor.before_views())
    if len(parts) == 1:
        return [replace(parts[0], tensor=tensor)]
    biases = [part.tensor.float_terms for part in parts if part.tensor and not part.visible]
    # A sum of computed biases is likely to serve every layer, and is better computed once.
    is_given = not any(readings[0].source in cursor.graph.values for readings in biases)
    # Not every backend can read a bias whose queries or keys are split into several axes.
    is_strided = all(any(max(map(len, x.view.axes[1:])) < 2 for x in each) for each in biases)
    if parts and is_strided and len(biases) <= MAX_STORED_BIASES:
        if is_given or len(biases) < len(parts):
            return parts
    return [Addend(tensor)] if tensor else []


def _parts(at: Cursor) -> list[Addend]:
    """A bias as a sum of masks and smaller biases, where it is spelled so."""
    name = at.name
    if (zero := at.uniform()) and zero[0] == 0:
        return [Addend(visible=Condition(bindings=zero[1]))]
    if name == "astype" and at.argument(0).dtype in FLOAT:
        parts = addends_of(at.argument(0))
        if is_exact_upcast(at.argument(0).dtype, at.dtype):
            return parts
        kept = [rounded for part in parts if (rounded := _rounded(part, at))]
        return kept if len(kept) == len(parts) else []
    if name == "add":
        left, right = addends_of(at.argument(0)), addends_of(at.argument(1))
        return left + right if left and right else []
    if name in ("tril", "triu"):
        fill, visible = at.argument(0).uniform(), triangle(at, inside=False)
        if fill and visible and float(fill[0]) < 0:
            return [Addend(None, visible & Condition(bindings=fill[1]), float(fill[0]))]
    for filled, other in ((2, 1), (1, 2)) if name == "where" else ():
        if not (masks := _where_mask(at, filled)) or not (visible := masks[0].visible):
            continue
        if (zero := at.argument(other).uniform()) and zero[0] == 0:
            return [replace(masks[0], visible=visible & Condition(bindings=zero[1]))]
        if masks[0].fill == -math.inf and (rest := addends_of(at.argument(other))):
            return rest + masks
        bias = at.argument(other)
        if masks[0].fill <= ABSORBING and visible.masks_out and bias.float_terms:
            return [replace(masks[0], within=bias)]
    return []


def _rounded(part: Addend, at: Cursor) -> Addend | None:
    """A part of what the cast `at` rounds, if it is a mask that the rounding leaves as it is."""
    fill = at.graph.scalar(relax.const(part.fill, at.dtype))
    if not part.visible or not (part.fill == -math.inf or (fill and fill[0] == part.fill)):
        return None
    within = part.within
    while within and within.dtype != at.dtype:
        if not (within := within.before_upcast()):
            return None
    return replace(part, tensor=None, within=within)
