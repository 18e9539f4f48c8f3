"""What a converter is given, and the table of converters."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import tvm
from tvm import relax

from ....descriptions.dtypes import HALF
from ....ops.builder import Builder
from ....ops.expressions import dtype_of, is_tensor, shape_of
from ....ops.shapes import Dimension, differ
from ...common.writes import WriteLog
from ...errors import ModelError

if TYPE_CHECKING:
    from ..shapes import ShapeTracker


@dataclass(frozen=True)
class OnnxNode:
    builder: Builder
    name: str
    # An absent input reads as None.
    inputs: Any
    attrs: Any
    opset: int
    # TVM's converter for this node, applied to the given inputs.
    by_tvm: Callable[[Iterable[Any]], Any]
    shapes: "ShapeTracker"
    # What `once` has emitted in this scope.
    emitted: dict[Any, Any]
    writes: WriteLog

    @property
    def x(self) -> relax.Expr:
        return self.inputs[0]

    @property
    def dtype(self) -> str:
        return dtype_of(self.x)

    def axis(self, default: int, rank: int | None = None) -> int:
        return checked_axis(self.attrs.get("axis", default), rank or self.x.ty.ndim)

    @property
    def output_count(self) -> int:
        return self.attrs["tvm_custom"]["num_outputs"]

    def outputs(self, *results: relax.Expr) -> relax.Expr:
        """As many as the node names. It may name more, which `check_graph` has found unused."""
        named = [*results, *results[:1] * self.output_count][: self.output_count]
        return named[0] if len(named) == 1 else relax.Tuple(named)

    def once(self, emit: Callable[..., relax.Expr], *args: Any) -> relax.Expr:
        """`emit(builder, *args)`, shared with the other layers that ask for the same."""
        key = (emit, *(x if isinstance(x, int) else (hash(x),) for x in args))
        if key not in self.emitted:
            self.emitted[key] = emit(self.builder, *args), args  # Their hashes are addresses.
        return self.emitted[key][0]

    def fitted(self, x: relax.Expr, shape: list[Dimension], name: str) -> relax.Expr:
        """`x` as a tensor of `shape`. A call of the model checks what cannot be told now."""
        own = shape_of(x)
        if len(own) != len(shape) or any(map(differ, own, shape)):
            raise ModelError(f"{name} has the shape {own}, but must have {shape}")
        return self.shapes.resized(x, shape)


Converter = Callable[[OnnxNode], Any]
CONVERTERS: dict[str, Converter] = {}


def converts(*names: str) -> Callable[[Converter], Converter]:
    def register(converter: Converter) -> Converter:
        CONVERTERS.update(dict.fromkeys(names, converter))
        return converter

    return register


def in_float32(node: OnnxNode) -> Any:
    """TVM's converter, where that would round each of its steps to half precision."""
    if node.dtype not in HALF:
        return node.by_tvm(node.inputs)
    result = node.by_tvm(node.builder.widen(x) if is_tensor(x) else x for x in node.inputs)
    first = result if is_tensor(result) else node.builder.blocks.normalize(result[0])
    return node.outputs(node.builder.cast(first, node.dtype))


def checked_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ModelError(f"a tensor of rank {rank} has no axis {axis}")
    return axis % rank


def constant(x: Any) -> np.ndarray | None:
    return x.value.numpy() if isinstance(x, tvm.ir.GenericConst) else None
