"""Values that TVM alone gets wrong, in ONNX's conventions. Each test is one model."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator
from tvm import relax

import relax_blas
from relax_blas.frontends.errors import ModelError
from relax_blas.transform.expansion import EXPANSIONS
from support.functions import assert_near, normal, operators
from support.index_errors import raises_index_error
from support.models import assert_offloaded
from support.onnx_nodes import assert_same, build, model_of
from support.platforms import cuda_target

NAN, INF = np.nan, np.inf
EXTREMES = np.float32([NAN, INF, -INF, 0, -1.5, 2.5, -30, 300])


def results(target, text, inputs, weights=(), **options):
    model = model_of(text, inputs, weights, **options)
    names = [output.name for output in model.graph.output]
    return dict(zip(names, build(model, target)(*inputs.values()), strict=True))


def check(target, text, inputs, weights=(), rtol=0, atol=0, **options):
    """Against onnx's own evaluator."""
    actual = results(target, text, inputs, weights, **options)
    with np.errstate(all="ignore"):
        expected = ReferenceEvaluator(model_of(text, inputs, weights, **options)).run(None, inputs)
    for (name, value), reference in zip(actual.items(), expected, strict=True):
        assert_same(value, np.asarray(reference), rtol, atol, name)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_nan_and_infinity_survive(target, dtype):
    text = """
        is_nan = IsNaN(x)  is_inf = IsInf(x)  same = Equal(x, x)  differs = Not(same)
        _less = Less(x, one)  not_less = Not(_less)  at_least = GreaterOrEqual(x, x)
        times_zero = Mul(x, zero)  zero_over = Div(zero, x)  minus_itself = Sub(x, x)
        relu = Relu(x)  clipped = Clip(x, zero, one)  floor = Clip(x, low)
        crossed = Clip(x, one, zero)
        larger = Max(x, zero)  smaller = Min(one, x, zero)  total = Sum(x, x, one)
        leaky = LeakyRelu<alpha = 0.0>(x)  learnt = PRelu(x, low)  above = ThresholdedRelu(x)
        sign = Sign(x)  truth = Cast<to = 9>(x)
    """
    weights = {"zero": np.array(0, dtype), "one": np.array(1, dtype)}
    check(target, text, {"x": EXTREMES.astype(dtype), "low": np.array(-2, dtype)}, weights)


def test_activations_are_precise(target):
    x = np.float32([NAN, -80, -30, -9, -1e-5, 0, 1e-5, 0.7, 9, 30, 200])
    text = """
        tanh = Tanh(x)  sigmoid = Sigmoid(x)  elu = Elu(x)  softplus = Softplus(x)  mish = Mish(x)
        sin = Sin(x)  _size = Abs(x)  log = Log(_size)  third = Div(x, three)
    """
    actual, x = results(target, text, {"x": x}, {"three": np.float32(3)}), x.astype("float64")
    with np.errstate(all="ignore"):
        softplus = np.logaddexp(0, x)
        exact = [np.tanh(x), 1 / (1 + np.exp(-x)), np.where(x < 0, np.expm1(x), x), softplus]
        exact += [x * np.tanh(softplus), np.sin(x), np.log(np.abs(x)), x / 3]
    for (name, value), expected in zip(actual.items(), exact, strict=True):
        assert_same(value, expected.astype("float32"), 5e-7, name=name)


def test_reductions_of_non_finite_rows(target):
    x = np.float32([[-INF] * 4, [1, NAN, 3, NAN], [INF, 2, INF, 0], [5, 5, -INF, -7]])
    text = """
        first = ArgMax<axis = 1>(x)  last = ArgMax<axis = 1, select_last_index = 1>(x)
        least = ArgMin<axis = 1>(x)  top = ReduceMax(x, rows)  bottom = ReduceMin(x, rows)
        hard = Hardmax(x)  unreduced = ReduceL1<noop_with_empty_axes = 1>(x)
        _image = Unsqueeze(x, front)  overall = GlobalMaxPool(_image)
        _positive = Greater(x, zero)  any = ReduceMax(_positive, rows)
    """
    check(target, text, {"x": x}, {"rows": [1], "front": [0, 1], "zero": np.float32(0)})
    text = """
        soft = ReduceLogSumExp<keepdims = 0>(x, rows)
        _image = Unsqueeze(x, front)
        pooled = MaxPool<kernel_shape = [1, 2], strides = [1, 2]>(_image)
    """
    soft, pooled = results(target, text, {"x": x}, {"rows": [1], "front": [0, 1]}).values()
    assert_same(soft, np.float32([-INF, NAN, INF, 5 + np.log(2 + np.exp(-12))]), 1e-6)
    assert_same(pooled, x.reshape(1, 1, 4, 2, 2).max(-1))


