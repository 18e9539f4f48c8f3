"""SmolLM2-135M on the CPU, beside a native build of llama.cpp."""

import json
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
from huggingface_hub import snapshot_download
from safetensors.torch import load_file
from tokenizers import Tokenizer

from cpu_contender import LENGTH, PROMPT, race, row_of, thread_counts
from onnx_files import kept
from relax_blas.generation.compiling import compile_checkpoint

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Our `--quantize`, and llama.cpp's format of as many bits.
_FORMATS = {"bf16": (None, "F16"), "int8": ("int8", "Q8_0"), "int4": ("int4", "Q4_0")}


def _write_gguf(checkpoint: Path, path: Path) -> None:
    import gguf

    config = json.loads((checkpoint / "config.json").read_bytes())
    heads = {"q": config["num_attention_heads"], "k": config["num_key_value_heads"]}
    file = gguf.GGUFWriter(path, "llama")
    file.add_context_length(config["max_position_embeddings"])
    file.add_embedding_length(config["hidden_size"])
    file.add_feed_forward_length(config["intermediate_size"])
    file.add_block_count(config["num_hidden_layers"])
    file.add_head_count(heads["q"])
    file.add_head_count_kv(heads["k"])
    file.add_layer_norm_rms_eps(config["rms_norm_eps"])
    file.add_rope_freq_base(config["rope_theta"])
    file.add_vocab_size(config["vocab_size"])
    file.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, weight in load_file(checkpoint / "model.safetensors").items():
        if count := next((n for own, n in heads.items() if f".{own}_proj." in name), None):
            # llama.cpp rotates neighbours, where transformers rotates the two halves of a head.
            weight = weight.unflatten(0, (count, 2, -1)).transpose(1, 2).flatten(0, 2)
        stored = weight.half() if weight.ndim > 1 else weight.float()
        file.add_tensor(names.get_name(name, [".weight"]), stored.numpy())
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_tensors_to_file()
    file.close()


def _quantize(source: Path, kind: str, path: Path) -> None:
    import llama_cpp as llama

    options = llama.llama_model_quantize_default_params()
    options.ftype = getattr(llama, f"LLAMA_FTYPE_MOSTLY_{kind}")
    if llama.llama_model_quantize(bytes(source), bytes(path), options):
        raise RuntimeError(f"llama.cpp could not quantize to {kind}")


def rows() -> Iterator[dict]:
    checkpoint = Path(snapshot_download(_MODEL, allow_patterns=["*.json", "*.safetensors"]))
    source = kept("smollm2-F16.gguf", partial(_write_gguf, checkpoint))
    text = (Path(__file__).parents[1] / "LICENSE").read_text(encoding="utf-8")
    ids = Tokenizer.from_file(str(checkpoint / "tokenizer.json")).encode(text).ids
    with tempfile.TemporaryDirectory() as folder:
        np.savez(prompt := Path(folder) / "prompt.npz", ids=ids[-2 * PROMPT : -PROMPT])
        for name, (quantize, kind) in _FORMATS.items():
            compile_checkpoint(
                str(checkpoint), ours := Path(folder) / name, LENGTH, quantize=quantize
            )
            theirs = kept(f"smollm2-{kind}.gguf", partial(_quantize, source, kind))
            for threads in thread_counts():
                measured = race(("generator", ours), ("llama.cpp", theirs), prompt, threads, 3)
                first, second = (each["result"] for each in measured.values())
                if not quantize and (first[:4] != second[:4]).any():
                    raise AssertionError(f"our tokens are {first}, and llama.cpp's {second}")
                yield row_of(f"Prefill of {PROMPT}, {name}", threads, measured, "prefill")
                yield row_of(f"A decoding step, {name}", threads, measured, "decode")
