"""What is grouped into one kernel, and that grouping changes no result."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import tvm
from tvm import relax
from tvm.relax import op
from tvm.script import ir as I
from tvm.script import relax as R
from tvm.script import tirx as T

import relax_blas
from relax_blas.host.processor import cpu_target
from support.cases.fusions import LAUNCHES
from support.functions import assert_near, function_of, normal, operators, run
from support.gpu_schedules import gpu_schedules
from support.models import Function
from support.platforms import cuda_target

ARRAYS = normal("bfloat16", x=(733, 1, 801), y=(801, 733))
THIS_CPU = tvm.target.Target({**cpu_target().export(), "libs": ["cblas"]})


@pytest.mark.parametrize("case", LAUNCHES)
def test_launches_on_a_gpu(case):
    build, count = LAUNCHES[case]
    mod = function_of(build, {"x": np.empty((1024, 1024), "float32")})
    operations = relax_blas.explain(mod, cuda_target(), []).operations
    assert sum(each.kind == "fusion" for each in operations) == count
    assert relax_blas.Offload(cuda_target(), [])(mod)["main"].script().count("R.call_tir(") == count


def test_constants_that_fold_an_operator_or_do_not_fit_its_arithmetic(target):
    """A product of int64 is computed in uint64."""
    arrays = {"x": np.int64([2**40, -5, 0]), "flags": np.bool_([True, False, True])}

    def build(x, flags):
        return {
            "and": op.logical_and(flags, relax.const(True)),
            "where": op.where(relax.const(False), x + x, x),
            "product": x * relax.const(-3, "int64"),
        }

    mod = relax_blas.Offload(target)(function_of(build, arrays))
    results = [each.tolist() for each in run(mod, target, arrays)]
    assert results == [[True, False, True], [2**40, -5, 0], [-3 * 2**40, 15, 0]]


def test_index_arithmetic_is_neither_loaded_nor_checked():
    def build(x):
        return F.pad(x.roll(3, 1), (2, 2), mode="reflect")

    x = torch.randn(4, 56, 96)
    mod = relax_blas.from_torch(Function(build), (x,))
    fused = relax_blas.Offload(cuda_target())(mod)
    assert operators(fused) == ["call_tir"] and "assertfail" not in fused.script()
    main = relax.VirtualMachine(tvm.compile(mod, THIS_CPU), tvm.cpu())["main"]
    np.testing.assert_array_equal(main(tvm.runtime.tensor(x.numpy())).numpy(), build(x))


def test_a_large_norm_of_gathered_rows_is_one_kernel(target):
    def build(table, ids, w):
        return {"y": op.nn.rms_norm(op.take(table, ids, 0), w)}

    arrays = normal("float32", table=(9, 512)) | {
        "ids": np.arange(2048) % 9,
        "w": np.ones(512, "float32"),
    }
    mod = function_of(build, arrays)
    assert [each.kind for each in relax_blas.explain(mod, cuda_target()).operations] == ["fusion"]
    rows = arrays["table"].astype(float)[arrays["ids"]]
    exact = rows / np.sqrt((rows * rows).mean(1, keepdims=True) + 1e-5)
    assert_near(run(mod, target, arrays), {"y": exact})


@pytest.mark.parametrize(
    ("shape", "kind"), [((8192, 1024), "fusion"), ((512, 1024), "rows"), ((2048, 4096), "rows")]
)
def test_very_many_short_rows_are_a_fusion(shape, kind):
    mod = function_of(lambda x: {"y": op.nn.softmax(x)}, {"x": np.empty(shape, "float16")})
    assert [each.kind for each in relax_blas.explain(mod, cuda_target()).operations] == [kind]


def test_identical_layers_share_a_kernel():
    def build(x, w):
        for _ in range(3):
            x = op.flip(op.matmul(x, w), 0) * x
        return {"y": x}

    mod = relax_blas.Offload("llvm")(function_of(build, normal("float32", x=(8, 8), w=(8, 8))))
    assert [name.name_hint for name in mod.functions if name.name_hint != "main"] == [
        "fusion_flip_multiply"
    ]
    assert relax.analysis.check_well_formed(mod)


@pytest.mark.parametrize("symbols", [None, {301: "m", 2051: "n"}])
def test_every_run_gives_the_same_bits_and_keeps_denormals(target, symbols):
    def build(x):
        return {
            "all": op.sum(x),
            "columns": op.sum(x, 0),
            "rows": op.sum(x + x * relax.const(0.5), 1),
        }

    steps = np.random.default_rng(0).integers(0, 4, (301, 2051)) * 2
    tiny = {"x": steps.astype("int32").view("float32")}
    mod = function_of(build, tiny, symbols)
    device = tvm.device_from_target(target)
    main = relax.VirtualMachine(tvm.compile(mod, target), device)["main"]

    def bits(x):
        return [y.numpy().view("int32").tolist() for y in main(tvm.runtime.tensor(x, device))]

    assert bits(tiny["x"]) == [
        x.tolist() for x in (steps.sum(), steps.sum(0), steps.sum(1) * 3 // 2)
    ]
    x = normal("float32", x=steps.shape)["x"]
    assert bits(x) == bits(x) == bits(x)


@pytest.mark.parametrize("shape", [(0, 5), (5, 0), (1, 1), (3, 1025), (1500, 2)])
def test_one_kernel_serves_every_size(target, shape):
    def results(ops, x):
        centered = x - ops.sum(x, 1, keepdims=True)
        return {"y": centered, "columns": ops.sum(x, 0), "scan": ops.cumsum(x, 1)}

    mod = function_of(lambda x: results(op, x), normal("float32", x=(2, 3)), {2: "m", 3: "n"})
    x = np.random.default_rng(0).integers(-9, 9, shape).astype("float32")
    found = run(mod, target, {"x": x})
    if target.kind.name == "llvm" and x.size < 10:
        with gpu_schedules():
            found += run(mod, target, {"x": x})
    for actual, wanted in zip(found, [*results(np, x).values()] * 2, strict=False):
        np.testing.assert_array_equal(actual, wanted)


@pytest.mark.parametrize("kind", ["llvm", "cuda", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_what_tvms_gpu_scheduler_fails_on(kind):
    def build(x, w, a):
        pooled = F.max_pool2d(F.conv2d(x, w), 3, 2, ceil_mode=True)
        return (
            pooled,
            F.conv2d(x, w, padding="same", dilation=2),
            torch._int_mm(a, a.T.contiguous()),
        )

    generator = torch.Generator().manual_seed(0)
    x, w, a = (
        torch.randint(-3, 4, shape, generator=generator)
        for shape in ((2, 4, 12, 14), (4, 4, 3, 3), (128, 258))
    )
    inputs = {"x": x.float(), "w": w.float(), "a": a.to(torch.int8)}
    sizes = ({2: torch.export.Dim.AUTO, 3: torch.export.Dim.AUTO}, None, None)
    mod = relax_blas.from_torch(Function(build), tuple(inputs.values()), (sizes,))
    target = {"llvm": cpu_target, "cuda": cuda_target}.get(
        kind, lambda: tvm.target.Target.from_device(tvm.cuda())
    )()
    lowered = relax_blas.Offload(target, [])(mod)
    assert "R.matmul" not in lowered.script() or kind == "llvm"
    if kind == "cuda":
        tvm.compile(lowered, target)
        return
    for actual, wanted in zip(
        run(lowered, target, {k: v.numpy() for k, v in inputs.items()}),
        build(**inputs),
        strict=True,
    ):
        np.testing.assert_array_equal(actual, wanted)


def steps(x, y):
    total = op.astype(x, "float32") + op.astype(op.reshape(y, x.ty.shape), "float32")
    return {
        "sum": total,
        "moved": op.permute_dims(y),
        "signs": op.concat([y, y], 1) > relax.const(0, "bfloat16"),
        "rows": op.max(y, 1),
    }


@pytest.mark.gpu
def test_values():
    target = tvm.target.Target(
        {**relax_blas.host.devices.best_target().export(), "libs": ["cublas"]}
    )
    x, y = (each.astype(float) for each in ARRAYS.values())
    expected = (x + y.reshape(x.shape)).astype("float32"), y.T, np.hstack([y, y]) > 0, y.max(1)
    for actual, wanted in zip(
        run(function_of(steps, ARRAYS), target, ARRAYS), expected, strict=True
    ):
        np.testing.assert_array_equal(actual.astype(float), wanted)


@pytest.mark.parametrize("symbols", [None, {733: "m"}])
def test_a_cpus_threads_share_them(cpu, symbols):
    def with_product(x, y, w):
        narrowed = op.astype(steps(x, y)["sum"], "bfloat16")
        return steps(x, y) | {
            "rounded": op.astype(narrowed, "float32"),
            "square": op.matmul(w, w),
        }

    arrays = ARRAYS | {"w": np.eye(3, dtype="float32")}
    mod = function_of(with_product, arrays, symbols)
    assert cpu.offload(mod).script().count('.in_parts"') >= 2
    x, y, w = (each.astype(float) for each in arrays.values())
    total = (x + y.reshape(x.shape)).astype("float32")
    expected = total, y.T, np.hstack([y, y]) > 0, y.max(1), total.astype("bfloat16"), w
    target = tvm.target.Target({"kind": "llvm", "libs": ["cblas"]})
    for actual, wanted in zip(run(mod, target, arrays), expected, strict=True):
        np.testing.assert_array_equal(actual.astype(float), wanted.astype(float))


def test_a_module_with_nothing_offloaded_does_not_need_our_threads(cpu):
    assert "in_parts" not in cpu.offload(function_of(steps, ARRAYS)).script()


def test_shared_operators_are_not_simplified_together(cpu):
    def build(x, i, j, w):
        kept = op.where(i - j <= relax.const(0, "int64"), x, relax.const(0, "float32"))
        return {
            "below": kept,
            "absorbed": (x + x * x * x) - x * x * x,
            "square": op.matmul(w, w),
        }

    arrays = normal("float32", x=(400, 517), w=(3, 3))
    x = arrays["x"] * 1e4
    arrays = {"x": x, "i": np.arange(517), "j": np.arange(400)[:, None], "w": arrays["w"]}
    target = tvm.target.Target({"kind": "llvm", "libs": ["cblas"]})
    below, absorbed, _ = run(function_of(build, arrays, {400: "m"}), target, arrays)
    np.testing.assert_array_equal(below, np.tril(x))
    np.testing.assert_array_equal(absorbed, (x + x * x * x) - x * x * x)


def on_our_threads(build, arrays, symbols=None):
    """The results, and the number of shared loops. A matmul brings the threads."""
    arrays = arrays | {"w": np.eye(3, dtype="float32")}
    mod = function_of(lambda w, **x: build(**x) | {"square": op.matmul(w, w)}, arrays, symbols)
    scheduled = relax_blas.Offload(THIS_CPU)(mod)
    return run(mod, THIS_CPU, arrays)[:-1], scheduled.script().count('.in_parts"')


@pytest.mark.parametrize("symbols", [None, {400: "m", 517: "n"}])
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_a_chain_is_one_loop_that_rounds_each_step(dtype, symbols):
    def chain(x, y, row):
        product = x * y
        total = product + row
        return total * total - product * row + x

    arrays = normal(dtype, x=(400, 1, 517), y=(400, 1, 517), row=(517,))
    (actual,), loops = on_our_threads(lambda **x: {"z": chain(**x)}, arrays, symbols)
    assert loops == 1
    np.testing.assert_array_equal(actual, chain(**arrays))


def test_a_chain_reads_a_tensor_whose_size_is_an_expression():
    def build(x):
        n = x.ty.shape[0]
        middle = op.strided_slice(op.concat([x, -x]), [0], [1], [n + 1], assume_inbound=True)
        return {"y": op.astype(middle, "float64")}

    x = normal("float32", x=(517,))["x"]
    (actual,), loops = on_our_threads(build, {"x": x}, {517: "n"})
    assert loops == 1
    np.testing.assert_array_equal(actual, np.concatenate([x, -x])[1:518])


def test_a_value_that_is_read_elsewhere_is_stored_or_computed_again():
    def results(x, turn):
        returned, turned = x + x, x * x
        return {"returned": returned, "later": returned * x, "both": turn(turned) + turned}

    arrays = normal("float32", x=(400, 400))
    actual, loops = on_our_threads(lambda x: results(x, op.permute_dims), arrays)
    assert loops == 1
    np.testing.assert_array_equal(actual, list(results(arrays["x"], np.transpose).values()))


def test_a_chain_rounds_to_bfloat16():
    arrays = normal("bfloat16", x=(400, 517), y=(400, 517))
    (actual,), _ = on_our_threads(lambda x, y: {"z": x * y + x}, arrays)
    np.testing.assert_array_equal(actual, arrays["x"] * arrays["y"] + arrays["x"])


def test_a_chain_does_not_reach_across_a_write():
    @I.ir_module
    class Module:
        @T.prim_func(private=True, s_tir=True)
        def clear(x: T.Buffer((400, 517), "float32")):
            x[3, 5] = T.float32(0)

        @R.function
        def main(x: R.Tensor((400, 517), "float32")):
            with R.dataflow():
                own = R.matmul(x, R.ones((517, 517), "float32"))
                doubled = R.add(own, own)
                cleared = R.call_tir_inplace(
                    Module.clear, (own,), 0, R.Tensor((400, 517), "float32")
                )
                result = (R.subtract(doubled, cleared),)
                R.output(result)
            return result

    expected = np.full((400, 517), 517, "float32")
    expected[3, 5] *= 2
    (actual,) = run(Module, THIS_CPU, {"x": np.ones((400, 517), "float32")})
    np.testing.assert_array_equal(actual, expected)


def test_an_index_is_checked_in_a_chain():
    def build(table, ids):
        return {"y": op.take(table, ids, 0) * relax.const(2, "float32")}

    arrays = normal("float32", table=(9, 517)) | {"ids": np.arange(400) % 18 - 9}
    (actual,), loops = on_our_threads(build, arrays)
    assert loops == 1
    np.testing.assert_array_equal(actual, 2 * arrays["table"][arrays["ids"]])
    for place in (0, -1):
        ids = arrays["ids"].copy()
        ids[place] = 9
        with pytest.raises(IndexError, match="out of range"):
            on_our_threads(build, arrays | {"ids": ids})


@pytest.mark.parametrize("symbols", [None, {37: "n"}])
def test_reductions_along_outer_axes(symbols):
    def results(ops, x):
        sums = {"sum": ops.sum(x, (0, 1)), "kept": ops.sum(x, 1, keepdims=True)}
        return sums | {"max": ops.max(x, 0), "mean": ops.mean(x, 0), "std": ops.std(x, (0, 1))}

    arrays = {"x": np.random.default_rng(0).uniform(1, 2, (600, 20, 37)).astype("float32")}
    actual, loops = on_our_threads(lambda x: results(op, x), arrays, symbols)
    assert loops >= 3
    for ours, exact in zip(actual, results(np, arrays["x"].astype(float)).values(), strict=True):
        np.testing.assert_allclose(ours, exact, rtol=4 * np.finfo("float32").eps)
