"""Offers a call of the paged attention composite, with the rotary embeddings before it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import product
from typing import Any, NamedTuple

from tvm import relax

from ...descriptions.expressions import Expr
from ...descriptions.operands import Operand
from ...descriptions.paged_attention import PagedAttention
from ...descriptions.sizes import ONE, ZERO, Size
from ...ir.paged_attention import PagedArguments, PagedAttentionComposite
from ...ir.queries import dtype_of
from ..match import Finder, Match, Part
from ..producers import Term, trace
from ..rows.drafts import Draft, best_reading, is_closed
from ..rows.finder import RowsFinder
from ..signatures import Numbering
from ..view import View
from .quantization import quantization_of


class _Rotation(NamedTuple):
    """Its terms are viewed as (token, head, ...)."""

    source: Term
    function: Expr[Term]
    draft: Draft
    # The view operators from the draft's result to the call.
    views: tuple[relax.Var, ...]


class _Match(Match):
    @property
    def place(self) -> relax.Var:
        """The composite's binding, since what follows it may read the pages that it writes."""
        return self.parts[0].var


class PagedAttentionFinder(Finder):
    kind = PagedAttention.kind
    precedence = 4
    operators = (PagedAttentionComposite.name,)

    @cached_property
    def _rows(self) -> RowsFinder:
        return RowsFinder(self.graph)

    def alone(self, var: relax.Var) -> Iterator[list[Match]] | str:
        call = self.graph.values[var]
        given = PagedAttentionComposite.of(call).named(call.args)
        if any(self.graph.shape(x) is None for x in call.args):
            return "the shape of one of its inputs is unknown"
        shapes = (self.graph.shape(x) or () for x in given[:3])
        if not all(size.static for shape in shapes for size in shape[1:]):
            return "its heads, their size and the size of a page must be positive constants"
        rotations = {name: self._rotations(var, getattr(given, name)) for name in ("query", "key")}
        # With each norm and rotary embedding, then without the norms, then with neither.
        choices = [{k: x[i] for k, x in rotations.items() if x} for i in (0, -1)] + [{}]
        distinct = [x for i, x in enumerate(choices) if x not in choices[:i]]
        quantizations = dict.fromkeys([quantization_of(self.graph, var), None])
        found = (self._match(var, given, *each) for each in product(distinct, quantizations))
        matches = list(filter(None, found))
        return iter([matches]) if matches else "one of its inputs is overwritten before it ends"

    def _terms(self, x: relax.Expr) -> list[Term]:
        return [t for t in trace(self.graph, x) if t.dtype == dtype_of(x) and not t.is_scaled]

    def _rotations(self, var: relax.Var, x: relax.Expr | None) -> list[_Rotation]:
        found = (
            _rotation(term, draft)
            for term in ([] if x is None else self._terms(x))
            if is_closed(self.graph, [term.source, *term.bindings], {var, *term.bindings})
            for draft in self._rows.rotary_drafts(term.source)
        )
        return list(filter(None, found))

    def _match(
        self,
        var: relax.Var,
        given: PagedArguments,
        rotations: dict[str, _Rotation],
        quantization: Draft | None,
    ) -> Match | None:
        graph, terms = self.graph, {name: x.source for name, x in rotations.items()}
        for name, x in given._asdict().items():
            if x is not None and name not in terms:
                readings = self._terms(x)[-1 if name.endswith("pages") else 0 :]
                terms[name] = best_reading(readings, lambda view: view) or readings[-1]
        computed = [y for x in rotations.values() for y in (*x.draft.computed, *x.views)]
        after = quantization.computed if quantization else ()
        computed = [*dict.fromkeys([*computed, var, *after])]
        bindings = frozenset(computed).union(
            *(term.bindings for term in terms.values()),
            *(x.draft.bindings() for x in rotations.values()),
        )
        read = [terms[name].source for name in given._fields if name in terms]
        for each in rotations.values():
            read += [*(term.source for term in each.draft.terms()), *each.draft.unread]
        end = quantization.end if quantization else var
        if quantization:
            bindings |= quantization.bindings()
            read += [term.source for term in quantization.function.operands]
        if not bindings.isdisjoint(read) or not graph.can_gather(bindings, var):
            return None
        inputs = self.arguments(read, bindings)
        if not all(graph.exists_before(x, graph.position[var]) for x in inputs):
            return None
        description = self._described(var, terms, rotations, quantization, inputs)
        parts = _parts(var, description)
        return _Match(description, parts, tuple(inputs), (end,), tuple(computed), bindings)

    def _described(
        self,
        var: relax.Var,
        terms: dict[str, Term],
        rotations: dict[str, _Rotation],
        quantization: Draft | None,
        inputs: Sequence[relax.Expr],
    ) -> PagedAttention:
        numbering = Numbering(self.graph, inputs)
        composite = PagedAttentionComposite.of(self.graph.values[var])

        def operand(term: Term) -> Operand:
            strides = numbering.sizes(term.view.strides() or ())
            argument = numbering.position.get(term.source, len(inputs))
            return Operand(argument, term.dtype, strides, numbering.size(term.view.offset))

        shapes = {name: numbering.sizes(term.view.shape) for name, term in terms.items()}
        (tokens, heads, head_dim), (sequences, width) = shapes["query"], shapes["page_table"]
        pages, kv_heads, page_size, value_head_dim = shapes["value_pages"]
        operands = {name: operand(term) for name, term in terms.items()}
        functions = {name: x.function.with_operands(operand) for name, x in rotations.items()}
        end = quantization.end if quantization else var
        output = operand(Term(end, dtype_of(end), View.contiguous(self.graph.shape(var) or ())))
        signature = numbering.signature([end])
        written = {operands[name].argument for name in ("key_pages", "value_pages")}
        arguments = tuple(
            replace(x, updated=composite.writes and index in written)
            for index, x in enumerate(signature.arguments)
        )
        options = ("scale", "causal", "window", "chunk", "cap")
        named: dict[str, Any] = {x: getattr(composite, x) for x in options} | operands
        return PagedAttention(
            replace(signature, arguments=arguments),
            (heads,),
            tokens,
            sequences,
            width,
            pages,
            page_size.factor,
            heads.factor // kv_heads.factor,
            head_dim.factor,
            value_head_dim.factor,
            output=output,
            query_rotation=functions.get("query"),
            key_rotation=functions.get("key"),
            quantization=quantization.function.with_operands(operand) if quantization else None,
            **named,
        )


