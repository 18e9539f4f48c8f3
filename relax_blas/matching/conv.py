"""Offers the ways to offload a convolution, with ever fewer of its consumers."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product

from tvm import relax

from ..descriptions.conv import Axis, Conv
from ..descriptions.dtypes import FLOAT, FP8, itemsize
from ..descriptions.expressions import Expr, composed
from ..descriptions.gemm import label
from ..descriptions.operands import Operand
from ..descriptions.sizes import ONE, ZERO, Size
from ..ir.convolution import CONVOLUTIONS, logical_axes
from ..ir.queries import compute_dtype, dtype_of, op_name
from .gemm.consumers import Link, bindings_in, follow, prefixes
from .gemm.reader import Readings
from .gemm.weights import read_codes
from .match import Finder, Match, Part
from .producers import Term, trace
from .signatures import Numbering
from .view import Shape, View


@dataclass(frozen=True)
class _Site:
    var: relax.Var
    # The convolution, and then the permute that gives its result's order in memory.
    stem: tuple[Link, ...]
    frame: Shape
    # For each logical axis of the output (image, channel, *pixel), its axis in `frame`.
    order: list[int]


class ConvFinder(Finder):
    kind = Conv.kind
    precedence = 3
    operators = CONVOLUTIONS

    def alone(self, var: relax.Var) -> Iterator[list[Match]] | str:
        graph, call = self.graph, self.graph.values[var]
        shapes = [graph.shape(x) for x in (*call.args, var)]
        if not all(shapes) or (orders := logical_axes(call)) is None:
            return "its shapes are unknown, or its layouts are tiled"
        if dtype_of(var) == "int32" and not str(op_name(call)).endswith("transpose"):
            if not all(map(self._codes, call.args, orders, (0, 1))):
                return "it is not of bytes with one zero point, or with one for each filter"
        elif any(dtype_of(x) not in FLOAT for x in (*call.args, var)):
            return "it is not of floats"
        assert shapes[0] and shapes[1]
        if not all(size.static for size in (*shapes[1], shapes[0][orders[0][1]])):
            return "its channels and its window must be constant, and not empty"
        return self._readings(self._site(var, orders[2]), orders)

    def _site(self, var: relax.Var, order: list[int]) -> _Site:
        graph, user, stem = self.graph, self.graph.sole_user(var), [Link(var, (var,))]
        after = graph.producer(user)
        if after is not None and op_name(after) == "permute_dims" and after.attrs.axes:
            axes = [int(axis) % len(order) for axis in after.attrs.axes]
            stem, order = [*stem, Link(user, (user,))], list(map(axes.index, order))
        return _Site(var, tuple(stem), graph.shape(stem[-1].end) or (), order)

    def _readings(self, site: _Site, orders: list[list[int]]) -> Iterator[list[Match]]:
        graph, call = self.graph, self.graph.values[site.var]
        is_integer = dtype_of(site.var) == "int32"
        accumulator = "int32" if is_integer else compute_dtype(dtype_of(site.var))
        chain = [*site.stem, *follow(graph, site.stem[-1].end, site.frame, accumulator)[1:]]
        chains = [
            x for x in prefixes(graph, chain, len(site.stem)) if dtype_of(x[-1].end) not in FP8
        ]
        read = map(self._codes, call.args, orders, (0, 1))
        readings = read if is_integer else map(self._terms, call.args, orders)
        pairs = [(x, w) for x, w in product(*readings) if is_integer or x.dtype == w.dtype]
        # Prefer operands before an upcast, and then those whose channels are contiguous.
        pairs.sort(key=lambda pair: (itemsize(pair[0].dtype), sum(map(_is_scattered, pair))))
        if not pairs:
            yield []
        for pair in pairs:
            yield [match for each in chains if (match := self._match(site, *pair, each))]

    def _terms(self, expr: relax.Expr, order: list[int]) -> list[Term]:
        plain = (x for x in trace(self.graph, expr) if not x.is_scaled and x.dtype in FLOAT)
        moved = (term.viewed(lambda view: view.permute(order)) for term in plain if term.is_aligned)
        return [term for term in moved if term and term.view.strides()]

    def _codes(self, expr: relax.Expr, order: list[int], varying: int) -> list[Term]:
        """Bytes whose zero point may vary along so many of the first axes."""
        codes = read_codes(self.graph, expr)
        term = codes and codes.viewed(lambda view: view.permute(order))
        if not term or not term.view.strides():
            return []
        by_axis = term.zero.view.strides() if term.zero else ()
        return [term] if by_axis is not None and set(by_axis[varying:]) <= {ZERO} else []

    def _match(
        self, site: _Site, source: Term, weight: Term, chain: Sequence[Link]
    ) -> Match | None:
        graph, end = self.graph, chain[-1].end
        output = View.contiguous(site.frame).permute(site.order)
        epilogue = composed(link.function for link in chain).with_operands(
            lambda readings: _operand(readings, site.order, output)
        )
        if any(term.dtype not in FLOAT for term in epilogue.operands):
            return None
        terms = [source, weight, *source.parameters, *weight.parameters, *epilogue.operands]
        computed = bindings_in(chain)
        bindings = frozenset(computed).union(
            *(link.shared for link in chain), *(term.bindings for term in terms)
        )
        read = list(dict.fromkeys(term.source for term in terms))
        if not bindings.isdisjoint(read) or not graph.can_gather(bindings, end):
            return None
        inputs = self.arguments(read, bindings)
        conv = self._describe(
            site.var, inputs, source, weight, epilogue, Term(end, dtype_of(end), output)
        )
        fused = list(map(_label, conv.epilogue.steps))
        fused += ["cast"] * (dtype_of(end) != dtype_of(site.var))
        part = Part(site.var, (), (source.dtype, weight.dtype, dtype_of(end)), tuple(fused))
        return Match(conv, (part,), tuple(inputs), (end,), computed, bindings)

    def _describe(
        self,
        var: relax.Var,
        inputs: Sequence[relax.Expr],
        source: Term,
        weight: Term,
        epilogue: Expr[Term],
        output: Term,
    ) -> Conv:
        call, numbering = self.graph.values[var], Numbering(self.graph, inputs)
        attrs, rank = call.attrs, len(call.attrs.strides)

        def operand(term: Term) -> Operand:
            strides, offset = numbering.sizes(term.view.strides() or ()), term.view.offset
            position = numbering.position.get(term.source, len(inputs))
            return Operand(position, term.dtype, strides, numbering.size(offset))

        images, channels, *pixels = numbering.sizes(source.view.shape)
        _, filters, *grid = numbering.sizes(output.view.shape)
        extra = getattr(attrs, "output_padding", [0] * rank)
        axes = tuple(
            Axis(
                pixels[i],
                grid[i],
                weight.view.shape[2 + i].factor,
                int(attrs.strides[i]),
                int(attrs.dilation[i]),
                int(attrs.padding[i]),
                int(attrs.padding[rank + i]) - int(extra[i]),
            )
            for i in range(rank)
        )
        operands = operand(source), operand(weight), operand(output)
        described = epilogue.with_operands(operand)
        sizes = channels.factor, filters.factor, int(attrs.groups)
        is_transposed = str(op_name(call)).endswith("transpose")
        zeros = [operand(x.zero) if x.zero else int(x.origin) for x in (source, weight)]
        signature = numbering.signature([output.source])
        conv = Conv(signature, (), images, *sizes, axes, *operands, described, is_transposed)
        return replace(conv, source_zero=zeros[0], weight_zero=zeros[1])


def _is_scattered(term: Term) -> bool:
    return (term.view.strides() or ())[1] not in (ZERO, ONE)


def _operand(readings: Readings, order: list[int], output: View) -> Term:
    """The first reading that is a bias or has the output's layout, which cuDNN can fuse."""
    terms = [moved for x in readings if (moved := x.viewed(lambda view: view.permute(order)))]
    plain = (x for x in terms if x.view.axes == output.axes or _is_flat(x.view.strides() or ()))
    return next(plain, terms[0])


def _is_flat(strides: Sequence[Size]) -> bool:
    return all(stride == ZERO for stride in strides[2:])


def _label(x: Expr[Operand] | None) -> str:
    if x and x.op == "add" and x.other.operand:
        return "bias" if _is_flat(x.other.operand.strides) else "residual"
    return "scale" if x and x.op in ("multiply", "divide") else label(x)
