"""Reads an operator as the stages of fusions, unless it is better left to TVM."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import tvm
from tvm import relax

from .. import tir
from ..fusion.frames import Fusion, Tensor
from ..fusion.indices import extent_of, volume
from ..fusion.reading import Unreadable, is_storable, read_kernel, read_scan
from ..fusion.rewriting import load
from ..ir.convolution import CONVOLUTIONS
from ..ir.queries import (
    dtype_of,
    has_shape,
    is_constant,
    is_float,
    is_integer,
    is_tensor,
    op_name,
    shape_of,
)
from ..ir.shapes import is_static
from ..ir.writing import FRESH_COPY
from .legalizing import legalized

# A concatenation nests a branch for each, and reading those takes quadratic time.
_MOST_OPERANDS = 128
_SCANS = {"cumsum": "add", "cumprod": "multiply"}


class Template(NamedTuple):
    """An operator's stages, over tensors that stand for its arguments and its results."""

    stages: list[Fusion]
    arguments: list[Tensor]
    results: list[Tensor]
    needs_own_memory: bool = False

    @property
    def is_view(self) -> bool:
        """Whether its result is its first argument, element for element, and may share that."""
        (store,) = self.stages[0].stores
        is_alone = len(self.stages) == 1 and self.arguments and not self.needs_own_memory
        is_whole = is_alone and self.arguments[0].volume == store.tensor.volume
        return bool(is_whole and store.value is load(self.arguments[0], store.address))


def tensor_like(x: relax.Expr) -> Tensor:
    if not has_shape(x) or not is_storable(dtype_of(x)):
        raise Unreadable
    return Tensor(dtype_of(x), volume(map(extent_of, shape_of(x))))


def _leaves(x: relax.Expr) -> list[relax.Expr]:
    return [y for each in x.fields for y in _leaves(each)] if isinstance(x, relax.Tuple) else [x]


def is_number(x: relax.Expr) -> bool:
    return is_constant(x) and math.prod(x.value.shape) == 1


def _legalize_range(blocks: relax.BlockBuilder, call: relax.Call) -> relax.Call:
    """TVM makes a constant of a static one."""

    def definition(shape: list[Any], start: Any, step: Any) -> tir.Tensor:
        return tir.compute("arange", shape, lambda i: (start + i * step).astype(dtype_of(call)))

    return tir.call(
        blocks, "arange", definition, list(call.ty.shape.values), call.args[0], call.args[2]
    )


class Templates:
    """Reads each distinct operator once."""

    def __init__(self, mod: tvm.IRModule, is_gpu: bool) -> None:
        self._mod, self._is_gpu = mod, is_gpu
        self._known: dict[Any, Template | None] = {}

    def of(self, call: relax.Call) -> tuple[Template, list[relax.Expr]] | None:
        """Its template, and the tensors that it gives for that one's arguments."""
        leaves = [y for x in call.args for y in _leaves(x)]
        tensors = list(dict.fromkeys(filter(is_tensor, leaves)))
        parts = (
            x if is_number(x) or not is_tensor(x) else [x.ty, tensors.index(x)] for x in leaves
        )
        key = tir.Key([call.op, call.attrs, call.ty, *parts])
        if key not in self._known:
            try:
                self._known[key] = self._read(call, tensors)
            except Unreadable:
                self._known[key] = None
        template = self._known[key]
        return template and (template, tensors)

    def _read(self, call: relax.Call, tensors: list[relax.Expr]) -> Template:
        if len([y for x in call.args for y in _leaves(x)]) > _MOST_OPERANDS:
            raise Unreadable
        name, given = op_name(call), {x: tensor_like(x) for x in tensors}
        if name in _SCANS:
            (x,), axis, result = call.args, call.attrs.axis, tensor_like(call)
            shape = [result.volume] if axis is None else list(map(extent_of, shape_of(x)))
            if result.volume == 0:
                raise Unreadable
            axis, exclusive = int(axis or 0) % len(shape), bool(call.attrs.exclusive)
            stage = read_scan(given[x], result, shape, axis, _SCANS[name], exclusive)
            return Template([stage], [given[x]], [result])
        is_range = name == "arange" and is_integer(dtype_of(call))
        found = legalized(self._mod, call, _legalize_range if is_range else None)
        if not found or op_name(found[1]) != "call_tir" or not (bound := tir.bind_call(*found)):
            raise Unreadable
        # A legalization may add constants of its own, such as a bound or a fill value.
        if not all(x in given for x in bound.arguments.values() if is_tensor(x)):
            raise Unreadable
        results = {own: tensor_like(x) for own, x in bound.results.items()}
        arguments = {own: given[x] for own, x in bound.arguments.items() if is_tensor(x)}
        stages = read_kernel(found[0], arguments | results, bound.sizes)
        if not set(results.values()) <= {x for stage in stages for x in stage.outputs}:
            raise Unreadable
        if self._is_for_tvm(call, stages):
            raise Unreadable
        is_fresh = FRESH_COPY in found[0].attrs
        return Template(stages, list(given.values()), list(results.values()), is_fresh)

    def _is_for_tvm(self, call: relax.Call, stages: list[Fusion]) -> bool:
        """TVM tiles a GPU's matmuls and convolutions in shared memory, which a fusion does not.

        It fails on some of integers, and on some convolutions with symbolic sizes.
        """
        is_matmul = op_name(call) == "matmul"
        if not self._is_gpu or not is_float(dtype_of(call.args[0] if is_matmul else call)):
            return is_matmul and not self._is_gpu
        is_symbolic = op_name(call) in CONVOLUTIONS and not is_static(shape_of(call))
        return is_matmul or (any(map(_is_contraction, stages)) and not is_symbolic)


def _is_contraction(stage: Fusion) -> bool:
    """Whether it is a reduction that reuses each of two operands, as a matmul does."""
    along = (set(stage.rows) - x.address.axes for x in stage.loads if stage.has_columns(x.address))
    return len({frozenset(x) for x in along if volume(x).estimate() >= 16}) > 1
