"""Runs one call's tactics, or the operators that a plan leaves to TVM, on random data."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import tvm

from ..backends.base import ANY_M, Backend, Job
from ..backends.modules import create_module
from ..descriptions.attention import Attention
from ..descriptions.conv import Conv
from ..descriptions.dtypes import E8M0, itemsize
from ..descriptions.gemm import Gemm
from ..descriptions.paged_attention import PagedAttention
from ..descriptions.rows import Rows
from ..descriptions.signature import Description
from ..host.devices import Device
from . import stopwatch
from .attention_reference import AttentionReference
from .conv_reference import ConvReference
from .gemm_reference import GemmReference
from .paged_attention_reference import PagedAttentionReference
from .reference import Reference
from .rows_reference import RowsReference

REFERENCES: dict[str, type[Reference[Any]]] = {
    Gemm.kind: GemmReference,
    Attention.kind: AttentionReference,
    PagedAttention.kind: PagedAttentionReference,
    Rows.kind: RowsReference,
    Conv.kind: ConvReference,
}

# A dtype, or "shape", and a shape.
Spec = tuple[str, list[int]]

# Each timing runs on several copies of the data in turn, as one launch is too short to time.
_MAX_COPIES, _COPIES_BYTES = 12, 1 << 30
_PATTERN_LENGTH = 1_000_003
# Fills outputs to expose unwritten elements: in every output dtype it makes NaN or -1.
_POISON = 0xFF


def byte_count(spec: Spec) -> int:
    return 0 if spec[0] == "shape" else math.prod(spec[1]) * itemsize(spec[0])


def _random_array(spec: Spec, magnitude: float, seed: int) -> np.ndarray:
    dtype, shape = spec
    if dtype == "shape":
        return np.array(shape)
    random, length = np.random.default_rng(seed), min(math.prod(shape), _PATTERN_LENGTH)
    if dtype in ("uint8", E8M0):  # MXFP8 scales near one.
        pattern = random.integers(125, 129, length, np.uint8).view(dtype)
    elif "float" in dtype:
        pattern = (
            random.choice([-magnitude, magnitude], length) * random.uniform(0.25, 1.5, length)
        ).astype(dtype)
    else:
        pattern = random.integers(0, 4, length).astype(dtype)
    return np.resize(pattern, shape)


def made_up_arguments(
    description: Description, symbols: list[int]
) -> tuple[list[np.ndarray], list[Spec]]:
    """The inputs, and the specs of inputs and outputs."""
    specs = [
        (argument.dtype, [size.value(symbols) for size in argument.shape])
        for argument in description.signature.passed
    ]
    reference, count = REFERENCES[description.kind], len(description.signature.arguments)
    magnitude = reference.input_magnitude(description, symbols)
    inputs = [_random_array(spec, magnitude, seed) for seed, spec in enumerate(specs[:count])]
    reference.make_typical(description, symbols, inputs)
    return inputs, specs


def _copies(
    specs: Sequence[Spec], arrays: Sequence[np.ndarray], device: Device
) -> list[list[object]]:
    """Several copies of the arguments on the GPU. Outputs, beyond `arrays`, are uninitialized."""
    count = max(2, min(_MAX_COPIES, _COPIES_BYTES // max(1, sum(map(byte_count, specs)))))
    columns = []
    for index, (dtype, shape) in enumerate(specs):
        if dtype == "shape":
            columns.append([tvm.runtime.ShapeTuple(shape)] * count)
            continue
        tensors = [tvm.runtime.empty(shape, dtype, tvm.cuda(device.index)) for _ in range(count)]
        if index < len(arrays):
            tensors[0].copyfrom(arrays[index])
            for tensor in tensors[1:]:
                tensors[0].copyto(tensor)
        columns.append(tensors)
    return [list(arguments) for arguments in zip(*columns, strict=True)]


@dataclass(frozen=True)
class Trial:
    """A function, and the sets of arguments on which it runs in turn."""

    function: Callable[..., object]
    copies: list[list[object]]


def take_turns(contenders: Sequence[Sequence[Trial]], device: Device) -> list[float]:
    """For each contender, the total microseconds of one call of each of its functions."""
    rounds = min((len(trial.copies) for each in contenders for trial in each), default=0)

    def run(contender: Sequence[Trial]) -> None:
        for index in range(rounds):
            for trial in contender:
                trial.function(*trial.copies[index])

    totals = stopwatch.microseconds([partial(run, each) for each in contenders], device)
    return [total / rounds for total in totals]


def of_function(function: Callable[..., object], specs: Sequence[Spec], device: Device) -> Trial:
    arrays = [_random_array(spec, 1, seed) for seed, spec in enumerate(specs)]
    return Trial(function, _copies(specs, arrays, device))


def of_tactic(
    backend: Backend, description: Description, device: Device, symbols: list[int], tactic: str
) -> Trial:
    (module,) = _modules(backend, description, device, [tactic])
    arrays, specs = made_up_arguments(description, symbols)
    return Trial(module["trial"], _copies(specs, arrays, device))


def time_function(function: Callable[..., object], specs: Sequence[Spec], device: Device) -> float:
    return take_turns([[of_function(function, specs, device)]], device)[0]


def _modules(
    backend: Backend, description: Description, device: Device, tactics: Sequence[str]
) -> list[Any]:
    jobs = [Job(description, device, ((ANY_M, tactic),)) for tactic in tactics]
    lowered = backend.implementations[description.kind].lower(jobs)
    return [create_module(backend, "trial", description, each) for each in lowered]


def time_tactics(
    backend: Backend,
    description: Description,
    device: Device,
    symbols: list[int],
    tactics: Sequence[str],
) -> dict[str, float]:
    """The time of each tactic that gives the right result."""
    modules = _modules(backend, description, device, tactics)
    arrays, specs = made_up_arguments(description, symbols)
    reference = REFERENCES[description.kind](description, symbols, arrays)
    copies = _copies(specs, arrays, device)
    written: dict[int, Any] = {index: copies[0][index] for index in description.signature.written}
    right = {}
    for tactic, module in zip(tactics, modules, strict=True):
        for index, tensor in written.items():
            if index < len(arrays):
                tensor.copyfrom(arrays[index])
            else:
                stopwatch.fill(tensor, _POISON, byte_count(specs[index]))
        module["trial"](*copies[0])
        results = [tensor.numpy() for tensor in written.values()]
        if reference.accepts(results) and all(map(_is_written, results)):
            right[tactic] = module["trial"]
        else:
            message = f'{backend.name} "{tactic}" gave a wrong result for {description}'
            warnings.warn(message, stacklevel=2)
    times = take_turns([[Trial(function, copies)] for function in right.values()], device)
    return dict(zip(right, times, strict=True))


def is_right(
    function: Callable[..., object], description: Description, device: tvm.runtime.Device
) -> bool:
    """Checks one call of a function whose sizes are constant, on a device of any kind."""
    arrays, specs = made_up_arguments(description, [])
    reference = REFERENCES[description.kind](description, [], arrays)
    outputs = (
        np.full(byte_count(spec), _POISON, np.uint8).view(spec[0]).reshape(spec[1])
        for spec in specs[len(arrays) :]
    )
    tensors = [tvm.runtime.tensor(array, device) for array in (*arrays, *outputs)]
    function(*tensors)
    results = [tensors[index].numpy() for index in description.signature.written]
    return reference.accepts(results) and all(map(_is_written, results))


def _is_written(result: np.ndarray) -> bool:
    bits = result.view(f"i{result.itemsize}")
    return result.dtype.kind in "iu" or not (bits == -1).any()
