"""Inlines the composites that no backend accepts, and removes those that nothing calls."""

from collections.abc import Iterable

import tvm
from tvm import relax

from ..ir.builder import Builder
from ..ir.composites import Composite, is_composite


def inlined(blocks: relax.BlockBuilder, binding: relax.VarBinding) -> list[relax.Binding]:
    """The bindings that replace a tagged call in a dataflow block.

    The body is emitted anew, because the function's own may have been legalized.
    """
    var, call = binding.var, binding.value
    blocks._begin_dataflow_block()
    result = Composite.of(call).body(Builder(blocks), var.name, *call.args)
    *earlier, last = blocks._end_block().bindings
    # Binding the last value to `var` itself needs no alias, across which TVM would not fuse. But a
    # matmul must keep the name that reports give it.
    if last.var.same_as(result) and not last.var.name.startswith(f"{var.name}_"):
        return [*earlier, relax.VarBinding(var, last.value)]
    return [*earlier, last, relax.VarBinding(var, result)]


def without_unused_composites(mod: tvm.IRModule) -> tvm.IRModule:
    """Also drops the kernels that only those call. TVM would compile them all."""
    if not (composites := {name for name, f in mod.functions_items() if is_composite(f)}):
        return mod

    def called_by(names: Iterable[relax.GlobalVar]) -> set[relax.GlobalVar]:
        functions = (mod[name] for name in names if isinstance(mod[name], relax.Function))
        return {name for f in functions for name in relax.analysis.all_global_vars(f)}

    used = called_by(set(mod.get_global_vars()) - composites)
    used |= called_by(used & composites)
    for name in (composites | called_by(composites)) - used:
        del mod[name]
    return mod
