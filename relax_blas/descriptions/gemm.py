"""The description of matmuls with their epilogues.

A `Gemm` is one matrix `a` times one or more matrices `b`, for each index of a batch. Each product
goes through its epilogue, and is then stored or held for the next one's gate. Every tensor is an
`Operand`: an argument of the signature, with the strides at which it is read or written.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from .dtypes import CODES, E8M0, FLOAT, FP8, HALF, NIBBLES, SHORT_NAMES
from .expressions import HELD, INTEGER_ARITHMETIC, Expr
from .operands import Operand
from .signature import Description, Precision
from .sizes import ONE, Size

_SCALING_FEATURES = {"block": "block scales", "mx": "MXFP8", "other": "other block scales"}
WEIGHT_ONLY_FEATURES = ("4-bit weights", "8-bit weights")
ROUTED_FEATURE = "experts"
# Up to here, a GEMM with large weights has a tactic of its own.
FEWEST_ROWS = 4
DEQUANTIZED_ON_EACH_CALL = "the whole weight is dequantized on each call"
# Integer operands that are unsigned or have zero points, and an epilogue that rounds to integers.
INTEGER_FEATURES = ZERO_POINTS, REQUANTIZATION = "zero points", "requantization"
FEATURES = (
    *SHORT_NAMES.values(),
    *_SCALING_FEATURES.values(),
    *WEIGHT_ONLY_FEATURES,
    ROUTED_FEATURE,
    *INTEGER_FEATURES,
)


@dataclass(frozen=True)
class BlockScale:
    """One value for each `rows` x `columns` block of a matrix.

    The operand's last two strides step from block to block. If `swizzled`, they step from tile
    to tile of the 128x4 layout.
    """

    operand: Operand
    rows: int
    columns: int
    swizzled: bool


@dataclass(frozen=True)
class Matrix:
    """A matmul operand whose columns run along K: `a` is M x K and `b` is N x K.

    Its values are `(operand - origin - zero) * scale + shift`. A weight-only quantized `b` may be
    dequantized to the dtype of `a`, which rounds them. In an integer GEMM, the origin or the zero
    point is within the operand's dtype, and is the same along K.

    If `packed`, the operand is in the layout of panels.py, and its strides mean nothing. With
    `reduced_range` it is int8 and within 64 of zero, so that a pair of products fits in int16.
    """

    operand: Operand
    scale: BlockScale | None = None
    zero: BlockScale | None = None
    origin: float = 0
    shift: BlockScale | None = None
    packed: bool = False
    reduced_range: bool = False

    @property
    def blocks(self) -> tuple[BlockScale, ...]:
        return tuple(filter(None, (self.scale, self.zero, self.shift)))

    @property
    def dtype(self) -> str:
        return self.operand.dtype

    @property
    def k_major(self) -> bool:
        return self.operand.strides[-1] == ONE


def is_scale(x: Expr[Operand]) -> bool:
    """Whether this operator of an epilogue scales by a constant, a row or a column."""
    operand = x.other.operand
    is_matrix = operand and operand.varies_by_row and operand.varies_by_column
    return x.op in ("multiply", "divide") and not is_matrix and x.other != HELD


def label(x: Expr[Operand] | None) -> str:
    """What reports call one of an epilogue's `steps`."""
    if x is None:
        return "formula"
    operand = x.other.operand
    if x.op == "add" and operand and operand.varies_by_column:
        return "residual" if operand.varies_by_row or operand.varies_by_batch else "bias"
    if x.op in INTEGER_ARITHMETIC:
        return "bias" if x.op == "add_integers" else "zero_point"
    if x.op in ("max", "min"):
        return "clip"
    return "scale" if is_scale(x) else "gate" if x.other == HELD else x.op


@dataclass(frozen=True)
class Product:
    """`epilogue(a @ b.T)`, written to `output` or, without one, held for the next one's gate."""

    b: Matrix
    n: Size
    epilogue: Expr[Operand]
    output: Operand | None


@dataclass(frozen=True)
class Routing:
    """A grouped GEMM: the batch axis is the experts, and each row uses only its route's expert.

    A route is taken modulo the number of experts. Row `i` reads row `i // repeats` of `a`.
    """

    routes: Operand
    repeats: int


