"""Reads a norm or a softmax, with the elementwise operators before and after it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import takewhile
from typing import NamedTuple

from tvm import relax

from ...descriptions.dtypes import HALF
from ...descriptions.expressions import INPUT, Expr
from ...descriptions.sizes import ONE, ZERO, Size
from ...ir.queries import dtype_of, op_name
from ..gemm.consumers import Link, bindings_in, follow, keeps_casts, prefixes
from ..gemm.reader import QUANTIZATIONS
from ..graph import Graph
from ..producers import Term
from ..softmax_guard import guard_bindings
from ..view import Shape, View
from .drafts import (
    READ_DTYPES,
    Draft,
    best_reading,
    in_one_piece,
    is_closed,
    placing,
    read_operand,
    readings,
)

REDUCTIONS = {
    "nn.layer_norm": "layer_norm",
    "nn.group_norm": "layer_norm",
    "nn.instance_norm": "layer_norm",
    "nn.rms_norm": "rms_norm",
    "nn.softmax": "softmax",
}
_ARITHMETIC = ("add", "multiply", "subtract", "divide")
_MAX_LINKS_BEFORE = 6


class _Frame(NamedTuple):
    """The fields of a `Draft`, and what puts a weight into the rows' shape."""

    shape: Shape
    rank: int
    place: Callable[[View], View | None]
    interleaved: bool = False


def read_reduction(graph: Graph, var: relax.Var) -> list[Draft] | str:
    """The operator with ever fewer of its consumers, or why it cannot be described."""
    call, shape = graph.values[var], graph.shape(var)
    if shape is None or any(graph.shape(argument) is None for argument in call.args):
        return "its shape is not known"
    if ZERO in shape:
        return "it is empty"
    if any(dtype_of(argument) not in READ_DTYPES for argument in call.args):
        return f"it is computed in float32, which would not do for {dtype_of(var)}"
    if (framed := _frame(call, shape)) is None:
        return "it does not reduce the last axes"
    frame, rank, place, interleaved = framed
    source = best_reading(readings(graph, call.args[0]), partial(in_one_piece, frame, rank))
    assert source
    norm, own = REDUCTIONS[op_name(call) or ""], Link(var, (var,))
    if norm == "softmax" and (guarded := _guarded(graph, var)):
        norm, own = "safe_softmax", guarded
    function = INPUT.then(norm, value=float(getattr(call.attrs, "epsilon", 0)) or None)
    bare = Draft(var, source, rank, function, var, (var,), interleaved=interleaved)
    consumers = follow(graph, own.end, frame, "float32")[1:]
    chain = [own, *takewhile(lambda link: link.function.is_chain, consumers)]
    drafts = (
        _with_consumers(graph, _with_parameters(graph, bare, place, links), links)
        for links in prefixes(graph, chain)
    )
    return list(filter(None, drafts)) or "its weight or bias does not have the shape of a row"


def _guarded(graph: Graph, var: relax.Var) -> Link | None:
    """With the `where` by which the importers make zeros of rows that are -inf throughout."""
    for guard in graph.users[var][:1]:
        if test := guard_bindings(graph, graph.producer(guard), var):
            bindings = (guard, *test, var)
            return Link(guard, bindings) if is_closed(graph, bindings[1:], set(bindings)) else None
    return None


def _frame(call: relax.Call, shape: Shape) -> _Frame | None:
    attrs, name = call.attrs, op_name(call)
    grouped = name in ("nn.group_norm", "nn.instance_norm")
    listed = attrs.axes if hasattr(attrs, "axes") else [attrs.axis]
    axes = [int(axis) % max(len(shape), 1) for axis in listed]
    channel = int(attrs.channel_axis) % len(shape) if grouped else None
    axes = axes if channel is None else sorted([channel, *axes])
    if not axes or axes != list(range(len(shape)))[-len(axes) :]:
        return None
    if channel is None:
        return _Frame(shape, len(axes), placing(shape, shape))
    channels, pixels = shape[channel], shape[channel + 1 :]
    groups = Size(int(attrs.num_groups)) if name == "nn.group_norm" else channels
    interleaved = channel != axes[0]
    if (members := channels.divided_by(groups)) is None or (interleaved and pixels):
        return None
    frame = (*shape[:channel], groups, members, *pixels)
    own = (groups, members, *[ONE] * len(pixels))

    def place(view: View) -> View | None:
        return (split := view.reshape(own)) and split.broadcast(frame)

    return _Frame(frame, len(axes) + interleaved, place, interleaved)


