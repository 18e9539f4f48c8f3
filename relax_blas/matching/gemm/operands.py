"""Reads a matmul's two operands as strided matrices with their scales."""

from __future__ import annotations

from dataclasses import dataclass, replace
from itertools import pairwise, product

from tvm import relax

from ...descriptions.dtypes import CODES, FLOAT, FP8, HALF, NIBBLES, READABLE
from ...descriptions.expressions import Expr, constant, load
from ...descriptions.operands import Operand
from ...descriptions.sizes import ONE, ZERO, Size
from ...ir.queries import dtype_of
from ..graph import Graph
from ..producers import Term, trace
from ..view import Run, Shape, View
from .reader import Readings
from .routing import is_routed_whole, without_repeats
from .weights import read_codes, read_weight

_SWIZZLED_ROWS = (Run(Size(4), Size(4)), Run(Size(32), Size(16)))
_TILE_BYTES = Size(512)
_ZERO_DTYPES = (*READABLE, "uint8", "int32")


@dataclass(frozen=True)
class Blocks:
    """A `BlockScale` whose operand is not yet an argument."""

    term: Term
    strides: Shape
    rows: int
    columns: int
    swizzled: bool = False


@dataclass(frozen=True)
class Side:
    """One operand over (*batch, rows, K). Scales that are constant along K follow the matmul."""

    term: Term
    blocks: Blocks | None
    scales: tuple[Expr[Readings], ...]
    zero: Blocks | None = None
    shift: Blocks | None = None
    # For the left operand of experts: how many consecutive rows read the same row of it.
    repeats: int = 1

    @property
    def all_blocks(self) -> tuple[Blocks, ...]:
        return tuple(filter(None, (self.blocks, self.zero, self.shift)))


@dataclass(frozen=True)
class Matmul:
    """A matmul, with each pair of readings of its operands, the one that absorbs most first."""

    var: relax.Var
    frame: Shape
    k: Size
    accumulator: str
    readings: tuple[tuple[Side, Side], ...]


def read_matmul(graph: Graph, var: relax.Var) -> Matmul | str:
    """The matmul bound to `var`, or why it cannot be described."""
    lhs, rhs = graph.values[var].args
    left, right, result = graph.shape(lhs), graph.shape(rhs), graph.shape(var)
    if left is None or right is None or result is None:
        return "the shape of an operand or of the result is unknown"
    dtypes = (dtype_of(lhs), dtype_of(rhs), dtype_of(var))
    if "None" in dtypes:
        return "the dtype of an operand is unknown"
    accumulator = (
        "int32" if dtypes[2] == "int32" else "float64" if "float64" in dtypes else "float32"
    )
    if dtypes[2] not in (*FLOAT, *FP8, "int32"):
        return f"no backend writes {dtypes[2]}"
    # A vector is a matrix with one row, as either operand's K comes last here.
    rows = left[-2:-1] or (ONE,), right[-1:] if len(right) > 1 else (ONE,)
    k = left[-1]
    if k != right[-2 if len(right) > 1 else 0]:
        return "the operands' inner sizes cannot be proved equal"
    batch = result[: max(len(left), len(right), 2) - 2]
    frame = (*batch, *rows[0], *rows[1])
    if accumulator != "int32" and (routed := _routed_readings(graph, var, frame, k)):
        return Matmul(var, frame, k, accumulator, routed)
    a = _sides(graph, lhs, frame, k, is_left=True)
    b = _sides(graph, rhs, frame, k, is_left=False)
    if accumulator == "int32":
        a, b = ([side for side in sides if side.term.dtype == "int8"] for sides in (a, b))
        a = a or _integer_sides(graph, lhs, frame, k, is_left=True)
        b = b or _integer_sides(graph, rhs, frame, k, is_left=False)
    quantized = _quantized_sides(graph, rhs, frame, k)
    a, b, quantized = (
        [s for s in sides if graph.can_gather([*s.term.bindings, var], var)]
        for sides in (a, b, quantized)
    )
    pairs = [pair for pair in product(a, b) if not _overlap(*pair)]
    # A kernel dequantizes a weight to the dtype in which it reads `a`.
    pairs = [(x, y) for x, y in pairs if not _would_round(x, y, dtypes[1])]
    if not pairs:
        return f"no backend multiplies {dtypes[0]} by {dtypes[1]} into {dtypes[2]}"
    # Scales that the graph itself swizzles can also be read from before that.
    swizzled = (pair for pair in pairs if all(s.blocks and s.blocks.swizzled for s in pair))
    # FP8 kernels take block scales in float32, so an upcast of those is not looked through.
    in_float32 = (pair for pair in pairs if all(map(_has_float32_blocks, pair)))
    first, second = next(swizzled, None) or next(in_float32, pairs[0])
    readings = [(_paired(first, second), _paired(second, first))]
    if first.term.dtype in FLOAT or second.term.dtype in FLOAT:
        wide = (x for x in a if x.term.dtype in FLOAT and not x.blocks)
        fitting = (pair for pair in product(wide, quantized) if not _would_round(*pair, dtypes[1]))
        if weighted := next((pair for pair in fitting if not _overlap(*pair)), None):
            readings = [weighted]
    # The fallbacks leave to TVM the unswizzling of scales, then all casts and scales.
    linear = (pair for pair in pairs if not any(s.blocks and s.blocks.swizzled for s in pair))
    uncast = (pair for pair in pairs if all(map(_is_uncast, pair, dtypes)))
    for pair in filter(None, [next(linear, None), next(uncast, None)]):
        if [side.term for side in pair] != [side.term for side in readings[-1]]:
            readings.append(pair)
    return Matmul(var, frame, k, accumulator, tuple(readings))


