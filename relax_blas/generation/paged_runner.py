"""Runs the function `step`, which tracing.py defines, on packed tokens and a paged cache."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import tvm
from tvm.runtime import Tensor

from ..descriptions.sizes import ceil_div, next_power_of_two
from .device_sampler import ROW_WORDS, DeviceSampler
from .engine import CacheCannotGrowError
from .folder import MAX_SEQUENCES, SHORT_STEP, StepShape, step_inputs
from .kv_cache import GrowingTensors, default_cache_bytes, pages_of, plan_limits
from .requests import Request
from .runtime import CompiledModel, Graph, Pinned, Scratch, view_of
from .sampling import Sampled, sample_on_host
from .scheduler import Scheduler, Step, fewest_pages

# A step with more tokens takes the GPU longer than its launches take the host.
_MOST_GRAPH_TOKENS = 512
_MOST_PLANS = 48
# Fused attention does not read a page table's unused entries, so a wide one saves graphs.
_LEAST_WIDTH = 64
# TVM's kernels assume an alignment of 64 bytes.
_ALIGNMENT = 16


def _bucket(count: int) -> int:
    """The size to which a CUDA graph's tokens or sequences are padded."""
    if count <= 64:
        return next_power_of_two(count)
    unit = 32 if count <= 256 else 64
    return ceil_div(count, unit) * unit


class _Span(NamedTuple):
    start: int
    end: int
    shape: tuple[int, ...]


@dataclass
class _Plan:
    """For the steps of one shape: where each input lies in the one buffer that is uploaded."""

    spans: dict[str, _Span]
    inputs: dict[str, Tensor]
    has_run: bool = False
    graph: Graph | None = None

    @property
    def words(self) -> int:
        return max(span.end for span in self.spans.values())


