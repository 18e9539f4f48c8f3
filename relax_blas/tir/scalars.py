"""Arithmetic on one element, which gives what IEEE 754 and two's complement say.

TVM's simplifier treats floats as real numbers, and integers as if they never overflowed: it
rewrites `x - x` to 0, `(a + b) - b` to `a`, and `not a < b` to `b <= a`. In a fusion it sees
one operator at a time.
"""

import math
import operator
from dataclasses import dataclass
from typing import Any

from tvm import tirx

from ..descriptions.dtypes import itemsize
from . import cpu_math as cpu
from . import cuda_math as cuda
from .values import any_of, bits_of, compare, const, dtype_of, intrinsic, like, reinterpret, select

# TVM spells these in exponentials or series on llvm, which cancel or overflow.
FROM_LIBM = ("sinh", "cosh", "tan", "asin", "acos", "atan", "asinh", "acosh", "atanh")

# Each relation in C and in PTX.
RELATIONS = {
    "equal": ("==", "eq"),
    "not_equal": ("!=", "neu"),
    "less": ("<", "lt"),
    "less_equal": ("<=", "le"),
    "greater": (">", "gt"),
    "greater_equal": (">=", "ge"),
}
_WRAPPING = {"+": operator.add, "-": operator.sub, "*": operator.mul}


def _opaque(x: Any) -> Any:
    """The same float, in a form that the simplifier does not recognize."""
    return reinterpret(bits_of(x), dtype_of(x))


def _modulo_2_64(symbol: str, a: Any, b: Any) -> Any:
    """Arithmetic on uint64, in halves of 32 bits."""
    width, mask = like(a, 32), like(a, 2**32 - 1)
    a_low, a_high, b_low, b_high = a & mask, a >> width, b & mask, b >> width
    if symbol == "*":
        low, high = a_low * b_low, ((a_low * b_high) & mask) + ((a_high * b_low) & mask)
    elif symbol == "+":
        low, high = a_low + b_low, a_high + b_high
    else:
        low, high = a_low + (b_low ^ mask) + like(a, 1), a_high + (b_high ^ mask)
    return ((high + (low >> width)) << width) | (low & mask)


