"""`Loop` and `Scan`."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

from tvm import relax

from ... import tir
from ...ir.builder import Builder
from ...ir.queries import has_shape, shape_of
from ...ir.shapes import Dimension, simplify
from ...ir.writing import copy_of
from ..common.loops import MOST_STEPS, Body, Step, loop, row_of
from ..errors import ModelError
from .operators.registry import checked_axis
from .sizes import SizeCheck, SizeTracker, as_array, as_number

# From a body, the step's number, and a function that emits its inputs, to its outputs and checks.
ConvertBody = Callable[[Any, Any, Callable[[], list[Any]]], tuple[list[Any], list[SizeCheck]]]


@dataclass(frozen=True)
class LoopConverter:
    builder: Builder
    sizes: SizeTracker
    convert_body: ConvertBody
    # The symbolic sizes that are defined at the node.
    outer: Collection[tir.Variable]

    def loop(self, inputs: Sequence[Any], attrs: dict[str, Any]) -> list[relax.Expr]:
        (limit, enters, *initial), graph = (
            [*inputs, None, None][: max(len(inputs), 2)],
            attrs["body"],
        )
        _check_body(graph, 2 + len(initial), 1 + len(initial))

        def body(index: tir.Variable, states: Sequence[relax.Expr]) -> Step:
            def given() -> list[Any]:
                number = self.sizes.tensor(as_array([index]).reshape(()), "int64")
                # Both may be declared as vectors of one element.
                ranks = (len(x.type.tensor_type.shape.dim) for x in graph.input)
                pairs = zip([number, relax.const(True)], ranks, strict=False)
                return [*(self.sizes.reshaped(x, [1] * rank) for x, rank in pairs), *states]

            (proceeds, *results), checks = self._results(graph, index, given)
            count = len(states)
            return Step(results[:count], results[count:], proceeds=proceeds, checks=checks)

        return self._run(self._count(limit), initial, body, enters)

    def scan(self, inputs: Sequence[Any], attrs: dict[str, Any]) -> list[relax.Expr]:
        graph, kept = attrs["body"], len(inputs) - attrs["num_scan_inputs"]
        _check_body(graph, len(inputs), kept)
        initial, scanned = inputs[:kept], _tensors(inputs[kept:])

        def listed(name: str, count: int) -> Sequence[int]:
            if len(values := attrs.get(name, [0] * count)) != count:
                raise ModelError(f"{name} must have {count} entries")
            return values

        ranks, outputs = [x.ty.ndim for x in scanned], len(graph.output) - kept
        axes = list(map(checked_axis, listed("scan_input_axes", len(scanned)), ranks))
        count, *others = (shape_of(x)[axis] for x, axis in zip(scanned, axes, strict=True))
        for other in others:
            self.sizes.require_equal(count, other)
        is_reversed = listed("scan_input_directions", len(scanned))
        backward = [i for i, x in enumerate(listed("scan_output_directions", outputs)) if x]

        def body(index: tir.Variable, states: Sequence[relax.Expr]) -> Step:
            def given() -> list[Any]:
                rows = (count - 1 - index if x else index for x in is_reversed)
                sliced = zip(scanned, axes, rows, strict=True)
                return [*states, *(row_of(self.builder, *each) for each in sliced)]

            results, checks = self._results(graph, index, given)
            return Step(results[:kept], results[kept:], backward, checks=checks)

        results = self._run(count, initial, body, None)
        for position, axis in enumerate(listed("scan_output_axes", outputs), kept):
            order = list(range(1, rank := results[position].ty.ndim))
            order.insert(checked_axis(axis, rank), 0)
            results[position] = self.builder.permute(results[position], order)
        return results

    def _results(
        self, graph: Any, index: Any, given: Any
    ) -> tuple[list[relax.Expr], list[SizeCheck]]:
        results, checks = self.convert_body(graph, index, given)
        return _tensors(results), checks

    def _count(self, limit: relax.Expr | None) -> Dimension:
        if limit is None:
            return MOST_STEPS
        if (known := self.sizes.value(limit)) is not None:
            return simplify(tir.clamp(as_number(known.item()), 0, MOST_STEPS))

        def clamped(_index: Any, x: Any) -> Any:
            return tir.clamp(x(0), 0, MOST_STEPS)

        vector = self.builder.reshape(limit, [1])
        return self.sizes.read(self.builder.compute("steps", [1], clamped, vector))[0]

    def _run(self, count: Any, initial: Sequence[Any], body: Body, enters: Any) -> list[relax.Expr]:
        outer = dict.fromkeys([*self.outer, *tir.symbols_in(count)])
        arguments = count, _tensors(initial), body, enters, outer, self.sizes.variable
        states, stacked = loop(self.builder, *arguments)
        # A state may still be an input, a weight or another state.
        return [*(copy_of(self.builder, x) for x in states), *stacked]


def _check_body(graph: Any, inputs: int, least_outputs: int) -> None:
    if len(graph.input) != inputs or len(graph.output) < least_outputs:
        raise ModelError(f"its body needs {inputs} inputs and at least {least_outputs} outputs")


def _tensors(values: Sequence[Any]) -> list[relax.Expr]:
    if not all(map(has_shape, values)):
        raise ModelError("it carries a sequence or an optional, which is not supported")
    return list(values)