def _with_parameters(
    graph: Graph, draft: Draft, place: Callable[[View], View | None], chain: Sequence[Link]
) -> Draft | None:
    """With a norm's own weight and bias."""
    call = graph.values[draft.anchor]
    uses = (("multiply", "scale", "ones"), ("add", "center", "zeros"))
    for parameter, (op, flag, neutral) in zip(call.args[1:], uses, strict=False):
        filled = op_name(graph.producer(parameter))
        counts = getattr(call.attrs, flag, True)
        if filled == neutral or (filled in ("ones", "zeros") and not counts):
            draft = replace(draft, shared=(*draft.shared, parameter))
        elif not counts:
            term = readings(graph, parameter)[0]
            shared, unread = draft.shared + term.bindings, (*draft.unread, term.source)
            draft = replace(draft, shared=shared, unread=unread)
        elif read := read_operand(graph, parameter, place, dtype_of(chain[-1].end)):
            function = draft.function.then(op, read[0])
            draft = replace(draft, function=function, shared=draft.shared + read[1])
        else:
            return None
    return draft


def _with_consumers(graph: Graph, draft: Draft | None, chain: Sequence[Link]) -> Draft | None:
    if draft is None:
        return None
    function, shared, end = draft.function, draft.shared, chain[-1].end
    for link in chain:
        place = placing(graph.shape(link.end) or (), draft.source.view.shape)
        shared += link.shared
        for x in link.function.spine:
            others = [each.with_operands(lambda terms: terms[0]) for each in x.args[1:]]
            if x.other.operand and op_name(graph.values[link.end]) not in QUANTIZATIONS:
                operand = x.other.operand[-1].source
                if not (read := read_operand(graph, operand, place, dtype_of(end))):
                    return None
                others, shared = [read[0]], shared + read[1]
            function = function.then(x.op, *others)
    return replace(draft, function=function, end=end, computed=bindings_in(chain), shared=shared)


def with_producers(graph: Graph, draft: Draft) -> Iterator[Draft]:
    """With ever fewer of the operators that compute its rows, such as a residual sum."""
    total, frame = draft.source.source, draft.source.view.shape
    shape = graph.shape(total)
    if shape and draft.source.view == View.contiguous(shape).reshape(frame):
        path = draft.source.bindings
        function = draft.function
        if not is_closed(graph, [total, *path], draft.bindings()):
            kept = Term(total, dtype_of(total), View.contiguous(frame))
            function = function.of(INPUT.then("store", operand=kept))
        if dtype_of(total) in HALF:
            function = function.of(INPUT.then("cast", dtype=dtype_of(total)))
        longer = []
        for links, before, start in _walk_back(graph, total, placing(shape, frame)):
            source = best_reading(readings(graph, start), partial(in_one_piece, frame, draft.rank))
            if source and keeps_casts(graph, bindings_in(links), total):
                computed = (*(link.end for link in links), *draft.computed)
                shared = (*draft.shared, *path, *(x for link in links for x in link.shared))
                fused = replace(draft, source=source, computed=computed, shared=shared)
                longer.append(replace(fused, function=function.of(before)))
        yield from reversed(longer)
    yield draft


def _walk_back(
    graph: Graph, total: relax.Var, place: Callable[[View], View | None]
) -> Iterator[tuple[list[Link], Expr[Term], relax.Expr]]:
    """Ever longer chains that end in `total`, each with its function and its first tensor."""
    var, shape = total, graph.shape(total)
    links: list[Link] = []
    function: Expr[Term] = INPUT
    while len(links) < _MAX_LINKS_BEFORE and _is_link(graph, var, is_last=not links):
        call = graph.values[var]
        name = op_name(call) or ""
        either = call.args if name in ("add", "multiply") else call.args[:1]
        if not (whole := [argument for argument in either if graph.shape(argument) == shape]):
            return
        start = max(whole, key=lambda argument: _is_link(graph, argument, is_last=False))
        link = Link(var, (var,))
        if name != "astype":
            other = call.args[start.same_as(call.args[0])]
            if (read := read_operand(graph, other, place, dtype_of(total))) is None:
                return
            function = function.of(INPUT.then(name, read[0]))
            link = replace(link, shared=read[1])
        links, var = [link, *links], start
        yield links, function, start


def _is_link(graph: Graph, var: relax.Expr, *, is_last: bool) -> bool:
    call = graph.producer(var)
    return (
        call is not None
        and op_name(call) in ("astype", *_ARITHMETIC)
        and all(dtype_of(argument) in READ_DTYPES for argument in call.args)
        and (is_last or graph.sole_user(var) is not None)
    )
