"""Single operators on hard values, with numpy's results."""

import math

import ml_dtypes
import numpy as np
import tvm
from tvm import relax, tirx
from tvm.relax import op

from support.operators import Operators

NAN, INF = math.nan, math.inf
LLVM = tvm.target.Target("llvm")


def extremes(dtype):
    limits = ml_dtypes.finfo(dtype)
    ends = [float(x) for x in (limits.max, limits.smallest_normal, limits.smallest_subnormal)]
    sizes = [0, 1e-4, 0.1, 0.999, 1, 1.001, 2.5, 3, 17, 88, 95, 12345, INF, *ends]
    return np.array([NAN, *sizes, *(-x for x in sizes)]).astype(dtype)


def pairs(values):
    return np.repeat(values, len(values)), np.tile(values, len(values))


def identities(dtype):
    """What holds for real numbers, and not for floats."""
    g = Operators()
    a, b = pairs(np.array([NAN, INF, -INF, 0, 1, -2.5, 4096], dtype))
    x, y, zero = g.input(a), g.input(b), relax.const(0, dtype)
    for name in ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal"):
        ours, numpys = getattr(op, name), getattr(np, name)
        g.expect(f"{name} itself", ours(x, x), numpys(a, a))
        bools = ours(op.isnan(x), op.isnan(y))
        g.expect(f"{name} of bools", bools, numpys(np.isnan(a), np.isnan(b)))
        g.expect(f"not {name}", op.logical_not(ours(x, y)), ~numpys(a, b))
    g.expect("either way", op.logical_or(op.less(x, y), op.less_equal(y, x)), (a < b) | (b <= a))
    for name in ("isfinite", "isinf", "isnan"):
        g.expect(name, getattr(op, name)(x), getattr(np, name)(a))
    g.expect("to bool", op.astype(x, "bool"), a != 0)
    g.expect("x - x", x - x, a - a)
    g.expect("x / x", x / x, a / a)
    g.expect("x * 0", x * zero, a * 0)
    g.expect("0 / x", zero / x, 0 / a)
    g.expect("x / 0", x / zero, a / 0)
    g.expect("x * zeros", op.expand_dims(x, 0) * op.zeros([64, 49], dtype), np.tile(a * 0, (64, 1)))
    g.expect("(x + y) - y", op.isnan((x + y) - y), np.isnan((a + b) - b))
    g.expect("(x - y) + y", op.isnan((x - y) + y), np.isnan((a - b) + b))
    g.expect("x + -x", x + op.negative(x), a + -a)
    g.expect("relu", op.nn.relu(x), np.maximum(a, 0))
    g.expect("maximum", op.maximum(x, y), np.maximum(a, b))
    g.expect("minimum", op.minimum(x, y), np.minimum(a, b))
    g.expect("clip", op.clip(x, -1, 0.5), np.clip(a, -1, 0.5))
    return g


