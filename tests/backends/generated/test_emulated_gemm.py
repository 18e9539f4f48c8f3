"""The GEMM kernels' dequantization and tile scheduler, and the whole sm80 GEMM, run on the CPU."""

import ctypes
from itertools import product
from typing import NamedTuple

import numpy as np
import pytest

from relax_blas.backends import BACKENDS
from relax_blas.backends.generated.text import ALL_ELEMENTS
from relax_blas.matching.graph import UPPER_BOUNDS
from support.cases import weight_only
from support.cases.hopper import qkv, swiglu_with_odd_columns
from support.cases.weight_only import BF16, E2M1, E8M0, F16
from support.graphs import Graph, as_list, module_of
from support.values import E4M3, E5M2, assert_close

pytestmark = pytest.mark.skipif(
    bool(BACKENDS["cutlass"].missing_tool()), reason="needs CUDA's headers"
)
F32, NIBBLES = "float32", ("uint4", "int4", E2M1)


class Format(NamedTuple):
    dtype: str
    code: str
    packed_math: bool
    scale: str | None
    zero: str | None = None
    shift: str | None = None
    origin: int = 0


FORMATS = [
    *(Format(x, code, True, x) for x, code in product((F16, BF16), NIBBLES)),
    *(Format(F16, code, True, F16) for code in ("uint8", "int8", E4M3, E5M2)),
    *(Format(BF16, code, False, F32) for code in (*NIBBLES, "uint8", "int8", E4M3, E5M2)),
    *(Format(x, "uint4", True, x, zero) for x, zero in product((F16, BF16), ("int8", "uint8"))),
    *(Format(x, "uint4", True, x, shift=x, origin=8) for x in (F16, BF16)),
    Format(BF16, "int4", True, None, origin=-120),
    Format(F16, "uint8", True, F16, "uint8", origin=256),
    Format(F16, "uint4", False, F32, F16, F32),
    Format(BF16, "int8", False, BF16, "int32"),
    Format(BF16, E2M1, True, E8M0),
    Format(F16, E2M1, False, E8M0),
    Format(F16, E2M1, True, E4M3),
]
DEQUANTIZE = """
#include "kernels/gemm/mainloop/quantized_loads.cuh"
using namespace relax_blas;
using namespace relax_blas::gemm;

// Writes the weights of 32 codes as each mainloop gets them: in order, interleaved, and by quads.
template <typename C>
void Dequantize(char* codes, char* quant, uint32_t (*pairs)[16], float* factors) {
  QuantizedRow<C> row;
  row.Locate({{codes}, {{quant}, {quant + 4}, {quant + 8}}}, 0, 0);
  auto load = [&](auto vector, uint32_t* to) {
    for (int k = 0; k < 32; k += 8) {
      vector.Load(row, k / vector.kCodes * vector.kCodes, true);
      const uint4 eight = vector.Dequantize(k % vector.kCodes / 8);
      std::memcpy(to + k / 2, &eight, 16);
    }
  };
  load(CodeVector<C>(), pairs[0]);
  if constexpr (Unpacker<C>::kIsIntegerNibble) {
    load(CodeVector<C, Pairing::kInterleaved>(), pairs[1]);
    factors[1] = Dequantizer<C, Pairing::kInterleaved>::kFactor;
  }
  const auto* bits = reinterpret_cast<uint32_t*>(quant);
  const Dequantizer<C, Unpacker<C>::kQuadPairing> block(bits[0], bits[1], bits[2]);
  for (int lane = 0; lane < 4; ++lane) {
    uint32_t own[4];
    Unpacker<C>::ForQuad(reinterpret_cast<uint4*>(codes), lane, own);
    for (int i = 0; i < 4; ++i) pairs[2][4 * i + lane] = block.Apply(own[i], i);
  }
  factors[0] = 1, factors[2] = block.kFactor;
}
"""
FORMAT = """
struct Format{index} {{
  static constexpr Element kElement = {dtype}, kCode = {code};
  static constexpr int kOrigin = {origin}, kPackedMath = {packed_math};
  static constexpr QuantFormat GetQuantFormat(int i) {{
    return std::array<QuantFormat, 3>{{{{{quant}}}}}[i];
  }}
}};
extern "C" void dequantize{index}(char* a, char* b, uint32_t (*c)[16], float* d) {{
  Dequantize<Format{index}>(a, b, c, d);
}}
"""


def call(function, *arrays):
    return function(*(ctypes.c_void_p(x.ctypes.data) for x in arrays))


