"""Large kernels: a GPU's thread takes several elements, and a CPU's threads take a part each."""

import numpy as np
import pytest
import tvm
from tvm import relax

import relax_blas
from relax_blas.transform.scheduling import schedule_large_kernels
from support.functions import function_of, normal, run
from support.platforms import cuda_target

ARRAYS = normal("bfloat16", x=(733, 1, 801), y=(801, 733))


def steps(x, y):
    total = relax.op.astype(x, "float32") + relax.op.astype(
        relax.op.reshape(y, x.ty.shape), "float32"
    )
    return {
        "sum": total,
        "moved": relax.op.permute_dims(y),
        "signs": relax.op.concat([y, y], 1) > relax.const(0, "bfloat16"),
        "rows": relax.op.max(y, 1),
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
        narrowed = relax.op.astype(steps(x, y)["sum"], "bfloat16")
        return steps(x, y) | {
            "rounded": relax.op.astype(narrowed, "float32"),
            "square": relax.op.matmul(w, w),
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
        kept = relax.op.where(i - j <= relax.const(0, "int64"), x, relax.const(0, "float32"))
        return {
            "below": kept,
            "absorbed": (x + x * x * x) - x * x * x,
            "square": relax.op.matmul(w, w),
        }

    arrays = normal("float32", x=(400, 517), w=(3, 3))
    x = arrays["x"] * 1e4
    arrays = {"x": x, "i": np.arange(517), "j": np.arange(400)[:, None], "w": arrays["w"]}
    target = tvm.target.Target({"kind": "llvm", "libs": ["cblas"]})
    below, absorbed, _ = run(function_of(build, arrays, {400: "m"}), target, arrays)
    np.testing.assert_array_equal(below, np.tril(x))
    np.testing.assert_array_equal(absorbed, (x + x * x * x) - x * x * x)
