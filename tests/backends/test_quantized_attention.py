"""Attention that stores its result as 8-bit codes, given one scale for all."""

from dataclasses import replace

import numpy as np
import pytest
from tvm import relax
from tvm.relax import op

import relax_blas
from relax_blas import ops
from relax_blas.backends import BACKENDS
from relax_blas.tuning.trials import REFERENCES
from support.functions import function_of, normal, run
from support.paged_attention import SCALE, STEPS, ZERO_POINT, Layer, Step
from support.platforms import cuda_target, gemms_in, with_tactic
from support.values import E4M3, E5M2

BF16 = "bfloat16"
pytestmark = pytest.mark.skipif(bool(BACKENDS["cutlass"].missing_tool()), reason="needs nvcc")


def codes_of(x, dtype, scale, zero=0):
    levels = (x.astype("float64") / float(scale)).astype("float32")
    if "int" in dtype:
        return (np.rint(levels) + zero).clip(np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype)
    most = 448 if dtype == E4M3 else 57344
    return levels.clip(-most, most).astype(dtype)


def assert_same_codes(ours, wanted):
    assert len(np.unique(wanted.view("uint8"))) > 30, "the scale leaves too few codes"
    np.testing.assert_array_equal(ours.astype(float), wanted.astype(float).reshape(ours.shape))


def attended(query, key, value):
    heads = op.nn.attention(query, key, value, causal_mask="BottomRight")
    sequences, queries, count, head_dim = query.ty.shape.values
    joined = op.reshape(heads, [sequences, queries, count * head_dim])
    return relax.BlockBuilder.current().emit(joined)


def dense(quantize, queries=70, keys=90, head_dim=32, scale=0.004):
    """The modules with and without the quantization, and their inputs."""
    shapes = {"query": (2, queries, 4, head_dim), "key": (2, keys, 2, head_dim)}
    arrays = normal(BF16, **shapes, value=shapes["key"]) | {"scale": np.array(scale, BF16)}

    def module(finish):
        return function_of(
            lambda scale, **heads: finish(attended(**heads), scale), arrays, {keys: "t"}
        )

    return module(quantize), module(lambda y, _: {"y": y}), arrays


def symmetric(dtype):
    return lambda y, scale: {"codes": ops.quantize(y, dtype, scale=scale)[0]}


def with_zero_point(y, _):
    levels = op.round(op.divide(op.astype(y, "float32"), relax.const(2**-8, "float32")))
    return {"codes": op.astype(op.clip(op.add(levels, relax.const(99.0)), 0, 255), "uint8")}


def launches(mod, target):
    return [(x.backend, x.kind) for x in relax_blas.explain(mod, target).operations]


def only_description(mod):
    (description,) = gemms_in(relax_blas.Partition(cuda_target(), ["cutlass"])(mod))
    return description


@pytest.fixture
def compiled(request, where, tactic):
    """Turns a module that is one launch into a function of arrays."""

    def emulated(mod, kind):
        assert launches(mod, cuda_target()) == [("cutlass", kind)]
        main = request.getfixturevalue("emulator").function(mod, tactic)
        return lambda arrays: as_array(main(*arrays.values(), sm_count=8))

    def on_the_gpu(mod, kind):
        cutlass = request.getfixturevalue("cutlass")
        operation, *rest = cutlass.explain(mod).operations
        if rest and "needs sm_89" in operation.note:
            pytest.skip("needs a GPU with FP8")
        assert (operation.kind, rest) == (kind, [])
        with with_tactic(tactic, kind):
            main = cutlass.load(cutlass.offload(mod))["main"]
        return lambda arrays: as_array(main(*cutlass.tensors(arrays.values())))

    return emulated if where == "emulated" else on_the_gpu


def as_array(results):
    result = results if hasattr(results, "numpy") else results[0]
    return result if isinstance(result, np.ndarray) else result.numpy()


def on_gpu(*values):
    return pytest.param("cuda", *values, marks=pytest.mark.gpu)


