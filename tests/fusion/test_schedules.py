"""How a fusion's kernel moves its data and is launched."""

import re

import numpy as np
import pytest
import tvm
from tvm.relax import op
from tvm.script import ir as I
from tvm.script import tirx as T

import relax_blas
from relax_blas.host.processor import cpu_target
from relax_blas.tir.pipelines import GPU_PIPELINE
from support.cases.fusions import LAUNCHES
from support.functions import assert_near, function_of, normal, run
from support.gpu_schedules import gpu_schedules
from support.platforms import cuda_target, modules_of_kind

THIS_CPU = tvm.target.Target({**cpu_target().export(), "libs": ["cblas"]})


def cuda_source(mod):
    compiled = tvm.compile(relax_blas.Offload(cuda_target(), [])(mod), cuda_target())
    return modules_of_kind("cuda", compiled.mod)[0].inspect_source("cuda")


@pytest.mark.parametrize("case", ["a transposed product", "rows", "blocks", "long columns"])
def test_a_gpus_large_accesses_are_vectors(case):
    shape = (16384 if case == "long columns" else 1024, 1024)
    mod = function_of(LAUNCHES[case][0], {"x": np.empty(shape, "bfloat16")})
    source = cuda_source(mod)
    assert "= *(uint4*)(((ushort*)" in source
    assert not re.search(r"= \(\(ushort\*\)buffer_ptr\)\[", source)


def swapped(x):
    if isinstance(x, np.ndarray):
        return x.swapaxes(1, 2)
    return op.permute_dims(x, [0, 2, 1, *range(3, x.ty.ndim)])


def with_last_columns_cleared(x):
    if isinstance(x, np.ndarray):
        return np.pad(x[:, :18], [(0, 0), (0, 6)])
    return op.nn.pad(op.strided_slice(x, [1], [0], [18]), [0, 0, 0, 6])


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (swapped, (4, 3, 32768)),
        (swapped, (2, 400, 312, 2)),
        (swapped, (2, 200, 312, 4)),
        (swapped, (4, 32768, 3)),
        (with_last_columns_cleared, (30001, 24)),
    ],
)
def test_a_gpus_vectors_span_short_axes_and_the_edge_of_a_mask(function, shape):
    arrays = normal("bfloat16", x=shape)
    mod = function_of(lambda x: {"y": function(x)}, arrays)
    source = cuda_source(mod)
    assert not re.search(r"\(\(ushort\*\)buffer_ptr\w*\)\[", source)
    with gpu_schedules():
        (y,) = run(relax_blas.Offload("llvm")(mod), "llvm", arrays)
    np.testing.assert_array_equal(y, function(arrays["x"]))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_cpu_fetches_rows_ahead(dtype):
    arrays = normal(dtype, x=(700, 1000))
    mod = relax_blas.Offload(THIS_CPU)(function_of(LAUNCHES["rows"][0], arrays))
    assert "llvm.prefetch" in mod.script()
    x = arrays["x"].astype(float)
    assert_near(run(mod, THIS_CPU, arrays), {"y": x / np.sqrt((x * x).sum(1, keepdims=True))})


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_a_cpu_wraps_large_floats_around_to_bytes(dtype):
    x = np.float32([-1.5, 300.7, -129, 2**23 + 3, 2**31 - 128, 2**31, -(2**31), 2**40] * 8)
    mod = function_of(lambda x: {"y": op.astype(x, dtype)}, {"x": x})
    (y,) = run(relax_blas.Offload(THIS_CPU)(mod), THIS_CPU, {"x": x})
    np.testing.assert_array_equal(y, x.astype("int64").astype(dtype), strict=True)


def test_a_kernel_with_dynamic_shared_memory_overlaps_its_neighbors(tmp_path):
    @I.ir_module
    class Module:
        @T.prim_func(s_tir=True)
        def reverse(x: T.Buffer((32,), "float32")):
            staged = T.sblock_alloc_buffer((32,), "float32", scope="shared.dyn")
            for thread in T.thread_binding(32, thread="threadIdx.x"):
                staged[thread] = x[thread]
                x[thread] = staged[31 - thread]

    compiled = tvm.compile(Module, cuda_target(), tir_pipeline=GPU_PIPELINE)
    compiled.export_library(str(tmp_path / "library.so"))
    library = (tmp_path / "library.so").read_bytes()
    assert library.index(b"programtic_dependent_launch") < library.index(b"use_dyn_shared_memory")
