// What the host and the device code of the GEMMs in kernel/ agree on.
//
// The generator writes a `Config` from the description and the tactic. A layout in kernel/ derives
// from it the threads and the shared memory; every `L` in this folder is such a layout. Sizes and
// strides arrive at run time in `Params`, so one binary serves many shapes.
#pragma once

#include <algorithm>
#include <type_traits>

#include "kernels/gemm/mainloop/padding.h"
#include "kernels/gemm/scheduler/groups.h"
#include "kernels/gemm/scheduler/stream_k.h"

namespace relax_blas::gemm {

// A `Config` derives from this, and adds what every GEMM has:
//   kTileM, kTileN      The block's tile. kTileN counts the columns of both halves of a gated pair.
//   kElement, kOutput   The types of `a` and of the outputs.
//   kProducts, kGated   The weights that multiply `a`, and whether they are a gated pair.
//   kInputs, GetInput   The epilogue's inputs, of which the first kGateInputs are the gate's.
//   Apply               The epilogue's arithmetic on one element.
//   kExperts            0 unless the rows are routed, and then also kHasInt64Routes.
//   kWeightOnly         Whether the weights are quantized; mainloop/dequantize.cuh has the rest.
struct DefaultConfig {
  // The blocks of a cluster either multicast an operand, or divide one tile's K.
  static constexpr int kClusterM = 1, kClusterN = 1, kSplitK = 1;
  static constexpr bool kMayPad = false;
};

// How many of the epilogue's inputs before `end` have this access.
template <typename C>
constexpr int CountInputs(Access access, int end = C::kInputs) {
  int count = 0;
  for (int i = 0; i < C::kInputs; ++i) count += i < end && C::GetInput(i).access == access;
  return count;
}

// The order of the tiles within a batch.
enum class Raster {
  kBands,   // Down a band of `kBandRows`, then along N, so that the band's rows stay in L2.
  kAlongN,  // Row-major, which takes the least arithmetic.
};

struct Absent {};

// What every layout has. Each also defines kThreads, kBlocksPerSm and kBlockK.
template <typename C>
struct BaseLayout : C {
  static constexpr bool kIsRouted = C::kExperts > 0;
  static constexpr int kMulticast = C::kClusterM * C::kClusterN;
  static constexpr int kCluster = kMulticast * C::kSplitK;
  // The halves of a gated pair share a tile, so that one thread holds both accumulators.
  static constexpr int kOutputN = C::kGated ? C::kTileN / 2 : C::kTileN;
  static constexpr int kOutputs = C::kGated ? 1 : C::kProducts;

  // A layout may replace these.
  static constexpr Raster kRaster = Raster::kBands;
  static constexpr bool kIsPersistent = false, kStreamsK = false;
  static constexpr int kSharedBytes = 0;  // Of dynamic shared memory.
  // So much of it that two blocks cannot share an SM; and `abi::Grid::carveout`.
  static constexpr int kExclusiveBytes = 0, kCarveout = -1;
  static constexpr int64_t kMaxM = kIsRouted ? 1 << 30 : kMaxExtent;
  using TensorMap = Absent;
};

// A thread's accumulators: for each row block, the fragment of an MMA's result. That has four
// values for each eight columns: two adjacent ones in the thread's row, and the same two eight rows
// below.
template <typename L>
using Accumulators = float[L::kRowBlocks][L::kAccumulators];

template <typename L>
struct Params {
  // The second has the short box that ends at the last row.
  typename L::TensorMap a_map, a_edge_map, b_maps[L::kProducts];
  struct Output {
    typename L::TensorMap map, input_map;  // The second is for an input of `Access::kTile`.
    Operand operand, inputs[L::kInputs + 1];
    int n;
    int end_tile;  // The tiles along N are numbered through all outputs.
  } outputs[L::kOutputs];
  Operand a, a_scale;
  Weight weights[L::kProducts];
  Groups groups;
  std::conditional_t<L::kMayPad, Padding, Absent> padding;
  std::conditional_t<L::kStreamsK, StreamK, Absent> stream_k;
  int m, k, k_blocks;
  // A work unit is what one cluster computes at a time. With routes these are upper bounds.
  int m_units, n_units, units;
  bool weights_read_once;  // Then TMA need not keep them in L2.
};

// Fills all but what concerns TMA. False if 32-bit indices cannot reach every tile.
template <typename L>
bool FillParams(const Problem& problem, Params<L>& params) {
  if (problem.m >= L::kMaxM || problem.k >= kMaxExtent) return false;
  int64_t n_tiles = 0;
  for (int i = 0; i < L::kProducts; ++i) {
    const Product& product = problem.products[i];
    if (product.n >= kMaxExtent) return false;
    params.weights[i] = product.b;
    if (L::kGated && i == 0) continue;
    auto& output = params.outputs[L::kGated ? 0 : i];
    output.operand = product.output;
    output.n = product.n;
    output.end_tile = n_tiles += abi::CeilDiv(product.n, L::kOutputN);
    std::copy_n(problem.products[0].inputs, L::kGateInputs, output.inputs);
    std::copy_n(product.inputs, L::kInputs - L::kGateInputs, output.inputs + L::kGateInputs);
  }
  int64_t m_units = abi::CeilDiv(problem.m, L::kTileM * L::kClusterM), batch = problem.batch;
  if constexpr (L::kIsRouted) {
    params.groups = PlanGroups(problem, L::kTileM, L::kHasInt64Routes, L::kIsPersistent);
    m_units = params.groups.max_tiles, batch = 1;
  }
  const int64_t n_units = abi::CeilDiv(n_tiles, L::kClusterN), units = batch * m_units * n_units;
  params.a = problem.a, params.a_scale = problem.a_scale;
  params.m = problem.m, params.k = problem.k, params.k_blocks = abi::CeilDiv(problem.k, L::kBlockK);
  params.m_units = m_units, params.n_units = n_units, params.units = units;
  return units * L::kCluster < 1 << 30;
}

}  // namespace relax_blas::gemm
