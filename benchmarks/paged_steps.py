"""Steps of a paged KV cache, and vLLM's FlashAttention-3 on them.

As a script it serves that peer, in a Python that has vLLM: for each line "prepare N" or "time N"
it prints a number. It imports nothing of ours, since vLLM brings its own tvm-ffi.
"""

import random
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from itertools import accumulate

import torch

from timing import capture, replay_microseconds

PAGE, _VLLM_PAGE, _POOL_PAGES, _MAX_LENGTH = 64, 16, 8192, 32768
# The sets of pages have this many bytes together, so that none is still in L2 at its turn.
_ROTATED_BYTES, _MOST_SETS = 256 << 20, 16
ANSWER = "answer"


@dataclass(frozen=True)
class Step:
    name: str
    label: str
    # For each sequence, its new tokens and its length with them.
    sequences: tuple[tuple[int, int], ...]
    heads: int = 32
    kv_heads: int = 8
    head_dim: int = 128
    cache_dtype: torch.dtype = torch.bfloat16

    @property
    def size(self) -> str:
        return f"{self.label}, {self.heads}/{self.kv_heads} heads of {self.head_dim}"


def _lengths(count: int, least: int, most: int) -> list[int]:
    return random.Random(count).choices(range(least, most + 1), k=count)


def _decoding(lengths: list[int]) -> tuple[tuple[int, int], ...]:
    return tuple((1, length) for length in lengths)


def _prompts(lengths: list[int]) -> tuple[tuple[int, int], ...]:
    return tuple((length, length) for length in lengths)


_CROWD, _FP8 = _decoding(_lengths(256, 100, 1280)), torch.float8_e4m3fn
STEPS = [
    Step("decode", "1 of 200", _decoding([200])),
    Step("decode", "1 of 2048", _decoding([2048])),
    Step("decode", "1 of 32768", _decoding([32768])),
    Step("decode", "16 of 200", _decoding([200] * 16)),
    Step("decode", "256 of 35", _decoding([35] * 256)),
    Step("decode", "64 of 200", _decoding([200] * 64)),
    Step("decode", "1 of 16384 and 31 of 60", _decoding([16384] + [60] * 31)),
    Step("decode", "256 of 100 to 1280", _CROWD),
    Step("decode", "256 of 100 to 1280", _CROWD, 14, 2, 64),
    Step("decode, FP8 cache", "32 of 8192", _decoding([8192] * 32), cache_dtype=_FP8),
    Step("prompts", "1 of 2048", _prompts([2048])),
    Step("prompts", "1 of 8192", _prompts([8192])),
    Step("prompts", "64 of 128", _prompts([128] * 64)),
    Step("prompts", "14 of 100 to 1024", _prompts(_lengths(14, 100, 1024))),
    Step("prompts", "1 of 4096", _prompts([4096]), 14, 2, 64),
    Step("prompts, FP8 cache", "1 of 2048", _prompts([2048]), cache_dtype=_FP8),
    Step("chunk", "128 after 16256", ((128, 16384),)),
    Step("mixed", "256 decoding, a prompt of 700", _CROWD + _prompts([700])),
    Step("mixed", "128 decoding, a chunk of 2048 after 2048", (*_CROWD[:128], (2048, 4096))),
]


@cache
def pool(kv_heads: int, head_dim: int, dtype: torch.dtype) -> torch.Tensor:
    """Keys and values, as [2, pages, KV heads, rows, head_dim]."""
    shape = 2, _POOL_PAGES, kv_heads, PAGE, head_dim
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda").to(dtype)


