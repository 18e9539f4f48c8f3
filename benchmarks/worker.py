"""One process's part in a sweep: it compiles and checks many rows, and holds them to be timed."""

import gc
import sys
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import torch
from filelock import FileLock
from torch.utils._pytree import tree_leaves

from contestant import check, errors, exact_results, first_call, set_up, tally
from programs import CONTENDERS, Inputs, Program
from remote import Failure
from timing import capture, kernel_microseconds, replay_microseconds, take_turns, timed
from workloads import OURS

_MOST_TURNS, _FEWEST_TURNS = 21, 3
# A call that takes longer gains nothing from L2, and so is timed on one set of inputs.
_SLOW_SECONDS = 0.02
# The typical and the largest difference from eager, where a value may round to the next code.
_QUANTIZED_ERRORS = (0.02, 0.5)


class _Call:
    """On the CPU, a contender is called again to be timed."""

    seconds_of_turns = 1.0

    def __init__(self, function: Callable, sets: list[Inputs]) -> None:
        self._run = partial(function, *sets[0])
        self.results = self._run()

    def microseconds(self) -> float:
        time.sleep(0.05)  # This lets the other contender's threads stop spinning.
        self._run()
        return 1e6 * timed(self._run)[1]


class _Graph:
    """On a GPU it is captured. `results` are those of a replay, for the first inputs."""

    seconds_of_turns = 0.1

    def __init__(self, function: Callable, sets: list[Inputs]) -> None:
        torch.cuda.synchronize()
        start = time.perf_counter()
        function(*sets[0])
        torch.cuda.synchronize()
        # A graph keeps neither its inputs nor what the function has prepared.
        self._function = function
        self._sets = sets[:1] if time.perf_counter() - start > _SLOW_SECONDS else sets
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
    turns = contenders["eager"].seconds_of_turns / seconds
    if turns < 0.2:
        return once
    return take_turns(timers, min(max(int(turns), _FEWEST_TURNS), _MOST_TURNS))


def _checked_errors(
    program: Program, function: Callable, inputs: Inputs, results: dict[str, object]
) -> dict[str, float]:
    dtypes = {name: [x.dtype for x in tree_leaves(own)] for name, own in results.items()}
    if dtypes["untuned"] != dtypes["eager"]:
        raise Failure(f"the dtypes of the results differ: {dtypes}")
    if program.exact_dtype:
        exact, allowed = exact_results(function, inputs, program.exact_dtype), {}
    else:
        exact = [x.float() for x in tree_leaves(results["eager"])]
        allowed = {"least_allowed": _QUANTIZED_ERRORS}
    measured = {name: errors(own, exact) for name, own in results.items()}
    check(measured, **allowed)
    return {name: float(f"{typical:.3g}") for name, (typical, _) in measured.items()}


@dataclass
class _Held:
    row: dict
    contenders: dict = field(default_factory=dict)


class Worker:
    """`lock` is held for all work on the GPU that would spoil another process's autotuning."""

    def __init__(self, device: str, lock: str, compile_threads: int) -> None:
        self._device, self._on_gpu = device, device == "cuda"
        self._held: dict[str, _Held] = {}
        self._alone = set_up(device, FileLock(lock), compile_threads)
        # Rows share functions, and each needs a static build of its own.
        torch._dynamo.config.automatic_dynamic_shapes = False
        torch._dynamo.config.recompile_limit = 256

    def prepare(self, program: Program, names: list[str]) -> str | None:
        """Why the row has failed, if it has. An error that spoils the process is raised."""
        try:
            self._held[str(program)] = self._prepare(program, names)
            cause = None
        except Failure as failure:
            cause = str(failure)
        except Exception:  # noqa: BLE001
            cause = traceback.format_exc(limit=-4)
        if self._on_gpu:
            torch.cuda.synchronize()
            torch.cuda.empty_cache()
        return cause

    def _prepare(self, program: Program, names: list[str]) -> _Held:
        torch.manual_seed(0)
        with torch.device(self._device):
            function, sets = program.make()
        held = _Held({"workload": program.name, "size": program.size, "compile_seconds": {}})
        hold = _Graph if self._on_gpu else _Call
        if "torch.compile" in names:
            hold = self._alone(hold)
        for name in names:
            try:
                compiled = CONTENDERS[name](function)
                seconds, reports = first_call(compiled, sets[0])
                if name in OURS:
                    held.row["operations"] = {name: tally(reports, program.kind)}
                held.contenders[name] = hold(compiled, sets)
                held.row["compile_seconds"][name] = seconds
            except Exception as error:
                if name in (*OURS, "eager"):
                    raise
                print(f"{program} has no {name}: {error}", file=sys.stderr, flush=True)
        results = {name: each.results for name, each in held.contenders.items()}
        held.row["relative_error"] = _checked_errors(program, function, sets[0], results)
        return held

    def has_room(self) -> bool:
        """Half of the GPU's memory is kept for the rows that are being prepared."""
        free, total = torch.cuda.mem_get_info() if self._on_gpu else (1, 1)
        return 2 * free > total

    def measure(self, label: str) -> dict:
        held = self._held[label]
        times = {name: round(time, 2) for name, time in _times(held.contenders).items()}
        return held.row | {"microseconds": times}

    def kernels(self) -> dict[str, dict]:
        kernel_microseconds(lambda: None)  # The profiler's start takes seconds, and needs no lock.
        kernels = self._alone(_Graph.kernels)
        return {
            label: {name: kernels(graph) for name, graph in held.contenders.items()}
            for label, held in self._held.items()
        }

    def release(self) -> None:
        self._held.clear()
        torch._dynamo.reset()
        gc.collect()
        if self._on_gpu:
            torch.cuda.empty_cache()
