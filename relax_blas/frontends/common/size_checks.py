"""Run-time checks on a model's symbolic sizes.

Kernels index without bounds checks, so a size that the model rules out must stop before them.
"""

import itertools
from collections.abc import Collection, Sequence
from typing import Any

import tvm
from tvm import relax

from ... import tir
from ...ir.queries import as_index


def check_binding(blocks: relax.BlockBuilder, condition: Any, wording: str) -> relax.Binding:
    """A call of a new host function of this `name`, which raises unless the condition holds."""
    name = unused_name(blocks, "check_size")
    blocks.add_func(tir.host_assertion(name, f"the model requires {wording}"), name)
    holds = relax.prim_value(as_index(condition).astype("int64"))
    return impure_binding(name, [holds], relax.TupleType([]))


def unused_name(blocks: relax.BlockBuilder, stem: str) -> str:
    """For a public function. A builder's unique names ignore the module that it started from."""
    taken = {var.name_hint for var in blocks.get().get_global_vars()}
    return next(name for n in itertools.count() if (name := f"{stem}_{n}") not in taken)


def impure_binding(name: str, args: Sequence[relax.Expr], ty: Any) -> relax.Binding:
    """Calls a function by its name, so that TVM cannot take the call for pure and remove it."""
    call = relax.Call(relax.ExternFunc(name), args, ty_args=[ty])
    return relax.VarBinding(relax.Var("_", ty), call)


def fence() -> relax.Binding:
    """Ends a dataflow block: this call does nothing, but it is not known to be pure."""
    return impure_binding("ffi.Shape", [], relax.ShapeType([]))


def with_blocks(function: relax.Function, blocks: Sequence[relax.BindingBlock]) -> relax.Function:
    """The function with these blocks. It counts as pure: callers need not know of its checks."""
    body = relax.SeqExpr(blocks, function.body.body)
    result = relax.Function(function.params, body, function.ret_ty, attrs=function.attrs)
    return result.with_attr("relax.force_pure", True)


def with_checks(
    mod: tvm.IRModule,
    checks: Sequence[tuple[Any, str]],
    definitions: Sequence[tuple[tir.Variable, Any]] = (),
) -> tvm.IRModule:
    """Make `main` start by checking each condition, which comes with its wording.

    It then gives each variable in `definitions` its value.
    """
    if not checks and not definitions:
        return mod
    blocks, main = relax.BlockBuilder(mod), mod["main"]
    bindings = [check_binding(blocks, *check) for check in checks]
    for variable, value in definitions:
        # Through a call, or TVM would put the expression back in place of the variable.
        shape = impure_binding("ffi.Shape", [relax.prim_value(value)], relax.ShapeType(ndim=1))
        named = relax.ShapeType([variable])
        bindings += [shape, relax.MatchCast(relax.Var("_", named), shape.var, named)]
    checked = with_blocks(main, [relax.BindingBlock(bindings), *main.body.blocks])
    blocks.update_func(mod.get_global_var("main"), blocks.normalize(checked))
    return blocks.get()


def is_decided_by(check: tuple[Any, str], defined: Collection[tir.Variable]) -> bool:
    return set(defined).issuperset(tir.symbols_in(check[0]))


def checked_bindings(
    blocks: relax.BlockBuilder,
    body: relax.SeqExpr,
    checks: Sequence[tuple[Any, str]],
    given: Collection[tir.Variable],
) -> list[relax.Binding]:
    """The body's bindings, with each check at the first place where its sizes are defined.

    A check is dropped if the binding that defined one of its sizes was dead code.
    """
    defined, waiting, result = set(given), list(checks), list[relax.Binding]()

    def add_decided() -> None:
        for check in (x for x in waiting if is_decided_by(x, defined)):
            result.append(check_binding(blocks, *check))
        waiting[:] = [x for x in waiting if not is_decided_by(x, defined)]

    add_decided()
    for binding in (each for block in body.blocks for each in block.bindings):
        result.append(binding)
        if isinstance(binding, relax.MatchCast):
            defined.update(relax.analysis.tir_vars_in_type(binding.ty))
            add_decided()
    return result
