"""A step's write to a paged KV cache and its attention, beside FlashAttention-3 as vLLM runs it.

`$PYTHON_OF_VLLM` names a Python that has vLLM, if this one has not.
"""

import subprocess
from collections.abc import Callable, Iterator
from functools import cache, partial

import torch
import tvm
from tvm import relax

import paged_steps
import relax_blas
from paged_steps import PAGE, STEPS, Step, Tensors
from relax_blas.frontends.torch.aten.paged_attention import paged_attention
from relax_blas.host.devices import best_target
from timing import take_turns
from vllm_contender import python_of_vllm

_PEER, _TURNS = "FlashAttention-3", 15
# With an FP8 cache the peer also rounds the queries and the probabilities to FP8.
_MOST_ERROR, _MOST_FP8_ERROR = 0.006, 0.08


class _Layer(torch.nn.Module):
    def forward(self, qkv, keys, values, slots, table, starts, lengths):
        kv_heads = keys.shape[1]
        heads = qkv.split([qkv.shape[1] - 2 * kv_heads, kv_heads, kv_heads], 1)
        return paged_attention(*heads, keys, values, slots, table, starts, lengths)


@cache
def compiled(heads: int, kv_heads: int, head_dim: int, cache_dtype: torch.dtype) -> Callable:
    """For any count of tokens, sequences and pages."""
    pools = [torch.empty(5, kv_heads, PAGE, head_dim, dtype=cache_dtype) for _ in range(2)]
    indices = [torch.zeros(shape, dtype=torch.int32) for shape in [(7,), (3, 6), (4,), (3,)]]
    qkv = torch.empty(7, heads + 2 * kv_heads, head_dim, dtype=torch.bfloat16)
    t, p, s, w = map(torch.export.Dim, "tpsw")
    shapes = {0: t}, {0: p}, {0: p}, {0: t}, {0: s, 1: w}, {0: s + 1}, {0: s}
    mod, target = relax_blas.from_torch(_Layer(), (qkv, *pools, *indices), shapes), best_target()
    offloaded = relax_blas.Offload(target, ["cutlass"])(mod)
    assert "external_mods" in offloaded.attrs
    return relax.VirtualMachine(tvm.compile(offloaded, target), tvm.cuda())["main"]


class Peer:
    def __init__(self) -> None:
        command = [*python_of_vllm(), paged_steps.__file__]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.process = subprocess.Popen(command, text=True, **pipes)

    def ask(self, command: str, step: Step) -> float:
        assert self.process.stdin and self.process.stdout
        print(command, STEPS.index(step), file=self.process.stdin, flush=True)
        for line in self.process.stdout:
            if line.startswith(paged_steps.ANSWER):
                return float(line.split()[1])
        raise RuntimeError(f"vLLM has failed on {step.size}")


def prepared(step: Step, peer: Peer) -> Callable[[], dict]:
    """Checks both contenders, and returns what times them."""
    x, main = Tensors(step), compiled(step.heads, step.kv_heads, step.head_dim, step.cache_dtype)

    def attend(slots: torch.Tensor, table: torch.Tensor) -> None:
        main(x.qkv, *x.pool, slots, table, x.starts, x.lengths)

    result = torch.from_dlpack(main(x.qkv, *x.pool, *x.sets[0], x.starts, x.lengths))
    errors = {"untuned": x.error(result, x.pool.transpose(2, 3)), _PEER: peer.ask("prepare", step)}
    most = _MOST_FP8_ERROR if step.cache_dtype.itemsize == 1 else _MOST_ERROR
    if not (errors["untuned"] < _MOST_ERROR and errors[_PEER] < most):
        raise RuntimeError(f"a result is wrong for {step.size}: {errors}")
    timers = {"untuned": x.timer(attend), _PEER: partial(peer.ask, "time", step)}
    return lambda: {
        "workload": step.name,
        "size": step.size,
        "microseconds": {name: round(t, 2) for name, t in take_turns(timers, _TURNS).items()},
        "relative_error": {name: float(f"{error:.3g}") for name, error in errors.items()},
    }


def rows() -> Iterator[dict]:
    peer = Peer()
    with peer.process:
        for step in STEPS:
            yield prepared(step, peer)()