def _has_float32_blocks(side: Side) -> bool:
    return side.term.dtype in FP8 and bool(side.blocks and side.blocks.term.dtype == "float32")


def _paired(side: Side, other: Side) -> Side:
    """Block scaling takes a scale for each operand, even where one of them has a single block."""
    if other.blocks and not side.blocks and len(side.term.factors) == 1:
        constants = tuple(scale for scale in side.scales if not scale.operand)
        return Side(side.term, read_blocks(side.term.factors[0]), constants)
    return side


def _would_round(a: Side, b: Side, dtype: str) -> bool:
    """Whether the dtype of `a` is too coarse for a weight that the graph dequantizes to `dtype`."""
    is_exact = not (b.blocks or b.shift) and b.term.origin in range(-128, 129)
    is_exact &= not b.zero and (b.term.origin == 0 or b.term.dtype in NIBBLES)
    return a.term.dtype in HALF and a.term.dtype != dtype and b.term.dtype in CODES and not is_exact


def _overlap(*sides: Side) -> bool:
    """Whether one tensor is both read and absorbed, which a function's body cannot express."""
    sources = {term.source for side in sides for term in (side.term, *side.term.parameters)}
    return any(sources.intersection(side.term.bindings) for side in sides)


def _is_uncast(side: Side, dtype: str) -> bool:
    return side.term.dtype == dtype and not side.term.is_scaled


def as_matrix(term: Term, frame: Shape, k: Size, is_left: bool) -> Term | None:
    """A matmul's operand over (*batch, rows, K)."""

    def change(view: View) -> View | None:
        if len(view.shape) > 1 and not is_left:
            view = view.permute([*range(len(view.shape) - 2), -1, -2])
        return view.broadcast((*frame[:-2], frame[-2 if is_left else -1], k))

    return term.viewed(change)


def _sides(graph: Graph, expr: relax.Expr, frame: Shape, k: Size, is_left: bool) -> list[Side]:
    terms = (as_matrix(x, frame, k, is_left) for x in trace(graph, expr) if x.dtype in READABLE)
    return [side for term in terms if term and (side := _side(graph, term, frame, is_left))]


def _integer_sides(
    graph: Graph, expr: relax.Expr, frame: Shape, k: Size, is_left: bool
) -> list[Side]:
    """Unsigned bytes, or bytes with a zero point that is the same along K."""
    codes = read_codes(graph, expr)
    term = codes and as_matrix(codes, frame, k, is_left)
    side = term and _side(graph, term, frame, is_left)
    return [side] if side and not (side.zero and side.zero.strides[-1] != ZERO) else []


def _quantized_sides(graph: Graph, expr: relax.Expr, frame: Shape, k: Size) -> list[Side]:
    weight = read_weight(graph, expr)
    if not weight or any(term.routes for term in (weight, *weight.parameters)):
        return []
    term = as_matrix(weight, frame, k, is_left=False)
    side = term and _side(graph, term, frame, is_left=False)
    return [side] if side else []


def _routed_readings(
    graph: Graph, var: relax.Var, frame: Shape, k: Size
) -> tuple[tuple[Side, Side], ...]:
    """The matmul as a grouped GEMM, which spares the `take` its copy of a weight for each row."""
    lhs, rhs = graph.values[var].args
    if len(frame) != 3 or frame[1] != ONE:
        return ()
    readings = []
    for into_experts in (True, False):
        weight = read_weight(graph, rhs, into_experts=into_experts, lone_route=True)
        weight = weight and as_matrix(weight, frame, k, is_left=False)
        if not weight or weight.dtype not in (*FLOAT, *CODES) or not is_routed_whole(weight, frame):
            continue
        if not (b := _side(graph, weight, frame, is_left=False)):
            continue
        is_fp8 = weight.dtype in FP8 and not weight.is_shifted
        for traced in trace(graph, lhs):
            term = as_matrix(traced, frame, k, is_left=True)
            rows = term and without_repeats(term)
            if not rows or not (a := _side(graph, rows[0], frame, is_left=True)):
                continue
            is_alike = a.term.dtype == weight.dtype or weight.dtype in CODES
            fits = is_fp8 if a.term.dtype in FP8 else a.term.dtype in FLOAT and is_alike
            if fits and not _would_round(a, b, dtype_of(rhs)) and not _overlap(a, b):
                if graph.can_gather([*a.term.bindings, *weight.bindings, var], var):
                    readings.append((replace(a, repeats=rows[1]), b))
                    break
    return tuple(readings)


