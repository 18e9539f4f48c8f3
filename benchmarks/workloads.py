"""The GEMM suites' rows, each as a Relax graph and as the same thing in torch."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
import tvm
from tvm import relax

from relax_blas import ops

op = relax.op
OURS = ("untuned", "tuned")
BF16, FP8, F32 = "bfloat16", "float8_e4m3fn", "float32"


@dataclass(frozen=True)
class Workload:
    name: str
    size: str
    # The shape and dtype of each input. float32 inputs are scales.
    inputs: list[tuple[list[int], str]]
    in_relax: Callable
    in_torch: Callable
    # Float64 tensors in, the exact results out; by default `in_torch`.
    exact: Callable | None = None
    # The operator that is the only peer, where torch.compile has nothing to add or cannot take it.
    eager_only: str | None = None
    # Puts the inputs into the layouts that torch asks for, outside the timing.
    for_torch: Callable = lambda *inputs: inputs
    # The same for x and the other inputs concatenated, which is one GEMM.
    concatenated: Callable | None = None

    @property
    def is_fp8(self) -> bool:
        return self.inputs[0][1] == FP8

    def module(self) -> tvm.IRModule:
        parameters = [relax.Var(f"x{i}", relax.TensorType(*x)) for i, x in enumerate(self.inputs)]
        builder = relax.BlockBuilder()
        with builder.function("main", parameters):
            with builder.dataflow():
                result = builder.emit_output(self.in_relax(*parameters))
            builder.emit_func_output(result)
        return builder.get()

    def random_inputs(self, device: str) -> list[torch.Tensor]:
        def draw(index: int, shape: list[int], dtype: str) -> torch.Tensor:
            if dtype == F32 and self.is_fp8:
                return (torch.rand(shape, device=device) + 0.5) * self.inputs[0][0][-1] ** -0.25
            is_weight = index > 0 and dtype != FP8 and shape[-1] == self.inputs[0][0][-1]
            spread = shape[-1] ** -0.5 if is_weight and len(shape) > 1 and index < 4 else 1
            return (torch.randn(shape, device=device) * spread).to(getattr(torch, dtype))

        return [draw(index, *spec) for index, spec in enumerate(self.inputs)]


def _linear(x, w):
    return op.matmul(x, op.permute_dims(w))


def _scaled_mm(a, b, sa, sb, bias=None):
    return torch._scaled_mm(a, b.T, sa, sb, bias, out_dtype=torch.bfloat16)


def plain(m, n, k, dtype=BF16):
    inputs = [([m, k], dtype), ([n, k], dtype)]
    return Workload(
        dtype,
        f"{m}, {n}, {k}",
        inputs,
        _linear,
        lambda x, w: torch.mm(x, w.T),
        eager_only="torch.mm",
    )


def plain_fp8(m, n, k):
    inputs = [([m, k], FP8), ([n, k], FP8), ([], F32), ([], F32)]
    return Workload(
        "FP8",
        f"{m}, {n}, {k}",
        inputs,
        ops.mm_fp8,
        _scaled_mm,
        lambda a, b, sa, sb: a @ b.T * sa * sb,
        "torch._scaled_mm",
    )


def bias_gelu(m, n, k):
    return Workload(
        "bias + exact GELU",
        f"{m}, {n}, {k}",
        [([m, k], BF16), ([n, k], BF16), ([n], BF16)],
        lambda x, w, bias: op.nn.gelu(op.add(_linear(x, w), bias)),
        lambda x, w, bias: F.gelu(F.linear(x, w, bias)),
    )


def bias_residual(m, n, k):
    return Workload(
        "bias + residual",
        f"{m}, {n}, {k}",
        [([m, k], BF16), ([n, k], BF16), ([n], BF16), ([m, n], BF16)],
        lambda x, w, bias, residual: op.add(op.add(_linear(x, w), bias), residual),
        lambda x, w, bias, residual: F.linear(x, w, bias) + residual,
    )


def swiglu(m, n, k):
    def concatenated(x, weights):
        gate, up = F.linear(x, weights).chunk(2, -1)
        return F.silu(gate) * up

    return Workload(
        "SwiGLU",
        f"{m}, {n}, {k}",
        [([m, k], BF16), ([n, k], BF16), ([n, k], BF16)],
        lambda x, gate, up: op.multiply(op.nn.silu(_linear(x, gate)), _linear(x, up)),
        lambda x, gate, up: F.silu(F.linear(x, gate)) * F.linear(x, up),
        concatenated=concatenated,
    )


def qkv(m, widths, k):
    return Workload(
        "Q, K, V",
        f"{m}, {'+'.join(map(str, widths))}, {k}",
        [([m, k], BF16), *(([n, k], BF16) for n in widths)],
        lambda x, *weights: relax.Tuple([_linear(x, w) for w in weights]),
        lambda x, q, k, v: (F.linear(x, q), F.linear(x, k), F.linear(x, v)),
        concatenated=lambda x, weights: F.linear(x, weights).split(widths, -1),
    )


def fp8_rows(m, n, k):
    def in_relax(a, b, sa, sb, bias):
        return op.astype(op.add(ops.mm_fp8(a, b, sa, sb, F32), op.astype(bias, F32)), BF16)

    return Workload(
        "FP8, row and column scales, bias",
        f"{m}, {n}, {k}",
        [([m, k], FP8), ([n, k], FP8), ([m, 1], F32), ([1, n], F32), ([n], BF16)],
        in_relax,
        _scaled_mm,
        lambda a, b, sa, sb, bias: a @ b.T * sa * sb + bias,
    )


def fp8_blocks(m, n, k):
    def exact(a, b, sa, sb):
        sb = sb.repeat_interleave(128, 0).repeat_interleave(128, 1)
        return (a * sa.repeat_interleave(128, 1)) @ (b * sb).T

    return Workload(
        "FP8, block scales",
        f"{m}, {n}, {k}",
        [([m, k], FP8), ([n, k], FP8), ([m, k // 128], F32), ([n // 128, k // 128], F32)],
        ops.mm_fp8,
        _scaled_mm,
        exact,
        eager_only="torch._scaled_mm",
        for_torch=lambda a, b, sa, sb: (a, b, sa.T.contiguous().T, sb.T),
    )


def fp8_blocks_residual(m, n, k):
    bare = fp8_blocks(m, n, k)
    return replace(
        bare,
        name="FP8, block scales, residual",
        inputs=[*bare.inputs, ([m, n], BF16)],
        in_relax=lambda *x: op.add(bare.in_relax(*x[:-1]), x[-1]),
        in_torch=lambda *x: bare.in_torch(*x[:-1]).add_(x[-1]),
        exact=lambda *x: bare.exact(*x[:-1]) + x[-1],
        for_torch=lambda *x: (*bare.for_torch(*x[:-1]), x[-1]),
    )


def fp8_bmm(batch, m, n, k):
    return Workload(
        f"FP8 bmm, row and column scales, batch {batch}",
        f"{m}, {n}, {k}",
        [([batch, m, k], FP8), ([batch, n, k], FP8), ([batch, m], F32), ([batch, n], F32)],
        ops.bmm_fp8,
        lambda a, b, sa, sb: torch._scaled_grouped_mm(a, b.mT, sa, sb, out_dtype=torch.bfloat16),
        lambda a, b, sa, sb: a @ b.mT * sa[..., None] * sb[:, None],
        eager_only="torch._scaled_grouped_mm",
    )


_PLAIN_SIZES = [
    (1, 4096, 4096),
    (16, 6144, 4096),
    (16, 4096, 14336),
    (64, 28672, 4096),
    (128, 4096, 4096),
    (512, 4096, 14336),
    (1024, 3072, 768),
    (2048, 6144, 4096),
    (4096, 4096, 4096),
    (8192, 8192, 8192),
]

GEMM_SUITES = {
    "fused": [
        bias_gelu(8192, 4096, 1024),
        bias_gelu(6304, 3072, 768),
        bias_residual(8192, 1024, 4096),
        bias_residual(8192, 1024, 1024),
        swiglu(16, 14336, 4096),
        swiglu(512, 14336, 4096),
        swiglu(4096, 14336, 4096),
        swiglu(4096, 4864, 896),
        qkv(16, (4096, 1024, 1024), 4096),
        qkv(2048, (4096, 1024, 1024), 4096),
        fp8_rows(16, 6144, 4096),
        fp8_rows(4096, 4096, 4096),
        fp8_blocks(64, 2048, 7168),
        fp8_blocks(4096, 7168, 16384),
        fp8_blocks_residual(4096, 7168, 2048),
        fp8_blocks_residual(4096, 7168, 16384),
        replace(plain(1024, 50257, 768), name="An odd N"),
        fp8_bmm(128, 64, 512, 128),
        fp8_bmm(16, 1024, 1024, 1024),
    ],
    "plain": [plain(*size) for size in _PLAIN_SIZES],
    "plain-fp8": [plain_fp8(*size) for size in _PLAIN_SIZES],
}
