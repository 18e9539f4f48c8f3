"""Elementwise operators, casts, reductions and indexing, as a TVM user writes them."""

import itertools
import re

import ml_dtypes
import numpy as np
import pytest
import tvm
import tvm_ffi
from tvm import relax
from tvm.relax import op

from relax_blas import Offload, ops
from relax_blas.host.processor import cpu_target
from relax_blas.target_libs import stock_pipeline
from relax_blas.transform.lowering import lower
from support.cases.primitives import (
    CASES,
    EVERY_CASE,
    LLVM,
    MORE_CASES,
    READS,
    TABLE,
    drawn_functions,
)
from support.hip_stand_in.platform import rocm_target
from support.index_errors import raises_index_error
from support.operators import Operators
from support.platforms import compiles, cuda_target

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.mark.parametrize(
    "case", [*CASES, *(pytest.param(name, marks=pytest.mark.exhaustive) for name in MORE_CASES)]
)
def test_values(target, case):
    EVERY_CASE[case]().check(target)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("target", [cpu_target(), LLVM], ids=["this CPU", "any CPU"])
def test_functions_on_the_cpu_are_precise(target, dtype):
    drawn_functions(dtype).check(target)


def test_activations_on_the_cpu_run_in_vectors():
    g = Operators()
    for i, function in enumerate((op.exp, op.log, op.tanh, op.sigmoid, op.nn.gelu, op.sin)):
        x = g.input(np.zeros(4096 + 64 * i, "float32"))  # Equal sizes would share a kernel.
        g.expect(function.__name__, function(x), None)
    source = g.compile(LLVM).mod.imports[0].inspect_source("ll")
    assert len(re.findall(r"^define .*_compute_", source, re.MULTILINE)) == 6
    for kernel in re.findall(r"^define [^\n]*_compute_.*?^}", source, re.MULTILINE | re.DOTALL):
        assert re.search(r"store <\d+ x float>", kernel)
        assert not re.search(r"@(llvm\.)?(exp|log|log1p|tanh|erf)f?\b", kernel)


@pytest.mark.exhaustive
@pytest.mark.parametrize("case", EVERY_CASE)
def test_values_after_a_bare_offload(case):
    EVERY_CASE[case]().check(LLVM, fused=False)


@pytest.mark.exhaustive
@pytest.mark.parametrize("case", EVERY_CASE)
def test_every_case_compiles_for_cuda(case):
    assert compiles(cuda_source(EVERY_CASE[case]()))


def cuda_source(g):
    return g.compile(cuda_target()).mod.imports[0].imports[0].inspect_source()


ACCESSES = {name: ours for name, (ours, _) in READS.items()} | {
    "take of FP8": lambda x, i: ops.decode_fp8(op.take(ops.encode_fp8(x), i, 0)),
    "scatter": lambda x, i: op.scatter_elements(x, i, op.astype(i, "float32")),
    "scatter that adds": lambda x, i: op.scatter_elements(x, i, op.astype(i, "float32"), 0, "add"),
    "scatter_nd": lambda x, i: op.scatter_nd(
        x, op.permute_dims(i), op.sum(op.astype(i, "float32"), 0)
    ),
}


@pytest.mark.index_error
@pytest.mark.parametrize(
    ("name", "index"), [*zip(ACCESSES, itertools.cycle([4, -5, 2**40, -(2**40)]))]
)
def test_an_index_out_of_range(target, name, index):
    g, device = Operators(), tvm.device_from_target(target)
    valid = np.array([[0, 3, -3], [2, -1, 0]])
    g.expect(name, ACCESSES[name](g.input(TABLE), g.input(valid)), None)
    main = relax.VirtualMachine(g.compile(target), device)["main"]
    table, good, bad = (
        tvm.runtime.tensor(x, device) for x in (TABLE, valid, np.where(valid == 3, index, valid))
    )
    assert np.isfinite(main(table, good)[0].numpy()).all()
    with raises_index_error(target):
        main(table, bad)[0].numpy()


def test_scatters_count_a_negative_index_from_the_end(target):
    g, ids = Operators(), np.array([[-1, 0], [1, -3]])
    x, values, expected = g.input(TABLE), np.array([7, 8], "float32"), TABLE.copy()
    expected[tuple(ids.T)] = values
    g.expect("scatter_nd", op.scatter_nd(x, g.input(ids), g.input(values)), expected)
    g.check(target)


