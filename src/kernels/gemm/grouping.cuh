// Finds and fills the `Groups` of a routed GEMM. A whole block calls each function.
#pragma once

#include "kernels/gemm/groups.h"

namespace relax_blas::gemm {

// Those of 32 * kCount rows from `first` on, of which each lane takes every 32nd. None is waited
// for, so a narrow one is not yet widened.
template <int kCount>
__device__ __forceinline__ void LoadRoutes(const Groups& groups, int first, int end,
                                           int2 (&routes)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const int row = min(first + 32 * i + int(threadIdx.x % 32), end - 1);
    const char* at = groups.routes + row * groups.route_bytes;
    routes[i].x = *reinterpret_cast<const int*>(at);
    routes[i].y = *reinterpret_cast<const int*>(at + 4 * groups.is_wide);
  }
}

// Beyond `end` the expert is -1.
template <int kExperts, int kCount>
__device__ __forceinline__ void ToExperts(const Groups& groups, const int2 (&routes)[kCount],
                                          int first, int end, int (&experts)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const int64_t high = groups.is_wide ? routes[i].y : routes[i].x >> 31;
    const int64_t route = high * (int64_t{1} << 32) + uint32_t(routes[i].x);
    const int rest = kExperts & (kExperts - 1) ? route % kExperts : routes[i].x & (kExperts - 1);
    experts[i] = first + 32 * i + threadIdx.x % 32 >= end ? -1 : rest < 0 ? rest + kExperts : rest;
  }
}

__device__ __forceinline__ int CountLowerLanes(uint32_t lanes) {
  return __popc(lanes & ((1u << threadIdx.x % 32) - 1));
}

template <int kExperts, int kTileRows>
struct FoundGroup {
  Group group;
  int order[kTileRows];
  uint8_t counts[kExperts];
};

// The `index`th tile, in the order of their first rows. It may be empty. `found` is shared memory.
template <int kExperts, int kTileRows>
__device__ __forceinline__ void FindGroup(const Groups& groups, int index,
                                          FoundGroup<kExperts, kTileRows>& found) {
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
      const int place = count + CountLowerLanes(followers);
      if (follows && place < kTileRows) found.order[place] = row;
      count += __popc(followers);
    }
    if (threadIdx.x == 0) found.group = {expert, 0, min(count, kTileRows)};
  }
  __syncthreads();
}

// Shared memory for a counting sort, in which each of the first warps has a stretch of the rows.
template <int kExperts, int kMostWarps, int kMostBytes>
struct Tally {
  static constexpr int kWarps = std::clamp(kMostBytes / (4 * kExperts) - 2, 1, kMostWarps);
  int before[kWarps][kExperts];  // The expert's rows before the warp's next one.
  int starts[kExperts];
  bool is_wanted[kExperts];
};

// Fills the tiles, and then the order of those experts that `choose(is_wanted)` marks. Blocks that
// do so at the same time write the same values.
template <int kExperts, int kTileRows, typename Tally, typename Choose>
__device__ void FillGroups(const Groups& groups, Tally& tally, Choose choose) {
  constexpr int kWarps = Tally::kWarps, kAtOnce = 8, kBand = kBandRows / kTileRows;
  const int warp = threadIdx.x / 32, stretch = (groups.rows + 32 * kWarps - 1) / (32 * kWarps) * 32;
  auto for_each_expert = [&](auto visit) {
    for (int expert = threadIdx.x; expert < kExperts; expert += blockDim.x) visit(expert);
    __syncthreads();
  };
  // The next rows are on their way while some are visited.
  const int begin = warp * stretch, end = warp < kWarps ? min(groups.rows, begin + stretch) : 0;
  int2 first_routes[kAtOnce];
  if (begin < end) LoadRoutes(groups, begin, end, first_routes);
  auto for_each_batch = [&](auto visit) {
    int2 routes[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) routes[i] = first_routes[i];
#pragma unroll 1
    for (int first = begin; first < end; first += 32 * kAtOnce) {
      int experts[kAtOnce];
      ToExperts<kExperts>(groups, routes, first, end, experts);
      if (first + 32 * kAtOnce < end) LoadRoutes(groups, first + 32 * kAtOnce, end, routes);
      visit(first + threadIdx.x % 32, experts);
    }
    __syncthreads();
  };

  for_each_expert([&](int expert) {
    for (auto& counts : tally.before) counts[expert] = 0;
    tally.is_wanted[expert] = false;
  });
  for_each_batch([&](int, int (&experts)[kAtOnce]) {
#pragma unroll
    for (int expert : experts) {
      if (expert >= 0) atomicAdd(&tally.before[warp][expert], 1);
    }
  });
  for_each_expert([&](int expert) {
    int total = 0;
    for (auto& counts : tally.before)
      total += counts[expert], counts[expert] = total - counts[expert];
    tally.starts[expert] = total;
  });
  if (warp == 0) {
    int rows_before = 0, tiles_before = 0;
    for (int first = 0; first < kExperts; first += 32) {
      const int expert = first + threadIdx.x, count = expert < kExperts ? tally.starts[expert] : 0;
      const int own_tiles = (count + kTileRows - 1) / kTileRows;
      int rows = count, tiles = own_tiles;
      for (int step = 1; step < 32; step *= 2) {
        const int more_rows = __shfl_up_sync(~0u, rows, step);
        const int more_tiles = __shfl_up_sync(~0u, tiles, step);
        if (threadIdx.x >= step) rows += more_rows, tiles += more_tiles;
      }
      const int start = rows_before + rows - count;
      if (expert < kExperts) tally.starts[expert] = start;
      for (int i = 0; i < own_tiles; ++i) {
        const int place = i % kBand, left = min(count - i * kTileRows, (kBand - place) * kTileRows);
        groups.tiles[tiles_before + tiles - own_tiles + i] = {expert, start + i * kTileRows, left,
                                                              place};
      }
      rows_before += __shfl_sync(~0u, rows, 31), tiles_before += __shfl_sync(~0u, tiles, 31);
    }
    for (int i = tiles_before + threadIdx.x; i < groups.most_tiles; i += 32) groups.tiles[i] = {};
    if (threadIdx.x == 0) *groups.tile_count = tiles_before;
  }
  __syncthreads();
  choose(tally.is_wanted);
  __syncthreads();
  // Each step is taken for the whole batch, so that their waits overlap.
  for_each_batch([&](int row, int (&experts)[kAtOnce]) {
    uint32_t same[kAtOnce];
    int before[kAtOnce] = {};
#pragma unroll
    for (int& expert : experts) expert = tally.is_wanted[max(expert, 0)] ? expert : -1;
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) same[i] = __match_any_sync(~0u, experts[i]);
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (experts[i] >= 0 && CountLowerLanes(same[i]) == 0) {
        before[i] = atomicAdd(&tally.before[warp][experts[i]], __popc(same[i]));
      }
      __syncwarp();
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int place = tally.starts[max(experts[i], 0)] + CountLowerLanes(same[i]) +
                        __shfl_sync(~0u, before[i], __ffs(same[i]) - 1);
      if (experts[i] >= 0) groups.order[place] = row + 32 * i;
    }
  });
}

template <int kExperts, int kTileRows, typename Tally>
__device__ void FillAllGroups(const Groups& groups, Tally& tally) {
  FillGroups<kExperts, kTileRows>(groups, tally, [](bool* is_wanted) {
    for (int expert = threadIdx.x; expert < kExperts; expert += blockDim.x)
      is_wanted[expert] = true;
  });
}

}  // namespace relax_blas::gemm
