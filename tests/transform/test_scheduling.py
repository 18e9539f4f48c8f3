"""Large kernels: a GPU's thread takes several elements, and a CPU's threads take a part each."""

import numpy as np
import pytest
import tvm
from tvm import relax
from tvm.relax import op
from tvm.script import ir as I
from tvm.script import relax as R
from tvm.script import tirx as T

import relax_blas
from relax_blas.host.processor import cpu_target
from relax_blas.transform.scheduling import schedule_large_kernels
from support.functions import function_of, normal, run
from support.platforms import cuda_target

ARRAYS = normal("bfloat16", x=(733, 1, 801), y=(801, 733))
THIS_CPU = tvm.target.Target({**cpu_target().export(), "libs": ["cblas"]})


def steps(x, y):
    total = op.astype(x, "float32") + op.astype(op.reshape(y, x.ty.shape), "float32")
    return {
        "sum": total,
        "moved": op.permute_dims(y),
        "signs": op.concat([y, y], 1) > relax.const(0, "bfloat16"),
        "rows": op.max(y, 1),
    }


def test_they_are_scheduled_and_compile():
    target = cuda_target()
    mod = schedule_large_kernels(relax_blas.Offload(target)(function_of(steps, ARRAYS)), target)
    assert mod.script().count("T.unroll(T.int64(8))") >= 6
    tvm.compile(mod, target)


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
    assert schedule_large_kernels(cpu.offload(mod), cpu.target).script().count('.in_parts"') >= 4
    x, y, w = (each.astype(float) for each in arrays.values())
    total = (x + y.reshape(x.shape)).astype("float32")
    expected = total, y.T, np.hstack([y, y]) > 0, y.max(1), total.astype("bfloat16"), w
    target = tvm.target.Target({"kind": "llvm", "libs": ["cblas"]})
    for actual, wanted in zip(run(mod, target, arrays), expected, strict=True):
        np.testing.assert_array_equal(actual.astype(float), wanted.astype(float))


def test_a_module_with_nothing_offloaded_does_not_need_our_threads(cpu):
    mod = cpu.offload(function_of(steps, ARRAYS))
    assert "in_parts" not in schedule_large_kernels(mod, cpu.target).script()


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
    scheduled = schedule_large_kernels(relax_blas.Offload(THIS_CPU)(mod), THIS_CPU)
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
    assert loops == 3
    np.testing.assert_array_equal(actual, np.concatenate([x, -x])[1:518])


def test_a_chain_ends_at_a_value_that_is_read_elsewhere():
    def results(x, turn):
        returned, turned = x + x, x * x
        return {"returned": returned, "later": returned * x, "both": turn(turned) + turned}

    arrays = normal("float32", x=(400, 400))
    actual, loops = on_our_threads(lambda x: results(x, op.permute_dims), arrays)
    assert loops == 4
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
    assert loops >= 6
    for ours, exact in zip(actual, results(np, arrays["x"].astype(float)).values(), strict=True):
        np.testing.assert_allclose(ours, exact, rtol=4 * np.finfo("float32").eps)
