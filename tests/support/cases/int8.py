"""Products of 8-bit integers with their epilogues. The sums are exact."""

import numpy as np

from relax_blas import ops
from support.cases.case import Case
from support.values import Value, op, rounding

BF16 = "bfloat16"
GENERATED = ("cblas", "cutlass")


def integers(g, shape, dtype, constant=False):
    limits = np.iinfo(dtype)
    values = g.random.integers(limits.min, limits.max + 1, g.concrete(shape))
    return g.given(values.astype(dtype), shape, constant)


def centered(g, shape, dtype, zero_shape, constant=False):
    codes, zero = (integers(g, x, dtype, constant).astype("int32") for x in (shape, zero_shape))
    return codes - zero


def sums(g, x, n, k):
    return x.matmul(g.operand([k, n], "int8", True), "int32")


def scaled(g, x, rows, n, k):
    return sums(g, x, n, k).astype("float32") * rows * g.scale([n]) * 2.0**-17


def gated(g, n=200, k=528):
    x, rows = g.tensor(["m", k], "int8"), g.scale(["m", 1])
    gate, up = (scaled(g, x, rows, n, k) for _ in "gu")
    return (gate.activate("silu") * up).astype(BF16)


def parallel(g, k=272):
    x, rows = g.tensor(["m", k], "int8"), g.scale(["m", 1])
    return tuple(scaled(g, x, rows, n, k).astype(BF16) for n in (136, 72, 72))


def with_zero_points(g, n, k):
    b = centered(g, [k, n], "int8", [n], True)  # Drawn first, to be the same for every M.
    return centered(g, ["m", k], "uint8", ["m", 1]).matmul(b, "int32")


def zero_points(g, n=200, k=528):
    y = with_zero_points(g, n, k).astype("float32") * g.scale(["m", 1]) * g.scale([n])
    return (y + g.tensor([n], spread=1e4)).activate("relu").astype(BF16)


def exact_sums(g, n=138, k=2064):
    """They are beyond what float32 holds."""
    y = with_zero_points(g, n, k)
    assert g.sizes["m"] == 1 or np.abs(y.exact).max() > 2**24
    return y


def requantized(g, dtype, n=136, k=272):
    y, scale = sums(g, g.tensor(["m", k], "int8"), n, k), g.scale([n])
    levels = op.round(op.multiply(y.astype("float32").expr, (scale := scale * 2.0**-10).expr))
    low, high, zero = np.iinfo(dtype).min, np.iinfo(dtype).max, g.constant(3, "float32")
    exact = np.rint(y.exact.astype("float32") * scale.exact.astype("float32")) + 3
    codes = op.astype(op.clip(op.add(levels, zero.expr), low, high), dtype)
    return Value(g, codes, exact.clip(low, high))


def builder(g, n=48, k=64):
    a, b = g.tensor(["m", k], "int8"), g.tensor([n, k], "int8")
    a_scale, b_scale = g.scale(["m", 1]), g.scale([n])
    exact = a.exact @ b.exact.T * a_scale.exact * b_scale.exact
    expr = ops.mm_int8(a.expr, b.expr, a_scale.expr, b_scale.expr)
    return Value(g, expr, exact, 3 * rounding(exact, "float32"))


def _case(build, *fused, on=GENERATED):
    return Case(build, GENERATED, dict.fromkeys(on, fused), [{"m": m} for m in (70, 1, 129)])


INT8_CASES = {
    "mm_int8": _case(builder, "scale", "cast"),
    "gated": _case(gated, "scale", "silu", "gate"),
    "parallel": _case(parallel, "scale", "cast", "shared_input"),
    "zero points": _case(
        zero_points, *["zero_point"] * 2, "scale", "bias", "relu", "cast", on=["cutlass"]
    ),
    "into int8": _case(lambda g: requantized(g, "int8"), on=()),
    "into uint8": _case(lambda g: requantized(g, "uint8"), on=()),
}