@dataclass(frozen=True)
class Scalars:
    """Scalar operations for a kind of target. Floats are float32 or float64.

    Without `precise`, a GPU may approximate float32 to what a half-precision result needs.
    """

    kind: str
    precise: bool = True
    # A constant of a GPU's module. The host computes it, unless a pipeline folds no constants.
    is_folded: bool = False

    @property
    def is_vectorized(self) -> bool:
        return self.kind == "llvm" and not self.is_folded

    def _is_fast_math(self, x: Any) -> bool:
        return self.kind == "cuda" and dtype_of(x) == "float32"

    def _float32(self, name: str, *operands: Any) -> Any:
        return cuda.call(name, "float32", cuda.FLOAT32[name], *operands)

    def function(self, name: str, *operands: Any) -> Any:
        """A function of C's math library, such as "exp" or "pow"."""
        dtype = dtype_of(operands[0])
        if self._is_fast_math(operands[0]) and (self.precise or name not in ("exp", "tanh")):
            if name in cuda.FLOAT32:
                return self._float32(name, *operands)
            wide = (self.cast(operand, "float64") for operand in operands)
            return self.cast(tirx.call_pure_extern("float64", name, *wide), dtype)
        if self.is_vectorized and name in cpu.FUNCTIONS:
            return cpu.call(name, *operands)
        if self.kind == "llvm" and name in (*FROM_LIBM, "tanh", "log1p", "fmod"):
            return tirx.call_pure_extern(dtype, name + "f" * (dtype == "float32"), *operands)
        return intrinsic(name, *operands)

    def exp(self, x: Any) -> Any:
        """Keeps denormal results even without `precise`, since bfloat16 can hold them."""
        is_coarse = self._is_fast_math(x) and not self.precise
        return self._float32("exp_coarsely", x) if is_coarse else self.function("exp", x)

    def erf(self, x: Any) -> Any:
        """CUDA's own is precise, even with fast math."""
        return cpu.call("erf", x) if self.is_vectorized else intrinsic("erf", x)

    def _times_sigmoid(self, factor: Any, x: Any) -> Any:
        return self.divide(factor, like(x, 1) + self.function("exp", -x))

    def sigmoid(self, x: Any) -> Any:
        return self._times_sigmoid(like(x, 1), x)

    def silu(self, x: Any) -> Any:
        return self._times_sigmoid(x, x)

    def relu(self, x: Any) -> Any:
        return self.extreme("maximum", x, like(x, 0))

    def gelu(self, x: Any) -> Any:
        return x * (like(x, 0.5) + like(x, 0.5) * self.erf(x * like(x, math.sqrt(0.5))))

    def gelu_tanh(self, x: Any) -> Any:
        # 1 + tanh(u) = 2 sigmoid(2u), which does not cancel.
        cubic = x * (like(x, 1) + like(x, 0.044715) * x * x)
        return self._times_sigmoid(x, like(x, math.sqrt(8 / math.pi)) * cubic)

    def negative(self, x: Any) -> Any:
        return self._float32("negative", x) if self._is_fast_math(x) else -x

    def add(self, a: Any, b: Any) -> Any:
        return self._float32("add", a, b) if self._is_fast_math(a) else a + b

    def multiply(self, a: Any, b: Any) -> Any:
        if self._is_fast_math(a):
            return self._float32("multiply", a, b)
        if self.kind == "cuda":
            return cuda.call("multiply", "float64", "return a * b;", a, b)
        return _opaque(a) * _opaque(b)

    def subtract(self, a: Any, b: Any) -> Any:
        return self._float32("subtract", a, b) if self._is_fast_math(a) else a + -b

    def divide(self, a: Any, b: Any) -> Any:
        if self._is_fast_math(a):
            return self._float32("divide" if self.precise else "divide_coarsely", a, b)
        if self.kind == "cuda":
            return cuda.call("divide", "float64", "return a / b;", a, b)
        return _opaque(a) / _opaque(b)

    def extreme(self, name: str, a: Any, b: Any) -> Any:
        """The "maximum" or "minimum", which is NaN if either operand is."""
        if self._is_fast_math(a):
            return self._float32(name, a, b)
        wins = self.compare("greater" if name == "maximum" else "less", a, b)
        if self.is_vectorized:
            # LLVM makes a masked store of a choice that keeps an accumulator, which is slow on AMD.
            return select(intrinsic("isnan", a), like(a, math.nan), select(wins, a, b))
        return select(any_of(wins, intrinsic("isnan", a)), a, b)

    def compare(self, name: str, a: Any, b: Any) -> Any:
        in_c, in_ptx = RELATIONS[name]
        if self._is_fast_math(a):
            return cuda.call(name, "bool", f"{cuda.holds(in_ptx)} return holds;", a, b)
        if self.kind == "cuda":
            return cuda.call(name, "bool", f"return a {in_c} b;", a, b)
        result = compare(name, _opaque(a), b)
        if name == "not_equal":  # On llvm, != is false for NaN.
            return any_of(result, intrinsic("isnan", a), intrinsic("isnan", b))
        return result

    def wrapping(self, symbol: str, a: Any, b: Any) -> Any:
        """An integer sum, difference or product, modulo the range of the dtype."""
        dtype = dtype_of(a)
        if self.kind == "cuda":
            # Narrower types would be promoted to int, whose overflow is undefined.
            unsigned = cuda.C_TYPES["uint64" if itemsize(dtype) == 8 else "uint32"]
            body = f"return ({unsigned})a {symbol} b;"
            return cuda.call(_WRAPPING[symbol].__name__, dtype, body, a, b)
        # TVM promises LLVM that nothing overflows, signed or unsigned. So nothing here does.
        if itemsize(dtype) == 8:
            return _modulo_2_64(symbol, a.astype("uint64"), b.astype("uint64")).astype(dtype)
        wide = "uint64" if (symbol, dtype) == ("*", "uint32") else "int64"
        return _WRAPPING[symbol](a.astype(wide), b.astype(wide)).astype(dtype)

    def to_half(self, x: Any, dtype: str) -> Any:
        """The bits of a float32 that is rounded to half precision, as a uint16.

        TVM's own half types are unreliable: on llvm it never rounds a bfloat16 inside a kernel.
        """
        if self.kind == "cuda":
            return cuda.call(f"to_{dtype}", "uint16", cuda.TO_HALF[dtype], x)
        if dtype == "float16":
            return reinterpret(x.astype(dtype), "uint16")
        bits = reinterpret(x, "uint32")
        upper = bits >> like(bits, 16)
        carry = (bits & like(bits, 0xFFFF)) + like(bits, 0x7FFF) + (upper & like(bits, 1))
        even = upper + (carry >> like(bits, 16))
        return select(intrinsic("isnan", x), const(0x7FC0, "uint16"), even.astype("uint16"))

    def from_half(self, bits: Any, dtype: str) -> Any:
        if dtype == "bfloat16":
            return reinterpret(bits.astype("uint32") << const(16, "uint32"), "float32")
        if self.kind == "cuda":
            return cuda.call("from_float16", "float32", cuda.FROM_FLOAT16, bits)
        return reinterpret(bits, dtype).astype("float32")

    def rounded(self, x: Any, dtype: str) -> Any:
        """`x` rounded to a narrower float, and still of its own dtype."""
        if self.kind != "llvm" or dtype != "bfloat16":
            return x.astype(dtype).astype(dtype_of(x))
        return self.from_half(self.to_half(x.astype("float32"), dtype), dtype).astype(dtype_of(x))

    def cast(self, x: Any, dtype: str) -> Any:
        """Between float32 and float64, or from one integer type to another."""
        if self.kind != "cuda" or dtype_of(x) == dtype:
            return x.astype(dtype)
        body = {"float64": cuda.UPCAST, "float32": cuda.DOWNCAST}.get(dtype, "return a;")
        return cuda.call("cast", dtype, body, x)
