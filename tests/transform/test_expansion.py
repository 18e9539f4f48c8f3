"""Attention, einsum and convolutions, as a TVM user writes them, have their matmuls offloaded."""

import random
from functools import partial

import numpy as np
import pytest
import tvm
from tvm import relax
from tvm.relax import op

import relax_blas
from relax_blas.transform.expansion import EXPANSIONS
from support.functions import (
    assert_near,
    candidates,
    exactly,
    function_of,
    normal,
    offloaded,
    operators,
    run,
    without_libs,
)
from support.platforms import cuda_target, gemms_in

CPU = tvm.target.Target({"kind": "llvm", "libs": ["cblas"]})


def attention_in_numpy(q, k, v, bias=0, scale=None, causal_mask=None, window_size=None):
    k, v = (x.repeat(q.shape[2] // x.shape[2], 2) for x in (k, v))
    scores = np.einsum("bshd,bthd->bhst", q, k) * (scale or q.shape[3] ** -0.5) + bias
    if causal_mask:
        rows, columns = np.indices(scores.shape[2:])
        age = rows - columns + (k.shape[1] - q.shape[1]) * (causal_mask == "BottomRight")
        scores = np.where((age >= 0) & (age < (window_size or np.inf)), scores, -np.inf)
    powers = np.exp(scores - scores.max(-1, keepdims=True, initial=-1e300))
    weights = powers / np.maximum(powers.sum(-1, keepdims=True), 1e-300)
    return np.einsum("bhst,bthd->bshd", weights, v)


def attention_in_relax(*operands, scale=None, window_size=None, **options):
    scale = scale and tvm.tirx.FloatImm("float32", scale)
    window_size = window_size if window_size is None else tvm.tirx.IntImm("int32", window_size)
    return op.nn.attention(*operands, scale=scale, window_size=window_size, **options)


def attentions(attend, q, k, v, long, bias):
    return {
        "grouped": attend(q, k, v),
        "biased": attend(q, k, v, bias, scale=0.25, causal_mask="TopLeft"),
        "few_queries": attend(q, k, v, causal_mask="BottomRight", window_size=3),
        "few_keys": attend(long, q, q, causal_mask="BottomRight"),
        "top_left": attend(long, q, q, causal_mask="TopLeft", window_size=2),
    }


def attention_case(dtype, symbols=None, **options):
    shapes = {"q": (3, 5, 4, 8), "k": (3, 7, 2, 8), "v": (3, 7, 2, 16), "long": (3, 7, 4, 8)}
    arrays = normal(dtype, **shapes, bias=(3, 1, 5, 7))
    arrays["bias"][0, 0, 2] = -np.inf
    mod = function_of(lambda **x: attentions(attention_in_relax, **x), arrays, symbols, **options)
    return mod, arrays, attentions(attention_in_numpy, **exactly(arrays))


@pytest.mark.parametrize(
    ("dtype", "symbols"), [("float16", None), ("float32", {3: "b", 5: "s", 7: "t"})]
)
def test_attention(target, dtype, symbols):
    mod, arrays, expected = attention_case(dtype, symbols)
    names = [f"{name}_{part}" for name in expected for part in ("scores", "values")]
    assert offloaded(mod, target) == names
    assert_near(run(mod, target, arrays), expected)


def test_attention_outside_dataflow_through_partition_and_codegen():
    mod, arrays, expected = attention_case("bfloat16", dataflow=False)
    assert len(offloaded(mod, CPU)) == 10
    mod = relax.transform.RunCodegen()(relax_blas.Partition(CPU)(mod))
    assert_near(run(mod, without_libs(CPU), arrays), expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"causal_mask": "Lower"}, 'y: causal_mask must be .* not "Lower"'),
        ({"window_size": 2}, "needs a causal_mask"),
        ({"window_size": 0, "causal_mask": "TopLeft"}, "must be positive"),
    ],
)
def test_attention_options_that_mean_nothing(options, message):
    arrays = normal("float32", x=(1, 2, 2, 8))
    mod = function_of(lambda x: {"y": attention_in_relax(x, x, x, **options)}, arrays)
    with pytest.raises(ValueError, match=message):
        relax_blas.Offload(CPU)(mod)


# The subscripts, the operands, and the number of matmuls.
EINSUMS = [
    ("bik,kj->bij", "xw", 1),
    ("bik,kj", "xw", 1),
    ("...k,kj->j...", "xw", 1),
    ("b...k, bk... -> ...b", "xy", 1),
    ("bii,in->bn", "sw", 1),
    ("bik,kj,jl,bml->bim", "xwvx", 3),
    ("bik,bik->", "xx", 1),
    ("bik,bik->bi", "xo", 1),
    ("bik,jl->bjk", "xw", 0),
    ("bik,hkj->bhij", "xs", 1),
    ("bii->b", "s", 0),
]


