"""Walks an ONNX graph, with its branches and loops, and builds the Relax function for it."""

import contextlib
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import onnx
import tvm
from tvm import relax

from ... import tir
from ...interface import size_text
from ...ir.builder import Builder, closed_on_error
from ...ir.queries import dtype_of, has_shape
from ...ir.shapes import same_size, simplify
from ...transform.interfaces import with_output_names
from ...transform.lowering import CPU_ONLY
from ..common.entry_points import Held
from ..common.outlining import outlined, recorded
from ..errors import ModelError, first_line
from .control_flow import with_size_checks
from .definitions import definition_of
from .diagnosis import reason_for_failure
from .inputs import input_types
from .limits import WITHOUT_GPU_KERNELS, check_graph, may_branch, refusal
from .loops import LoopConverter
from .nodes import NodeConverter
from .ownership import ResultCopier, with_caches_in_place
from .protos import STANDARD_DOMAINS, attributes_of, label_of, nodes_in, operator_of
from .sizes import BranchScope, SizeCheck, as_condition, key_of

# Each `If` whose branches differ in rank doubles the code that follows it.
_MOST_FORKS = 3


def translate(
    model: Any,
    sizes: Mapping[str, int],
    weights: Mapping[str, Held],
    in_place: Collection[str],
    earlier: tvm.IRModule | None,
) -> tvm.IRModule:
    """Adds the model to `earlier` as `main`, which takes the inputs and then each weight once."""
    graph, blocks = model.graph, relax.BlockBuilder(earlier)
    opset = next((x.version for x in model.opset_import if x.domain in STANDARD_DOMAINS), 1)
    check_graph(graph, weights, opset)
    inputs = {name: relax.Var(name, ty) for name, ty in input_types(graph, sizes).items()}
    held = {each.name: relax.Var(each.name, each.ty) for each in weights.values()}
    parameters = [*inputs.values(), *held.values()]
    values = inputs | {name: held[each.name] for name, each in weights.items()}
    walk = _GraphConverter(Builder(blocks), opset, values, parameters)
    has_branches = any(map(may_branch, graph.node))

    with closed_on_error(blocks), blocks.function("main", parameters, {"num_input": len(inputs)}):
        if has_branches:
            result = walk.run(_steps_of(graph), _outputs_of(graph))
        else:
            with blocks.dataflow():
                result = blocks.emit_output(walk.run(_steps_of(graph), _outputs_of(graph)))
        blocks.emit_func_output(result)

    writable = [x for name, x in inputs.items() if name in in_place]
    mod = with_caches_in_place(blocks.get(), walk.nodes.writes, writable)
    mod = relax.transform.DeadCodeElimination()(mod)
    checks = walk.nodes.sizes.scope.checks.values()
    mod = with_size_checks(mod, checks, _sizes_in(parameters), has_branches)
    if node := next((x for x in nodes_in(graph) if operator_of(x) in WITHOUT_GPU_KERNELS), None):
        mod["main"] = mod["main"].with_attr(CPU_ONLY, label_of(node))
    return with_output_names(mod, _outputs_of(graph))


class _EndOfBranch(NamedTuple):
    """The step that follows the nodes of an inlined branch or function, and binds its outputs."""

    results: list[str]
    outputs: Sequence[str]
    outer: dict[str, Any]


class _Branch(NamedTuple):
    body: relax.SeqExpr
    checks: list[SizeCheck]


class _TooManyForks(ModelError):
    pass


