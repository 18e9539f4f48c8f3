"""The graphs that every backend must get right. Each test file runs them on its own backend."""

import math
from itertools import permutations, product

import numpy as np
from tvm import relax

from support.cases.case import LIBRARIES, Case
from support.slices import leading, selected, sliced, split
from support.values import ACTIVATIONS, Value, op

CASES = {}


def case(name, build, **options):
    assert name not in CASES
    CASES[name] = Case(build, **options)


def everywhere(*names):
    return dict.fromkeys((*LIBRARIES, "cutlass"), names)


def _matmul(left, right, dtype="float32"):
    return lambda g: g.tensor(left, dtype) @ g.tensor(right, dtype)


def _layouts():
    pairs = [("float32", None), ("float64", None), ("float16", None), ("bfloat16", None)]
    pairs += [("float16", "float32"), ("bfloat16", "float32"), ("int8", "int32")]
    for (dtype, out), left, right in product(pairs, (False, True), (False, True)):

        def build(g, dtype=dtype, out=out, left=left, right=right):
            return g.operand([72, 88], dtype, left).matmul(g.operand([88, 40], dtype, right), out)

        taken_by = (*LIBRARIES, "cutlass") if dtype.endswith("16") else LIBRARIES
        taken_by = taken_by[:2] if dtype == "float64" else taken_by
        case(f"{dtype}-{out}-{'NT'[left]}{'NT'[right]}", build, taken_by=taken_by)
    case("odd sizes", lambda g: g.linear(7, 13, 21, "float16") + g.tensor([13], "float16"))
    case("int8 with odd M", lambda g: g.linear(7, 12, 20, "int8", "int32"))
    case("constant weight", lambda g: g.linear(8, 16, 32, constant=True))
    case("long K in half", lambda g: g.linear(8, 8, 40000, "float16"))
    case("several panels", lambda g: g.linear(1100, 1050, 1030, "bfloat16").activate("relu"))


