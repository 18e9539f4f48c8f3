"""Reads a quantization of activations to 8 bits, with the norm that computes them.

It is read as the formula that the graph spells, with each rounding, so the codes and the scales are
the graph's own. A dynamic one has the form of transform/canonical/quantization.py: its scales are a
formula of `max(abs(x))` over the last axes.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from tvm import relax

from ...descriptions.dtypes import BYTES, FP8, HALF, is_exact_upcast
from ...descriptions.expressions import INPUT, Expr, constant, load, node
from ...descriptions.sizes import ONE, ZERO, Size, volume
from ...ir import fp8_codes
from ...ir.queries import dtype_of, is_tensor, op_name
from ..effects import RESHAPES
from ..gemm.elementwise import formula
from ..graph import Graph
from ..integers import holds_codes
from ..producers import Term
from ..view import Shape, View
from ..view_operators import Change, view_of
from .drafts import READ_DTYPES, Draft, best_reading, in_one_piece, readings

_SCALING = ("multiply", "divide")
# What may lie between the scaled values and their codes.
_AFTER_SCALING = ("astype", "round", "add", "clip", "maximum", "minimum")
_FORMULAS = (*_SCALING, *_AFTER_SCALING, "abs")
_MAX_DEPTH = 24


class _UnreadableError(Exception):
    """A row kernel could not compute it."""


def rounded_values(graph: Graph, var: relax.Var) -> tuple[relax.Expr, list[relax.Var]] | None:
    """The floats of which `var` is a cast to FP8 or to bytes, and the bindings of that cast."""
    call, dtype, hole = graph.producer(var), dtype_of(var), relax.Var("values")
    if dtype in FP8 and op_name(call) == "memory.view":
        return graph.unify(var, fp8_codes.encode(hole, dtype), hole)
    if call is None or dtype not in (*FP8, *BYTES) or op_name(call) != "astype":
        return None
    return (call.args[0], [var]) if dtype_of(call.args[0]) in READ_DTYPES else None


def is_stored(graph: Graph, var: relax.Var) -> bool:
    """Whether it will be in memory in any case: a launch reads it, or the function returns it."""
    users = ((user, graph.values.get(user)) for user in graph.users[var])
    return not graph.is_internal(var) or any(
        not isinstance(value, relax.Call) or (op_name(value) in RESHAPES and is_stored(graph, user))
        for user, value in users
    )


def activations_of(graph: Graph, values: relax.Expr) -> relax.Expr | None:
    """The tensor that is scaled on its way to `values`."""
    while (call := graph.producer(values)) is not None:
        if (name := op_name(call)) in _SCALING:
            factors = call.args[: 1 + (name == "multiply")]
            whole = (x for x in factors if _is_whole(graph, x, values))
            return next(map(partial(unchanged_source, graph), whole), None)
        if name not in (*_AFTER_SCALING, *RESHAPES):
            break
        values = call.args[0]
    return None


def unchanged_source(graph: Graph, x: relax.Expr) -> relax.Expr:
    """`x` before its reshapes and upcasts."""
    while (call := graph.producer(x)) is not None and graph.shape(x) is not None:
        is_known = op_name(call) in RESHAPES and graph.shape(call.args[0]) is not None
        if not (is_known or _is_upcast(call)):
            break
        x = call.args[0]
    return x


def source_of_magnitudes(graph: Graph, x: relax.Expr) -> relax.Expr | None:
    """The tensor of which `x` is the `abs`, through reshapes and casts that keep its values."""
    dtypes: list[str] = []
    while (call := graph.producer(x)) is not None and op_name(call) in ("astype", *RESHAPES):
        x, dtypes = call.args[0], [*dtypes, dtype_of(x)]
    if call is None or op_name(call) != "abs":
        return None
    source = unchanged_source(graph, call.args[0])
    return source if all(is_exact_upcast(dtype_of(source), each) for each in dtypes) else None


def _is_upcast(call: relax.Expr | None) -> bool:
    if call is None or op_name(call) != "astype" or dtype_of(call.args[0]) not in READ_DTYPES:
        return False
    return is_exact_upcast(dtype_of(call.args[0]), dtype_of(call))


def _is_whole(graph: Graph, x: relax.Expr, result: relax.Expr) -> bool:
    """Whether `x` has an element of its own for each of `result`."""
    shape, source = graph.shape(result), graph.shape(graph.before_views(x).source)
    return bool(shape and source) and graph.shape(x) == shape and not _is_smaller(source, shape)


def _is_smaller(shape: Shape | None, other: Shape | None) -> bool:
    return volume(other or ()).divided_by(volume(shape or ())) not in (None, ONE)


def _maximum(graph: Graph, x: relax.Expr, activations: relax.Expr, depth: int) -> relax.Var | None:
    """The `max(abs(activations))` on which `x` depends."""
    call = graph.producer(x)
    if call is None or not depth or x.same_as(activations):
        return None
    if op_name(call) == "max":
        return x if activations.same_as(source_of_magnitudes(graph, call.args[0])) else None
    step = view_of(graph, x)
    sources = [step.source] if step else call.args if op_name(call) in _FORMULAS else ()
    found = (_maximum(graph, each, activations, depth - 1) for each in sources)
    return next((each for each in found if each is not None), None)


def _rank_of(call: relax.Call) -> int:
    """How many last axes a reduction takes, or 0 if it takes others."""
    rank = call.args[0].ty.ndim
    axes = (
        range(rank) if call.attrs.axis is None else sorted(int(x) % rank for x in call.attrs.axis)
    )
    return len(axes) if list(axes) == list(range(rank - len(axes), rank)) else 0


def read_quantization(
    graph: Graph, codes: relax.Var, norms: Callable[[relax.Expr], list[Draft]]
) -> Iterator[Draft]:
    """With each of the `norms` that end in its activations, and then alone."""
    rounded = rounded_values(graph, codes)
    activations = activations_of(graph, rounded[0]) if rounded else None
    if not rounded or activations is None or dtype_of(activations) not in READ_DTYPES:
        return
    if dtype_of(codes) in BYTES and not holds_codes(graph, rounded[0], dtype_of(codes)):
        return
    maximum = _maximum(graph, rounded[0], activations, _MAX_DEPTH)
    reduction = None if maximum is None else graph.values[maximum]
    frame = graph.shape(codes if reduction is None else reduction.args[0])
    rank = 1 if reduction is None else _rank_of(reduction)
    if not frame or not rank or ZERO in frame:
        return
    length = volume(frame[-rank:])
    if rank > 1 and length.symbols:  # A whole tensor may outgrow the longest row.
        return
    for norm in norms(activations):
        if blocked := _in_blocks(norm, None if maximum is None else length):
            reader = _Reader(graph, activations, maximum, *blocked)
            yield from reader.drafts(codes, *rounded)
    if source := best_reading(readings(graph, activations), partial(in_one_piece, frame, rank)):
        bare = Draft(codes, source, rank, INPUT, activations, ())
        yield from _Reader(graph, activations, maximum, bare, None).drafts(codes, *rounded)


def _in_blocks(norm: Draft, length: Size | None) -> tuple[Draft, int | None] | None:
    """The norm with a last axis for each `length` columns that share a scale, and that length."""
    *rows, last = frame = norm.source.view.shape
    if norm.interleaved:
        return None
    if length is None or length == volume(frame[-norm.rank :]):
        return norm, None
    if norm.rank > 1 or not length.static or not (count := last.divided_by(length)):
        return None

    def split(term: Term) -> Term:
        return term.viewed(lambda view: view.reshape((*rows, count, length))) or term

    function = norm.function.with_operands(split)
    return replace(norm, source=split(norm.source), rank=2, function=function), length.static


class _Reader:
    """Continues `start`, which ends in the activations. `block` is None for whole rows."""

    def __init__(
        self,
        graph: Graph,
        activations: relax.Expr,
        maximum: relax.Var | None,
        start: Draft,
        block: int | None,
    ) -> None:
        self._graph, self._activations, self._maximum = graph, activations, maximum
        self._start, self._block, self._frame = start, block, start.source.view.shape
        rank = 1 if block else start.rank
        # Where each element of the frame finds its scale.
        self._by_scale = View.contiguous((*self._frame[:-rank], *[ONE] * rank)).broadcast(
            self._frame
        )
        self._values: dict[tuple[int, View], Expr[Term]] = {}
        # The bindings that depend on the activations, and the others that are absorbed.
        self._own: dict[relax.Var, None] = {}
        self._shared: list[relax.Var] = []
        self._stored: set[relax.Var] = set()

    def drafts(
        self, codes: relax.Var, values: relax.Expr, cast: list[relax.Var]
    ) -> Iterator[Draft]:
        """One, or none. A first reading finds the bindings, and so which of them to store."""
        start, graph = self._start, self._graph
        read = partial(self._read, values, lambda view: view.reshape(self._frame))
        try:
            read()
            self._own.update(dict.fromkeys(reversed(cast)))
            inner = [var for var in self._own if not var.same_as(codes)]
            self._stored, self._values = set(filter(self._must_be_stored, inner)), {}
            function = read()
        except _UnreadableError:
            return
        stored = {x.operand.source for x in function.nodes if x.op == "store" and x.operand}
        if not all(var in stored or self._is_passive(var) for var in self._stored):
            return
        if start.computed:
            x, dtype = INPUT, dtype_of(start.end)
            x = x.then("cast", dtype=dtype) if dtype in HALF else x
            if self._is_needed(start.end):
                if self._maximum is None:
                    return
                x = x.then("store", operand=Term(start.end, dtype, View.contiguous(self._frame)))
            function = function.of(x)
        own = sorted(self._own, key=graph.position.__getitem__)
        computed = [x for x in own if x in stored or x.same_as(codes) or not self._is_passive(x)]
        yield replace(
            start,
            anchor=codes,
            function=function.of(start.function),
            end=codes,
            computed=(*start.computed, *computed),
            shared=(*start.shared, *own, *self._shared),
        )

    def _is_passive(self, var: relax.Var) -> bool:
        """Whether it is a view or an upcast, which its other users can compute for themselves."""
        return bool(view_of(self._graph, var)) or _is_upcast(self._graph.producer(var))

    def _must_be_stored(self, var: relax.Var) -> bool:
        return not self._graph.is_internal(var) if self._is_passive(var) else self._is_needed(var)

    def _is_needed(self, var: relax.Var) -> bool:
        """Whether anything reads it that stays, other than through a launch's views and upcasts."""
        graph = self._graph

        def needs(user: relax.Var) -> bool:
            if user in graph.claimed:
                return False
            if not self._is_passive(user):
                return user not in self._own
            is_output = user in self._own and not graph.is_internal(user) and self._is_scale(user)
            return not is_output and self._is_needed(user)

        return (
            not graph.is_internal(var) or not graph.users[var] or any(map(needs, graph.users[var]))
        )

    def _is_scale(self, var: relax.Var) -> bool:
        """Whether it has one element for each maximum."""
        shapes = (self._graph.shape(x) for x in (var, self._maximum) if x is not None)
        return self._maximum is not None and len({volume(x or ()) for x in shapes}) == 1

    def _read(self, x: relax.Expr, place: Change) -> Expr[Term]:
        """`place` takes a view in the shape of `x` to the frame."""
        shape = self._graph.shape(x)
        if shape is None or (view := place(View.contiguous(shape))) is None:
            raise _UnreadableError
        if (key := (hash(x), view)) not in self._values:
            value = self._computed(x, shape, place, view)
            if x in self._stored and view == self._by_scale and self._is_scale(x):
                value = value.then("store", operand=Term(x, dtype_of(x), view))
            self._values[key] = value
        return self._values[key]

    def _computed(self, x: relax.Expr, shape: Shape, place: Change, view: View) -> Expr[Term]:
        graph, call = self._graph, self._graph.producer(x)
        if x.same_as(self._activations):
            if view != View.contiguous(self._frame):
                raise _UnreadableError
            return INPUT
        if uniform := graph.uniform(x):
            self._shared += uniform[1]
            return constant(uniform[0])
        if self._maximum is not None and x.same_as(self._maximum):
            if view != self._by_scale:
                raise _UnreadableError
            magnitudes = self._read(graph.values[x].args[0], lambda own: own.reshape(self._frame))
            while magnitudes.op == "cast":  # These change nothing.
                magnitudes = magnitudes.args[0]
            value = magnitudes.then("row_max", value=self._block)
        elif not self._is_absorbed(x):
            term = best_reading(readings(graph, x), place) if dtype_of(x) in READ_DTYPES else None
            if term is None:
                raise _UnreadableError
            return load(term)
        elif step := view_of(graph, x):
            value = self._read(step.source, lambda own: (new := step.change(own)) and place(new))
        else:
            assert call is not None
            value = self._formula(call, lambda own: (new := own.broadcast(shape)) and place(new))
        if value.find("input"):
            self._own[x] = None
        else:
            self._shared.append(x)
        return value

    def _is_absorbed(self, x: relax.Expr) -> bool:
        """Views are left to a load, unless they lead to a formula or to the activations."""
        graph, source = self._graph, x
        while (step := view_of(graph, source)) and not source.same_as(self._activations):
            if len(step.bindings) > 1:
                return False
            source = step.source
        if source.same_as(self._activations):
            return True
        if self._maximum is not None and source.same_as(self._maximum):
            return True
        call = graph.producer(source)
        if call is None or op_name(call) not in _FORMULAS or len(self._values) > 4 * _MAX_DEPTH:
            return False
        return all(dtype_of(each) in READ_DTYPES for each in (call, *filter(is_tensor, call.args)))

    def _formula(self, call: relax.Call, place: Change) -> Expr[Term]:
        name, tensors = str(op_name(call)), list(filter(is_tensor, call.args))
        if name == "multiply" and unchanged_source(self._graph, tensors[1]).same_as(
            self._activations
        ):
            tensors.reverse()  # The activations must be the first load.
        arguments = [self._read(x, place) for x in tensors]
        # A division stays one, since a reciprocal could move a tie.
        is_literal = name in (*_SCALING, "round")
        if name == "add" and arguments[1].op == "constant" and not arguments[1].value:
            return arguments[0]
        value = node(name, *arguments) if is_literal else formula(name, call, *arguments)
        if value is None:
            raise _UnreadableError
        return value.then("cast", dtype=dtype_of(call)) if dtype_of(call) in HALF else value
