"""Joins a CPU's kernels of one shape into one loop, so that what is between them is not stored.

Each operator remains a statement of its own, which writes a register. TVM's simplifier does not
look from one statement into another, so the results are those of the separate kernels.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import tvm
import tvm_ffi
from tvm import relax, s_tir, tirx

from ...matching.effects import may_write
from ...ops.expressions import dtype_of, has_shape, is_float, is_integer, op_name, shape_of
from ...ops.shapes import same_shape
from ..lowering.primitives.scalars import like
from ..lowering.routers.stages import Loop, accesses, plain_loop, substituted, varying
from .kernels import is_open

# LLVM's time grows faster than a loop's length.
_LONGEST = 64


@dataclass(frozen=True)
class Link:
    """The binding of `var` to a kernel of one loop. Its last parameter is the result."""

    var: relax.Var
    arguments: Sequence[relax.Expr]
    function: tirx.PrimFunc
    loop: Loop

    def only_at_own_place(self, buffer: tirx.Var) -> bool:
        """Whether a turn of the loop touches no element of `buffer` but the one that it makes."""
        own = varying(self.loop.axes, shape_of(self.var))
        return (self.loop.steps, len(self.loop.axes)) == (1, self.var.ty.ndim) and all(
            tvm_ffi.structural_equal(varying(indices, shape_of(self.var)), own)
            for touched, indices, _ in accesses(self.loop.body)
            if touched.same_as(buffer)
        )

    def can_follow(self, earlier: Link) -> bool:
        pairs = zip(self.function.params, self.arguments, strict=False)
        return (
            _fits_register(dtype_of(earlier.var))
            and same_shape(shape_of(self.var), shape_of(earlier.var))
            and all(self.only_at_own_place(own) for own, x in pairs if x.same_as(earlier.var))
            and all(each.only_at_own_place(each.function.params[-1]) for each in (self, earlier))
        )


def _fits_register(dtype: str) -> bool:
    """TVM would keep bfloat16 and FP8 in float32, without rounding them."""
    return dtype in ("bool", "float16", "float32", "float64") or is_integer(dtype)


def link_of(mod: tvm.IRModule, var: relax.Var, call: relax.Expr) -> Link | None:
    if op_name(call) != "call_tir" or len(call.args) > 2 or not has_shape(var):
        return None
    function = mod[call.args[0]]
    if not isinstance(function.body, s_tir.SBlockRealize) or not is_open(function):
        return None
    # Another link may call the same kernel.
    function = s_tir.renew_defs(function)
    root = function.body.block
    if root.alloc_buffers or not (loop := plain_loop(root.body)) or not loop.axes:
        return None
    return Link(var, call.args[1].fields, function, loop)


def chains_of(function: relax.Function, links: dict[relax.Var, Link]) -> list[list[Link]]:
    """Each link is in one chain. Only the last of a chain has a result that others read."""
    users: dict[relax.Var, list[relax.Var | None]] = defaultdict(list)
    for var in relax.analysis.free_vars(function.body.body):
        users[var].append(None)
    chains: list[list[Link]] = []
    for block in reversed(function.body.blocks):
        # A link cannot wait for the end of its chain while its arguments are overwritten.
        open_chains: dict[relax.Var, list[Link]] = {}
        for binding in reversed(block.bindings):
            for var in relax.analysis.free_vars(binding.value):
                users[var].append(binding.var)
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


def joined(chain: Sequence[Link]) -> Link:
    last = chain[-1]
    registers: dict[relax.Expr, tirx.Var] = {}
    given: list[tuple[tirx.Var, relax.Expr]] = []
    statements = []
    for link in chain:
        if link is not last:
            dtype = link.function.params[-1].dtype
            registers[link.var] = tirx.decl_buffer([1], dtype, link.var.name, scope="local")
            statements.append(tirx.AllocBuffer(registers[link.var]))
        pairs = list(zip(link.function.params, [*link.arguments, link.var], strict=True))
        held = {own: registers[x] for own, x in pairs if x in registers}
        kept = [(own, x) for own, x in pairs if own not in held]
        # One substitution for both, because the shapes of the parameters hold sizes too.
        part = tirx.PrimFunc([own for own, _ in kept], _in_registers(link.loop.body, held))
        part = substituted(part, _as_in(last.loop, link, held))
        given += zip(part.params, [x for _, x in kept], strict=True)
        statements.append(part.body)
    parameters, arguments = zip(*given, strict=True)
    body = tirx.SeqStmt(statements) if len(statements) > 1 else statements[0]
    function = tirx.PrimFunc(parameters, body, attrs=last.function.attrs)
    loop = Loop(last.loop.axes, last.loop.extents, body, last.loop.steps)
    return Link(last.var, arguments[:-1], function, loop)


def _in_registers(body: tirx.Stmt, held: dict[tirx.Var, tirx.Var]) -> tirx.Stmt:
    def load(x: Any) -> Any:
        return held[x.source][0] if x.source in held else x

    def store(x: tirx.BufferStore) -> tirx.Stmt:
        if x.buffer not in held:
            return x
        register = held[x.buffer]
        write = tirx.BufferStore(register, x.value, [0])
        if not (isinstance(x.value, tirx.Mul) and is_float(dtype_of(x.value))):
            return write
        # LLVM would merge the product into a later sum, and so skip its rounding.
        same = tirx.Select(tirx.isnan(register[0]), like(x.value, math.nan), register[0])
        return tirx.SeqStmt([write, tirx.BufferStore(register, same, [0])])

    return tvm_ffi.structural_map(body, [(tvm.ir.expr.TensorLoad, load), (tirx.BufferStore, store)])


def _as_in(loop: Loop, link: Link, held: dict[tirx.Var, tirx.Var]) -> dict[tirx.Var, Any]:
    """The values in `loop` of a link's counters, and of the sizes that only `held` defined."""
    values = dict(zip(link.loop.axes, loop.axes, strict=True))
    for buffer in held:
        sizes = zip(buffer.shape, loop.extents, strict=True)
        values |= {own: size for own, size in sizes if isinstance(own, tirx.Var)}
    for parameter in link.function.params:
        for defined in () if parameter in held else getattr(parameter, "shape", [parameter]):
            values.pop(defined, None)
    return values
