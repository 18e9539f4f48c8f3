"""The short-time Fourier transform, as one GEMM of the frames with the matrix of the DFT."""

from typing import Any

import numpy as np
from tvm import relax

from ....ir.queries import compute_dtype, shape_of
from ....ir.shapes import is_static, simplify
from ...errors import ModelError
from .registry import OnnxNode, converts

# The matrix grows with the square of a frame's length. At this length it takes 256 MiB in float32.
_LONGEST_FRAME = 8192


@converts("STFT")
def _stft(node: OnnxNode) -> relax.Expr:
    builder, x, window = node.builder, node.x, node.inputs[2]
    # torch exports a real signal without its last axis.
    x = builder.reshape(x, [*shape_of(x), 1]) if x.ty.ndim == 2 else x
    batch, samples, parts = shape_of(x)
    if not isinstance(parts, int) or parts not in (1, 2):
        raise ModelError("the last axis of its signal must have the size 1 or 2")
    steps, lengths = node.known(1), node.known(3, "", [])
    if lengths == []:
        lengths = [samples] if window is None else shape_of(window)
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
    if window is not None:
        window = builder.upcast(node.fitted(window, [length], "the window"))
        frames = builder.emit(frames * builder.reshape(window, [length, 1]))
    bins = length // 2 + 1 if node.attrs.get("onesided", 1) else length
    matrix = node.once(_dft_matrix, length, bins, parts, compute_dtype(node.dtype))
    spectra = builder.matmul(builder.reshape(frames, [batch, count, length * parts]), matrix)
    return builder.cast(builder.reshape(spectra, [batch, count, bins, 2]), node.dtype)


def _dft_matrix(_builder: Any, length: int, bins: int, parts: int, dtype: str) -> relax.Expr:
    """[length * parts, bins * 2], with real and imaginary parts interleaved along both axes."""
    roots = np.exp(-2j * np.pi * np.arange(length) / length)
    # The twiddle factors for a real sample, and for an imaginary one.
    table = np.stack([roots, 1j * roots][:parts]).view("float64").astype(dtype)
    powers = np.outer(np.arange(length, dtype="int32"), np.arange(bins, dtype="int32")) % length
    matrix = table.reshape(parts, length, 2)[:, powers].transpose(1, 0, 2, 3)
    return relax.const(matrix.reshape(length * parts, bins * 2), dtype)