def _shapes():
    case(
        "permute of the batch",
        lambda g: g.tensor([4, 4, 4]) @ g.tensor([4, 4, 4]).permute([1, 0, 2]),
    )
    case("permute of all axes", lambda g: g.tensor([4, 4, 4]) @ g.tensor([4, 4, 4]).permute())
    case("identity permute", lambda g: g.tensor([4, 4]) @ g.tensor([4, 4]).permute([0, 1]))

    def attention(g):
        q, k = (g.tensor([2, 4, 4, 8]) for _ in range(2))
        return q.permute([0, 2, 1, 3]) @ k.permute([0, 2, 3, 1]) / math.sqrt(8)

    case("as many heads as tokens", attention, fused=everywhere("scale"))
    shapes = [([8], [8, 4]), ([4, 8], [8]), ([8], [8]), ([8], [3, 8, 4]), ([3, 4, 8], [8])]
    shapes += [([2, 1, 4, 8], [1, 2, 8, 4]), ([3, 4, 8], [1, 8, 4]), ([4, 8], [3, 8, 4])]
    shapes += [([2, 1, 3, 1, 4, 8], [5, 1, 2, 8, 4]), ([5, 1, 8], [8, 4]), ([4, 1], [1, 3])]
    shapes += [([0, 8], [8, 4]), ([4, 8], [8, 0]), ([0, 4, 8], [0, 8, 4])]
    for left, right in shapes:
        case(f"{left} @ {right}", _matmul(left, right))
    batches = ({"b": 3}, {"b": 1}, {"b": 0}, {"b": 70000})
    case("[4, 8] @ [b, 8, 4]", _matmul([4, 8], ["b", 8, 4]), sizes=batches)
    case("[b, 4, 4, 8] @ [8, 4]", _matmul(["b", 4, 4, 8], [8, 4]), sizes=batches)

    def dynamic(g):
        y = g.tensor(["b", "m", "k"]) @ g.tensor(["b", "k", "n"])
        return (y + g.tensor(["n"])).activate("relu")

    sizes = [(2, 3, 5, 7), (1, 1, 1, 1), (3, 0, 2, 2), (2, 4, 0, 3), (2, 4, 3, 0), (5, 64, 33, 128)]
    case("all symbolic", dynamic, sizes=[dict(zip("bmnk", s, strict=True)) for s in sizes])
    case("K of zero", lambda g: (g.linear(4, 8, 0) + g.tensor([8])).activate("relu") + 1)

    def flattened(g):
        x = g.tensor(["b", "s", 16]).activate("relu").reshape(("b", "s"), 16).activate("relu")
        y = (g.tensor([8]) + x @ g.weight(16, 8, "float32")).reshape("b", "s", 8)
        return g.tensor(["b", "s", 8]) + y

    sizes = ({"b": 2, "s": 3}, {"b": 5, "s": 1})
    case("(b*s, K)", flattened, sizes=sizes, fused=everywhere("bias", "residual"))

    def merged_heads(g):
        """TVM would spell the rows `b * s * 3`."""
        scores = (g.tensor(["b", 3, "s", 8]) @ g.tensor(["b", 3, 8, 16])).reshape(("b", 3, "s"), 16)
        return scores.reshape("b", 3, "s", 16) @ g.tensor(["b", 3, 16, 8]), scores

    case("(b*3*s, N) between two matmuls", merged_heads, sizes=sizes)

    def spread_weight(g):
        return g.tensor([3, 5, 16]) @ g.weight(16, 8, "float32").broadcast(3, 16, 8)

    case("broadcast weight", spread_weight)
    case("broadcast rows", lambda g: g.tensor([1, 8]).broadcast(4, 8) @ g.tensor([8, 4]))

    def cache_prefix(g):
        """No argument's axis and no output's has the size `t`."""
        g.tensor(["t"])
        return leading(g.tensor([4, 32]), 4, "t") @ leading(g.tensor([32, 8]), "t", 8)

    def grouped_heads(g):
        keys = g.tensor([2, 2, 24, 16], "float16").repeat(3, axis=1)
        return g.tensor([2, 6, 8, 16], "float16") @ keys.T

    case("both operands cut along K", cache_prefix, sizes=[{"t": t} for t in (5, 32, 1, 0)])
    case("grouped heads", grouped_heads)


def _slices():
    def in_every_operand(g):
        x = sliced(g.tensor(["m", 200], "float16"), -1, 64, 136)
        w = sliced(g.tensor([100, 72], "float16", 0.1), 0, -97, 99, 2)
        bias = selected(g.tensor([3, 48], "float16"), 0, 2)
        return x @ w.T + bias + split(g.tensor(["m", 136], "float16"), [8, 56])[1]

    def packed_heads(g):
        qkv = g.tensor([1, "m", 96]).reshape(1, "m", 3, 2, 16).permute([2, 0, 3, 1, 4])
        return selected(qkv, 0, 2) @ selected(qkv, 0, 1).T

    def unaligned(g):
        x, w = sliced(g.tensor([9, 21], "float16"), 1, 3, 19), g.weight(16, 8, "float16")
        return x @ w + sliced(g.tensor([11], "float16"), 0, 1, 9)

    everyone, rows = (*LIBRARIES, "cutlass"), [{"m": m} for m in (5, 1, 70)]
    fused = everywhere("bias", "residual")
    case("a slice in every operand", in_every_operand, taken_by=everyone, fused=fused, sizes=rows)
    case("heads of a packed tensor", packed_heads, sizes=rows)
    case("slices that are not aligned", unaligned, taken_by=everyone, fused=everywhere("bias"))


