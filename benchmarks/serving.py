"""What a user waits for by the wall clock: a token, a call from Python, and the first call."""

import os
import tempfile
import time
import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from statistics import median

import tokenizers
import torch
import transformers

import race
from forward import FORWARD, LLAMA_1B
from overheads import measure_row
from relax_blas import TextGenerator
from relax_blas.generation.compiling import compile_model
from relax_blas.generation.quantized.rounding import quantize_model
from relax_blas.host.devices import best_target
from timing import take_turns, timed

_LLAMA_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
LANGUAGE_MODELS = {
    "Llama-3.2-1B": LLAMA_1B,
    "Llama-3-8B": LLAMA_1B | _LLAMA_8B | {"tie_word_embeddings": False},
}
GENERATED = [("Llama-3.2-1B", None), ("Llama-3-8B", None), ("Llama-3-8B", "int4")]
_PROMPT, _NEW_TOKENS, _SLOTS = 128, 256, 4096


@torch.library.impl("relax_blas::dequantize", "default")
def _widened(codes, scale, zero, origin: int, _, code: str, block: list[int], dtype):
    """Lets torch run a model that was rounded to int4, for the reference."""
    values = torch.stack([codes & 15, codes >> 4], -1).view(len(codes), -1, block[1]).float()
    values -= origin if zero is None else zero[..., None]
    return (values * scale[..., None]).flatten(1).to(dtype)


class Generating:
    """A model's shapes with random weights, compiled as the command does. No token ends a text."""

    def __init__(self, name: str, rounding: str | None) -> None:
        config = transformers.LlamaConfig(**LANGUAGE_MODELS[name], eos_token_id=None)
        with torch.device("cuda"):
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        if rounding:
            quantize_model(model, rounding)
        self._name, words = (
            f"{name} in {rounding or 'bf16'}",
            {f"w{i}": i for i in range(config.vocab_size)},
        )
        # A step reads one row of an embedding that is not also the last layer.
        unread = 0 if config.tie_word_embeddings else model.get_input_embeddings().weight.nbytes
        self._bytes = sum(x.nbytes for x in (*model.parameters(), *model.buffers())) - unread
        self._prompt = torch.randint(config.vocab_size, (_PROMPT,)).tolist()
        with torch.no_grad():
            logits = model.eval()(torch.tensor([self._prompt], device="cuda")).logits[0, -1].float()
        vocabulary = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "w0"))
        tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=vocabulary)
        with tempfile.TemporaryDirectory() as folder:
            compile_model(model.cpu(), tokenizer, Path(folder), _SLOTS, best_target())
            torch.cuda.empty_cache()
            self._generator = TextGenerator(folder)
        ((_, first),) = self._generator.tokens([self._prompt], 1)
        if not logits[first] >= logits.max() - 0.3 * logits.std():
            raise AssertionError(f"{name} gives a token that torch finds unlikely")

    def rows(self) -> list[dict]:
        def rate() -> float:
            self._generator.generate([self._prompt], _NEW_TOKENS)
            return self._generator.statistics.tokens_per_second

        tokens = median(rate() for _ in range(3))
        return [
            measure_row(f"{self._name}, batch 1", tokens, "tokens/s"),
            measure_row(f"{self._name}, its weights read at", tokens * self._bytes / 1e12, "TB/s"),
        ]


class Calling:
    """BERT-base at 1 x 128 through one backend, with all the caches on disk under `folder`."""

    def __init__(self, backend: str, folder: str) -> None:
        for name in ("RELAX_BLAS_CACHE", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"):
            os.environ[name] = os.path.join(folder, name)
        warnings.filterwarnings("error", "relax_blas leaves")
        torch.set_grad_enabled(False)
        torch.manual_seed(0)
        with torch.device("cuda"):
            self._model, (self._inputs,) = FORWARD[0].make()
        self._expected, self._backend, self._compiled = self._model(*self._inputs), backend, {}

    def first_seconds(self, mode: str) -> float:
        options = {"backend": self._backend, "mode": None if mode == "default" else mode}
        fast = self._compiled[mode] = torch.compile(self._model, fullgraph=True, **options)
        _, seconds = timed(lambda: fast(*self._inputs).sum().item())
        for _ in range(5):
            torch.testing.assert_close(fast(*self._inputs), self._expected, rtol=0, atol=0.25)
        return seconds

    def microseconds(self, mode: str) -> float:
        """Each call is waited for, as by a server that returns its result."""
        fast, start = self._compiled[mode], time.perf_counter()
        for _ in range(50):
            fast(*self._inputs)
            torch.cuda.synchronize()
        return (time.perf_counter() - start) / 50 * 1e6


def generation_rows() -> Iterator[dict]:
    remotes = [race.Remote(Generating, *each) for each in GENERATED]
    for remote in remotes:
        remote.answer()
    for remote in remotes:
        yield from remote("rows")
        remote.stop()


def host_rows() -> Iterator[dict]:
    def at_once(remotes: dict[str, race.Remote], mode: str) -> dict[str, float]:
        for remote in remotes.values():
            remote.ask("first_seconds", mode)
        return {backend: remote.answer() for backend, remote in remotes.items()}

    with tempfile.TemporaryDirectory() as folder:
        remotes = {}
        for state in ("cold", "warm"):
            for remote in remotes.values():
                remote.stop()
            remotes = {
                x: race.Remote(Calling, x, f"{folder}/{x}") for x in ("relax_blas", "inductor")
            }
            for remote in remotes.values():
                remote.answer()
            for backend, seconds in at_once(remotes, "default").items():
                yield measure_row(
                    f"BERT-base 1 x 128, first call, {state}, {backend}", seconds, "s"
                )
        at_once(remotes, "reduce-overhead")
        for mode in ("default", "reduce-overhead"):
            timers = {x: partial(remote, "microseconds", mode) for x, remote in remotes.items()}
            for backend, wall in take_turns(timers, 9).items():
                yield measure_row(f"BERT-base 1 x 128, a call, {mode}, {backend}", wall, "µs")
        for remote in remotes.values():
            remote.stop()
