"""One contender of a CPU suite, in a process that imports only what it needs to run.

So its peak memory is its own, and its threads are idle while another is timed. It answers each line
of its input with one of JSON.
"""

import json
import os
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

PROMPT, NEW_TOKENS, LENGTH = 256, 64, 512
_TURNS, _SECONDS = 7, 0.25
# Each gives what it computed, and its microseconds for each measure.
Turn = Callable[[], tuple[np.ndarray, dict[str, float]]]


def _repeated(call: Callable[[], np.ndarray]) -> Turn:
    def turn() -> tuple[np.ndarray, dict[str, float]]:
        times, end = [], time.perf_counter() + _SECONDS
        while (start := time.perf_counter()) < end:
            result = call()
            times.append(time.perf_counter() - start)
        return result, {"call": 1e6 * statistics.median(times)}

    return turn


def _onnxruntime(path: str, feed: str, threads: int) -> Iterator[Turn]:
    import onnxruntime

    yield
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    session, inputs = onnxruntime.InferenceSession(path, options), dict(np.load(feed))
    yield _repeated(lambda: session.run(None, inputs)[0])


def _library(path: str, feed: str, _threads: int) -> Iterator[Turn]:
    import tvm  # noqa: F401  (`load` would import it later.)

    from relax_blas import load

    yield
    model, inputs = load(path), dict(np.load(feed))
    yield _repeated(lambda: next(iter(model(**inputs).values())))


def _llama_cpp(path: str, prompt: str, threads: int) -> Iterator[Turn]:
    import llama_cpp as llama

    yield
    quiet = llama.llama_log_callback(lambda *_: None)
    llama.llama_log_set(quiet, None)
    model = llama.llama_model_load_from_file(path.encode(), llama.llama_model_default_params())
    options = llama.llama_context_default_params()
    options.n_ctx, options.n_threads, options.n_threads_batch = LENGTH, threads, threads
    context = llama.llama_init_from_model(model, options)
    vocabulary = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))

    def step(ids: list[int]) -> int:
        tokens = (llama.llama_token * len(ids))(*ids)
        if llama.llama_decode(context, llama.llama_batch_get_one(tokens, len(ids))):
            raise RuntimeError("llama.cpp could not decode")
        return np.ctypeslib.as_array(llama.llama_get_logits_ith(context, -1), [vocabulary]).argmax()

    def turn() -> tuple[np.ndarray, dict[str, float]]:
        llama.llama_memory_clear(llama.llama_get_memory(context), False)
        ids, start = np.load(prompt)["ids"].tolist(), time.perf_counter()
        tokens, middle = [step(ids)], time.perf_counter()
        while len(tokens) <= NEW_TOKENS:
            tokens.append(step(tokens[-1:]))
        each = (time.perf_counter() - middle) / NEW_TOKENS
        return np.array(tokens), {"prefill": 1e6 * (middle - start), "decode": 1e6 * each}

    yield turn


def _generator(path: str, prompt: str, _threads: int) -> Iterator[Turn]:
    from relax_blas import TextGenerator
    from relax_blas.generation import paged_runner  # noqa: F401  (It imports TVM.)

    yield
    generator = TextGenerator(path, prefix_caching=False)  # Each turn has the same prompt.

    def turn() -> tuple[np.ndarray, dict[str, float]]:
        ids = np.load(prompt)["ids"].tolist()
        tokens = [token for _, token in generator.tokens([ids], NEW_TOKENS + 1)]
        own = generator.statistics
        times = {"prefill": 1e6 * own.prefill_seconds, "decode": 1e6 / own.tokens_per_second}
        return np.array(tokens), times

    yield turn


# Each yields once it has made its imports, and then gives its turn.
_KINDS = {
    "onnxruntime": _onnxruntime,
    "library": _library,
    "llama.cpp": _llama_cpp,
    "generator": _generator,
}


def _mebibytes(field: str) -> int:
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) >> 10


def _serve(kind: str, path: str, inputs: str, threads: str) -> None:
    sys.modules["torch"] = None  # TVM would import it if it is installed.
    stages = _KINDS[kind](path, inputs, int(threads))
    next(stages)
    imported = _mebibytes("VmRSS")
    turn = next(stages)
    for _ in sys.stdin:
        result, times = turn()
        facts = {"peak_mib": _mebibytes("VmHWM"), "imports_mib": imported}
        print(json.dumps([result.ravel()[: 1 << 16].tolist(), times, facts]), flush=True)


@contextmanager
def _started(kind: str, path: Path, inputs: Path, threads: int) -> Iterator[Callable[[], list]]:
    command = [sys.executable, __file__, kind, path, inputs, str(threads)]
    # How a peer's threads wait is left to the peer.
    env = {name: value for name, value in os.environ.items() if not name.startswith("OMP_")}
    env |= {"TVM_NUM_THREADS": str(threads), "TVM_USE_RUNTIME_LIB": "1"}
    with subprocess.Popen(command, stdin=-1, stdout=-1, env=env, text=True) as process:

        def ask() -> list:
            time.sleep(0.1)  # The threads of the last one stop spinning.
            print(file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        yield ask


def race(
    ours: tuple[str, Path], peer: tuple[str, Path], inputs: Path, threads: int, turns: int = _TURNS
) -> dict[str, dict]:
    """For "untuned" and for the peer: its result, the median of each measure, and its memory."""
    with _started(*ours, inputs, threads) as first, _started(*peer, inputs, threads) as second:
        answers = [(first(), second()) for _ in range(turns + 1)][1:]
    return {
        name: {
            "result": np.array(own[-1][0]),
            **{key: statistics.median(each[1][key] for each in own) for key in own[0][1]},
            **own[-1][2],
        }
        for name, own in zip(("untuned", peer[0]), zip(*answers, strict=True), strict=True)
    }


def row_of(workload: str, threads: int, measured: dict[str, dict], measure: str) -> dict:
    facts = {"microseconds": measure, "peak_mib": "peak_mib", "imports_mib": "imports_mib"}
    by_contender = {
        fact: {name: round(own[key], 1) for name, own in measured.items()}
        for fact, key in facts.items()
    }
    return {"workload": workload, "size": threads, **by_contender}


def thread_counts() -> list[int]:
    return sorted({1, len(os.sched_getaffinity(0))})


if __name__ == "__main__":
    _serve(*sys.argv[1:])
