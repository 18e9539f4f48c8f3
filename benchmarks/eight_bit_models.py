"""Whole models with 8-bit activations: torchao's beside Inductor, and a prompt beside our bf16."""

import copy
from collections.abc import Iterator
from functools import partial

import torch
import transformers

import race
from contestant import Contestant, exact_results
from forward import FirstOutput
from programs import Inputs, Program, default_dtype
from serving import Generating
from timing import take_turns
from vllm_contender import Load

_LAYERS, _TOKENS = 3, 2048


def _mistral(kind: str) -> tuple[torch.nn.Module, list[Inputs]]:
    from torchao import quantization as ao

    config = transformers.MistralConfig(num_hidden_layers=_LAYERS, sliding_window=None)
    with default_dtype(torch.bfloat16):
        model = transformers.MistralModel(config).eval()
    fp8 = ao.Float8DynamicActivationFloat8WeightConfig(granularity=ao.PerRow())
    ao.quantize_(model, fp8 if kind == "FP8" else ao.Int8DynamicActivationInt8WeightConfig())
    return FirstOutput(model, use_cache=False), [(torch.randint(config.vocab_size, (1, _TOKENS)),)]


TORCHAO = [
    Program(
        f"Mistral-7B, {_LAYERS} layers, torchao's dynamic {kind}",
        f"1 x {_TOKENS}",
        partial(_mistral, kind),
        (("untuned",), ("torch.compile",)),
        "gemm",
    )
    for kind in ("FP8", "int8")
]


class Quantized(Contestant):
    def save_exact(self, path: str) -> None:
        """The reference has the same weights, and does not round its activations."""
        model = copy.deepcopy(self._function)
        for layer in model.modules():
            if isinstance(layer, torch.nn.Linear):
                layer.weight = torch.nn.Parameter(layer.weight.qdata.float() * layer.weight.scale)
        torch.save(exact_results(model, self._sets[0], torch.float32), path)
        torch.cuda.empty_cache()


def prompt_row(remotes: dict[str, race.Remote]) -> dict:
    """By the wall clock, from `generate` to the first token."""
    load = Load([_TOKENS], [1])
    timers = {name: partial(remote, "seconds", load) for name, remote in remotes.items()}
    return {
        "workload": "Llama-3-8B with fp8-dynamic, the first token",
        "size": f"1 x {_TOKENS}",
        "microseconds": {name: round(1e6 * x) for name, x in take_turns(timers, 3).items()},
    }


def rows() -> Iterator[dict | race.Failure]:
    yield from race.rows(TORCHAO, make=Quantized)
    remotes = {
        name: race.Remote(Generating, "Llama-3-8B", rounding)
        for name, rounding in (("untuned", "fp8-dynamic"), ("our bf16", None))
    }
    for remote in remotes.values():
        remote.answer()
        remote("load", 1 << 30)
    yield prompt_row(remotes)
    for remote in remotes.values():
        remote.stop()
