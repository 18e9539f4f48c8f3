"""Imports a PyTorch model as a Relax module."""

import contextlib
import copy
import inspect
import os
from collections.abc import Iterator, Mapping
from typing import Any

import tvm

from ...interface import output_name
from ...transform.interfaces import with_output_names
from ..common.entry_points import (
    in_order_of_import,
    takes_weights,
    with_held,
    with_main_as,
    with_saved,
)
from ..errors import ModelError, as_model_error, require


def from_torch(
    model: Any,
    example_args: Any = None,
    dynamic_shapes: Any = None,
    *,
    weights: str = "constants",
    weights_file: str | os.PathLike[str] | None = None,
) -> tvm.IRModule:
    """Import a `torch.nn.Module`, or an `ExportedProgram`, with its dtypes intact.

    `example_args` and `dynamic_shapes` are those of `torch.export.export`; a program that is
    already exported takes neither. The function `main` takes the model's tensor arguments, then
    the buffers that the model writes to and, with `weights="parameters"`, its weights. Those are
    saved in `weights_file`. It returns a tensor if the model returns one, and otherwise a flat
    tuple of them.

    For several functions, give a dict of programs, or dicts of `example_args` and
    `dynamic_shapes`, under their names. Each traces the method of its name, or else `forward`.

    Raises `ModelError` if torch cannot export the model, or it uses something that cannot be
    imported.
    """
    require("torch", "torch")
    as_parameters, entries = takes_weights(weights), _entries(model, example_args, dynamic_shapes)
    programs = {name: exported(*entries[name], name) for name in in_order_of_import(entries)}
    return import_programs(programs, as_parameters, weights_file)


def exported(model: Any, args: Any, dynamic_shapes: Any, method: str = "main") -> Any:
    """In the operators that can be translated. Without `args` the model is a program already."""
    import torch

    from .aten import decompositions
    from .hybrid_calls import tracing_recurrences
    from .pooling_calls import KeepLengthsDynamic
    from .recurrent_calls import KeepRecurrence

    with torch.no_grad(), contextlib.ExitStack() as stack:
        stack.enter_context(as_model_error("torch cannot export the model"))
        if dynamic_shapes:
            # On CUDA, torch's choice of an attention kernel would put conditions on dynamic sizes.
            stack.enter_context(torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH))
        if args is None:
            return model.run_decompositions(dict(decompositions()))
        if method != "main" and inspect.ismethod(getattr(model, method, None)):
            model = copy.copy(model)
            model.forward = getattr(model, method)
        with contextlib.ExitStack() as modes:
            modes.enter_context(tracing_recurrences())
            if dynamic_shapes:
                modes.enter_context(KeepLengthsDynamic())
            if any(isinstance(each, torch.nn.RNNBase) for each in model.modules()):
                modes.enter_context(KeepRecurrence())
            program = torch.export.export(
                model,
                args,
                dynamic_shapes=dynamic_shapes,
                # torch 2.11 cannot prove such things as min(8 * n, 16 * n) == 8 * n.
                prefer_deferred_runtime_asserts_over_guards=True,
            )
        return program.run_decompositions(dict(decompositions()))


def import_programs(
    programs: Mapping[str, Any],
    as_parameters: bool,
    weights_file: str | os.PathLike[str] | None,
    sizes: Mapping[str, Mapping[str, int | str]] | None = None,
) -> tvm.IRModule:
    """`sizes` fixes or equates named `Dim`s of a function, so one program can serve several."""
    from .aten import to_numpy
    from .held import HeldTensors

    with as_model_error("cannot import the model"):
        held, mod, used = HeldTensors(list(programs.values()), as_parameters), None, {}
        for name, program in programs.items():
            fixed = (sizes or {}).get(name, {})
            names = {symbol: fixed.get(dim, dim) for symbol, dim in _dim_names(program).items()}
            mod, used[name] = _translate(program, names, held, mod)
            mod = with_main_as(mod, name)
    if weights_file is None:
        return with_held(mod, held.listed, used)
    if any(tensor.is_meta for tensor in held.tensors.values()):
        raise ModelError("the model's weights hold no data, so they cannot be saved")
    arrays = {name: to_numpy(x) for name, x in held.tensors.items()}
    return with_saved(mod, held.listed, used, arrays, weights_file)


