"""The description of attention over a paged KV cache, with the write to that cache.

The tokens of all sequences are packed. Sequence s owns those from `query_starts[s]` up to
`query_starts[s + 1]`, which are the last of its `lengths[s]` keys. Its key j is row
`j % page_size` of the page `page_table[s, j // page_size]`.

A call first stores each token's key and value at its slot, `page * page_size + row`, and then
attends over the pages. A filler token is one with a negative slot, or one after the last sequence.
It stores nothing and gives zeros. So does a query that attends to no key. No page is read that
holds none of the keys that a sequence's queries attend to, and no row after its length. Indices are
clamped to their tensors, so bad ones give a wrong result but never a fault.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from .dtypes import SHORT_NAMES
from .expressions import Expr
from .operands import Operand
from .signature import Description
from .sizes import Size

# The GPU kernels take any multiple of this many tokens as a page.
PAGE_SIZE = 64
FP8_CACHE = "float8_e4m3fn"


@dataclass(frozen=True)
class PagedAttention(Description):
    """`batch` is (heads,), and `m` counts the tokens.

    The strides of `query`, `key`, `value` and `output` run over (token, head, column). The pages
    are contiguous, as (page, KV head, row, column), and so is the output. The integers are int32.
    """

    kind = "paged_attention"

    sequences: Size
    table_width: Size
    pages: Size
    page_size: int
    group: int
    head_dim: int
    value_head_dim: int
    query: Operand
    key_pages: Operand
    value_pages: Operand
    slots: Operand
    page_table: Operand
    query_starts: Operand
    lengths: Operand
    output: Operand
    scale: float
    # Without them nothing is stored, as in a layer that shares the cache of an earlier one.
    key: Operand | None = None
    value: Operand | None = None
    # A rotary embedding, perhaps after a norm, that is first applied to each head, its input 0.
    # The strides of its operands are those of a `Branch` whose rows are (token, head).
    query_rotation: Expr[Operand] | None = None
    key_rotation: Expr[Operand] | None = None
    # These are as in `PagedAttentionComposite`.
    causal: bool = True
    window: int | None = None
    chunk: int | None = None
    cap: float | None = None
    sinks: Operand | None = None
    slopes: Operand | None = None
    # As in `Attention`. It also applies to the zeros of a filler token.
    quantization: Expr[Operand] | None = None

    @property
    def heads(self) -> int:
        return self.batch[0].factor

    @property
    def rotations(self) -> list[Expr[Operand]]:
        return [x for x in (self.query_rotation, self.key_rotation) if x]

    def operands(self) -> Iterator[tuple[Operand, str]]:
        roles = [
            (self.query, "the queries"),
            (self.key, "the keys"),
            (self.value, "the values"),
            (self.key_pages, "the pages of keys"),
            (self.value_pages, "the pages of values"),
            (self.slots, "the slots"),
            (self.page_table, "the page table"),
            (self.query_starts, "the starts of the queries"),
            (self.lengths, "the lengths"),
            (self.output, "the output"),
            (self.sinks, "the sinks"),
            (self.slopes, "the ALiBi slopes"),
            *((x, "a rotary table or a norm's weight") for y in self.rotations for x in y.operands),
        ]
        if self.quantization:
            roles += [(x, "the output's scale") for x in self.quantization.operands]
        return ((operand, role) for operand, role in roles if operand)

    def features(self) -> set[str]:
        return {SHORT_NAMES[x.dtype] for x in (self.query, self.key_pages)}

    def __str__(self) -> str:
        return f"paged attention {self.m}x{self.heads}x{self.head_dim}"