def _side(graph: Graph, term: Term, frame: Shape, is_left: bool) -> Side | None:
    def as_result(view: View) -> View:
        """A scale that is constant along K, spread over the other operand's rows instead."""
        axes = (*view.axes[:-1], (Run(frame[-1 if is_left else -2], ZERO),))
        spread = View((*view.shape[:-1], axes[-1][0].size), axes, view.offset)
        return spread if is_left else spread.permute([*range(len(frame) - 2), -1, -2])

    strides = term.view.strides()
    if not strides or not (laid_out := matrix_strides(strides, *term.view.shape[-2:])):
        return None
    # The fast kernels take only aligned rows, which a copy of the slice is likelier to have.
    operand = Operand(0, term.dtype, laid_out, term.view.offset)
    if operand.offset != ZERO and not operand.strides_aligned(16):
        return None
    if term.dtype in NIBBLES and not (laid_out[-1] == ONE and operand.strides_aligned(1)):
        return None
    # A copy of an activation costs less than a launch for each of its outer batch indices.
    if term.source in graph.values and _batch_levels(term.view) > 1:
        return None
    scales = [constant(term.constant)] if term.constant != 1 else []
    blocks = []
    for factor in term.factors:
        flat = factor.view.strides()
        if flat and flat[-1] == ZERO and not term.shift:
            scales.append(load((replace(factor, view=as_result(factor.view)),)))
        else:
            blocks.append(read_blocks(factor))
    if len(blocks) > 1 or not all(blocks) or any(f.dtype not in READABLE for f in term.factors):
        return None
    given = term.zero, term.shift
    zero, shift = (read_blocks(x) if x and x.dtype in _ZERO_DTYPES else None for x in given)
    if (bool(zero), bool(shift)) != tuple(map(bool, given)):
        return None
    return Side(term, blocks[0] if blocks else None, tuple(scales), zero, shift)


def matrix_strides(strides: Shape, rows: Size, k: Size) -> Shape | None:
    """`strides` with a unit stride and a true leading dimension last, if it has them."""
    *batch, row, column = strides
    if k in (ZERO, ONE) or column == ONE:
        leading = (ONE if k == ZERO else k) if rows in (ZERO, ONE) else row
        return None if leading == ZERO else (*batch, leading, ONE)
    if column != ZERO and (row == ONE or rows == ONE):
        return (*batch, ONE, column)
    return None


def _batch_levels(view: View) -> int:
    runs = [run for axis in view.axes[:-2] for run in axis if run.stride != ZERO]
    return len(runs) - sum(o.stride == i.size * i.stride for o, i in pairwise(runs))


def read_blocks(factor: Term) -> Blocks | None:
    """A factor over (*batch, rows, K) as one value for each block, if it has that form."""
    *batch_axes, rows, columns = factor.view.axes
    batch = View(factor.view.shape[:-2], tuple(batch_axes)).strides()
    if batch is None:
        return None
    if rows[-2:] == _SWIZZLED_ROWS and (k := factor.view.shape[-1].static):
        tiles = Size(-(-k // 128))
        runs = [Run(tiles, _TILE_BYTES), Run(Size(min(k // 32, 4)), ONE), Run(Size(32), ZERO)]
        if columns == tuple(run for run in runs if run.size != ONE):
            if [run.stride for run in rows[:-2]] in ([], [tiles * _TILE_BYTES]):
                return Blocks(factor, (*batch, tiles * _TILE_BYTES, _TILE_BYTES), 1, 32, True)
    along_rows, along_k = _block(rows), _block(columns)
    if not along_rows or not along_k or (along_k[0] == 1 and along_k[1] != ZERO):
        return None
    width = along_k[0] if along_k[1] != ZERO else 128  # Any width does for a constant.
    return Blocks(factor, (*batch, along_rows[1], along_k[1]), along_rows[0], width)


def _block(runs: tuple[Run, ...]) -> tuple[int, Size] | None:
    """How many neighbours along an axis share a value, and the stride from value to value."""
    if len(runs) <= 1:
        return 1, runs[0].stride if runs else ZERO
    if len(runs) == 2 and runs[1].stride == ZERO and runs[1].size.static:
        return runs[1].size.static, runs[0].stride
    return None
