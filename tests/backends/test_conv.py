"""Convolutions on each backend, against float64."""

import numpy as np
import pytest
import torch
import tvm
from tvm import relax

import relax_blas
from relax_blas.backends import BACKENDS
from relax_blas.descriptions.activations import ACTIVATIONS
from relax_blas.transform.codegen import read_job
from relax_blas.tuning.conv_reference import ConvReference
from relax_blas.tuning.trials import made_up_arguments
from support.functions import assert_near, exactly, function_of, normal, operators, run
from support.platforms import cuda_target, with_tactic

op = relax.op
# Images, weight, options, and the epilogue.
CASES = {
    "stem": ((2, 3, 13, 11), (16, 3, 7, 7), {"strides": 2, "padding": 3}, "bias relu"),
    "residual": ((2, 16, 9, 7), (24, 16, 3, 3), {"padding": 1}, "bias residual relu"),
    "bare": ((2, 5, 6, 7), (3, 5, 2, 3), {}, ""),
    "silu": ((2, 16, 5, 6), (8, 16, 3, 3), {"padding": 1}, "bias silu"),
    "gelu": ((2, 8, 5, 6), (16, 8, 3, 3), {"dilation": 2, "padding": 2}, "gelu"),
    "grouped": ((2, 12, 8, 8), (18, 4, 3, 3), {"groups": 3, "strides": (1, 3)}, "bias clip"),
    "wide groups": ((2, 32, 5, 5), (48, 16, 3, 3), {"groups": 2}, "bias"),
    "widening groups": (
        (3, 24, 9, 7),
        (72, 8, 2, 2),
        {"groups": 3, "strides": 2},
        "bias scale residual silu",
    ),
    "many groups": ((2, 216, 5, 4), (216, 24, 3, 3), {"groups": 9, "padding": 1}, "bias relu"),
    "depthwise": ((2, 8, 9, 9), (8, 1, 5, 5), {"groups": 8, "padding": 2}, "bias relu"),
    "depthwise, strided": (
        (3, 100, 13, 22),
        (100, 1, 3, 3),
        {"groups": 100, "strides": 2, "padding": (0, 3, 1, 1)},
        "scale bias residual silu",
    ),
    "depthwise, dilated": (
        (2, 192, 45),
        (192, 1, 9),
        {"groups": 192, "dilation": 3, "padding": 5},
        "",
    ),
    "depthwise, odd": ((2, 6, 7, 7), (6, 1, 3, 3), {"groups": 6}, "bias"),
    "depthwise, 101 channels": ((2, 101, 6, 9), (101, 1, 3, 3), {"groups": 101}, "bias residual"),
    "uneven": ((2, 8, 8, 7), (8, 8, 3, 3), {"strides": 2, "padding": (0, 3, 1, 1)}, "bias"),
    "one pixel": ((2, 8, 3, 3), (8, 8, 3, 3), {"padding": 1, "strides": 3}, "residual bias"),
    "long window": ((2, 3, 500), (4, 3, 401), {"strides": 5, "padding": 4}, "bias relu"),
    "deep": ((2, 56, 19, 18), (7, 56, 3, 3), {"padding": 1}, "scale bias"),
    "volume": ((2, 4, 5, 6, 7), (8, 4, 3, 2, 3), {"padding": 1, "strides": 2}, "bias relu"),
    "transposed": (
        (2, 8, 5, 4),
        (8, 6, 3, 4),
        {"strides": 2, "padding": 1, "output_padding": (1, 0)},
        "bias relu",
    ),
    "transposed, with holes": ((2, 6, 7), (6, 2, 2), {"strides": 4, "groups": 2}, "bias"),
    "transposed volume": ((2, 4, 3, 4, 3), (4, 8, 2, 3, 2), {"dilation": 2, "strides": 2}, ""),
}


def in_float64(name, x, w, **options):
    """torch pads both ends alike."""
    x, w, padding = torch.tensor(x), torch.tensor(w), options.pop("padding", 0)
    if isinstance(padding, tuple):
        x, padding = torch.nn.functional.pad(x, [padding[i] for i in (1, 3, 0, 2)]), 0
    convolve = getattr(torch, f"conv{'_transpose' * ('transposed' in name)}{x.ndim - 2}d")
    return convolve(x, w, stride=options.pop("strides", 1), padding=padding, **options).numpy()


def in_relax(name, x, w, **options):
    convolve = getattr(op.nn, f"conv{x.ty.ndim - 2}d{'_transpose' * ('transposed' in name)}")
    return convolve(x, w, **options)


