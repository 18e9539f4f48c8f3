"""Recognizes the shifts and masks that unpack 4-bit codes, as a view of the packed tensor.

Such a view counts the halves of its source's bytes, the low one first.
"""

from __future__ import annotations

from dataclasses import replace
from itertools import pairwise

import numpy as np
from tvm import relax

from ...descriptions.dtypes import itemsize
from ...descriptions.sizes import ONE, ZERO, Size
from ...ir.queries import dtype_of, is_integer, op_name
from ..graph import Graph
from ..integers import table_of
from ..producers import Term
from ..view import Run, View
from ..view_operators import view_of

_MAX_DEPTH = 12


def unpacked(graph: Graph, var: relax.Var, depth: int = _MAX_DEPTH) -> Term | None:
    call, shape = graph.producer(var), graph.shape(var)
    if call is None or shape is None or depth == 0 or not is_integer(dtype_of(var)):
        return None
    name = op_name(call)
    if move := view_of(graph, var):
        term = unpacked(graph, move.source, depth - 1)
        term = term and term.viewed(move.change)
        return term and term.through(*move.bindings)
    if name == "astype":
        term = unpacked(graph, call.args[0], depth - 1)
        wraps = term and term.dtype == "int4" and dtype_of(var).startswith("u")
        return None if wraps else term and term.through(var)
    if name in ("concat", "stack") and isinstance(call.args[0], relax.Tuple):
        parts = [unpacked(graph, part, depth - 1) for part in call.args[0].fields]
        term = _interleaved(parts, int(call.attrs.axis or 0) % len(shape), name == "stack")
    else:
        term = _extracted(graph, var)
    return term.through(var) if term and term.view.shape == shape else None


def _extracted(graph: Graph, var: relax.Var) -> Term | None:
    """`x >> shifts & 15`, or `x << shifts` shifted down until only its top four bits are left."""
    call, top = graph.values[var], 8 * itemsize(dtype_of(var)) - 4
    name = op_name(call)
    if name not in ("bitwise_and", "right_shift") or not (last := table_of(graph, call.args[1])):
        return None
    is_masked = name == "bitwise_and"
    if not (last[0] == (15 if is_masked else top)).all():
        return None
    words, bindings, shifts = call.args[0], last[1], np.zeros((), int)
    inner = graph.producer(words)
    if inner is not None and op_name(inner) == ("right_shift" if is_masked else "left_shift"):
        if not (first := table_of(graph, inner.args[1])):
            return None
        words, bindings, shifts = inner.args[0], [*bindings, *first[1], words], first[0].astype(int)
    term = _at_bits(graph, words, shifts if is_masked else top - shifts, graph.shape(var) or ())
    is_signed = not is_masked and dtype_of(var).startswith("int")
    return term and replace(term, dtype="int4" if is_signed else "uint4").through(*bindings)


def _words(graph: Graph, expr: relax.Expr) -> Term | None:
    """The integers from which `expr` is cast, as far as the casts keep their bits."""
    call, shape = graph.producer(expr), graph.shape(expr)
    if move := view_of(graph, expr):
        inner = _words(graph, move.source)
        if moved := inner and inner.viewed(move.change):
            return moved.through(*move.bindings)
    elif call is not None and op_name(call) == "astype" and is_integer(dtype_of(call.args[0])):
        return (inner := _words(graph, call.args[0])) and inner.through(expr)
    return None if shape is None else Term(expr, dtype_of(expr), View.contiguous(shape))


def _at_bits(
    graph: Graph, expr: relax.Expr, starts: np.ndarray, shape: tuple[Size, ...]
) -> Term | None:
    """The codes at the bit offsets `starts`, which must be evenly spaced along one axis."""
    words = _words(graph, expr)
    words = words and words.viewed(lambda view: view.broadcast(shape))
    if not words:
        return None
    casts = (dtype_of(var) for var in words.bindings if is_integer(dtype_of(var)))
    bits = 8 * min(map(itemsize, [words.dtype, *casts]))
    places, steps = starts.ravel(), set(np.diff(starts.ravel()).tolist())
    if (places % 4).any() or places.min() < 0 or places.max() >= bits or len(steps) > 1:
        return None
    each = Size(2 * itemsize(words.dtype))
    axes = [tuple(Run(n, stride * each) for n, stride in runs) for runs in words.view.axes]
    for step in steps:
        axis = int(np.argmax(starts.shape)) - starts.ndim
        if step <= 0 or axes[axis] != (Run(Size(places.size), ZERO),):
            return None
        axes[axis] = (Run(Size(places.size), Size(step // 4)),)
    if (start := (words.view.offset * each).static) is None:
        return None
    return replace(words, view=View(shape, tuple(axes), Size(start + int(places[0]) // 4)))


def _interleaved(found: list[Term | None], axis: int, is_new_axis: bool) -> Term | None:
    """One view for the parts of a concatenation, if they differ only by evenly spaced offsets."""
    parts = [part for part in found if part]
    forms = {(hash(part.source), part.dtype, part.view.shape, part.view.axes) for part in parts}
    steps = {b.view.offset.factor - a.view.offset.factor for a, b in pairwise(parts)}
    if len(parts) < len(found) or len(forms) != 1 or len(steps) != 1 or min(steps) <= 0:
        return None
    first, count = parts[0], Size(len(parts))
    shape, axes = list(first.view.shape), list(first.view.axes)
    if is_new_axis:
        shape.insert(axis, ONE)
        axes.insert(axis, ())
    shape[axis] *= count
    axes[axis] = (Run(count, Size(min(steps))), *axes[axis])
    whole = replace(first, view=View(tuple(shape), tuple(axes), first.view.offset))
    return whole.through(*(var for part in parts[1:] for var in part.bindings))