@dataclass(frozen=True)
class Gemm(Description):
    """Products that share the matrix `a`.

    FP8 stores saturate. An output has a unit stride along N. It may be an updated argument that its
    own epilogue reads at the same strides.
    """

    kind = "gemm"

    k: Size
    a: Matrix
    products: tuple[Product, ...]
    accumulator: str
    tf32: bool
    fast_accumulation: bool
    routing: Routing | None = None

    @property
    def row_steps(self) -> tuple[int, ...]:
        steps = super().row_steps
        if self.routing:  # Each expert gets only a share of the rows.
            return tuple(m * max(1, self.batch[0].factor // 4) for m in steps)
        if self._has_large_weights:  # A tile too tall or too few tiles cost it up to a third.
            steps = tuple(sorted((*steps, 128, 192, 512)))
        if self.is_weight_only:
            return (8, *steps)
        return (FEWEST_ROWS, *steps) if self.has_large_halves else steps

    @property
    def has_large_halves(self) -> bool:
        """Whether reading the weights, of f16 or bf16, takes several times as long as a launch."""
        return self.products[0].b.dtype in HALF and self._has_large_weights

    @property
    def _has_large_weights(self) -> bool:
        return self.total_n * self.k.factor >= 12 << 20

    @property
    def total_n(self) -> int:
        """Over all the products, with each symbol as 1."""
        return sum(product.n.factor for product in self.products)

    @property
    def matrices(self) -> tuple[Matrix, ...]:
        return (self.a, *(product.b for product in self.products))

    @property
    def is_fp8(self) -> bool:
        return all(matrix.dtype in FP8 for matrix in self.matrices)

    @property
    def is_weight_only(self) -> bool:
        return self.a.dtype in FLOAT and any(p.b.dtype in CODES for p in self.products)

    @property
    def is_gated(self) -> bool:
        return self.products[0].output is None

    @property
    def scaling(self) -> str | None:
        """How the matrices are scaled along K: "mx", "block" (1x128 by 128x128) or "other"."""
        scales = [matrix.scale for matrix in self.matrices]
        if not any(scales):
            return None
        if all(s and s.swizzled and s.operand.dtype == E8M0 for s in scales):
            return "mx"
        blocks = [
            s and not s.swizzled and s.columns == 128 and s.operand.dtype == "float32"
            for s in scales
        ]
        rows = [s.rows if s and s.operand.varies_by_row else None for s in scales]
        fits = rows[0] in (1, None) and all(count in (128, None) for count in rows[1:])
        return "block" if all(blocks) and fits else "other"

    def epilogue_operators(self) -> Iterator[Expr[Operand]]:
        return (x for product in self.products for x in product.epilogue.nodes if x.args)

    def operands(self) -> Iterator[tuple[Operand, str]]:
        for matrix in self.matrices:
            role = "the left operand" if matrix is self.a else "the right operand"
            yield matrix.operand, role
            for block in matrix.blocks:
                what = "scales" if block is matrix.scale else "zero points"
                yield block.operand, f"{role}'s {what}"
        if self.routing:
            yield self.routing.routes, "the routes"
        yield from ((product.output, "the output") for product in self.products if product.output)
        for x in self.epilogue_operators():
            is_added = x.op == "add" or x.op in INTEGER_ARITHMETIC
            role = "a bias or residual" if is_added else "a scale"
            yield from ((argument.operand, role) for argument in x.args if argument.operand)

    def features(self) -> set[str]:
        needed = {ROUTED_FEATURE} if self.routing else set()
        if self.is_weight_only:
            widths = {WEIGHT_ONLY_FEATURES[p.b.dtype not in NIBBLES] for p in self.products}
            return needed | widths | {SHORT_NAMES[self.a.dtype]}
        if self.accumulator == "int32":
            if any(x.dtype == "uint8" or x.zero or x.origin for x in self.matrices):
                needed.add(ZERO_POINTS)
            if any(product.epilogue.find("round") for product in self.products):
                needed.add(REQUANTIZATION)
        dtypes = (matrix.dtype.removeprefix("u") for matrix in self.matrices)
        needed |= {SHORT_NAMES.get(dtype, dtype) for dtype in dtypes}
        return needed | {_SCALING_FEATURES[self.scaling]} if self.scaling else needed

    def overhead_if_declined(self) -> str | None:
        return DEQUANTIZED_ON_EACH_CALL if self.is_weight_only or self.scaling else None

    def with_precision(self, precision: Precision) -> Gemm:
        tf32 = precision.tf32 and self.a.dtype == self.accumulator == "float32"
        fast = precision.fast_accumulation and self.is_fp8 and not self.scaling
        return replace(self, tf32=tf32, fast_accumulation=fast)

    def __str__(self) -> str:
        n = "+".join(str(product.n) for product in self.products)
        return "x".join([*map(str, self.batch), str(self.m), n, str(self.k)])