def functions(dtype):
    g = Operators()
    values = extremes(dtype)
    x, a = g.input(values), values.astype("float64")
    ulps = 1 if values.itemsize == 2 else 3
    names = "exp log sqrt tanh sin cos tan sinh cosh asin acos atan asinh acosh atanh floor ceil"
    for name in names.split():
        exact = getattr(np, f"arc{name[1:]}" if name[0] == "a" else name)(a)
        g.expect(name, getattr(op, name)(x), exact, ulps)
    g.expect("rsqrt", op.rsqrt(x), 1 / np.sqrt(a), ulps)
    g.expect("log of abs", op.log(op.abs(op.negative(x))), np.log(abs(a)), ulps)
    g.expect("sign", op.sign(x), np.nan_to_num(np.sign(a)))

    moderate = np.array([NAN, INF, *np.linspace(-8, 8, 65)]).astype(dtype)
    x, a = g.input(moderate), moderate.astype("float64")
    g.expect("sigmoid", op.sigmoid(x), 1 / (1 + np.exp(-a)), ulps)
    g.expect("silu", op.nn.silu(x), a / (1 + np.exp(-a)), ulps)
    g.expect("softplus", op.nn.softplus(x), np.logaddexp(a, 0), ulps)
    g.expect("selu", op.isnan(op.nn.selu(x)), np.isnan(a))
    g.expect("log_add_exp", op.log_add_exp(x, x), a + math.log(2), 8 * ulps)

    left, right = pairs(values)
    x, y, a, b = g.input(left), g.input(right), left.astype("float64"), right.astype("float64")
    g.expect("divide", x / y, a / b, 0 if values.itemsize > 2 else 1)
    g.expect("power", op.power(x, y), a**b, ulps)
    if dtype == "float32":
        g.expect("a denormal factor", op.isnan(op.abs(x) * y), np.isnan(a * b))
    g.expect("cube", op.power(x, relax.const(3, dtype)), a**3, ulps)
    g.expect("mod", op.mod(x, y), np.fmod(a, b))
    left, right = pairs(np.array([NAN, INF, 0, 0.1, -0.1, 1, -1, 7.5, -3]).astype(dtype))
    x, y, a, b = g.input(left), g.input(right), left.astype("float64"), right.astype("float64")
    g.expect("floor_mod", op.floor_mod(x, y), a % b, 1)
    g.expect("floor_divide", op.floor_divide(x, y), a // b)
    return g


def drawn_functions(dtype):
    """Any bits, and the ranges in which a result becomes 0, 1, a denormal or infinite."""
    g, rng, limits = Operators(), np.random.default_rng(0), np.finfo(dtype)
    reach = 2 - math.log(limits.smallest_subnormal)
    ranges = (rng.uniform(-end, end, 20_000).astype(dtype) for end in (0.1, 2, 20, reach))
    values = np.concatenate([np.frombuffer(rng.bytes(160_000), dtype), *ranges, extremes(dtype)])
    x, a = g.input(values), values.astype("longdouble")
    g.expect("exp", op.exp(x), np.exp(a), 1)
    g.expect("log", op.log(x), np.log(a), 2)
    g.expect("tanh", op.tanh(x), np.tanh(a), 3)
    g.expect("erf", op.erf(x), list(map(math.erf, values)), 2)
    g.expect("softplus", op.nn.softplus(x, threshold=80.0), np.logaddexp(a, 0), 3)
    for name in ("sin", "cos"):
        wave, exact = getattr(op, name), getattr(np, name)(a)
        g.expect(name, wave(x), exact, 1)
        g.expect(f"wide {name}", wave(op.astype(x, "float64")), exact, 1)
        g.expect(f"narrowed {name}", op.astype(wave(op.astype(x, "float64")), dtype), exact, 1)
    zero = g.input(np.array([-0.0], dtype))
    for name in ("tanh", "erf", "sin"):
        g.expect(f"the sign of {name}", relax.const(1, dtype) / getattr(op, name)(zero), [-INF])
    for value in (-INF, -200, 0, 0.5, 200, INF, NAN):
        literal = relax.const(value, dtype)
        for name in ("exp", "log", "tanh"):
            exact = getattr(np, name)([value])
            g.expect(f"{name} of {value}", getattr(op, name)(literal) + zero, exact, 3)
    return g


def casts():
    g = Operators()
    a = np.array([257, 259, 2049, 1 / 3, 65520, 3.4e38, -1e-3, 0, INF, NAN], "float32")
    a = np.append(a, np.array([0x7FFFFFFF], "uint32").view("float32"))
    x = g.input(a)
    for dtype in ("bfloat16", "float16"):
        rounded = a.astype(dtype)
        for wide in ("float32", "float64"):
            g.expect(f"{dtype} to {wide}", op.astype(op.astype(x, dtype), wide), rounded)
        half = g.input(rounded)
        g.expect(f"{dtype} product", op.astype(half * half, "float32"), rounded * rounded)
        whole = np.array([257, -2051, 7], "int64")
        there = op.astype(g.input(whole), dtype)
        g.expect(f"int64 through {dtype}", op.astype(there, "int64"), whole.astype(dtype))
    for dtype in ("float8_e4m3fn", "float8_e5m2"):
        limit = float(ml_dtypes.finfo(dtype).max)
        back = op.astype(op.astype(x, dtype), "float32")
        g.expect(dtype, back, np.clip(a, -limit, limit).astype(dtype))
    codes = np.arange(256, dtype="uint8").view("float8_e4m3fn")
    g.expect("constant codes", op.astype(relax.const(codes, codes.dtype.name), "float32"), codes)
    wide = np.array([1 + 2**-30, 1e-40, 1e300])
    back = op.astype(op.astype(g.input(wide), "float32"), "float64")
    g.expect("float32", back, wide.astype("float32"))
    beyond = np.array([-1.5, 300, 40000], "float32")
    for dtype in ("uint8", "int8", "int16"):
        g.expect(f"to {dtype}", op.astype(g.input(beyond), dtype), beyond.astype("int64"))
    return g


def integers(dtypes):
    g = Operators()
    for dtype in dtypes:
        limits = np.iinfo(dtype)
        ends = [limits.min, limits.max, limits.max // 2 + 1, 0, 1, 7, limits.bits]
        a, b = pairs(np.array([*ends, *([-1, -7] if limits.min else [])], dtype))
        x, y, one = g.input(a), g.input(b), relax.const(1, dtype)
        wrapped = {
            "add": (x + y, a + b),
            "subtract": (x - y, a - b),
            "multiply": (x * y, a * b),
            "negative": (op.negative(x), -a),
            "abs": (op.abs(x), abs(a)),
            "not": (op.bitwise_not(x), ~a),
            "left_shift": (op.left_shift(x, y), a << b),
            "right_shift": (op.right_shift(x, y), a >> b),
        }
        for name, (expr, value) in wrapped.items():
            g.expect(f"{dtype} {name}", op.astype(expr, "int64"), value)
        g.expect(f"{dtype} successor", op.greater(x + one, x), a + 1 > a)
        g.expect(f"{dtype} sum", op.astype(op.sum(x), "int64"), a.sum(dtype=dtype))
        negative = op.less(op.astype(x, "int8"), relax.const(0, "int8"))
        g.expect(f"{dtype} narrowed", negative, a.astype("int8") < 0)
        three = relax.const(3, dtype)
        g.expect(
            f"{dtype} thirds", op.floor_divide(x, three) + op.floor_mod(x, three), a // 3 + a % 3
        )
        c = np.where(b == 0, 3, b)
        z = g.input(c)
        g.expect(f"{dtype} floor_divide", op.floor_divide(x, z), a // c)
        g.expect(f"{dtype} floor_mod", op.floor_mod(x, z), a % c)
    return g


def extrema():
    g = Operators()
    rows = [[-INF] * 4, [INF] * 4, [1, NAN, INF, NAN], [2, 5, 5, 2], [-0.0, 0, -0.0, 0]]
    long = np.tile(np.array(rows), 150)
    whole = np.array([[-128] * 3, [127] * 3, [1, 9, 9]])
    arrays = [long.astype(dtype) for dtype in ("float32", "bfloat16")]
    arrays += [whole.astype("int8"), np.array([[-(2**63)] * 2, [2**63 - 1] * 2])]
    for a in arrays:
        x, exact = g.input(a), a.astype("float64") if a.dtype.name == "bfloat16" else a
        for name in ("max", "min", "argmax", "argmin"):
            for axis, keep in [(1, False), (0, True), (None, False)][: a.itemsize // 2 + 1]:
                value = getattr(np, name)(exact, axis, keepdims=keep)
                g.expect(f"{a.dtype} {name} {axis}", getattr(op, name)(x, axis, keep), value)
    wide = np.random.default_rng(0).integers(-99, 99, (3, 5003)).astype("float32")
    wide[0, -1], wide[1, -2:] = 100, -100
    for name in ("argmax", "argmin"):
        g.expect(
            f"{name} of long rows", getattr(op, name)(g.input(wide), 1), getattr(wide, name)(1)
        )
    scalar, empty = g.input(np.array(3, "float32")), g.input(np.zeros((2, 0), "float32"))
    for name, value in {"sum": 3, "mean": 3, "max": 3, "argmax": 0, "variance": 0}.items():
        g.expect(f"{name} of a scalar", getattr(op, name)(scalar), value)
    for name, value in {"sum": 0, "prod": 1, "mean": NAN, "max": -INF, "min": INF}.items():
        g.expect(f"{name} of nothing", getattr(op, name)(empty, 1), [value] * 2)
    return g


def sums():
    g = Operators()
    a = np.random.default_rng(0).uniform(1, 2, (2, 1 << 20)).astype("float32")
    exact, length = a.astype("float64"), tirx.Var("length", "int64")
    for kind, x in {"static": g.input(a), "symbolic": g.input(a, [2, length])}.items():
        g.expect(f"{kind} sum", op.sum(x, 1, keepdims=True), exact.sum(1, keepdims=True), 1)
        g.expect(f"{kind} mean", op.mean(x), exact.mean(), 1)
        g.expect(f"{kind} variance", op.variance(x, 1), exact.var(1), 1)
        g.expect(f"{kind} cumsum", op.cumsum(x, 1), exact.cumsum(1), 16)
    g.expect("std", op.std(x), exact.std(), 1)
    g.expect("ones", op.mean(op.ones([20_000_000], "float32") * op.max(op.sign(x))), 1)
    for dtype in ("float16", "bfloat16"):
        ones = g.input(np.ones((3, 4096), dtype))
        g.expect(f"{dtype} sum", op.sum(ones, 1), [4096] * 3)
        g.expect(f"{dtype} cumsum", op.cumsum(ones, 1), np.ones((3, 4096)).cumsum(1))
    short = g.input(a[:, :64].copy())
    centred = op.sum(op.square(short - op.mean(short, 1, keepdims=True)), 1)
    g.expect("after a broadcast", centred, exact[:, :64].var(1) * 64, 16)
    offset = short - op.mean(short, 1, keepdims=True)
    g.expect(
        "after two",
        op.sum(offset * op.abs(short) + short, 1),
        (exact[:, :64].var(1) + exact[:, :64].mean(1)) * 64,
        16,
    )
    g.expect("of no tensor", op.sum(op.arange(0, length, 1, "int64")), np.arange(1 << 20).sum())
    nothing = g.input(np.zeros((3, 0), "float32"), [3, tirx.Var("none", "int64")])
    g.expect("sum of nothing", op.sum(nothing, 1), [0] * 3)
    g.expect("product of nothing", op.prod(nothing, 1), [1] * 3)
    g.expect("mean of nothing", op.mean(nothing, 1), [NAN] * 3)
    return g


TABLE = np.arange(12, dtype="float32").reshape(4, 3)
READS = {
    "take": (lambda x, i: op.take(x, i, 0), lambda i: TABLE[i]),
    "gather_elements": (
        lambda x, i: op.gather_elements(x, i, 0),
        lambda i: np.take_along_axis(TABLE, i, 0),
    ),
    "gather_nd": (lambda x, i: op.gather_nd(x, op.expand_dims(i, -1)), lambda i: TABLE[i]),
    "index_tensor": (lambda x, i: op.index_tensor(x, [i]), lambda i: TABLE[i]),
}


def reads():
    g, ids = Operators(), np.array([[3, -4, 0], [-1, 1, 2]])
    for name, (ours, numpys) in READS.items():
        g.expect(name, ours(g.input(TABLE), g.input(ids)), numpys(ids))
    g.expect("flat", op.take(g.input(TABLE.ravel()), g.input(ids)), TABLE.take(ids))
    g.expect(
        "clip",
        op.take(g.input(TABLE.ravel()), g.input(ids * 9), mode="clip"),
        TABLE.take(ids * 9, mode="clip"),
    )
    n, m = tirx.Var("n", "int64"), tirx.Var("m", "int64")
    for symbol, size in ((n, 4), (m, 7)):
        g.input(np.zeros(size, "float32"), [symbol])
    g.expect(
        "from a symbol", op.arange(m, m + n, 1, "int64") * relax.const(2, "int64"), [14, 16, 18, 20]
    )
    return g


CASES = {
    "identities-float32": lambda: identities("float32"),
    "identities-bfloat16": lambda: identities("bfloat16"),
    "functions-float32": lambda: functions("float32"),
    "functions-float16": lambda: functions("float16"),
    "functions-bfloat16": lambda: functions("bfloat16"),
    "casts": casts,
    "integers": lambda: integers(["int32", "uint8", "int64"]),
    "extrema": extrema,
    "sums": sums,
    "reads": reads,
}
MORE_CASES = {
    "identities-float16": lambda: identities("float16"),
    "identities-float64": lambda: identities("float64"),
    "functions-float64": lambda: functions("float64"),
    "more-integers": lambda: integers(["int8", "int16", "uint16", "uint32", "uint64"]),
}
EVERY_CASE = CASES | MORE_CASES