@pytest.mark.parametrize(("dtype", "symbols"), [("float16", None), ("float32", {3: "b", 5: "i"})])
def test_einsum(target, dtype, symbols):
    shapes = {"x": (3, 5, 8), "y": (3, 8, 5), "s": (3, 8, 8), "o": (1, 5, 8)}
    arrays = normal(dtype, **shapes, w=(8, 16), v=(16, 8))

    def results(einsum, tensors):
        return {
            f"e{index}": einsum([tensors[name] for name in names], subscripts)
            for index, (subscripts, names, _) in enumerate(EINSUMS)
        }

    mod = function_of(lambda **x: results(op.einsum, x), arrays, symbols)
    owners = [name.split("_")[0] for name in offloaded(mod, target)]
    assert owners == [f"e{i}" for i, case in enumerate(EINSUMS) for _ in range(case[2])]
    expected = results(lambda operands, text: np.einsum(text, *operands), exactly(arrays))
    assert_near(run(mod, target, arrays), expected)


def test_einsum_checks_sizes_that_it_cannot_prove_equal():
    arrays = normal("float32", x=(2, 3), w=(4, 5))
    mod = function_of(lambda x, w: {"y": op.einsum([x, w], "ik,kj")}, arrays, {3: "k", 4: "l"})
    assert offloaded(mod, CPU) == ["y"]
    with pytest.raises(RuntimeError, match="match_cast"):
        run(mod, CPU, arrays)


def convolution_in_numpy(x, w, strides, data_layout, kernel_layout, out_layout=None):
    spatial = "DHW"[-len(strides) :]
    x, w = (
        np.einsum(f"{data_layout}->NC{spatial}", x),
        np.einsum(f"{kernel_layout}->OI{spatial}", w),
    )
    windows = np.lib.stride_tricks.sliding_window_view(x, w.shape[2:], tuple(range(2, x.ndim)))
    windows = windows[tuple(slice(None, None, stride) for stride in (1, 1, *strides))]
    taps = spatial.lower()
    return np.einsum(f"NI{spatial}{taps},CI{taps}->{out_layout or data_layout}", windows, w)


def convolution_in_relax(x, w, strides, data_layout, kernel_layout, out_layout=None):
    layouts = {"data_layout": data_layout, "kernel_layout": kernel_layout, "out_layout": out_layout}
    return getattr(op.nn, f"conv{len(strides)}d")(x, w, strides, **layouts)


# The shapes of the data and the weight, the strides, and the layouts.
CONVOLUTIONS = [
    ((3, 8, 5, 6), (16, 8, 1, 1), (1, 1), "NCHW", "OIHW"),
    ((3, 5, 6, 8), (1, 1, 8, 16), (1, 1), "NHWC", "HWIO"),
    ((3, 8, 5, 6), (16, 8, 1, 1), (2, 2), "NCHW", "OIHW", "NHWC"),
    ((3, 8, 4, 6), (16, 8, 2, 2), (2, 2), "NCHW", "OIHW"),
    ((3, 5, 6, 8), (16, 2, 1, 8), (2, 4), "NHWC", "OHWI"),
    ((3, 8, 5), (16, 8, 1), (1,), "NCW", "OIW"),
    ((3, 4, 4, 6, 8), (2, 2, 2, 8, 16), (2, 2, 2), "NDHWC", "DHWIO"),
]


@pytest.mark.parametrize(("dtype", "symbols"), [("bfloat16", None), ("float32", {3: "n", 5: "h"})])
def test_convolutions(target, dtype, symbols):
    shapes = {f"{x}{i}": case[j] for i, case in enumerate(CONVOLUTIONS) for j, x in enumerate("xw")}
    arrays = normal(dtype, **shapes)

    def results(convolve, tensors):
        return {
            f"c{i}": convolve(tensors[f"x{i}"], tensors[f"w{i}"], *case[2:])
            for i, case in enumerate(CONVOLUTIONS)
        }

    mod = function_of(lambda **x: results(convolution_in_relax, x), arrays, symbols)
    # The CPU makes matmuls only of those that need no im2col, and convolves the others directly.
    matmuls = (0, 1, 5) if target.kind.name == "llvm" else range(7)
    assert [name.split("_")[0] for name in offloaded(mod, target)] == [f"c{i}" for i in matmuls]
    if target.kind.name == "llvm":
        found = candidates(relax_blas.explain(mod, target))
        assert [x.backend for x in found] == ["cblas"] * len(CONVOLUTIONS)
    assert_near(run(mod, target, arrays), results(convolution_in_numpy, exactly(arrays)), 2)