def arrays_of(name, dtype):
    x, w, options, steps = CASES[name]
    shape = in_float64(name, np.zeros(x), np.zeros(w), **options).shape
    vector = (shape[1], *[1] * (len(shape) - 2))
    operands = {"bias": vector, "scale": vector, "residual": shape}
    arrays = normal(dtype, x=x, w=w, **{k: v for k, v in operands.items() if k in steps})
    return arrays | {"w": (arrays["w"] / np.sqrt(np.prod(w[1:]))).astype(dtype)}


def layer(name, convolve, x, w, **operands):
    y, is_relax = convolve(name, x, w, **CASES[name][2]), convolve is in_relax
    for step in CASES[name][3].split():
        if step in operands:
            y = y * operands[step] if step == "scale" else y + operands[step]
        elif step == "clip":
            y = (op if is_relax else np).clip(y, 0.0, 1.5)
        else:
            y = getattr(op.nn, step)(y) if is_relax else ACTIVATIONS[step].reference(y)
    return {"y": y}


def module_of(name, arrays, symbols=None):
    return function_of(lambda **given: layer(name, in_relax, **given), arrays, symbols)


def convolutions(mod, target, **options):
    report = relax_blas.explain(mod, target, **options)
    found = [each for each in report.operations if each.kind == "conv"]
    assert found and [each.reason for each in found if not each.backend] == []
    return found


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("name", CASES)
def test_values(target, name, dtype):
    arrays = arrays_of(name, dtype)
    mod = module_of(name, arrays)
    (found,) = convolutions(mod, target)
    assert "bias" in found.fused or "bias" not in arrays
    assert_near(run(mod, target, arrays), layer(name, in_float64, **exactly(arrays)), 3)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", ["stem", "residual", "silu", "depthwise", "transposed"])
def test_nan_reaches_its_own_windows_and_no_others(target, name, dtype):
    arrays = arrays_of(name, dtype)
    arrays["x"][1, 2, 3, 1] = np.nan
    (result,) = run(module_of(name, arrays), target, arrays)
    expected = layer(name, in_float64, **exactly(arrays))["y"]
    np.testing.assert_array_equal(np.isnan(result.astype(float)), np.isnan(expected))


def test_a_symbolic_batch_and_size(target):
    arrays = normal("bfloat16", x=(2, 3, 13, 11), w=(16, 3, 7, 7), bias=(16, 1, 1))
    mod = module_of("stem", arrays, {2: "batch", 13: "height"})
    convolutions(mod, target)
    device = tvm.device_from_target(target)
    main = relax.VirtualMachine(tvm.compile(mod, target), device)["main"]
    for batch, height in (1, 1), (5, 30):
        arrays |= normal("bfloat16", x=(batch, 3, height, 11))
        results = main(*(tvm.runtime.tensor(x, device) for x in arrays.values()))
        assert_near([results[0].numpy()], layer("stem", in_float64, **exactly(arrays)), 3)


def test_channels_that_are_last_already_are_read_in_place(target):
    arrays = normal("float32", x=(2, 7, 6, 8), w=(4, 3, 3, 8))
    layouts = {"data_layout": "NHWC", "kernel_layout": "OHWI"}
    mod = function_of(lambda x, w: {"y": op.nn.conv2d(x, w, **layouts)}, arrays)
    assert operators(relax_blas.Offload(target)(mod)) == ["call_dps_packed"]
    first = (np.moveaxis(x, -1, 1) for x in exactly(arrays).values())
    assert_near(run(mod, target, arrays), {"y": np.moveaxis(in_float64("", *first), 1, -1)})


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90a", "sm_120"])
@pytest.mark.parametrize("name", CASES)
def test_cudnn_takes_each(name, architecture):
    mod = module_of(name, arrays_of(name, "float16"))
    assert [
        each.backend for each in convolutions(mod, cuda_target(architecture), backends=["cudnn"])
    ] == ["cudnn"]


@pytest.mark.parametrize(
    ("name", "architecture"), [("depthwise, strided", "sm_80"), ("depthwise, dilated", "sm_120")]
)
def test_depthwise_kernels_are_generated(name, architecture):
    mod, target = module_of(name, arrays_of(name, "float16")), cuda_target(architecture)
    assert [each.backend for each in convolutions(mod, target, backends=["cutlass"])] == ["cutlass"]
    assert "call_dps_packed" in operators(relax_blas.Offload(target, ["cutlass"])(mod))


