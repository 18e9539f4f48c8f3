"""What `--quantize` costs in quality: the perplexity of a published model, as we compile it."""

from collections.abc import Iterator
from pathlib import Path

import torch
import tvm

import relax_blas
from forward import FirstOutput
from overheads import measure_row
from relax_blas.generation import ROUNDINGS
from relax_blas.generation.checkpoint_files import locate
from relax_blas.generation.checkpoints import load_model, load_tokenizer
from relax_blas.generation.quantized.activations import quantize_activations

_MODEL, _TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", 1024
_TEXT = Path(__file__).parents[1] / "LICENSE"


def perplexity_rows() -> Iterator[dict]:
    folder, target = locate(_MODEL), tvm.target.Target.from_device(tvm.cpu())
    text = " ".join(_TEXT.read_text("utf-8").split())
    ids = torch.tensor([load_tokenizer(folder).encode(text)[:_TOKENS]])
    for kind in None, *ROUNDINGS:
        model = FirstOutput(load_model(folder, None, kind), use_cache=False)
        quantize_activations(model, target)
        built = tvm.compile(relax_blas.from_torch(model, (ids,)), target, relax_pipeline="blas")
        main = tvm.relax.VirtualMachine(built, tvm.cpu())["main"]
        logits = torch.from_dlpack(main(tvm.runtime.tensor(ids.numpy())))[0, :-1]
        loss = torch.nn.functional.cross_entropy(logits.double(), ids[0, 1:])
        yield measure_row(f"SmolLM2-135M-Instruct, {kind or 'bf16'}", loss.exp().item(), "")