@pytest.mark.parametrize(
    ("build", "x", "w"),
    [
        (lambda x, w: op.einsum([x, w], "bsd,hdk->bhsk"), (2, 5, 8), (3, 8, 4)),
        (lambda x, w: op.einsum([x, w], "bsd,nd->bns"), (2, 5, 8), (4, 8)),
        (lambda x, w: op.einsum([x, w], "bshk,hkd->bsd"), (2, 5, 3, 4), (3, 4, 8)),
        (op.nn.conv2d, (2, 8, 5, 5), (4, 8, 1, 1)),
        (
            lambda x, w: convolution_in_relax(x, w, (1, 1), "NHWC", "OHWI"),
            (2, 5, 5, 8),
            (4, 1, 1, 8),
        ),
        (
            lambda x, w: op.nn.conv2d(op.permute_dims(x, [0, 3, 1, 2]), w),
            (1, 1, 1, 8),
            (4, 8, 1, 1),
        ),
    ],
)
def test_one_launch_and_no_copy(build, x, w):
    mod = function_of(lambda x, w: {"y": op.nn.relu(build(x, w))}, normal("float16", x=x, w=w))
    assert operators(relax_blas.Offload(CPU)(mod)) == ["call_dps_packed"]


def test_a_patch_convolution_fuses_its_bias_and_activation():
    arrays = normal("float32", x=(2, 3, 8, 8), w=(16, 3, 4, 4), bias=(16, 1, 1))
    mod = function_of(lambda x, w, bias: {"y": op.nn.relu(op.nn.conv2d(x, w, 4) + bias)}, arrays)
    for target in (CPU, cuda_target()):
        assert [x.fused for x in candidates(relax_blas.explain(mod, target))] == [("bias", "relu")]
    x, w, bias = exactly(arrays).values()
    expected = np.maximum(convolution_in_numpy(x, w, (4, 4), "NCHW", "OIHW") + bias, 0)
    assert_near(run(mod, CPU, arrays), {"y": expected})


@pytest.mark.parametrize("symbols", [{}, {21: "length"}])
def test_a_stem_of_overlapping_convolutions(target, symbols):
    arrays = normal("float16", x=(2, 8, 21), first=(32, 8, 3), second=(40, 32, 2))

    def in_relax(x, w, *options):
        wide = op.nn.conv1d(op.astype(x, "float32"), op.astype(w, "float32"), *options)
        return op.astype(op.nn.relu(wide), "float16")

    def in_numpy(x, w, stride, padding, dilation):
        padded = np.pad(x, [(0, 0), (0, 0), padding])
        reach = (w.shape[2] - 1) * dilation + 1
        windows = np.lib.stride_tricks.sliding_window_view(padded, reach, 2)
        y = np.einsum("bclk,ock->bol", windows[:, :, ::stride, ::dilation], w)
        return np.maximum(y, 0).astype("float16").astype(float)

    def stem(convolve, x, first, second):
        return {"y": convolve(convolve(x, first, 1, (1, 1), 1), second, 2, (3, 1), 2)}

    mod = function_of(lambda **x: stem(in_relax, **x), arrays, symbols)
    found = candidates(relax_blas.explain(mod, target))
    kind = "conv" if target.kind.name == "llvm" else "gemm"
    assert [(x.kind, bool(x.backend), "relu" in x.fused) for x in found] == [(kind, True, True)] * 2
    entries = relax_blas.explain(mod, cuda_target()).entries
    assert [(x.dtypes, "relu" in x.fused) for x in entries] == [("f16 -> f16", True)] * 2
    assert_near(run(mod, target, arrays), stem(in_numpy, **exactly(arrays)), 2)


def test_other_convolutions_stay_convolutions():
    def build(x, point, window):
        return {
            "overlapping": op.nn.conv2d(x, window),
            "dilated": op.nn.conv2d(x, window, 2, dilation=2),
            "padded": op.nn.conv2d(x, point, padding=1),
        }

    mod = function_of(
        build, normal("float32", x=(1, 4, 6, 6), point=(4, 4, 1, 1), window=(4, 4, 2, 2))
    )
    assert [each.kind for each in candidates(relax_blas.explain(mod, CPU))] == ["conv"] * 3


