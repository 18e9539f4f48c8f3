"""Scalar functions in CUDA C, which TVM copies into the kernels that call them.

TVM compiles with `--use_fast_math`, which approximates `expf`, `tanhf`, division and the like, and
flushes float32 denormals. That flag changes neither inline PTX nor libdevice's own entry points.
TVM's simplifier cannot see into these functions either.
"""

from typing import Any

from tvm.backend.cuda.op import cuda_func_call

from .values import dtype_of

PREFIX = "relax_blas"
C_TYPES = {
    "bool": "bool",
    "float32": "float",
    "float64": "double",
    **{
        f"{sign}int{bits}": f"{'unsigned' if sign else 'signed'} {name}"
        for sign in ("", "u")
        for bits, name in ((8, "char"), (16, "short"), (32, "int"), (64, "long long"))
    },
}


def call(name: str, dtype: str, body: str, *operands: Any, declarations: str = "") -> Any:
    """Calls the function of `a` and `b` with this body. `name` and the dtypes identify it."""
    dtypes = [dtype_of(operand) for operand in operands]
    symbol = "_".join([PREFIX, name, *dtypes, dtype])
    parameters = ", ".join(f"{C_TYPES[each]} {x}" for each, x in zip(dtypes, "ab", strict=False))
    floats = ", ".join(["float"] * len(operands))
    entry = (
        f'extern "C" __device__ float __nv_{name}f({floats});\n'
        if "__nv_" in body
        else declarations
    )
    source = f"{entry}__device__ inline {C_TYPES[dtype]} {symbol}({parameters}) {{ {body} }}\n"
    return cuda_func_call(symbol, *operands, source_code=source, return_type=dtype)


def _ptx(instruction: str, result: str, *operands: str) -> str:
    slots = ", ".join(f"%{slot}" for slot in range(len(operands) + 1))
    inputs = ", ".join(f'"f"({operand})' for operand in operands)
    return f'asm("{instruction} {slots};" : "=f"({result}) : {inputs});'


def _instruction(instruction: str, operands: str = "a") -> str:
    return f"{_ptx(instruction, 'a', *operands)} return a;"


_NEAR_IDENTITY = ("sin", "tan", "sinh", "tanh", "asin", "atan", "asinh", "atanh", "log1p")


def _near_identity(name: str) -> str:
    """For a function that is `a` near 0, where libdevice would flush a denormal."""
    return f"return fabsf(a) < 1e-20f ? a : __nv_{name}f(a);"


def _unless_tiny(name: str, least: str) -> str:
    """Where an operand or the result `x` may be denormal, it goes through float64."""
    return (
        f"float x = __nv_{name}f(a, b);"
        f"if (fminf(fabsf(b), __float_as_uint(a) << 1 ? {least} : 1) >= 1e-30f) return x;"
        'double c; asm("cvt.f64.f32 %0, %1;" : "=d"(c) : "f"(a));'
        'double d; asm("cvt.f64.f32 %0, %1;" : "=d"(d) : "f"(b));'
        f'asm("cvt.rn.f32.f64 %0, %1;" : "=f"(x) : "d"({name}(c, d))); return x;'
    )


def holds(relation: str) -> str:
    """Statements that set `holds` to a PTX relation, such as "lt", of the floats `a` and `b`."""
    return f'int holds; asm("set.{relation}.s32.f32 %0, %1, %2;" : "=r"(holds) : "f"(a), "f"(b));'


def _from_sm80(newer: str, older: str) -> str:
    return f"\n#if __CUDA_ARCH__ >= 800\n{newer}\n#else\n{older}\n#endif\n"


def _extreme(name: str, relation: str) -> str:
    older = f"{holds(relation)} return holds || a != a ? a : b;"
    return _from_sm80(_instruction(f"{name}.NaN.f32", "ab"), older)


def _packed(half: str) -> str:
    """The conversion of a pair has four times the throughput of that of one value."""
    return f'unsigned x; asm("cvt.rn.{half}x2.f32 %0, %1, %1;" : "=r"(x) : "f"(a)); return x;'


def to_fp8(x: Any, dtype: str) -> Any:
    """The code of a float32, rounded to nearest and saturating. It needs sm_89."""
    kind = dtype.removeprefix("float8_").removesuffix("fn")
    convert = f'asm("cvt.rn.satfinite.{kind}x2.f32 %0, %1, %1;" : "=h"(x) : "f"(a));'
    return call(f"cast_{kind}", "uint8", f"unsigned short x; {convert} return x;", x)


# From float32 to the bits of each half-precision type, and from those of float16 back.
TO_HALF = {
    "float16": _from_sm80(
        _packed("f16"),
        'unsigned short x; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(x) : "f"(a)); return x;',
    ),
    "bfloat16": _from_sm80(
        _packed("bf16"),
        "unsigned x = __float_as_uint(a);"
        "return a != a ? 0x7fff : (x + 0x7fff + (x >> 16 & 1)) >> 16;",
    ),
}
FROM_FLOAT16 = 'float x; asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(a)); return x;'
FLOAT32 = {
    "abs": _instruction("abs.f32"),
    "negative": _instruction("neg.f32"),
    "ceil": _instruction("cvt.rpi.f32.f32"),
    "floor": _instruction("cvt.rmi.f32.f32"),
    "sqrt": _instruction("sqrt.rn.f32"),
    "rsqrt": _instruction("rsqrt.approx.f32"),
    "add": _instruction("add.f32", "ab"),
    "multiply": _instruction("mul.f32", "ab"),
    "subtract": _instruction("sub.f32", "ab"),
    "divide": _instruction("div.rn.f32", "ab"),
    # Within 2 ulp over the whole range. Fast math's gives 0 for a divisor above 2^126.
    "divide_coarsely": _instruction("div.full.f32", "ab"),
    "maximum": _extreme("max", "gt"),
    "minimum": _extreme("min", "lt"),
    # libdevice flushes denormals here too, so they are scaled into the normal range.
    "exp": (
        "bool tiny = a < -87.0f; a = __nv_expf(tiny ? 0.5f * a : a);"
        f"{_ptx('mul.f32', 'a', 'a', 'tiny ? a : 1.0f')} return a;"
    ),
    "exp_coarsely": f"a *= 1.44269504f; {_instruction('ex2.approx.f32')}",
    "log": (
        f"bool tiny = fabsf(a) < 1e-37f; {_ptx('mul.f32', 'a', 'a', 'tiny ? 16777216.0f : 1.0f')}"
        "return __nv_logf(a) - (tiny ? 16.635532f : 0.0f);"
    ),
    **{name: f"return __nv_{name}f(a);" for name in ("cos", "cosh", "acos", "acosh")},
    **{name: _near_identity(name) for name in _NEAR_IDENTITY},
    "exp2": _instruction("ex2.approx.f32"),
    "pow": _unless_tiny("pow", "fminf(fabsf(a), fabsf(x))"),
    "fmod": _unless_tiny("fmod", "fabsf(a)"),
}
UPCAST = 'double wide; asm("cvt.f64.f32 %0, %1;" : "=d"(wide) : "f"(a)); return wide;'
DOWNCAST = 'float narrow; asm("cvt.rn.f32.f64 %0, %1;" : "=f"(narrow) : "d"(a)); return narrow;'
