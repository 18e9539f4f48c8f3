"""The Fourier transforms, each as one GEMM with the matrix of the DFT."""

import math
from typing import Any

import numpy as np
from tvm import relax

from .... import tir
from ....ir.queries import as_index, compute_dtype, shape_of
from ....ir.shapes import is_static, simplify
from ...common.slicing import window
from ...errors import ModelError
from .axes import around_axis
from .registry import OnnxNode, converts

# The matrix grows with the square of a frame's length. At this length it takes 256 MiB in float32.
_LONGEST_FRAME = 8192


@converts("STFT")
def _stft(node: OnnxNode) -> relax.Expr:
    builder, x, taper = node.builder, node.x, node.inputs[2]
    # torch exports a real signal without its last axis.
    x = builder.reshape(x, [*shape_of(x), 1]) if x.ty.ndim == 2 else x
    batch, samples, parts = shape_of(x)
    if not isinstance(parts, int) or parts not in (1, 2):
        raise ModelError("the last axis of its signal must have the size 1 or 2")
    steps, lengths = node.known(1), node.known(3, "", [])
    if lengths == []:
        lengths = [samples] if taper is None else shape_of(taper)
    if steps is None or lengths is None or not is_static([*steps, *lengths]):
        raise ModelError("its frame_step and frame_length must be constants")
    (step,), (length,) = steps, lengths
    if step < 1 or not 0 < length <= _LONGEST_FRAME:
        raise ModelError(f"it needs a positive step, and frames of 1 to {_LONGEST_FRAME} samples")
    node.sizes.require_at_least(samples, length)
    count = simplify((samples - length) // step + 1)

    def sample(i: list[Any], x: Any) -> Any:
        return x(i[0], i[1] * step + i[2], i[3])

    frames = builder.compute("frames", [batch, count, length, parts], sample, builder.upcast(x))
    if taper is not None:
        taper = builder.upcast(node.fitted(taper, [length], "the window"))
        frames = builder.emit(frames * builder.reshape(taper, [length, 1]))
    bins = length // 2 + 1 if node.attrs.get("onesided", 1) else length
    matrix = node.once(_dft_matrix, length, bins, parts, compute_dtype(node.dtype))
    spectra = builder.matmul(builder.reshape(frames, [batch, count, length * parts]), matrix)
    return builder.cast(builder.reshape(spectra, [batch, count, bins, 2]), node.dtype)


@converts("DFT")
def _dft(node: OnnxNode) -> relax.Expr:
    builder, parts, dtype = node.builder, shape_of(node.x)[-1], compute_dtype(node.dtype)
    is_inverse, is_one_sided = (bool(node.attrs.get(name)) for name in ("inverse", "onesided"))
    if not isinstance(parts, int) or parts not in (1, 2):
        raise ModelError("the last axis of its input must have the size 1 or 2")
    x, shape_with = around_axis(node, 2, 1 if node.opset < 20 else -2)
    (before, given, after), to_real = shape_of(x), is_inverse and is_one_sided
    (length,) = node.extents(1, "", [2 * (given - 1) if to_real else given])
    fits = tir.all_of(as_index(length) > 0, as_index(length) <= _LONGEST_FRAME)
    node.sizes.require(fits, f"a length of 1 to {_LONGEST_FRAME}, where it is {length}")
    # Of the input: further samples are dropped, and missing ones are zeros.
    half, width = length // 2 + 1, 1 if to_real else 2
    used = simplify(tir.minimum(given, half if to_real else length))
    bins = half if is_one_sided and not is_inverse else length

    def entry(i: list[Any], length: Any) -> Any:
        sample, part, frequency, own_part = i[0] // parts, i[0] % parts, i[1] // width, i[1] % width
        period = tir.maximum(length, 1)
        turns = (sample * frequency % period).astype("float64") / period.astype("float64")
        quarters = (part - own_part).astype("float64") * tir.const(0.25, "float64")
        turns = quarters + turns if is_inverse else quarters - turns
        factor = tir.intrinsic("cos", turns * tir.const(2 * math.pi, "float64"))
        if to_real:  # Most frequencies stand for their conjugates too.
            factor *= tir.select(tir.equal(2 * sample % period, 0), 1, 2).astype("float64")
        return (factor / period.astype("float64") if is_inverse else factor).astype(dtype)

    matrix = builder.compute("dft", [used * parts, bins * width], entry, as_index(length))
    lines = simplify(after // parts)
    x = builder.reshape(
        builder.upcast(window(builder, x, 1, 0, used, 1)), [before, used, lines, parts]
    )
    rows = builder.reshape(builder.permute(x, [0, 2, 1, 3]), [before * lines, used * parts])
    result = builder.reshape(builder.matmul(rows, matrix), [before, lines, bins, width])
    result = builder.cast(builder.permute(result, [0, 2, 1, 3]), node.dtype)
    return node.sizes.reshaped(result, [*shape_with(bins)[:-1], width])


def _dft_matrix(_builder: Any, length: int, bins: int, parts: int, dtype: str) -> relax.Expr:
    """[length * parts, bins * 2], with real and imaginary parts interleaved along both axes."""
    roots = np.exp(-2j * np.pi * np.arange(length) / length)
    # The twiddle factors for a real sample, and for an imaginary one.
    table = np.stack([roots, 1j * roots][:parts]).view("float64").astype(dtype)
    powers = np.outer(np.arange(length, dtype="int32"), np.arange(bins, dtype="int32")) % length
    matrix = table.reshape(parts, length, 2)[:, powers].transpose(1, 0, 2, 3)
    return relax.const(matrix.reshape(length * parts, bins * 2), dtype)