@pytest.mark.parametrize(
    ("where", "tactic", "dtype", "sizes"),
    [
        ("emulated", "sm80 64x32/1 s2 r1", "uint8", (20, 40, 48)),
        on_gpu("sm80 64x32/1 s2 r1", "uint8", (70, 90, 48)),
        on_gpu("sm80 16x32/2 s2 r2", E5M2, (1, 3000, 128)),
        on_gpu("sm80 16x32/2 s2 r2", "int8", (3, 50, 64)),
        on_gpu("prefill 128x128 turns", E4M3, (300, 333, 128)),
        on_gpu("prefill 128x128", "uint8", (130, 140, 80)),
    ],
)
def test_the_codes_are_those_of_the_rounded_result(compiled, dtype, sizes):
    quantize = with_zero_point if dtype == "uint8" else symmetric(dtype)
    fused, plain, arrays = dense(quantize, *sizes)
    codes, result = (compiled(mod, "attention")(arrays) for mod in (fused, plain))
    given = (2**-8, 99) if dtype == "uint8" else (arrays["scale"],)
    assert_same_codes(codes, codes_of(result, dtype, *given))

    static = relax.transform.BindSymbolicVars({"t": sizes[1]})(fused)
    reference = REFERENCES["attention"](only_description(static), [], [*arrays.values()])
    assert reference.accepts([codes]) and not reference.accepts([np.roll(codes, 1)])


@pytest.mark.parametrize(
    ("where", "tactic"),
    [
        ("emulated", "sm80 64x32/1 s2 r1"),
        on_gpu("sm80 64x32/1 s2 r1"),
        on_gpu("prefill 128x128 turns"),
    ],
)
def test_paged_attention_gives_fillers_the_zero_point(compiled, where):
    layer = Layer(rotary=64) if where == "cuda" else Layer(2, 1, 16)
    layers = replace(layer, int8=True), layer
    fused, plain = (compiled(each.imported(), "paged_attention") for each in layers)
    steps = [STEPS["mixed"], STEPS["decoding"]] if where == "cuda" else [[(1, 400), (5, 9)]]
    for sequences in steps:
        inputs = Step(layer, sequences, gap=2).inputs
        assert_same_codes(fused(inputs), codes_of(plain(inputs), "int8", SCALE, ZERO_POINT))


def test_layers_with_different_constant_scales_share_a_kernel():
    def source(scale):
        def quantize(y, _):
            return {"codes": ops.quantize(y, scale=relax.const(scale, "float32"))[0]}

        attention = only_description(dense(quantize)[0])
        assert attention.quantization
        generator = BACKENDS["cutlass"].implementations["attention"]
        return generator.source(attention, "sm_90", "prefill 128x128")

    assert source(0.1) == source(0.3)


@pytest.mark.parametrize(
    "quantize",
    [
        lambda y, _: dict(zip("cs", ops.quantize(y), strict=True)),
        lambda y, _: dict(zip("cs", ops.quantize(y, per=32), strict=True)),
        lambda y, scale: symmetric(E4M3)(y, scale) | {"y": y},
    ],
    ids=["for each row", "for each block", "beside the result"],
)
def test_other_quantizations_are_a_launch_of_their_own(quantize):
    kinds = launches(dense(quantize)[0], cuda_target())
    assert kinds == [("cutlass", "attention"), ("cutlass", "rows")]


def test_it_is_no_reason_to_leave_a_faster_library():
    fused = dense(symmetric(E4M3))[0]
    static = relax.transform.BindSymbolicVars({"t": 90})(fused)
    assert launches(static, cuda_target("sm_100a")) == [("cudnn", "attention"), ("cutlass", "rows")]


def test_the_cpu_quantizes_apart():
    fused, plain, arrays = dense(symmetric("int8"))
    assert launches(fused, "llvm")[0] == ("cblas", "attention")
    codes, result = (run(relax_blas.Offload("llvm")(x), "llvm", arrays)[0] for x in (fused, plain))
    assert_same_codes(codes, codes_of(result, "int8", arrays["scale"]))
