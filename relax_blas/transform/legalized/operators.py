"""Emits the Relax operators that compute a kernel's stages."""

from __future__ import annotations

import math
import string
from typing import Any, NamedTuple

import tvm_ffi
from tvm import relax

from ... import tir
from ...descriptions.dtypes import FLOAT, is_exact_upcast
from ...ir.queries import dtype_of, is_integer, shape_of
from ...ir.shapes import Dimension, same_shape, same_size, simplify
from ..rules import Rewrite
from .convolutions import convolution_of
from .loops import Stage, factors_of

op = relax.op
_BINARY = ("add", "subtract", "multiply", "divide", "maximum", "minimum")
_FUNCTIONS = ("erf", "exp", "log", "rsqrt", "sigmoid", "sqrt", "tanh")


class _NoOperator(Exception):
    """A stage holds something that has no Relax operator here."""


class _LoadFrame(NamedTuple):
    """The shape to which a stage's loads broadcast, and the axis of each of its variables."""

    shape: list[Dimension]
    places: dict[tir.Variable, int]


class Raising:
    """Raises one call of a kernel."""

    def __init__(self, rewrite: Rewrite, stages: list[Stage], call: tir.BoundCall) -> None:
        self._rewrite, self._stages = rewrite, {stage.buffer: stage for stage in stages}
        self._arguments, self._results, self._sizes = call
        self._tensors: dict[Any, relax.Expr] = dict(self._arguments)
        self._has_product = self._has_kernel = False

    def results(self) -> list[relax.Expr] | None:
        """None if the kernel is better left whole: splitting it would gain no matmul."""
        known = {*self._arguments, *self._stages}
        read = {load.source for stage in self._stages.values() for load in tir.loads_in(stage.nest)}
        writes_argument = not self._stages.keys().isdisjoint(self._arguments)
        if writes_argument or not known.issuperset([*read, *self._results]):
            return None
        results = [
            self._rewrite.reshape(self._tensor(buffer), shape_of(wanted))
            for buffer, wanted in self._results.items()
        ]
        return results if self._has_product or not self._has_kernel else None

    def _shape(self, sizes: Any) -> list[Dimension]:
        """The sizes in the caller's symbols."""
        return [simplify(tir.substitute(size, self._sizes)) for size in sizes]

    def _tensor(self, buffer: tir.Variable) -> relax.Expr:
        if buffer not in self._tensors:
            stage = self._stages[buffer]
            try:
                result = self._product(stage) if factors_of(stage.term) else None
                result = self._arithmetic(stage) if result is None else result
            except _NoOperator:
                result = self._as_kernel(stage)
            self._tensors[buffer] = self._rewrite.reshape(result, self._shape(buffer.shape))
        return self._tensors[buffer]

    def _product(self, stage: Stage) -> relax.Expr | None:
        pair, dtype = factors_of(stage.term) or [], str(stage.buffer.dtype)
        dtypes = {str(load.source.dtype) for load in pair}
        casts = [x for x in (stage.term.a, stage.term.b) if tir.kind_of(x) == "cast"]
        is_exact = all(
            tir.kind_of(x.value) == "load" and is_exact_upcast(dtype_of(x.value), dtype)
            for x in casts
        )
        if stage.reducer != "sum" or not is_exact:
            return None
        rewrite = self._rewrite
        if found := convolution_of(stage, self._stages):
            operands = [self._tensor(found.image), self._tensor(found.weight)]
            operands = operands if len(dtypes) == 1 else [rewrite.cast(x, dtype) for x in operands]
            self._has_product, convolve = True, getattr(op.nn, f"conv{found.rank}d")
            return rewrite.emit(convolve(*operands, **found.options, out_dtype=dtype))
        letters = dict(zip(stage.extents, string.ascii_letters, strict=False))
        operands, terms = [], []
        for load in pair:
            axes = [axis for axis in self._axes(stage, load) if axis is not None]
            x = rewrite.reshape(self._tensor(load.source), self._extents(stage, axes))
            operands.append(rewrite.cast(x, dtype))
            terms.append("".join(map(letters.__getitem__, axes)))
        kept = "".join(letters[axis] for axis in stage.axes if axis is not None)
        if not set(kept).union(map(letters.get, stage.reduced)) <= set("".join(terms)):
            raise _NoOperator
        self._has_product = True
        return rewrite.emit(op.einsum(relax.Tuple(operands), f"{','.join(terms)}->{kept}"))

    def _extents(self, stage: Stage, axes: list[Any]) -> list[Dimension]:
        return self._shape([1 if axis is None else stage.extents[axis] for axis in axes])

    def _axes(self, stage: Stage, load: Any) -> list[tir.Variable | None]:
        """The variable that runs along each axis of the load's buffer, or None for a size of 1."""
        axes: list[tir.Variable | None] = []
        for index, size in zip(load.indices, load.source.shape, strict=True):
            if tir.is_symbol(index) and index in stage.extents and index not in set(axes):
                is_whole = same_size(stage.extents[index], size)
                axes.append(index)
            else:
                is_whole = tir.is_static(index) and same_size(size, 1)
                axes.append(None)
            if not is_whole:
                raise _NoOperator
        return axes

    def _arithmetic(self, stage: Stage) -> relax.Expr:
        """An elementwise stage or a reduction. The latter's axes are those of its largest load."""
        order = list(stage.axes)
        if stage.reducer and (loads := tir.loads_in(stage.term)):
            widest = self._axes(stage, max(loads, key=lambda load: len(load.indices)))
            kept = [x for x in widest if x is not None and x not in set(stage.reduced)]
            is_alike = tvm_ffi.structural_equal(kept, [x for x in order if x is not None])
            covers = is_alike and set(widest) >= set(stage.reduced)
            order = widest if covers else order + stage.reduced
        places = {axis: place for place, axis in enumerate(order) if axis is not None}
        return self._in_frame(stage, _LoadFrame(self._extents(stage, order), places))

    def _in_frame(self, stage: Stage, frame: _LoadFrame) -> relax.Expr:
        """The stage's result, with a size of 1 along the frame's other axes."""
        if stage.term is None or not all(axis in frame.places for axis in stage.reduced):
            raise _NoOperator
        own = {frame.places[x] for x in (*stage.axes, *stage.reduced) if x is not None}
        shape = [size if place in own else 1 for place, size in enumerate(frame.shape)]
        terms = self._rewrite.broadcast(self._value(stage, stage.term, frame), shape)
        if not stage.reducer:
            return terms
        axes = sorted(frame.places[axis] for axis in stage.reduced)
        return self._rewrite.emit(getattr(op, stage.reducer)(terms, axes, keepdims=True))

    def _value(self, stage: Stage, expr: Any, frame: _LoadFrame) -> relax.Expr:
        kind, dtype, rewrite = tir.kind_of(expr), dtype_of(expr), self._rewrite
        if kind == "load":
            return self._load(stage, expr, frame)
        if dtype not in FLOAT and (not is_integer(dtype) or kind == "divide"):
            raise _NoOperator
        if kind == "constant":
            return rewrite.tensor(expr.value, dtype)
        if kind == "cast":
            return rewrite.cast(self._value(stage, expr.value, frame), dtype)
        if kind in _FUNCTIONS:
            return rewrite.emit(getattr(op, kind)(self._value(stage, expr.args[0], frame)))
        if kind not in _BINARY:
            raise _NoOperator
        a = self._value(stage, expr.a, frame)
        is_zero = tir.kind_of(expr.b) == "constant" and expr.b.value == 0
        if kind == "maximum" and dtype in FLOAT and is_zero:
            return rewrite.emit(op.nn.relu(a))
        return rewrite.emit(getattr(op, kind)(a, self._value(stage, expr.b, frame)))

    def _load(self, stage: Stage, load: Any, frame: _LoadFrame) -> relax.Expr:
        axes = self._axes(stage, load)
        if not all(axis is None or axis in frame.places for axis in axes):
            raise _NoOperator
        places = [frame.places[axis] for axis in axes if axis is not None]
        key = load.source, len(frame.shape), *(frame.places.get(axis) for axis in axes)
        if key not in self._tensors:
            x = self._statistic(load.source, axes, frame)
            if x is None:
                x = self._placed(self._tensor(load.source), places, frame)
            self._tensors[key] = x
        return self._tensors[key]

    def _statistic(self, buffer: tir.Variable, axes: list[Any], frame: _LoadFrame) -> Any:
        """A value for each row, computed with `keepdims`, as norms and softmax are recognized."""
        stage = self._stages.get(buffer)
        if not stage or len(axes) >= len(frame.shape) or factors_of(stage.term):
            return None
        pairs = zip(stage.axes, axes, strict=True)
        places: dict[Any, Any] = {x: frame.places.get(axis) for x, axis in pairs if x is not None}
        missing = [place for place in range(len(frame.shape)) if place not in places.values()]
        along = [frame.shape[place] for place in missing]
        fits = not stage.reduced or same_shape(along, self._extents(stage, stage.reduced))
        if None in places.values() or not fits or (not stage.reduced and self._is_input(stage)):
            return None
        try:
            reduced = dict(zip(stage.reduced, missing, strict=False))
            return self._in_frame(stage, _LoadFrame(frame.shape, places | reduced))
        except _NoOperator:
            return None

    def _is_input(self, stage: Stage) -> bool:
        return stage.term is None or all(
            x.source in self._arguments for x in tir.loads_in(stage.term)
        )

    def _placed(self, x: relax.Expr, places: list[int], frame: _LoadFrame) -> Any:
        rewrite = self._rewrite
        x = rewrite.reshape(x, [frame.shape[place] for place in places])
        x = rewrite.permute(x, sorted(range(len(places)), key=places.__getitem__))
        spanned = range(min(places, default=len(frame.shape)), len(frame.shape))
        return rewrite.reshape(x, [frame.shape[each] if each in places else 1 for each in spanned])

    def _as_kernel(self, stage: Stage) -> relax.Expr:
        read = list(dict.fromkeys(load.source for load in tir.loads_in(stage.nest)))
        read = [buffer for buffer in read if not buffer.same_as(stage.buffer)]
        # To TVM, a slice from the start has the pattern of a reshape too.
        volumes = [math.prod(self._shape(x.shape)) for x in (*read, stage.buffer)]
        if (
            len(read) == 1
            and same_size(*volumes)
            and relax.analysis.has_reshape_pattern(tir.kernel_of([*read, stage.buffer], stage.nest))
        ):
            return self._tensor(read[0])
        # The kernel's own arguments are what defines its symbolic sizes.
        parameters = list(dict.fromkeys([*read, *(self._arguments if self._sizes else ())]))
        kernel = tir.kernel_of([*parameters, stage.buffer], stage.nest)
        name = self._rewrite.blocks.add_func(kernel, "stage")
        result = relax.TensorType(self._shape(stage.buffer.shape), str(stage.buffer.dtype))
        self._has_kernel = True
        return self._rewrite.emit(op.call_tir(name, [*map(self._tensor, parameters)], result))
