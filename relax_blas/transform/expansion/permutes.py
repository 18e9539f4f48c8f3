"""Moves the permute that ends an expansion down the graph.

There it no longer parts a matmul or a convolution from the steps that it could absorb, and it may
meet its inverse.
"""

from tvm import relax

from ...descriptions.activations import ACTIVATIONS
from ...ops.expressions import dtype_of, has_shape, is_tensor, op_name, shape_of
from ...ops.shapes import same_size
from ..patterns import keeps_shape, permutation, reduced_axes, unwidened
from ..rules import Rewrite
from .table import EXPANSIONS

_STEPS = (
    *("astype", "clip", "add", "subtract", "multiply", "divide", "maximum", "minimum", "where"),
    *("sigmoid", "tanh", "erf", "exp", "negative", "greater", "less", "nn.leakyrelu"),
    *(f"nn.{name}" for name in ACTIVATIONS),
)
_POOLS = [f"nn.{kind}_pool{rank}d" for kind in ("max", "avg", "adaptive_avg") for rank in (1, 2, 3)]
_POOL_OPTIONS = (
    *("pool_size", "strides", "padding", "dilation"),
    *("ceil_mode", "count_include_pad", "output_size"),
)


def _trailing_permute(rewrite: Rewrite, x: relax.Expr) -> relax.Call | None:
    """On a GPU, also a model's own from images whose channels are last."""
    if (permute := rewrite.producer(x, "permute_dims")) is None:
        return None
    rank = permute.args[0].ty.ndim
    is_from_last = rank > 3 and permutation(permute) == [0, rank - 1, *range(1, rank - 1)]
    is_own = is_from_last and rewrite.target.kind.name == "cuda"
    return permute if is_own or rewrite.was_replaced(x) else None


@EXPANSIONS.on("permute_dims")
def _merge(rewrite: Rewrite, call: relax.Call) -> relax.Expr | None:
    if _trailing_permute(rewrite, call.args[0]) is None:
        return None
    return rewrite.permute(call.args[0], permutation(call))


def _source(rewrite: Rewrite, x: relax.Expr, order: list[int]) -> relax.Expr | None:
    permute = _trailing_permute(rewrite, x)
    return permute.args[0] if permute is not None and permutation(permute) == order else None


@EXPANSIONS.on(*_STEPS)
def _sink(rewrite: Rewrite, call: relax.Call) -> relax.Expr | None:
    for x in call.args:
        if (permute := _trailing_permute(rewrite, x)) is None or not keeps_shape(call, x):
            continue
        order = permutation(permute)
        if not all(
            _is_small(y, order) or _source(rewrite, y, order) is not None for y in call.args
        ):
            continue
        users = {op_name(user) for _, user in rewrite.users(rewrite.var)}
        if op_name(call) == "astype" and dtype_of(call) == "float32" and users == {"reshape"}:
            return None  # The permute would end there, and move twice the bytes.
        narrow = unwidened(rewrite, permute.args[0])
        if op_name(call) == "astype" and dtype_of(narrow) == dtype_of(call):
            return rewrite.permute(narrow, order)
        operands = [_before(rewrite, each, order) for each in call.args]
        return rewrite.permute(rewrite.emit(relax.Call(call.op, operands, call.attrs)), order)
    return None


def _is_small(x: relax.Expr, order: list[int]) -> bool:
    """Whether the permute leaves its elements in their order, as those of a vector."""
    if not has_shape(x):
        return not is_tensor(x)
    shape = [*[1] * len(order), *shape_of(x)][-len(order) :]
    varying = [axis for axis, size in zip(order, shape, strict=True) if not same_size(size, 1)]
    return varying == sorted(varying)


def _before(rewrite: Rewrite, x: relax.Expr, order: list[int]) -> relax.Expr:
    """What broadcasts to the permuted tensor, shaped for the tensor before that."""
    if (source := _source(rewrite, x, order)) is not None:
        return source
    if not is_tensor(x) or x.ty.ndim == 0:
        return x
    shape = [*[1] * len(order), *shape_of(x)][-len(order) :]
    return rewrite.reshape(x, [shape[order.index(axis)] for axis in range(len(order))])


@EXPANSIONS.on(*_POOLS, "repeat", "mean", "sum")
def _sink_by_axes(rewrite: Rewrite, call: relax.Call) -> relax.Expr | None:
    if (permute := _trailing_permute(rewrite, call.args[0])) is None:
        return None
    x, order, attrs, name = permute.args[0], permutation(permute), call.attrs, str(op_name(call))
    if name in ("mean", "sum"):
        axes = [order[axis] for axis in reduced_axes(call)]
        result = rewrite.emit(getattr(relax.op, name)(x, sorted(axes), attrs.keepdims))
        kept = order if attrs.keepdims else [axis for axis in order if axis not in axes]
        return rewrite.permute(result, list(map(sorted(kept).index, kept)))
    if name == "repeat":
        if attrs.axis is None:
            return None
        narrow = unwidened(rewrite, x)
        repeated = rewrite.emit(relax.op.repeat(narrow, attrs.repeats, order[int(attrs.axis)]))
        return rewrite.permute(rewrite.cast(repeated, dtype_of(x)), order)
    if attrs.layout != attrs.out_layout or not attrs.layout.isupper():
        return None
    layout = "".join(attrs.layout[order.index(axis)] for axis in range(len(order)))
    options = {key: getattr(attrs, key) for key in _POOL_OPTIONS if hasattr(attrs, key)}
    pool = getattr(relax.op.nn, name.removeprefix("nn."))
    return rewrite.permute(rewrite.emit(pool(x, **options, layout=layout)), order)


@EXPANSIONS.on("concat")
def _sink_through_concat(rewrite: Rewrite, call: relax.Call) -> relax.Expr | None:
    parts = rewrite.value_of(call.args[0])
    if not isinstance(parts, relax.Tuple) or call.attrs.axis is None:
        return None
    if (first := _trailing_permute(rewrite, parts.fields[0])) is None:
        return None
    order = permutation(first)
    sources = [_source(rewrite, part, order) for part in parts.fields]
    if any(source is None for source in sources):
        return None
    return rewrite.permute(rewrite.emit(relax.op.concat(sources, order[call.attrs.axis])), order)
