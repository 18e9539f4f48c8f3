"""Traces a `transformers` causal model as `step`, on packed tokens and a paged KV cache."""

import logging
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import tvm
from torch._subclasses.fake_tensor import FakeTensorMode
from tvm import relax

from ..descriptions.attention import head_multiple
from ..descriptions.paged_attention import FP8_CACHE, PAGE_SIZE
from ..frontends.errors import ModelError, as_model_error
from ..frontends.torch.aten.translator import dtype_name
from ..frontends.torch.importer import exported, import_programs
from ..matching.graph import UPPER_BOUNDS
from ..tir.sampling import MOST_SAMPLED_TOKENS, sampling_kernel
from . import KV_DTYPES
from .device_sampler import ROW_WORDS
from .dynamic_tracing import export_dynamic
from .folder import MAX_SEQUENCES, SHORT_STEP, Manifest, StepShape, step_inputs
from .independence import check_independence
from .packed_layers import Packing, call_packed, packed_layers
from .positions import fixed_frequencies, rope_switch
from .repeats import Repeats, expand_repeats
from .static_tracing import export_static

# All differ, so that torch sees no two as one.
_EXAMPLE = StepShape(tokens=11, sequences=3, width=2)
_EXAMPLE_ROWS = 5


class _PackedStep(torch.nn.Module):
    """Returns the logits of the tokens `logit_rows`. It takes `step_inputs`, then the caches.

    A negative id, -1 - i, stands for `sampled[i]`. `offsets` is `positions` less an arange.
    The paged operator describes the other inputs.
    """

    def __init__(self, model: Any, manifest: Manifest, head_multiple: int) -> None:
        super().__init__()
        self.model, self.manifest, self.repeats = model, manifest, Repeats(model)
        self.packing = partial(Packing, manifest.max_length, head_multiple)
        # For each layer, the index of its keys among the caches.
        self.places: list[int] = []

    def forward(self, inputs: list[Any], sampled: torch.Tensor, caches: list[Any]) -> torch.Tensor:
        manifest = self.manifest
        groups = [manifest.distinct_windows.index(manifest.windows[i]) for i in self.places]
        pages = [(caches[i], caches[i + 1], n) for i, n in zip(self.places, groups, strict=True)]
        named = dict(zip(step_inputs(manifest, _EXAMPLE), inputs, strict=True))
        pools = caches[len(manifest.caches) :]
        with self.repeats.skipping():
            return self.run(self.packing(named, pages, pools), sampled)

    def run(self, packing: Packing, sampled: torch.Tensor) -> torch.Tensor:
        ids, rows = packing.inputs["ids"], packing.inputs["logit_rows"].long()
        ids = torch.where(ids < 0, sampled[(-1 - ids).clamp(min=0).long()], ids).long()
        return call_packed(self.model, packing, ids, rows)


def _head_multiple(device: str, kv_dtype: str | None) -> int:
    cached = FP8_CACHE if kv_dtype == "fp8" else "float16"
    return head_multiple(cached) if device == "cuda" else 1


def _export_packed(
    model: Any, manifest: Manifest, kv_dtype: str | None
) -> tuple[Any, Manifest, str]:
    """The program, its manifest, and the dtype of its logits."""

    def integers(*shape: int) -> torch.Tensor:
        return torch.zeros(shape, dtype=torch.int32, device=model.device)

    step = _PackedStep(model, manifest, _head_multiple(manifest.device, kv_dtype))
    sampled = integers(MAX_SEQUENCES)
    # A run on fake tensors tells what the layers keep.
    with torch.no_grad(), FakeTensorMode(allow_non_fake_inputs=True):
        shapes = step_inputs(replace(manifest, windows=[None]), _EXAMPLE)
        packing = step.packing({k: integers(*x) for k, x in shapes.items()})
        with step.repeats.recording(packing):
            logits = step.run(packing, sampled)
    if not ((layers := packing.layers) or packing.states):
        raise ModelError("its attention does not go through transformers' AttentionInterface")
    windows = list(dict.fromkeys(layer.window for layer in layers))
    order = sorted(range(len(layers)), key=lambda index: windows.index(layers[index].window))
    kept = [(layers[i], dim) for i in order for dim in (layers[i].key_dim, layers[i].value_dim)]
    step.places = [2 * order.index(index) for index in range(len(layers))]
    step.manifest = manifest = replace(
        manifest,
        vocabulary=logits.shape[1],
        caches=[(KV_DTYPES.get(kv_dtype or "", x.dtype), x.heads, dim) for x, dim in kept],
        windows=[layer.window for layer, _ in kept],
        states=packing.states,
        page_size=PAGE_SIZE,
    )

    rows = [(dtype, [heads, PAGE_SIZE, dim]) for dtype, heads, dim in manifest.caches]
    caches = [
        torch.empty(_EXAMPLE_ROWS, *shape, dtype=getattr(torch, dtype), device=model.device)
        for dtype, shape in (*rows, *manifest.states)
    ]
    examples = [integers(*shape) for shape in step_inputs(manifest, _EXAMPLE).values()]
    dims = step_inputs(manifest, StepShape(*map(torch.export.Dim, StepShape._fields)))
    pages = {window: torch.export.Dim(f"pages_{i}") for i, window in enumerate(windows)}
    seats = torch.export.Dim("seats")
    dynamic = (
        [dict(enumerate(shape)) for shape in dims.values()],
        None,
        [{0: pages[window]} for window in manifest.windows] + [{0: seats}] * len(manifest.states),
    )
    program = exported(step, (examples, sampled, caches), dynamic)
    expand_repeats(program.graph)
    nodes = {node.name: node for node in program.graph.find_nodes(op="placeholder")}
    given = {k: nodes[x] for k, x in zip(dims, program.graph_signature.user_inputs, strict=False)}
    check_independence(program.graph, given)
    return program, manifest, dtype_name(logits.dtype)


