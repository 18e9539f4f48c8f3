"""Scalar functions in CUDA C, which TVM copies into the kernels that call them.

TVM compiles with `--use_fast_math`, which approximates `expf`, `tanhf`, division and the like, and
flushes float32 denormals. That flag changes neither inline PTX nor libdevice's own entry points.
TVM's simplifier cannot see into these functions either.
"""

from typing import Any

from tvm.backend.cuda.op import cuda_func_call

from .values import dtype_of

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


def call(name: str, dtype: str, body: str, *operands: Any) -> Any:
    """Calls the function of `a` and `b` with this body. `name` and the dtypes identify it."""
    dtypes = [dtype_of(operand) for operand in operands]
    symbol = "_".join(["relax_blas", name, *dtypes, dtype])
    parameters = ", ".join(f"{C_TYPES[each]} {x}" for each, x in zip(dtypes, "ab", strict=False))
    entry = f'extern "C" __device__ float __nv_{name}f(float);\n' if "__nv_" in body else ""
    source = f"{entry}__device__ inline {C_TYPES[dtype]} {symbol}({parameters}) {{ {body} }}\n"
    return cuda_func_call(symbol, *operands, source_code=source, return_type=dtype)


def _ptx(instruction: str, result: str, *operands: str) -> str:
    slots = ", ".join(f"%{slot}" for slot in range(len(operands) + 1))
    inputs = ", ".join(f'"f"({operand})' for operand in operands)
    return f'asm("{instruction} {slots};" : "=f"({result}) : {inputs});'


def _instruction(instruction: str, operands: str = "a") -> str:
    return f"{_ptx(instruction, 'a', *operands)} return a;"


def _odd(name: str) -> str:
    return f"return fabsf(a) < 1e-20f ? a : __nv_{name}f(a);"


def holds(relation: str) -> str:
    """Statements that set `holds` to a PTX relation, such as "lt", of the floats `a` and `b`."""
    return f'int holds; asm("set.{relation}.s32.f32 %0, %1, %2;" : "=r"(holds) : "f"(a), "f"(b));'


FLOAT32 = {
    "abs": _instruction("abs.f32"),
    "negative": _instruction("neg.f32"),
    "ceil": _instruction("cvt.rpi.f32.f32"),
    "floor": _instruction("cvt.rmi.f32.f32"),
    "sqrt": _instruction("sqrt.rn.f32"),
    "rsqrt": _instruction("rsqrt.approx.f32"),
    "multiply": _instruction("mul.f32", "ab"),
    "subtract": _instruction("sub.f32", "ab"),
    "divide": _instruction("div.rn.f32", "ab"),
    # Within 2 ulp over the whole range. Fast math's gives 0 for a divisor above 2^126.
    "divide_coarsely": _instruction("div.full.f32", "ab"),
    "maximum": f"{holds('gt')} return holds || a != a ? a : b;",
    "minimum": f"{holds('lt')} return holds || a != a ? a : b;",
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
    "cos": "return __nv_cosf(a);",
    "sin": _odd("sin"),
    "tanh": _odd("tanh"),
}
UPCAST = 'double wide; asm("cvt.f64.f32 %0, %1;" : "=d"(wide) : "f"(a)); return wide;'
DOWNCAST = 'float narrow; asm("cvt.rn.f32.f64 %0, %1;" : "=f"(narrow) : "d"(a)); return narrow;'
