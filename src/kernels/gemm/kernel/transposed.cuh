// A weight-only quantized GEMM for sm_90a, which computes epilogue(a @ b.T) as (b @ a.T).T.
//
// That way round the weights are wgmma's register operand, so they are dequantized where they are
// used, and a few rows of `a` make a short MMA. TMA loads the codes as they are stored. `a` is
// K-major f16 or bf16, and N is even. A block computes one tile, or one split of its K. Until the
// stream's previous kernel has finished, global memory is only prefetched. The order of each sum is
// fixed.
#pragma once

#include "kernels/gemm/epilogue/shared_memory.cuh"
#include "kernels/gemm/kernel/transposed.h"
#include "kernels/gemm/mainloop/gather.cuh"
#include "kernels/gemm/mainloop/transposed.cuh"
#include "kernels/gemm/scheduler/grouping.cuh"
#include "kernels/sm80/overlap.cuh"

namespace relax_blas::gemm {

// All the producer threads call this if the rows are routed, and otherwise only one.
template <typename L>
__device__ void ProduceTile(const Params<L>& params, const Tile& tile, char* shared) {
  Pipeline<L> pipeline{shared};
  auto load = [&](int block) { LoadCodesAndRows(params, tile, pipeline, block); };
  if constexpr (L::kIsRouted) {
    LoadRouted(params, tile, pipeline, load);
    asm volatile("cp.async.wait_all;" ::: "memory");
  } else {
    FillStages(tile, pipeline, load);
  }
}

template <typename L>
__device__ void ConsumeTile(const Params<L>& params, const Tile& tile, char* shared, int rank) {
  const int rows = tile.rows();
  Accumulators<L> accumulators;
  AccumulateTransposed(params, tile, shared, accumulators);
  WritePartials<L>(accumulators, rows, shared);
  SharedMemoryEpilogue<L> epilogue(params, tile, rank);
  if constexpr (L::kSplitK > 1) __syncwarp(), ClusterArrive();
  epilogue.Load(0);
  if constexpr (L::kSplitK > 1) {
    ClusterWait();
  } else {
    SyncNamed(L::kConsumers, kConsumersBarrier);
  }
#pragma unroll 1
  for (int first = 0; first < rows; first += epilogue.kRowsPerRound) {
    if (first > 0) epilogue.Load(first);
    epilogue.Store(first, [&](int row, int column, bool exists) {
      return ReducePartials<L>(shared, row, column, exists);
    });
  }
}

template <typename L>
__device__ void RunTransposed(const Params<L>& params) {
  extern __shared__ __align__(1024) char shared[];
  const int rank = L::kCluster > 1 ? RankInCluster() : 0;
  // The shuffle tells the compiler that this is warp-uniform.
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  const bool is_producer = warp == L::kConsumers / 32;
  Tile tile;
  if constexpr (!L::kIsRouted) tile = Locate(params, blockIdx.x / L::kCluster, rank);
  if (!L::kIsRouted && is_producer && ElectOne()) {
    PrefetchMaps(params);
    PrefetchCodes(params, tile);
  } else if (threadIdx.x < L::kStages) {
    const Pipeline<L> pipeline{shared};
    pipeline.full(threadIdx.x).Init(1 + L::kIsRouted * L::kProducerThreads);
    pipeline.empty(threadIdx.x).Init(L::kConsumers / 32);
    FenceAsyncProxy();
    FenceBarrierInit();
  }
  __syncthreads();
  AwaitPreviousKernel();
  AdmitNextKernel();
  if constexpr (L::kIsRouted) {
    if (!LocateRouted<L::kBarrierOffset>(params, shared, rank, tile)) return;
  }

  if (warp >= L::kConsumers / 32) {
    if constexpr (L::kIsLarge) ShrinkRegisters<56>();
    if (L::kIsRouted || (is_producer && ElectOne())) ProduceTile(params, tile, shared);
    if constexpr (L::kSplitK > 1) __syncwarp(), ClusterArriveRelaxed(), ClusterWait();
  } else {
    if constexpr (L::kIsLarge) GrowRegisters<224>();
    ConsumeTile(params, tile, shared, rank);
  }
  // A block must not exit while another may read its partials.
  if constexpr (L::kSplitK > 1) __syncwarp(), ClusterArriveRelaxed(), ClusterWait();
}

}  // namespace relax_blas::gemm
