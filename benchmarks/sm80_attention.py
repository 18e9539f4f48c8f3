"""The prefill rows of the attention suite with sm_80's code, beside torch's FlashAttention-2."""

import json
from collections.abc import Callable, Iterator
from functools import partial

import torch
import tvm
from torch.nn.attention import SDPBackend, sdpa_kernel
from tvm import relax

import relax_blas
from layers import ATTENTION
from programs import Program
from relax_blas.host.devices import best_target
from sm80 import rows_as_sm80
from timing import capture, replay_microseconds, take_turns

PREFILL = [program for program in ATTENTION if program.name != "decode"]
_PEER, _TURNS, _MOST_ERROR, _CHECKED_QUERIES = "FlashAttention-2", 15, 0.004, 256


class _Projected(torch.nn.Module):
    """Takes its inputs as they lie in memory, with the heads after the tokens."""

    def __init__(self, attend: Callable) -> None:
        super().__init__()
        self.attend = attend

    def forward(self, query, key, value):
        return self.attend(*(x.transpose(1, 2) for x in (query, key, value)))


def error(program: Program, inputs: list[torch.Tensor], result: torch.Tensor) -> float:
    """In the last queries of the last sequence."""
    query, key, value = (x[-1].float().transpose(0, 1) for x in inputs)
    query, group = query[:, -_CHECKED_QUERIES:], len(query) // len(key)
    scores = query @ key.repeat_interleave(group, 0).mT * query.shape[2] ** -0.5
    if program.name == "causal":
        later = torch.full_like(scores[0], -torch.inf)
        scores += later.triu(key.shape[1] - query.shape[1] + 1)
    exact = (scores.softmax(-1) @ value.repeat_interleave(group, 0)).transpose(0, 1).flatten(1)
    return ((result[-1, -_CHECKED_QUERIES:] - exact).norm() / exact.norm()).item()


def prepared(program: Program) -> Callable[[], dict]:
    """Checks both contenders, and returns what times them."""
    if (target := best_target()).attrs["arch"] != "sm_80":
        raise RuntimeError("this suite needs an A100, or RELAX_BLAS_RUN_AS=sm_80")
    with torch.device("cuda"):
        attend, drawn = program.make()
    model, sets = _Projected(attend), [[x.transpose(1, 2) for x in each] for each in drawn]
    mod = relax_blas.Offload(target, ["cutlass"])(relax_blas.from_torch(model, tuple(sets[0])))
    assert "external_mods" in mod.attrs
    main = relax.VirtualMachine(tvm.compile(mod, target), tvm.cuda())["main"]

    def run(contender: Callable) -> None:
        for inputs in sets:
            contender(*inputs)

    contenders = {"untuned": main, _PEER: model}
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        results = {name: torch.from_dlpack(x(*sets[0])) for name, x in contenders.items()}
        errors = {name: error(program, sets[0], x) for name, x in results.items()}
        graphs = {name: capture(partial(run, x)) for name, x in contenders.items()}
    if not all(x < _MOST_ERROR for x in errors.values()):
        raise RuntimeError(f"a result is wrong for {program.size}: {errors}")

    def row() -> dict:
        timers = {name: partial(replay_microseconds, graphs[name]) for name in contenders}
        times = take_turns(timers, _TURNS)
        return {
            "workload": program.name,
            "size": program.size,
            "microseconds": {name: round(x / len(sets), 2) for name, x in times.items()},
            "relative_error": {name: float(f"{x:.3g}") for name, x in errors.items()},
        }

    return row


def rows() -> Iterator[dict]:
    return rows_as_sm80(__file__)


if __name__ == "__main__":
    for program in PREFILL:
        print(json.dumps(prepared(program)()), flush=True)
