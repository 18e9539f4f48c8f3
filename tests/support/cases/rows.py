"""Graphs of norms, softmax and rotary embeddings, each with what its launches must fuse."""

import numpy as np
from tvm import relax
from tvm.relax import op

from relax_blas import ops
from support.values import E4M3, E5M2, Value

F16, BF16, F32 = "float16", "bfloat16", "float32"
# Of float32 sums and of a GPU's fast functions, relative to a result of order one.
_ARITHMETIC = 8 * float(np.finfo(F32).eps)
# By name: the builder, each launch's `fused` in a line, and the values of the symbolic sizes.
CASES = {}


def case(*launches, **sizes):
    def register(build):
        CASES[build.__name__] = build, list(launches), sizes
        return build

    return register


def _normalized(x, axes, centre, view=None):
    """The values and their error."""
    exact, error = (each.reshape(view or each.shape) for each in (x.exact, x.error))
    exact = exact - centre * exact.mean(axes, keepdims=True)
    factor = ((exact * exact).mean(axes, keepdims=True) + 1e-5) ** -0.5
    error = (2 * error.max(axes, keepdims=True) * factor + _ARITHMETIC) * (1 + abs(exact * factor))
    return (each.reshape(x.exact.shape) for each in (exact * factor, error))


def _affine(x, expr, normalized, weight, bias):
    exact, error = normalized
    scale, slack = (1, 0) if weight is None else (weight.exact, weight.error)
    error = error * abs(scale) + abs(exact) * slack
    return Value(x.graph, expr, exact * scale + (0 if bias is None else bias.exact), error)


def norm(x, weight=None, bias=None, rank=1, centre=True):
    """The operator itself, in the dtype of `x`."""
    axes, row = list(range(-rank, 0)), list(x.expr.ty.shape.values)[-rank:]
    gamma = x.graph.emit(op.ones(row, x.dtype)) if weight is None else weight.expr
    if centre:
        beta = x.graph.emit(op.zeros(row, x.dtype)) if bias is None else bias.expr
        expr = op.nn.layer_norm(x.expr, gamma, beta, axes)
    else:
        expr = op.nn.rms_norm(x.expr, gamma, axes)
    return _affine(x, expr, _normalized(x, tuple(axes), centre), weight, bias)


def wide_norm(x, *parameters, **options):
    """As the importers write it."""
    wide = (each.astype(F32) for each in (x, *parameters))
    return norm(*wide, **options).astype(x.dtype)


def group_norm(x, weight, bias, groups):
    pixels = list(range(2, x.exact.ndim))
    expr = op.nn.group_norm(x.expr, weight.expr, bias.expr, groups, 1, pixels)
    normalized = _normalized(x, -1, True, (len(x.exact), groups, -1))
    by_channel = (
        Value(x.graph, p.expr, p.exact.reshape(-1, *[1] * len(pixels)), rounds=False)
        for p in (weight, bias)
    )
    return _affine(x, expr, normalized, *by_channel)


def group_norm_of_pixels(x, weight, bias, groups):
    """The channels are last."""
    expr = op.nn.group_norm(
        x.expr, weight.expr, bias.expr, groups, -1, [*range(1, x.exact.ndim - 1)]
    )
    view = len(x.exact), -1, groups, x.exact.shape[-1] // groups
    return _affine(x, expr, _normalized(x, (1, 3), True, view), weight, bias)


def softmax(x):
    with np.errstate(invalid="ignore"):
        logs = x.exact - x.exact.max(-1, keepdims=True)
        logs -= np.log(np.exp(logs).sum(-1, keepdims=True))
    worst = np.where(np.isfinite(x.exact), x.error, 0).max(-1, keepdims=True)
    error = 2 * worst + _ARITHMETIC * (1 - np.maximum(logs, -1e3))
    error = np.exp(logs) * np.expm1(error) + float(np.finfo(F32).tiny)
    return Value(x.graph, op.nn.softmax(x.expr), np.exp(logs), error)


def cut(x, start, stop, step=1, axis=-1):
    index = (slice(None),) * (axis % x.exact.ndim) + (slice(start, stop, step),)
    expr = op.strided_slice(x.expr, [axis % x.exact.ndim], [start], [stop], [step])
    return x._moved(expr, lambda values: values[index])


