"""Quantized weights and routed rows, as the mainloops of the Hopper and sm80 families take them."""

from __future__ import annotations

from ....descriptions.dtypes import E8M0, HALF, NIBBLES, OCP_FP8, bits
from ....descriptions.gemm import ROUTED_FEATURE, WEIGHT_ONLY_FEATURES, BlockScale, Gemm, Matrix
from ....descriptions.sizes import ONE, Size, ceil_div
from ..text import ALL_ELEMENTS as ELEMENTS

FEATURES = (*WEIGHT_ONLY_FEATURES, ROUTED_FEATURE)
_BLOCK_DTYPES = (*HALF, "float32", "float8_e4m3fn", E8M0, "int8", "uint8", "int32")
# Each has a counter in shared memory.
_MOST_EXPERTS = 2048
_FUNCTION = """\
  static constexpr QuantFormat GetQuantFormat(int index) {{
{cases}    return {{}};
  }}
"""


def check(gemm: Gemm) -> str | None:
    if gemm.routing:
        if gemm.batch[0].factor > _MOST_EXPERTS:
            return f"it takes at most {_MOST_EXPERTS} experts"
        if not gemm.k.multiple_of(128 // bits(gemm.a.dtype)):
            return "a routed row must be a multiple of 16 bytes"
    if not gemm.is_weight_only:
        return None
    b = gemm.products[0].b
    if gemm.a.dtype not in HALF or gemm.a.blocks or gemm.accumulator != "float32":
        return "quantized weights need f16 or bf16 activations"
    if len({_form(product.b) for product in gemm.products}) > 1:
        return "weights that share a launch must be quantized alike"
    is_integer = "int" in b.dtype
    if not is_integer and b.dtype not in (*NIBBLES, *OCP_FP8):
        return f"it cannot dequantize {b.dtype}"
    if b.operand.strides[-1] != ONE or not gemm.k.multiple_of(128 // bits(b.dtype)):
        return "quantized weights must be K-major, in rows that are a multiple of 16 bytes"
    most = (120 if b.dtype in NIBBLES else 256) * is_integer
    if b.origin not in range(-most, most + 1):
        return f"it cannot subtract {b.origin:g} from {b.dtype}"
    for block in b.blocks:
        if block.columns % 16 or block.swizzled:
            return "a quantized weight's groups must be multiples of 16 along K"
        if block.operand.dtype not in _BLOCK_DTYPES:
            return f"it cannot read scales or zero points of {block.operand.dtype}"
    if not all(_is_near(x, p.n, gemm.k) for p in gemm.products for x in p.b.blocks):
        return "a weight's scales and zero points must lie within 4 GiB, at constant strides"
    return None


def _is_near(block: BlockScale, n: Size, k: Size) -> bool:
    """Whether 32 bits hold each offset within one matrix."""
    strides = block.operand.strides[-2:]
    counts = ceil_div(n.factor, block.rows), ceil_div(k.factor, block.columns)
    span = sum(stride.factor * count for stride, count in zip(strides, counts, strict=True))
    return not any(x.symbols for x in strides) and span * bits(block.operand.dtype) < 8 << 32


def constants(gemm: Gemm) -> dict[str, object]:
    found: dict[str, object] = {
        "kElement": f"Element::k{ELEMENTS[gemm.a.dtype]}",
        "kExperts": gemm.batch[0].factor if gemm.routing else 0,
        "kHasInt64Routes": bool(gemm.routing and gemm.routing.routes.dtype == "int64"),
        "kWeightOnly": gemm.is_weight_only,
    }
    if not gemm.is_weight_only:
        return found
    b = gemm.products[0].b
    code, is_packed = f"Element::k{ELEMENTS[b.dtype]}", _is_exact_in(gemm.a.dtype, b)
    return found | {"kCode": code, "kOrigin": int(b.origin), "kPackedMath": is_packed}


def function(gemm: Gemm) -> str:
    if not gemm.is_weight_only:
        return ""
    cases = (
        f"    if (index == {index}) return {{Element::k{ELEMENTS[x[0]]}, {x[1]}, {x[2]}}};\n"
        for index, x in enumerate(_form(gemm.products[0].b)[2])
        if x
    )
    return _FUNCTION.format(cases="".join(cases))


def _form(b: Matrix) -> tuple[str, float, tuple[tuple[str, int, int] | None, ...]]:
    def form(block: BlockScale | None) -> tuple[str, int, int] | None:
        return (block.operand.dtype, block.rows, block.columns) if block else None

    return b.dtype, b.origin, tuple(map(form, (b.scale, b.zero, b.shift)))


def _is_exact_in(dtype: str, b: Matrix) -> bool:
    """Whether dequantizing in this dtype rounds only once."""
    if dtype == "bfloat16" and (b.dtype not in NIBBLES or (b.zero and b.origin)):
        return False
    if b.zero and (b.zero.operand.dtype not in ("int8", "uint8") or "int" not in b.dtype):
        return False
    exact = {dtype, "float8_e4m3fn", E8M0 if dtype == "bfloat16" else dtype}
    return all(block.operand.dtype in exact for block in (b.scale, b.shift) if block)
