"""Reads a rotary embedding, however it is spelled, and the norm of each head before it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import product

import numpy as np
from tvm import relax

from ...descriptions.expressions import INPUT, Expr, Pairing, load, node
from ...descriptions.sizes import ONE, ZERO, Size, volume
from ...ir.queries import dtype_of, op_name
from ..effects import RESHAPES
from ..gemm.consumers import keeps_casts
from ..graph import Graph
from ..producers import Term
from ..view import Run, Shape, View
from .drafts import (
    READ_DTYPES,
    Draft,
    best_reading,
    is_closed,
    moved_like,
    readings,
    with_views,
)
from .formulas import MAX_COLUMNS, Column, ColumnTracer, Leaf, Sum

# Every spelling has a concatenation, or a sum that makes pairs. These may follow it.
_LATER = ("astype", "multiply", "add", "subtract", "concat", *RESHAPES)
_MAX_LATER = 10


def find_rotations(graph: Graph) -> dict[relax.Var, Draft]:
    """Each rotary embedding, under the variable that holds its result."""
    found: dict[relax.Var, Draft] = {}
    seen: set[relax.Var] = set()
    pairs = [var for var in graph.calls_of("add") if (graph.shape(var) or ())[-1:] == (Size(2),)]
    for start in [*graph.calls_of("concat"), *pairs]:
        for end in reversed([] if start in seen else list(_later(graph, start))):
            if draft := _read(graph, end):
                found[end] = draft
                seen.update(draft.computed)
                break
    return dict(sorted(found.items(), key=lambda item: graph.position[item[0]]))


def _later(graph: Graph, var: relax.Var) -> Iterator[relax.Var]:
    for _ in range(_MAX_LATER):
        if op_name(graph.producer(var)) not in _LATER or dtype_of(var) not in READ_DTYPES:
            return
        yield var
        if (var := graph.sole_user(var)) is None:
            return


def _read(graph: Graph, end: relax.Var) -> Draft | None:
    tracer, frame = ColumnTracer(graph), graph.shape(end)
    formula = tracer.evaluate(end, 1)
    if not formula or not frame or ZERO in frame or not formula.arithmetic:
        return None
    computed = tuple(dict.fromkeys(formula.arithmetic))
    if not is_closed(graph, computed[:-1], set(computed)):
        return None
    if not keeps_casts(graph, computed, end):
        return None
    sums: list[Sum] = list(formula.sums)
    firsts = [factor for each in sums[0].products for factor in each.factors]
    for first, interleaved in product(firsts, (False, True)):
        leaf = tracer.leaves[first.leaf]
        if (graph.shape(leaf.tensor) or ())[: leaf.lead] != frame[:-1]:
            continue
        if rotation := _rotation(graph, tracer.leaves, frame, sums, first, interleaved):
            head = partial(_window, leaf.lead, first.position, frame[-1])
            if source := best_reading(readings(graph, leaf.tensor), head):
                return Draft(end, source, 1, rotation, end, computed, shared=formula.views)
    return None


def _rotation(
    graph: Graph,
    leaves: Sequence[Leaf],
    frame: Shape,
    sums: Sequence[Sum],
    first: Column,
    interleaved: bool,
) -> Expr[Term] | None:
    """If `sums` rotate the head whose first column is `first`."""
    own = [first._replace(position=first.position + index) for index in range(len(sums))]
    width = sum(len(each.products) == 2 for each in sums)
    passed = zip(sums[width:], own[width:], strict=True)
    if not width or width % 2 or any(each.products != ((1, (x,)),) for each, x in passed):
        return None
    cosines, sines, signs = [], [], set()
    for index, each in enumerate(sums[:width]):
        partner = index ^ 1 if interleaved else (index + width // 2) % width
        cosine, sine = _coefficient(each, own[index]), _coefficient(each, own[partner])
        if not cosine or not sine or cosine[0] != 1:
            return None
        cosines.append(cosine[1])
        sines.append(sine[1])
        signs.add((partner < index, sine[0]))
    nest = (width // 2, 2) if interleaved else (2, width // 2)
    cos, sin = (_table(graph, leaves, frame, columns, nest) for columns in (cosines, sines))
    if len(signs) != 2 or not cos or not sin:
        return None
    (_, first_sign), (_, second_sign) = sorted(signs)
    pairing = Pairing(width, interleaved, (first_sign, second_sign))
    crossed = INPUT.then("partner", pairing=pairing).then("multiply", load(sin, pairing))
    rotated = INPUT.then("multiply", load(cos, pairing)).then("add", crossed)
    if width == len(sums):
        return rotated
    return node("select", node("is_paired", pairing=pairing), rotated, INPUT)


def _coefficient(total: Sum, x: Column) -> tuple[int, Column] | None:
    """The sign and the column by which `x`, and nothing else of its tensor, is multiplied."""
    for sign, factors in total.products:
        others = [factor for factor in factors if factor.leaf != x.leaf]
        if x in factors and len(others) == 1:
            return sign, others[0]
    return None


def _table(
    graph: Graph,
    leaves: Sequence[Leaf],
    frame: Shape,
    columns: Sequence[Column],
    nest: tuple[int, int],
) -> Term | None:
    """The tensor that has these columns, if strides over `nest` reach them."""
    leaf, start = leaves[columns[0].leaf], columns[0].position
    offsets = np.reshape([column.position - start for column in columns], nest)
    steps = [int(offsets[1 % nest[0], 0]), int(offsets[0, 1 % nest[1]])]
    strided = np.array_equal(offsets, np.tensordot(steps, np.indices(nest), 1))
    if not strided or min(steps) < 0 or any(column.leaf != columns[0].leaf for column in columns):
        return None

    def place(view: View) -> View | None:
        reach = Size(int(offsets.max()) + 1)
        used = _window(leaf.lead, start, reach, view)
        if not (spread := used and used.broadcast((*frame[:-1], reach))):
            return None
        if not (strides := spread.strides()):
            return None
        runs = [Run(Size(n), strides[-1] * Size(step)) for n, step in zip(nest, steps, strict=True)]
        shape = (*frame[:-1], *(run.size for run in runs))
        return View(shape, (*spread.axes[:-1], *((run,) for run in runs)), spread.offset)

    return best_reading(readings(graph, leaf.tensor), place)


def _window(lead: int, start: int, length: Size, view: View) -> View | None:
    """Some of a leaf's columns."""
    flat = view.reshape((*view.shape[:lead], volume(view.shape[lead:])))
    return flat and flat.window(lead, start, length)


