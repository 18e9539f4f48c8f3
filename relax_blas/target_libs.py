"""Makes `tvm.compile` honour a target's `libs`. TVM has no hook, so this is our one patch."""

import inspect
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

import tvm
from tvm import relax

# The attribute of a module that has been through `Offload`.
OFFLOADED = "relax_blas.offloaded"


def stock_pipeline(target: tvm.target.Target) -> tvm.transform.Pass:
    """TVM's own pipeline for a target, whatever its `libs`."""
    return inspect.unwrap(relax.get_default_pipeline)(target)


def install(
    backends: Sequence[str],
    offload: Callable[[tvm.IRModule, Any], tvm.IRModule],
    finish: Callable[[tvm.IRModule], tvm.IRModule],
) -> None:
    """Wraps the two lookups of the default pipeline: one for GPU targets, one for the rest.

    `offload` runs before the pipeline if `libs` names one of `backends`. `finish` runs after it
    on any offloaded module.
    """

    def with_offload(pipeline: tvm.transform.Pass, target: Any) -> tvm.transform.Pass:
        @tvm.transform.module_pass(opt_level=0, name="OffloadLibs")
        def run(mod: tvm.IRModule, _context: tvm.transform.PassContext) -> tvm.IRModule:
            current = target or tvm.target.Target.current(allow_none=True)
            if current and any(name in backends for name in current.attrs.get("libs", ())):
                return finish(pipeline(offload(mod, current)))
            return finish(pipeline(mod)) if OFFLOADED in mod.attrs else pipeline(mod)

        return run

    for_target, by_name = relax.get_default_pipeline, relax.get_pipeline

    @wraps(for_target)
    def get_default_pipeline(target: tvm.target.Target) -> tvm.transform.Pass:
        return with_offload(for_target(target), target)

    @wraps(by_name)
    def get_pipeline(name: str = "zero", **kwargs: Any) -> tvm.transform.Pass:
        pipeline = by_name(name, **kwargs)
        return with_offload(pipeline, None) if name == "default" else pipeline

    relax.get_default_pipeline, relax.get_pipeline = get_default_pipeline, get_pipeline