def test_long_sums(target):
    text = "mean = ReduceMean(x)  sum = ReduceSum(x)  pooled = GlobalAveragePool(x)"
    actual = results(target, text, {"x": np.ones((1, 1, 20_000_000), "float32")})
    assert [value.item() for value in actual.values()] == [1, 20_000_000, 1]


def test_a_large_mean_does_not_drown_the_variance(target):
    x = (1000 + 0.01 * np.random.default_rng(0).standard_normal((2, 3, 64))).astype("float32")
    weights = {"ones": np.ones(3, "float32"), "zeros": np.zeros(3, "float32")}
    text = """
        instance = InstanceNormalization(x, ones, zeros)
        group = GroupNormalization<num_groups = 3>(x, ones, zeros)
    """
    actual, x = results(target, text, {"x": x}, weights), x.astype("float64")
    exact = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
    for name, value in actual.items():
        # The mean of a float32 near 1000 is itself good to 3e-5, or 0.3% of the spread.
        assert_same(value, exact.astype("float32"), atol=2e-2, name=name)


@pytest.mark.parametrize("constant", [False, True], ids=["inputs", "weights"])
def test_casts_round_and_integers_wrap(target, constant):
    text = """
        _bf16 = Cast<to = 16>(x)  through_bf16 = Cast<to = 1>(_bf16)
        _f16 = Cast<to = 10>(x)  through_f16 = Cast<to = 1>(_f16)
        _fp8 = Cast<to = 17>(x)  through_fp8 = Cast<to = 1>(_fp8)
        _twice = Add(i, i)  twice = Cast<to = 7>(_twice)  _square = Mul(i, i)
        square = Cast<to = 7>(_square)  _byte = Cast<to = 3>(i)  byte = Cast<to = 7>(_byte)
        left = BitShift<direction = "LEFT">(u, count)
        right = BitShift<direction = "RIGHT">(u, count)
        total = Sum(x, x, x)
    """
    operands = {
        "x": np.float32([257, 2049, 0, -70000]),
        "i": np.int32([2**30, -(2**31), 65537, 200]),
        "u": np.uint32([1, 2**31, 7, 7]),
        "count": np.uint32([31, 32, 33, 1]),
    }
    check(target, text, *([{}, operands] if constant else [operands]))


def test_gemm_multiplies_by_an_alpha_of_zero_and_skips_a_beta_of_zero(target):
    """As onnx's evaluator does, and unlike torch, which skips both."""
    text = """
        no_product = Gemm<alpha = 0.0>(a, b, c)  no_addend = Gemm<beta = 0.0>(b, b, a)
        _product = MatMul(a, b)  erased = Mul(_product, zero)  relu = Relu(no_product)
    """
    a, (b, c) = np.eye(16, dtype="float32"), np.ones((2, 16, 16), "float32")
    a[1, 2], a[3, 4] = NAN, INF
    check(target, text, {"a": a, "b": b, "c": c}, {"zero": np.float32(0)})


INDEXING = {
    "gather": "Gather<axis = 1>(x, ids)",
    "elements": "GatherElements<axis = 1>(x, ids)",
    "batched": "GatherND<batch_dims = 1>(x, ids)",
    "scatter": "ScatterElements<axis = 1>(x, ids, column)",
    "rows": "ScatterND(x, ids, x)",
}
INDEXED = {"x": np.float32([[5, 6, 7], [8, 9, 10]]), "ids": np.array([[-1], [0]])}
COLUMN = {"column": np.float32([[1], [2]])}


def test_indices_count_from_the_end(target):
    check(target, "  ".join(f"{name} = {line}" for name, line in INDEXING.items()), INDEXED, COLUMN)