@pytest.fixture(scope="module")
def dequantizers(emulator):
    def element(dtype):
        return f"Element::k{ALL_ELEMENTS[dtype]}"

    texts = [
        FORMAT.format(
            index=index,
            dtype=element(x.dtype),
            code=element(x.code),
            origin=x.origin,
            packed_math=int(x.packed_math),
            quant=", ".join(
                f"{{{element(y)}, 1, 32}}" if y else "{}" for y in (x.scale, x.zero, x.shift)
            ),
        )
        for index, x in enumerate(FORMATS)
    ]
    return emulator.device_library("#include <array>\n" + DEQUANTIZE + "".join(texts))


@pytest.mark.parametrize("form", FORMATS, ids=lambda x: "-".join(map(str, x)))
@np.errstate(invalid="ignore", over="ignore")
def test_every_code_in_every_position(dequantizers, form):
    random, count = np.random.default_rng(0), 16 if form.code in NIBBLES else 256
    order = random.permutation(256)[:32]
    for first in range(256):
        bits = ((order + first) % count).astype("uint8")
        drawn = (2 ** random.uniform(-4, 4), random.uniform(0, 16), random.uniform(-2, 2))
        quant, values = np.zeros((3, 4), "uint8"), [1, 0, 0]
        for i, dtype in enumerate((form.scale, form.zero, form.shift)):
            if dtype:
                x = np.array([drawn[i]]).astype(dtype)
                quant[i, : x.itemsize], values[i] = x.view("uint8"), float(x[0])
        scale, zero, shift = values
        # Like the kernel, this subtracts the zero point in float32.
        centered = (bits.view(form.code).astype(float) - form.origin - zero).astype(F32)
        expected = (centered.astype(float) * scale + shift).astype(F32).astype(form.dtype)

        weights, factors = np.zeros((3, 32), form.dtype), np.zeros(3, F32)
        stored = weight_only.packed(bits) if form.code in NIBBLES else bits
        call(dequantizers[f"dequantize{FORMATS.index(form)}"], stored, quant, weights, factors)
        weights[1] = weights[1].reshape(4, 4, 2).transpose(0, 2, 1).ravel()
        assert (factors > 0).tolist() == [True, "int4" in form.code, True]
        for own, factor in zip(weights[factors > 0], factors[factors > 0], strict=True):
            np.testing.assert_array_equal(own.astype(F32) / factor, expected.astype(F32))


class Tiling(NamedTuple):
    tile_m: int
    tile_n: int
    cluster_m: int = 1
    cluster_n: int = 1
    split_k: int = 1
    raster: str = "kBands"
    products: int = 1
    gated: int = 0
    experts: int = 0


ROUTED = Tiling(128, 64, products=2, experts=5)
TILINGS = [
    Tiling(128, 64),
    Tiling(192, 128, cluster_m=2, products=3),
    Tiling(256, 128, cluster_n=2, products=2, gated=1),
    Tiling(64, 32, split_k=3, products=4),
    Tiling(32, 16, raster="kAlongN", products=3),
]
SCHEDULE = """
#include "kernels/gemm/scheduler/tiles.cuh"
using namespace relax_blas::gemm;

template <int kM, int kN, int kCM, int kCN, int kSplit, int kCount, bool kPair, int kRoutes>
struct Config : DefaultConfig {
  static constexpr int kTileM = kM, kTileN = kN, kClusterM = kCM, kClusterN = kCN, kBlockK = 64;
  static constexpr int kSplitK = kSplit, kProducts = kCount, kGated = kPair, kExperts = kRoutes;
  static constexpr int kInputs = 0, kGateInputs = 0, kHasInt64Routes = false;
};
template <typename C, Raster kOrder>
struct Layout : BaseLayout<C> {
  static constexpr Raster kRaster = kOrder;
  static constexpr bool kIsPersistent = true;
};

// `sizes` are the batch, M, K and each N. `groups` is the table of a routed GEMM's tiles.
template <typename L>
int Schedule(const int64_t* sizes, Group* groups, int (*tiles)[7]) {
  relax_blas::abi::Call call{};
  call.context = groups, call.workspace = [](void* groups, int64_t) { return groups; };
  Problem problem{&call, sizes[0], sizes[1], sizes[2]};
  for (int i = 0; i < L::kProducts; ++i) problem.products[i].n = sizes[3 + i];
  Params<L> params{};
  if (!FillParams(problem, params)) return -1;
  int group_count = 0;
  while (groups[group_count].count) ++group_count;
  params.groups.tile_count = &group_count;
  const int blocks = CountUnits(params) * L::kCluster;
  for (int block = 0; block < blocks; ++block) {
    const Tile x = Locate(params, block / L::kCluster, block % L::kCluster);
    const int fields[] = {x.batch, x.row, x.end_row, x.output, x.column, x.first_k, x.end_k};
    std::memcpy(tiles[block], fields, sizeof(fields));
  }
  return blocks;
}
"""
TILING = """
extern "C" int schedule{index}(const int64_t* a, Group* b, int (*c)[7]) {{
  using C = Config<{tile_m}, {tile_n}, {cluster_m}, {cluster_n}, {split_k}, {products}, {gated},
                   {experts}>;
  return Schedule<Layout<C, Raster::{raster}>>(a, b, c);
}}
"""


