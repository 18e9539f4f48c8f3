"""What a user waits for by the wall clock: a token, a call from Python, and the first call."""

import gc
import os
import tempfile
import time
import warnings
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median

import tokenizers
import torch
import transformers

import race
from forward import FORWARD, LLAMA_1B
from hybrids import QWEN3_5_2B
from overheads import measure_row
from relax_blas import TextGenerator
from relax_blas.generation.compiling import compile_model
from relax_blas.generation.quantized.rounding import quantize_model
from relax_blas.generation.scheduler import Scheduler
from relax_blas.host.devices import best_target
from timing import take_turns, timed
from vllm_contender import LOADS, MAX_LENGTH, Load, Vllm, seconds_of

_LLAMA_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
_QWEN3 = {"hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 28, "head_dim": 128}
_QWEN3 |= {"vocab_size": 151936, "num_attention_heads": 16, "num_key_value_heads": 8}
LANGUAGE_MODELS = {
    "Qwen3-0.6B": ("qwen3", _QWEN3 | {"tie_word_embeddings": True}),
    "Qwen3.5-2B": ("qwen3_5_text", QWEN3_5_2B),
    "Llama-3.2-1B": ("llama", LLAMA_1B),
    "Llama-3-8B": ("llama", LLAMA_1B | _LLAMA_8B | {"tie_word_embeddings": False}),
}
GENERATED = [("Llama-3.2-1B", None), ("Llama-3-8B", None), ("Llama-3-8B", "int4")]
GENERATED += [("Qwen3.5-2B", None)]
BESIDE_VLLM = [("Qwen3-0.6B", None), ("Llama-3-8B", None), ("Llama-3-8B", "fp8-dynamic")]
_PROMPT, _NEW_TOKENS, _DEVICE = 128, 256, "cuda"
# Both contenders then fit on one H100. The loads of 256 requests outgrow it with Llama-3-8B.
CACHE_BYTES = 22 << 30
_CHAT_TOKENS, _TURN_TOKENS = 2000, 40


@torch.library.impl("relax_blas::dequantize", "default")
def _widened(codes, scale, zero, origin: int, _, code: str, block: list[int], dtype):
    """Lets torch run a model that was rounded to int4, for the reference."""
    values = torch.stack([codes & 15, codes >> 4], -1).view(len(codes), -1, block[1]).float()
    values -= origin if zero is None else zero[..., None]
    return (values * scale[..., None]).flatten(1).to(dtype)


def config_of(name: str) -> transformers.PreTrainedConfig:
    family, settings = LANGUAGE_MODELS[name]
    config = transformers.AutoConfig.for_model(
        family, **settings, eos_token_id=None, dtype="bfloat16"
    )
    config.architectures = [transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].__name__]
    return config


