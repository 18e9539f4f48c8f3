"""Walks an FX graph of ATen operators, and builds the Relax function `main`."""

import operator
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import ml_dtypes  # noqa: F401  (teaches numpy the names of bfloat16 and FP8)
import numpy as np
import sympy
import torch
import tvm
from torch import fx
from torch._subclasses.fake_tensor import unset_fake_temporarily
from tqdm import tqdm
from tvm import relax

from ....descriptions.dtypes import HALF, READABLE
from ....ir.builder import Builder, closed_on_error
from ....ir.queries import as_index, is_tensor, shape_of
from ....ir.shapes import Dimension, inverse_order
from ....transform.routing import route_rows
from ...common.in_place import Update, with_updates
from ...common.size_checks import with_checks
from ...common.writes import WriteLog
from ...errors import ModelError, first_line
from .complex_numbers import (
    Complex,
    as_pairs,
    from_pairs,
    has_complex_lowering,
    involves_complex,
    is_complex,
    lower_complex,
)
from .registry import ARITHMETIC, LOWERINGS, Layout, Site
from .sizes import SYMBOLIC, Sizes, expression

_DTYPES = {*READABLE, "bool", "uint8", "int16", "int32", "int64"}
# These restate what the translation takes from the graph anyway.
REDUNDANT = {"aten._assert_tensor_metadata.default", "aten.sym_constrain_range_for_size.default"}
_ASSERT = "aten._assert_scalar.default"


def dtype_name(dtype: torch.dtype) -> str:
    name = str(dtype).removeprefix("torch.")
    if name not in _DTYPES:
        raise ModelError(f"the dtype {dtype} is not supported")
    return name


def memory_order(tensor: torch.Tensor) -> list[int]:
    """The axes of a tensor from outermost to innermost in memory."""
    return list(range(tensor.ndim) if tensor.is_contiguous() else tensor.dim_order())


def identity(tensor: torch.Tensor) -> tuple[Any, ...]:
    """Equal for tied weights."""
    place = tensor.data_ptr() or id(tensor)
    return tensor.device, place, tensor.dtype, tensor.shape, tensor.stride(), tensor.is_conj()


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    # Through bytes, since torch gives numpy neither bfloat16 nor FP8.
    data = tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
    return data.view(dtype_name(tensor.dtype)).reshape(tensor.shape)


def _schema_arguments(node: fx.Node) -> list[Any]:
    """A node's arguments in the order of its schema, with the defaults filled in."""
    if isinstance(node.target, torch._ops.HigherOrderOperator):
        return [*node.args]
    rest = node.target._schema.arguments[len(node.args) :]
    return [*node.args, *(node.kwargs.get(each.name, each.default_value) for each in rest)]


def _is_size(node: fx.Node) -> bool:
    return isinstance(node.meta.get("val"), (*SYMBOLIC, int, float))


def _stays_wide(node: fx.Node) -> bool:
    """Whether the node is inside a run of arithmetic, which rounds to half precision once."""
    if str(node.target) not in ARITHMETIC or len(node.users) != 1 or involves_complex(node):
        return False
    (user,) = node.users
    dtype = node.meta["val"].dtype
    if str(user.target) not in ARITHMETIC or dtype_name(dtype) not in HALF:
        return False
    return bool(user.meta["val"].dtype == dtype)


def has_lowering(node: fx.Node) -> bool:
    is_known = str(node.target) in LOWERINGS or has_complex_lowering(node)
    return is_known or node.target is operator.getitem