def _sharing():
    def gram(g):
        x = g.tensor([8, 16])
        return x @ x.T

    def one_weight(g):
        w = g.weight(16, 8, "float32")
        return g.tensor([4, 16]) @ w, g.tensor([6, 16]) @ w

    def also_an_output(g):
        y = g.linear(4, 8, 16)
        return y, (y + g.tensor([8])).activate("relu")

    def doubled(g):
        y = g.linear(4, 8, 16)
        return y + y

    def chained_siblings(g):
        x = g.tensor([8, 8])
        y = x @ g.tensor([8, 8])
        return x @ y + y

    def late_cast(g):
        x = g.tensor([8, 16], "float16")
        weights = [g.weight(16, 8, "float16") for _ in range(2)]
        return tuple(x @ w + g.tensor([8], "int8").astype("float16") for w in weights)

    def viewed_and_copied(g):
        x = g.tensor([16, 8]).T
        return x @ x.reshape(16, 8)

    def cast_and_residual(g):
        x = g.tensor([8, 16], "float16").astype("float32")
        return x @ g.weight(16, 16, "float16").astype("float32") + x

    case("one operand a copy of the other", viewed_and_copied)
    case("a cast operand that is also the residual", cast_and_residual)
    case("siblings whose biases are cast later", late_cast, taken_by=(*LIBRARIES, "cutlass"))
    case("x @ x.T", gram)
    case("one weight, two matmuls", one_weight)
    case("result also an output", also_an_output, fused=everywhere())
    case("y + y", doubled)
    case("sibling needs the first", chained_siblings)
    case("sum of two matmuls", lambda g: g.linear(4, 8, 16) + g.linear(8, 4, 8).reshape(4, 8))

    def gated(g, activation, swap):
        x = g.tensor(["m", 136], "bfloat16")
        gate, up = (x @ g.weight(136, 200, "bfloat16") for _ in range(2))
        gate = gate.astype("float32").activate(activation).astype("bfloat16")
        return up * gate if swap else gate * up

    def qkv(g):
        x = g.tensor([2, "m", 72], "float16")
        return tuple(
            x @ g.weight(72, n, "float16") + g.tensor([n], "float16") for n in (264, 72, 40)
        )

    options = {"taken_by": (*LIBRARIES, "cutlass"), "sizes": [{"m": m} for m in (5, 1, 33, 300)]}
    for activation, swap in (("silu", False), ("gelu", True)):
        fused = dict.fromkeys(("cblas", "cutlass"), (activation, "gate"))
        case(
            f"gated {activation}",
            lambda g, a=activation, s=swap: gated(g, a, s),
            fused=fused,
            **options,
        )
    case(
        "Q, K, V",
        qkv,
        fused=dict.fromkeys(("cblas", "cutlass"), ("bias", "shared_input")),
        **options,
    )