@pytest.fixture(scope="module")
def schedule(emulator):
    every = [*TILINGS, ROUTED]
    texts = (TILING.format(index=index, **x._asdict()) for index, x in enumerate(every))
    library = emulator.device_library(SCHEDULE + "".join(texts))

    def tiles(tiling, sizes, groups=()):
        """Each block's (batch, row, end row, output, column, first k-block, end k-block)."""
        table, found = np.array([*groups, (0,) * 4], "int32"), np.zeros((1 << 15, 7), "int32")
        count = call(library[f"schedule{every.index(tiling)}"], np.array(sizes), table, found)
        return None if count < 0 else list(map(tuple, found[:count].tolist()))

    return tiles


@pytest.mark.parametrize("tiling", TILINGS)
@pytest.mark.parametrize(("batch", "m"), [(1, 1), (3, 257), (1, 2048), (2, 4500)])
def test_each_tile_is_visited_once(schedule, tiling, batch, m):
    widths = [200] * 2 if tiling.gated else [200, 64, 1, 97][: tiling.products]
    outputs, tile_n = widths[tiling.gated :], tiling.tile_n >> tiling.gated
    splits = [(0, 2), (2, 4), (4, 7)] if tiling.split_k > 1 else [(0, 7)]
    tiles = schedule(tiling, [batch, m, 400, *widths])
    expected = [
        (index, row, min(row + tiling.tile_m, m), output, column, *split)
        for index, row, split in product(range(batch), range(0, m, tiling.tile_m), splits)
        for output, n in enumerate(outputs)
        for column in range(0, n, tile_n)
    ]
    # Only a block that multicasts to another may have a tile outside the output.
    inside = [x for x in tiles if x[1] < m and x[4] < outputs[x[3]]]
    assert sorted(inside) == sorted(expected)
    assert len(tiles) <= len(inside) * tiling.cluster_m * tiling.cluster_n
    if tiling.cluster_m * tiling.cluster_n > 1:
        shared = slice(3, 5) if tiling.cluster_m > 1 else slice(0, 3)
        assert [x[shared] for x in tiles[::2]] == [x[shared] for x in tiles[1::2]]


def test_bands_of_2048_rows_run_there_and_back(schedule):
    tiles = [(x[1], x[4]) for x in schedule(TILINGS[0], [1, 2048 + 256, 64, 128])]
    first = [(row, column) for column in (0, 64) for row in range(0, 2048, 128)]
    assert tiles == [*first, (2048, 64), (2176, 64), (2048, 0), (2176, 0)]


def test_tiles_beyond_32_bits_are_refused(schedule):
    for sizes in [1, 2**31, 64, 64], [1, 1, 2**31, 64], [1, 1, 64, 2**31], [2**20, 2**17, 64, 64]:
        assert schedule(TILINGS[0], sizes) is None


def test_each_tile_of_each_expert_is_visited_once(schedule):
    counts, groups, expected = [1, 0, 4500, 128, 129], [], []
    for expert, count in enumerate(counts):
        start = sum(counts[:expert])
        for row in range(0, count, 128):
            band_end = min(count, row // 2048 * 2048 + 2048)
            groups.append((expert, start + row, band_end - row, row % 2048 // 128))
            rows = (expert, start + row, start + min(row + 128, count))
            expected += [(*rows, *columns, 0, 1) for columns in ((0, 0), (0, 64), (1, 0))]
    assert sorted(schedule(ROUTED, [5, sum(counts), 64, 100, 8], groups)) == sorted(expected)


@pytest.mark.parametrize(
    ("build", "tactic", "launches"),
    [
        (swiglu_with_odd_columns, "sm80 16x16/8", {17: 1}),
        (qkv, "sm80 32x16/8", {1: 1, 33: 1}),
        (weight_only.merged_gate, "sm80 8x16/8", {9: 1}),
        (weight_only.quantized_residual, "sm80 32x32/4", {5: 1}),
        # With more than 256 routes, a launch of its own groups them.
        (weight_only.experts_in_mxfp4, "sm80 16x32/4", {40: 1, 260: 2}),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_the_sm80_gemm(emulator, build, tactic, launches):
    mod = module_of(build, m=1)
    mod["main"] = mod["main"].with_attr(UPPER_BOUNDS, {"m": 16})
    main = emulator.function(mod, tactic)
    for m, count in launches.items():
        graph = Graph(m=m)
        outputs = as_list(build(graph))
        for result, value in zip(main(*graph.inputs), outputs, strict=True):
            assert_close(result, value)
        assert len(emulator.launches) == count
