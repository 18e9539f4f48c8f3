"""The operators on sequences and optionals that TVM gets wrong. A sequence is a Relax tuple."""

from tvm import relax

from ....ir.queries import shape_of
from ...errors import ModelError
from .registry import OnnxNode, converts
from .slicing import split


@converts("SplitToSequence")
def _split_to_sequence(node: OnnxNode) -> relax.Expr:
    given, lengths, axis = node.inputs[1], node.known(1, "", [1]), node.axis(0)
    shape, keeps_axis = shape_of(node.x), node.attrs.get("keepdims", 1) or given is not None
    if lengths is None:
        raise ModelError("its lengths depend on a tensor's values")
    if given is None or given.ty.ndim == 0:  # One length for all parts; the last may be shorter.
        (length,), size = lengths, shape[axis]
        if not isinstance(size, int) or not isinstance(length, int):
            raise ModelError("the number of its parts is not known; fix the axes with `sizes`")
        lengths = [min(length, size - start) for start in range(0, size, length)]
    parts = split(node, lengths)
    if keeps_axis:
        return parts
    whole, shape = node.builder.emit(parts), [*shape[:axis], *shape[axis + 1 :]]
    items = (node.builder.emit(relax.TupleGetItem(whole, i)) for i in range(len(lengths)))
    return relax.Tuple([node.builder.reshape(item, shape) for item in items])


@converts("SequenceAt", "SequenceErase", "SequenceInsert")
def _at_position(node: OnnxNode) -> relax.Expr:
    items, inserts = list(node.x.fields), node.name == "SequenceInsert"
    (position,) = node.known(1 + inserts, "", len(items) if inserts else -1)
    if not -len(items) <= position < len(items) + inserts:
        raise ModelError(f"a sequence of {len(items)} has no position {position}")
    if inserts:
        items.insert(position, node.inputs[1])
        return relax.Tuple(items)
    item = items.pop(position)
    return item if node.name == "SequenceAt" else relax.Tuple(items)


@converts("OptionalHasElement")
def _has_element(node: OnnxNode) -> relax.Expr:
    return relax.const(isinstance(node.x, relax.Expr))