class Translator:
    """Declare each placeholder that the graph reads, then call `translate` once."""

    def __init__(
        self,
        module: fx.GraphModule,
        names: Mapping[sympy.Symbol, str | int] | None = None,
        earlier: tvm.IRModule | None = None,
    ) -> None:
        """Each symbolic size in `names` gets a name or a value. `main` is added to `earlier`."""
        self._module = module
        self._blocks = relax.BlockBuilder(earlier)
        self._builder = Builder(self._blocks)
        self._sizes = Sizes(names or {})
        self._inputs: dict[fx.Node, Sequence[int]] = {}
        self._input_names: dict[fx.Node, str] = {}
        self._weights: dict[fx.Node, torch.Tensor] = {}
        self._constants: dict[tuple[Any, ...], relax.Expr] = {}
        self._values: dict[fx.Node, Any] = {}

    def add_input(
        self, node: fx.Node, order: Sequence[int] | None = None, name: str | None = None
    ) -> None:
        """Make a placeholder a parameter: a tensor with its axes in `order`, or an int's shape."""
        rank = 0 if _is_size(node) else node.meta["val"].ndim
        self._inputs[node] = range(rank) if order is None else order
        self._input_names[node] = name or node.name

    def add_weight(self, node: fx.Node, tensor: torch.Tensor) -> None:
        """Make a placeholder a constant."""
        self._weights[node] = tensor

    def add_condition(self, condition: sympy.Basic) -> None:
        """Have `main` check a condition on its sizes each time it is called."""
        self._sizes.conditions.append(condition)

    def translate(
        self,
        outputs: Sequence[fx.Node],
        orders: Sequence[Sequence[int]] | None = None,
        updates: Mapping[fx.Node, fx.Node] | None = None,
        views: Collection[int] = (),
    ) -> tvm.IRModule:
        """`main` returns one output bare and several as a tuple, with their axes in `orders`.

        It overwrites each input in `updates` with its new value, which the outputs at the positions
        `views` may then share.
        """
        updates = updates or {}
        self._writes = WriteLog(is_used=bool(updates))
        nodes = self._live_nodes([*outputs, *updates.values()])
        parameters = self._parameters()
        with self._blocks.function("main", parameters), closed_on_error(self._blocks):
            with self._blocks.dataflow():
                for (node, order), value in zip(self._inputs.items(), parameters, strict=True):
                    if not _is_size(node):
                        self._values[node] = self._unpermute(value, order, node.meta["val"])
                for node in tqdm(nodes, "Importing", leave=False, disable=None, delay=2):
                    self._values[node] = self._translate_node(node)
                if any(is_complex(x.meta.get("val")) for x in (*outputs, *updates)):
                    raise ModelError("a complex result is not supported; return its `view_as_real`")
                results = [self._read(node) for node in outputs]
                if orders is not None:
                    results = list(map(self._output_in_order, results, orders))
                result = results[0] if len(results) == 1 else relax.Tuple(results)
                result = self._blocks.emit_output(result)
            self._blocks.emit_func_output(result)
        mod = self._blocks.get()
        if updates:
            given = dict(zip(self._inputs, parameters, strict=True))
            listed = [
                Update(given[node], self._values[node], self._values[new], self._inputs[node])
                for node, new in updates.items()
            ]
            mod = with_updates(mod, self._writes, listed, views)
        mod = relax.transform.DeadCodeElimination()(route_rows(mod))
        return with_checks(mod, self._sizes.checks(), self._sizes.definitions())

    def _live_nodes(self, outputs: Sequence[fx.Node]) -> list[fx.Node]:
        """The tensor nodes that the outputs need, once all are known to have a lowering."""
        live, unsupported = set(outputs), set()
        for node in reversed(self._module.graph.nodes):
            name = str(node.target)
            if name == _ASSERT:
                condition = node.args[0]
                if isinstance(condition, fx.Node):
                    self.add_condition(expression(condition.meta["val"]))
            elif _is_size(node) or name in REDUNDANT:
                live.discard(node)
            elif node in live or (node.op == "call_function" and node.is_impure()):
                live.update(node.all_input_nodes)
                if node.op == "call_function" and not has_lowering(node):
                    unsupported.add(name)
        if unsupported:
            names = ", ".join(sorted(unsupported))
            training = "dropout" in names or "batch_norm" in names
            hint = " (call model.eval() first)" if training else ""
            raise ModelError(f"unsupported operator: {names}{hint}")
        return [n for n in self._module.graph.nodes if n in live and n not in self._inputs]

    def _input_shape(self, node: fx.Node) -> list[Any]:
        value = node.meta["val"]
        return [value] if _is_size(node) else [value.shape[axis] for axis in self._inputs[node]]

    def _input_type(self, node: fx.Node) -> Any:
        sizes = [as_index(self._sizes.translate(size)) for size in self._input_shape(node)]
        if _is_size(node):
            return relax.ShapeType(sizes)
        if node.meta["val"].layout != torch.strided:
            raise ModelError(f"the input {node.name} is not a dense tensor")
        dtype, pair = node.meta["val"].dtype, [as_index(2)] * is_complex(node.meta["val"])
        return relax.TensorType(sizes + pair, dtype_name(dtype.to_real()))

    def _parameters(self) -> list[relax.Var]:
        axes = [
            (size, f"{node.name}.shape[{axis}]" if not _is_size(node) else node.name)
            for node in self._inputs
            for axis, size in enumerate(self._input_shape(node))
        ]
        self._sizes.define(axes)
        return [relax.Var(name, self._input_type(node)) for node, name in self._input_names.items()]

    def _unpermute(self, stored: relax.Expr, order: Sequence[int], example: torch.Tensor) -> Any:
        if is_complex(example):
            parts = from_pairs(self._builder, stored)
            return Complex(*(self._builder.permute(x, inverse_order(order)) for x in parts))
        return self._builder.permute(stored, inverse_order(order))

    def _output_in_order(self, value: relax.Expr, order: Sequence[int]) -> relax.Expr:
        if is_tensor(value):
            return self._builder.permute(value, order)
        return relax.ShapeExpr([as_index(value)])

    def _constant(self, tensor: torch.Tensor) -> relax.Expr:
        if tensor.layout != torch.strided or tensor.is_meta:
            raise ModelError("it is not a dense tensor that holds data")
        key = identity(tensor)
        if key not in self._constants:
            order = memory_order(tensor)
            stored = relax.const(tvm.runtime.tensor(to_numpy(as_pairs(tensor.permute(order)))))
            self._constants[key] = self._unpermute(stored, order, tensor)
        return self._constants[key]

    def _read(self, node: fx.Node) -> Any:
        return self._sizes.translate(node.meta["val"]) if _is_size(node) else self._values[node]

    def _translate_node(self, node: fx.Node) -> Any:
        try:
            if node.op == "placeholder":
                return self._constant(self._weights[node])
            if node.op == "get_attr":
                # torch.compile calls its backend in a mode that admits no real tensors.
                with unset_fake_temporarily():
                    return self._constant(operator.attrgetter(node.target)(self._module))
            if node.target is operator.getitem:
                return self._select_result(*node.args)
            return self._lower(node)
        except (ValueError, TypeError, RuntimeError) as error:
            raise ModelError(f"cannot import {node.target}: {first_line(error)}") from error

    def _select_result(self, source: fx.Node, position: int) -> relax.Expr:
        if position >= len(self._values[source]):
            raise ModelError(f"result {position} of {source.target} is not supported")
        return self._values[source][position]

    def _lower(self, node: fx.Node) -> Any:
        expected = node.meta["val"]
        several = isinstance(expected, list | tuple)
        # A list holds results alike; in a tuple, those after the first may have unknown sizes.
        # The schema tells which it is: a program that is loaded from a file has tuples for both.
        is_list = several and len(node.target._schema.returns) == 1
        alike = expected if is_list else [expected[0] if several else expected]
        site = Site(
            self._blocks,
            [*map(self._shape, alike)],
            dtype_name(alike[0].dtype.to_real()),
            lambda: self._layout(node.args[0].meta["val"]),
            self._writes,
        )
        if involves_complex(node):
            result = lower_complex(site, node, fx.node.map_arg(_schema_arguments(node), self._read))
            if isinstance(result, Complex):
                return Complex(*(self._finish(part, expected) for part in result))
            return self._finish(result, expected)
        if not several and all(isinstance(n, int) for n in site.shape) and 0 in site.shape:
            # TVM's GPU kernels for an empty tensor have no bounds checks.
            return site.empty(site.shape, site.dtype)
        arguments = fx.node.map_arg(_schema_arguments(node), self._read)
        result = LOWERINGS[str(node.target)](site, *arguments)
        if several:
            return list(map(self._finish, result, expected))
        return (
            self._conform(result, site.shape)
            if _stays_wide(node)
            else self._finish(result, expected)
        )

    def _layout(self, example: torch.Tensor) -> Layout:
        strides = [*map(self._sizes.translate, example.stride())]
        offset = self._sizes.translate(example.storage_offset())
        return Layout(strides, offset, memory_order(example))

    def _shape(self, example: torch.Tensor) -> list[Dimension]:
        return [*map(self._sizes.extent, example.shape)]

    def _finish(self, value: relax.Expr, example: torch.Tensor) -> relax.Expr:
        value = self._conform(value, self._shape(example))
        return self._builder.cast(value, dtype_name(example.dtype.to_real()))

    def _conform(self, value: relax.Expr, shape: list[Dimension]) -> relax.Expr:
        """Hold a result to the shape that torch recorded, and spell its symbols as torch does."""
        actual = shape_of(value)
        static = all(isinstance(size, int) for size in [*actual, *shape])
        if static and actual != shape:
            raise ModelError(f"TVM gives the shape {actual} where torch gives {shape}")
        return self._builder.reshape(value, shape)
