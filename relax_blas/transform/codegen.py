"""`relax.ext.*`: turns BYOC functions, ours or TVM's partitioners', into runtime modules."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import tvm
from tvm import relax

from ..backends import BACKENDS
from ..backends.base import Backend, Job
from ..backends.modules import create_module
from ..descriptions.panels import with_packed
from ..descriptions.signature import Precision
from ..host.devices import Device, cuda_device, device_of
from ..matching.functions import recover

# What a function's body cannot say.
_OPTIONS = "relax_blas.options"
# The positions of the arguments that its calls will pass as panels, and of those among them whose
# codes have a reduced range.
PACKED, REDUCED_RANGE = "relax_blas.packed", "relax_blas.reduced_range"
_BACKGROUND: ContextVar[Callable[[Any], None] | None] = ContextVar("background", default=None)


def with_job(function: relax.Function, job: Job[Any], precision: Precision) -> relax.Function:
    options = {
        "architectures": job.device.architectures,
        "tactics": job.tactics,
        "tf32": precision.tf32,
        "fast_accumulation": precision.fast_accumulation,
    }
    return function.with_attr(_OPTIONS, json.dumps(options))


def generate(
    name: str,
    functions: Sequence[relax.Function],
    _options: Mapping[str, object],
    constant_names: Mapping[relax.Expr, str],
) -> list[tvm.runtime.Module]:
    backend = BACKENDS[name]
    symbols = [str(function.attrs["global_symbol"]) for function in functions]
    jobs, constants = [], []
    for symbol, function in zip(symbols, functions, strict=True):
        try:
            job, bound = read_job(backend, function)
        except ValueError as error:
            raise ValueError(
                f"the {name} backend cannot compute {symbol}: {error}. Partition with "
                "relax_blas.Partition, which leaves to TVM what a backend cannot do."
            ) from None
        jobs.append(job)
        constants.append([str(constant_names[constant]) for constant in bound])

    def modules() -> list[tvm.runtime.Module]:
        return [
            create_module(backend, symbol, job.description, lowered, names)
            for symbol, job, lowered, names in zip(
                symbols, jobs, backend.lower(jobs), constants, strict=True
            )
        ]

    # TVM gives constants only to the modules that it links itself.
    if (start := _BACKGROUND.get()) is None or not backend.compiles or any(constants):
        return modules()
    start(modules)
    return []


@contextmanager
def compiling_in_background() -> Iterator[Callable[[tvm.runtime.Module], None]]:
    """Within it, `RunCodegen` starts nvcc and does not wait, so that TVM can compile meanwhile.

    The function that it gives waits for those kernels, and adds them to an executable's module.
    """
    pending: list[Future[list[tvm.runtime.Module]]] = []

    def link(executable: tvm.runtime.Module) -> None:
        for module in (module for each in pending for module in each.result()):
            executable.import_module(module)

    with ThreadPoolExecutor(1) as pool:
        token = _BACKGROUND.set(lambda task: pending.append(pool.submit(task)))
        try:
            yield link
        finally:
            _BACKGROUND.reset(token)


def read_job(backend: Backend, function: relax.Function) -> tuple[Job[Any], list[relax.Expr]]:
    """The job of a BYOC function, and the constants bound in it."""
    description, constants = recover(function)
    if PACKED in function.attrs:
        marks = (list(map(int, function.attrs[name])) for name in (PACKED, REDUCED_RANGE))
        description = with_packed(description, *marks)
    if _OPTIONS in function.attrs:
        options = json.loads(str(function.attrs[_OPTIONS]))
        names = tuple(options["architectures"])
        device = (
            cuda_device(names)
            if backend.target_kind == "cuda"
            else Device(backend.target_kind, names)
        )
        description = description.with_precision(
            Precision(options["tf32"], options["fast_accumulation"])
        )
        job = Job(description, device, tuple(map(tuple, options["tactics"])))
    else:
        # Without a target, the architecture is checked when the function runs.
        target = tvm.target.Target.current(allow_none=True)
        known = target and target.kind.name == backend.target_kind
        job = Job(description, device_of(target) if known else Device(backend.target_kind, ()))
    if (implementation := backend.implementations.get(description.kind)) is None:
        raise ValueError(f"it has no {description.kind}")
    if reason := implementation.check_given(description, job.device):
        raise ValueError(reason)
    return job, constants