@pytest.mark.gpu
@pytest.mark.parametrize("tactic", ["strips of 2", "strips of 4", "strips of 7", "strips of 8"])
def test_depthwise_strips_of_symbolic_images(cutlass, tactic):
    arrays = normal("float16", x=(2, 8, 11, 13), w=(8, 1, 5, 5), bias=(8, 1, 1))
    mod = module_of("depthwise", arrays, {2: "batch", 11: "height", 13: "width"})
    convolutions(mod, cutlass.target, backends=["cutlass"])
    with with_tactic(tactic, "conv"):
        main = cutlass.load(cutlass.offload(mod))["main"]
    for shape in (1, 8, 1, 1), (3, 8, 6, 15), (40, 8, 130, 257):
        arrays |= normal("float16", x=shape)
        (result,) = main(*cutlass.tensors(arrays.values()))
        assert_near([result.numpy()], layer("depthwise", in_float64, **exactly(arrays)), 1)


@pytest.mark.parametrize("name", ["grouped", "wide groups", "depthwise", "transposed", "volume"])
def test_the_bias_is_added_before_the_sums_are_rounded(target, name):
    """It cancels sums that bfloat16 cannot hold."""
    arrays = arrays_of(name, "bfloat16")
    arrays["x"][:], arrays["w"][:] = 1 + 2**-7, 1 + 2**-7
    sums = in_float64(name, *list(exactly(arrays).values())[:2], **CASES[name][2])
    arrays["bias"][:] = -np.floor(sums.max())
    expected = layer(name, in_float64, **exactly(arrays))["y"]

    def widened(**given):
        emit = relax.BlockBuilder.current().emit
        y = layer(name, in_relax, **{k: emit(op.astype(x, "float32")) for k, x in given.items()})
        return {"y": op.astype(y["y"], "bfloat16")}

    (actual,) = run(function_of(widened, arrays), target, arrays)
    np.testing.assert_allclose(actual.astype(float), expected, rtol=2**-8, atol=1e-4)


