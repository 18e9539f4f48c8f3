"""TVM's own scatters, without the pragma of which its codegen prints a warning."""

from tvm import relax

from ... import tir
from ..legalizing import legalized
from ..rules import Rewrite, Rules

QUIET_SCATTERS = Rules()


@QUIET_SCATTERS.on("scatter_elements", "scatter_nd")
def _quiet_scatter(rewrite: Rewrite, call: relax.Call) -> relax.Expr | None:
    with rewrite.target:
        found = legalized(rewrite.blocks.get(), call)
    if found is None:
        return None
    kernel, call = found
    name = rewrite.blocks.add_func(tir.without_scope_pragmas(kernel), call.args[0].name_hint)
    return relax.Call(call.op, [name, *call.args[1:]], call.attrs, call.ty_args)