class Tensors:
    """A step's inputs, with several `sets` of slots and a page table into one pool."""

    def __init__(self, step: Step, page: int = PAGE) -> None:
        def integers(values: object) -> torch.Tensor:
            return torch.as_tensor(values).to("cuda", torch.int32)

        self.step, counts = step, [-(-length // page) for _, length in step.sequences]
        self.pool = pool(step.kv_heads, step.head_dim, step.cache_dtype)
        self.bounds = [0, *accumulate(count for count, _ in step.sequences)]
        self.starts, self.lengths = integers(self.bounds), integers([n for _, n in step.sequences])
        heads = step.heads, step.kv_heads, step.kv_heads
        shape = self.bounds[-1], sum(heads), step.head_dim
        self.qkv = torch.randn(shape, dtype=torch.bfloat16, device="cuda")
        self.query, self.key, self.value = self.qkv.split(heads, 1)
        self._kept: list[object] = []
        total = _POOL_PAGES * PAGE // page
        wanted = -(-_ROTATED_BYTES * total // (sum(counts) * self.pool.nbytes))
        order, self.sets = torch.randperm(total), []
        for pages in order.split(sum(counts))[
            : min(max(wanted, 2), _MOST_SETS, total // sum(counts))
        ]:
            table, slots = torch.zeros(len(counts), _MAX_LENGTH // page, dtype=torch.int64), []
            for row, own, (new, length) in zip(
                table, pages.split(counts), step.sequences, strict=True
            ):
                row[: len(own)], keys = own, torch.arange(length - new, length)
                slots.append(own[keys // page] * page + keys % page)
            self.sets.append((integers(torch.cat(slots)), integers(table)))

    def error(self, result: torch.Tensor, pages: torch.Tensor) -> float:
        """Of the first set's result, in some sequences' last queries.

        `pages` are [2, pages, rows, KV heads, head_dim].
        """
        step, table, errors = self.step, self.sets[0][1].long(), []
        for index in {0, len(table) // 2, len(table) - 1}:
            (new, length), end = step.sequences[index], self.bounds[index + 1]
            own = table[index, : -(-length // pages.shape[2])]
            both = (
                pages.view(torch.uint8)[:, own].view(pages.dtype).flatten(1, 2)[:, :length].float()
            )
            for cached, fresh in zip(both, (self.key, self.value), strict=True):
                cached[-new:] = fresh[end - new : end].to(pages.dtype).float()
            tokens = slice(end - min(new, 160), end)
            query = self.query[tokens].float().unflatten(1, (step.kv_heads, -1))
            scores = torch.einsum("qhgd,khd->hgqk", query, both[0]) * step.head_dim**-0.5
            later = torch.ones_like(scores[0, 0], dtype=torch.bool).triu(length - len(query) + 1)
            weights = scores.masked_fill(later, -torch.inf).softmax(-1)
            exact = torch.einsum("hgqk,khd->qhgd", weights, both[1]).flatten(1, 2)
            errors.append((result[tokens].float() - exact).norm() / exact.norm())
        return torch.stack(errors).max().item()

    def timer(self, attend: Callable[..., object]) -> Callable[[], float]:
        """`attend` takes one of the sets."""

        def run() -> None:
            for each in self.sets:
                attend(*each)

        # A graph does not own the tensors that it uses.
        self._kept.append(run)
        graph = capture(run)
        return lambda: replay_microseconds(graph) / len(self.sets)


def _vllm(step: Step) -> tuple[float, Callable[[], float]]:
    """As vLLM's backend calls it. Its plan is made once a step, and so is not timed."""
    from vllm import _custom_ops as ops
    from vllm.vllm_flash_attn import flash_attn_varlen_func, get_scheduler_metadata

    x, count, is_fp8 = Tensors(step, _VLLM_PAGE), len(step.sequences), step.cache_dtype == _FP8
    pages = x.pool.view(2, -1, _VLLM_PAGE, step.kv_heads, step.head_dim)
    longest = [max(each) for each in zip(*step.sequences, strict=True)]
    # Steps that only decode are replayed from graphs, for which it caps the splits.
    shared = {"cu_seqlens_q": x.starts, "causal": True, "num_splits": 32 * (longest[0] == 1)}
    shared |= {"max_seqlen_q": longest[0], "max_seqlen_k": longest[1]}
    plan = get_scheduler_metadata(
        batch_size=count, num_heads_q=step.heads, num_heads_kv=step.kv_heads, headdim=step.head_dim,
        cache_seqlens=x.lengths, qkv_dtype=step.cache_dtype, page_size=_VLLM_PAGE, **shared,
    )  # fmt: skip
    one, result = torch.ones((), device="cuda"), x.query.new_empty(x.query.shape)
    scales = {f"{name}_descale": one.expand(count, step.kv_heads) for name in "qkv"}
    x.sets = [(slots.long(), table) for slots, table in x.sets]

    def attend(slots: torch.Tensor, table: torch.Tensor) -> None:
        stored = pages.view(torch.uint8) if is_fp8 else pages
        ops.reshape_and_cache_flash(
            x.key, x.value, *stored, slots, "fp8" if is_fp8 else "auto", one, one
        )
        query = x.query
        if is_fp8:
            query = ops.scaled_fp8_quant(query.flatten(1), one[None])[0].view(query.shape)
        flash_attn_varlen_func(
            q=query, k=pages[0], v=pages[1], out=result, seqused_k=x.lengths, block_table=table,
            scheduler_metadata=plan, fa_version=3, **scales, **shared,
        )  # fmt: skip

    attend(*x.sets[0])
    return x.error(result, pages), x.timer(attend)


if __name__ == "__main__":
    timers = {}
    for line in sys.stdin:
        command, index = line.split()
        if command == "prepare":
            number, timers[index] = _vllm(STEPS[int(index)])
        else:
            number = timers[index]()
        print(ANSWER, number, flush=True)