def _rotation(read: Term, draft: Draft) -> _Rotation | None:
    """If `read`, a view of the draft's result, only puts its tokens and heads in another order."""
    frame = draft.source.view.shape
    whole, (*rows, head) = View.contiguous(frame), zip(read.view.shape, read.view.axes, strict=True)
    own = list(zip(frame, whole.axes, strict=True))
    if head != own[-1] or any(x not in own[:-1] for x in rows if x[0] != ONE):
        return None
    axes = [own.index(x) if x[0] != ONE else None for x in rows]
    if read.view.offset != ZERO or any(
        size != ONE for axis, size in enumerate(frame[:-1]) if axis not in axes
    ):
        return None

    def reordered(term: Term) -> Term:
        view, last = term.view, len(frame) - 1
        runs = (*(() if axis is None else view.axes[axis] for axis in axes), *view.axes[last:])
        return replace(
            term, view=View((*read.view.shape[:2], *view.shape[last:]), runs, view.offset)
        )

    def with_two_column_axes(term: Term) -> Term:
        view = reordered(term).view
        if len(view.shape) == 3:
            shape, runs = (*view.shape[:2], ONE, view.shape[2]), (*view.axes[:2], (), view.axes[2])
            view = View(shape, runs, view.offset)
        return replace(term, view=view)

    function = draft.function.with_operands(with_two_column_axes)
    return _Rotation(reordered(draft.source), function, draft, read.bindings)


def _parts(var: relax.Var, attention: PagedAttention) -> tuple[Part, Part]:
    norms = (x.find("layer_norm", "rms_norm") for x in attention.rotations)
    present = {
        **{norm.op: True for norm in norms if norm},
        "rotary": attention.rotations,
        "cache": attention.key,
        "cap": attention.cap,
        "bias": attention.slopes,
        "mask": attention.causal,
        "softmax": True,
        "sinks": attention.sinks,
        "quantize": attention.quantization,
    }
    fused = tuple(name for name, value in present.items() if value)
    rows, keys = (*attention.batch, attention.m), attention.table_width * Size(attention.page_size)
    dtypes = attention.query.dtype, attention.key_pages.dtype
    scores, values = (keys, Size(attention.head_dim)), (Size(attention.value_head_dim), keys)
    return (
        Part(var, (*rows, *scores), (*dtypes, "float32"), fused, f"{var.name}_scores"),
        Part(var, (*rows, *values), (*dtypes, attention.output.dtype), fused, f"{var.name}_values"),
    )
