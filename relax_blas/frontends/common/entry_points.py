"""Gives a module several functions, which all take the same tensors after their own inputs."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import tvm
from tvm import relax


class Held(NamedTuple):
    """A weight, or a buffer that the model writes to."""

    name: str
    ty: relax.TensorType
    is_written: bool = False


def takes_weights(weights: str) -> bool:
    if weights not in ("constants", "parameters"):
        raise ValueError(f'weights must be "constants" or "parameters", not {weights!r}')
    return weights == "parameters"


def in_order_of_import(entries: Mapping[Any, Any]) -> list[str]:
    """Each is imported as `main` and then renamed, so the one of that name comes last."""
    if not entries or not all(isinstance(name, str) and name.isidentifier() for name in entries):
        raise ValueError(f"entry points need names such as 'decode', not {list(entries)}")
    return sorted(entries, key=lambda name: name == "main")


def with_main_as(mod: tvm.IRModule, name: str) -> tvm.IRModule:
    if name != "main":
        mod[name] = mod["main"].with_attr("global_symbol", name)
        del mod["main"]
    return mod


def with_held(
    mod: tvm.IRModule, held: Sequence[Held], used: Mapping[str, Sequence[str]]
) -> tvm.IRModule:
    """`used` names the last parameters of each entry point, which then takes all of `held`."""
    for entry, names in used.items() if held else ():
        function = mod[entry]
        count = len(function.params) - len(names)
        own = dict(zip(names, function.params[count:], strict=True))
        parameters = [own.get(each.name, relax.Var(each.name, each.ty)) for each in held]
        widened = relax.Function(
            [*function.params[:count], *parameters],
            function.body,
            function.ret_ty,
            attrs=function.attrs,
        )
        # TVM's passes take whatever follows for weights that never change.
        mod[entry] = widened.with_attr("num_input", count + sum(x.is_written for x in held))
    return mod