def _merged_weights():
    def merged(g, n, dtype, transposed=True, bias=False):
        """A linear layer as torch emits it."""
        x = g.tensor([2, "m", 72], dtype).reshape((2, "m"), 72)
        y = x.matmul(g.weight(72, n, dtype, transposed), "float32")
        y = y + g.tensor([n], dtype).astype("float32") if bias else y
        return y.astype(dtype).reshape(2, "m", n)

    def gate_first(g):
        gate, up = split(merged(g, 400, "bfloat16"), 2)
        return up * gate.activate("silu")

    def gate_second(g):
        y = merged(g, 272, "float16", transposed=False, bias=True)
        return sliced(y, 2, 0, 136) * sliced(y, 2, 136, 272).activate("gelu")

    def interleaved(g):
        y = merged(g, 100, "float16", bias=True).reshape(2, "m", 50, 2)
        return selected(y, 3, 0).activate("silu") * (selected(y, 3, 1) + 1)

    def interleaved_along_n(g):
        y = g.linear("m", 96, 64, "float16", transposed=False).reshape("m", 48, 2)
        return selected(y, 2, 0) * selected(y, 2, 1)

    def qkv(g):
        return split(merged(g, 376, "float16", bias=True), [264, 336])

    def unlike_pieces(g):
        q, k, v = split(merged(g, 46, "float32"), 3)
        return q * 0.25 + k, v.activate("relu")

    def also_whole(g):
        y = merged(g, 64, "float16")
        gate, up = split(y, 2)
        return gate.activate("silu") * up, y

    def by_rows(g):
        gate, up = split(g.linear(16, 16, 24, "float16"), 2, axis=0)
        return gate.activate("silu") * up

    def by_heads(g):
        gate, up = split(merged(g, 64, "float16").reshape(2, "m", 4, 16), 2)
        return gate.activate("silu") * up

    options = {"taken_by": (*LIBRARIES, "cutlass"), "sizes": [{"m": m} for m in (5, 1, 150)]}
    for build, fused in (
        (gate_first, ("silu", "gate", "cast")),
        (gate_second, ("bias", "gate", "gelu", "cast")),
        (interleaved, ("bias", "silu", "gate", "add", "cast")),
        (qkv, ("bias", "cast", "shared_input")),
        (also_whole, ("cast",)),
        (interleaved_along_n, ()),
        (by_rows, ()),
        (by_heads, ("cast",)),
    ):
        name = f"merged weight, {build.__name__}"
        case(name, build, fused=dict.fromkeys(("cblas", "cutlass"), fused), **options)
    fused = {"cblas": ("scale", "shared_input", "relu")}
    case("merged weight, unlike pieces", unlike_pieces, fused=fused, sizes=[{"m": 3}])


def _spellings():
    def number(value, x):
        return relax.const(value, x.ty.dtype)

    def gpt2_gelu(x):
        inner = op.add(x, op.multiply(op.power(x, number(3, x)), number(0.044715, x)))
        tanh = op.tanh(op.multiply(inner, number(math.sqrt(2 / math.pi), x)))
        return op.multiply(op.multiply(x, number(0.5, x)), op.add(tanh, number(1, x)))

    def onnx_gelu(x):
        erf = op.erf(op.divide(x, op.sqrt(number(2, x))))
        return op.multiply(op.multiply(x, op.add(erf, number(1, x))), number(0.5, x))

    spellings = {
        "gelu_tanh": gpt2_gelu,
        "gelu": onnx_gelu,
        "silu": lambda x: op.multiply(op.sigmoid(x), x),
    }
    for (name, spelling), dtype in product(spellings.items(), ("float32", "float16")):
        case(
            f"spelled-out {name} in {dtype}",
            lambda g, n=name, s=spelling, d=dtype: g.linear(16, 24, 32, d).activate(n, s),
            fused={"cblas": (name,)},
        )

    def almost_silu(g):
        x = g.given(np.full((8, 1), 64, "bfloat16")) @ g.given(np.ones((1, 8), "bfloat16"))
        expr = op.multiply(op.multiply(x.expr, number(1 + 2**-7, x.expr)), op.sigmoid(x.expr))
        return Value(g, expr, np.full((8, 8), 64.5), rounds=False)

    def quick_gelu(g):
        x = g.linear(16, 24, 32, "float16", "float32")
        exact = x.exact / (1 + np.exp(-1.702 * x.exact))
        expr = op.multiply(x.expr, op.sigmoid(op.multiply(number(1.702, x.expr), x.expr)))
        return Value(g, expr, exact, 1.2 * x.error + np.abs(x.exact) * 2**-20)

    fused = dict.fromkeys(("cblas", "cutlass"), ("scale", "silu", "scale"))
    case("x * sigmoid(1.702 x)", quick_gelu, taken_by=(*LIBRARIES, "cutlass"), fused=fused)
    fused = everywhere() | dict.fromkeys(("cblas", "cutlass"), ("formula",))
    case("one step from SiLU", almost_silu, fused=fused)


