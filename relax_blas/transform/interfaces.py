"""Records in a library what its functions take and return, for `relax_blas.load`."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import tvm
from tvm import relax

from .. import tir
from ..interface import INTERFACES, Interface, TensorInfo, output_name, size_text, to_json
from ..ir.composites import is_composite
from ..ir.queries import bindings_of, op_name
from ..matching.effects import IN_PLACE, Aliases, has_in_place_calls
from .rules import open_functions

_OUTPUT_NAMES = "relax_blas.output_names"


def with_output_names(mod: tvm.IRModule, names: Sequence[str]) -> tvm.IRModule:
    """Names the results of `main`: the fields of its tuple, or its only result."""
    mod["main"] = mod["main"].with_attr(_OUTPUT_NAMES, list(names))
    return mod


def interfaces_of(mod: tvm.IRModule) -> dict[str, Interface]:
    """Of each public function from tensors to tensors, before the module is lowered."""
    found, has_writes = {}, has_in_place_calls(mod)
    for var, function in open_functions(mod).items():
        inputs, outputs = [(x.name, x.ty) for x in function.params], list(_outputs(function))
        if "global_symbol" in function.attrs and all(_is_known(ty) for _, ty in inputs + outputs):
            written = _written(mod, function) if has_writes else ()
            given = {size for _, ty in inputs for size in relax.analysis.tir_vars_in_type(ty)}
            found[var.name_hint] = Interface(_infos(inputs, given), _infos(outputs, given), written)
    return found


def with_interfaces(lowered: tvm.IRModule, interfaces: dict[str, Interface]) -> tvm.IRModule:
    """For the end of a pipeline, where it shows which results have memory of their own."""
    whole = {name: replace(x, owned=_owned(lowered[name])) for name, x in interfaces.items()}
    body = relax.SeqExpr([], tvm.ir.StringImm(to_json(whole)))
    function = relax.Function([], relax.BlockBuilder().normalize(body))
    lowered[INTERFACES] = function.with_attr("global_symbol", INTERFACES)
    return lowered


def _outputs(function: relax.Function) -> Iterator[tuple[str, Any]]:
    def leaves(name: str, ty: Any) -> Iterator[tuple[str, Any]]:
        if not isinstance(ty, relax.TupleType):
            yield name, ty
        for position, field in enumerate(getattr(ty, "fields", ())):
            yield from leaves(f"{name}.{position}", field)

    names, result = function.attrs.get(_OUTPUT_NAMES), function.body.body.ty
    if names is None:
        return ((output_name(i), ty) for i, (_, ty) in enumerate(leaves("", result)))
    types = [result] if len(names) == 1 else result.fields
    return (leaf for name, ty in zip(names, types, strict=True) for leaf in leaves(str(name), ty))


def _is_known(ty: Any) -> bool:
    return isinstance(ty, relax.TensorType) and ty.ndim >= 0 and ty.dtype is not None


def _infos(tensors: Sequence[tuple[str, Any]], given: set[tir.Variable]) -> tuple[TensorInfo, ...]:
    """`given` are the sizes of the inputs. Any other is known only during a call."""

    def spelled(size: Any) -> int | str | None:
        if not given.issuperset(tir.symbols_in(size)):
            return None
        if isinstance(size := tir.as_size(size), int):
            return size
        return str(size.name) if tir.is_symbol(size) else size_text(str(size))

    infos: dict[str, TensorInfo] = {}
    for name, ty in tensors:
        while name in infos:
            name += "_"
        is_sized = isinstance(ty.shape, relax.ShapeExpr)
        shape = tuple(map(spelled, ty.shape.values)) if is_sized else (None,) * ty.ndim
        infos[name] = TensorInfo(str(name), str(ty.dtype), shape)
    return tuple(infos.values())


def _is_write(mod: tvm.IRModule, value: relax.Expr) -> bool:
    callee = getattr(value, "op", None)
    if isinstance(callee, relax.GlobalVar) and is_composite(mod[callee]):
        return any(op_name(x.value) in IN_PLACE for x in bindings_of(mod[callee]))
    return op_name(value) in IN_PLACE


def _written(mod: tvm.IRModule, function: relax.Function) -> tuple[int, ...]:
    aliases, bindings = Aliases(), bindings_of(function)
    for binding in bindings:
        aliases.add(binding)
    if _OUTPUT_NAMES in function.attrs:  # An importer's loops and branches write to no input.
        bindings = [x for x in bindings if _is_write(mod, x.value)]
    groups = {group for binding in bindings for group in aliases.overwritten_by(binding.value)}
    return tuple(i for i, x in enumerate(function.params) if aliases.group(x) in groups)


def _owned(function: relax.Function) -> tuple[int, ...]:
    values = {binding.var: binding.value for binding in bindings_of(function)}

    def storages(x: relax.Expr) -> Iterator[relax.Expr | None]:
        """For each tensor in `x`, the storage that this function has allocated for it, if any."""
        value = values.get(x, x)
        callee = getattr(getattr(value, "op", None), "global_symbol", None)
        if isinstance(value, relax.Tuple):
            yield from (storage for field in value.fields for storage in storages(field))
        elif op_name(value) == "vm.alloc_tensor":
            yield value.args[0]
        elif callee == "vm.builtin.reshape":
            yield from storages(value.args[0])
        elif isinstance(value, relax.Var) and not value.same_as(x):
            yield from storages(value)
        else:
            yield from [None] * _tensor_count(x.ty)

    found = list(storages(function.body.body))
    first = {storage: position for position, storage in reversed(list(enumerate(found)))}
    return tuple(sorted(position for storage, position in first.items() if storage is not None))


def _tensor_count(ty: Any) -> int:
    return sum(map(_tensor_count, ty.fields)) if isinstance(ty, relax.TupleType) else 1