@pytest.mark.index_error
@pytest.mark.parametrize("name", INDEXING)
def test_an_index_out_of_range(target, name):
    main = build(model_of(f"y = {INDEXING[name]}", INDEXED, COLUMN), target)
    # A GPU stops at the first, so the operators start with different ones.
    for bad in np.roll([3, -4, 2**40], [*INDEXING].index(name)):
        with raises_index_error(target):
            main(INDEXED["x"], np.array([[bad], [0]]))


def test_only_the_branch_that_is_taken_is_computed():
    text = """
        _chosen = If(is_valid) <
            then_branch = read () => (float[] _read) { _read = Gather(x, ids) },
            else_branch = skip () => (float[] _sum) { _xx = MatMul(x, x)  _sum = Add(_xx, x) }>
        y = Relu(_chosen)
    """
    inputs = {"is_valid": np.array(True), "x": np.float32([[1, 2], [0, 1]]), "ids": np.array([1])}
    model = model_of(text, inputs)
    for dim in model.graph.input[1].type.tensor_type.shape.dim:
        dim.dim_param = "n"
    assert_offloaded(relax_blas.explain(relax_blas.from_onnx(model), "llvm"), 1)
    main = build(model, "llvm")
    assert main(*inputs.values())[0].tolist() == [[0, 1]]
    assert main(np.array(False), inputs["x"], np.array([9]))[0].tolist() == [[2, 6], [0, 2]]


def test_sizes_that_depend_on_values(target):
    text = """
        _product = MatMul(x, x)  _step = ReduceMax<keepdims = 0>(_product)
        _twice = Add(_step, _step)
        _range = Range(zero, end, one)  ramp = Mul(_range, _twice)  filled = ConstantOfShape(shape)
        _rows = Slice(_product, start, shape)  positive = Relu(_rows)
    """
    inputs = {"x": np.eye(4, dtype="float32"), "end": np.array(5, "f"), "shape": np.array([2, 8])}
    weights = {"zero": np.float32(0), "one": np.float32(1), "start": [1, 0]}
    mod = relax_blas.from_onnx(model_of(text, inputs, weights))
    assert_offloaded(relax_blas.explain(mod, target), 1)
    check(target, text, inputs, weights)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_einsum_and_pointwise_convolution_are_offloaded(target, dtype):
    text = """
        scores = Einsum<equation = "bhid, bhjd -> bhij">(x, x)
        implicit = Einsum<equation = "...k,nk">(x, w)
        mixed = Conv(x, kernel, bias)
    """
    generator = np.random.default_rng(0)
    shapes = {"x": (2, 16, 8, 32), "w": (24, 32), "kernel": (8, 16, 1, 1), "bias": (8,)}
    weights = {name: generator.integers(-3, 4, s).astype(dtype) for name, s in shapes.items()}
    inputs = {"x": weights.pop("x")}
    mod = relax_blas.from_onnx(model_of(text, inputs, weights))
    assert_offloaded(relax_blas.explain(mod, target), 3)
    check(target, text, inputs, weights)


def test_quantization(target):
    text = """
        bytes = QuantizeLinear(x, scale, origin)  back = DequantizeLinear(bytes, scale, origin)
        _small = QuantizeLinear<output_dtype = 17>(x, scale)  fp8 = DequantizeLinear(_small, scale)
        blocks = DequantizeLinear<axis = 1, block_size = 24>(bytes, scales)
        _w = DequantizeLinear(w, columns)  product = MatMul(whole, _w)
    """
    generator = np.random.default_rng(0)
    # Halfway between two levels, where a division that is not exact rounds the other way.
    x = (np.arange(-256, 256, dtype="float32").reshape(16, 32) + 0.5) * np.float32(0.3)
    weights = {"scale": np.float32(0.3), "origin": np.uint8(100)}
    weights |= {"scales": generator.random((16, 2), "float32"), "columns": np.float32([0.5, 2] * 8)}
    inputs = {"x": x, "whole": x.round(), "w": generator.integers(-128, 128, (32, 16), "int8")}
    mod = relax_blas.from_onnx(model_of(text, inputs, weights))
    assert_offloaded(relax_blas.explain(mod, target), 1)
    check(target, text, inputs, weights)


