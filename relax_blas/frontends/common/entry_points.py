"""Gives a module several functions, which all take the same tensors after their own inputs."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tvm
import tvm_ffi
from tvm import relax

from ...ir.queries import is_constant
from ...transform.repacking import Evaluator, with_preparations
from ...weights import save_weights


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
    """Puts `main` last, since each entry point is imported under that name and then renamed."""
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
        extended = relax.Function(
            [*function.params[:count], *parameters],
            function.body,
            function.ret_ty,
            attrs=function.attrs,
        )
        # TVM's passes treat the parameters after `num_input` as weights that never change.
        mod[entry] = extended.with_attr("num_input", count + sum(x.is_written for x in held))
    return mod


def with_saved(
    mod: tvm.IRModule,
    held: Sequence[Held],
    used: Mapping[str, Sequence[str]],
    arrays: Mapping[str, np.ndarray],
    path: str | os.PathLike[str],
) -> tvm.IRModule:
    """`with_held`, and saves the tensors. Quantized weights are saved in the kernels' layout."""
    listed, arrays, evaluate = {each.name: each for each in held}, dict(arrays), Evaluator()
    names: dict[Any, str] = {}
    taken, replaced = {}, set()
    for entry, own in used.items():
        parameters = mod[entry].params
        named = dict(zip(parameters[len(parameters) - len(own) :], own, strict=True))
        weights = [x for x, name in named.items() if not listed[name].is_written]
        mod, preparations = with_preparations(mod, entry, weights) if weights else (mod, [])
        for each in preparations:
            sources = [hash(x) if is_constant(x) else named[x] for x in each.sources]
            if (key := (*sources, tvm_ffi.structural_hash(each.module))) not in names:
                name = each.result.name
                while name in listed:
                    name += "_"
                names[key], listed[name] = name, Held(name, each.result.ty)
                given = {x: arrays[named[x]] for x in each.sources if not is_constant(x)}
                arrays[name] = evaluate(each, given).numpy()
            named[each.result] = names[key]
            replaced.update(sources)
        taken[entry] = named
    read = {
        name
        for entry, named in taken.items()
        for x in (relax.analysis.free_vars(mod[entry].body) if replaced else ())
        if (name := named.get(x))
    }
    kept = [each for name, each in listed.items() if name in read or name not in replaced]
    save_weights({each.name: arrays[each.name] for each in kept}, path)
    return with_held(mod, kept, {entry: list(named.values()) for entry, named in taken.items()})
