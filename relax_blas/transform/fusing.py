"""The pass that replaces the operators that are left by fusions, each with a generated kernel."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import tvm
from tvm import relax

from .. import tir
from ..fusion import cpu, gpu, tilings
from ..fusion.frames import Fusion
from ..ir.queries import op_name, values_read
from ..matching.effects import may_write
from .lowering.usage import usage_in
from .report import Operation
from .rules import called_in, is_taken, open_functions, typed_as, without_uncalled
from .staging import Staging
from .templates import Templates

_GPUS = ("cuda", "rocm")
# Fewer elements do not repay the call that shares a CPU's kernel among threads.
_LEAST_SHARED = 1 << 14


def fuse(
    mod: tvm.IRModule, target: tvm.target.Target, *, has_threads: bool = False
) -> tuple[tvm.IRModule, list[Operation]]:
    """With `has_threads`, a CPU's kernels use our thread pool, and so need our runtime."""
    kernels = _Kernels(mod, target.kind.name, has_threads)
    walk = _Walk(mod, target.kind.name, kernels)
    if not (changed := walk.functions()):
        return mod, []
    result = kernels.blocks.get()
    for name, function in changed.items():
        result.update_func(name, function)
    return without_uncalled(result, called_in(mod)), walk.operations


def fusions_of(mod: tvm.IRModule, target: tvm.target.Target) -> list[Operation]:
    """What `fuse` would report, without printing a kernel."""
    walk = _Walk(mod, target.kind.name, None)
    walk.functions()
    return walk.operations


class _Kernels:
    """Prints each distinct fusion once."""

    def __init__(self, mod: tvm.IRModule, target_kind: str, has_threads: bool) -> None:
        self.blocks = relax.BlockBuilder(mod)
        self._scalars = tir.Scalars(target_kind)
        self._has_threads = has_threads and target_kind == "llvm"
        self._known: dict[Any, tuple[relax.GlobalVar, list[tir.Variable]]] = {}

    def call(self, fusion: Fusion, name: str, given: list[Any], results: list[Any]) -> relax.Call:
        sizes = (x.volume.estimate(_LEAST_SHARED) for x in fusion.inputs + fusion.outputs)
        is_shared = self._has_threads and max(sizes) >= _LEAST_SHARED
        types = [x.ty for x in given + results]
        if (key := (fusion.signature, tir.Key(types))) not in self._known:
            body = partial(self._print, fusion)
            kernel, symbols = tir.scheduled_kernel(body, types, len(given), 2 * is_shared)
            self._known[key] = self.blocks.add_func(kernel, name), symbols
        (added, symbols), types = self._known[key], types[len(given) :]
        if is_shared:
            return relax.call_dps_packed("relax_blas.in_parts", [added, *given, *symbols], types)
        return relax.call_tir(added, relax.Tuple([*given, *symbols]), types)

    def _print(self, fusion: Fusion, buffers: list[Any], part: Any = 0, parts: Any = 1) -> None:
        parameters = dict(zip(fusion.inputs + fusion.outputs, buffers, strict=True))
        if self._scalars.kind in _GPUS:
            gpu.print_kernel(fusion, parameters, self._scalars)
        else:
            cpu.print_kernel(fusion, parameters, self._scalars, part, parts)


