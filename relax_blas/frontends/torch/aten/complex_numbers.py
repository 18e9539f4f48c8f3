"""Complex arithmetic on pairs of real tensors, as some rotary embeddings spell their rotation."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import fx
from tvm import relax
from tvm.relax import op

from ....ir.builder import Builder
from ....ir.queries import shape_of
from ...common.slicing import window
from ...errors import ModelError
from .registry import LOWERINGS, Site


class Complex(NamedTuple):
    real: relax.Expr
    imaginary: relax.Expr


# These move the elements of their first argument, and so apply to each part.
_MOVES = {
    f"aten.{name}"
    for name in (
        *("alias.default", "clone.default", "_to_copy.default", "view.default", "expand.default"),
        *("permute.default", "unsqueeze.default", "squeeze.dims", "select.int", "slice.Tensor"),
        *("index.Tensor", "index_select.default", "repeat.default", "flip.default", "cat.default"),
        *("_unsafe_view.default", "lift_fresh_copy.default", "detach.default", "squeeze.dim"),
    )
}
_OPERATORS: dict[str, Callable[..., Any]] = {}


def is_complex(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_complex()


def as_pairs(x: torch.Tensor) -> torch.Tensor:
    """A complex tensor with its parts along a last axis, as it crosses to Relax. Others stay."""
    return torch.view_as_real(x.resolve_conj()) if x.is_complex() else x


def involves_complex(node: fx.Node) -> bool:
    return any(is_complex(each.meta.get("val")) for each in (node, *node.all_input_nodes))


def has_complex_lowering(node: fx.Node) -> bool:
    return str(node.target) in _MOVES or str(node.target) in _OPERATORS


def lower_complex(site: Site, node: fx.Node, arguments: list[Any]) -> Any:
    """`site.dtype` is that of a part."""
    if not has_complex_lowering(node):
        raise ModelError("it is not supported for complex numbers")
    if (name := str(node.target)) in _OPERATORS:
        return _OPERATORS[name](site, *arguments)
    if not is_complex(node.meta["val"]):
        raise ModelError("it discards the imaginary part")
    first, *others = arguments
    if isinstance(first, list):
        parts: Any = map(list, zip(*(_full(site, x) for x in first), strict=True))
    else:
        parts = _full(site, first)
    return Complex(*(LOWERINGS[name](site, part, *others) for part in parts))


def from_pairs(builder: Builder, pairs: relax.Expr) -> Complex:
    """From a tensor whose last axis has the two parts."""
    parts = (window(builder, pairs, -1, i, 1, 1) for i in range(2))
    return Complex(*(builder.reshape(x, shape_of(pairs)[:-1]) for x in parts))


def _parts(site: Site, x: Any) -> tuple[relax.Expr, relax.Expr | None]:
    """A real operand has no imaginary part."""
    if isinstance(x, Complex | complex):
        parts = x if isinstance(x, Complex) else (x.real, x.imag)
        return site.tensor(parts[0], site.dtype), site.tensor(parts[1], site.dtype)
    return site.tensor(x, site.dtype), None


def _full(site: Site, x: Any) -> Complex:
    real, imaginary = _parts(site, x)
    if imaginary is None:
        imaginary = site.broadcast(relax.const(0, site.dtype), shape_of(real))
    return Complex(real, imaginary)


def _lowers(*names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(lowering: Callable[..., Any]) -> Callable[..., Any]:
        _OPERATORS.update({f"aten.{name}": lowering for name in names})
        return lowering

    return register


_lowers("view_as_complex.default")(from_pairs)


@_lowers("view_as_real.default")
def _to_pairs(site: Site, x: Complex) -> relax.Expr:
    return site.emit(op.concat([site.reshape(part, [*shape_of(part), 1]) for part in x], -1))


@_lowers("complex.default")
def _complex(site: Site, *parts: relax.Expr) -> Complex:
    return Complex(*(site.broadcast(x, site.shape) for x in parts))


@_lowers("polar.default")
def _polar(site: Site, length: relax.Expr, angle: relax.Expr) -> Complex:
    parts = (site.cast(site.precisely(f, angle), site.dtype) for f in (op.cos, op.sin))
    return Complex(*(site.emit(length * part) for part in parts))


@_lowers("_conj.default", "conj_physical.default", "_conj_physical.default")
def _conjugate(site: Site, x: Complex) -> Complex:
    return Complex(x.real, site.emit(op.negative(x.imaginary)))


@_lowers("mul.Tensor", "mul.Scalar")
def _multiply(site: Site, x: Any, y: Any) -> Complex:
    (a, b), (c, d) = _parts(site, x), _parts(site, y)
    if b is None or d is None:
        return Complex(site.emit(a * c), site.emit(a * d if b is None else b * c))
    return Complex(site.emit(a * c - b * d), site.emit(a * d + b * c))


def _sum(sign: int) -> Callable[..., Complex]:
    def lowering(site: Site, x: Any, y: Any, alpha: Any = 1) -> Complex:
        y = y if alpha * sign == 1 else _multiply(site, _full(site, y), alpha * sign)
        pairs = zip(_full(site, x), _full(site, y), strict=True)
        return Complex(*(site.emit(a + b) for a, b in pairs))

    return lowering


_lowers("add.Tensor", "add.Scalar")(_sum(1))
_lowers("sub.Tensor", "sub.Scalar")(_sum(-1))
