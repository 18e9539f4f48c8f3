"""What only the generated attention kernels have: tactics, a schedule, and 64-bit addresses."""

from functools import partial

import numpy as np
import pytest
import tvm

from support.cases.attention import ATTENTION_CASES, BF16, SIZES, operator
from support.described_attention import Described
from support.graphs import Graph, module_of
from support.platforms import with_tactic

pytestmark = pytest.mark.gpu


def compiled(cutlass, build, tactic):
    with with_tactic(tactic, "attention"):
        return cutlass.compile(build, b=1, s=1, t=1)


@pytest.mark.parametrize(
    ("case", "tactic"),
    [
        ("left_padding", "prefill 128x128"),
        ("left_padding", "prefill 192x128"),
        ("left_padding", "sm80 32x64/2 s2 r2"),
        ("window", "prefill 128x64 turns"),
        ("window", "sm80 64x16/1 s3 r1"),
        ("cache", "prefill 192x128 turns"),
        ("cache", "sm80 16x32/2 s2 r2"),
        ("head_dim_256", "prefill 128x64"),
        ("f16", "sm80 128x64/1 s1.5 r2 w32"),
        ("head_dim_80_96", "sm80 128x32/1 s1 r2 w32"),
        ("cache", "sm80 128x64/1 s2 r2 w32"),
        ("masked_bias", "sm80 128x64/1 s2 r1"),
        ("head_dim_256", "sm80 64x32/1 s1.5 r2"),
    ],
)
def test_tactics(cutlass, case, tactic):
    build = ATTENTION_CASES[case]
    vm = compiled(cutlass, build, tactic)
    for sizes in SIZES:
        graph = Graph(**sizes)
        cutlass.verify(vm, graph, build(graph))


@pytest.mark.parametrize(
    ("queries", "keys", "head_dim", "value_head_dim"),
    [(70, 133, 64, 64), (300, 300, 20, 36), (1, 3000, 128, 128), (90, 65, 256, 256)],
)
def test_tf32_rounds_each_operand_to_the_nearest(cutlass, queries, keys, head_dim, value_head_dim):
    sizes = 2, 6, 3, queries, keys, head_dim, value_head_dim
    attention = Described(*sizes, dtype="float32", last=(max(keys - queries, 0),), tf32=True)
    tensors = cutlass.tensors(attention.arguments())
    cutlass.function_of(attention.description)(*tensors)
    attention.verify(tensors[-1].numpy())


def test_heads_that_outgrow_the_cache_are_all_visited(cutlass):
    """At 12 MB for a head's keys and values, these are three sections of unequal size."""
    build = partial(operator, heads=5, shared=5, head_dim=256, corner="TopLeft")
    vm, graph = compiled(cutlass, build, "prefill 128x64 turns"), Graph(b=1, s=260, t=12000)
    cutlass.verify(vm, graph, build(graph))


@pytest.mark.parametrize("tactic", ["prefill 128x128 turns", "sm80 16x32/2 s2 r2"])
def test_keys_beyond_2_to_the_31_elements(cutlass, tactic):
    torch = pytest.importorskip("torch")
    vm = compiled(cutlass, partial(operator, heads=8, shared=8, head_dim=128), tactic)
    query = torch.ones(3, 2, 8, 128, dtype=torch.bfloat16, device="cuda")
    keys = query.new_zeros(3, 1 << 20, 8, 128)
    # The last key of each sequence takes all the weight, and is its value too.
    last = torch.arange(4, 7, device="cuda")[:, None, None]
    keys[:, -1] = last
    torch.cuda.synchronize()
    (result,) = vm["main"](*map(tvm.runtime.from_dlpack, (query, keys, keys)))
    assert (torch.from_dlpack(result) == last[:, None]).all()


def test_split_keys_repeat_exactly(cutlass):
    graph = Graph(b=1, s=2, t=5000)
    operator(graph, BF16)
    vm = cutlass.load(cutlass.offload(module_of(operator, b=1, s=2, t=5000)))
    inputs = cutlass.tensors(graph.inputs)
    results = {vm["main"](*inputs)[0].numpy().view(np.uint16).tobytes() for _ in range(30)}
    assert len(results) == 1
