"""What is not a GPU kernel's time: calls, compiling, importing, and the CPU backend."""

import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator

import numpy as np
import torch
import tvm
from tvm import relax

import relax_blas
from gemms import compile_relax
from timing import empty_cache, timed, wall_microseconds
from workloads import Workload, bias_gelu, plain

_HOPPER = {"kind": "cuda", "arch": "sm_90a"}


def measure_row(measure: str, value: float, unit: str) -> dict:
    return {"measure": measure, "value": float(f"{value:.3g}"), "unit": unit}


def gpu_rows() -> Iterator[dict]:
    workload = plain(64, 64, 64)
    x, w = workload.random_inputs("cuda")
    ours = compile_relax(workload.module())["main"]
    tensors = list(map(tvm.runtime.from_dlpack, (x, w)))
    transposed = w.T
    torch.testing.assert_close(torch.from_dlpack(ours(*tensors)), torch.mm(x, transposed))
    contenders = {"relax_blas": lambda: ours(*tensors), "torch.mm": lambda: torch.mm(x, transposed)}
    for name, wall in wall_microseconds(contenders, 2000, torch.cuda.synchronize).items():
        yield measure_row(f"A warm 64³ bf16 call, {name}", wall, "µs")

    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    with empty_cache():
        _, seconds = timed(relax_blas.Offload(_HOPPER), bias_gelu(8192, 4096, 1024).module())
    os.sched_setaffinity(0, cores)
    yield measure_row("One Hopper kernel, cold compile on one core", seconds, "s")


def _chain(matmuls: int) -> tvm.IRModule:
    def layers(x: relax.Expr, *weights: relax.Expr) -> relax.Expr:
        for weight in weights:
            product = relax.op.matmul(x, relax.op.permute_dims(weight))
            x = relax.BlockBuilder.current().emit(relax.op.nn.relu(product))
        return x

    return Workload("", "", [([256, 256], "bfloat16")] * (matmuls + 1), layers, print).module()


def _autoload_seconds() -> float:
    code = """if True:
        import time, relax_blas.autoload as ours
        load, ours.autoload = ours.autoload, lambda: None
        import tvm
        start = time.perf_counter()
        load()
        print(time.perf_counter() - start)"""
    return float(subprocess.check_output([sys.executable, "-c", code]))


def load_rows() -> Iterator[dict]:
    """A call of a tiny model: through the VM with TVM's tensors, and through `load`."""
    mod, (x, w) = plain(8, 8, 8, "float32").module(), np.ones((2, 8, 8), "float32")
    with tempfile.TemporaryDirectory() as folder:
        tvm.compile(mod, "llvm", relax_pipeline="blas").export_library(f"{folder}/model.so")
        model = relax_blas.load(f"{folder}/model.so")
    main = relax.VirtualMachine(model.library, tvm.cpu())["main"]
    tensors = tvm.runtime.tensor(x), tvm.runtime.tensor(w)
    in_torch = torch.tensor(x), torch.tensor(w)
    named = {each.name: value for each, value in zip(model.inputs, (x, w), strict=True)}
    np.testing.assert_array_equal(model(**named)["output0"], x @ w.T)
    contenders = {
        "the VM with its own tensors": lambda: main(*tensors),
        "the VM from and to numpy": lambda: main(*map(tvm.runtime.tensor, (x, w))).numpy(),
        "`load` with numpy by name": lambda: model(**named),
        "`load` with torch's tensors": lambda: model(*in_torch),
    }
    for name, wall in wall_microseconds(contenders, 2000).items():
        yield measure_row(f"A warm 8³ f32 call on the CPU, {name}", wall, "µs")


def cpu_rows() -> Iterator[dict]:
    x, w = np.random.default_rng(0).standard_normal((2, 1024, 1024), "float32")
    mod = plain(1024, 1024, 1024, "float32").module()
    ours = relax.VirtualMachine(tvm.compile(mod, "llvm", relax_pipeline="blas"), tvm.cpu())["main"]
    tensors = tvm.runtime.tensor(x), tvm.runtime.tensor(w)
    np.testing.assert_allclose(ours(*tensors).numpy(), x.astype(float) @ w.T, atol=1e-3)
    contenders = {"relax_blas": lambda: ours(*tensors), "numpy": lambda: x @ w.T}
    # Each OpenBLAS's threads spin for a while after a call, and would slow the other's.
    for name, wall in wall_microseconds(contenders, 20, pause=0.3).items():
        yield measure_row(f"f32 1024³ on the CPU, {name}", wall / 1000, "ms")
    yield from load_rows()
    for matmuls in (200, 2000):
        _, seconds = timed(relax_blas.Partition(_HOPPER), _chain(matmuls))
        yield measure_row(f"Partitioning {matmuls} matmuls", seconds, "s")
    seconds = statistics.median(_autoload_seconds() for _ in range(5))
    yield measure_row("Added to `import tvm`", 1000 * seconds, "ms")
