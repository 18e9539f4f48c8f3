// The device side of groups.h: sorts routed rows by expert. A whole block calls `TakeGroup`,
// `FillGroups` or `FillAllGroups`. A route outside [0, experts) wraps around.
#pragma once

#include "kernels/gemm/scheduler/tiles.cuh"

namespace relax_blas::gemm {

// Loads the routes of 32 * kCount rows from `first` on, one in 32 for each lane. They stay raw
// words, so that the loads need not be waited for until `ToExperts`.
template <int kCount>
__device__ __forceinline__ void LoadRoutes(const Groups& groups, int first, int end,
                                           int2 (&routes)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const int row = min(first + 32 * i + int(threadIdx.x % 32), end - 1);
    const char* at = groups.routes + row * groups.route_stride;
    routes[i].x = *reinterpret_cast<const int*>(at);
    routes[i].y = *reinterpret_cast<const int*>(at + 4 * groups.is_int64);
  }
}

// The rows from `end` on get the expert -1.
template <int kExperts, int kCount>
__device__ __forceinline__ void ToExperts(const Groups& groups, const int2 (&routes)[kCount],
                                          int first, int end, int (&experts)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const int64_t high = groups.is_int64 ? routes[i].y : routes[i].x >> 31;
    const int64_t route = high * (int64_t{1} << 32) + uint32_t(routes[i].x);
    const int rest = kExperts & (kExperts - 1) ? route % kExperts : routes[i].x & (kExperts - 1);
    experts[i] = first + 32 * i + threadIdx.x % 32 >= end ? -1 : rest < 0 ? rest + kExperts : rest;
  }
}

__device__ __forceinline__ int CountLowerLanes(uint32_t lanes) {
  return __popc(lanes & ((1u << threadIdx.x % 32) - 1));
}

// Shared memory for `FindGroup`.
template <typename L>
struct FoundGroup {
  Group group;
  int order[L::kTileM];
  uint8_t counts[L::kExperts];
};

// Finds the `index`th tile, counting tiles in the order of their first rows, the leaders. The tile
// has the leader and the next rows of its expert. It is empty if there are not that many.
template <typename L>
__device__ __forceinline__ void FindGroup(const Groups& groups, int index, FoundGroup<L>& found) {
  constexpr int kExperts = L::kExperts, kTileRows = L::kTileM;
  if (threadIdx.x < 32) {
    int experts[kFewRoutes / 32], leader = kFewRoutes, expert = 0, count = 0;
    int2 routes[kFewRoutes / 32];
    LoadRoutes(groups, 0, groups.rows, routes);
    ToExperts<kExperts>(groups, routes, 0, groups.rows, experts);
    for (int each = threadIdx.x; each < kExperts; each += 32) found.counts[each] = 0;
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kFewRoutes / 32 && 32 * i < groups.rows; ++i) {
      if (index >= 0) {
        const uint32_t same = __match_any_sync(~0u, experts[i]);
        const int lower = CountLowerLanes(same), before = found.counts[max(experts[i], 0)];
        const bool leads = experts[i] >= 0 && (before + lower) % kTileRows == 0;
        const uint32_t leaders = __ballot_sync(~0u, leads);
        const uint32_t chosen = __ballot_sync(~0u, leads && CountLowerLanes(leaders) == index);
        __syncwarp();
        if (experts[i] >= 0 && lower == 0) found.counts[experts[i]] = before + __popc(same);
        __syncwarp();
        index -= __popc(leaders);
        if (!chosen) continue;
        leader = 32 * i + __ffs(chosen) - 1, expert = __shfl_sync(~0u, experts[i], leader % 32);
      }
      const int row = 32 * i + threadIdx.x;
      const bool follows = experts[i] == expert && row >= leader;
      const uint32_t followers = __ballot_sync(~0u, follows);
      const int position = count + CountLowerLanes(followers);
      if (follows && position < kTileRows) found.order[position] = row;
      count += __popc(followers);
    }
    if (threadIdx.x == 0) found.group = {expert, 0, min(count, kTileRows)};
  }
  __syncthreads();
}

// Gives a tile that `Locate` placed as if without routes its expert and its rows, if any.
template <typename L>
__device__ __forceinline__ void TakeGroup(const Groups& groups, FoundGroup<L>& found, Tile& tile) {
  const int index = tile.row / L::kTileM;
  if (!groups.tiles) FindGroup(groups, index, found);
  Group group = groups.tiles ? groups.tiles[index] : found.group;
  group.count = min(group.count, L::kTileM);
  tile.Take(group, groups.tiles ? groups.order : found.order);
}

// Shared memory for a counting sort, in which each of the first kWarps has a share of the rows.
template <int kExperts, int kMaxWarps, int kMaxBytes>
struct ExpertCounts {
  static constexpr int kWarps = std::clamp(kMaxBytes / (4 * kExperts) - 2, 1, kMaxWarps);
  int before[kWarps][kExperts];  // The expert's rows before the warp's next one.
  int starts[kExperts];
  bool is_wanted[kExperts];
};

