// A GEMM for narrow weights on sm_90a, which computes epilogue(a @ b.T) as (b @ a.T).T.
//
// That way round the weights are wgmma's register operand, so they are widened where they are used,
// and a few rows of `a` make a short MMA. TMA brings the codes as they are stored. `a` is K-major
// f16 or bf16. A block computes one tile, or one part of its K. Until the stream's previous kernel
// has finished, global memory is only prefetched. The order of each sum is fixed.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "kernels/gemm/grouping.cuh"
#include "kernels/gemm/hopper/loaders.cuh"
#include "kernels/gemm/transposed/epilogue.cuh"
#include "kernels/gemm/transposed/layout.h"
#include "kernels/sm80/overlap.cuh"

namespace relax_blas::hopper::transposed {

// For one thread. L2 is coherent, so this is right even while the weights are being written.
template <typename L>
__device__ void PrefetchCodes(const Params<L>& params, const Tile& tile) {
  for (int block = tile.first_k; block < min(tile.end_k, tile.first_k + L::kStages); ++block) {
#pragma unroll
    for (int i = 0; i <= L::kGated; ++i) {
      const Map& map = params.b[tile.output + i];
      cute::SM90_TMA_LOAD_3D::PREFETCH::copy(&map.tensor, block * L::kCodeBytes, tile.column,
                                             tile.batch * map.batched);
    }
  }
}

// For one thread, once the stage is empty.
template <typename L>
__device__ void LoadStage(const Params<L>& params, const Tile& tile, const Pipeline<L>& pipeline,
                          int block) {
  const auto hint = params.weights_read_once ? CacheHint::EVICT_FIRST : CacheHint::EVICT_NORMAL;
  Barrier& full = pipeline.full(pipeline.stage);
  full.arrive_and_expect_tx(!L::kIsRouted * L::kABytes + L::kBBytes);
#pragma unroll
  for (int i = 0; i <= L::kGated; ++i) {
    LoadBox<true, 1>(params.b[tile.output + i], full, pipeline.b() + i * L::kBBytes / 2, tile.batch,
                     tile.column, block * L::kCodeBytes, hint);
  }
#pragma unroll
  for (int slab = 0; slab < !L::kIsRouted * L::kBlockK / 64; ++slab) {
    LoadBox<true, 1>(params.a, full, pipeline.a() + slab * L::kSlabBytes, tile.batch, tile.row,
                     block * L::kBlockK + slab * 64);
  }
}

// For all the loaders if the rows are routed, and otherwise for the first.
template <typename L>
__device__ void Produce(const Params<L>& params, const Tile& tile, char* shared) {
  Pipeline<L> pipeline{shared};
  if constexpr (L::kIsRouted) {
    LoadRouted(params, tile, pipeline,
               [&](int block) { LoadStage(params, tile, pipeline, block); });
    asm volatile("cp.async.wait_all;" ::: "memory");
  } else {
    for (int block = tile.first_k; block < tile.end_k; ++block, pipeline.Advance()) {
      pipeline.empty(pipeline.stage).wait(pipeline.phase ^ 1);
      LoadStage(params, tile, pipeline, block);
    }
  }
}

template <typename L>
__device__ void Consume(const Params<L>& params, const Tile& tile, char* shared, int rank) {
  const int rows = tile.end_row - tile.row;
  Sums<L> sums;
  Accumulate(params, tile, shared, sums);
  ShareSums<L>(sums, rows, shared);
  Epilogue<L> epilogue(params, tile, rank);
  if constexpr (L::kSplitK > 1) __syncwarp(), cute::cluster_arrive();
  epilogue.Load(0);
  if constexpr (L::kSplitK > 1) {
    cute::cluster_wait();
  } else {
    NamedBarrier::sync(L::kConsumers, kConsumersBarrier);
  }
#pragma unroll 1
  for (int first = 0; first < rows; first += epilogue.kRowsPerRound) {
    if (first > 0) epilogue.Load(first);
    epilogue.Store(first, shared);
  }
}

// For the whole block. Returns whether it has rows, on which a cluster agrees.
template <typename L>
__device__ bool Route(const Params<L>& params, char* shared, int rank, Tile& tile) {
  const int unit = blockIdx.x / L::kCluster;
  if (params.groups.is_first_launch) {
    using Tally = gemm::Tally<L::kExperts, L::kThreads / 32, L::kBarrierOffset>;
    gemm::FillAllGroups<L::kExperts, L::kTileM>(params.groups, *reinterpret_cast<Tally*>(shared));
    return false;
  }
  if (unit >= CountUnits(params)) return false;
  tile = Locate(params, unit, rank);
  if (params.groups.tiles) return true;
  auto& found =
      *reinterpret_cast<gemm::FoundGroup<L::kExperts, L::kTileM>*>(shared + L::kFoundOffset);
  gemm::FindGroup<L::kExperts>(params.groups, tile.row / L::kTileM, found);
  tile.Take(found.group, found.order);
  return found.group.count > 0;
}

template <typename L>
__device__ void Run(const Params<L>& params) {
  extern __shared__ __align__(1024) char shared[];
  const int rank = L::kCluster > 1 ? cute::block_rank_in_cluster() : 0;
  // The shuffle tells the compiler that a warp agrees on it.
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  const bool is_producer = warp == L::kConsumers / 32;
  Tile tile;
  if constexpr (!L::kIsRouted) tile = Locate(params, blockIdx.x / L::kCluster, rank);
  if (!L::kIsRouted && is_producer && cute::elect_one_sync()) {
    cute::prefetch_tma_descriptor(&params.a.tensor);
    PrefetchCodes(params, tile);
  } else if (threadIdx.x < L::kStages) {
    const Pipeline<L> pipeline{shared};
    pipeline.full(threadIdx.x).init(1 + L::kIsRouted * L::kLoaders);
    pipeline.empty(threadIdx.x).init(L::kConsumers / 32);
    cutlass::arch::fence_view_async_shared();
    cutlass::arch::fence_barrier_init();
  }
  __syncthreads();
  AwaitPreviousKernel();
  AdmitNextKernel();
  if constexpr (L::kIsRouted) {
    if (!Route(params, shared, rank, tile)) return;
  }

  if (warp >= L::kConsumers / 32) {
    if constexpr (L::kIsLarge) cutlass::arch::warpgroup_reg_dealloc<56>();
    if (L::kIsRouted || (is_producer && cute::elect_one_sync())) Produce(params, tile, shared);
    if constexpr (L::kSplitK > 1)
      __syncwarp(), cute::cluster_arrive_relaxed(), cute::cluster_wait();
  } else {
    if constexpr (L::kIsLarge) cutlass::arch::warpgroup_reg_alloc<224>();
    Consume(params, tile, shared, rank);
  }
  // A block must not exit while another may read its sums.
  if constexpr (L::kSplitK > 1) __syncwarp(), cute::cluster_arrive_relaxed(), cute::cluster_wait();
}

}  // namespace relax_blas::hopper::transposed
