"""`cumsum` and `cumprod`, along any axis and at any length."""

import numpy as np
import tvm
from tvm import relax, tirx
from tvm.relax import op

from relax_blas import Offload
from relax_blas.target_libs import stock_pipeline
from relax_blas.transform.external_allocator import compile_with_external_allocator
from support.gpu_schedules import gpu_schedules
from support.operators import Operators
from support.platforms import cuda_target, modules_of_kind


def scans(long):
    g, random = Operators(), np.random.default_rng(0)
    a = random.integers(-3, 4, (3, 130, 65)).astype("float32")
    symbols = [tirx.Var(name, "int64") for name in "abc"]
    static, symbolic = g.input(a), g.input(a, symbols)
    g.expect("middle", op.cumsum(static, 1), a.cumsum(1))
    g.expect("first", op.cumsum(static, 0, "int32"), a.cumsum(0))
    g.expect("flat", op.cumsum(static), a.cumsum())
    g.expect("exclusive", op.cumsum(symbolic, -1, exclusive=True), a.cumsum(-1) - a)
    g.expect("fused", op.cumsum(symbolic + symbolic, 0) + symbolic, 2 * a.cumsum(0) + a)
    signs = random.choice([-1, 1], (200, 2)).astype("float16")
    before = np.concatenate([np.ones((1, 2)), signs.cumprod(0)[:-1]])
    g.expect("product", op.cumprod(g.input(signs), 0, exclusive=True), before)
    g.expect("of flags", op.cumsum(g.input(a > 0), 1, "int64"), (a > 0).cumsum(1))
    ones = relax.const(np.ones((100, 2), "float32"))
    g.expect("of a constant", op.cumsum(ones, 0), np.ones((100, 2)).cumsum(0))
    odd = np.array([1] * 70 + [np.inf] + [1] * 70 + [-np.inf, 1], "float32")
    with np.errstate(invalid="ignore"):
        g.expect("not finite", op.cumsum(g.input(odd), 0), odd.cumsum())
    tall = random.uniform(1, 2, (long, 2)).astype("float32")
    x = g.input(tall, [tirx.Var("rows", "int64"), 2])
    g.expect("long", op.cumsum(x, 0), tall.cumsum(0, "float64"), 16)
    g.expect("many rows", op.cumsum(x, 1), tall.cumsum(1, "float64"), 1)
    return g


def test_values(target):
    scans(5_000_000 if target.kind.name == "cuda" else 10_000).check(target)


def test_what_follows_the_scan_of_a_constant_is_precise(target):
    g, steps = Operators(), np.full(100, 1000, "float32")
    g.expect(
        "sine", op.sin(op.cumsum(relax.const(steps), 0)), np.sin(steps.cumsum(0, "float64")), 4
    )
    g.check(target)


def test_a_gpus_kernels_give_those_values_one_thread_at_a_time():
    with gpu_schedules():
        scans(300_000).check(tvm.target.Target("llvm"))


def test_no_threads_scalar_is_left_in_global_memory():
    target = cuda_target()
    mod = Offload(target, ["cublas"])(scans(100).module())
    executable = compile_with_external_allocator(mod, target, stock_pipeline(target))
    assert "borrow_workspace" not in executable.mod.imports[0].inspect_source("ll")
    (kernels,) = modules_of_kind("cuda", executable.mod)
    assert "blockIdx.y" not in kernels.inspect_source("cuda")