class PagedRunner:
    def __init__(self, model: CompiledModel, cache_bytes: int | None, prefix_caching: bool) -> None:
        self._model, self._manifest, self.on_device = model, model.manifest, model.on_device
        manifest, device = model.manifest, model.device
        budget = default_cache_bytes(device, manifest) if cache_bytes is None else cache_bytes
        limits = plan_limits(manifest, budget, cache_bytes is None)
        # A state is known only for a sequence's whole length, and so for none of its prefixes.
        self.limits = limits = replace(
            limits, prefix_caching=prefix_caching and not manifest.states
        )
        self.pages = [GrowingTensors(model, pages_of(manifest, w), n) for n, w in limits.groups]
        self.states = GrowingTensors(model, manifest.states, 1 + limits.sequences)
        self._most_width = ceil_div(limits.max_length, limits.page_size)
        largest = StepShape(limits.step_tokens, _bucket(limits.sequences), self._most_width)
        words = max(span.end for span in self._spans(largest).values())
        self._buffer = tvm.runtime.empty([words], "int32", device)
        self._sampled = tvm.runtime.tensor(np.zeros(MAX_SEQUENCES, "int32"), device)
        self._sampler, self._pinned = None, []
        with model.on_device():
            if model.stream:
                self._sampler = DeviceSampler(model, limits.sequences)
                self._pinned = [Pinned(words, "int32") for _ in range(2)]
        self._functions = {name: model.vm[name] for name in manifest.functions}
        self._scratch = {name: Scratch(device) for name in manifest.functions}
        self._plans: dict[StepShape, _Plan] = {}

    def can_run_ahead(self, step: Step[Request]) -> bool:
        """The mask of a JSON schema depends on the token before it."""
        return bool(self._sampler) and not any(x.constraint for x in step.sequences)

    def launch(self, step: Step[Request], scheduler: Scheduler[Request]) -> Callable[[], Sampled]:
        seats = np.array([sequence.seat for sequence in step.sequences])
        self.reserve([pool.size for pool in scheduler.pools], int(seats.max()) + 2)
        shape, stream = self._shape_of(step), self._model.stream
        plan = self._plan(shape)
        words = self._pinned[stream.parity].array if stream else np.empty(plan.words, "int32")
        arrays = {name: words[x.start : x.end].reshape(x.shape) for name, x in plan.spans.items()}
        self._fill(arrays, step, seats, scheduler.tables)
        if not (stream and self._sampler):
            view_of(self._buffer, [plan.words], "int32").copyfrom(words)
            sampled = sample_on_host(self._call(shape, plan).numpy(), step)
            return lambda: sampled
        self._sampler.fill(arrays["sampling"], step, seats)
        stream.upload(self._buffer.data_ptr(), words[: plan.words])
        if plan.graph:
            plan.graph.launch()
            return self._sampler.end_step(step, arrays["sampling"])
        self._call(shape, plan)
        read = self._sampler.end_step(step, arrays["sampling"])
        # Many shapes come only once, and would not repay their capture.
        if plan.has_run and shape.tokens <= _MOST_GRAPH_TOKENS:
            blocks = list(self._scratch[self._function_for(shape)].blocks)
            plan.graph = stream.capture(lambda: self._call(shape, plan), blocks)
        plan.has_run = True
        return read

    def reserve(self, pages: list[int], seats: int) -> None:
        """Grows the cache to this many pages in each group, and to this many states."""
        wanted = [*zip(self.pages, pages, strict=True)]
        for tensors, needed in [*wanted, (self.states, seats)] if self._manifest.states else wanted:
            if needed <= tensors.capacity:
                continue
            self._model.wait()
            self._plans.clear()
            try:
                tensors.grow(needed)
            except MemoryError as error:
                raise self._shrunk(tensors, error) from error

    def _shrunk(self, tensors: GrowingTensors, error: MemoryError) -> MemoryError:
        """Other programs may have taken the memory that was free when the budget was chosen."""
        limits, groups = self.limits, list(self.limits.groups)
        if tensors is self.states:
            if not tensors.capacity:
                return error
            self.limits = replace(limits, sequences=tensors.capacity - 1)
            return CacheCannotGrowError()
        index = self.pages.index(tensors)
        if tensors.capacity < fewest_pages(
            limits.max_length, limits.page_size, groups[index].window
        ):
            return error
        groups[index] = groups[index]._replace(pages=tensors.capacity)
        self.limits = replace(limits, groups=tuple(groups))
        return CacheCannotGrowError()

    def _shape_of(self, step: Step[Request]) -> StepShape:
        tokens, sequences = len(step.ids), len(step.sequences)
        width = ceil_div(max(step.lengths), self.limits.page_size)
        if not self._model.stream:
            return StepShape(tokens, sequences, width)
        if tokens <= (sequences if self._manifest.states else _MOST_GRAPH_TOKENS):
            tokens = min(_bucket(tokens), self.limits.step_tokens)
            sequences = _bucket(sequences)
        width = next_power_of_two(width)
        width = max(width, _LEAST_WIDTH) if self._manifest.fuses_attention else width
        return StepShape(tokens, sequences, min(width, self._most_width))

    def _spans(self, shape: StepShape) -> dict[str, _Span]:
        shapes, spans, start = step_inputs(self._manifest, shape), {}, 0
        if self._model.stream:
            shapes["sampling"] = (shape.sequences, ROW_WORDS)
        for name, own in shapes.items():
            spans[name] = _Span(start, start + math.prod(own), own)
            start = ceil_div(spans[name].end, _ALIGNMENT) * _ALIGNMENT
        return spans

    def _plan(self, shape: StepShape) -> _Plan:
        """The least recently used plans are dropped."""
        if (plan := self._plans.pop(shape, None)) is None:
            spans = self._spans(shape)
            inputs = {
                k: view_of(self._buffer, x.shape, "int32", 4 * x.start) for k, x in spans.items()
            }
            plan = _Plan(spans, inputs)
            if len(self._plans) == _MOST_PLANS:
                del self._plans[next(iter(self._plans))]
        if shape.tokens <= _MOST_GRAPH_TOKENS:
            self._plans[shape] = plan
        return plan

    def _fill(
        self,
        arrays: dict[str, np.ndarray],
        step: Step[Request],
        seats: np.ndarray,
        tables: list[np.ndarray],
    ) -> None:
        """Padding is tokens that no sequence has, and sequences that have no token."""

        def put(name: str, values: np.ndarray | list[int], padding: int = 0) -> None:
            if (array := arrays.get(name)) is not None:
                array[: len(values)], array[len(values) :] = values, padding

        count, size = len(step.ids), self.limits.page_size
        counts, lengths = np.array(step.counts), np.array(step.lengths)
        ends = counts.cumsum()
        offsets, owners = (lengths - ends).repeat(counts), seats.repeat(counts)
        positions = offsets + np.arange(count)
        put("ids", step.ids)
        put("positions", positions)
        arrays["offsets"][:] = arrays["positions"] - np.arange(len(arrays["offsets"]))
        arrays["query_starts"][0], arrays["query_starts"][1:] = 0, count
        arrays["query_starts"][1 : len(ends) + 1] = ends
        put("lengths", lengths)
        put("logit_rows", ends - 1)
        if self._manifest.states:
            # Recurrent layers need a token for each spare sequence. Row 0 takes their states.
            spare = np.arange(1, len(arrays["lengths"]) - len(seats) + 1)
            arrays["query_starts"][len(seats) + 1 :] += spare
            put("lengths", lengths, 1)
            put("seats", seats + 1)
        if self.limits.rope_switch:
            put("beyond_switch", np.repeat([x.is_beyond_switch for x in step.sequences], counts))
        page, within = np.divmod(positions, size)
        for group, table in enumerate(tables):
            put(f"slots_{group}", table[owners, page] * size + within, -1)
            put(f"page_table_{group}", table[seats, : arrays[f"page_table_{group}"].shape[1]])

    def _function_for(self, shape: StepShape) -> str:
        is_short = max(shape.tokens, shape.sequences) <= SHORT_STEP
        is_short &= shape.tokens == shape.sequences or not self._manifest.states
        return "short_step" if is_short and "short_step" in self._functions else "step"

    def _call(self, shape: StepShape, plan: _Plan) -> Tensor:
        inputs = [x for name, x in plan.inputs.items() if name != "sampling"]
        caches = [x for each in (*self.pages, self.states) for x in each.tensors]
        name, arguments = self._function_for(shape), [*inputs, self._sampled, *caches]
        (logits,) = self._scratch[name].call(self._functions[name], arguments + self._model.weights)
        if self._sampler:
            self._sampler.kernel(logits, plan.inputs["sampling"], self._sampled)
        return logits
