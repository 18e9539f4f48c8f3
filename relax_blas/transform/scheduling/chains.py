"""Fuses chains of a CPU's elementwise kernels into one loop, with no intermediate tensors.

Each operator remains a statement of its own, which writes a register. TVM's simplifier does not
look from one statement into another, so the results are those of the separate kernels.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tvm import relax

from ... import tir
from ...ir.queries import dtype_of, is_integer, shape_of
from ...ir.shapes import same_shape
from ...matching.effects import may_write
from ..rules import users_in

# LLVM's time grows faster than a loop's length.
_LONGEST = 64


@dataclass(frozen=True)
class Link:
    """The binding of `var` to a call of a kernel that is one loop."""

    var: relax.Var
    arguments: Sequence[relax.Expr]
    callee: tir.LoopKernel

    def is_elementwise_in(self, buffer: tir.Variable) -> bool:
        """Whether an iteration touches `buffer` only at the index of the element that it makes."""
        loop = self.callee.loop
        return (loop.steps, len(loop.axes)) == (1, self.var.ty.ndim) and all(
            tir.same_position(access.indices, loop.axes, shape_of(self.var))
            for access in tir.accesses(loop.body)
            if access.buffer.same_as(buffer)
        )

    def can_follow(self, earlier: Link) -> bool:
        pairs = zip(self.callee.kernel.params, self.arguments, strict=False)
        return (
            _fits_register(dtype_of(earlier.var))
            and same_shape(shape_of(self.var), shape_of(earlier.var))
            and all(self.is_elementwise_in(own) for own, x in pairs if x.same_as(earlier.var))
            and all(x.is_elementwise_in(x.callee.kernel.params[-1]) for x in (self, earlier))
        )


def _fits_register(dtype: str) -> bool:
    """TVM would keep bfloat16 and FP8 in float32, without rounding them."""
    return dtype in ("bool", "float16", "float32", "float64") or is_integer(dtype)


def chains_of(function: relax.Function, links: dict[relax.Var, Link]) -> list[list[Link]]:
    """Each link is in one chain. Only the last of a chain has a result that others read."""
    users = users_in(function)
    chains: list[list[Link]] = []
    for block in reversed(function.body.blocks):
        # A link cannot wait for the end of its chain while its arguments are overwritten.
        open_chains: dict[relax.Var, list[Link]] = {}
        for binding in reversed(block.bindings):
            if may_write(binding.value):
                open_chains.clear()
            if (link := links.get(binding.var)) is None:
                continue
            later = [open_chains.get(user) for user in users[link.var]]
            chain = later[0] if later and all(each is later[0] for each in later) else None
            has_room = chain is not None and len(chain) < _LONGEST
            if not (chain and has_room and all(links[x].can_follow(link) for x in users[link.var])):
                chains.append(chain := [])
            chain.insert(0, link)
            open_chains[link.var] = chain
    return chains


def fused(chain: Sequence[Link]) -> Link:
    callee, operands = tir.fused([(link.callee, [*link.arguments, link.var]) for link in chain])
    return Link(chain[-1].var, operands[:-1], callee)
