"""The source and the arguments of paged attention's kernels, in src/kernels/attention/paged.

The first is the row kernel, configured once for each of the queries, the keys and the values. The
second has the mainloop of a dense kernel.
"""

from __future__ import annotations

from dataclasses import replace

from ....descriptions.attention import Attention
from ....descriptions.dtypes import HALF
from ....descriptions.expressions import INPUT, Expr, load
from ....descriptions.operands import Operand
from ....descriptions.paged_attention import FP8_CACHE, PAGE_SIZE, PagedAttention
from ....descriptions.rows import Branch, Rows
from ....descriptions.sizes import ONE, ZERO, Size
from ....host.devices import Device
from ..arguments import Fields, entry_source
from ..compiler import Source
from ..generator import Generator
from ..rows.generator import RowsGenerator
from ..text import ELEMENTS, constant_members
from . import tactics
from .generator import LAUNCH_BOUNDS, AttentionGenerator, config, fields

# `kMaxIndex` of src/kernels/attention/problem.h.
_BEYOND_ANY_KEY = 1 << 30
_ROWS, _DENSE = RowsGenerator(), AttentionGenerator()

_SOURCE = """\
#ifdef __CUDACC__
#include "kernels/attention/paged/{folder}.cuh"
#else
#include "kernels/attention/paged/{folder}.h"
#endif

namespace relax_blas::attention::{folder} {{

namespace heads {{
using namespace rows;
{heads}}}  // namespace heads

// {tactic}
struct Config {{
  using Query = heads::Query;
  using Key = heads::Key;
  using Value = heads::Value;
{constants}
{members}}};

#ifdef __CUDACC__
extern "C" __global__ void __launch_bounds__(paged::kWriteThreads)
    relax_blas_write_pages(const __grid_constant__ paged::WriteParams<Config> params) {{
  paged::Write(params);
}}

extern "C" __global__ void __launch_bounds__({launch_bounds})
    relax_blas_attention(const __grid_constant__ PagedParams<Config> params) {{
  RunPaged(params);
}}
#else
{entry}
#endif

}}  // namespace relax_blas::attention::{folder}
"""


class PagedAttentionGenerator(Generator[PagedAttention]):
    support = {
        name: replace(dense, features=(*dense.features, "e4m3"))
        for name, dense in AttentionGenerator.support.items()
    }

    def check_description(self, attention: PagedAttention, device: Device) -> str | None:
        if attention.page_size % PAGE_SIZE:
            return f"a page must have a multiple of {PAGE_SIZE} tokens"
        reasons = [_DENSE.check_description(_as_dense(attention), device)]
        reasons += [_ROWS.check_description(x, device) for x in _heads(attention).values()]
        return next(filter(None, reasons), None)

    def tactics(
        self, attention: PagedAttention, architecture: str, m: int, batch: int, sm_count: int
    ) -> list[str]:
        """The same for any `m`, as the kernels adapt to the lengths themselves."""
        dense = _as_dense(attention)
        found: list[tactics.Prefill | tactics.Sm80] = []
        if architecture == "sm_90" and dense.key.dtype in HALF and dense.group <= 128:
            is_small = dense.head_dim <= 192 and dense.value_head_dim <= 128
            found.append(tactics.Prefill(128, 128 if is_small else 64, True))
        # The scheduler and a second mainloop leave no registers for a third CTA.
        found += [x for x in tactics.sm80_prefill(dense, architecture) if x.resident <= 2]
        found += tactics.sm80_split(dense, architecture, 64)
        return list(map(str, found))

    def source(self, attention: PagedAttention, architecture: str, tactic: str) -> Source:
        chosen = tactics.parse(tactic)
        constants, members = config(_as_dense(attention), chosen)
        constants |= {"kPaged": True, "kPageSize": attention.page_size, "kGroup": attention.group}
        if attention.slopes:
            slopes = f"Element::k{ELEMENTS[attention.slopes.dtype]}"
            constants |= {"kHasSlopes": True, "kSlopes": slopes, "kScaleInSoftmax": False}
        heads = ""
        for name, rows in _heads(attention).items():
            own, functions = _ROWS.config(rows, architecture, "16 per thread")
            heads += f"struct {name.title()} {{\n{constant_members(own)}\n{functions}}};\n"
        text = _SOURCE.format(
            folder=chosen.folder,
            heads=heads,
            tactic=tactic,
            constants=constant_members(constants),
            members=members,
            launch_bounds=LAUNCH_BOUNDS,
            entry=entry_source(
                "paged::Arguments<Config>", "LaunchPaged", self.arguments(attention)
            ),
        )
        return Source(text, architecture, embeds_cubin=True)

    def arguments(self, attention: PagedAttention) -> Fields:
        tensors = ("slots", "page_table", "query_starts", "lengths", "slopes")
        cache = {name: getattr(attention, name) for name in (*tensors, "pages", "causal")}
        cache["window"] = min(attention.window or _BEYOND_ANY_KEY, _BEYOND_ANY_KEY)
        cache["chunk"] = min(attention.chunk or 0, _BEYOND_ANY_KEY)
        heads = {name: _ROWS.arguments(rows) for name, rows in _heads(attention).items()}
        return {"attention": fields(_as_dense(attention), cache=cache), **heads}


def _as_dense(attention: PagedAttention) -> Attention:
    """As the second kernel sees it. The launcher decides where the queries lie.

    An FP8 cache is multiplied in f16, to which the queries are then rounded too.
    """
    heads, head_dim = attention.batch[0], Size(attention.head_dim)
    dtype = "float16" if attention.key_pages.dtype == FP8_CACHE else attention.query.dtype
    output, sinks = attention.output, attention.sinks
    token, head, column = output.strides
    return Attention(
        attention.signature,
        (attention.sequences, heads),
        attention.m,
        attention.table_width * Size(attention.page_size),
        attention.group,
        attention.head_dim,
        attention.value_head_dim,
        Operand(output.argument, dtype, (ZERO, head_dim, heads * head_dim, ONE)),
        attention.key_pages,
        attention.value_pages,
        replace(output, strides=(ZERO, head, token, column)),
        attention.scale,
        attention.cap,
        sinks=sinks and replace(sinks, strides=(ZERO, *sinks.strides)),
        zeroes_empty_rows=True,
        quantization=attention.quantization,
    )


def _heads(attention: PagedAttention) -> dict[str, Rows]:
    """The work of the first kernel, which itself decides where each head is stored."""

    def rows(
        source: Operand | None, rotation: Expr[Operand] | None, to: Operand, *shape: int
    ) -> Rows:
        token, head, column = (source or attention.query).strides
        read = load(replace(source or attention.query, strides=(token, head, ZERO, column)))
        stored = replace(to, strides=(ZERO, ZERO, ZERO, ONE))
        sizes = attention.m if source else ZERO, Size(shape[0])
        branch = Branch(sizes, (rotation or INPUT).of(read).then("store", operand=stored))
        return Rows(attention.signature, (), attention.m, (ONE, Size(shape[1])), (branch,))

    x, kv_heads = attention, attention.heads // attention.group
    return {
        "query": rows(x.query, x.query_rotation, _as_dense(x).query, x.heads, x.head_dim),
        "key": rows(x.key, x.key_rotation, x.key_pages, kv_heads, x.head_dim),
        "value": rows(x.value, None, x.value_pages, kv_heads, x.value_head_dim),
    }
