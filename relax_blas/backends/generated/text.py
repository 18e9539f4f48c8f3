"""Pieces of the C++ that configures a kernel."""

from collections.abc import Mapping

# The members of `Element`, without their "k".
ELEMENTS = {
    "float16": "F16",
    "bfloat16": "BF16",
    "float32": "F32",
    "float8_e4m3fn": "E4M3",
    "float8_e5m2": "E5M2",
}
# With those that only quantized tensors, their scales and their zero points have.
ALL_ELEMENTS = ELEMENTS | {
    "float8_e8m0fnu": "E8M0",
    "int8": "I8",
    "uint8": "U8",
    "int32": "I32",
    "uint4": "U4",
    "int4": "I4",
    "float4_e2m1fn": "E2M1",
}


def literal(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


def constant_members(constants: Mapping[str, object]) -> str:
    lines = (f"  static constexpr auto {name} = {literal(x)};" for name, x in constants.items())
    return "\n".join(lines)
