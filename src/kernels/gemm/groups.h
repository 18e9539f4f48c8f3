// Gathers the rows of a routed GEMM into tiles that have one expert each.
//
// It happens on the device, so nothing waits for the host and a captured graph follows new routes.
// An expert's rows keep their order. There are three ways to learn a tile:
// - With few rows, each block finds its own (`FindGroup`).
// - Every block of a persistent kernel fills the tables as far as it reads them (`FillGroups`).
// - Otherwise a first launch of one block fills them whole.
#pragma once

#include <algorithm>

#include "kernels/gemm/problem.h"

namespace relax_blas::gemm {

// Up to here, reading all the routes in every block costs less than a launch.
constexpr int kFewRoutes = 256;

// So many rows stay in L2 while the weights pass by.
constexpr int kBandRows = 2048;

// A tile's rows begin at `order[start]`. It is the `place`th of a band of one expert's rows, of
// which `count` are in it and in the later tiles.
struct alignas(16) Group {
  int expert, start, count, place;
};

struct Groups {
  const char* routes;
  int64_t route_bytes;  // From row to row.
  bool is_wide;         // Whether a route has 64 bits.
  int rows, repeats;
  // Null where the blocks find their groups.
  Group* tiles;
  int *order, *tile_count;
  int most_tiles;
  bool is_first_launch;
};

inline Groups PlanGroups(const Problem& problem, int tile_rows, bool is_wide, bool is_persistent) {
  Groups groups{static_cast<const char*>(problem.routes.data),
                problem.routes.row_stride * (is_wide ? 8 : 4), is_wide};
  groups.rows = problem.m, groups.repeats = problem.repeats;
  groups.most_tiles = std::min(problem.m, problem.m / tile_rows + problem.batch);
  if (!is_persistent && problem.m <= kFewRoutes) return groups;
  const int64_t bytes = groups.most_tiles * sizeof(Group) + (problem.m + 1) * sizeof(int);
  groups.tiles = static_cast<Group*>(problem.call->workspace(problem.call->context, bytes));
  groups.order = reinterpret_cast<int*>(groups.tiles + groups.most_tiles);
  groups.tile_count = groups.order + problem.m;
  groups.is_first_launch = !is_persistent;
  return groups;
}

}  // namespace relax_blas::gemm
