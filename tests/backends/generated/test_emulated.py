"""The index arithmetic of the attention, row and depthwise kernels, run on the CPU."""

import re
from functools import partial

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from tvm import relax

from relax_blas.backends import BACKENDS
from support.cases.biases import BIAS_CASES, HEAD_DIM
from support.cases.rows import CASES, group_norm_of_pixels, norm, softmax, vectors
from support.cuda_emulator import Launch
from support.described_attention import Described
from support.graphs import Graph, as_list, module_of
from support.values import Value, assert_close

pytestmark = pytest.mark.skipif(
    bool(BACKENDS["cutlass"].missing_tool()), reason="needs CUDA's headers"
)
LOWEST = -3e38


def drawn_masks(seed, kind, queries=None, keys=None, **options):
    """Attention with a lower and an upper bound and, but for the kind "bounds", two boolean masks.

    Each part is often one that masks out nothing, so that it does not hide another's faults. The
    kind "scanned" has key padding and positions. All draws of one kind share a binary.
    """
    random = np.random.default_rng(seed)

    def pick(*choices):
        return choices[random.integers(len(choices))]

    # With two rows in the last block or warp, one key decides whether a tile needs masking.
    queries = queries or int(pick(2, 18, 34, random.integers(2, 70)))
    keys = keys or int(random.integers(2, 100))
    rows, columns = np.arange(queries)[:, None], np.arange(keys)

    def full(x):
        return np.ascontiguousarray(x.reshape((1,) * (4 - x.ndim) + x.shape))

    def bound(offset):
        dtype, period = pick("int32", "int64"), random.integers(5, 60)
        own = pick(None, None, rows + random.integers(-9, 9, (2, 1, 1, 1)), rows % period)
        theirs = pick(None, columns, columns, columns % period, columns + np.array([[[0]], [[3]]]))
        positions = (x if x is None else full(x.astype(dtype)) for x in (own, theirs))
        return ((int(offset), *positions) if kind == "scanned" else int(offset),)

    def noise(*shape):
        return full(random.random(shape) < 0.9)

    left, right = random.integers(-keys, keys // 2 + 2, (2, 2, 1, 1, 1))
    padding, no_mask = (columns >= left) & (columns < keys - right), full(rows >= 0)
    first, other = padding, pick(noise(queries, keys), noise(2, queries, 1), no_mask)
    if kind == "scanned":
        other = pick(other, noise(keys), *[full(columns >= 0)] * 4)
    else:
        first = pick(padding & no_mask, no_mask)
    masks = {} if kind == "bounds" else {"shown": (first,), "hidden": (~other,)}
    far = 1 << (20 if kind == "scanned" else 40)
    diagonal = pick(0, keys - queries, random.integers(-queries, keys))
    lower, upper = pick(diagonal - random.integers(70), -far), pick(diagonal, diagonal, far)
    return Described(
        2, 2, 2, queries, keys, first=bound(lower), last=bound(upper), **masks, **options
    )


def without_mmas(text, head_dim=64):
    text = re.sub(r"kernels/attention/hopper/\w+\.\w+", "hopper_masks.h", text)
    text = re.sub(r"kHeadDim = \d+", f"kHeadDim = {head_dim}", text)
    return re.sub(r"using Mma[^;]*;", "", text)


def hopper_scores(emulator, attention, sm_count, head_dim=64, tactic="prefill 32x32"):
    """For dot products of 1. Those of tiles that are skipped are NaN."""
    edit = partial(without_mmas, head_dim=head_dim)
    emulator.call(attention.description, attention.arguments(), tactic, sm_count, edit)
    return emulator.workspace.view("float32").reshape(attention.seen().shape)


@pytest.mark.parametrize(
    ("kind", "fill"), [("bounds", LOWEST), ("dense", None), ("scanned", None), ("scanned", LOWEST)]
)
def test_hoppers_spans_give_the_dense_mask(emulator, kind, fill):
    for seed in range(150):
        attention = drawn_masks(seed, kind, scale=1, fill=fill, replaces=True)
        scores, attended = hopper_scores(emulator, attention, 1 + seed % 7), attention.seen()
        assert ((scores == 1) == attended).all(), seed
        is_skipped = np.isnan(scores) | (scores == -np.inf)
        # With a fill, a row that attends to nothing takes its softmax over every key.
        may_skip = attended.any(-1, keepdims=True) | (fill is None)
        is_filled = scores == np.float32(fill or -np.inf)
        assert (attended | is_filled | (is_skipped & may_skip)).all(), seed


def test_an_aligned_dense_mask_is_read_in_vectors(emulator):
    shown, hidden = np.random.default_rng(0).random((2, 1, 2, 40, 272)) < 0.5
    attention = Described(1, 2, 1, 40, 272, scale=1, shown=(shown,), hidden=(hidden,))
    scores = hopper_scores(emulator, attention, 3, tactic="prefill 32x128")
    assert (scores == np.where(attention.seen(), 1, -np.inf)).all()


@pytest.mark.parametrize("sm_count", [1, 5, 132])
def test_hopper_visits_only_the_tiles_that_a_block_attends_to(emulator, sm_count):
    """Heads this large make sections of two KV heads, and a last one of one."""
    padding = np.arange(200) < np.array([200, 90, 0]).reshape(3, 1, 1, 1)
    attention = Described(3, 6, 2, 150, 200, scale=1, first=(10,), last=(50,), shown=(padding,))
    scores, attended = hopper_scores(emulator, attention, sm_count, 25000), attention.seen()
    assert ((scores == 1) == attended).all()
    for sequence, head, block in np.ndindex(3, 6, 5):
        rows = sequence, head, slice(32 * block, 32 * block + 32)
        (needed,), visited = attended[rows].any(0).nonzero(), ~np.isnan(scores[rows]).all(0)
        assert visited.sum() <= -(-len(needed) // 32) * 32
        assert not visited[needed.max(initial=-1) + 1 :].any()


def check_attention(emulator, attention, tactic, sm_count):
    arguments = attention.arguments()
    emulator.call(attention.description, arguments, tactic, sm_count)
    attention.verify(arguments[-1])


def test_split_kv_counts_each_key_once(emulator):
    """In float32, one key too many or too few is far beyond the tolerance."""
    splits = set()
    for seed in range(8):
        options = {"head_dim": 4, "dtype": "float32", "zeroes_empty_rows": True}
        attention = drawn_masks(seed, "scanned", 2 + seed % 2 * 15, 383 + 67 * seed, **options)
        check_attention(emulator, attention, "sm80 32x32/2 s2 r2", 132)
        splits.add(emulator.launches[0].blocks // (2 * -(-attention.queries // 16)))
    assert splits == {1, 3, 4, 5, 6}


@pytest.mark.parametrize(
    "precision", [{}, {"dtype": "float32", "tf32": True}], ids=["bf16", "tf32"]
)
def test_sm80_attention_on_tensor_cores(emulator, precision):
    random = np.random.default_rng(0)
    for queries, keys in (1, 400), (7, 70), (3, 2):
        bias = random.normal(size=(1, 6, queries, keys)).astype("bfloat16")
        options = {
            "head_dim": 24,
            "value_head_dim": 40,
            "last": (keys - queries,),
            "biases": (bias,),
        }
        attention = Described(1, queries=queries, keys=keys, **options, **precision)
        check_attention(emulator, attention, "sm80 16x64/4 s3 r1", 132)


def check_graph(main, build, sm_count=132, **sizes):
    graph = Graph(**sizes)
    outputs = as_list(build(graph))
    for result, value in zip(main(*graph.inputs, sm_count=sm_count), outputs, strict=True):
        assert_close(result, value)


@pytest.mark.parametrize(
    "case",
    [
        *("wide_image", "even_image", "disentangled"),
        *(
            pytest.param(case, marks=pytest.mark.exhaustive)
            for case in ("odd_image", "looked_up", "alibi", "windows", "selected", "three")
        ),
    ],
)
def test_hopper_computes_the_bias_of_each_score(emulator, case):
    graph = Graph(b=2)
    result, bias = BIAS_CASES[case].parts(graph)
    emulator.function(graph.module([result]), "prefill 32x128", without_mmas)(*graph.inputs)
    scores = emulator.workspace.view("float32").reshape(bias.exact.shape)
    exact = bias.exact + HEAD_DIM**-0.5
    assert (abs(scores - exact) <= bias.error + 2**-21 * (1 + abs(exact))).all()


def test_sm80_computes_a_bias(emulator):
    build = BIAS_CASES["wide_image"]
    check_graph(emulator.function(module_of(build, b=1), "sm80 32x64/2 s2 r2"), build, b=1)


@pytest.mark.parametrize("name", ["sum_used_again", "qwen_rotary"])
def test_short_rows(emulator, name):
    build, _, sizes = CASES[name]
    check_graph(emulator.function(module_of(build, **sizes)), build, **sizes)


@pytest.mark.parametrize("reduce", [norm, softmax])
def test_each_way_to_share_a_row(emulator, reduce):
    def build(g):
        return reduce(g.tensor(["m", "n"]))

    main = emulator.function(module_of(build, m=1, n=1), "8 per thread")
    for m, n, sm_count, launches in [
        (70, 5, 1, [Launch(2, 1)]),  # One thread for each row, with unaligned loads.
        (9, 100, 132, [Launch(5, 1)]),  # Half a warp.
        (3, 1500, 132, [Launch(3, 1)]),  # Several warps.
        (2, 20001, 2, [Launch(10, 5)]),  # A cluster, whose CTAs loop over tiles.
        (2, 20004, 132, [Launch(20, 1)] * 2),  # Too many splits for a cluster.
    ]:
        check_graph(main, build, sm_count, m=m, n=n)
        assert emulator.launches == launches


def test_group_norm_with_the_channels_last(emulator):
    def build(g):
        return group_norm_of_pixels(
            g.tensor([2, "n", 24], "float16"), *vectors(g, 24, "float16"), 4
        )

    main = emulator.function(module_of(build, n=1))
    for n, launches in (5, 1), (1100, 2):
        check_graph(main, build, n=n)
        assert len(emulator.launches) == launches


@pytest.mark.parametrize(
    ("channels", "stride", "dilation", "tactic"),
    [
        (100, 2, 1, "strips of 4"),
        (8, 1, 2, "strips of 7"),
        (106, 1, 1, "strips of 8"),
        (7, 2, 1, "strips of 2"),
    ],
)
def test_depthwise_strips_cover_the_images(emulator, channels, stride, dilation, tactic):
    def build(g):
        x, w = g.tensor([2, "h", "w", channels]), g.tensor([channels, 3, 3, 1])
        padded = np.pad(x.exact, [(0, 0), (2, 2), (2, 2), (0, 0)])
        windows = sliding_window_view(padded, (2 * dilation + 1,) * 2, (1, 2))
        terms = windows[:, ::stride, ::stride, :, ::dilation, ::dilation] * w.exact[..., 0]
        conv = relax.op.nn.conv2d(x.expr, w.expr, stride, 2, dilation, channels, "NHWC", "OHWI")
        error = 9 * np.finfo("float32").eps * abs(terms).sum((-2, -1))
        return Value(g, conv, terms.sum((-2, -1)), error) + g.tensor([channels])

    main = emulator.function(module_of(build, h=5, w=5), tactic)
    # With one SM, each CTA loops over many strips.
    for h, w, sm_count in (1, 1, 132), (6, 15, 132), (40, 33, 1):
        check_graph(main, build, sm_count, h=h, w=w)