class _GraphConverter:
    """Converts a list of steps, each an initializer, a node or an `_EndOfBranch`."""

    def __init__(
        self, builder: Builder, opset: int, values: dict[str, Any], parameters: list[relax.Var]
    ) -> None:
        self.nodes, self._results = NodeConverter(builder, opset), ResultCopier(builder, parameters)
        self._blocks, self._values, self._forks = builder.blocks, values, 0
        self._builder, self._opset, self._is_in_loop = builder, opset, False

    def run(self, steps: Iterable[Any], outputs: Sequence[str]) -> relax.Expr:
        """The value of the one output, or a tuple of several."""
        pending = deque(steps)
        while pending:
            step = pending.popleft()
            if isinstance(step, onnx.TensorProto):
                self._values[step.name] = _initializer(step)
            elif isinstance(step, _EndOfBranch):
                given = map(self._output, step.results)
                self._values = step.outer | dict(zip(step.outputs, given, strict=False))
            elif operator_of(step) in ("Loop", "Scan"):
                self._bind(step, self._loop(step))
            elif operator_of(step) != "If":
                if (results := self.nodes.convert(step, self._inputs_of(step))) is None:
                    pending.extendleft(reversed(self._definition(step)))
                else:
                    self._bind(step, results)
            elif (result := self._if(step, pending, outputs)) is not None:
                return result
        results = [self._output(name) for name in outputs]
        # A loop copies its last states itself.
        results = results if self._is_in_loop else self._results.owned(results)
        return results[0] if len(outputs) == 1 else relax.Tuple(results)

    def _inputs_of(self, node: Any) -> list[Any]:
        for name in filter(None, node.input):
            if name not in self._values:
                raise refusal(node, f"it reads {name}, which no earlier node defines")
        return [self._values[name] if name else None for name in node.input]

    def _output(self, name: str) -> relax.Expr:
        if name not in self._values:
            raise ModelError(f"the model reads {name}, which nothing defines")
        if not isinstance(self._values[name], relax.Expr):
            raise ModelError(f"the output {name} is an empty optional, which is not supported")
        return self._values[name]

    def _bind(self, node: Any, results: Sequence[Any]) -> None:
        self._values.update(zip(node.output, results, strict=False))

    def _definition(self, node: Any) -> list[Any]:
        """The steps of the function that defines a node. They see only its inputs."""
        inputs, outer = self._inputs_of(node), self._values
        if (function := definition_of(node, inputs, self._opset)) is None:
            raise refusal(node, reason_for_failure(node, inputs, self._opset))
        self._values = dict.fromkeys(function.input) | dict(
            zip(function.input, inputs, strict=False)
        )
        used = {own: name for own, name in zip(function.output, node.output, strict=False) if name}
        return [*function.node, _EndOfBranch(list(used), list(used.values()), outer)]

    def _if(self, node: Any, pending: deque[Any], outputs: Sequence[str]) -> relax.Expr | None:
        """Converts an `If`. If it consumes the `pending` steps too, returns the graph's result."""
        attrs, inputs = attributes_of(node), self._inputs_of(node)
        graphs = [attrs.get("then_branch"), attrs.get("else_branch")]
        if len(inputs) != 1 or any(not x or len(x.output) != len(node.output) for x in graphs):
            raise refusal(node, "it needs a condition, and two branches that give all its outputs")
        sizes = self.nodes.sizes
        known = sizes.value(inputs[0])
        condition = None if known is None else simplify(as_condition(known.item()))
        if condition is not None and not isinstance(condition, int):
            condition = sizes.scope.assumed.get(key_of(condition), condition)
        inlined = [
            [*_steps_of(x), _EndOfBranch(_outputs_of(x), node.output, dict(self._values))]
            for x in graphs
        ]
        if isinstance(condition, int):
            pending.extendleft(reversed(inlined[not condition]))
            return None

        # A condition on sizes is evaluated on the host, so that a GPU is not waited for.
        test = inputs[0] if condition is None else relax.prim_value(condition)
        branches = [
            self._branch(_steps_of(graph), _outputs_of(graph), condition, holds)
            for graph, holds in zip(graphs, (True, False), strict=True)
        ]
        types = [branch.body.body.ty for branch in branches]
        if _agree_in_rank(*types):
            result = self._with_sizes(self._emit_if(test, branches), *types)
            self._bind(node, [result] if len(node.output) == 1 else result.fields)
            return None

        # Every tensor needs a rank, so what follows the `If` is imported once for each branch.
        forks = self._forked(node, [[*x, *pending] for x in inlined], outputs, condition)
        if len(forks) == 2:
            return self._emit_if(test, list(forks.values()))
        (holds,) = forks
        required = simplify(condition if holds else tir.logical_not(condition))
        sizes.node, sizes.scope.assumed[key_of(condition)] = label_of(node), holds
        sizes.require(required, size_text(str(required)))
        pending.extendleft(reversed(inlined[not holds]))
        return None

    def _forked(
        self, node: Any, steps: list[list[Any]], outputs: Sequence[str], condition: Any
    ) -> dict[bool, _Branch]:
        """The rest of the graph after each branch, by the value of the condition.

        The rest often fits only one of the two ranks. The other branch is then left out, if a
        check on sizes can rule it out.
        """
        if self._forks == _MOST_FORKS:
            reason = (
                f"it follows {_MOST_FORKS} others whose branches differ in rank too; "
                "fix the axes with `sizes`"
            )
            raise _TooManyForks(refusal(node, reason))
        forks = {}
        self._forks += 1
        try:
            for own, holds in zip(steps, (True, False), strict=True):
                try:
                    forks[holds] = self._branch(own, outputs, condition, holds)
                except ModelError as error:
                    is_last = not holds and not forks
                    if is_last or condition is None or isinstance(error, _TooManyForks):
                        raise
        finally:
            self._forks -= 1
        return forks

    def _branch(
        self, steps: Iterable[Any], outputs: Sequence[str], condition: Any, holds: bool
    ) -> _Branch:
        """Converts steps in a scope of their own, in which the condition has the value `holds`."""
        assumed = {} if condition is None else {key_of(condition): holds}
        with self._inner_scope(assumed) as scope:
            block, result = recorded(
                self._blocks, lambda: self._blocks.normalize(self.run(steps, outputs))
            )
        body = self._blocks.normalize(relax.SeqExpr([block], result))
        return _Branch(body, [*scope.checks.values()])

    @contextlib.contextmanager
    def _inner_scope(self, assumed: dict[Any, bool]) -> Iterator[BranchScope]:
        nodes = self.nodes
        values, emitted, outer = self._values, nodes.emitted, nodes.sizes.scope
        scope = BranchScope({}, outer.assumed | assumed, list(outer.symbols), outer.steps)
        self._values, nodes.emitted, nodes.sizes.scope = dict(values), dict(emitted), scope
        try:
            yield scope
        finally:
            self._values, nodes.emitted, nodes.sizes.scope = values, emitted, outer

    def _defined_sizes(self) -> dict[tir.Variable, None]:
        values = (x for x in self._values.values() if isinstance(x, relax.Expr))
        return _sizes_in(values) | dict.fromkeys(self.nodes.sizes.scope.symbols)

    def _emit_if(self, test: relax.Expr, branches: Sequence[_Branch]) -> relax.Expr:
        outer = self._defined_sizes()
        calls = (outlined(self._blocks, "branch", *branch, outer) for branch in branches)
        return self._blocks.emit(relax.If(test, *(relax.SeqExpr([], call) for call in calls)))

    def _loop(self, node: Any) -> list[relax.Expr]:
        sizes, inputs = self.nodes.sizes, self._inputs_of(node)
        if node.op_type == "Scan" and self._opset < 9:
            raise refusal(node, "it is supported from opset 9 on, and the model has opset 8")
        converter = LoopConverter(self._builder, sizes, self._loop_body, self._defined_sizes())
        sizes.node = label_of(node)
        try:
            convert = converter.loop if node.op_type == "Loop" else converter.scan
            return convert(inputs, attributes_of(node))
        except ModelError as error:
            raise refusal(node, str(error)) from error
        except Exception as error:
            raise refusal(node, "it is malformed, or its body cannot be compiled") from error

    def _loop_body(
        self, graph: Any, index: tir.Variable, inputs: Callable[[], list[Any]]
    ) -> tuple[list[Any], list[SizeCheck]]:
        was_in_loop, self._is_in_loop = self._is_in_loop, True
        try:
            with self._inner_scope({}) as scope:
                scope.symbols.append(index)
                scope.steps += (index,)
                self._values.update(zip((x.name for x in graph.input), inputs(), strict=True))
                result = self.run(_steps_of(graph), _outputs_of(graph))
        finally:
            self._is_in_loop = was_in_loop
        if len(graph.output) == 1:
            return [result], [*scope.checks.values()]
        is_literal = isinstance(result, relax.Tuple)
        items = (self._blocks.emit(result[i]) for i in range(len(graph.output)))
        return list(result.fields if is_literal else items), [*scope.checks.values()]

    def _with_sizes(self, x: relax.Expr, first: Any, second: Any) -> relax.Expr:
        """The result of an `If`, with a new symbol for each size on which its branches differ."""
        if isinstance(x.ty, relax.TupleType):
            items = (self._blocks.emit(relax.TupleGetItem(x, i)) for i in range(len(x.ty.fields)))
            return relax.Tuple(list(map(self._with_sizes, items, first.fields, second.fields)))
        if has_shape(x):
            return x
        pairs = zip(first.shape.values, second.shape.values, strict=True)
        shape = [a if same_size(a, b) else self.nodes.sizes.variable() for a, b in pairs]
        return self._blocks.match_cast(x, relax.TensorType(shape, dtype_of(x)))


def _steps_of(graph: Any) -> list[Any]:
    return [*graph.initializer, *graph.node]


def _outputs_of(graph: Any) -> list[str]:
    return [value.name for value in graph.output]


def _initializer(tensor: Any) -> relax.Expr:
    try:
        array = onnx.numpy_helper.to_array(tensor)
    except ValueError as error:
        raise ModelError(f"cannot read the weight {tensor.name}: {first_line(error)}") from error
    return relax.const(tvm.runtime.tensor(array))


def _sizes_in(values: Iterable[relax.Expr]) -> dict[tir.Variable, None]:
    """The symbols in the types of these values, in a fixed order."""
    return {size: None for x in values for size in relax.analysis.tir_vars_in_type(x.ty)}


def _agree_in_rank(a: Any, b: Any) -> bool:
    """Whether two types are tensors of one dtype and known rank, or tuples of such pairs."""
    if isinstance(a, relax.TupleType) and isinstance(b, relax.TupleType):
        return len(a.fields) == len(b.fields) and all(map(_agree_in_rank, a.fields, b.fields))
    if not all(isinstance(x, relax.TensorType) and x.shape is not None for x in (a, b)):
        return False
    return (a.ndim, str(a.dtype)) == (b.ndim, str(b.dtype))
