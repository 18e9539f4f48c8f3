"""The peers of the 8-bit suite, and the operands that all its contenders get.

As a script it serves vLLM's kernels and DeepGEMM, whose wheel needs an environment of its own.
"""

import ctypes
import json
import sys
from collections.abc import Callable
from functools import cache, partial

import torch

from timing import capture, replay_microseconds

FP8, LAUNCHES = torch.float8_e4m3fn, 12
# The sets of operands that are used in turn are together too large for L2.
_ROTATED_BYTES = 200 << 20
Operands = tuple[torch.Tensor, ...]


def _codes(dtype: torch.dtype, *shape: int) -> torch.Tensor:
    """With the spread that normal values have when a row's largest gets the largest code."""
    values = torch.randn(shape).clamp(-4, 4) / 4
    return (values * 448).to(dtype) if dtype == FP8 else (values * 127).round().to(dtype)


def _scales(*shape: int) -> torch.Tensor:
    return (1 + torch.rand(shape)) / 1024


def _drawn(kind: str, *sizes: int) -> Operands:
    *batch, m, n, k = sizes
    if kind in ("fp8", "int8"):
        weight = _codes(FP8 if kind == "fp8" else torch.int8, n, k)
        return torch.randn(m, k).bfloat16(), weight, _scales(n, 1)
    codes = _codes(FP8, *batch, m, k), _codes(FP8, *batch, n, k)
    if kind == "bmm":
        return *codes, _scales(1), _scales(1)
    return *codes, _scales(m, k // 128), _scales(n // 128, k // 128)


def operand_sets(kind: str, *sizes: int) -> list[Operands]:
    torch.manual_seed(0)
    with torch.device("cuda"):
        first = _drawn(kind, *sizes)
        count = min(max(_ROTATED_BYTES // sum(x.nbytes for x in first), 2), LAUNCHES)
        return [first, *(_drawn(kind, *sizes) for _ in range(count - 1))]


def relative_error(kind: str, operands: Operands, result: torch.Tensor) -> float:
    """The root mean square error of the first and last rows, against float64."""

    def sampled(x: torch.Tensor) -> torch.Tensor:
        return torch.cat([x[..., :64, :].double(), x[..., -64:, :].double()], -2)

    a, b, *scales = sampled(operands[0]), *(x.double() for x in operands[1:])
    if kind == "blocks":
        a = a * sampled(scales[0]).repeat_interleave(128, 1)
        b = b * scales[1].repeat_interleave(128, 0).repeat_interleave(128, 1)
    elif kind == "bmm":
        b = b * scales[0] * scales[1]
    else:
        scale = a.float().abs().amax(1, keepdim=True) / (448 if kind == "fp8" else 127)
        levels = a.float() / scale
        a = (levels.to(FP8) if kind == "fp8" else levels.round()).double() * scale
        b = b * scales[0]
    exact = a @ b.mT
    error = float((sampled(result) - exact).norm() / exact.norm())
    if not error < 2**-6:
        raise AssertionError(f"a {kind} result is off by {error:.2g}")
    return error


def cycle(function: Callable, sets: list) -> None:
    for launch in range(LAUNCHES):
        function(*sets[launch % len(sets)])


def cublaslt_bmm(batch: int, m: int, n: int, k: int) -> Callable:
    """cuBLASLt's first algorithm with two scalar scales, as FlashInfer's `bmm_fp8` calls it."""
    from relax_blas.host.libraries import load_cuda_library

    library, pointer, size = load_cuda_library("cublasLt"), ctypes.c_void_p, ctypes.c_int64
    f32, bf16, e4m3, compute_f32 = 0, 14, 28, 68

    def call(name: str, *arguments: object) -> None:
        if status := getattr(library, f"cublasLt{name}")(*arguments):
            raise RuntimeError(f"cublasLt{name} failed with {status}")

    def created(name: str, *arguments: object) -> ctypes.c_void_p:
        call(f"{name}Create", ctypes.byref(made := pointer()), *arguments)
        return made

    def assign(
        name: str, owner: ctypes.c_void_p, attribute: int, value: ctypes._SimpleCData
    ) -> None:
        call(
            f"{name}SetAttribute", owner, attribute, ctypes.byref(value), size(ctypes.sizeof(value))
        )

    def layout(dtype: int, rows: int, columns: int) -> ctypes.c_void_p:
        made = created("MatrixLayout", dtype, size(rows), size(columns), size(rows))
        assign("MatrixLayout", made, 5, ctypes.c_int(batch))  # BATCH_COUNT
        assign("MatrixLayout", made, 6, size(rows * columns))  # STRIDED_BATCH_OFFSET
        return made

    handle, operation = created(""), created("MatmulDesc", compute_f32, f32)
    assign("MatmulDesc", operation, 3, ctypes.c_int(1))  # TRANSA
    weights, rows, results = layout(e4m3, k, n), layout(e4m3, k, m), layout(bf16, n, m)
    workspace = torch.empty(32 << 20, dtype=torch.uint8, device="cuda")
    output = torch.empty(batch, m, n, dtype=torch.bfloat16, device="cuda")
    one, zero = ctypes.byref(ctypes.c_float(1)), ctypes.byref(ctypes.c_float(0))

    def run(*operands: torch.Tensor) -> torch.Tensor:
        a, b, a_scale, b_scale, d = (pointer(x.data_ptr()) for x in (*operands, output))
        assign("MatmulDesc", operation, 17, b_scale)  # A_SCALE_POINTER
        assign("MatmulDesc", operation, 18, a_scale)  # B_SCALE_POINTER
        matrices = b, weights, a, rows, zero, d, results, d, results
        scratch = pointer(workspace.data_ptr()), size(workspace.nbytes)
        stream = pointer(torch.cuda.current_stream().cuda_stream)
        call("Matmul", handle, operation, one, *matrices, None, *scratch, stream)
        return output

    return run


def _vllm_linear(x: torch.Tensor, weight: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    from vllm import _custom_ops as ops

    if weight.dtype == FP8:
        codes, scales = ops.scaled_fp8_quant(x, use_per_token_if_dynamic=True)
    else:
        codes, scales, _ = ops.scaled_int8_quant(x)
    return ops.cutlass_scaled_mm(codes, weight.T, scales, scale, x.dtype)


def _deep_gemm(a: torch.Tensor, b: torch.Tensor, *scales: torch.Tensor) -> torch.Tensor:
    from vllm.third_party import deep_gemm

    output = a.new_empty(len(a), len(b), dtype=torch.bfloat16)
    deep_gemm.fp8_gemm_nt((a, scales[0]), (b, scales[1]), output)
    return output


@cache
def _captured(kind: str, *sizes: int) -> tuple[float, torch.cuda.CUDAGraph, list[Operands]]:
    """The peer's error, its graph, and the operands that this reads."""
    sets, function = operand_sets(kind, *sizes), _vllm_linear
    if kind == "blocks":  # It reads M-major scales, and would first transpose others.
        sets = [(a, b, rows.T.contiguous().T, other) for a, b, rows, other in sets]
        function = _deep_gemm
    error = relative_error(kind, sets[0], function(*sets[0]))
    return error, capture(partial(cycle, function, sets)), sets


def _serve() -> None:
    """Answers each line of JSON: ["error" or "time", kind, *sizes]."""
    for line in sys.stdin:
        question, *row = json.loads(line)
        error, graph, _ = _captured(*row)
        answer = error if question == "error" else replay_microseconds(graph) / LAUNCHES
        print(f"\nanswer {answer}", flush=True)


if __name__ == "__main__":
    _serve()
