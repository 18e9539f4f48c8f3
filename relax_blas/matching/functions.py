"""Turns a match into a BYOC function, and such a function back into a description."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from tvm import relax

from ..descriptions.signature import Description
from .finders import by_precedence
from .graph import UPPER_BOUNDS, Graph, upper_bounds
from .match import Finder, Match
from .signatures import with_shape_argument


def extract(
    graph: Graph,
    bindings: Iterable[relax.Var],
    inputs: Sequence[relax.Expr],
    outputs: Sequence[relax.Var],
) -> relax.Function:
    """A function of `inputs` that computes `outputs` with these bindings."""
    parameters = [relax.Var(f"arg{index}", expr.ty) for index, expr in enumerate(inputs)]
    renamed = dict(zip(inputs, parameters, strict=True))

    def rename(expr: relax.Expr) -> relax.Expr:
        if isinstance(expr, relax.Call):
            arguments = [rename(argument) for argument in expr.args]
            return relax.Call(expr.op, arguments, expr.attrs, expr.ty_args)
        if isinstance(expr, relax.TupleGetItem):
            return relax.TupleGetItem(rename(expr.tuple_value), expr.index)
        if isinstance(expr, relax.Tuple):
            return relax.Tuple([rename(field) for field in expr.fields])
        return renamed.get(expr, expr)

    builder = relax.BlockBuilder()
    with builder.function("region", parameters, private=True):
        with builder.dataflow():
            for var in sorted(bindings, key=graph.position.__getitem__):
                emit = builder.emit_output if var in set(outputs) else builder.emit
                renamed[var] = emit(rename(graph.values[var]))
        results = [renamed[var] for var in outputs]
        builder.emit_func_output(results[0] if len(results) == 1 else relax.Tuple(results))
    return relax.utils.copy_with_new_vars(builder.get()["region"])


def byoc_function(graph: Graph, match: Match, composite: str) -> relax.Function:
    """The form that `FuseOpsByPattern` makes: a wrapper around one composite function."""
    inner = extract(graph, match.bindings, match.inputs, match.outputs)
    inner = inner.with_attr("Composite", composite)
    parameters = list(relax.utils.copy_with_new_vars(inner).params)
    builder = relax.BlockBuilder()
    with builder.function("wrapper", parameters, private=True):
        local = builder.emit(inner, "composite")
        builder.emit_func_output(builder.emit(relax.Call(local, parameters), "output"))
    wrapper = builder.get()["wrapper"]
    return wrapper.with_attr(UPPER_BOUNDS, dict(graph.bounds)) if graph.bounds else wrapper


def recover(function: relax.Function) -> tuple[Description, list[relax.Expr]]:
    """The description of a BYOC function, and the constants that follow its parameters."""
    composite, parameters = _composite(function)
    bindings = [binding for block in composite.body.blocks for binding in block.bindings]
    graph = Graph(bindings, bounds=upper_bounds(function))
    result = composite.body.body
    result = graph.values[result] if isinstance(graph.values.get(result), relax.Tuple) else result
    outputs = list(result.fields) if isinstance(result, relax.Tuple) else [result]
    reasons = []
    for finder in (kind(graph, parameters) for kind in by_precedence()):
        if anchors := finder.anchors():
            if not isinstance(match := _whole_match(finder, anchors, outputs), str):
                return match.description, list(match.inputs[len(parameters) :])
            reasons.append(match)
    reasons.append("it holds no matmul, nor any other operation that can be offloaded")
    raise ValueError(reasons[0])


def _whole_match(
    finder: Finder, anchors: list[relax.Var], outputs: list[relax.Expr]
) -> Match | str:
    """The match that computes the finder's whole graph, or why there is none."""
    graph = finder.graph
    if isinstance(readings := finder.alone(anchors[0]), str):
        return readings
    if len(anchors) > 1:
        matches = [match for match in [finder.together(anchors[0], lambda _: True)] if match]
    else:
        matches = [match for reading in readings for match in reading]
    whole = [
        match
        for match in matches
        if list(map(hash, match.outputs)) == list(map(hash, outputs))
        and not any(expr in graph.position for expr in match.inputs)
    ]
    if not whole:
        absorbed = matches[0].bindings if matches else frozenset(anchors)
        rest = [graph.values[var] for var in graph.values if var not in absorbed]
        names = ", ".join(str(value.op.name) for value in rest if isinstance(value, relax.Call))
        return f"its {names} cannot be part of one call with these shapes and dtypes"
    return whole[0]


def _composite(function: relax.Function) -> tuple[relax.Function, list[relax.Expr]]:
    """The one composite function, and its parameters in the order of the wrapper's."""
    values = [binding.value for block in function.body.blocks for binding in block.bindings]
    composites = [value for value in values if isinstance(value, relax.Function)]
    calls = [value for value in values if isinstance(value, relax.Call)]
    if len(composites) != 1 or len(calls) != 1:
        raise ValueError("it must call exactly one composite function")
    inner = dict(zip(calls[0].args, composites[0].params, strict=True))
    if set(inner) != set(function.params) or len(inner) != len(calls[0].args):
        raise ValueError("it must pass each of its parameters to the composite function once")
    return composites[0], [inner[parameter] for parameter in function.params]


def leftover_function(
    graph: Graph, left: set[relax.Var]
) -> tuple[relax.Function, list[relax.Expr]]:
    """What a plan leaves to TVM as a function that the tuner can time, and its arguments."""
    ordered = sorted(left, key=graph.position.__getitem__)
    read = [var for own in ordered for var in relax.analysis.free_vars(graph.values[own])]
    inputs = [v for v in dict.fromkeys(read) if v not in left and graph.shape(v) is not None]
    outputs = [
        var for var in ordered if not graph.users[var] or not left.issuperset(graph.users[var])
    ]
    inputs = with_shape_argument(graph, inputs, left)
    return extract(graph, left, inputs, outputs), inputs
