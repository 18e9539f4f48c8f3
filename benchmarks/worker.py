"""One process's part in a sweep: it compiles and checks many rows, and holds them to be timed."""

import gc
import os
import time
import traceback
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial

import torch
from filelock import FileLock
from torch._dynamo.exc import Unsupported, UserError
from torch._inductor.utils import fresh_cache
from torch.utils._pytree import tree_leaves

from contestant import check, errors, exact_results, first_call, set_up, tally
from programs import CONTENDERS, Inputs, Program
from remote import Failure, Unfit
from timing import capture, empty_cache, kernel_microseconds, replay_microseconds, take_turns, timed

_MOST_TURNS, _FEWEST_TURNS = 21, 3
# A call that takes longer gains nothing from L2, and so is timed on one set of inputs.
_SLOW_SECONDS = 0.02
# The typical and the largest difference from eager, where a value may round to the next code.
_QUANTIZED_ERRORS = (0.02, 0.5)


def _finished(function: Callable, inputs: Inputs) -> object:
    results = function(*inputs)
    if inputs[0].is_cuda:
        torch.cuda.synchronize()
    return results


class _Call:
    """On the CPU, or if it waits for the GPU, a contender is called again and timed by the wall."""

    seconds_of_turns = 1.0

    def __init__(self, function: Callable, sets: list[Inputs]) -> None:
        self._call, self._on_gpu = partial(_finished, function, sets[0]), sets[0][0].is_cuda
        self.results = self._call()

    def microseconds(self) -> float:
        if not self._on_gpu:
            time.sleep(0.05)  # This lets the other contender's threads stop spinning.
        self._call()
        return 1e6 * timed(self._call)[1]

    def kernels(self) -> dict[str, list[float]]:
        return kernel_microseconds(self._call)


class _Graph:
    """On a GPU it is captured. `results` are those of a replay, for the first inputs."""

    seconds_of_turns = 0.1

    def __init__(self, function: Callable, sets: list[Inputs]) -> None:
        # A busy machine can delay any one call.
        is_slow = all(timed(_finished, function, sets[0])[1] > _SLOW_SECONDS for _ in range(3))
        # A graph keeps neither its inputs nor what the function has prepared.
        self._function = function
        self._sets = sets[:1] if is_slow else sets
        self._graph = capture(self._cycle)
        self._graph.replay()
        self.results = self._outputs[0]

    def _cycle(self) -> None:
        # All are kept, so that each is written to other memory.
        self._outputs = [self._function(*inputs) for inputs in self._sets]

    def microseconds(self) -> float:
        return replay_microseconds(self._graph) / len(self._sets)

    def kernels(self) -> dict[str, list[float]]:
        return kernel_microseconds(self._graph.replay, len(self._sets))


def _times(contenders: dict[str, _Call | _Graph]) -> dict[str, float]:
    timers = {name: each.microseconds for name, each in contenders.items()}
    once, seconds = timed(take_turns, timers, 1)
    turns = contenders["untuned"].seconds_of_turns / seconds
    if turns < 0.2:
        return once
    return take_turns(timers, min(max(int(turns), _FEWEST_TURNS), _MOST_TURNS))


def _waits_for_the_gpu(function: Callable, inputs: Inputs) -> bool:
    """No graph can hold such a call, and a capture that fails spoils the process."""
    warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
    torch.cuda.set_sync_debug_mode("error")
    try:
        function(*inputs)
    except (RuntimeError, UserWarning):  # Our backend turns the error into its warning.
        return True
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return False


@dataclass
class _Entry:
    """A row between its peers' turn and ours."""

    program: Program
    function: Callable
    sets: list[Inputs]
    row: dict
    compiled: dict[str, Callable] = field(default_factory=dict)

    def _reference(self, results: dict[str, object]) -> tuple[object, list[torch.Tensor]]:
        """Eager's results, and the exact ones."""
        inputs, dtype = self.sets[0], self.program.exact_dtype
        try:
            eager = results["eager"] if "eager" in results else self.function(*inputs)
            if dtype:
                return eager, exact_results(self.function, inputs, dtype)
            return eager, [x.float() for x in tree_leaves(eager)]
        except Exception as error:
            raise Unfit(f"eager gives no reference: {error}") from error

    def checked_errors(self, results: dict[str, object]) -> dict[str, float]:
        results["eager"], exact = self._reference(results)
        dtypes = {name: [x.dtype for x in tree_leaves(own)] for name, own in results.items()}
        if dtypes["untuned"] != dtypes["eager"]:
            raise Failure(f"the dtypes of the results differ: {dtypes}")
        allowed = {} if self.program.exact_dtype else {"least_allowed": _QUANTIZED_ERRORS}
        measured = {name: errors(own, exact) for name, own in results.items()}
        check(measured, **allowed)
        return {name: float(f"{typical:.3g}") for name, (typical, _) in measured.items()}


