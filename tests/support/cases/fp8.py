"""The FP8 and MXFP8 graphs that every backend must get right."""

from functools import partial
from itertools import product as combinations

import ml_dtypes
import numpy as np
from tvm import relax

from relax_blas import ops
from support.cases.case import Case
from support.slices import split
from support.values import E4M3, E5M2, Value, op, product, rounding

GPUS = ("cblas", "cublas", "cutlass")
DYNAMIC_M = [{"m": m} for m in (129, 1, 16, 257)]


def swizzled(linear, padding=0):
    """The 128x4 layout, written out from its definition."""
    *batch, rows, columns = linear.shape
    tiles = -(-columns // 4)
    flat = np.full((*batch, -(-rows // 128) * tiles * 512), padding, np.uint8)
    for row, column in np.ndindex(rows, columns):
        tile, inner = row // 128 * tiles + column // 4, row % 128
        flat[..., tile * 512 + 16 * (inner % 32) + 4 * (inner // 32) + column % 4] = linear[
            ..., row, column
        ]
    return flat


def built(g, expr, a, b, out_dtype, factor=1.0):
    """A builder's result, where `a` and `b` are the dequantized operands."""
    exact, error = product(a, b.swapaxes(-1, -2), fp8=True)
    exact, error = exact * factor, error * factor + 4 * rounding(exact * factor, "float32")
    if "float8" in out_dtype:
        limit = float(ml_dtypes.finfo(out_dtype).max)
        exact = np.clip(exact, -limit, limit)
    return Value(g, expr, exact, error)


def scaled(
    g, mode, batch=(), m="m", n=272, k=384, dtypes=(E4M3, E4M3), out="bfloat16", out_scale=False
):
    a, b = g.tensor([*batch, m, k], dtypes[0]), g.tensor([*batch, n, k], dtypes[1])
    shapes = {
        "tensor": ([], [1]),
        "batch": ([*batch, 1, 1], [*batch, 1, 1]),
        "vector": ([*batch, m, 1], [*batch, n, 1]),
        "column": ([], [*batch, n, 1]),
        "block": ([*batch, m, -(-k // 128)], [*batch, -(-n // 128), -(-k // 128)]),
    }[mode]
    sa, sb = map(g.scale, shapes)
    spread = sa.exact, sb.exact
    if mode == "block":
        spread = (
            sa.exact.repeat(128, -1)[..., :k],
            sb.exact.repeat(128, -1).repeat(128, -2)[..., :n, :k],
        )
    extra = g.given(np.array([80], "float32")) if out_scale else None
    builder = ops.bmm_fp8 if batch else ops.mm_fp8
    expr = builder(a.expr, b.expr, sa.expr, sb.expr, out, extra and extra.expr)
    return built(g, expr, a.exact * spread[0], b.exact * spread[1], out, 80 if extra else 1)


def mx(g, batch=(), m="m", n=96, k=160, dtype=E4M3, out="bfloat16", scale_dtype="uint8"):
    exprs, dequantized = [], []
    for rows in (m, n):
        values = g.tensor([*batch, rows, k], dtype)
        exponents = g.random.integers(121, 133, g.concrete([*batch, rows, k // 32]), np.uint8)
        stored = swizzled(exponents, padding=255)  # NaN, which must not reach the result.
        scales = g.given(stored.view(scale_dtype), constant=rows == n and m != "m")
        if rows == "m":  # The declared length follows the symbolic M.
            length = (g.symbolic([rows])[0] + 127) // 128 * -(-k // 128) * 512
            scales.expr = relax.Var(
                "scales", relax.TensorType([*g.symbolic(batch), length], scale_dtype)
            )
            g.parameters[-1] = scales.expr
        exprs.append((values.expr, scales.expr))
        dequantized.append(values.exact * 2.0 ** (exponents.astype(int) - 127).repeat(32, -1))
    (a, sa), (b, sb) = exprs
    return built(
        g, (ops.bmm_mxfp8 if batch else ops.mm_mxfp8)(a, b, sa, sb, out), *dequantized, out
    )


def fp8_cases(e4m3=E4M3, e5m2=E5M2):
    """The cases for one family of FP8 types."""
    cases = {}

    def case(name, build, taken_by=(*GPUS, "hipblas"), **options):
        cases[name] = Case(build, taken_by, **options)

    def linear(g, out="float32", m=40, n=48, k=64, **options):
        return g.linear(m, n, k, e4m3, out, **options)

    same = partial(scaled, dtypes=(e4m3, e4m3))
    for dtypes, out in combinations(
        [(e4m3, e4m3), (e4m3, e5m2), (e5m2, e4m3)], ("float16", "float32")
    ):
        case(f"{dtypes} into {out}", partial(scaled, mode="tensor", m=33, dtypes=dtypes, out=out))
    case(
        "e5m2 by e5m2",
        partial(scaled, mode="tensor", m=16, dtypes=(e5m2, e5m2)),
        ("cblas", "cutlass"),
    )
    for mode, batch in combinations(("tensor", "batch", "vector", "column", "block"), ((), ("b",))):
        sizes = [{**m, "b": b} for m, b in zip(DYNAMIC_M, (3, 2, 1, 2), strict=True)]
        name = "block_scale" if mode == "block" else "scale"
        fused = dict.fromkeys(GPUS, (name, "cast"))
        case(
            f"{mode} scales, batch {batch}",
            partial(same, mode=mode, batch=batch),
            sizes=sizes,
            fused=fused,
        )
    case("block scales, M of 64", partial(same, mode="block", m=64, n=256, k=512))
    case("block scales, ragged K", partial(same, mode="block", m=20, k=208), ("cblas", "cutlass"))
    case("one block along K", partial(same, mode="block", m=20, k=128))
    case("one block along K, M of 1", partial(same, mode="block", m=1, k=128))
    case("one block along K, batched", partial(same, mode="block", batch=(2,), m=20, k=128))
    case("one block along N", partial(same, mode="block", m=20, n=96))
    for out, mode in ((e4m3, "tensor"), (e5m2, "vector")):
        build = partial(same, mode=mode, m=40, out=out, out_scale=True)
        case(f"saturating {out}", build, fused=dict.fromkeys(GPUS, ("scale", "cast")))

    scale = {"fused": dict.fromkeys(GPUS, ("scale",))}
    case("(mm*sa)*sb", lambda g: linear(g) * g.scale([]) * g.scale([1]), **scale)
    case("mm*(sa*sb)", lambda g: linear(g) * (g.scale([1]) * g.scale([1])), **scale)
    case("(sa*sb)*mm, vectors", lambda g: (g.scale([40, 1]) * g.scale([48])) * linear(g), **scale)
    case("f16 scale", lambda g: linear(g, "float16") * g.scale([1], "float16"), **scale)
    case("(mm*sb)*sa, vectors", lambda g: linear(g) * g.scale([1, 48]) * g.scale([40, 1]), **scale)
    case("constant scale", lambda g: linear(g) * 0.125, **scale)

    def per_row_and_batch(g):
        y = g.tensor([3, 8, 32], e4m3).matmul(g.operand([3, 32, 16], e4m3, True), "float32")
        return y * g.scale([3, 8, 1])

    def dequantized(g):
        a = g.tensor([40, 64], e4m3).astype("bfloat16") * g.scale([40, 1], "bfloat16")
        b = g.scale([48, 1], "bfloat16") * g.tensor([48, 64], e4m3).astype("bfloat16")
        return a @ b.T

    def dequantize(g, x, scale, axis=-1):
        expr = op.dequantize(x.expr, scale.expr, relax.const(0, "float16"), axis, "float32")
        return Value(
            g, expr, x.exact * (scale.exact[:, None] if axis == 0 else scale.exact), x.error
        )

    def dequantize_operands(g):
        a = dequantize(g, g.tensor([40, 64], e4m3), g.scale([]))
        return a @ dequantize(g, g.tensor([48, 64], e4m3), g.scale([48]), axis=0).T

    def blocks_by_reshape(g):
        a = g.tensor([40, 2, 128], e4m3).astype("float32") * g.scale([40, 2, 1])
        b = g.tensor([256, 256], e4m3).astype("float32").reshape(2, 128, 2, 128)
        return a.reshape(40, 256) @ (b * g.scale([2, 1, 2, 1])).reshape(256, 256).T

    def with_epilogue(g):
        y = linear(g, m="m") * g.scale(["m", 1]) * g.scale([48])
        y = (y + g.tensor([48], "bfloat16").astype("float32")).activate("gelu_tanh")
        return y.astype("bfloat16")

    case("[B, M, 1] is no scalar", per_row_and_batch, **scale)
    case("dequantized operands", dequantized, GPUS, **scale)
    if e4m3 == E4M3:  # R.dequantize knows no FNUZ types.
        case("R.dequantize of operands", dequantize_operands, GPUS, **scale)
    case("R.dequantize of the result", lambda g: dequantize(g, linear(g), g.scale([48])), **scale)
    case("blocks by reshape", blocks_by_reshape, GPUS, fused=dict.fromkeys(GPUS, ("block_scale",)))
    fused = dict.fromkeys(GPUS, ("scale", "bias", "gelu_tanh", "cast"))
    case("scales, bias and GELU", with_epilogue, sizes=DYNAMIC_M, fused=fused)
    case(
        "bias and ReLU",
        lambda g: (linear(g, "float16") + g.tensor([48], "float16")).activate("relu"),
    )
    case("residual", lambda g: linear(g, "bfloat16") * 0.125 + g.tensor([40, 48], "bfloat16"))
    case("clip then cast", lambda g: (linear(g) * 64).clip(-448.0, 448.0).astype(e4m3), GPUS)
    case("FP8 into FP8", lambda g: linear(g, e4m3), GPUS)
    case("untransposed", lambda g: linear(g, m=16, n=16, k=32, transposed=False), ("cblas",))
    case("K of 60", lambda g: linear(g, k=60), ("cblas",))
    case(
        "weights alone",
        lambda g: g.tensor([8, 32], "bfloat16") @ g.weight(32, 16, e4m3).astype("bfloat16"),
    )

    def all_codes(g, dtype):
        codes = np.zeros((256, 16), np.uint8)
        codes[:, 0] = np.arange(256)
        y = g.given(codes.view(dtype)).matmul(g.given(np.ones((16, 16), e4m3)).T, "float32")
        y.error = np.zeros_like(y.exact)
        return y

    def one_weight(g):
        y = g.tensor([3, "m", 64], e4m3).matmul(g.weight(64, 48, e4m3), "float32")
        return (y * g.scale([3, 1, 1]) * g.scale([])).astype("float16")

    def merged_gate(g, mode):
        gate, up = split(same(g, mode, m=40, n=512, k=256), 2)
        return gate.activate("silu") * up

    for mode, name in (("vector", "scale"), ("block", "block_scale")):
        fused = dict.fromkeys(("cblas", "cutlass"), (name, "silu", "gate", "cast"))
        case(f"merged weight, {mode} scales", partial(merged_gate, mode=mode), GPUS, fused=fused)
    case("one weight, a scale per batch", one_weight, sizes=DYNAMIC_M)
    case("M of zero", partial(same, mode="tensor", m=0))
    for dtype in (e4m3, e5m2):
        case(f"all codes of {dtype}", partial(all_codes, dtype=dtype))
    if e4m3 == E4M3:
        options = {"taken_by": GPUS[:2], "fused": dict.fromkeys(GPUS[:2], ("block_scale", "cast"))}
        case("MXFP8, dynamic M", mx, sizes=DYNAMIC_M, **options)
        case("MXFP8, batched", partial(mx, batch=(3,), n=160, k=96), sizes=DYNAMIC_M, **options)
        case(
            "MXFP8, whole tiles",
            partial(mx, m=256, n=128, k=256, scale_dtype="float8_e8m0fnu"),
            **options,
        )
        case("MXFP8, one block", partial(mx, m=1, n=32, k=32, dtype=E5M2, out="float16"), **options)
    return cases


FP8_CASES = fp8_cases()
