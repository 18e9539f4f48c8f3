"""The passes, and `explain`."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import tvm
from tvm import relax

from .. import backends as registry
from ..autoload import codegen_name
from ..descriptions.signature import Description, Precision
from ..host.devices import device_of
from ..ir.composites import is_composite
from ..target_libs import OFFLOADED
from ..tuning import vetting
from ..tuning.tuner import Tuner
from .canonical import canonicalize
from .cpu_features import with_cpu_check
from .expansion import EXPANSIONS
from .folding import FOLDS
from .freezing import hoist_frozen
from .fusing import fuse, fusions_of
from .legalized import holds_legalized_matmuls, raise_legalized
from .lowering import finish_kernels, lower
from .packing import mark_packed, pass_packed
from .planning import Planner
from .repacking import keep_packed, repack_constants
from .report import Report
from .rewriting import Rewriter

_CONSTANTS = "const_name_to_constant"


class _Partitioned(NamedTuple):
    mod: tvm.IRModule
    report: Report
    packable: dict[str, Description]


class _Options:
    def __init__(
        self,
        target: tvm.target.Target | str | dict[str, Any] | None = None,
        backends: Sequence[str] | None = None,
        tune: bool = False,
        *,
        tf32: bool = False,
        fast_accumulation: bool = False,
        architectures: Iterable[str] = (),
        records: str | None = None,
        _conv_tf32: bool | None = None,
    ) -> None:
        """
        target: defaults to `Target.current()` when the pass runs.
        backends: defaults to those in the target's `libs`, else all that suit the target.
        tune: time the candidates on this GPU, or reuse the records of an earlier run.
        tf32: let float32 matmuls, attention and convolutions round their operands to TF32.
        fast_accumulation: let FP8 matmuls sum in the tensor cores' reduced precision.
        architectures: further GPU architectures on which what is offloaded must run.
        records: the folder of tuning records; defaults to one in the cache.
        _conv_tf32: overrides `tf32` for convolutions, for which torch has a switch of their own.
        """
        if not isinstance(target, tvm.target.Target | str | dict | None):
            raise TypeError(f"target must be a Target, not {type(target).__name__}")
        self.target = tvm.target.Target(target) if isinstance(target, str | dict) else target
        self.backends, self.tune, self.records = backends, tune, records
        self.precision = Precision(tf32, fast_accumulation, _conv_tf32)
        self.architectures = architectures

    if TYPE_CHECKING:  # `module_pass` adds it.

        def __call__(self, mod: tvm.IRModule) -> tvm.IRModule: ...

    def current_target(self) -> tvm.target.Target:
        target = self.target or tvm.target.Target.current(allow_none=True)
        if target is None:
            raise ValueError("no target: pass one, or run inside `with target:`")
        return target

    def partition(self, mod: tvm.IRModule) -> _Partitioned:
        if not isinstance(mod, tvm.IRModule):
            raise TypeError(f"expected an IRModule, but got {type(mod).__name__}")
        target = self.current_target()
        in_libs = [name for name in target.attrs.get("libs", ()) if name in registry.BACKENDS]
        names = (in_libs or None) if self.backends is None else self.backends
        backends = registry.select(names, target.kind.name)
        device = device_of(target, self.architectures)
        choose = None
        if self.tune and device.kind == "cuda":
            choose = Tuner(target, device, self.records).choose
        elif vetting.applies(backends, device):
            choose = vetting.Vetter(target, device, self.records).choose
        planner = Planner(backends, device, self.precision, choose)
        if OFFLOADED not in mod.attrs:  # Or its kernels are what the first pass has lowered.
            mod = raise_legalized(mod, target)
        mod = FOLDS.apply(canonicalize(mod, target), target)
        mod, codes = repack_constants(EXPANSIONS.apply(mod, target))
        rewriter = Rewriter(planner)
        mod, report = rewriter.rewrite(mod)
        return _Partitioned(keep_packed(mod, codes), report, rewriter.packable)

    def offload(self, mod: tvm.IRModule, has_runtime: bool = False) -> tuple[tvm.IRModule, Report]:
        """`has_runtime` says that our runtime will be loaded, even if nothing is offloaded."""
        (partitioned, report, packable), target = self.partition(mod), self.current_target()
        marked, layouts = mark_packed(with_cpu_check(partitioned, target), packable)
        lowered = hoist_frozen(lower(pass_packed(_run_codegen(marked), layouts), target))
        modules = lowered.attrs.get("external_mods") or ()
        has_threads = has_runtime or any(each.kind == "relax_blas" for each in modules)
        fused, fusions = fuse(lowered, target, has_threads=has_threads)
        report.operations.extend(fusions)
        result = finish_kernels(fused, target)
        # A Relax module of which nothing is offloaded stays an ordinary one.
        was_legalized = holds_legalized_matmuls(mod)
        is_ours = "external_mods" in result.attrs or was_legalized
        return result.with_attr(OFFLOADED, True) if is_ours else result, report


@tvm.transform.module_pass(opt_level=0, name="relax_blas.Partition")
class Partition(_Options):
    """Moves each operation that a backend accepts, with what it fuses, into a BYOC function."""

    def transform_module(self, mod: tvm.IRModule, _context: object) -> tvm.IRModule:
        return self.partition(mod).mod


@tvm.transform.module_pass(opt_level=0, name="relax_blas.Offload")
class Offload(_Options):
    """`Partition`, TVM's `RunCodegen`, then fusions for what is left."""

    def transform_module(self, mod: tvm.IRModule, _context: object) -> tvm.IRModule:
        return self.offload(mod)[0]


def _run_codegen(mod: tvm.IRModule) -> tvm.IRModule:
    codegens = {
        var.name_hint: function.attrs.get("Codegen")
        for var, function in mod.functions_items()
        if isinstance(function, relax.Function) and not is_composite(function)
    }
    if not any(codegen_name(name) in codegens.values() for name in registry.BACKENDS):
        return mod
    # RunCodegen rewrites only the functions that it is told of, or that are public.
    callers = [name for name, codegen in codegens.items() if codegen is None]
    offloaded = relax.transform.RunCodegen(entry_functions=callers)(mod)
    if _CONSTANTS in mod.attrs:  # It drops those of an earlier run.
        constants = {**mod.attrs[_CONSTANTS], **offloaded.attrs[_CONSTANTS]}
        offloaded = offloaded.with_attr(_CONSTANTS, constants)
    return offloaded


def offload(
    mod: tvm.IRModule, target: tvm.target.Target, **options: Any
) -> tuple[tvm.IRModule, Report]:
    """`Offload` and `explain` in one pass, for a library that runs beside our runtime."""
    with target:
        return _Options(target, **options).offload(mod, has_runtime=True)


def explain(
    mod: tvm.IRModule,
    target: tvm.target.Target | str | dict[str, Any] | None = None,
    backends: Sequence[str] | None = None,
    tune: bool = False,
    **options: Any,
) -> Report:
    """What `Offload` with the same arguments does with each matmul and other operation."""
    chosen = _Options(target, backends, tune, **options)
    (partitioned, report, _), current = chosen.partition(mod), chosen.current_target()
    report.operations.extend(fusions_of(lower(partitioned, current), current))
    return report
