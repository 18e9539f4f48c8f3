"""Converts one node, with our converter if there is one and otherwise with TVM's."""

from collections.abc import Iterable, Sequence
from typing import Any

from tvm import relax
from tvm.relax.frontend.onnx import onnx_frontend

from ...ir.builder import Builder
from ...ir.queries import (
    dtype_of,
    has_shape,
    is_constant,
    is_empty,
    is_tensor,
    op_name,
    shape_of,
)
from ..common.writes import WriteLog
from ..errors import ModelError
from .broadcasting import with_equal_sizes
from .diagnosis import reason_for_failure
from .limits import CONVERTED, TVM_CONVERTERS, Attributes, check_node, refusal
from .operators.registry import CONVERTERS, SHAPE_ARITHMETIC, OnnxNode
from .protos import attributes_of, label_of, operator_of
from .sizes import SizeTracker

# For these operators a `relax.Tuple` is one output, a sequence, and not several outputs.
_SEQUENCE_RESULTS = {
    *("Identity", "Optional", "OptionalGetElement", "SplitToSequence"),
    *("SequenceConstruct", "SequenceEmpty", "SequenceErase", "SequenceInsert"),
}
# The only Relax operators that TVM compiles without knowing the shape of their result.
_SIZED_AT_RUN_TIME = {"dynamic_strided_slice", "nonzero", "unique"}


class NodeConverter:
    """Converts the nodes of one model, which share its sizes, cache writes and memoized values."""

    def __init__(self, builder: Builder, opset: int) -> None:
        self._builder, self._opset = builder, opset
        self.sizes, self.writes = SizeTracker(builder), WriteLog()
        # The cache of `OnnxNode.once`. A branch has its own copy.
        self.emitted: dict[Any, Any] = {}

    def convert(self, node: Any, inputs: Sequence[Any]) -> list[Any] | None:
        """The node's outputs, or None if it is left to its definition in other operators.

        Any failure is a `ModelError` that names the node.
        """
        if operator_of(node) not in CONVERTED:
            return None
        self.sizes.node = label_of(node)
        try:
            return self._outputs(node, inputs)
        except ModelError as error:
            raise refusal(node, str(error)) from error
        except Exception as error:
            raise refusal(node, reason_for_failure(node, inputs, self._opset)) from error

    def _outputs(self, proto: Any, given: Sequence[Any]) -> list[Any] | None:
        name, blocks, count = operator_of(proto), self._builder.blocks, len(proto.output)
        attrs = Attributes(attributes_of(proto) | {"tvm_custom": {"num_outputs": count}})
        # TVM's `onnx_input` list gives None for an index past its end, which is an absent input.
        inputs = onnx_frontend.onnx_input(with_equal_sizes(name, list(given), attrs, self.sizes))

        def by_tvm(inputs: Iterable[Any]) -> Any:
            convert = TVM_CONVERTERS[name].get_converter(self._opset)
            result = convert(blocks, onnx_frontend.onnx_input(inputs), attrs, [{}, {}])
            return blocks.normalize(result) if isinstance(result, relax.Expr) else result

        node = OnnxNode(
            *(self._builder, name, inputs, attrs, self._opset),
            *(by_tvm, self.sizes, self.emitted, self.writes),
        )
        result = SHAPE_ARITHMETIC[name](node) if name in SHAPE_ARITHMETIC else None
        if result is None:
            check_node(node)
            result = CONVERTERS[name](node) if name in CONVERTERS else by_tvm(inputs)
        if result is NotImplemented:
            return None
        attrs.check_all_read(name, self._opset)
        result = self._bound(result)
        has_several = isinstance(result, relax.Tuple) and name not in _SEQUENCE_RESULTS
        return list(result.fields) if has_several else [result]

    def _bound(self, x: Any) -> Any:
        """A result as a variable or a constant whose sizes all have names, or a tuple of such."""
        if not isinstance(x, relax.Expr):  # An empty optional.
            return x
        blocks = self._builder.blocks
        x = blocks.normalize(x)
        if isinstance(x, relax.Tuple):
            return relax.Tuple([self._bound(field) for field in x.fields])
        if not is_tensor(x):
            whole = x if isinstance(x, relax.Var) else blocks.emit(x)
            items = (relax.TupleGetItem(whole, i) for i in range(len(x.ty.fields)))
            return relax.Tuple([self._bound(item) for item in items])
        if not has_shape(x):
            value = blocks.lookup_binding(x) if isinstance(x, relax.Var) else x
            if x.ty.ndim < 0 or op_name(value) not in (None, *_SIZED_AT_RUN_TIME):
                raise ModelError("the shape of its result is not known; fix the axes with `sizes`")
            sizes = [self.sizes.variable() for _ in range(x.ty.ndim)]
            return blocks.match_cast(x, relax.TensorType(sizes, dtype_of(x)))
        if is_constant(x):  # An empty constant stays too: it may be the shape of a scalar.
            return x
        if is_empty(shape_of(x)):
            return self._builder.empty(shape_of(x), dtype_of(x))
        return x if isinstance(x, relax.Var) else blocks.emit(x)