def _epilogues():
    for shape in ([], [1], [8, 1], [8, 4], [1, 4], [2, 8, 4]):
        case(f"addend {shape}", lambda g, s=shape: g.linear(8, 4, 16) + g.tensor(s))
    case("N of one plus [4]", lambda g: g.linear(8, 1, 16) + g.tensor([4]), fused=everywhere())

    def other_dtype(g):
        return g.linear(8, 8, 16, "float16", "float32") + g.tensor([8], "float16").astype("float32")

    case("addend of another dtype", other_dtype, fused=everywhere("bias"))
    steps = {
        "scale": lambda g, y: y * -0.75,
        "bias": lambda g, y: y + g.tensor([8]),
        "relu": lambda g, y: y.activate("relu"),
        "residual": lambda g, y: g.tensor([2, 6, 8]) + y,
    }
    for order in permutations(steps):

        def ordered(g, order=order):
            y = g.tensor([2, 6, 16]) @ g.tensor([2, 16, 8])
            for step in order:
                y = steps[step](g, y)
            return y

        case(" then ".join(order), ordered, fused={"cblas": order})

    for name, dtype in product(ACTIVATIONS, ("float32", "bfloat16")):

        def with_nan(g, name=name, dtype=dtype):
            x = np.linspace(-9, 9, 64 * 16).reshape(64, 16).astype(dtype)
            x[3, 5] = np.nan
            y = g.given(x) @ g.given(np.eye(16).astype(dtype))
            return y.activate(name)

        case(f"{name} alone with NaN in {dtype}", with_nan, fused={"cblas": (name,)})

    def where_gelus_differ(g):
        """The tanh form is 4.7e-4 off here; rounding accounts for under 1e-5."""
        x = np.outer([-1, 1], np.linspace(2.5, 2.9, 16)).astype("float32")
        return (g.given(x) @ g.given(np.eye(16, dtype="float32"))).activate("gelu")

    case("exact GELU near 2.7", where_gelus_differ, fused={"cblas": ("gelu",), "cublas": ()})

    def as_torch_emits(g):
        x = g.tensor([2, 20, 64], "bfloat16")
        y = x.reshape(40, 64).matmul(g.weight(64, 64, "bfloat16"), "float32")
        y = g.tensor([64], "bfloat16").astype("float32") + y
        return y.astype("bfloat16").reshape(2, 20, 64) + x

    case("linear as torch emits it", as_torch_emits, fused=everywhere("bias", "residual", "cast"))
    case("subtract", lambda g: g.tensor([8]) - (g.linear(8, 8, 16) - g.tensor([8]) - 2))
    case("scale by zero", lambda g: g.linear(4, 8, 16) * 0)
    case("clip", lambda g: g.linear(8, 8, 16).clip(-0.5, 0.25), fused={"cblas": ("clip",)})
    case("divide by a vector", lambda g: g.linear(8, 8, 16) / g.scale([8]))
    case("f32 into f64", lambda g: g.linear(8, 8, 16, "float32", "float64"), taken_by=("cblas",))
    case(
        "f64 bias",
        lambda g: g.linear(8, 8, 16, "float64") * 3 + g.tensor([8], "float64"),
        taken_by=LIBRARIES[:2],
    )
    case(
        "int32 then a scale", lambda g: g.linear(8, 8, 16, "int8", "int32").astype("float32") * 0.5
    )

    def wrapping(g):
        y = g.linear(8, 8, 16, "int8")
        y.exact = (y.exact + 128) % 256 - 128
        return y

    def rounded_on_purpose(g):
        y = g.given(np.full((8, 1), 1.001, "float32")) @ g.given(np.ones((1, 8), "float32"))
        y = y.astype("bfloat16").astype("float32")
        y.exact, y.error = np.ones((8, 8)), np.zeros((8, 8))
        return y

    case("int8 into int8", wrapping, taken_by=())
    case("a rounding that the graph asks for", rounded_on_purpose)


for _register in (_layouts, _shapes, _slices, _sharing, _merged_weights, _spellings, _epilogues):
    _register()
