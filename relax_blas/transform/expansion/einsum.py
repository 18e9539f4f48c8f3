"""An einsum, as matmuls of two operands at a time."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import combinations, takewhile
from typing import Any

from tvm import relax

from ...ir.queries import compute_dtype, dtype_of, is_empty, shape_of
from ...ir.shapes import Dimension, same_size
from ..patterns import is_known, is_real
from ..rules import Rewrite
from .table import EXPANSIONS

# What a symbolic size counts as when the order of the products is chosen.
_TYPICAL_SIZE = 256


@dataclass(frozen=True, eq=False)
class _Labelled:
    tensor: relax.Expr
    labels: list[str]


def _labels(term: str, rank: int) -> list[str]:
    """The axes of an ellipsis are numbered from its end, which is how they broadcast."""
    before, dots, after = term.partition("...")
    count = rank - len(before) - len(after) if dots else 0
    return [*before, *(f".{n}" for n in reversed(range(count))), *after]


def _parse(
    subscripts: str, ranks: list[int], result_rank: int
) -> tuple[list[list[str]], list[str]]:
    left, arrow, right = subscripts.replace(" ", "").partition("->")
    if not arrow:
        counts = Counter(letter for letter in left if letter.isalpha())
        right = "..." + "".join(sorted(letter for letter in counts if counts[letter] == 1))
    return list(map(_labels, left.split(","), ranks)), _labels(right, result_rank)


class _Contraction:
    def __init__(self, rewrite: Rewrite, sizes: dict[str, Dimension], dtype: str) -> None:
        self._rewrite, self._sizes, self._dtype = rewrite, sizes, dtype

    def _volume(self, labels: Iterable[str]) -> int:
        sizes = (self._sizes[label] for label in labels)
        return math.prod(size if isinstance(size, int) else _TYPICAL_SIZE for size in sizes)

    def _shape(self, labels: Iterable[str]) -> list[Dimension]:
        return [self._sizes[label] for label in labels]

    def operand(self, x: relax.Expr, labels: list[str]) -> _Labelled:
        """Without the axes that broadcast, and with the diagonal of those that share a label."""
        axes = [
            (label, size)
            for label, size in zip(labels, shape_of(x), strict=True)
            if not same_size(size, 1) or same_size(self._sizes[label], 1)
        ]
        labels = [label for label, _ in axes]
        x = self._rewrite.reshape(x, [size for _, size in axes])
        x = self._rewrite.with_shape(x, self._shape(labels))
        distinct = list(dict.fromkeys(labels))

        def element(index: list[Any], x: Any) -> Any:
            return x(*(index[distinct.index(label)] for label in labels))

        if distinct != labels:
            x = self._rewrite.compute("diagonal", self._shape(distinct), element, x)
        return _Labelled(x, distinct)

    def summed(self, x: _Labelled, needed: set[str]) -> _Labelled:
        axes = [axis for axis, label in enumerate(x.labels) if label not in needed]
        if not axes:
            return x
        total = self._rewrite.emit(relax.op.sum(self._rewrite.upcast(x.tensor), axes))
        kept = [label for label in x.labels if label in needed]
        return _Labelled(self._rewrite.cast(total, self._dtype), kept)

    def grouped(self, x: _Labelled, groups: list[list[str]]) -> relax.Expr:
        """One axis for each group of labels. A label that `x` lacks has the size 1."""
        present = [[label for label in group if label in x.labels] for group in groups]
        order = [x.labels.index(label) for group in present for label in group]
        shape = [math.prod(self._shape(group)) for group in present]
        return self._rewrite.reshape(self._rewrite.permute(x.tensor, order), shape)

    def cheapest_pair(self, operands: list[_Labelled]) -> tuple[_Labelled, _Labelled]:
        def cost(pair: tuple[_Labelled, _Labelled]) -> tuple[bool, int]:
            a, b = (set(x.labels) for x in pair)
            return a.isdisjoint(b), self._volume(a | b)

        return min(combinations(operands, 2), key=cost)

    def contract(self, a: _Labelled, b: _Labelled, wanted: list[str], part: str) -> _Labelled:
        """Sums over what is not `wanted`. The result is in that order if a matmul can write it."""
        rewrite = self._rewrite
        larger = max(a, b, key=lambda x: self._volume(x.labels))
        inner = [label for label in larger.labels if label not in wanted]
        if not inner:
            x, y = (self.grouped(each, [[label] for label in wanted]) for each in (a, b))
            return _Labelled(rewrite.emit(relax.op.multiply(x, y)), wanted)
        if wanted and wanted[-1] not in b.labels:
            a, b = b, a
        batch, rows, columns = _matrix_axes(a.labels, b.labels, wanted)
        outer = [[label] for label in batch]
        x, y = self.grouped(a, [*outer, rows, inner]), self.grouped(b, [*outer, inner, columns])
        result = rewrite.cast(_product(rewrite, x, y, part), self._dtype)
        labels = [*batch, *rows, *columns]
        return _Labelled(rewrite.reshape(result, self._shape(labels)), labels)


def _matrix_axes(
    a: list[str], b: list[str], wanted: list[str]
) -> tuple[list[str], list[str], list[str]]:
    """The labels of the batch, the rows and the columns."""
    own_a, own_b = [x for x in a if x not in b], [x for x in b if x not in a]
    columns = list(takewhile(own_b.__contains__, reversed(wanted)))[::-1]
    rest = wanted[: len(wanted) - len(columns)]
    rows = list(takewhile(own_a.__contains__, reversed(rest)))[::-1]
    if (rows or not own_a) and (columns or not own_b):
        return rest[: len(rest) - len(rows)], rows, columns
    return [x for x in wanted if x in a and x in b], own_a, own_b


@EXPANSIONS.on("einsum")
def _einsum(rewrite: Rewrite, call: relax.Call) -> relax.Expr | None:
    (fields,), dtype = call.args, dtype_of(call)
    if isinstance(fields, relax.Var):
        bound = rewrite.graph.producer(fields)
        fields = bound if isinstance(bound, relax.Tuple) else fields
    tensors = [
        fields.fields[i] if isinstance(fields, relax.Tuple) else rewrite.blocks.emit(fields[i])
        for i in range(len(fields.ty.fields))
    ]
    if not is_known(call, *tensors) or not (is_real(call) or "int" in dtype):
        return None
    if any(is_empty(shape_of(x)) for x in tensors):
        return rewrite.broadcast(relax.const(0, dtype), shape_of(call))
    terms, output = _parse(call.attrs.subscripts, [x.ty.ndim for x in tensors], call.ty.ndim)
    sizes: dict[str, Dimension] = {}
    for x, labels in zip(tensors, terms, strict=True):
        for label, size in zip(labels, shape_of(x), strict=True):
            if same_size(sizes.get(label, 1), 1):
                sizes[label] = size

    contraction = _Contraction(rewrite, sizes, dtype)
    operands = list(map(contraction.operand, tensors, terms))

    def needed_after(*used: _Labelled) -> set[str]:
        return set(output).union(*(x.labels for x in operands if x not in used))

    operands = [contraction.summed(x, needed_after(x)) for x in operands]
    while len(operands) > 1:
        a, b = contraction.cheapest_pair(operands)
        needed, rest = needed_after(a, b), [x for x in operands if x not in (a, b)]
        ordered = [*(x for x in a.labels if x in b.labels), *a.labels, *b.labels]
        wanted = [x for x in dict.fromkeys(ordered) if x in needed] if rest else output
        part = "matmul" if len(tensors) == 2 else f"matmul{len(tensors) - len(rest) - 1}"
        operands = [*rest, contraction.contract(a, b, wanted, part)]
    result = contraction.grouped(operands[0], [[label] for label in output])
    return rewrite.reshape(result, shape_of(call))


def _product(rewrite: Rewrite, a: relax.Expr, b: relax.Expr, part: str) -> relax.Expr:
    """`a @ b`, in float32 for half precision. Reports name it after the einsum and `part`."""
    if is_empty([*shape_of(a), *shape_of(b)]):
        return rewrite.matmul(a, b)
    call = relax.op.matmul(a, b, out_dtype=compute_dtype(dtype_of(a)))
    return rewrite.blocks.emit(call, f"{rewrite.var.name}_{part}")
