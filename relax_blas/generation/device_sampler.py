"""The host's side of src/kernels/sampling/sample.cuh, which samples a step's tokens on a GPU."""

from collections.abc import Callable
from functools import partial

import numpy as np
import tvm
from tvm.runtime import Tensor

from ..descriptions.sizes import ceil_div
from .requests import Request
from .runtime import CompiledModel, Pinned
from .sampling import Logprobs, Sampled, exponent_scale, min_p_gap
from .scheduler import Step
from .settings import MAX_ALTERNATIVES

# The kernel's structs.
ROW = np.dtype(
    [
        *((name, "uint64") for name in ("key", "seen", "bias", "allowed", "result")),
        *((name, "float32") for name in ("scale", "top_p", "min_p_gap", "penalty")),
        *((name, "int32") for name in ("top_k", "alternatives", "position", "unused")),
    ]
)
RESULT = np.dtype(
    [
        ("token", "int32"),
        ("logprob", "float32"),
        ("alternatives", "int32", MAX_ALTERNATIVES),
        ("logprobs", "float32", MAX_ALTERNATIVES),
    ]
)
ROW_WORDS = ROW.itemsize // 4


def row_of(
    request: Request, vocabulary: int, place: Callable[[str, np.ndarray], int]
) -> np.ndarray:
    """`place(name, array)` copies an array to the device, and returns its address."""
    settings, row = request.settings, np.zeros(1, ROW)
    row["key"] = request.key
    row["alternatives"] = -1 if settings.logprobs is None else min(settings.logprobs, vocabulary)
    if not settings.is_greedy:
        row["scale"], row["top_p"] = exponent_scale(settings), max(settings.top_p, 1e-30)
        row["min_p_gap"] = min_p_gap(settings)
        row["top_k"] = settings.top_k if settings.top_k < vocabulary else 0
    if settings.repetition_penalty != 1:
        seen = np.zeros(ceil_div(vocabulary, 32) * 32, bool)
        seen[request.tokens] = True
        row["seen"] = place("seen", np.packbits(seen, bitorder="little"))
        row["penalty"] = min(settings.repetition_penalty, 1e38)
    if settings.logit_bias:
        bias = np.zeros(vocabulary, "float32")
        bias[list(settings.logit_bias)] = list(settings.logit_bias.values())
        row["bias"] = place("bias", bias)
    return row


def logprobs_in(result: np.void, count: int) -> Logprobs:
    ids, values = result["alternatives"][:count].tolist(), result["logprobs"][:count].tolist()
    return Logprobs(float(result["logprob"]), dict(zip(ids, values, strict=True)))


class DeviceSampler:
    """The kernel writes its results straight to pinned memory, so a step ends without a copy."""

    def __init__(self, model: CompiledModel, seats: int) -> None:
        assert model.stream
        self._stream, self._device = model.stream, model.device
        self._vocabulary = model.manifest.vocabulary
        self.kernel = model.library.get_function("sample", query_imports=True)
        self._rows = np.zeros((seats, ROW_WORDS), "int32")
        # By seat and name. Each is allocated when a request in that seat first needs it.
        self._arrays: dict[tuple[int, str], Tensor] = {}
        self._results = [Pinned(seats, RESULT) for _ in range(2)]
        offsets = np.arange(seats, dtype="uint64") * RESULT.itemsize
        self._addresses = [offsets + each.address for each in self._results]

    def _place(self, seat: int, name: str, array: np.ndarray) -> int:
        if (seat, name) not in self._arrays:
            self._arrays[seat, name] = tvm.runtime.empty([array.nbytes], "uint8", self._device)
        address = self._arrays[seat, name].data_ptr()
        self._stream.upload(address, array)
        return int(address)

    def fill(self, words: np.ndarray, step: Step[Request], seats: np.ndarray) -> None:
        """Writes the kernel's rows. One without a result, as after the step's own, is skipped."""
        for request in step.admitted:
            row = row_of(request, self._vocabulary, partial(self._place, request.seat))
            self._rows[request.seat] = row.view("int32")
        count = len(seats)
        words[:count], words[count:] = self._rows[seats], 0
        rows = words.view(ROW)[:count, 0]
        rows["position"], rows["result"] = (
            step.lengths,
            self._addresses[self._stream.parity][:count],
        )
        for index in step.partial:
            rows["result"][index] = 0
        for index, request in enumerate(step.sequences):
            if request.constraint and index not in step.partial:
                allowed = request.constraint.allowed()
                rows["allowed"][index] = self._place(request.seat, "allowed", allowed)

    def end_step(self, step: Step[Request], words: np.ndarray) -> Callable[[], Sampled]:
        """Returns a function that waits for the tokens of the step that was just launched."""
        count = len(step.sequences)
        results = self._results[self._stream.parity].array[:count]
        alternatives = words.view(ROW)[:count, 0]["alternatives"].tolist()
        wait = self._stream.end_step()

        def read() -> Sampled:
            wait()
            logprobs = {i: logprobs_in(results[i], n) for i, n in enumerate(alternatives) if n >= 0}
            return Sampled(results["token"].tolist(), logprobs)

        return read