class Worker:
    """`lock` is held for all work on the GPU that would spoil another process's autotuning.

    With `cold`, every first call starts from empty caches, and may use only the `cores`.
    """

    def __init__(self, device: str, lock: str, cores: list[int], cold: bool) -> None:
        self._device, self._on_gpu, self._cold = device, device == "cuda", cold
        self._entry: _Entry | None = None
        self._held: dict[str, tuple[_Entry, dict[str, _Call | _Graph]]] = {}
        self._warmed: set[str] = set()
        self._alone = set_up(device, FileLock(lock), len(cores))
        if cold:
            os.sched_setaffinity(0, cores)
        # Rows share functions, and each needs a static build of its own.
        torch._dynamo.config.automatic_dynamic_shapes = False
        torch._dynamo.config.recompile_limit = 256

    def attempt(self, step: str, *arguments: object) -> list[Failure]:
        """The step's failure, if any. A bare one would tell `Remote` that the process has ended."""
        try:
            getattr(self, step)(*arguments)
        except Failure as failure:
            return [failure]
        except (Unsupported, UserError) as error:
            return [Unfit(f"Dynamo cannot trace it: {str(error).splitlines()[0]}")]
        except Exception:  # noqa: BLE001
            return [Failure(traceback.format_exc(limit=-4))]
        finally:
            if self._on_gpu:
                torch.cuda.synchronize()  # This raises if the error has spoiled the process.
                torch.cuda.empty_cache()
        return []

    def _first_call(self, name: str) -> list:
        entry = self._entry
        if self._cold and name not in self._warmed:
            # What a process does only once is no part of any model's time.
            CONTENDERS[name](lambda x: x.exp().sum(0))(torch.ones(8, 8, device=self._device))
            self._warmed.add(name)
        entry.compiled[name] = CONTENDERS[name](entry.function)
        with ExitStack() as caches:
            if self._cold:
                caches.enter_context(empty_cache())
                caches.enter_context(fresh_cache())
            seconds, reports = first_call(entry.compiled[name], entry.sets[0])
        entry.row.setdefault("cold_seconds" if self._cold else "compile_seconds", {})[name] = (
            seconds
        )
        return reports

    def compile_peers(self, program: Program, peers: list[str]) -> None:
        self._entry = None
        if self._cold:
            gc.collect()  # A model that has failed may still hold gigabytes.
        torch.set_float32_matmul_precision(program.matmul_precision)
        torch.manual_seed(0)
        with torch.device(self._device):
            function, sets = program.make()
        row = {"workload": program.name, "size": program.size}
        self._entry = _Entry(program, function, sets, row)
        for name in peers:
            self._first_call(name)

    def compile_ours(self) -> None:
        entry = self._entry
        entry.row["operations"] = {
            "untuned": tally(self._first_call("untuned"), entry.program.kind)
        }
        # The lock also keeps several models from being copied in float32 at once.
        needs_lock = "torch.compile" in entry.compiled or self._cold
        (self._alone(self._hold) if needs_lock else self._hold)(entry)

    def _hold(self, entry: _Entry) -> None:
        functions, hold = entry.compiled, _Graph if self._on_gpu else _Call
        if self._on_gpu and any(_waits_for_the_gpu(x, entry.sets[0]) for x in functions.values()):
            hold, entry.row["by_wall_clock"] = _Call, True
        held = {name: hold(function, entry.sets) for name, function in functions.items()}
        results = {name: each.results for name, each in held.items()}
        entry.row["relative_error"] = entry.checked_errors(results)
        self._held[str(entry.program)] = entry, held

    def has_room(self) -> bool:
        """Half of the GPU's memory is kept for the rows that are being prepared."""
        free, total = torch.cuda.mem_get_info() if self._on_gpu else (1, 1)
        return 2 * free > total

    def measure(self, label: str) -> dict:
        entry, held = self._held[label]
        torch.set_float32_matmul_precision(entry.program.matmul_precision)
        return entry.row | {"microseconds": {name: round(x, 2) for name, x in _times(held).items()}}

    def kernels(self) -> dict[str, dict]:
        kernel_microseconds(lambda: None)  # The profiler's start takes seconds, and needs no lock.
        return {
            label: {name: self._alone(each.kernels)() for name, each in held.items()}
            for label, (_, held) in self._held.items()
        }

    def release(self) -> None:
        self._entry, self._held = None, {}
        torch._dynamo.reset()
        gc.collect()
        if self._on_gpu:
            torch.cuda.empty_cache()
