"""The loads of the generation table, and vLLM as a contender in a process of its own.

vLLM pins another tvm-ffi, so this file imports nothing of the project. `$PYTHON_OF_VLLM` is the
command that starts its interpreter. It answers each line of its input with one of JSON.
"""

import json
import os
import random
import shlex
import subprocess
import sys
import time
from collections.abc import Callable
from typing import NamedTuple

MAX_LENGTH = 4096
_MOST_TURNS, _SECONDS_OF_TURNS = 5, 1.0


class Load(NamedTuple):
    """The length of each prompt and of each reply."""

    prompts: list[int]
    replies: list[int]
    temperature: float = 0.0
    top_p: float = 1.0

    def ids(self) -> list[list[int]]:
        rng = random.Random(0)
        return [rng.choices(range(1000, 10_000), k=length) for length in self.prompts]


_MIXED, _MIXED_REPLIES = (random.Random(seed).choices(range(100, 1025), k=256) for seed in (0, 1))
LOADS = {
    "1 of 128, 200 new": Load([128], [200]),
    "1 of 2048, 50 new": Load([2048], [50]),
    "The first token after 2048": Load([2048], [1]),
    "16 of 128, 100 new": Load([128] * 16, [100] * 16),
    "64 of 128, 100 new": Load([128] * 64, [100] * 64),
    "64 of 128, 100 new, temperature 0.7, top-p 0.9": Load([128] * 64, [100] * 64, 0.7, 0.9),
    "1 of 3000 and 31 of 30, 32 new": Load([3000] + [30] * 31, [32] * 32),
    "256 of 100 to 1024, 256 new": Load(_MIXED, [256] * 256),
    "256 of 100 to 1024, 100 to 1024 new, temperature 0.6": Load(_MIXED, _MIXED_REPLIES, 0.6),
}


def seconds_of(load: Load, generate: Callable[[list[list[int]], list[int]], list[int]]) -> float:
    """The least of a few turns by the wall clock. `generate` takes and gives lengths."""
    prompts, times = load.ids(), []
    # vLLM compiles a sampling kernel when it is first needed.
    generate([ids[:8] for ids in prompts], [3] * len(prompts))
    while len(times) < _MOST_TURNS and sum(times) < _SECONDS_OF_TURNS:
        start = time.perf_counter()
        lengths = generate(prompts, load.replies)
        times.append(time.perf_counter() - start)
        if lengths != load.replies:
            raise AssertionError(f"the replies have {lengths} tokens, not {load.replies}")
    return min(times)


def python_of_vllm() -> list[str]:
    return shlex.split(os.environ.get("PYTHON_OF_VLLM", sys.executable))


class Vllm:
    """With its defaults and its random weights, but without prefix caching.

    `folder` has a config.json. With `is_fp8` it quantizes weights and activations.
    """

    def __init__(self, folder: str, is_fp8: bool, cache_bytes: int) -> None:
        command = [*python_of_vllm(), __file__, folder, "fp8" * is_fp8, str(cache_bytes)]
        self._process = subprocess.Popen(command, stdin=-1, stdout=-1, text=True)

    def answer(self) -> float | None:
        """Its first answer says that it has started."""
        if not (line := self._process.stdout.readline()):
            raise RuntimeError("vLLM has ended")
        return json.loads(line)

    def __call__(self, _method: str, load: Load) -> float:
        print(json.dumps(load), file=self._process.stdin, flush=True)
        return self.answer()

    def stop(self) -> None:
        self._process.communicate()


def _serve(folder: str, quantization: str, cache_bytes: str) -> None:
    # vLLM and its children log to stdout.
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    from vllm import LLM, SamplingParams

    engine = LLM(
        folder,
        load_format="dummy",
        skip_tokenizer_init=True,
        max_model_len=MAX_LENGTH,
        quantization=quantization or None,
        enable_prefix_caching=False,
        kv_cache_memory_bytes=int(cache_bytes),
        # With a fixed cache this only sets how much must be free at the start.
        gpu_memory_utilization=0.1,
    )

    def seconds(load: Load) -> float:
        own = {"temperature": load.temperature, "top_p": load.top_p, "detokenize": False}

        def generate(prompts: list[list[int]], lengths: list[int]) -> list[int]:
            settings = [SamplingParams(max_tokens=n, ignore_eos=True, **own) for n in lengths]
            given = [{"prompt_token_ids": ids} for ids in prompts]
            results = engine.generate(given, settings, use_tqdm=False)
            return [len(each.outputs[0].token_ids) for each in results]

        return seconds_of(load, generate)

    print("null", file=answers)
    for line in sys.stdin:
        print(seconds(Load(*json.loads(line))), file=answers)


if __name__ == "__main__":
    _serve(*sys.argv[1:])