class Generating:
    """A model's shapes with random weights, compiled as the command does. No token ends a text."""

    def __init__(self, name: str, rounding: str | None) -> None:
        config, self._rounding = config_of(name), rounding
        # With the usual 0.02, 32 random layers amplify FP8's rounding until torch's own emulation
        # picks other tokens, and no check could tell right from wrong.
        if rounding == "fp8-dynamic":
            config.initializer_range = 0.01
        with torch.device(_DEVICE):
            model = transformers.AutoModelForCausalLM.from_config(config).eval()
        self._name, self._prompt = f"{name} in {rounding or 'bf16'}", Load([_PROMPT], []).ids()[0]
        # The reference has 4-bit weights too, since they change the logits beyond recognition.
        if rounding == "int4":
            quantize_model(model, rounding)
        with torch.no_grad():
            ids = torch.tensor([self._prompt + [7] * 7], device=_DEVICE)
            self._logits = model(ids, logits_to_keep=8).logits[0].float().cpu()
        if rounding not in (None, "int4"):
            quantize_model(model, rounding)
        # A step reads one row of an embedding that is not also the last layer.
        unread = 0 if config.tie_word_embeddings else model.get_input_embeddings().weight.nbytes
        self._bytes = sum(x.nbytes for x in (*model.parameters(), *model.buffers())) - unread
        words = {f"w{i}": i for i in range(config.vocab_size)}
        vocabulary = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "w0"))
        tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=vocabulary)
        model.cpu(), torch.cuda.empty_cache()
        self.folder = tempfile.TemporaryDirectory()
        compile_model(model, tokenizer, Path(self.folder.name), MAX_LENGTH, best_target())
        # The objects that compiling has left would make each full collection take a second.
        del model
        gc.collect(), gc.freeze()

    def load(self, cache_bytes: int = CACHE_BYTES) -> None:
        """Loads the model and checks its tokens."""
        with self.folder as folder:
            self.generator = TextGenerator(folder, cache_bytes=cache_bytes, prefix_caching=False)
        logits, rounding = self._logits, self._rounding
        # The bias forces the tokens that torch was given, and leaves the log-probabilities alone.
        (reply,) = self.generator.generate([self._prompt], 8, logit_bias={7: 1e4}, logprobs=1)
        likeliest = logits[range(8), [next(iter(each)) for each in reply.top_logprobs]]
        # Among 100,000 random logits the largest is 4 deviations above the mean.
        slack = 1.0 if rounding == "fp8-dynamic" else 0.3
        if not (likeliest >= logits.amax(1) - slack * logits.std()).all():
            raise AssertionError(f"{self._name} gives a token that torch finds unlikely")

    def allocate_cache(self) -> None:
        """As vLLM does when it starts."""
        runner = self.generator._engine.runner
        with runner.on_device():
            runner.reserve([group.pages for group in runner.limits.groups], 0)

    def seconds(self, load: Load) -> float:
        def generate(prompts: list[list[int]], lengths: list[int]) -> list[int]:
            settings = {"temperature": load.temperature, "top_p": load.top_p}
            replies = self.generator.generate(prompts, lengths, **settings)
            return [len(reply.tokens) for reply in replies]

        return seconds_of(load, generate)

    def rows(self) -> list[dict]:
        def rate() -> float:
            self.generator.generate([self._prompt], _NEW_TOKENS)
            return self.generator.statistics.tokens_per_second

        tokens = median(rate() for _ in range(3))
        rows = [
            measure_row(f"{self._name}, batch 1", tokens, "tokens/s"),
            measure_row(f"{self._name}, its weights read at", tokens * self._bytes / 1e12, "TB/s"),
        ]
        if self.generator._manifest.states:  # Such a model reuses no prefix.
            return rows
        fresh, third = map(median, zip(*self._chats(), strict=True))
        chat = f"{self._name}, the first token after a chat of {_CHAT_TOKENS}"
        return [
            *rows,
            measure_row(f"{chat}, as a fresh prompt", 1e3 * fresh, "ms"),
            measure_row(f"{chat}, in its third turn", 1e3 * third, "ms"),
        ]

    def _chats(self) -> Iterator[tuple[float, float]]:
        engine, generator = self.generator._engine, self.generator
        own = engine.scheduler
        engine.scheduler = Scheduler(replace(own.limits, prefix_caching=True))
        for index in range(7):
            ids = [index, *Load([_CHAT_TOKENS], []).ids()[0]][: _CHAT_TOKENS - 4 * _TURN_TOKENS]
            for _ in range(2):
                ids += generator.generate([ids], _TURN_TOKENS)[0].tokens + ids[-_TURN_TOKENS:]
            prompts = [[100 + index, *ids[1:]], ids]
            yield tuple(timed(generator.generate, [each], 1)[1] for each in prompts)
        engine.scheduler = own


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


def row_beside_vllm(name: str, rounding: str | None, workload: str, seconds: dict) -> dict:
    """Its size is the number of new tokens."""
    return {
        "workload": f"{name} in {rounding or 'bf16'}, {workload}",
        "size": sum(LOADS[workload].replies),
        "microseconds": {contender: round(1e6 * each) for contender, each in seconds.items()},
    }


def rows() -> Iterator[dict]:
    """Whole calls by the wall clock, prefill included, beside vLLM."""
    for name, rounding in BESIDE_VLLM:
        with tempfile.TemporaryDirectory() as folder, ExitStack() as stops:
            config_of(name).save_pretrained(folder)
            contenders = {
                "untuned": race.Remote(Generating, name, rounding),
                "vLLM": Vllm(folder, bool(rounding), CACHE_BYTES),
            }
            for each in contenders.values():
                stops.callback(each.stop)
            for each in contenders.values():
                each.answer()
            contenders["untuned"]("load")
            contenders["untuned"]("allocate_cache")
            for workload, load in LOADS.items():
                seconds = {key: each("seconds", load) for key, each in contenders.items()}
                yield row_beside_vllm(name, rounding, workload, seconds)


def generation_rows() -> Iterator[dict]:
    remotes = [race.Remote(Generating, *each) for each in GENERATED]
    for remote in remotes:
        remote.answer()
    for remote in remotes:
        remote("load")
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
