// A persistent, warp-specialized GEMM for sm_90a.
//
// For each batch and product it stores epilogue(a @ b.T), accumulating in float32 or int32. One
// producer thread fills the pipeline by TMA, helped by its warpgroup for routed rows and block
// scales. One or two consumer warpgroups run the mainloop and the epilogue. Any M, N and K are
// correct, as TMA fills the edge along K with zeros. It touches no global memory until the stream's
// previous kernel has finished. The order of each sum is fixed.
#pragma once

#include "kernels/gemm/epilogue/tma.cuh"
#include "kernels/gemm/kernel/hopper.h"
#include "kernels/gemm/mainloop/gather.cuh"
#include "kernels/gemm/mainloop/hopper.cuh"
#include "kernels/gemm/scheduler/grouping.cuh"
#include "kernels/sm80/overlap.cuh"

namespace relax_blas::gemm {

// Calls `load(tile, pipeline)` for each of the block's tiles. Without routes, the first is located
// while the previous kernel still runs.
template <typename L, typename Load>
__device__ void ProduceTiles(const Params<L>& params, char* shared, int rank, Load load) {
  Pipeline<L> pipeline{shared};
  int unit = blockIdx.x / L::kCluster;
  Tile tile{};
  if constexpr (!L::kIsRouted) tile = Locate(params, unit, rank);
  AwaitPreviousKernel();
  AdmitNextKernel();
  for (const int units = CountUnits(params); unit < units;) {
    if constexpr (L::kIsRouted) tile = Locate(params, unit, rank);
    load(tile, pipeline);
    unit += gridDim.x / L::kCluster;
    if constexpr (!L::kIsRouted) tile = Locate(params, unit, rank);
  }
}

template <typename L>
__device__ void ConsumeTiles(const Params<L>& params, char* shared, int rank, int group) {
  const int stride = gridDim.x / L::kCluster, first = blockIdx.x / L::kCluster;
  const int first_row = L::kPingPong ? 0 : group * L::kRowBlocks * 64;
  Pipeline<L> pipeline{shared};
  StoreState state;
  AwaitPreviousKernel();
  const int units = CountUnits(params);
  for (int unit = first + (L::kPingPong ? group * stride : 0); unit < units;
       unit += (L::kPingPong ? 2 : 1) * stride) {
    const Tile tile = Locate(params, unit, rank);
    TmaEpilogue<L> epilogue(params, tile, tile.row + first_row + ThreadRow(), shared, state);
    if (L::kPingPong && unit != first) {
      pipeline.Skip(params.k_blocks);
      SyncNamed(L::kConsumers, kTurnBarrier + group);
    }
    auto pass_turn = [&] {
      if (L::kPingPong && unit + stride < units) {
        ArriveNamed(L::kConsumers, kTurnBarrier + 1 - group);
      }
    };
    Accumulators<L> accumulators;
    if constexpr (L::kPromoted) {
      AccumulatePromoted(tile, first_row, pipeline, accumulators, pass_turn);
    } else if constexpr (L::kIsInteger) {
      AccumulateIntegers(tile, first_row, pipeline, accumulators, pass_turn);
    } else {
      Accumulate(tile, first_row, pipeline, accumulators, pass_turn);
    }
    if constexpr (L::kSplitK > 1) {  // Such a cluster has one unit.
      ReduceSplitK<L>(shared, rank, accumulators);
      __syncwarp();
      ClusterArrive();
      if (rank == 0) epilogue.Run(accumulators);
      break;
    }
    epilogue.Run(accumulators);
  }
  if (L::kTmaStore && threadIdx.x % 32 == 0) AwaitStores<0>();
}

// Groups the rows of the experts that this block will visit. The whole block calls it, and the
// stages serve as scratch memory.
template <typename L>
__device__ void GroupOwnRows(const Params<L>& params, char* shared) {
  using Counts = ExpertCounts<L::kExperts, L::kThreads / 32, L::kBufferOffset>;
  AwaitPreviousKernel();
  FillGroups<L>(params.groups, *reinterpret_cast<Counts*>(shared), [&](bool* is_wanted) {
    if (threadIdx.x >= 32) return;
    const int units = CountUnits(params);
    for (int first = blockIdx.x; first < units; first += 32 * gridDim.x) {
      const int unit = first + threadIdx.x * gridDim.x;
      const int expert = unit < units ? Locate(params, unit, 0).batch : -1;
      const bool is_first = !CountLowerLanes(__match_any_sync(~0u, expert));
      if (expert >= 0 && is_first) is_wanted[expert] = true;
      __syncwarp();
    }
  });
  FenceAsyncProxy();
}

template <typename L>
__device__ void RunHopper(const Params<L>& params) {
  extern __shared__ __align__(1024) char shared[];
  if constexpr (L::kMayPad) {
    if (params.padding.count) return AwaitPreviousKernel(), AdmitNextKernel(), Pad(params.padding);
  }
  if constexpr (L::kIsRouted) GroupOwnRows(params, shared);
  const int rank = L::kCluster > 1 ? RankInCluster() : 0;
  // The shuffle tells the compiler that this is warp-uniform.
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  const bool is_producer = warp == L::kConsumers / 32;
  if (is_producer && ElectOne()) {
    PrefetchMaps(params);
  } else if (warp == 0) {
    const Pipeline<L> pipeline{shared};
    if (threadIdx.x < L::kStages) {
      pipeline.full(threadIdx.x).Init(L::kArrivals);
      pipeline.empty(threadIdx.x).Init(4 * L::kGroupsPerTile * L::kMulticast);
    }
    if (threadIdx.x < L::kConsumers / 32) pipeline.tile_loaded(threadIdx.x).Init(1);
    FenceAsyncProxy();
    FenceBarrierInit();
  }
  __syncthreads();
  if constexpr (L::kMulticast > 1) {
    ClusterArriveRelaxed();
    ClusterWait();
  }

  // A block must not exit while another may reach into its shared memory.
  if (warp >= L::kConsumers / 32) {
    if constexpr (!L::kStreaming) ShrinkRegisters<L::kProducerRegisters>();
    if constexpr (L::kIsRouted) {
      ProduceTiles(params, shared, rank, [&](const Tile& tile, Pipeline<L>& pipeline) {
        LoadRouted(params, tile, pipeline,
                   [&](int block) { LoadBoxes(params, tile, rank, pipeline, block); });
      });
      asm volatile("cp.async.wait_all;" ::: "memory");
    } else if (is_producer && ElectOne()) {
      ProduceTiles(params, shared, rank, [&](const Tile& tile, Pipeline<L>& pipeline) {
        FillStages(tile, pipeline,
                   [&](int block) { LoadBoxes(params, tile, rank, pipeline, block); });
      });
    } else if (L::kBlockScaled && !is_producer) {
      ScaleLoader<L> scales(params, shared);
      ProduceTiles(params, shared, rank,
                   [&](const Tile& tile, Pipeline<L>&) { scales.Load(tile); });
      scales.Publish();
    }
    __syncwarp();
    if constexpr (L::kSplitK > 1) ClusterArrive(), ClusterWait();
    if constexpr (L::kCluster > 1) ClusterArriveRelaxed(), ClusterWait();
  } else {
    if constexpr (!L::kStreaming) GrowRegisters<L::kConsumerRegisters>();
    ConsumeTiles(params, shared, rank, warp / 4);
    __syncwarp();
    if constexpr (L::kMulticast > 1) ClusterArriveRelaxed();
    if constexpr (L::kCluster > 1) ClusterWait();
  }
}

}  // namespace relax_blas::gemm
