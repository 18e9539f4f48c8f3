"""Rows that are torch programs: every contender, ours included, runs the same Python."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

Inputs = Sequence[torch.Tensor]


@contextmanager
def default_dtype(dtype: torch.dtype) -> Iterator[None]:
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


def on_cudnn(function: Callable) -> Callable:
    def run(*inputs: torch.Tensor) -> object:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return function(*inputs)

    return run


def _compiled(**options) -> Callable[[Callable], Callable]:
    return lambda function: torch.compile(function, fullgraph=True, **options)


CONTENDERS: dict[str, Callable[[Callable], Callable]] = {
    "untuned": _compiled(backend="relax_blas"),
    "tuned": _compiled(backend="relax_blas", mode="max-autotune"),
    "eager": lambda function: function,
    "torch.compile": _compiled(),
    "max-autotune": _compiled(mode="max-autotune-no-cudagraphs"),
    "cuDNN": on_cudnn,
}


@dataclass(frozen=True)
class Program:
    """It is sent to other processes, so `make` is a module's function or a partial of one."""

    name: str
    size: str
    # The function or module, and sets of inputs that it is called on in turn. Tensors are made on
    # torch's default device, from its seed.
    make: Callable[[], tuple[Callable, list[Inputs]]]
    # The contenders of each process.
    processes: tuple[tuple[str, ...], ...]
    # The kind of operation that we must offload, if any.
    kind: str | None
    # In which the reference is computed. In a sweep, None takes eager's own results.
    exact_dtype: torch.dtype | None = torch.float32
    # In a sweep, for `torch.set_float32_matmul_precision`.
    matmul_precision: str = "highest"

    @property
    def contenders(self) -> list[str]:
        return [name for names in self.processes for name in names]

    def __str__(self) -> str:
        return f"{self.name} ({self.size})"


_FUSED_ATTENTION = F.scaled_dot_product_attention


def attention_by_heads(query, key, value, attn_mask=None, *, enable_gqa=False, **options):
    """torch's sdpa, which in wide dtypes may store the scores, with one head's at a time."""
    heads, group = query.shape[1], query.shape[1] // key.shape[1]
    if attn_mask is not None:
        attn_mask = attn_mask.expand(*query.shape[:3], key.shape[2])

    def one(head: int) -> torch.Tensor:
        own, shared = slice(head, head + 1), slice(head // group, head // group + 1)
        mask = None if attn_mask is None else attn_mask[:, own]
        return _FUSED_ATTENTION(query[:, own], key[:, shared], value[:, shared], mask, **options)

    return torch.cat([one(head) for head in range(heads)], 1)
