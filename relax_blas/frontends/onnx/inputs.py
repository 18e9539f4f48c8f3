"""The types of a graph's inputs."""

from collections.abc import Collection, Mapping
from numbers import Integral
from typing import Any

from tvm import relax

from ... import tir
from ...ir.queries import as_index
from ..common.size_formulas import parse_size
from ..errors import ModelError
from .protos import dtype_named


def _declared_shape(value: Any) -> list[int | str]:
    if not value.type.tensor_type.HasField("shape"):
        raise ModelError(f"the input {value.name} is not a tensor of known rank")
    shape: list[int | str] = []
    for axis, dim in enumerate(value.type.tensor_type.shape.dim):
        if dim.HasField("dim_value") and dim.dim_value >= 0:
            shape.append(dim.dim_value)
        else:
            shape.append(f"{value.name}_{axis}" if dim.dim_param in ("", "?") else dim.dim_param)
    return shape


def _declared_shapes(graph: Any) -> tuple[list[Any], list[list[int | str]], list[str]]:
    """The inputs, their shapes, and the names of their dynamic axes."""
    weights = {tensor.name for tensor in graph.initializer}
    inputs = [value for value in graph.input if value.name not in weights]
    shapes = [_declared_shape(value) for value in inputs]
    return inputs, shapes, sorted({n for shape in shapes for n in shape if isinstance(n, str)})


def sizes_by_graph(graphs: list[Any], sizes: Mapping[str, int]) -> list[dict[str, int]]:
    """Checks the `sizes` that the caller fixed, and lists for each graph those that it has."""
    axes = [_declared_shapes(graph)[2] for graph in graphs]
    names = sorted({name for own in axes for name in own})
    for name, size in sorted(sizes.items()):
        if name not in names:
            known = ", ".join(names) or "none"
            raise ModelError(f"the model has no axis {name}; its dynamic axes are: {known}")
        if not isinstance(size, Integral) or size < 1:
            raise ModelError(f"the size of {name} must be positive, not {size!r}")
    return [{name: size for name, size in sizes.items() if name in own} for own in axes]


def check_input_names(graphs: list[Any], names: Collection[str]) -> None:
    """Each of the names must be an input of some graph."""
    inputs = {value.name for graph in graphs for value in _declared_shapes(graph)[0]}
    if unknown := set(names) - inputs:
        known = ", ".join(sorted(inputs)) or "none"
        raise ModelError(f"the model has no input {min(unknown)}; its inputs are: {known}")


def input_types(graph: Any, sizes: Mapping[str, int]) -> dict[str, relax.TensorType]:
    inputs, shapes, names = _declared_shapes(graph)
    axes = {name: int(sizes[name]) if name in sizes else tir.symbol(name) for name in names}
    # A name that is a formula in other axes, such as "past + length", means that formula.
    plain = {name: size for name, size in axes.items() if name.isidentifier()}
    for name in axes.keys() - plain.keys() - sizes.keys():
        if (formula := parse_size(name, plain)) is not None:
            axes[name] = formula
    return {
        value.name: relax.TensorType(
            [as_index(axes[size] if isinstance(size, str) else size) for size in shape],
            dtype_named(value.type.tensor_type.elem_type),
        )
        for value, shape in zip(inputs, shapes, strict=True)
    }