@pytest.mark.parametrize("index", [3, 4])
def test_a_constant_index_is_checked_as_a_gpu_module_compiles(index):
    g = Operators()
    row = op.take(relax.const(TABLE), relax.const([index]), 0)
    g.expect("sum", g.input(TABLE) + row, None)
    if index < len(TABLE):
        assert "assert" not in cuda_source(g)
    else:
        with pytest.raises(IndexError, match="out of range"):
            cuda_source(g)


def test_the_check_of_an_index_compiles_for_each_gpu():
    g = Operators()
    g.expect("rows", op.take(g.input(TABLE), g.input(np.zeros(5, int)), 0), None)
    source = cuda_source(g)
    assert "__assertfail" in source
    assert compiles(source)
    assert "llvm.trap" in Offload(rocm_target("gfx942"))(g.module()).script()


def test_an_integer_divided_by_zero_is_an_error_on_the_cpu():
    g = Operators()
    g.expect("quotient", op.floor_divide(*(g.input(np.array([n, 1])) for n in (5, 0))), None)
    with pytest.raises(ValueError, match="divided by zero"):
        g.run(LLVM)


def activation(dtype):
    g = Operators()
    x, y = (op.astype(g.input(np.ones((8, 64), dtype)), "float32") for _ in range(2))
    g.expect("gate", op.astype(op.nn.relu(op.tanh(x) * op.nn.silu(y)) / (x - y), dtype), None)
    return g


def test_only_float32_results_pay_for_precision_on_cuda():
    precise, fast = (cuda_source(activation(dtype)) for dtype in ("float32", "bfloat16"))
    for instruction in ("__nv_tanhf", "__nv_expf", "div.rn.f32"):
        assert instruction in precise
        assert instruction not in fast


@pytest.mark.parametrize("target", [LLVM, cuda_target()], ids=["llvm", "cuda"])
def test_mended_operators_fuse_and_are_mended_once(target):
    once = Offload(target)(activation("float32").module())
    assert "R.nn.relu" not in once.script()
    assert tvm_ffi.structural_equal(Offload(target)(once), once)
    built = stock_pipeline(target)(once)
    kernels = [name.name_hint for name in built.functions if name.name_hint != "main"]
    assert len(kernels) == 1, kernels


@pytest.mark.parametrize("target", [LLVM, cuda_target()], ids=["llvm", "cuda"])
def test_an_operator_with_nothing_to_mend_is_not_lowered(target):
    g = Operators()
    x, y = g.input(TABLE), g.input(TABLE)
    g.expect("sum", op.sum(op.astype(op.astype((x - y) * x + y, "float16"), "float32"), 1), None)
    mod = g.module()
    assert tvm_ffi.structural_equal(lower(mod, target), mod)


def test_a_constant_that_is_not_folded_still_suits_a_gpu():
    g = Operators()
    for dtype in ("float32", "float16"):
        constant = relax.const(TABLE, dtype)
        for function in (op.exp, op.log, op.tanh, op.erf, op.sin, op.nn.gelu, op.nn.softplus):
            g.expect(f"{function.__name__} {dtype}", function(constant), None)
    assert "llvm" not in Offload(cuda_target())(g.module()).script()


def test_constants_are_still_folded_for_cuda():
    g = Operators()
    g.expect("scaled", g.input(TABLE) * op.rsqrt(op.exp(relax.const(TABLE))), None)
    assert "sqrt" not in cuda_source(g).split('extern "C"')[-1]


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2"])
def test_a_gpu_encodes_fp8_as_the_table_does(target, dtype):
    g, halves = Operators(), np.arange(1 << 16, dtype="uint32") << 16
    a = np.concatenate([halves, halves + 1]).view("float32")
    limit = float(ml_dtypes.finfo(dtype).max)
    g.expect("codes", ops.encode_fp8(g.input(a), dtype), np.clip(a, -limit, limit))
    assert "cvt.rn.satfinite" in cuda_source(g)
    assert "satfinite" not in Offload(cuda_target("sm_80"))(g.module()).script()
    g.check(target)
