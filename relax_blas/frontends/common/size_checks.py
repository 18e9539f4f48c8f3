"""Run-time checks on a model's symbolic sizes.

Kernels index without bounds checks, so a size that the model rules out must stop before them.
"""

from collections.abc import Sequence
from typing import Any

import tvm
from tvm import relax

from ... import tir
from ...ops.expressions import as_index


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
    bindings = []
    taken = sum(var.name_hint.startswith("check_size_") for var in mod.get_global_vars())
    for number, (condition, wording) in enumerate(checks, taken):
        name = f"check_size_{number}"
        blocks.add_func(tir.host_assertion(name, f"the model requires {wording}"), name)
        # Called by name, or TVM would take it for pure and remove the call.
        holds = relax.prim_value(as_index(condition).astype("int64"))
        call = relax.Call(relax.ExternFunc(name), [holds], ty_args=[relax.TupleType([])])
        bindings.append(relax.VarBinding(relax.Var("_", relax.TupleType([])), call))
    for variable, value in definitions:
        # Through a call, or TVM would put the expression back in place of the variable.
        unknown, named = relax.ShapeType(ndim=1), relax.ShapeType([variable])
        call = relax.Call(
            relax.ExternFunc("ffi.Shape"), [relax.prim_value(value)], ty_args=[unknown]
        )
        shape = relax.Var("shape", unknown)
        bindings += [
            relax.VarBinding(shape, call),
            relax.MatchCast(relax.Var("_", named), shape, named),
        ]
    body = relax.SeqExpr([relax.BindingBlock(bindings), *main.body.blocks], main.body.body)
    checked = relax.Function(main.params, body, main.ret_ty, attrs=main.attrs)
    # A check is a side effect, but one that callers need not know of.
    checked = blocks.normalize(checked.with_attr("relax.force_pure", True))
    blocks.update_func(mod.get_global_var("main"), checked)
    return blocks.get()