class _Walk:
    """Visits a module's functions. Without `kernels` it only lists the `operations`."""

    def __init__(self, mod: tvm.IRModule, target_kind: str, kernels: _Kernels | None) -> None:
        self._mod, self._kind, self._kernels = mod, target_kind, kernels
        self._machine = tilings.MACHINE if target_kind in _GPUS else cpu.MACHINE
        self._templates = Templates(mod, target_kind in _GPUS)
        self.operations: list[Operation] = []
        # Of the function that is being visited.
        self._caller, self._folded, self._has_changed = "", set[relax.Var](), False

    def functions(self) -> dict[relax.GlobalVar, relax.Function]:
        """Those that change."""
        changed: dict[relax.GlobalVar, relax.Function] = {}
        if self._kind not in ("llvm", *_GPUS):
            return changed
        for name, function in open_functions(self._mod).items():
            self._caller, self._has_changed = name.name_hint, False
            self._folded = usage_in(function).folded
            fused = self._visit(function)
            if self._has_changed:
                changed[name] = fused
        return changed

    def _visit(self, expr: relax.Expr) -> relax.Expr:
        if isinstance(expr, relax.Function) and not is_taken(expr):
            body = self._visit(expr.body)
            return relax.Function(expr.params, body, expr.ret_ty, expr.is_pure, expr.attrs)
        if isinstance(expr, relax.If):
            branches = map(self._visit, (expr.true_branch, expr.false_branch))
            return typed_as(expr, relax.If(expr.cond, *branches))
        if not isinstance(expr, relax.SeqExpr):
            return expr
        values = [*(x.value for block in expr.blocks for x in block.bindings), expr.body]
        last_read = {var: i for i, value in enumerate(values) for var in values_read(value)}
        blocks, end = [], 0
        for block in expr.blocks:
            bindings = []
            for run in self._runs(block.bindings):
                end += len(run)
                bindings += self._fused(
                    run, {x.var for x in run if last_read.get(x.var, -1) >= end}
                )
            blocks.append(type(block)(bindings))
        return typed_as(expr, relax.SeqExpr(blocks, expr.body))

    def _runs(self, bindings: Sequence[relax.Binding]) -> Iterator[list[relax.Binding]]:
        """Nothing moves across a write, so each is a run of its own."""
        run: list[relax.Binding] = []
        for binding in bindings:
            if isinstance(binding.value, relax.Function | relax.If):
                binding = relax.VarBinding(binding.var, self._visit(binding.value))
            callee = getattr(binding.value, "op", None)
            is_byoc = isinstance(callee, relax.GlobalVar) and "Codegen" in self._mod[callee].attrs
            if may_write(binding.value) and not is_byoc:
                yield from (run, [binding])
                run = []
            else:
                run.append(binding)
        yield run

    def _fused(self, run: list[relax.Binding], outputs: set[relax.Var]) -> list[relax.Binding]:
        staging = Staging(run, self._templates, self._folded, self._kind)
        if not staging.has_changes:
            return run
        self._has_changed = True
        placed, kernels = staging.plan(outputs, self._machine)
        for kernel in kernels:
            fusion = kernel.fusion
            given, results = (
                list(map(staging.name_of, x)) for x in (fusion.inputs, fusion.outputs)
            )
            fused = tuple(dict.fromkeys(map(_operator, kernel.sources)))
            variables = tuple(x.name for x in results)
            self.operations.append(Operation("fusion", self._caller, variables, "tir", fused))
            if self._kernels:
                name = "_".join(["fusion", *fused[-3:]]).replace(".", "_")
                call = self._kernels.call(fusion, name, given, results)
                placed += ((kernel.position, x) for x in _bindings(results, call))
        return [binding for _, binding in sorted(placed, key=lambda x: x[0])]


def _operator(call: relax.Call) -> str:
    """A lowered operator's kernel is named after it, with a number if there are several."""
    if op_name(call) != "call_tir":
        return str(op_name(call)).removeprefix("nn.")
    name = str(call.args[0].name_hint).rstrip("0123456789_")
    return name.removeprefix("tir_").removeprefix("nn_")


def _bindings(results: list[relax.Var], call: relax.Call) -> list[relax.Binding]:
    if len(results) == 1:
        return [relax.VarBinding(results[0], typed_as(results[0], call))]
    whole = relax.Var("results", relax.TupleType([x.ty for x in results]))
    fields = (relax.VarBinding(x, relax.TupleGetItem(whole, i)) for i, x in enumerate(results))
    return [relax.VarBinding(whole, typed_as(whole, call)), *fields]