def test_top_k_takes_nan_for_the_largest():
    text = "largest, _i = TopK(x, k)  least, _j = TopK<largest = 0>(x, k)"
    actual = results("llvm", text, {"x": np.float32([1, NAN, 2, -INF, NAN, 0])}, {"k": [3]})
    assert_same([*actual.values()], [np.float32([NAN, NAN, 2]), np.float32([-INF, 0, 1])])


def test_the_types_and_sizes_of_results():
    text = """
        hot = OneHot(ids, depth, values)  _parts = SplitToSequence(x, depth)
        last = SequenceAt(_parts, second)  nothing, all = Split(x, lengths)
        top, at = TopK(bytes, k)
    """
    inputs = {"x": np.arange(7.0), "ids": np.int32([0, -1, 6]), "bytes": np.uint8([3, 200, 7])}
    weights = {"depth": 6, "values": np.float16([2, 3]), "second": 1, "lengths": [0, 7], "k": [2]}
    check("llvm", text, inputs, weights)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("y = Cast<to = 22>(x)", "result of Cast .* has the type int4"),
        ("y = Cast<to = 8>(x)", "type string"),
        ("y = Softmax<axis = 3>(x)", "no axis 3"),
        ("y = LRN<size = 2>(x)", "rank 2 is not supported"),
        ("_i = Cast<to = 6>(x)  y = Gemm<alpha = 0.5>(_i, _i)", "whole alpha"),
        ("y = Relu()", "cannot import Relu"),
        ("y = Relu(_later)  _later = Relu(x)", "cannot import"),
    ],
)
def test_the_only_error_is_model_error(text, message):
    with pytest.raises(ModelError, match=message):
        relax_blas.from_onnx(model_of(text, {"x": np.ones((2, 2), "float32")}))


def test_resizing_images_of_a_symbolic_size(target):
    modes = ("half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric")
    options = [f'mode = "linear", coordinate_transformation_mode = "{mode}"' for mode in modes]
    options.append('nearest_mode = "floor", coordinate_transformation_mode = "asymmetric"')
    text = "_last = Transpose<perm = [0, 3, 1, 2]>(x)\n" + "\n".join(
        f"from{source}_{i} = Resize<{each}>({source}, , factors)"
        for i, each in enumerate(options)
        for source in ("x", "_last")
    )
    x = np.random.default_rng(0).normal(size=(2, 6, 5, 8)).astype("float32")
    model = model_of(text, {"x": x}, {"factors": np.float32([1, 1, 2, 3])})
    expected = ReferenceEvaluator(model).run(None, {"x": x})
    model.graph.input[0].type.tensor_type.shape.dim[2].dim_param = "width"
    for actual, reference in zip(build(model, target)(x), expected, strict=True):
        assert_same(actual, reference, 0, 1e-5, "Resize")


def test_group_norms_keep_the_channels_last_on_a_gpu(cpu):
    """As torch exports one, as an operator, and by channel. The CPU runs the GPU's graph."""
    text = """
        _a = Conv(x, w)
        _grouped = Reshape(_a, groups)
        _normed = InstanceNormalization(_grouped, two, other_two)
        _back = Reshape(_normed, shape)
        _b = Conv<pads = [1, 1, 1, 1]>(_back, w)
        _c = GroupNormalization<num_groups = 2>(_b, six, other_six)
        _d = InstanceNormalization(_c, other_six, six)
        y = Conv(_d, w)
    """
    inputs = normal("float32", x=(3, 6, 7, 9))
    weights = normal("float32", w=(6, 6, 3, 3), two=(2,), other_two=(2,), six=(6,), other_six=(6,))
    model = model_of(text, inputs, weights | {"groups": [0, 2, -1], "shape": [3, 6, 5, 7]})
    mod = relax_blas.from_onnx(model)
    partitioned = relax.transform.FoldConstant()(relax_blas.Partition(cuda_target())(mod))
    assert operators(partitioned).count("permute_dims") == 2
    expanded = EXPANSIONS.apply(mod, cuda_target())
    actual = cpu.load(cpu.offload(expanded))["main"](*cpu.tensors(inputs.values()))
    (expected,) = ReferenceEvaluator(model).run(None, inputs)
    assert_near([actual.numpy()], {"y": expected}, 8)
