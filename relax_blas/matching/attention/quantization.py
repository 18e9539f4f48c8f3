"""Reads a quantization of attention's result, so that the kernel can store the codes.

Its scale must be given, and one for the whole tensor. A computed one is a maximum over all heads
of a token, and a CTA sees only those of one KV head.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from tvm import relax

from ...descriptions.dtypes import BYTES, FP8
from ...descriptions.expressions import INPUT
from ...descriptions.sizes import ZERO
from ...ir.queries import dtype_of
from ..graph import Graph
from ..producers import Term
from ..rows.drafts import Draft
from ..rows.quantization import read_quantization, unchanged_source
from ..view import View

# The longest path from the result to its codes, which is through the calls of `encode_fp8`.
_MAX_PATH = 24


def quantization_of(graph: Graph, result: relax.Var) -> Draft | None:
    """Its codes lie in the order of `result`, and its operands have no axes."""
    last, views = result, []
    while (user := graph.sole_user(last)) is not None and graph.keeps_order(user):
        views.append(last := user)
    activations = unchanged_source(graph, last)
    for codes in _bytes_after(graph, last):
        source = Term(activations, dtype_of(activations), View.contiguous(graph.shape(codes) or ()))
        start = Draft(result, source, 1, INPUT, activations, (result, *views))

        def producers(end: relax.Expr, start: Draft = start) -> list[Draft]:
            return [start] if end.same_as(activations) else []

        for draft in read_quantization(graph, codes, producers):
            if result in set(draft.computed) and _has_one_given_scale(draft):
                function = draft.function.with_operands(_without_axes)
                is_free = graph.claimed.isdisjoint(draft.computed)
                return replace(draft, function=function) if is_free else None
    return None


def _bytes_after(graph: Graph, var: relax.Var) -> Iterator[relax.Var]:
    """The tensors of 8 bits on one path from `var`."""
    for _ in range(_MAX_PATH):
        if not graph.users.get(var):
            return
        var = graph.users[var][0]
        if isinstance(var.ty, relax.TensorType) and dtype_of(var) in (*FP8, *BYTES):
            yield var


def _has_one_given_scale(draft: Draft) -> bool:
    strides = (run.stride for x in draft.function.operands for axis in x.view.axes for run in axis)
    return not draft.function.find("row_max", "store") and all(x == ZERO for x in strides)


def _without_axes(term: Term) -> Term:
    return replace(term, view=View((), (), term.view.offset))
