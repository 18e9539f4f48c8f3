"""Chooses the kernels of linear attention, and of the convolution before it.

Those in CUDA C++ are in src/kernels/linear_attention.
"""

import hashlib
import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

from tvm import relax

from ... import tir
from ...host import arch, libraries
from ...ir.linear_attention import LinearAttention, Operands
from ...ir.packed_convolution import PackedConvolution
from ...ir.queries import as_index, dtype_of, shape_of
from ...ir.sequences import Span
from ...ir.shapes import same_size, simplify
from ...matching.graph import upper_bounds
from ..rules import Rewrite
from .table import EXPANSIONS

# The columns of a state that a CPU keeps in its L1 cache, and that LLVM vectorizes over.
_CPU_COLUMNS = 32
_ELEMENTS = {"float32": "kFloat32", "float16": "kFloat16", "bfloat16": "kBfloat16"}
_WARPS, _CHUNK, _PREPARED_WORDS = 4, 16, 304
_MOST_STEPS = 64
_HEADERS = "relax_blas/include/kernels/linear_attention"
_FUNCTION = """
#ifndef {name}_DEFINED
#define {name}_DEFINED
struct {name}_config {{
{constants}}};
__device__ __forceinline__ void {name}(
    const void* query, const void* key, const void* value, const void* log_decay, const void* beta,
    const void* initial, const void* final, const void* output, const void* chunks, long long chunk,
    long long first, long long length, long long head, long long state, bool is_fresh,
    long long tile) {{
  using namespace relax_blas::linear_attention;
  using C = {name}_config;
  const Operands x{{query, key, value, (const float*)log_decay, (const float*)beta,
                   (const float*)initial, (float*)final, (void*)output}};
  const Span span{{first, int(length), int(head), state, is_fresh}};
  {statement}
}}
#endif
"""
_STATEMENTS = {
    "step": "Steps<C>(x, span, tile);",
    "prepare": "Prepare<C>(x, span, (Prepared*)chunks + chunk);",
    "chunks": "Scan<C>(x, span, tile, (const Prepared*)chunks + chunk);",
}


@EXPANSIONS.on(LinearAttention.name)
def _linear_attention(rewrite: Rewrite, call: relax.Call) -> relax.Expr:
    composite, arguments = LinearAttention.of(call), list(call.args)
    x, kind = composite.operands(arguments), rewrite.target.kind.name
    if kind == "llvm":
        columns = math.gcd(shape_of(x.value)[3], _CPU_COLUMNS)
        return composite.sequential(rewrite, arguments, _in_order, columns)
    if kind == "cuda" and arch.parse(str(rewrite.target.attrs["arch"]))[0] >= 80:
        if (kernels := _CudaKernels(rewrite, composite, x)).can_step:
            return kernels.in_chunks() if kernels.suits_chunks else kernels.in_steps()
    return composite.sequential(rewrite, arguments, _on_threads)


@EXPANSIONS.on(PackedConvolution.name)
def _packed_convolution(rewrite: Rewrite, call: relax.Call) -> relax.Expr:
    composite, arguments = PackedConvolution.of(call), list(call.args)
    if rewrite.target.kind.name == "llvm":
        return composite.sequential(rewrite, arguments, _in_order, shape_of(arguments[0])[2])
    return composite.sequential(rewrite, arguments, _on_threads)


def _in_order(count: Any, body: Callable[[Any], None]) -> None:
    with tir.serial(count) as i:
        body(i)


def _on_threads(count: Any, body: Callable[[Any], None]) -> None:
    with tir.each_thread(count) as i:
        body(i)