@pytest.mark.parametrize(("groups", "backend"), [(16, "cutlass"), (2, "cudnn"), (1, "cudnn")])
def test_two_residuals_and_a_batch_norm_are_one_epilogue(target, groups, backend):
    """The norm's scale is float32, and the other five operands are not."""
    images, vectors = (3, 7, 9, 16), dict.fromkeys(["bias", "mean", "shift"], 16)
    arrays = normal("bfloat16", x=images, w=(16, 3, 3, 16 // groups), branch=images, **vectors)
    arrays |= normal("float32", scale=16)

    def epilogue(y, x, branch, bias, mean, shift, scale):
        return (y + bias + branch + x - mean) * scale + shift

    def widened(**given):
        emit = relax.BlockBuilder.current().emit
        wide = {name: emit(op.astype(x, "float32")) for name, x in given.items()}
        layouts = {"data_layout": "NHWC", "kernel_layout": "OHWI"}
        y = op.nn.conv2d(wide["x"], wide.pop("w"), padding=1, groups=groups, **layouts)
        return {"y": op.astype(epilogue(y, **wide), "bfloat16")}

    mod, exact = function_of(widened, arrays), exactly(arrays)
    (found,) = convolutions(mod, cuda_target())
    assert (found.backend, "scale" in found.fused) == (backend, True)
    first = (np.moveaxis(x, -1, 1) for x in (exact["x"], exact.pop("w")))
    y = np.moveaxis(in_float64("", *first, padding=1, groups=groups), 1, -1)
    assert_near(run(mod, target, arrays), {"y": epilogue(y, **exact)}, 3)


@pytest.mark.parametrize(
    ("channels", "vectors", "backend"),
    [(7, 0, "cudnn"), (7, 1, "cutlass"), (7, 9, "cutlass"), (8, 0, "cutlass"), (8, 9, "cutlass")],
)
def test_cudnns_launch_for_a_depthwise_epilogue_counts_against_it(channels, vectors, backend):
    """The generated kernel takes eight tensors, so with nine both need two launches."""
    shapes = {f"v{i}": channels for i in range(vectors)}
    arrays = normal("float16", x=(2, 5, 5, channels), w=(channels, 3, 3, 1), **shapes)

    def build(x, w, **given):
        y = op.nn.conv2d(x, w, groups=channels, data_layout="NHWC", kernel_layout="OHWI")
        for index, vector in enumerate(given.values()):
            y = y * vector if index % 2 else y + vector
        return {"y": y}

    (found,) = convolutions(function_of(build, arrays), cuda_target())
    assert found.backend == backend


@pytest.mark.parametrize(
    ("groups", "channels", "filters", "splits", "fused_steps"),
    [
        (1, 24, 48, False, 1),
        (4, 32, 32, False, 1),
        (2, 32, 64, True, 1),
        (8, 24, 24, True, 1),
        (9, 24, 24, False, 0),
    ],
)
def test_groups_for_which_cudnn_has_no_kernel(groups, channels, filters, splits, fused_steps):
    shapes = {"x": (2, groups * channels, 5, 5), "w": (groups * filters, channels, 3, 3)}
    arrays = normal("float16", **shapes, bias=(groups * filters, 1, 1))
    mod = function_of(lambda x, w, bias: {"y": op.nn.conv2d(x, w, groups=groups) + bias}, arrays)
    functions = relax_blas.Partition(cuda_target(), ["cudnn"])(mod).functions.values()
    (job,) = (read_job(BACKENDS["cudnn"], x)[0] for x in functions if "Codegen" in x.attrs)
    plan = BACKENDS["cudnn"].implementations["conv"].plan(job)
    assert (plan["splits_groups"], plan["fused_steps"]) == (splits, fused_steps)


def test_the_report_names_what_is_left_to_tvm():
    arrays = {"x": np.ones((1, 2, 5, 5), "int32"), "w": np.ones((2, 2, 3, 3), "int32")}
    report = relax_blas.explain(function_of(lambda x, w: {"y": op.nn.conv2d(x, w)}, arrays), "llvm")
    assert "0 of 1 convolutions offloaded" in str(report)
    assert "Left to TVM: main.y (conv): it is not of bytes" in str(report)


@pytest.mark.parametrize("name", ["residual", "grouped", "transposed", "transposed, with holes"])
def test_the_tuners_reference_tells_right_from_wrong(cpu, name):
    conv = cpu.described(module_of(name, arrays_of(name, "bfloat16")))
    inputs, specs = made_up_arguments(conv, [])
    (output,) = cpu.tensors([np.zeros(specs[-1][1], specs[-1][0])])
    cpu.function_of(conv)(*cpu.tensors(inputs), output)
    reference = ConvReference(conv, [], inputs)
    assert reference.accepts([output.numpy()])
    assert not reference.accepts([np.roll(output.numpy(), 1, -1)])


@pytest.mark.filterwarnings("error")
@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "tactics"), [("residual", "heuristic"), ("depthwise", ("heuristic", "strips"))]
)
def test_tuning(cudnn, tmp_path, name, tactics):
    arrays = arrays_of(name, "bfloat16")
    mod, options = module_of(name, arrays), {"tune": True, "records": tmp_path}
    assert convolutions(mod, cudnn.target, **options)[0].tactic.startswith(tactics)
    results = run(cudnn.offload(mod, **options), cudnn.target, arrays)
    assert_near(results, layer(name, in_float64, **exactly(arrays)), 3)


@pytest.mark.parametrize("seed", range(24))
def test_small_groups_on_the_cpu(cpu, seed):
    """Their sizes reach beyond one box of pixels, and their groups beyond one task."""
    random, rank, name = np.random.default_rng(seed), seed % 3 + 1, "transposed" * (seed % 4 == 0)
    groups, channels, filters = random.choice([2, 19]), *random.choice([1, 1, 3], 2)
    options = {
        "groups": int(groups),
        "strides": random.integers(1, 4, rank).tolist(),
        "dilation": random.integers(1, 3, rank).tolist(),
        "padding": int(random.integers(3)),
    }
    pixels = random.integers(7, (9000, 150, 16)[rank - 1], rank)
    weight = (groups * channels, filters) if name else (groups * filters, channels)
    shapes = {"x": (2, groups * channels, *pixels), "w": (*weight, *random.integers(1, 5, rank))}
    arrays = normal("float32", **{key: tuple(map(int, shape)) for key, shape in shapes.items()})
    mod = function_of(lambda x, w: {"y": in_relax(name, x, w, **options)}, arrays)
    (actual,) = cpu.load(cpu.offload(mod))["main"](*cpu.tensors(arrays.values()))
    convolutions(mod, cpu.target)
    expected = in_float64(name, *exactly(arrays).values(), **options)
    np.testing.assert_allclose(actual.numpy(), expected, rtol=0, atol=5e-5)