// Fills `groups.tiles`, and then `groups.order` for the experts that `choose(is_wanted)` marks.
// Blocks that do so at the same time write the same values.
template <typename L, typename Counts, typename Choose>
__device__ void FillGroups(const Groups& groups, Counts& counts, Choose choose) {
  constexpr int kExperts = L::kExperts, kTileRows = L::kTileM;
  constexpr int kWarps = Counts::kWarps, kBatch = 8, kBand = kBandRows / kTileRows;
  const int warp = threadIdx.x / 32, share = (groups.rows + 32 * kWarps - 1) / (32 * kWarps) * 32;
  auto for_each_expert = [&](auto visit) {
    for (int expert = threadIdx.x; expert < kExperts; expert += blockDim.x) visit(expert);
    __syncthreads();
  };
  // The next batch of routes is loaded while one is visited.
  const int begin = warp * share, end = warp < kWarps ? min(groups.rows, begin + share) : 0;
  int2 first_routes[kBatch];
  if (begin < end) LoadRoutes(groups, begin, end, first_routes);
  auto for_each_batch = [&](auto visit) {
    int2 routes[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) routes[i] = first_routes[i];
#pragma unroll 1
    for (int first = begin; first < end; first += 32 * kBatch) {
      int experts[kBatch];
      ToExperts<kExperts>(groups, routes, first, end, experts);
      if (first + 32 * kBatch < end) LoadRoutes(groups, first + 32 * kBatch, end, routes);
      visit(first + threadIdx.x % 32, experts);
    }
    __syncthreads();
  };

  for_each_expert([&](int expert) {
    for (auto& before : counts.before) before[expert] = 0;
    counts.is_wanted[expert] = false;
  });
  for_each_batch([&](int, int (&experts)[kBatch]) {
#pragma unroll
    for (int expert : experts) {
      if (expert >= 0) atomicAdd(&counts.before[warp][expert], 1);
    }
  });
  for_each_expert([&](int expert) {
    int total = 0;
    for (auto& before : counts.before)
      total += before[expert], before[expert] = total - before[expert];
    counts.starts[expert] = total;
  });
  if (warp == 0) {  // A prefix sum over the experts gives each its rows and its tiles.
    int rows_before = 0, tiles_before = 0;
    for (int first = 0; first < kExperts; first += 32) {
      const int expert = first + threadIdx.x, count = expert < kExperts ? counts.starts[expert] : 0;
      const int own_tiles = (count + kTileRows - 1) / kTileRows;
      int rows = count, tiles = own_tiles;
      for (int step = 1; step < 32; step *= 2) {
        const int more_rows = __shfl_up_sync(~0u, rows, step);
        const int more_tiles = __shfl_up_sync(~0u, tiles, step);
        if (threadIdx.x >= step) rows += more_rows, tiles += more_tiles;
      }
      const int start = rows_before + rows - count;
      if (expert < kExperts) counts.starts[expert] = start;
      for (int i = 0; i < own_tiles; ++i) {
        const int position = i % kBand,
                  left = min(count - i * kTileRows, (kBand - position) * kTileRows);
        groups.tiles[tiles_before + tiles - own_tiles + i] = {expert, start + i * kTileRows, left,
                                                              position};
      }
      rows_before += __shfl_sync(~0u, rows, 31), tiles_before += __shfl_sync(~0u, tiles, 31);
    }
    for (int i = tiles_before + threadIdx.x; i < groups.max_tiles; i += 32) groups.tiles[i] = {};
    if (threadIdx.x == 0) *groups.tile_count = tiles_before;
  }
  __syncthreads();
  choose(counts.is_wanted);
  __syncthreads();
  // Each step is taken for the whole batch, so that the latencies overlap.
  for_each_batch([&](int row, int (&experts)[kBatch]) {
    uint32_t same[kBatch];
    int before[kBatch] = {};
#pragma unroll
    for (int& expert : experts) expert = counts.is_wanted[max(expert, 0)] ? expert : -1;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) same[i] = __match_any_sync(~0u, experts[i]);
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (experts[i] >= 0 && CountLowerLanes(same[i]) == 0) {
        before[i] = atomicAdd(&counts.before[warp][experts[i]], __popc(same[i]));
      }
      __syncwarp();
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int position = counts.starts[max(experts[i], 0)] + CountLowerLanes(same[i]) +
                           __shfl_sync(~0u, before[i], __ffs(same[i]) - 1);
      if (experts[i] >= 0) groups.order[position] = row + 32 * i;
    }
  });
}

template <typename L, typename Counts>
__device__ void FillAllGroups(const Groups& groups, Counts& counts) {
  FillGroups<L>(groups, counts, [](bool* is_wanted) {
    for (int expert = threadIdx.x; expert < L::kExperts; expert += blockDim.x)
      is_wanted[expert] = true;
  });
}

// Locates a routed tile. The whole block calls it. False, in the whole cluster, if it has no rows.
// The first kScratchBytes of `shared` are free, and `L::kFoundOffset` has room for a `FoundGroup`.
template <int kScratchBytes, typename L>
__device__ bool LocateRouted(const Params<L>& params, char* shared, int rank, Tile& tile) {
  const int unit = blockIdx.x / L::kCluster;
  if (params.groups.is_grouping_launch) {
    using Counts = ExpertCounts<L::kExperts, L::kThreads / 32, kScratchBytes>;
    static_assert(sizeof(Counts) <= kScratchBytes);
    FillAllGroups<L>(params.groups, *reinterpret_cast<Counts*>(shared));
    return false;
  }
  if (unit >= CountUnits(params)) return false;
  tile = Locate(params, unit, rank);
  if (ReadsGroupTables(params)) return true;
  TakeGroup(params.groups, *reinterpret_cast<FoundGroup<L>*>(shared + L::kFoundOffset), tile);
  return tile.rows() > 0;
}

}  // namespace relax_blas::gemm