def _entries(model: Any, example_args: Any, dynamic_shapes: Any) -> dict[str, tuple[Any, Any, Any]]:
    """For each function a module, its arguments and their shapes, or else a program."""
    import torch

    programs = model if isinstance(model, dict) else {"main": model}
    if all(isinstance(each, torch.export.ExportedProgram) for each in programs.values()):
        if example_args is not None or dynamic_shapes is not None:
            raise TypeError("an ExportedProgram takes neither example_args nor dynamic_shapes")
        return {name: (program, None, None) for name, program in programs.items()}
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"expected a torch.nn.Module or an ExportedProgram, got {type(model)}")
    if not isinstance(example_args, dict):
        example_args, dynamic_shapes = {"main": example_args}, {"main": dynamic_shapes}
    if not all(isinstance(args, tuple | list) for args in example_args.values()):
        raise TypeError("example_args must be a tuple of the model's arguments, such as (x,)")
    shapes = dynamic_shapes or {}
    if not isinstance(shapes, dict) or not shapes.keys() <= example_args.keys():
        raise TypeError(f"dynamic_shapes must be a dict with keys among {list(example_args)}")
    return {name: (model, tuple(args), shapes.get(name)) for name, args in example_args.items()}


def _dim_names(program: Any) -> dict[Any, str]:
    """The name of the `torch.export.Dim` behind each symbol that has one."""
    names: dict[Any, str] = {}
    for node in program.graph.find_nodes(op="placeholder"):
        for size in getattr(node.meta.get("val"), "shape", ()):
            if isinstance(size, int) or not size.node.expr.is_Symbol:
                continue
            symbols = size.node.shape_env
            for source in symbols.var_to_sources.get(size.node.expr, ()):
                name = symbols.source_name_to_debug_name.get(source.name, "")
                if name.isidentifier():
                    names.setdefault(size.node.expr, name)
    return names


def _translate(
    program: Any, names: Any, held: Any, earlier: tvm.IRModule | None
) -> tuple[tvm.IRModule, list[str]]:
    """Adds `main` to a module. Also returns the names of the held tensors that it takes."""
    import torch
    from torch.export.graph_signature import InputKind, OutputKind

    from .aten import Translator, memory_order
    from .held import placeholders
    from .views import owner

    translator = Translator(program.graph_module, names, earlier)
    by_target: dict[tuple[bool, str], Any] = {}  # Whether it is the caller's, and its name.
    taken: dict[str, Any] = {}
    for node, spec, tensor in placeholders(program):
        by_target[spec.kind == InputKind.USER_INPUT, spec.target or node.name] = node
        if name := held.name_of(tensor):
            first, _ = taken.setdefault(name, (node, memory_order(tensor)))
            by_target[False, spec.target] = first
            if first is not node:
                node.replace_all_uses_with(first)
        elif spec.kind != InputKind.USER_INPUT:
            translator.add_weight(node, tensor)
        elif isinstance(node.meta.get("val"), torch.Tensor | torch.SymInt):
            translator.add_input(node)
    for name, (node, order) in taken.items():
        translator.add_input(node, order, name)

    for size, bounds in program.range_constraints.items():
        # torch reports a minimum of 2 for every size, but itself accepts 0 and 1.
        if bounds.lower > 2:
            translator.add_condition(size >= bounds.lower)
        if bounds.upper < 2**62:
            translator.add_condition(size <= bounds.upper)

    outputs, updates, output_names = list[Any](), {}, []
    paths = _leaf_paths(program.call_spec.out_spec)
    returned = program.graph.output_node().args[0]
    for each, spec in zip(returned, program.graph_signature.output_specs, strict=True):
        if spec.kind == OutputKind.USER_OUTPUT:
            path = next(paths)
            if each is not None:
                is_named = any(isinstance(key, str) for key in path)
                name = ".".join(map(str, path)) if is_named else output_name(len(outputs))
                outputs.append(each)
                output_names.append(name)
        elif (key := (spec.kind == OutputKind.USER_INPUT_MUTATION, spec.target)) in by_target:
            updates[by_target[key]] = each
        else:
            raise ModelError("the model has a side effect other than a write to a tensor")
    values = [each.meta["val"] if isinstance(each, torch.fx.Node) else each for each in outputs]
    if not (outputs or updates) or not all(isinstance(value, torch.Tensor) for value in values):
        raise ModelError("the model must return one tensor or more, and no numbers")
    written = set(map(owner, updates.values()))
    views = [position for position, node in enumerate(outputs) if owner(node) in written]
    mod = translator.translate(outputs, None, updates, views)
    return with_output_names(mod, output_names), list(taken)


def _leaf_paths(spec: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[Any, ...]]:
    """The keys, field names and positions that lead to each leaf of a pytree's spec."""
    if spec.is_leaf():
        yield path
        return
    keys = getattr(spec.context, "_fields", spec.context)  # A named tuple's context is its type.
    if isinstance(keys, list) and keys and isinstance(keys[0], list):
        keys = keys[0]  # A dataclass's context also lists the fields that are None.
    if not isinstance(keys, list | tuple) or len(keys) != spec.num_children:
        keys = range(spec.num_children)
    for key, child in zip(keys, spec.children(), strict=True):
        yield from _leaf_paths(child, (*path, key))