def test_attention_with_axes_of_one(target):
    arrays = normal("float16", one=(1, 1, 1, 8), step=(1, 1, 4, 8), cache=(1, 9, 1, 8))

    def results(attend, one, step, cache):
        return {
            "single": attend(one, one, one),
            "decode": attend(step, cache, cache, causal_mask="BottomRight", window_size=4),
            "one_key": attend(cache, one, one, causal_mask="TopLeft", window_size=1),
        }

    mod = function_of(lambda **x: results(attention_in_relax, **x), arrays, {9: "t"})
    assert len(offloaded(mod, target)) == 6
    assert_near(run(mod, target, arrays), results(attention_in_numpy, **exactly(arrays)))


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(seed, marks=pytest.mark.exhaustive) for seed in range(1, 8))]
)
def test_random_einsums(seed):
    generator = random.Random(seed)
    sizes = dict(zip("abcdeF", (1, 2, 3, 3, 4, 5), strict=True))
    cases, shapes = {"plain": (["x", "x"], "bc,dc->db")}, {"x": [3, 3]}
    for case in range(12):
        terms = [
            "".join(generator.choices([*sizes], k=generator.randint(0, 4)))
            for _ in range(generator.randint(1, 4))
        ]
        used = sorted(set("".join(terms)))
        output = "".join(generator.sample(used, generator.randint(0, len(used))))
        names = [f"x{case}_{index}" for index in range(len(terms))]
        shapes |= {name: [sizes[x] for x in term] for name, term in zip(names, terms, strict=True)}
        cases[f"y{case}"] = names, f"{','.join(terms)}->{output}"
    # Small integers, whose sums are exact in any order.
    arrays = {name: np.array(np.round(x)) for name, x in normal("float32", **shapes).items()}

    def build(**tensors):
        return {y: op.einsum([tensors[x] for x in xs], text) for y, (xs, text) in cases.items()}

    mod = function_of(build, arrays, {4: "e"})
    assert offloaded(mod, CPU)
    for actual, (names, text) in zip(run(mod, CPU, arrays), cases.values(), strict=True):
        np.testing.assert_array_equal(actual, np.einsum(text, *map(arrays.get, names)), text)


@pytest.mark.parametrize(("window", "stride", "padding"), [(3, 2, 1), (4, 4, 0)])
def test_a_stem_of_few_channels_is_a_matmul_on_a_gpu(target, window, stride, padding):
    arrays = normal("float16", x=(2, 12, 16, 3), w=(24, window, window, 3))

    def build(x, w):
        wide = (op.astype(op.permute_dims(each, [0, 3, 1, 2]), "float32") for each in (x, w))
        return {"y": op.nn.relu(op.astype(op.nn.conv2d(*wide, stride, padding), "float16"))}

    mod = function_of(build, arrays)
    (entry,) = relax_blas.explain(mod, cuda_target()).entries
    assert entry.backend and "relu" in entry.fused and entry.dtypes == "f16 -> f16"
    assert int(entry.shape.split()[-1]) % 8 == 0
    x, w = exactly(arrays).values()
    padded = np.pad(x, [(0, 0), (padding,) * 2, (padding,) * 2, (0, 0)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (window, window), (1, 2))
    y = np.einsum("byxcij,oijc->boyx", windows[:, ::stride, ::stride], w)
    assert_near(run(mod, target, arrays), {"y": np.maximum(y, 0)}, 2)


def test_tokens_of_a_convolution_need_no_transposition(target):
    arrays = normal("float32", x=(2, 5, 6, 8), w=(8, 1, 3, 3))

    def build(x, w):
        y = op.nn.conv2d(op.permute_dims(x, [0, 3, 1, 2]), w, padding=1, groups=8)
        return {"y": op.nn.relu(op.permute_dims(op.reshape(y, [2, 8, 30]), [0, 2, 1]))}

    mod = function_of(build, arrays)
    (conv,) = candidates(relax_blas.explain(mod, target))
    assert conv.backend and "relu" in conv.fused
    x, w = exactly(arrays).values()
    padded = np.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (1, 2))
    y = np.einsum("byxcij,cij->byxc", windows, w[:, 0]).reshape(2, 30, 8)
    assert_near(run(mod, target, arrays), {"y": np.maximum(y, 0)})