def join(*parts):
    exact, error = (np.concatenate([getattr(p, k) for p in parts], -1) for k in ("exact", "error"))
    return Value(parts[0].graph, op.concat([p.expr for p in parts], -1), exact, error, False)


def negative(x):
    return Value(x.graph, op.negative(x.expr), -x.exact, x.error, rounds=False)


def _regrouped(x, drop, *tail):
    """With `tail` for its last `drop` axes."""
    expr = op.reshape(x.expr, [*list(x.expr.ty.shape.values)[:-drop], *tail])
    return x._moved(expr, lambda values: values.reshape(*values.shape[:-drop], *tail))


def weave(first, second):
    size = first.exact.shape[-1]
    return _regrouped(join(*(_regrouped(x, 1, size, 1) for x in (first, second))), 2, 2 * size)


def rotate_halves(x, cos, sin):
    size = x.exact.shape[-1]
    return x * cos + join(negative(cut(x, size // 2, size)), cut(x, 0, size // 2)) * sin


def rotate_pairs(x, cos, sin):
    size = x.exact.shape[-1]
    return x * cos + weave(negative(cut(x, 1, size, 2)), cut(x, 0, size, 2)) * sin


def on_part(rotate, x, cos, sin):
    width = cos.exact.shape[-1]
    return join(rotate(cut(x, 0, width), cos, sin), cut(x, width, x.exact.shape[-1]))


def heads(g, count, size, dtype=BF16):
    """As a projection writes them, and attention reads them."""
    return g.tensor(["b", "s", count * size], dtype).reshape("b", "s", count, size)


def heads_first(x):
    return x.permute([0, 2, 1, 3])


def vectors(g, size, dtype, count=2):
    return [g.tensor([size], dtype) for _ in range(count)]


def _around(g, shape, mean, spread, dtype):
    return g.given(g.random.normal(mean, spread, g.concrete(shape)).astype(dtype), shape)


@case("layer_norm scale bias", m=37)
def layer_norm(g):
    return wide_norm(g.tensor(["m", 768], BF16), *vectors(g, 768, BF16))


@case("rms_norm scale", b=2, s=141)
def llama_norm(g):
    return g.tensor([2048], BF16) * wide_norm(g.tensor(["b", "s", 2048], BF16), centre=False)


@case("rms_norm scale residual")
def gemma_norm(g):
    weight = g.tensor([1152], BF16).astype(F32) + 1
    normed = norm(g.tensor([3, 1152], BF16).astype(F32), weight, centre=False)
    return g.tensor([3, 1152], BF16) + normed.astype(BF16)


@case("residual layer_norm scale bias", m=131)
def sum_used_again(g):
    total = g.tensor(["m", 200], F16) + g.tensor(["m", 200], F16)
    return wide_norm(total, *vectors(g, 200, F16)), total


@case("bias layer_norm scale")
def embeddings(g):
    total = g.tensor([2, 7, 96], BF16) + g.tensor([7, 96], BF16) + g.tensor([96], BF16)
    return wide_norm(total, *vectors(g, 96, BF16))


@case("scale residual layer_norm bias", b=3, s=10)
def adaptive_norm(g):
    modulation = g.tensor(["b", 3 * 64], BF16)
    gate, scale, shift = (cut(modulation, i, i + 64).reshape("b", 1, 64) for i in (0, 64, 128))
    x = g.tensor(["b", "s", 64], BF16) + gate * g.tensor(["b", "s", 64], BF16)
    return x, wide_norm(x) * (scale.astype(F32) + 1).astype(BF16) + shift


def _quantized(x, dtype):
    limit = {E4M3: 448, E5M2: 57344}[dtype]
    return Value(x.graph, ops.encode_fp8(x.expr, dtype), np.clip(x.exact, -limit, limit), x.error)


@case("rms_norm scale quantize", "layer_norm quantize", m=9)
def fp8_outputs(g):
    normed = wide_norm(g.tensor(["m", 256], BF16), g.tensor([256], BF16), centre=False)
    scaled = normed.astype(F32) / g.given(np.array([0.005], F32))
    return _quantized(scaled, E4M3), _quantized(norm(g.tensor(["m", 7], F32)), E5M2)


@case("layer_norm scale bias", "rms_norm scale")
def large_halves(g):
    x, (weight, bias) = _around(g, [5, 1000], 59000, 900, F16), vectors(g, 1000, F16)
    return norm(x, weight, bias), norm(x, weight, centre=False)


@case("layer_norm", "layer_norm")
def mean_far_above_spread(g):
    return [norm(_around(g, [3, n], 1000, 0.01, F32)) for n in (1024, 40000)]


@case(*["layer_norm scale bias"] * 3)
def awkward_lengths(g):
    shapes = [(70, 1), (33, 5), (2, 65537)]
    return [norm(g.tensor([m, n], F16), *vectors(g, n, F16)) for m, n in shapes]


@case("rms_norm", m=270)
def many_long_rows(g):
    return norm(g.tensor(["m", 32776], BF16), centre=False)


@case("layer_norm", "softmax", m=41, n=70001)
def rows_for_clusters(g):
    scores = g.random.normal(0, 3, g.concrete(["m", "n"])).astype(F32)
    scores[0, :-1] = scores[1] = -np.inf
    scores[2, -1] = np.nan
    return norm(_around(g, ["m", 40960], 1000, 0.01, F32)), softmax(g.given(scores, ["m", "n"]))


@case("group_norm scale bias silu", "group_norm scale bias", h=6, w=12)
def group_norms(g):
    first = group_norm(g.tensor([2, 12, "h", "w"], F16), *vectors(g, 12, F16), groups=4)
    return first.activate("silu"), group_norm(g.tensor([2, 6, 49], F32), *vectors(g, 6, F32), 3)


@case("group_norm scale bias silu", "residual group_norm scale bias", b=2, h=37)
def channels_last(g):
    x, y = g.tensor(["b", "h", 29, 320], F16), g.tensor(["b", 3, 5, 24], F16)
    first = group_norm_of_pixels(x, *vectors(g, 320, F16), 32).activate("silu")
    total = y + g.tensor(["b", 3, 5, 24], F16)
    return first, group_norm_of_pixels(total, *vectors(g, 24, F16), 3), total


@case(*["group_norm scale bias"] * 5, n=77)
def awkward_groups_of_pixels(g):
    """Single channels, one group, odd channels, groups too wide for a block, and a far mean."""
    sizes = [(["n", 64], 64), ([9, 6], 1), ([5, 7, 21], 7), ([3, 4200], 2)]
    tensors = [(g.tensor([3, *shape], F16), groups) for shape, groups in sizes]
    tensors.append((_around(g, [1, 3000, 16], 1000, 0.01, F32), 4))
    return [group_norm_of_pixels(x, *vectors(g, x.exact.shape[-1], x.dtype), n) for x, n in tensors]


@case("residual layer_norm scale bias")
def large_groups_as_imported(g):
    x = (g.tensor([2, 8, 96, 96], BF16) + g.tensor([2, 8, 96, 96], BF16)).reshape(2, 2, 4, 9216)
    weight, bias = (p.reshape(2, 4, 1).astype(F32) for p in vectors(g, 8, BF16))
    return (norm(x.astype(F32), rank=2) * weight + bias).astype(BF16).reshape(2, 8, 96, 96)


@case("scale bias softmax", b=2, s=197)
def masked_softmax(g):
    hidden = np.where(g.random.random((2, 1, 1, 197)) < 0.7, -np.inf, 0).astype(F16)
    with np.errstate(invalid="ignore"):
        scores = g.tensor(["b", 3, "s", "s"], F16, 4) * 0.125 + g.given(hidden, ["b", 1, 1, "s"])
        return softmax(scores.astype(F32)).astype(F16)


@case("softmax", "softmax", n=50000)
def extreme_scores(g):
    scores = g.random.normal(0, 3, (6, 50000)).astype(F32)
    scores[0] += 200
    scores[1] -= 200
    scores[2, :-1] = scores[3] = -np.inf
    scores[4, 777] = np.nan
    x = g.given(scores, [6, "n"])
    return softmax(x), softmax(g.given(scores[:, -24:].copy()))


@case("bias softmax")
def rows_hidden_whole(g):
    hidden = np.where(g.random.random((4, 40)) < [[0], [0.9], [1], [0.5]], -np.inf, 0).astype(F32)
    with np.errstate(invalid="ignore"):
        scores = g.tensor([2, 4, 40], F32) + g.given(hidden)
    plain, rows = softmax(scores), scores.expr
    flags = op.min(op.astype(op.equal(rows, relax.const(-np.inf)), "int32"), -1, keepdims=True)
    guarded = op.where(op.astype(flags, "bool"), relax.const(0.0), plain.expr)
    return Value(g, guarded, np.nan_to_num(plain.exact), np.nan_to_num(plain.error))


@case("rotary", b=2, s=19)
def llama_rotary(g):
    tables = [g.tensor([1, "s", 64], BF16).reshape(1, 1, "s", 64) for _ in range(2)]
    return [rotate_halves(heads_first(heads(g, count, 64)), *tables) for count in (8, 1)]


@case("rms_norm scale rotary", b=2, s=33)
def qwen_rotary(g):
    tables = [g.tensor(["b", "s", 128], BF16).reshape("b", 1, "s", 128) for _ in range(2)]
    normed = [g.tensor([128], BF16) * wide_norm(heads(g, n, 128), centre=False) for n in (6, 2)]
    return [rotate_halves(heads_first(x), *tables) for x in normed]


@case("rms_norm scale rotary", b=1, s=5)
def gemma_rotary_from_a_merged_projection(g):
    merged, tables = heads(g, 4, 256), [g.tensor(["s", 256], BF16) for _ in range(2)]

    def rotated(x):
        normed = norm(x.astype(F32), g.tensor([256], BF16).astype(F32) + 1, centre=False)
        return rotate_halves(normed.astype(BF16), *tables)

    return [rotated(heads_first(cut(merged, *span, axis=2))) for span in ((0, 2), (2, 3))]


@case("rotary", "rotary", b=2, s=7)
def part_of_the_head(g):
    cos, sin = (g.tensor(["s", 1, 20], F16) for _ in range(2))
    halves = on_part(rotate_halves, heads(g, 3, 80, F16), cos, sin)
    doubled = [g.tensor(["s", 1, 8], F16).repeat(2, -1) for _ in range(2)]
    return halves, on_part(rotate_pairs, heads(g, 3, 72, F16), *doubled)


@case("layer_norm scale bias rotary", b=2, s=7)
def pairs_in_float32(g):
    tables = [g.tensor(["s", 72], F32) for _ in range(2)]
    normed = (wide_norm(heads_first(heads(g, 3, 72)), *vectors(g, 72, BF16)) for _ in range(2))
    return [rotate_pairs(x.astype(F32), *tables).astype(BF16) for x in normed]


@case("rms_norm scale", b=2, s=9)
def norms_of_heads_without_a_rotation(g):
    projected = [heads_first(heads(g, count, 64)) for count in (4, 2)]
    return [g.tensor([64], BF16) * wide_norm(x, centre=False) for x in projected]


@case("rotary", b=1, s=6)
def matrices_for_pairs(g):
    x, turns = heads(g, 2, 16).astype(F32).reshape("b", "s", 2, 8, 2), g.tensor(["s", 1, 8, 4])
    rotated = cut(turns, 0, 4, 2) * cut(x, 0, 1) + cut(turns, 1, 4, 2) * cut(x, 1, 2)
    return rotated.reshape("b", "s", 2, 16).astype(BF16)


@case("rotary", "rotary", b=1, s=3)
def each_half_on_its_own(g):
    def rotated(first, second, combine):
        cos, sin = (g.tensor(["s", 1, first.exact.shape[-1]], F32) for _ in range(2))
        return combine(first * cos - second * sin, second * cos + first * sin)

    x, y = heads(g, 2, 16, F32), cut(heads(g, 2, 7, F32), 1, 7)
    return rotated(cut(x, 0, 8), cut(x, 8, 16), join), rotated(
        cut(y, 0, 6, 2), cut(y, 1, 6, 2), weave
    )
