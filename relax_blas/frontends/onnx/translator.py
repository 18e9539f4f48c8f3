"""TVM's ONNX importer, with our converters in front of its own."""

import contextlib
import io
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import tvm
from tvm import relax, tirx
from tvm.relax.frontend.onnx import onnx_frontend

from ...ops.builder import Builder, closed_on_error
from ...ops.expressions import dtype_of, has_shape, is_empty, is_tensor, shape_of
from ..common.entry_points import Held
from ..common.in_place import Update, with_updates
from ..common.size_checks import with_checks
from ..common.writes import WriteLog
from ..errors import ModelError, first_line
from .broadcasting import with_equal_sizes
from .control_flow import as_call, in_dataflow_blocks
from .inputs import input_types
from .limits import (
    STANDARD_DOMAINS,
    Attributes,
    check_graph,
    check_node,
    check_shape,
    qualify_names,
)
from .operators import CONVERTERS, OnnxNode, constant
from .shapes import ShapeTracker


def translate(
    model: Any, sizes: Mapping[str, int], weights: Mapping[str, Held], earlier: tvm.IRModule | None
) -> tvm.IRModule:
    """Adds `main` to `earlier`. It takes the inputs, and then each of the `weights` once."""
    check_graph(model.graph, weights)
    qualify_names(model.graph)
    opsets = [each.version for each in model.opset_import if each.domain in STANDARD_DOMAINS]
    importer = _Importer(input_types(model.graph, sizes), weights, earlier)
    # The importer prints a failing operator's inputs, weights and all, before it raises.
    with contextlib.redirect_stdout(io.StringIO()), closed_on_error(importer.bb):
        mod = importer.from_onnx(model.graph, opsets[0] if opsets else 1)
    checks = [(condition, wording) for wording, condition in importer.shapes.checks.items()]
    mod = relax.transform.DeadCodeElimination()(_with_caches_in_place(mod, importer.writes))
    for function in mod.functions.values():
        if isinstance(function, relax.Function):
            relax.analysis.post_order_visit(function, check_shape)
    bindings = [binding for block in mod["main"].body.blocks for binding in block.bindings]
    if any(isinstance(b, relax.MatchCast) or isinstance(b.value, relax.If) for b in bindings):
        mod = in_dataflow_blocks(mod)
    return with_checks(mod, checks)


def _with_caches_in_place(mod: tvm.IRModule, log: WriteLog) -> tvm.IRModule:
    """Each input that `TensorScatter` alone replaces is updated in place."""
    main = mod["main"]
    blocks = main.body.blocks
    if not log or len(blocks) != 1 or not isinstance(blocks[0], relax.DataflowBlock):
        return mod
    successors = defaultdict(list)
    for binding in blocks[0].bindings:
        if write := log.write_to(binding.var, lambda _: None):
            successors[write.target].append(binding.var)
    updates = []
    for parameter in main.params:
        new = parameter
        while len(successors[new]) == 1:
            (new,) = successors[new]
        if not new.same_as(parameter):
            updates.append(Update(parameter, parameter, new))
    result = blocks[0].bindings[-1].value
    results = result.fields if isinstance(result, relax.Tuple) else [result]
    views = [position for position, x in enumerate(results) if x in {u.new for u in updates}]
    return with_updates(mod, log, updates, views) if updates else mod


class _Importer(onnx_frontend.ONNXGraphImporter):
    def __init__(
        self,
        types: Mapping[str, relax.TensorType],
        weights: Mapping[str, Held],
        earlier: tvm.IRModule | None,
    ) -> None:
        super().__init__({}, {}, sanitize=False)
        self.bb, self.writes, self._weights = relax.BlockBuilder(earlier), WriteLog(), weights
        self._types, self._builder = types, Builder(self.bb)
        given = {n for ty in types.values() for n in relax.analysis.tir_vars_in_type(ty)}
        self.shapes = ShapeTracker(self._builder, given)
        self._emitted: dict[Any, Any] = {}

    def _check_for_unsupported_ops(self, _graph: Any) -> None:
        """`check_graph` has done so, and knows our converters too."""

    def _parse_graph_input(self, _graph: Any) -> None:
        self._inputs: dict[Any, relax.Var] = {
            name: relax.Var(name, each) for name, each in self._types.items()
        }
        self._nodes.update(self._inputs)
        self._num_input = len(self._inputs)
        for name, held in self._weights.items():
            # Not under its name alone, which an input may have too.
            parameter = relax.Var(held.name, held.ty)
            self._nodes[name] = self._inputs.setdefault((held.name,), parameter)

    def _convert_subgraph(self, blocks: relax.BlockBuilder, graph: Any) -> relax.Expr:
        """TVM computes both branches before it chooses, and the other one may raise an error."""
        outer, self._emitted = self._emitted, dict(self._emitted)
        blocks.begin_scope()
        blocks._begin_binding_block()
        try:
            result = blocks.normalize(super()._convert_subgraph(blocks, graph))
        finally:
            block = blocks._end_block()
            blocks.end_scope()
            self._emitted = outer
        return as_call(blocks, blocks.normalize(relax.SeqExpr([block], result)))

    def _convert_operator(self, name: str, inputs: Any, attrs: Any, opset: int) -> Any:
        try:
            watched = Attributes(attrs)
            inputs = [self._with_shape(x) for x in inputs]
            inputs = onnx_frontend.onnx_input(with_equal_sizes(name, inputs, self.shapes.resized))
            result = self.shapes.convert(name, inputs, watched)
            if result is None:
                check_node(name, inputs, attrs)
                result = self._convert(name, inputs, watched, opset)
            watched.check_all_read(name, opset)
            return result
        except Exception as error:
            node = f"{name} {attrs['tvm_custom']['name']}".strip()
            raise ModelError(f"cannot import {node}: {first_line(error)}") from error

    def _convert(self, name: str, inputs: Any, attrs: Any, opset: int) -> Any:
        def by_tvm(inputs: Iterable[Any]) -> Any:
            convert = super(_Importer, self)._convert_operator
            return convert(name, onnx_frontend.onnx_input(inputs), attrs, opset)

        if name in CONVERTERS:
            node = OnnxNode(
                self._builder,
                name,
                inputs,
                attrs,
                opset,
                by_tvm,
                self.shapes,
                self._emitted,
                self.writes,
            )
            result = self.bb.normalize(CONVERTERS[name](node))
        else:
            result = by_tvm(inputs)
        if is_tensor(result) and not has_shape(result):
            check_shape(result)
            return self._with_shape(result)
        # An empty constant stays one: it is the shape of a scalar.
        is_computed = is_tensor(result) and constant(result) is None
        return self._builder.emit(result) if is_computed and is_empty(shape_of(result)) else result

    def _with_shape(self, x: Any) -> Any:
        """Names the sizes of a tensor that depend on values, so that kernels can take it."""
        if not is_tensor(x) or has_shape(x):
            return x
        if x.ty.ndim < 0:
            raise ModelError("the rank of a tensor is not known before it is computed")
        sizes = [tirx.Var("size", "int64") for _ in range(x.ty.ndim)]
        return self.bb.match_cast(x, relax.TensorType(sizes, dtype_of(x)))
