"""One process's part in a race: it compiles its contenders, and then runs them when it is told."""

import copy
import logging
import warnings
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from logging.handlers import BufferingHandler
from unittest import mock

import numpy as np
import torch
import torch.nn.functional as F
from filelock import FileLock
from torch._inductor import config
from torch._inductor.runtime.benchmarking import benchmarker
from torch.utils._pytree import tree_leaves

from programs import CONTENDERS, Inputs, Program, attention_by_heads
from relax_blas.tuning import stopwatch
from remote import Failure, Unfit
from timing import capture, kernel_microseconds, replay_microseconds, timed
from workloads import OURS

# A GPU's fast exp and tanh are a few bits short of float32.
_FLOAT32_ERRORS = (1e-5, 1e-4)


def errors(results: object, exact: list[torch.Tensor]) -> tuple[float, float]:
    """The root mean square error and the largest, relative to the result's root mean square."""
    measures = []
    for result, wanted in zip(tree_leaves(results), exact, strict=True):
        if result.shape != wanted.shape:
            raise AssertionError(f"a result has the shape {result.shape}, not {wanted.shape}")
        scale = wanted.square().mean().sqrt().clamp(min=torch.finfo(wanted.dtype).tiny)
        error = (result.to(wanted.dtype) - wanted).abs() / scale
        measures.append(torch.stack([error.square().mean().sqrt(), error.max()]))
    typical, largest = torch.stack(measures).amax(0).tolist()
    return typical, largest


def check(
    measured: dict[str, tuple[float, float]], least_allowed: tuple[float, float] = _FLOAT32_ERRORS
) -> None:
    """Ours may have twice the typical error of torch's worst, and three times its largest."""
    peers = [pair for name, pair in measured.items() if name not in OURS]
    if not np.max(peers, axis=0)[0] < 0.5:
        raise Unfit(f"a peer computes something else: the errors are {measured}")
    allowed = np.maximum(np.max(peers, axis=0) * (2, 3), least_allowed)
    for name in OURS:
        if name in measured and not (measured[name] <= allowed).all():
            raise Failure(f"{name} is wrong: the typical and the largest errors are {measured}")


def _rewind(function: Callable) -> None:
    """A model with a cache goes back to the position at which it started."""
    getattr(function, "rewind", lambda: None)()


def exact_results(function: Callable, inputs: Inputs, dtype: torch.dtype) -> list[torch.Tensor]:
    """What eager gives with the weights and inputs in a wider dtype."""
    if isinstance(function, torch.nn.Module):
        function = copy.deepcopy(function).to(dtype)
    _rewind(function)
    inputs = [x.to(dtype) if x.is_floating_point() else x for x in inputs]
    with mock.patch.object(F, "scaled_dot_product_attention", attention_by_heads):
        return [x.to(dtype) for x in tree_leaves(function(*inputs))]


def first_call(function: Callable, inputs: Inputs) -> tuple[float, list]:
    """Its seconds, and our report on each graph that it compiled."""
    logger, log = logging.getLogger("relax_blas"), BufferingHandler(capacity=1000)
    logger.setLevel(logging.INFO)
    logger.handlers, logger.propagate = [log], False
    _, seconds = timed(function, *inputs)
    own = (x for x in log.buffer if x.name == logger.name and x.levelno == logging.INFO)
    return round(seconds, 1), [record.args[0] for record in own]


def tally(reports: list, kind: str | None) -> dict[str, int]:
    """The operations by their backend. One of the `kind` must have been offloaded."""
    if not reports:
        raise Failure("relax_blas compiled no graph")
    operations = [each for report in reports for each in report.operations]
    if kind and not any(each.kind == kind and each.backend for each in operations):
        raise Failure(f"no {kind} was offloaded: {operations}")
    words = ([f"{x.kind}:", x.backend or "declined,", x.tactic, x.reason] for x in operations)
    return dict(Counter(" ".join(filter(None, each)) for each in words))


def _once_loaded(benchmark: Callable, kernel: Callable, *arguments, **options) -> float:
    """A Triton kernel's first call builds and loads it, for which no other process should wait."""
    kernel()
    return benchmark(kernel, *arguments, **options)


