// A GEMM on mma.sync for sm_80 and later: fast for a few rows of `a`, and correct for any M.
//
// It stores epilogue(a @ b.T) for f16 or bf16 activations, and weights of that type or quantized.
// Both are K-major, in aligned vectors of 16 bytes. A block computes one tile. Its warps divide K,
// and their partial sums are added in a fixed order.
#pragma once

#include "kernels/gemm/epilogue/shared_memory.cuh"
#include "kernels/gemm/kernel/sm80.h"
#include "kernels/gemm/mainloop/sm80.cuh"
#include "kernels/gemm/scheduler/grouping.cuh"
#include "kernels/sm80/overlap.cuh"

namespace relax_blas::gemm {

template <typename L>
__device__ __forceinline__ void RunSm80(const Params<L>& params) {
  __shared__ WarpPartials<L> partials;
  Tile tile = Locate(params, blockIdx.x, 0);
  if constexpr (L::kIsRouted) {
    AwaitPreviousKernel();
    AdmitNextKernel();
    __shared__ ExpertCounts<L::kExperts, L::kWarps, 4096> counts;
    __shared__ FoundGroup<L> found;
    if (params.groups.is_grouping_launch) return FillAllGroups<L>(params.groups, counts);
    TakeGroup(params.groups, found, tile);
    if (tile.rows() == 0) return;
  }
  SharedMemoryEpilogue<L> epilogue(params, tile, 0);
  auto begin = [&] {
    if constexpr (!L::kIsRouted) AwaitPreviousKernel(), AdmitNextKernel();
    epilogue.Load(0);
  };
  if constexpr (L::kWeightOnly) {
    AccumulateQuantized(params, tile, partials, begin);
  } else {
    AccumulateDense(params, tile, partials, begin);
  }
  __syncthreads();
  // Most warps have nothing to store, and the next block waits for them to exit.
  if (epilogue.IsIdle()) return;
  epilogue.Store(0, [&](int row, int column, bool exists) {
    float2 sum{};
#pragma unroll
    for (const auto& partial : partials) sum.x += exists ? partial[row][column] : 0;
    return sum;
  });
}

}  // namespace relax_blas::gemm
