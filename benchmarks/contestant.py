"""One process's part in a race: it compiles its contenders, and then runs them when it is told."""

import copy
import logging
import time
import warnings
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from logging.handlers import BufferingHandler
from unittest import mock

import torch
import torch.nn.functional as F
from filelock import FileLock
from torch._inductor import config
from torch._inductor.runtime.benchmarking import benchmarker
from torch.utils._pytree import tree_leaves

from programs import CONTENDERS, Program, attention_by_heads
from relax_blas.tuning import stopwatch
from timing import capture, kernel_microseconds, replay_microseconds
from workloads import OURS


def errors(results: object, exact: list[torch.Tensor]) -> tuple[float, float]:
    """The root mean square error and the largest, relative to the result's root mean square."""
    measures = []
    for result, wanted in zip(tree_leaves(results), exact, strict=True):
        if result.shape != wanted.shape:
            raise AssertionError(f"a result has the shape {result.shape}, not {wanted.shape}")
        error = (result.to(wanted.dtype) - wanted).abs() / wanted.square().mean().sqrt()
        measures.append(torch.stack([error.square().mean().sqrt(), error.max()]))
    typical, largest = torch.stack(measures).amax(0).tolist()
    return typical, largest


def _rewind(function: Callable) -> None:
    """A model with a cache goes back to the position at which it started."""
    getattr(function, "rewind", lambda: None)()


def _once_loaded(benchmark: Callable, kernel: Callable, *arguments, **options) -> float:
    """A Triton kernel's first call builds and loads it, for which no other process should wait."""
    kernel()
    return benchmark(kernel, *arguments, **options)


@dataclass
class _Uncaptured:
    """What no CUDA graph can hold. Only its kernels' times count, and not the gaps between them."""

    replay: Callable[[], None]


class Contestant:
    """`lock` is held for all work on the GPU that would spoil another process's autotuning."""

    device = "cuda"

    def __init__(self, program: Program, names: tuple[str, ...], lock: str) -> None:
        self._program, self._lock = program, FileLock(lock)
        self._graphs: dict[str, torch.cuda.CUDAGraph | _Uncaptured] = {}
        self._cycles: list[Callable] = []
        self._results: dict[str, object] = {}
        self._facts: dict[str, dict] = {}
        warnings.filterwarnings("error", "relax_blas leaves")
        benchmarker.benchmark_gpu = partial(_once_loaded, self._alone(benchmarker.benchmark_gpu))
        if self.device == "cuda":
            from triton import testing

            testing.do_bench = partial(_once_loaded, self._alone(testing.do_bench))
        stopwatch.microseconds = self._alone(stopwatch.microseconds)
        # Many processes compile at once, and each would start a worker for every core.
        config.compile_threads = 4
        torch.set_grad_enabled(False)
        torch.manual_seed(0)
        with torch.device(self.device):
            self._function, self._sets = program.make()
        for name in names:
            self._prepare(name)

    def _alone(self, function: Callable) -> Callable:
        def run(*arguments, **options):
            with self._lock.acquire(poll_interval=0.01):
                return function(*arguments, **options)

        return run

    def _prepare(self, name: str) -> None:
        function, start = CONTENDERS[name](self._function), time.perf_counter()
        logger, log = logging.getLogger("relax_blas"), BufferingHandler(capacity=1000)
        logger.setLevel(logging.INFO)
        logger.handlers, logger.propagate = [log], False
        function(*self._sets[0])
        self._facts[name] = {"compile_seconds": round(time.perf_counter() - start, 1)}
        if name in OURS:
            reports = [record.args[0] for record in log.buffer if record.name == logger.name]
            self._facts[name]["operations"] = self._tally(reports)
        self._alone(self._capture)(name, function)

    def _tally(self, reports: list) -> dict[str, int]:
        operations = [each for report in reports for each in report.operations]
        kind = self._program.kind
        if not any(each.kind == kind and each.backend for each in operations):
            raise AssertionError(f"no {kind} was offloaded: {operations}")
        return Counter(
            " ".join(
                filter(
                    None, [f"{each.kind}:", each.backend or "declined,", each.tactic, each.reason]
                )
            )
            for each in operations
        )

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
        function, dtype = self._function, self._program.exact_dtype
        if isinstance(function, torch.nn.Module):
            function = copy.deepcopy(function).to(dtype)
        _rewind(function)
        inputs = [x.to(dtype) if x.is_floating_point() else x for x in self._sets[0]]
        with mock.patch.object(F, "scaled_dot_product_attention", attention_by_heads):
            torch.save([x.to(dtype) for x in tree_leaves(function(*inputs))], path)
        del function, inputs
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