def test_a_matmul_by_a_tiny_matrix_is_one_fusion_on_a_gpu(target):
    arrays = normal("float16", x=(2, 4, 300, 250), w=(4, 3))

    def build(x, w):
        mixed = op.matmul(op.permute_dims(x, [0, 2, 3, 1]), w)
        return {"y": op.permute_dims(mixed, [0, 3, 1, 2])}

    mod = function_of(build, arrays)
    assert [x.kind for x in relax_blas.explain(mod, cuda_target()).operations] == ["fusion"]
    expected = np.einsum("bhqk,hn->bnqk", *exactly(arrays).values())
    assert_near(run(mod, target, arrays), {"y": expected}, 2)


def as_a_gpu_expands(mod):
    """So that the CPU can run a GPU's rules."""
    return EXPANSIONS.apply(mod, cuda_target())


def half_convolution(x, w, **options):
    """As the frontends spell it."""
    wide = op.nn.conv2d(op.astype(x, "float32"), op.astype(w, "float32"), **options)
    return op.astype(wide, "float16")


def ragged_blocks(convolve, relu, x, first, second, bias):
    y = relu(convolve(x, first, padding=1) + bias)
    y = relu(convolve(y, second, padding=1) + y)
    return {"y": convolve(y, second, padding=1)}


@pytest.mark.parametrize("symbols", [None, {2: "batch"}])
def test_ragged_channels_are_widened_once_between_convolutions(target, symbols):
    arrays = normal(
        "float16", x=(2, 13, 9, 7), first=(18, 13, 3, 3), second=(18, 18, 3, 3), bias=(18, 1, 1)
    )
    arrays |= {name: arrays[name] / 12 for name in ("first", "second")}
    # Times the zeros of an extra filter this is NaN, which must not reach a real channel.
    arrays["x"][1, 0, 0, 0], arrays["first"][:, 0] = np.inf, -0.25
    mod = function_of(partial(ragged_blocks, half_convolution, op.nn.relu), arrays, symbols)
    convs = [x for x in relax_blas.explain(mod, cuda_target()).operations if x.kind == "conv"]
    assert [(x.backend, "relu" in x.fused) for x in convs] == [("cudnn", i < 2) for i in range(3)]
    described = gemms_in(relax_blas.Partition(cuda_target())(mod))
    assert {(x.channels, x.filters) for x in described} == {(16, 24), (24, 24)}

    def convolve(x, w, padding):
        padded = np.pad(x, [(0, 0), (0, 0), (padding,) * 2, (padding,) * 2])
        windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (2, 3))
        return np.einsum("bcyxij,ocij->boyx", windows, w)

    expected = ragged_blocks(convolve, partial(np.maximum, 0), **exactly(arrays))
    assert np.isfinite(expected["y"]).all()
    on_cpu = target.kind.name == "llvm"
    assert_near(run(as_a_gpu_expands(mod) if on_cpu else mod, target, arrays), expected, 8)


@pytest.mark.parametrize("order", [[0, 1, 2, 3], [0, 3, 1, 2]], ids=["first", "last"])
def test_a_window_as_large_as_its_image_is_a_matmul_on_a_gpu(target, order):
    stored = np.argsort(order)
    arrays = normal("float16", x=np.take([4, 16, 5, 3], stored), w=np.take([24, 16, 5, 3], stored))

    def build(x, w):
        return {"y": half_convolution(op.permute_dims(x, order), op.permute_dims(w, order))}

    mod = function_of(build, arrays)
    (only,) = relax_blas.explain(mod, cuda_target()).operations
    assert only.kind == "gemm" and only.backend
    y = np.tensordot(*exactly(arrays).values(), ([1, 2, 3], [1, 2, 3]))[..., None, None]
    on_cpu = target.kind.name == "llvm"
    assert_near(run(as_a_gpu_expands(mod) if on_cpu else mod, target, arrays), {"y": y}, 2)


@pytest.mark.parametrize(("filters", "addend"), [(1, (1, 1, 1)), (7, (2, 7, 9, 7))])
def test_a_convolution_stays_offloaded_where_its_epilogue_cannot_be_widened(filters, addend):
    arrays = normal("float16", x=(2, 13, 9, 7), w=(filters, 13, 3, 3), addend=addend)

    def build(x, w, addend):
        wide = op.nn.conv2d(op.astype(x, "float32"), op.astype(w, "float32"), padding=1)
        y = op.astype(wide + op.astype(addend, "float32"), "float16")
        return {
            "y": half_convolution(op.repeat(y, 16, 1), op.ones([8, 16 * filters, 3, 3], "float16"))
        }

    report = relax_blas.explain(function_of(build, arrays), cuda_target())
    assert [x.backend for x in report.operations if x.kind == "conv"] == ["cudnn", "cudnn"]