def _prepare_experts(model: Any) -> None:
    """Makes experts' weights K-major, and picks the implementation that traces in every dtype."""
    for module in model.modules():
        for weight in module.parameters(recurse=False):
            if weight.ndim == 3 and getattr(module, "is_transposed", False):
                weight.data = weight.data.mT.contiguous().mT
    model.config.get_text_config()._experts_implementation = "batched_mm"


def trace(
    model: Any, manifest: Manifest, weights_file: Path | None, kv_dtype: str | None = None
) -> tuple[tvm.IRModule, Manifest]:
    """The module, and `manifest` with all that describes the module's functions."""
    _prepare_experts(model)
    # It would print a traceback for each error that is reported here in one line.
    logger = logging.getLogger("torch._subclasses.fake_tensor")
    was_disabled, logger.disabled = logger.disabled, True
    try:
        return _traced(model, manifest, weights_file, kv_dtype)
    except ModelError as error:
        kind = model.config.model_type
        raise ModelError(f"the model type {kind} is not supported: {error}") from error
    finally:
        logger.disabled = was_disabled


def _traced(
    model: Any, manifest: Manifest, weights_file: Path | None, kv_dtype: str | None
) -> tuple[tvm.IRModule, Manifest]:
    length = manifest.max_length
    manifest = replace(manifest, rope_switch=rope_switch(model, length))
    try:
        with (
            as_model_error("it fails on packed tokens"),
            fixed_frequencies(model, length),
            packed_layers(model),
        ):
            program, manifest, dtype = _export_packed(model, manifest, kv_dtype)
    except ModelError as error:
        if kv_dtype or manifest.rope_switch:
            wanted = "kv_dtype" if kv_dtype else f"a --max-length above {manifest.rope_switch}"
            raise ModelError(f"{wanted} needs a paged cache, but {error}") from error
        return _traced_unpacked(model, manifest, weights_file, error)
    programs = {"step": program}
    if manifest.device == "cuda" and manifest.states:
        # With one token for each sequence, a recurrence is a single kernel.
        programs["short_step"] = program
    mod = import_programs(programs, True, weights_file, {"short_step": {"tokens": "sequences"}})
    mod["step"] = mod["step"].with_attr(UPPER_BOUNDS, {"sequences": MAX_SEQUENCES})
    if manifest.device != "cuda":
        return mod, replace(manifest, functions=["step"])
    if manifest.vocabulary > MOST_SAMPLED_TOKENS:
        raise ModelError(f"its vocabulary has more than {MOST_SAMPLED_TOKENS} tokens")
    # The backend for a GEMM is chosen once for each function, and a few rows favor another.
    short = mod["short_step"] if manifest.states else relax.utils.copy_with_new_vars(mod["step"])
    bounds = {"tokens": SHORT_STEP, "sequences": SHORT_STEP}
    mod["short_step"] = short.with_attrs({UPPER_BOUNDS: bounds, "global_symbol": "short_step"})
    mod["sample"] = sampling_kernel("sample", manifest.vocabulary, dtype, ROW_WORDS)
    return mod, replace(manifest, functions=["step", "short_step"])


def _traced_unpacked(
    model: Any, manifest: Manifest, weights_file: Path | None, why: ModelError
) -> tuple[tvm.IRModule, Manifest]:
    """A static cache is preferred, as its steps are CUDA graphs and copy nothing."""
    reasons = [str(why)]
    for kind, traced in ("static", _traced_static), ("dynamic", _traced_dynamic):
        try:
            with (
                as_model_error(f"it fails with a {kind} cache"),
                fixed_frequencies(model, manifest.max_length),
            ):
                result = traced(model, manifest, weights_file)
        except ModelError as error:
            reasons.append(str(error))
            continue
        logging.getLogger("relax_blas").warning(
            "This %s model will run one sequence at a time, since %s", model.config.model_type, why
        )
        return result
    raise ModelError("; and ".join(reasons)) from why


def _traced_static(
    model: Any, manifest: Manifest, weights_file: Path | None
) -> tuple[tvm.IRModule, Manifest]:
    program, caches, vocabulary = export_static(model, manifest.max_length)
    # Exporting is slow, so `decode` is the same program with a prompt of one token.
    programs = dict.fromkeys(["prefill", "decode"], program)
    mod = import_programs(programs, True, weights_file, {"decode": {"prompt": 1}})
    return mod, replace(manifest, caches=caches, vocabulary=vocabulary)


def _traced_dynamic(
    model: Any, manifest: Manifest, weights_file: Path | None
) -> tuple[tvm.IRModule, Manifest]:
    programs, vocabulary = export_dynamic(model, manifest.max_length)
    mod = import_programs(programs, True, weights_file)
    return mod, replace(manifest, functions=[*programs], vocabulary=vocabulary)
