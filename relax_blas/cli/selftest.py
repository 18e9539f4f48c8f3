"""`relax-blas selftest`: a sample of each backend and kind on each device, against float64."""

from __future__ import annotations

import argparse
import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import tvm
from tvm import relax
from tvm.target import Target

from .. import backends as registry
from ..backends.base import Backend, Job
from ..backends.modules import create_module
from ..frontends.errors import first_line
from ..host import libraries
from ..host.devices import cuda_obstacle, device_count
from ..transform.codegen import read_job
from ..transform.passes import Offload, Partition
from ..tuning import trials
from .commands import info
from .samples import SAMPLES, Sample

_FUSION = Sample(
    "fusion",
    "scaled columns",
    lambda x: relax.op.divide(x, relax.op.sum(relax.op.abs(x), 0)),
    [([300, 1000], "float32")],
)
_RIGHT, _WRONG, _DECLINED = "ok", "WRONG", "-"
# For each sample's position and each column of a table.
Outcomes = dict[tuple[int, str], str]


def _devices() -> Iterator[tvm.runtime.Device]:
    yield tvm.cpu()
    yield from map(tvm.cuda, range(0 if cuda_obstacle() else device_count()))
    index = 0
    while tvm.rocm(index).exist:
        yield tvm.rocm(index)
        index += 1


def _outcome(is_right: Callable[[], bool]) -> str:
    try:
        return _RIGHT if is_right() else _WRONG
    except Exception as error:  # noqa: BLE001  A report should have every failure.
        return f"FAILED: {first_line(error)}"


def _job(backend: Backend, sample: Sample, target: Target) -> Job[Any] | None:
    if sample.kind not in backend.implementations:
        return None
    partitioned = Partition(target, [backend.name], tf32=sample.tf32)(sample.module())
    functions = (x for x in partitioned.functions.values() if "Codegen" in x.attrs)
    for job, _ in map(partial(read_job, backend), functions):
        description = job.description
        if description.kind == sample.kind and sample.feature in (None, *description.features()):
            return job
    return None


def _is_right(backend: Backend, job: Job[Any], device: tvm.runtime.Device) -> bool:
    module = create_module(backend, "sample", job.description, backend.lower([job])[0])
    return trials.is_right(module["sample"], job.description, device)


def _of_backend(backend: Backend, target: Target, device: tvm.runtime.Device) -> Outcomes:
    jobs = {i: job for i, sample in enumerate(SAMPLES) if (job := _job(backend, sample, target))}
    # This fills the cache in parallel. An error comes again below, with its sample.
    with contextlib.suppress(RuntimeError):
        backend.lower(list(jobs.values()))
    return {
        (index, backend.name): _outcome(partial(_is_right, backend, job, device))
        for index, job in jobs.items()
    }


def _fusion_is_right(target: Target, device: tvm.runtime.Device) -> bool:
    executable = tvm.compile(Offload(target, [])(_FUSION.module()), target)
    ((shape, dtype),) = _FUSION.inputs
    x = np.random.default_rng(0).normal(size=shape).astype(dtype)
    result = relax.VirtualMachine(executable, device)["main"](tvm.runtime.tensor(x, device))
    exact = x / np.abs(x).sum(0, dtype="float64")
    return np.allclose(result.numpy(), exact, rtol=len(x) * np.finfo(dtype).eps, atol=0)


def _test(device: tvm.runtime.Device) -> Outcomes:
    target = Target.from_device(device)
    outcomes: Outcomes = {}
    for backend in registry.select(None, target.kind.name):
        # `info` has said what the others lack.
        if libraries.own_library(f"_{backend.library}") and backend.version():
            outcomes |= _of_backend(backend, target, device)
    outcomes[len(SAMPLES), "TVM"] = _outcome(partial(_fusion_is_right, target, device))
    return outcomes


def _table(title: str, outcomes: Outcomes) -> Iterator[str]:
    columns, samples = list(dict.fromkeys(column for _, column in outcomes)), (*SAMPLES, _FUSION)
    rows = [[title, "", *columns]]
    for index in sorted({index for index, _ in outcomes}):
        cells = (outcomes.get((index, column), _DECLINED).partition(":")[0] for column in columns)
        rows.append([f"  {samples[index].kind}", samples[index].name, *cells])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    yield from ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    for (index, column), outcome in outcomes.items():
        if outcome not in (_RIGHT, _WRONG):
            yield f"  {column}, {samples[index].name}: {outcome}"


def selftest(options: argparse.Namespace) -> None:
    info(options)
    results: list[str] = []
    for device in _devices():
        outcomes = _test(device)
        print("", *_table(str(device), outcomes), sep="\n", flush=True)
        results += outcomes.values()
    if wrong := len(results) - results.count(_RIGHT):
        raise RuntimeError(f"{wrong} of {len(results)} samples are wrong or have failed")
    print(f"\nAll {len(results)} samples are right. A backend does not take those marked -.")
