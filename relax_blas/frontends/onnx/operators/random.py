"""The random operators. Each number is a hash of a key and its position, so there is no state."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from tvm import relax
from tvm.relax import op

from .... import tir
from ....ir.queries import as_index, compute_dtype, is_float, shape_of
from ....ir.shapes import Dimension, simplify
from ...common.size_checks import unused_name
from ...errors import ModelError
from ..protos import dtype_named
from .registry import OnnxNode, converts

# The SplitMix64 generator's increment, and the two factors of its hash. Kernels load them from a
# tensor: given such numbers as literals, TVM's simplifier forgets that uint64 wraps around.
_CONSTANTS = np.array([0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB], "uint64")
_SIGNIFICAND_BITS = {"bfloat16": 8, "float16": 11, "float32": 24, "float64": 53}
_ENTROPY = "relax_blas_entropy"


def _hashed(constants: Any, key: Any, counter: Any) -> Any:
    """Element `counter` of the sequence that starts at `key`, as a uint64 scalar expression."""

    def mixed(x: Any, shift: int) -> Any:
        return x ^ (x >> tir.const(shift, "uint64"))

    x = key + (counter + 1).astype("uint64") * constants(0)
    return mixed(mixed(mixed(x, 30) * constants(1), 27) * constants(2), 31)


def _entropy(node: OnnxNode) -> list[Any]:
    """Two sizes, which a kernel on any device can take, drawn by the system at each call."""
    blocks, sizes = node.builder.blocks, [node.sizes.variable() for _ in range(2)]
    name = unused_name(blocks, _ENTROPY)
    blocks.add_func(tir.host_entropy(name), name)
    drawn = [op.call_pure_packed(name, ty_args=size.ty) for size in sizes]
    shape = op.call_pure_packed("ffi.Shape", *drawn, ty_args=relax.ShapeType(ndim=len(sizes)))
    blocks.match_cast(blocks.emit(shape), relax.ShapeType(sizes))
    return sizes


def _key(node: OnnxNode) -> relax.Expr:
    """It follows from a `seed`, and the steps of the enclosing loops. Without one it is fresh."""
    if (seed := node.attrs.get("seed")) is None:
        parts = _entropy(node)
    else:
        parts = [int(np.float32(seed).view("uint32")), *node.sizes.scope.steps]

    def element(_index: Any, constants: Any, key: Any, part: Any) -> Any:
        return _hashed(constants, key(), part)

    key, constants = relax.const(0, "uint64"), relax.const(_CONSTANTS, "uint64")
    for part in map(as_index, parts):
        key = node.builder.compute("random_key", [], element, constants, key, part)
    return key


def _uniform(
    node: OnnxNode, key: relax.Expr, shape: Sequence[Dimension], dtype: str, stream: int = 0
) -> relax.Expr:
    """Numbers in [0, 1) that `dtype` holds exactly, in its compute dtype. There are two streams."""
    bits, wide = _SIGNIFICAND_BITS[dtype], compute_dtype(dtype)

    def element(index: list[Any], constants: Any, key: Any) -> Any:
        hashed = _hashed(constants, key(), 2 * index[0].astype("int64") + stream)
        return (hashed >> tir.const(64 - bits, "uint64")).astype(wide) * tir.const(2.0**-bits, wide)

    count, constants = simplify(math.prod(shape)), relax.const(_CONSTANTS, "uint64")
    flat = node.builder.compute("random", [count], element, constants, key)
    return node.builder.reshape(flat, shape)


def _shape_and_dtype(node: OnnxNode) -> tuple[list[Dimension], str]:
    is_like, code = node.name.endswith("Like"), node.attrs.get("dtype")
    dtype = dtype_named(code) if code else node.dtype if is_like else "float32"
    if dtype not in _SIGNIFICAND_BITS:
        raise ModelError(f"it cannot draw numbers of the type {dtype}")
    return shape_of(node.x) if is_like else list(node.attrs["shape"]), dtype


def _affine(node: OnnxNode, x: relax.Expr, scale: float, offset: float, dtype: str) -> relax.Expr:
    return node.builder.cast(
        node.builder.emit(node.builder.scale(x, scale) + _like(x, offset)), dtype
    )


def _like(x: relax.Expr, value: float) -> relax.Expr:
    return relax.const(value, str(x.ty.dtype))


@converts("RandomUniform", "RandomUniformLike")
def _random_uniform(node: OnnxNode) -> relax.Expr:
    (shape, dtype), low = _shape_and_dtype(node), node.attrs.get("low", 0.0)
    x = _uniform(node, _key(node), shape, dtype)
    return _affine(node, x, node.attrs.get("high", 1.0) - low, low, dtype)


@converts("RandomNormal", "RandomNormalLike")
def _random_normal(node: OnnxNode) -> relax.Expr:
    """By the Box-Muller transform."""
    builder, (shape, dtype), key = node.builder, _shape_and_dtype(node), _key(node)
    u, v = (_uniform(node, key, shape, compute_dtype(dtype), stream) for stream in range(2))
    radius = op.sqrt(op.log(_like(u, 1) - u) * _like(u, -2))
    x = builder.emit(radius * op.cos(builder.scale(v, 2 * math.pi)))
    return _affine(node, x, node.attrs.get("scale", 1.0), node.attrs.get("mean", 0.0), dtype)


@converts("Bernoulli")
def _bernoulli(node: OnnxNode) -> relax.Expr:
    builder, code = node.builder, node.attrs.get("dtype")
    if not is_float(node.dtype):
        raise ModelError("its probabilities must be floats")
    u = _uniform(node, _key(node), shape_of(node.x), compute_dtype(node.dtype))
    is_one = builder.emit(u < builder.upcast(node.x))
    return builder.cast(is_one, dtype_named(code) if code else node.dtype)


@converts("Multinomial")
def _multinomial(node: OnnxNode) -> relax.Expr:
    """The largest of the logits plus Gumbel noise is a sample of their softmax."""
    builder, (batch, classes) = node.builder, shape_of(node.x)
    shape = [batch, node.attrs.get("sample_size", 1), classes]
    node.sizes.require_at_least(classes, 1)
    u = _uniform(node, _key(node), shape, compute_dtype(node.dtype))
    # With 0 the noise would be infinite.
    noise = op.log(op.negative(op.log(op.maximum(u, _like(u, 1e-30)))))
    logits = builder.reshape(builder.upcast(node.x), [batch, 1, classes])
    code = node.attrs.get("dtype")
    chosen = builder.emit(op.argmax(logits - noise, 2))
    return builder.cast(chosen, dtype_named(code) if code else "int32")
