"""What the sm80 suite shares with Marlin's process, which cannot import TVM."""

from collections.abc import Callable
from functools import partial

import torch
import tvm_ffi

from timing import replay_microseconds, take_turns

GROUP = 128
# Calls cycle through so many bytes of inputs, so that the weights do not stay in L2.
_CYCLED_BYTES, _MOST_SETS = 200 << 20, 12
_LAUNCHES = 4


def set_count(byte_count: int) -> int:
    return min(_MOST_SETS, max(2, -(-_CYCLED_BYTES // byte_count)))


def input_sets(m: int, n: int, k: int) -> list[tuple[torch.Tensor, ...]]:
    """Activations, codes about 8 in pairs along K, and a scale for each group."""

    def draw() -> tuple[torch.Tensor, ...]:
        codes = torch.randint(256, (n, k // 2), dtype=torch.uint8, device="cuda")
        scales = (torch.rand(n, k // GROUP, device="cuda") + 0.5) / (4 * k**0.5)
        return torch.randn(m, k, device="cuda").bfloat16(), codes, scales.bfloat16()

    return [draw() for _ in range(set_count(n * k // 2))]


def exact(x: torch.Tensor, codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    levels = torch.stack([codes & 15, codes >> 4], -1).view(*scales.shape, GROUP)
    return x.double() @ ((levels.double() - 8) * scales.double()[..., None]).flatten(1).T


def check(result: torch.Tensor, wanted: torch.Tensor, who: str) -> None:
    """The bound is that of the other GEMM suites."""
    bound = (wanted.abs() + wanted.square().mean().sqrt()) * 2**-5
    if wrong := int((~((result - wanted).abs() <= bound)).sum()):
        raise AssertionError(f"{who}: {wrong} elements are wrong")


def microseconds(contenders: dict[str, list[Callable]], turns: int = 11) -> dict[str, float]:
    """The median time of one call, in a CUDA graph that makes each of a contender's in turn."""
    graphs, stream = {name: torch.cuda.CUDAGraph() for name in contenders}, torch.cuda.Stream()
    torch.cuda.synchronize()
    with tvm_ffi.use_torch_stream(torch.cuda.stream(stream)):
        for name, calls in contenders.items():
            calls[0]()
            graphs[name].capture_begin()
            for call in calls * max(1, _LAUNCHES // len(calls)):
                call()
            graphs[name].capture_end()
    torch.cuda.synchronize()
    totals = take_turns({x: partial(replay_microseconds, graphs[x]) for x in graphs}, turns)
    counts = {x: len(calls) * max(1, _LAUNCHES // len(calls)) for x, calls in contenders.items()}
    return {name: total / counts[name] for name, total in totals.items()}
