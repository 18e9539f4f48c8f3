"""Reads a stage as a convolution, together with the stage that pads its image."""

from __future__ import annotations

from typing import Any, NamedTuple

import tvm
import tvm_ffi

from ... import tir
from ...ir.shapes import same_size, simplify
from .loops import Stage, factors_of


class Convolution(NamedTuple):
    image: tir.Variable
    weight: tir.Variable
    rank: int
    # Those of `relax.op.nn.conv2d` and its like.
    options: dict[str, Any]


def convolution_of(stage: Stage, stages: dict[tir.Variable, Stage]) -> Convolution | None:
    pair = factors_of(stage.term) if stage.reducer == "sum" else None
    found = (_read(stage, x, w, stages) for x, w in ([pair, pair[::-1]] if pair else ()))
    return next(filter(None, found), None)


def _read(
    stage: Stage, image: Any, weight: Any, stages: dict[tir.Variable, Stage]
) -> Convolution | None:
    rank, spatial, taps = len(image.indices) - 2, set(stage.axes), list(weight.indices)
    if not 1 <= rank <= 3 or not len(stage.axes) == len(taps) == rank + 2 == len(stage.reduced) + 1:
        return None
    filters = [x for x in taps if x in spatial]
    if len(filters) != 1 or {*taps} != {*filters, *stage.reduced} or None in spatial:
        return None
    if not all(map(same_size, weight.source.shape, map(stage.extents.get, taps))):
        return None
    letters, layout = {filters[0]: "C"}, ""
    strides, dilation, pixels, groups = list[int](), list[int](), list[int](), 0
    for index, size in zip(image.indices, image.source.shape, strict=True):
        used = tir.symbols_in(index)
        own, inner = ([x for x in used if x in each] for each in (spatial, set(stage.reduced)))
        if len(own) > 1 or len(inner) > 1 or not used:
            return None
        if not inner:
            is_whole = own and index.same_as(own[0]) and same_size(size, stage.extents[index])
            if not is_whole:
                return None
            letters[index], layout = "N", layout + "N"
        elif not own or own[0].same_as(filters[0]):
            groups = _groups(stage, index, size, filters[0], inner[0])
            letters[inner[0]], layout = "I", layout + "C"
        elif len(pixels) < rank and (steps := _steps(stage, index, size, own[0], inner[0])):
            letters[own[0]] = letters[inner[0]] = letter = "DHW"[len(pixels) - rank]
            strides, dilation = [*strides, steps[0]], [*dilation, steps[1]]
            pixels, layout = [*pixels, len(layout)], layout + letter
        else:
            return None
    if not groups or len(pixels) != rank or len(letters) != len(stage.extents):
        return None
    source, before, after = _unpadded(image.source, pixels, stages)
    options = {
        "strides": strides,
        "padding": [*before, *after],
        "dilation": dilation,
        "groups": groups,
        "data_layout": layout,
        "kernel_layout": "".join(letters[x] for x in taps).replace("C", "O"),
        "out_layout": "".join(letters[x] for x in stage.axes),
    }
    return Convolution(source, weight.source, rank, options)


def _groups(
    stage: Stage, index: Any, channels: Any, output: tir.Variable, inner: tir.Variable
) -> int:
    """0 unless `index` is the channel that a filter of a grouped convolution reads."""
    sizes = [simplify(x) for x in (channels, stage.extents[inner], stage.extents[output])]
    if not all(isinstance(size, int) and size for size in sizes):
        return 0
    groups, rest = divmod(sizes[0], sizes[1])
    if rest or sizes[2] % groups:
        return 0
    wanted = inner if groups == 1 else output // (sizes[2] // groups) * sizes[1] + inner
    return groups if same_size(index, wanted) else 0


def _steps(
    stage: Stage, index: Any, size: Any, pixel: tir.Variable, tap: tir.Variable
) -> tuple[int, int] | None:
    """The stride and the dilation, if the stage computes every window that fits."""
    terms = [simplify(x) for x in tvm.sym.detect_linear_equation(index, [pixel, tap])]
    if not terms or not all(isinstance(x, int) for x in terms) or terms[2] or min(terms[:2]) < 1:
        return None
    stride, dilation, _ = terms
    windows = (size - dilation * (stage.extents[tap] - 1) - 1) // stride + 1
    return (stride, dilation) if same_size(windows, stage.extents[pixel]) else None


def _unpadded(
    buffer: tir.Variable, pixels: list[int], stages: dict[tir.Variable, Stage]
) -> tuple[tir.Variable, list[int], list[int]]:
    """The image, and the zeros that a stage puts before and after each of its axes of pixels."""
    as_it_is = buffer, [0] * len(pixels), [0] * len(pixels)
    stage = stages.get(buffer)
    term: Any = stage.term if stage and not stage.reducer and None not in set(stage.axes) else None
    if not stage or tir.kind_of(term) != "if_then_else":
        return as_it_is
    inside, load, fill = term.args
    is_zero = tir.kind_of(fill) == "constant" and fill.value == 0
    if not is_zero or tir.kind_of(load) != "load" or len(load.indices) != len(stage.axes):
        return as_it_is
    before, after, bounds = list[int](), list[int](), []
    for axis, (var, index) in enumerate(zip(stage.axes, load.indices, strict=True)):
        first = simplify(var - index)
        last = simplify(buffer.shape[axis] - load.source.shape[axis] - first)
        if not all(isinstance(x, int) and x >= 0 for x in (first, last)):
            return as_it_is
        if axis in pixels:
            before, after = [*before, first], [*after, last]
        if first or last:
            if axis not in pixels:
                return as_it_is
            bounds += [first <= var, var < load.source.shape[axis] + first]
    analyzer = tvm.sym.Analyzer()
    conditions = [analyzer.simplify(x) for x in (inside, tir.all_of(*bounds))]
    is_padding = bounds and tvm_ffi.structural_equal(*conditions)
    return (load.source, before, after) if is_padding else as_it_is
