"""Offers attention, with the views and masks around it, as one `Attention`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import cast

from tvm import relax

from ...descriptions.attention import Attention
from ...descriptions.dtypes import FLOAT, HALF
from ...descriptions.operands import Operand
from ...descriptions.sizes import ONE, Size
from ...ir.attention import AttentionComposite
from ...ir.queries import dtype_of, is_tagged
from ..graph import Graph
from ..match import Finder, Match, Part
from ..producers import Term
from ..signatures import Numbering
from .biases import Biases, computed_biases, stored_biases
from .composite import read_composite
from .cursor import Readings
from .describe import Tensors, best_layout, describe
from .outline import Outline, outputs, scaled_terms
from .quantization import quantization_of
from .scores import Addend
from .spelled_out import read_spelled_out

_INSEPARABLE = "its mask or its biases cannot be told apart from their inputs"


class AttentionFinder(Finder):
    kind = Attention.kind
    precedence = 4
    operators = (AttentionComposite.name, "nn.softmax")

    def anchors(self) -> list[relax.Var]:
        return [var for var in super().anchors() if self._outline(var)]

    def _outline(self, var: relax.Var) -> Outline | None:
        read = read_composite if is_tagged(self.graph.values[var]) else read_spelled_out
        return read(self.graph, var)

    def alone(self, var: relax.Var) -> Iterator[list[Match]] | str:
        # An earlier match may have claimed what this one had looked through.
        if not (found := self._outline(var)):
            return "one of its matmuls belongs to other attention"
        graph, inner = self.graph, set(found.computed)
        for each in inner - {found.result}:
            if not graph.is_internal(each) or not inner.issuperset(graph.users[each]):
                return "its scores or probabilities are needed elsewhere"
        if not (split := found.scores.split()):
            return "its scores have too many biases or kinds of mask"
        mask, biases = split
        if isinstance(tensors := _tensors(graph, found, mask, stored_biases(biases)), str):
            return tensors
        computed = computed_biases(biases, found.computed)
        most = self._match(found, fused := replace(tensors, biases=computed), may_split=True)
        if isinstance(most, str):
            is_plain, matches = False, []
        else:
            is_plain = not computed.computed and not cast(Attention, most.description).splits
            matches = [most] if self._reads_back(var, most, exactly=not is_plain) else []
            quantized = self._quantized(found, fused, most) if matches else None
            if quantized and self._reads_back(var, quantized, exactly=True):
                matches.insert(0, quantized)
        # The same with its biases stored, for the backends that need that.
        least = most if is_plain else self._match(found, tensors, may_split=False)
        if isinstance(least, str):
            return iter([matches]) if matches else least
        if least is not most and self._reads_back(var, least):
            matches.append(least)
        return iter([matches]) if matches else _INSEPARABLE

    def _quantized(self, found: Outline, tensors: Tensors, plain: Match) -> Match | None:
        """`plain`, with the codes of its result as the output."""
        if not (draft := quantization_of(self.graph, plain.outputs[0])):
            return None
        (end,) = (x for x in tensors.output if x.source.same_as(plain.outputs[0]))
        bindings = (*end.bindings, *draft.computed)
        codes = replace(end, source=draft.end, dtype=dtype_of(draft.end), bindings=bindings)
        tensors = replace(tensors, output=(codes,), quantization=draft)
        match = self._match(found, tensors, may_split=True)
        return None if isinstance(match, str) else match

    def _reads_back(self, var: relax.Var, match: Match, exactly: bool = False) -> bool:
        """Codegen sees only the match's bindings, and must find the same call in them.

        A bias can be spelled as several expressions, of which a backend may accept only some.
        """
        if self._parameters is not None:
            return True
        ordered = sorted(match.bindings, key=self.graph.position.__getitem__)
        bindings = [relax.VarBinding(each, self.graph.values[each]) for each in ordered]
        finder = AttentionFinder(Graph(bindings, bounds=self.graph.bounds), match.inputs)
        if isinstance(readings := finder.alone(var), str):
            return False
        again = next(readings)[0]
        is_alike = not exactly or again.description == match.description
        return again.bindings == match.bindings and is_alike

    def _match(self, found: Outline, tensors: Tensors, may_split: bool) -> Match | str:
        graph, biases = self.graph, tensors.biases
        if not (layout := best_layout(found, tensors, may_split)):
            return "its batch axes cannot be read as sequences and heads"
        picks = [pick.term for pick in layout.picks.values()]
        output = picks.pop(3)
        computed = tuple(dict.fromkeys([*biases.computed, *found.computed, *output.bindings]))
        read = [var for term in picks for var in term.bindings]
        read += [*found.scores.bindings, *tensors.visible.bindings, *biases.bindings]
        if tensors.quantization:
            read += tensors.quantization.bindings()
            picks += tensors.quantization.function.operands
        bindings = frozenset([*computed, *read])
        sources = list(dict.fromkeys(term.source for term in picks))
        if bindings.intersection(sources):  # A function cannot both take and compute a value.
            return "one of its inputs is computed from another"
        if not graph.can_gather(bindings, output.source):
            return "one of its inputs is overwritten before it ends"
        offsets = [size for limit in tensors.visible.limits for size in limit.offset]
        inputs = self.arguments(sources, bindings, offsets)
        attention = describe(found, tensors, layout, Numbering(graph, inputs), output.source)
        parts = _parts(attention, found)
        return Match(attention, parts, tuple(inputs), (output.source,), computed, bindings)


def _tensors(graph: Graph, found: Outline, mask: Addend, biases: Biases) -> Tensors | str:
    if not (cursors := found.operands):
        return "its matmuls' shapes do not fit its softmax"
    ends = _best_first(outputs(graph, found))
    queries, keys = map(scaled_terms, cursors[:2])
    values = [(term, frozenset[str]()) for term in cursors[2].terms()]
    rounded_to = found.scores.rounded_to | found.rounded_to
    for dtype in dict.fromkeys(term.dtype for term, _ in queries if term.dtype in FLOAT):
        # A half-precision kernel rounds the probabilities, which is allowed only if the graph
        # rounds them, or the result, to that dtype too.
        is_lossy = dtype in HALF and dtype not in (
            *found.rounded_to,
            *(end.dtype for end in ends[:1]),
        )
        if is_lossy or rounded_to - {dtype}:
            continue
        query, key, value = (
            _best_first(t for t, skipped in each if t.dtype == dtype and skipped <= {dtype})
            for each in (queries, keys, values)
        )
        if not (query and key and value and ends):
            continue
        head_dim, value_head_dim = query[0].view.shape[-1], value[0].view.shape[-1]
        if not head_dim.static or not value_head_dim.static:
            return "the size of its heads is not a positive constant"
        if key[0].view.shape[1:] != (found.keys, head_dim) or value[0].view.shape[1] != found.keys:
            return "its inner sizes cannot be proved equal"
        return Tensors(query, key, value, ends, mask, biases, found.sinks)
    return "its queries, keys, values and scores do not have one float dtype"


def _best_first(terms: Iterable[Term]) -> Readings:
    """Prefers readings whose head_dim is contiguous and aligned, even at the cost of a copy."""
    listed = list(terms)
    dense = [t for t in listed if all(run.stride == ONE for run in t.view.axes[-1])]
    aligned = [term for term in dense if _is_aligned(term)]
    return tuple(aligned or dense or listed)


def _is_aligned(term: Term) -> bool:
    strides = [run.stride for axis in term.view.axes[:-1] for run in axis]
    return Operand(0, term.dtype, (*strides, ONE), term.view.offset).strides_aligned(16)


def _parts(attention: Attention, found: Outline) -> tuple[Part, Part]:
    present = {"cap": attention.cap, "bias": attention.biases, "mask": attention.mask}
    names = [*(name for name, value in present.items() if value), "softmax"]
    last = {"sinks": attention.sinks, "quantize": attention.quantization}
    fused = (*names, *(name for name, value in last.items() if value))
    rows, dtype = (*attention.batch, attention.m), attention.query.dtype
    head_dim, value_head_dim = Size(attention.head_dim), Size(attention.value_head_dim)
    output = attention.output.dtype
    # A composite stands for both matmuls, which reports name as its body does.
    is_composite = found.scores.matmul.same_as(found.result)
    first, second = (
        f"{found.result.name}_{x}" if is_composite else None for x in ("scores", "values")
    )
    return (
        Part(
            found.scores.matmul,
            (*rows, attention.keys, head_dim),
            (dtype, dtype, "float32"),
            fused,
            first,
        ),
        Part(
            found.result,
            (*rows, value_head_dim, attention.keys),
            (dtype, dtype, output),
            fused,
            second,
        ),
    )