def is_head_norm(draft: Draft) -> bool:
    length = draft.source.view.shape[-1].static or MAX_COLUMNS + 1
    is_norm = draft.function.find("layer_norm", "rms_norm") is not None
    return is_norm and draft.rank == 1 and length <= MAX_COLUMNS


def with_norm(graph: Graph, rotary: Draft, norms: Mapping[relax.Var, Draft]) -> Draft | None:
    """With the norm of each head that computes its source. `norms` are listed by their ends."""
    read = rotary.source
    path = [read.source, *read.bindings]
    start = next((index for index, var in enumerate(path) if var in norms), None)
    if start is None:
        return None
    norm, frame = norms[path[start]], read.view.shape
    between = [*path[start + 1 :], *_views_of(graph, path[-1], rotary.shared)]
    computed = (*norm.computed, *between, *rotary.computed)
    # The heads may be put in another order, but each must stay whole.
    reorders = all(
        op_name(graph.values[var]) in ("astype", "permute_dims", *RESHAPES)
        for var in path[start + 1 :]
    )
    if not reorders or graph.shape(path[-1]) != frame or norm.source.view.shape[-1] != frame[-1]:
        return None
    model = replace(read, bindings=tuple(path[start + 1 :]))

    def reorder(term: Term) -> Term | None:
        whole = term.viewed(lambda view: view.reshape(graph.shape(norm.end) or ()))
        return whole and moved_like(graph, whole, model)

    in_order = reorder(replace(read, view=View.contiguous(norm.source.view.shape)))
    if not in_order or in_order.view.axes[-1] != (Run(frame[-1], ONE),):
        return None
    if not is_closed(graph, [norm.end, *between], set(computed)):
        return None
    if not keeps_casts(graph, (*norm.computed, *rotary.computed), rotary.end):
        return None
    moved, shared = with_views(norm, reorder), norm.shared + rotary.shared
    return moved and replace(
        moved,
        anchor=rotary.anchor,
        end=rotary.end,
        computed=computed,
        function=rotary.function.of(moved.function),
        shared=shared,
    )


def _views_of(graph: Graph, head: relax.Var, views: Sequence[relax.Var]) -> list[relax.Var]:
    """Those of `views` that come from `head`, rather than from a table."""
    found, among = [head], set(views)
    for var in found:
        found += [user for user in graph.users[var] if user in among and user not in set(found)]
    return found[1:]
