"""Makes the `Gemm` of matched matmuls."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from tvm import relax

from ...descriptions.dtypes import FP8, largest
from ...descriptions.expressions import INPUT, Expr, composed
from ...descriptions.gemm import BlockScale, Gemm, Matrix, Product, Routing
from ...descriptions.operands import Operand
from ...descriptions.sizes import ONE, ZERO, Size
from ...ir.queries import dtype_of
from ..graph import Graph
from ..producers import Term
from ..signatures import Numbering
from ..view import Shape, View
from .consumers import Link
from .operands import Blocks, Matmul, Side, matrix_strides
from .reader import Readings
from .routing import RoutedAxes


@dataclass(frozen=True)
class FusedMatmul:
    """One matmul with the consumers that it keeps; a `held` one feeds the next one's gate."""

    site: Matmul
    a: Side
    b: Side
    chain: tuple[Link, ...]
    held: bool = False
    # Leave the casts of the epilogue's operands to TVM.
    uncast: bool = False

    @property
    def end(self) -> relax.Var:
        return self.chain[-1].end

    @cached_property
    def function(self) -> Expr[Readings]:
        """The epilogue, from the accumulators to what is stored, with each operand's readings."""
        scales = (INPUT.then("multiply", scale) for scale in self.a.scales + self.b.scales)
        x = composed([*scales, *(link.function for link in self.chain)])
        if (dtype := dtype_of(self.end)) in FP8:  # The store saturates, so it needs no clip.
            outward = {"min": 1, "max": -1}
            while outward.get(x.op, 0) * (x.other.value or 0) >= largest(dtype):
                x = x.args[0]
        return x

    @cached_property
    def epilogue(self) -> Expr[Term]:
        def chosen(terms: Readings) -> Term:
            return next(x for x in terms if not self.uncast or x.dtype == terms[-1].dtype)

        return self.function.with_operands(chosen)

    def terms(self) -> Iterator[Term]:
        for side in (self.a, self.b):
            yield side.term
            yield from (blocks.term for blocks in side.all_blocks)
        yield from self.epilogue.operands
        if routes := self.b.term.routes:
            yield Term(routes.source, dtype_of(routes.source), View.contiguous((routes.rows,)))

    def bindings(self) -> set[relax.Var]:
        """All that is absorbed, including producers that others may also use."""
        found = {var for term in self.terms() for var in term.bindings}
        return found.union(*(link.bindings + link.shared for link in self.chain))


def describe(graph: Graph, branches: Sequence[FusedMatmul], inputs: Sequence[relax.Expr]) -> Gemm:
    """`inputs` are the call's arguments: every tensor that is read, and perhaps a shape."""
    first = branches[0]
    ends = [branch.end for branch in branches if not branch.held]
    numbering = Numbering(graph, inputs)
    routes = first.b.term.routes
    axes = RoutedAxes(routes) if routes else _RowAxes(branches)
    k = first.site.k

    def operand(argument: int, dtype: str, strides: Shape) -> Operand:
        return Operand(argument, dtype, numbering.sizes(strides))

    def read(term: Term, strides: Shape) -> Operand:
        whole = operand(numbering.position[term.source], term.dtype, strides)
        return replace(whole, offset=numbering.size(term.view.offset))

    def matrix(side: Side, rows: Size, has_m: bool) -> Matrix:
        strides = matrix_strides(axes.merge(_strides(side.term.view), has_m), rows, k)
        assert strides is not None

        def by_block(blocks: Blocks | None) -> BlockScale | None:
            if not blocks:
                return None
            values = read(blocks.term, axes.merge(blocks.strides, has_m))
            return BlockScale(values, blocks.rows, blocks.columns, blocks.swizzled)

        scale, zero, shift = map(by_block, (side.blocks, side.zero, side.shift))
        return Matrix(read(side.term, strides), scale, zero, side.term.origin, shift)

    products: list[Product] = []
    for branch in branches:
        n = branch.site.frame[-1]
        epilogue = branch.epilogue.with_operands(lambda x: read(x, axes.merge(_strides(x.view))))
        position = len(inputs) + sum(product.output is not None for product in products)
        outer = (ZERO,) if routes else _strides(View.contiguous((*axes.batch, axes.m, n)))[:-2]
        dense = (*outer, n, ONE)
        output = None if branch.held else operand(position, dtype_of(branch.end), dense)
        products.append(Product(matrix(branch.b, n, False), numbering.size(n), epilogue, output))
    routing = None
    if routes:
        argument, dtype = numbering.position[routes.source], dtype_of(routes.source)
        routing = Routing(operand(argument, dtype, (ZERO, ONE, ZERO)), first.a.repeats)
    numbering.signature(ends)  # The keys of tuning records depend on this order of symbols.
    return Gemm(
        batch=numbering.sizes(axes.batch),
        m=numbering.size(axes.m),
        a=matrix(first.a, axes.m, True),
        k=numbering.size(k),
        products=tuple(products),
        accumulator=first.site.accumulator,
        tf32=False,
        fast_accumulation=False,
        routing=routing,
        signature=numbering.signature(ends),
    )


def _strides(view: View) -> Shape:
    strides = view.strides()
    assert strides is not None
    return strides


class _RowAxes:
    """Merges neighbours among (*batch, M) where every operand allows, for fewer, larger GEMMs."""

    def __init__(self, branches: Sequence[FusedMatmul]) -> None:
        site, a = branches[0].site, branches[0].a
        sizes = site.frame[:-1]
        by_row = [_strides(a.term.view)[:-1]] + [each.strides[:-1] for each in a.all_blocks]
        for branch in branches:
            by_row += [_strides(term.view)[:-1] for term in branch.epilogue.operands]
            blocks = [each.strides for each in branch.b.all_blocks]
            by_row += [(*strides[:-2], ZERO) for strides in [_strides(branch.b.term.view), *blocks]]
        last = len(sizes) - 1
        # Each group's size, and the axis whose stride it takes; innermost first.
        groups = [(sizes[last], last)]
        for axis in reversed(range(last)):
            size, inner = groups[-1]
            merged = (size * sizes[axis], axis if size == ONE else inner)
            fits = size == ONE or all(row[axis] == row[inner] * size for row in by_row)
            if fits and len(groups) == 1:
                fits = self._folds_into_m(branches, axis, merged[1], merged[0])
            if sizes[axis] != ONE:
                groups[-1:] = [merged] if fits else [groups[-1], (sizes[axis], axis)]
        self.m = groups[0][0]
        self.batch = tuple(size for size, _ in reversed(groups[1:]))
        self._axes = [axis for _, axis in reversed(groups)]

    @staticmethod
    def _folds_into_m(
        branches: Sequence[FusedMatmul], axis: int, stride_axis: int, m: Size
    ) -> bool:
        a, k = branches[0].a, branches[0].site.k
        strides = _strides(a.term.view)
        weights = [_strides(branch.b.term.view) for branch in branches]
        weights += [each.strides for branch in branches for each in branch.b.all_blocks]
        return (
            all(weight[axis] == ZERO for weight in weights)
            and not any(each.swizzled or each.rows > 1 for each in a.all_blocks)
            and matrix_strides((strides[stride_axis], strides[-1]), m, k) is not None
        )

    def merge(self, strides: Shape, has_m: bool = True) -> Shape:
        batch = (strides[axis] for axis in self._axes[:-1])
        return (*batch, strides[self._axes[-1] if has_m else -2], strides[-1])
