"""Puts each check on sizes at the first place in a function where its sizes are defined."""

from collections.abc import Collection, Iterable, Sequence

from tvm import relax

from ... import tir
from .sizes import Check


def is_decided_by(check: Check, defined: Collection[tir.Variable]) -> bool:
    return set(defined).issuperset(tir.symbols_in(check.condition))


def checked_bindings(
    blocks: relax.BlockBuilder,
    bindings: Iterable[relax.Binding],
    checks: Sequence[Check],
    given: Collection[tir.Variable],
) -> list[relax.Binding]:
    """The bindings with the checks among them. `given` are the sizes that are defined before.

    A check is dropped if the binding that defined one of its sizes was dead code.
    """
    defined, waiting, result = set(given), list(checks), list[relax.Binding]()

    def add_decided() -> None:
        result.extend(_call(blocks, check) for check in waiting if is_decided_by(check, defined))
        waiting[:] = [check for check in waiting if not is_decided_by(check, defined)]

    add_decided()
    for binding in bindings:
        result.append(binding)
        if isinstance(binding, relax.MatchCast):
            defined.update(relax.analysis.tir_vars_in_type(binding.ty))
            add_decided()
    return result


def _call(blocks: relax.BlockBuilder, check: Check) -> relax.Binding:
    name = blocks.get_unique_name("check_inner_size")
    blocks.add_func(tir.host_assertion(name, f"the model requires {check.wording}"), name)
    # Called by name, or TVM would take the call for pure and remove it.
    holds, nothing = relax.prim_value(check.condition.astype("int64")), relax.TupleType([])
    call = relax.Call(relax.ExternFunc(name), [holds], ty_args=[nothing])
    return relax.VarBinding(relax.Var("_", nothing), call)