@contextmanager
def _each_warp(shape: Sequence[Any], warps: int = _WARPS) -> Iterator[list[Any]]:
    count = as_index(math.prod(shape))
    with (
        tir.grid((count + warps - 1) // warps, 32 * warps) as (block, thread),
        tir.when((warp := block * warps + thread // 32) < count),
    ):
        yield tir.unflatten(warp, shape)


@cache
def _header(name: str) -> str:
    folder = libraries.installed(_HEADERS)
    if folder is None:
        raise ImportError("relax_blas's kernel headers are missing; install the package with pip")
    text = (folder / name).read_text()
    return re.sub(r'#include ".*/(.*)"', lambda found: _header(found[1]), text)


def _is_short(tokens: Any, function: relax.Function) -> bool:
    """A function for so few tokens mostly decodes, and a second launch would slow that."""
    bounds = upper_bounds(function)
    known = {x: bounds[x.name] for x in tir.symbols_in(tokens) if x.name in bounds}
    most = simplify(tir.substitute(as_index(tokens), known))
    return isinstance(most, int) and most <= _MOST_STEPS


class _CudaKernels:
    def __init__(self, rewrite: Rewrite, composite: LinearAttention, x: Operands) -> None:
        self._rewrite, self._composite, self._x = rewrite, composite, x
        (batch, length, self._heads, self._value_dim) = shape_of(x.value)
        (key_heads, key_dim), dtype = shape_of(x.key)[2:], dtype_of(x.value)
        self._tokens = batch * length
        self._sequences = batch if x.rows is None else shape_of(x.rows)[0]
        self._key_lanes, by_channel = 4 if key_dim <= 128 else 8, x.log_decay.ty.ndim == 4
        self.can_step = (
            dtype in _ELEMENTS
            and x.rates is None
            and key_dim <= 256
            and key_dim % (8 * self._key_lanes) == 0
            and self._value_dim % (32 // self._key_lanes) == 0
        )
        # A state or an update, rounded to float16 for an MMA, could overflow.
        self.suits_chunks = (
            dtype == "bfloat16"
            and not by_channel
            and key_dim <= 128
            and self._value_dim % 16 == 0
            and not same_size(self._tokens, self._sequences)
            and not _is_short(self._tokens, rewrite.function)
        )
        self._constants = {
            "kKeyHeads": key_heads,
            "kHeads": self._heads,
            "kKeyDim": key_dim,
            "kValueDim": self._value_dim,
            "kKeyLanes": self._key_lanes,
            "kWarps": _WARPS,
            "kElement": f"relax_blas::linear_attention::{_ELEMENTS.get(dtype)}",
            "kScale": f"float({composite.scale!r})",
            "kDelta": int(composite.delta),
            "kNormalizes": int(composite.normalizes),
            "kTransposed": int(composite.transposed),
            "kDecaysByChannel": int(by_channel),
        }

    def in_steps(self) -> relax.Call:
        def kernel(x: Operands, output: Any, final: Any) -> None:
            tiles = self._value_dim * self._key_lanes // 32
            with _each_warp([x.sequences.total, self._heads, tiles]) as (sequence, head, tile):
                self._call(
                    "step", x, x.sequences.span(sequence), head, tile, final=final, output=output
                )

        return self._composite.launch(self._rewrite, "step", kernel, self._x)

    def in_chunks(self) -> relax.Call:
        def prepare(buffers: list[Any]) -> None:
            x, chunks = self._composite.operands(buffers[:-1]), buffers[-1]
            with _each_warp([chunks.shape[0], self._heads]) as (chunk, head):
                span, done = x.sequences.locate(chunk, _CHUNK)
                rest = span._replace(first=span.first + done, length=span.length - done)
                with tir.when(done < span.length):
                    self._call("prepare", x, rest, head, chunk=chunk, chunks=chunks)

        def scan(x: Operands, chunks: Any, output: Any, final: Any) -> None:
            shape = [x.sequences.total, self._heads, self._value_dim // 16]
            # One sequence has few warps, and they run faster on an SM each.
            with _each_warp(shape, warps=1) as (sequence, head, tile):
                span, first = x.sequences.span(sequence), x.sequences.first_chunk(sequence, _CHUNK)
                results = {"final": final, "output": output, "chunks": chunks}
                self._call("chunks", x, span, head, tile, first, **results)

        blocks, inputs = self._rewrite.blocks, list(self._x.present.values())
        shape = [self._tokens // _CHUNK + self._sequences, self._heads, _PREPARED_WORDS]
        types = [relax.TensorType(list(map(as_index, shape)), "int32")]
        prepared = tir.call_opaque(blocks, "linear_attention_prepare", prepare, inputs, types)
        extra = [blocks.emit(prepared)]
        return self._composite.launch(self._rewrite, "chunks", scan, self._x, extra)

    def _call(
        self,
        kernel: str,
        x: Operands,
        span: Span,
        head: Any,
        tile: Any = 0,
        chunk: Any = 0,
        **buffers: Any,
    ) -> None:
        """The kernel does not touch a buffer that is absent, so the values stand in for it."""
        constants = "".join(
            f"  static constexpr auto {name} = {value};\n"
            for name, value in self._constants.items()
        )
        name = f"relax_blas_{kernel}_{hashlib.sha256(constants.encode()).hexdigest()[:12]}"
        source = _header("step.cuh" if kernel == "step" else "chunks.cuh") + _FUNCTION.format(
            name=name, constants=constants, statement=_STATEMENTS[kernel]
        )
        named = x.present | buffers
        pointers = (named.get(each, x.value) for each in ("state", "final", "output", "chunks"))
        chunk, state = (as_index(n * self._heads + head) for n in (chunk, span.row))
        sizes = (
            chunk,
            span.first,
            span.length,
            head,
            state,
            tir.equal(span.position, 0),
            as_index(tile),
        )
        tir.cuda_statement(name, source, *x[:5], *pointers, *sizes)
