"""Counts the operations that a Llama layer launches on each architecture. It needs no GPU."""

from collections import Counter

import torch
import transformers
import tvm

import relax_blas
from relax_blas.generation.folder import Manifest
from relax_blas.generation.quantized.rounding import quantize_model
from relax_blas.generation.tracing import trace

_ARCHITECTURES = ("sm_90", "sm_80", "sm_89", "sm_120")


def _module(layers: int, quantize: str | None) -> tvm.IRModule:
    config = transformers.LlamaConfig(
        vocab_size=512,
        hidden_size=1024,
        intermediate_size=2048,
        num_hidden_layers=layers,
        num_attention_heads=8,
        num_key_value_heads=2,
    )
    model = transformers.LlamaForCausalLM(config).eval().to(torch.bfloat16)
    if quantize:
        quantize_model(model, quantize)
    return trace(model, Manifest("cuda", 2048, 0, [], [], None, {}, {}), None)[0]


def _counts(mod: tvm.IRModule, architecture: str) -> Counter[str]:
    operations = relax_blas.explain(mod, {"kind": "cuda", "arch": architecture}).operations
    return Counter(each.function for each in operations if not each.reason)


def rows() -> list[dict]:
    """What a second layer adds to each function of the model."""
    found = []
    for quantize in None, "int4":
        one, two = (_module(layers, quantize) for layers in (1, 2))
        added = {name: _counts(two, name) - _counts(one, name) for name in _ARCHITECTURES}
        for function in added["sm_90"]:
            launches = {name: counts[function] for name, counts in added.items()}
            workload = f"Llama layer, {quantize or 'bf16'}"
            found.append({"workload": workload, "size": function, "launches": launches})
    return found


if __name__ == "__main__":
    print(*rows(), sep="\n")
