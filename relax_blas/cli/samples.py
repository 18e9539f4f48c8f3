"""The operations that `selftest` runs. No size is a multiple of a tile."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import tvm
from tvm import relax

from .. import ops
from ..descriptions.dtypes import E8M0, FNUZ_FP8, OCP_FP8
from ..descriptions.paged_attention import PAGE_SIZE
from ..ir.builder import Builder
from ..ir.paged_attention import PagedAttentionComposite

op = relax.op
F16, BF16, F32 = "float16", "bfloat16", "float32"
E4M3, E5M2 = OCP_FP8
Input = tuple[Sequence[int], str]


@dataclass(frozen=True)
class Sample:
    kind: str
    name: str
    build: Callable[..., relax.Expr]
    inputs: Sequence[Input]
    # A backend that lacks this is offered a plain matmul instead, which is not the sample.
    feature: str | None = None
    tf32: bool = False

    def module(self) -> tvm.IRModule:
        inputs = [relax.Var(f"x{i}", relax.TensorType(*x)) for i, x in enumerate(self.inputs)]
        blocks = relax.BlockBuilder()
        with blocks.function("main", inputs):
            with blocks.dataflow():
                result = blocks.emit_output(self.build(*inputs))
            blocks.emit_func_output(result)
        return blocks.get()


def _linear(x: relax.Expr, w: relax.Expr, out_dtype: str | None = None) -> relax.Expr:
    return op.matmul(x, op.permute_dims(w), out_dtype)


def _operands(dtype: str, m: int = 200, k: int = 528) -> list[Input]:
    return [([m, k], dtype), ([288, k], dtype)]


def _fp8_bmm(name: str, a: str, b: str, by_rows: bool = False) -> Sample:
    scales = [([3, rows, 1] if by_rows else [], F32) for rows in (200, 288)]
    return Sample("gemm", name, ops.bmm_fp8, [([3, 200, 528], a), ([3, 288, 528], b), *scales])


def _linear_mxfp8(*inputs: relax.Expr) -> relax.Expr:
    a, b = (
        ops.dequantize_weight(codes, scales, group_size=32, dtype=F32)
        for codes, scales in zip(inputs[:2], inputs[2:], strict=True)
    )
    return _linear(a, b)


def _int4(m: int) -> Sample:
    inputs = [([m, 640], BF16), ([288, 320], "uint8"), ([288, 5], BF16)]
    build = partial(ops.mm_quantized, zero_point=8, code="uint4")
    return Sample("gemm", f"4-bit weights, {m} rows", build, inputs, "4-bit weights")


def _attention(name: str, queries: int, keys: int, mask: str | None) -> Sample:
    inputs = [([2, length, 4, 64], F16) for length in (queries, keys, keys)]
    return Sample("attention", name, partial(op.nn.attention, causal_mask=mask), inputs)


def _paged_attention(*inputs: relax.Expr) -> relax.Expr:
    return PagedAttentionComposite(0.125).call(Builder(relax.BlockBuilder.current()), inputs)


def _convolution(name: str, groups: int) -> Sample:
    layouts = {"data_layout": "NHWC", "kernel_layout": "OHWI"}
    build = partial(op.nn.conv2d, padding=1, groups=groups, **layouts)
    return Sample("conv", name, build, [([2, 19, 19, 48], F16), ([48, 3, 3, 48 // groups], F16)])


SAMPLES = (
    Sample(
        "gemm",
        "f16, bias, GELU",
        lambda x, w, bias: op.nn.gelu_tanh(op.add(_linear(x, w), bias)),
        [*_operands(F16), ([288], F16)],
    ),
    Sample(
        "gemm",
        "bf16, long K, residual",
        lambda x, w, residual: op.add(op.matmul(x, w), residual),
        [([70, 8200], BF16), ([8200, 288], BF16), ([70, 288], BF16)],
    ),
    Sample(
        "gemm",
        "bf16, gate, 5 rows",
        lambda x, gate, up: op.multiply(op.nn.silu(_linear(x, gate)), _linear(x, up)),
        [*_operands(BF16, 5), ([288, 528], BF16)],
    ),
    Sample("gemm", "f32", _linear, _operands(F32)),
    Sample("gemm", "TF32", _linear, _operands(F32), tf32=True),
    Sample("gemm", "int8", partial(_linear, out_dtype="int32"), _operands("int8")),
    _fp8_bmm("FP8 bmm", E4M3, E4M3),
    _fp8_bmm("FP8 bmm, e5m2, row scales", E5M2, E4M3, by_rows=True),
    _fp8_bmm("FP8 bmm, FNUZ", *FNUZ_FP8),
    Sample(
        "gemm",
        "FP8, block scales",
        ops.mm_fp8,
        [*_operands(E4M3, k=640), ([200, 5], F32), ([3, 5], F32)],
        "block scales",
    ),
    Sample(
        "gemm",
        "MXFP8",
        ops.mm_mxfp8,
        [*_operands(E4M3, k=640), ([2 * 5 * 512], "uint8"), ([3 * 5 * 512], "uint8")],
        "MXFP8",
    ),
    Sample(
        "gemm",
        "MXFP8, linear scales",
        _linear_mxfp8,
        [*_operands(E4M3, 208, 640), ([208, 20], E8M0), ([288, 20], E8M0)],
        "other block scales",
    ),
    _int4(5),
    _int4(200),
    Sample(
        "gemm",
        "experts",
        ops.mm_routed,
        [([150, 528], BF16), ([5, 288, 528], BF16), ([150, 2], "int32")],
        "experts",
    ),
    _attention("causal prefill", 200, 200, "TopLeft"),
    _attention("decode", 1, 1100, None),
    Sample(
        "paged_attention",
        "prompt and decodes",
        _paged_attention,
        [
            ([200, 4, 64], F16),
            *[([40, 2, PAGE_SIZE, 64], F16)] * 2,
            *((shape, "int32") for shape in ([200], [4, 12], [5], [4])),
            *[([200, 2, 64], F16)] * 2,
        ],
    ),
    Sample("rows", "RMS norm", op.nn.rms_norm, [([37, 1000], BF16), ([1000], BF16)]),
    Sample("rows", "softmax", op.nn.softmax, [([37, 1000], F32)]),
    _convolution("3x3", 1),
    _convolution("depthwise", 48),
)