def set_up(device: str, lock: FileLock, compile_threads: int) -> Callable[[Callable], Callable]:
    """Once in each process. It returns a decorator for what must hold the lock."""

    def alone(function: Callable) -> Callable:
        def run(*arguments, **options):
            with lock.acquire(poll_interval=0.01):
                return function(*arguments, **options)

        return run

    warnings.filterwarnings("error", "relax_blas leaves")
    benchmarker.benchmark_gpu = partial(_once_loaded, alone(benchmarker.benchmark_gpu))
    if device == "cuda":
        from triton import testing

        testing.do_bench = partial(_once_loaded, alone(testing.do_bench))
    stopwatch.microseconds = alone(stopwatch.microseconds)
    # Many processes compile at once, and each would start a worker for every core.
    config.compile_threads = compile_threads
    torch.set_grad_enabled(False)
    return alone


@dataclass
class _Uncaptured:
    """What no CUDA graph can hold. Only its kernels' times count, and not the gaps between them."""

    replay: Callable[[], None]


class Contestant:
    """`lock` is held for all work on the GPU that would spoil another process's autotuning."""

    device = "cuda"

    def __init__(self, program: Program, names: tuple[str, ...], lock: str) -> None:
        self._program, self._alone = program, set_up(self.device, FileLock(lock), 4)
        self._graphs: dict[str, torch.cuda.CUDAGraph | _Uncaptured] = {}
        self._cycles: list[Callable] = []
        self._results: dict[str, object] = {}
        self._facts: dict[str, dict] = {}
        torch.manual_seed(0)
        with torch.device(self.device):
            self._function, self._sets = program.make()
        for name in names:
            self._prepare(name)

    def _prepare(self, name: str) -> None:
        function = CONTENDERS[name](self._function)
        seconds, reports = first_call(function, self._sets[0])
        self._facts[name] = {"compile_seconds": seconds}
        if name in OURS:
            self._facts[name]["operations"] = tally(reports, self._program.kind)
        self._alone(self._capture)(name, function)

    def _capture(self, name: str, function: Callable) -> None:
        torch.cuda.reset_peak_memory_stats()
        results = tree_leaves(function(*self._sets[0]))
        self._facts[name]["peak_bytes"] = torch.cuda.max_memory_allocated()
        self._facts[name]["moved_bytes"] = sum(x.nbytes for x in (*self._sets[0], *results))
        del results

        def cycle() -> None:
            # All are kept, so that each is written to other memory.
            self._results[name] = [function(*inputs) for inputs in self._sets]

        waits = getattr(function, "waits_for_the_gpu", False)
        self._cycles.append(cycle)  # A graph does not keep what the function has prepared.
        self._graphs[name] = _Uncaptured(cycle) if waits else capture(cycle)
        torch.cuda.empty_cache()

    def facts(self, name: str) -> dict:
        return self._facts[name]

    def save_exact(self, path: str) -> None:
        torch.save(exact_results(self._function, self._sets[0], self._program.exact_dtype), path)
        torch.cuda.empty_cache()

    def errors(self, name: str, exact_path: str) -> tuple[float, float]:
        """Of what the graph that is timed gives for the first inputs."""
        _rewind(self._function)
        self._graphs[name].replay()
        measured = errors(self._results[name][0], torch.load(exact_path, mmap=True))
        torch.cuda.empty_cache()
        return measured

    def microseconds(self, name: str) -> float:
        _rewind(self._function)
        if isinstance(self._graphs[name], _Uncaptured):
            return sum(time for _, time in self.kernels(name).values())
        return replay_microseconds(self._graphs[name]) / len(self._sets)

    def kernels(self, name: str) -> dict[str, list[float]]:
        return kernel_microseconds(self._graphs[name].replay, len(self._sets))

    def start_profiler(self) -> None:
        """Its first use takes seconds, which the processes can spend at once."""
        kernel_microseconds(lambda: None)

    def bandwidth(self) -> float:
        """The bytes that a large kernel reads and writes in a microsecond."""
        source, negated = torch.randn(2, 1 << 28, device=self.device)
        # In a graph, a plain copy is a fifth slower than the memory.
        graph = capture(partial(torch.neg, source, out=negated))
        return 2 * source.nbytes / min(replay_microseconds(graph) for _ in range(9))
