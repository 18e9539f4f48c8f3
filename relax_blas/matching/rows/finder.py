"""Offers the ways to offload a norm, a softmax, a rotary embedding or a quantization."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import pairwise, product
from typing import cast

from tvm import relax

from ...descriptions.dtypes import BYTES, FP8
from ...descriptions.expressions import NORMS, Expr
from ...descriptions.gemm import label
from ...descriptions.operands import Operand
from ...descriptions.rows import Branch, Rows
from ...descriptions.signature import Description
from ...descriptions.sizes import ZERO, volume
from ...ir.gathering import is_gather
from ...ir.queries import dtype_of, is_tagged, op_name
from ..match import Finder, Match, Part
from .describe import describe
from .drafts import Draft
from .quantization import is_stored, read_quantization
from .reductions import REDUCTIONS, read_reduction, with_producers
from .rotary import find_rotations, is_head_norm, with_norm

# With fewer elements, a tensor stays in a GPU's cache between two kernels.
_LARGE = 1 << 20
_VERY_LARGE, _SHORT_ROW = 1 << 23, 1024


class _Match(Match):
    @property
    def place(self) -> relax.Var:
        """The first output's binding, which may have a user before the next output is computed."""
        return self.outputs[0]


class RowsFinder(Finder):
    kind = Rows.kind
    precedence = 1
    operators = tuple(REDUCTIONS)

    @cached_property
    def _rotations(self) -> dict[relax.Var, Draft]:
        return find_rotations(self.graph)

    @cached_property
    def _head_norms(self) -> dict[relax.Var, Draft]:
        return {end: draft for end, draft in self._norms.items() if is_head_norm(draft)}

    @cached_property
    def _norms(self) -> dict[relax.Var, Draft]:
        found = (read_reduction(self.graph, var) for var in self._unclaimed(super().anchors()))
        return {draft.end: draft for each in found if not isinstance(each, str) for draft in each}

    @cached_property
    def _quantizations(self) -> dict[relax.Var, list[Draft]]:
        """Only those whose codes are stored anyway: a fusion can keep others in registers."""
        graph = self.graph

        def norms(end: relax.Expr) -> list[Draft]:
            return list(with_producers(graph, self._norms[end])) if end in self._norms else []

        casts = self._unclaimed(graph.calls_of("astype", "memory.view"))
        codes = (x for x in casts if dtype_of(x) in (*FP8, *BYTES) and is_stored(graph, x))
        return {var: drafts for var in codes if (drafts := [*read_quantization(graph, var, norms)])}

    @cached_property
    def _next_alike(self) -> dict[relax.Var, relax.Var]:
        return dict([*pairwise(self._rotations), *pairwise(super().anchors())])

    def _unclaimed(self, variables: Sequence[relax.Var]) -> list[relax.Var]:
        return [var for var in variables if var not in self.graph.claimed]

    def anchors(self) -> list[relax.Var]:
        """Rotary embeddings and quantizations come first, since each absorbs a norm before it.

        But a norm takes FP8 with given scales as one of its own consumers.
        """
        found = self._quantizations
        last = [x for x in found if dtype_of(x) in FP8 and not _is_dynamic(found[x][0])]
        first = [*self._rotations, *(x for x in found if x not in set(last))]
        if self._parameters is not None:
            return first or super().anchors() or last
        return [*first, *super().anchors(), *last]

    def is_optional(self, var: relax.Var) -> bool:
        return var in self._quantizations

    def alone(self, var: relax.Var) -> Iterator[list[Match]] | str:
        if var in self._rotations:
            drafts = self.rotary_drafts(var)
        elif var in self._quantizations:
            drafts = self._quantizations[var]
        elif isinstance(found := read_reduction(self.graph, var), str):
            return found
        else:
            drafts = [longer for draft in found for longer in with_producers(self.graph, draft)]
        matches = [match for draft in drafts if (match := self._match([draft]))]
        return iter([matches]) if matches else "an operand of it is overwritten, or is not strided"

    def together(self, var: relax.Var, accepts: Callable[[Description], bool]) -> Match | None:
        """One launch for the rotary embeddings, or the per-head norms, of queries and keys."""
        if (other := self._next_alike.get(var)) is None or other in self.graph.claimed:
            return None
        for pair in product(self._head_drafts(var), self._head_drafts(other)):
            if (match := self._match(pair)) and accepts(match.description):
                return match
        return None

    def is_better_in_a_fusion(self, match: Match, is_on_cpu: bool) -> bool:
        """A large norm of gathered rows, as of embeddings, or a softmax that is then scanned.

        A fusion is also faster for very many short rows, since it gives each fewer threads. And
        it takes a quantization along, if it computes what that reads. The CPU interprets each row,
        which costs a rotary embedding's short ones several times their arithmetic.
        """
        graph, last = self.graph, match.outputs[-1]
        if last in self._quantizations and not cast(Rows, match.description).norm:
            return not is_on_cpu and any(self._is_fused(x) for x in match.inputs)
        shape, anchor = graph.shape(last) or (), graph.values[match.parts[0].var]
        if (size := volume(shape).static or 0) < _LARGE:
            return False
        gathered = (
            x for x in match.inputs if is_gather(graph.value_of(x)) and graph.is_internal(x)
        )
        is_fed = any(volume(graph.shape(x) or ()).static == size for x in gathered)
        is_rotary = "rotary" in match.parts[0].fused
        if is_on_cpu:
            return is_fed or is_rotary
        is_plain = len(match.parts) == 1 and not is_rotary
        is_plain = is_plain and _reduces_last_axis(anchor) and anchor.ty.ndim == len(shape)
        is_short = is_plain and size >= _VERY_LARGE and shape[-1].factor <= _SHORT_ROW
        return is_fed or is_short or op_name(graph.consumer(last)) == "cumsum"

    def _is_fused(self, x: relax.Expr) -> bool:
        """Whether a fusion will compute it."""
        name = op_name(call := self.graph.producer(x))
        is_opaque = name is None or (name.startswith("call_") and name != "call_tir")
        return not (is_opaque or name in REDUCTIONS or is_tagged(call))

    def _head_drafts(self, var: relax.Var) -> list[Draft]:
        if var in self._rotations:
            return self.rotary_drafts(var)
        found = read_reduction(self.graph, var)
        return [] if isinstance(found, str) or not is_head_norm(found[0]) else found[:1]

    def rotary_drafts(self, var: relax.Var) -> list[Draft]:
        """The rotary embedding that ends in `var`, if any: with its norm, then without."""
        if (rotary := self._rotations.get(var)) is None:
            return []
        normed = with_norm(self.graph, rotary, self._head_norms)
        is_free = normed and self.graph.claimed.isdisjoint(normed.computed)
        return [normed, rotary] if normed and is_free else [rotary]

    def _match(self, drafts: Sequence[Draft]) -> Match | None:
        graph = self.graph
        read = [x for draft in drafts for x in (*(t.source for t in draft.terms()), *draft.unread)]
        bindings = frozenset(var for draft in drafts for var in draft.bindings())
        outputs = tuple(var for draft in drafts for var in draft.outputs)
        computed = [var for draft in drafts for var in dict.fromkeys(draft.computed)]
        if len(set(computed)) < len(computed):
            return None
        if not bindings.isdisjoint(read):  # A function cannot both take and compute a value.
            return None
        inputs = self.arguments(read, bindings)
        start = graph.position[outputs[0]]
        if any(graph.position[var] < start for var in outputs):
            return None
        exist = all(graph.exists_before(x, start) for x in inputs)
        if not exist or not graph.can_gather(bindings, outputs[0]):
            return None
        if (rows := describe(graph, drafts, inputs)) is None:
            return None
        parts = tuple(map(self._part, drafts, rows.branches))
        return _Match(rows, parts, tuple(inputs), outputs, tuple(computed), bindings)

    def _part(self, draft: Draft, branch: Branch) -> Part:
        operators = (op_name(self.graph.values[var]) or "" for var in draft.computed)
        reduction = [name.removeprefix("nn.") for name in operators if name in REDUCTIONS]
        names = []
        partner, peak = branch.expression.find("partner"), branch.expression.find("row_max")
        for x in (partner.args[0] if partner else peak or branch.expression).spine:
            if x.op in NORMS:
                names += reduction
            elif x.op not in ("cast", "store", "round", "row_max") and not (peak and x.op == "abs"):
                names.append(_label(x, draft.interleaved))
        names += ["rotary"] * bool(partner)
        if branch.output.dtype != branch.source.dtype:
            names.append("quantize" if branch.output.dtype in (*FP8, *BYTES) else "cast")
        return Part(draft.anchor, (), (branch.source.dtype, dtype_of(draft.end)), tuple(names))


def _is_dynamic(quantization: Draft) -> bool:
    return quantization.function.find("row_max") is not None


def _reduces_last_axis(call: relax.Expr) -> bool:
    if op_name(call) not in ("nn.layer_norm", "nn.softmax"):
        return False
    axes = [call.attrs.axis] if op_name(call) == "nn.softmax" else call.attrs.axes
    return [int(axis) % call.ty.ndim for axis in axes] == [call.ty.ndim - 1]


def _label(x: Expr[Operand], is_interleaved: bool) -> str:
    if x.op == "add" and x.other.operands:
        *rows, outer, column = x.other.operands[0].strides
        is_repeated = ZERO in (*rows, column) or (is_interleaved and outer == ZERO)
        return "bias" if is_repeated or not rows else "residual"
    return "scale" if x.op in ("multiply", "divide") else label(x)
