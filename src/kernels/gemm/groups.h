// Gathers the rows of a routed GEMM into tiles that have one expert each.
//
// A first launch of one block fills the tables, on the device, so nothing waits for the host and a
// captured graph follows new routes. The order of an expert's rows varies from run to run. No
// result does, as a row's sum does not depend on its place in a tile.
#pragma once

#include <algorithm>

#include "kernels/gemm/problem.h"

namespace relax_blas::gemm {

// The rows `order[start]` to `order[start + count - 1]`.
struct alignas(16) Group {
  int expert, start, count;
};

struct Groups {
  const char* routes;
  int64_t route_bytes;  // From row to row.
  bool is_wide;         // Whether a route has 64 bits.
  int rows, repeats;
  // Null where each row is a tile of its own.
  Group* tiles;
  int *order, *tile_count;
  int most_tiles;
  bool is_first_launch;
};

// Without `sorts` there are no tables, and no first launch.
inline Groups PlanGroups(const Problem& problem, int tile_rows, bool is_wide, bool sorts) {
  Groups groups{static_cast<const char*>(problem.routes.data),
                problem.routes.row_stride * (is_wide ? 8 : 4), is_wide};
  groups.rows = groups.most_tiles = problem.m;
  groups.repeats = problem.repeats;
  if (!sorts) return groups;
  groups.most_tiles = std::min(problem.m, problem.m / tile_rows + problem.batch);
  const int64_t bytes = groups.most_tiles * sizeof(Group) + (problem.m + 1) * sizeof(int);
  groups.tiles = static_cast<Group*>(problem.call->workspace(problem.call->context, bytes));
  groups.order = reinterpret_cast<int*>(groups.tiles + groups.most_tiles);
  groups.tile_count = groups.order + problem.m;
  return groups;
}

#ifdef __CUDACC__
template <int kExperts>
__device__ __forceinline__ int ExpertOf(const Groups& groups, int row) {
  const char* at = groups.routes + row * groups.route_bytes;
  const int64_t route =
      groups.is_wide ? *reinterpret_cast<const int64_t*>(at) : *reinterpret_cast<const int*>(at);
  const int rest = route % kExperts;
  return rest < 0 ? rest + kExperts : rest;
}

// For a whole block. `counts` is shared memory, with room for each expert.
template <int kExperts, int kTileRows>
__device__ void FillGroups(const Groups& groups, int* counts) {
  for (int expert = threadIdx.x; expert < kExperts; expert += blockDim.x) counts[expert] = 0;
  __syncthreads();
  // Several routes are loaded before the first is waited for.
  auto for_each_row = [&](auto visit) {
    constexpr int kAtOnce = 8;
    for (int first = threadIdx.x; first < groups.rows; first += kAtOnce * blockDim.x) {
      int experts[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        experts[i] = ExpertOf<kExperts>(groups, min(first + i * int(blockDim.x), groups.rows - 1));
      }
#pragma unroll
      for (int i = 0, row = first; i < kAtOnce; ++i, row += blockDim.x) {
        if (row < groups.rows) visit(row, experts[i]);
      }
    }
    __syncthreads();
  };
  for_each_row([&](int, int expert) { atomicAdd(counts + expert, 1); });
  if (threadIdx.x < 32) {
    int rows_before = 0, tiles_before = 0;
    for (int first = 0; first < kExperts; first += 32) {
      const int expert = first + threadIdx.x, count = expert < kExperts ? counts[expert] : 0;
      const int own_tiles = (count + kTileRows - 1) / kTileRows;
      int rows = count, tiles = own_tiles;
      for (int step = 1; step < 32; step *= 2) {
        const int more_rows = __shfl_up_sync(~0u, rows, step);
        const int more_tiles = __shfl_up_sync(~0u, tiles, step);
        if (threadIdx.x >= step) rows += more_rows, tiles += more_tiles;
      }
      const int start = rows_before + rows - count;
      if (expert < kExperts) counts[expert] = start;
      for (int i = 0; i < own_tiles; ++i) {
        groups.tiles[tiles_before + tiles - own_tiles + i] = {
            expert, start + i * kTileRows, min(kTileRows, count - i * kTileRows)};
      }
      rows_before += __shfl_sync(~0u, rows, 31), tiles_before += __shfl_sync(~0u, tiles, 31);
    }
    for (int i = tiles_before + threadIdx.x; i < groups.most_tiles; i += 32) groups.tiles[i] = {};
    if (threadIdx.x == 0) *groups.tile_count = tiles_before;
  }
  __syncthreads();
  for_each_row([&](int row, int expert) { groups.order[atomicAdd(counts + expert, 1)] = row; });
}
#endif

}  // namespace relax_blas::gemm
