// Groups the rows of a routed GEMM into tiles that have one expert each.
//
// That happens on the device, so nothing waits for the host and a captured graph follows new
// routes. An expert's rows keep their order. grouping.cuh has three ways to do it:
// - With few rows, each block finds its own group (`FindGroup`).
// - Each block of a persistent kernel fills as much of the tables as it reads (`FillGroups`).
// - Otherwise a grouping launch of one block fills the whole tables (`FillAllGroups`).
#pragma once

#include <algorithm>

#include "kernels/gemm/problem.h"

namespace relax_blas::gemm {

// Up to here, reading all the routes in every block costs less than a launch.
constexpr int kFewRoutes = 256;

// A band is this many rows of `a`, which stay in L2 while the weights stream past.
constexpr int kBandRows = 2048;

// One tile, whose rows begin at `order[start]`. `count` runs to the end of the expert's band, and
// so also covers the later tiles of that band.
struct alignas(16) Group {
  int expert, start, count, index_in_band;
};

struct Groups {
  const char* routes;
  int64_t route_stride;  // In bytes.
  bool is_int64;
  int rows, repeats;
  // The tables, which are null if each block finds its own group. `order` has the rows by expert.
  Group* tiles;
  int *order, *tile_count;
  int max_tiles;
  bool is_grouping_launch;
};

inline Groups PlanGroups(const Problem& problem, int tile_rows, bool is_int64, bool is_persistent) {
  Groups groups{};
  groups.routes = static_cast<const char*>(problem.routes.data), groups.is_int64 = is_int64;
  groups.route_stride = problem.routes.row_stride * (is_int64 ? 8 : 4);
  groups.rows = problem.m, groups.repeats = problem.repeats;
  groups.max_tiles = std::min(problem.m, problem.m / tile_rows + problem.batch);
  if (!is_persistent && problem.m <= kFewRoutes) return groups;
  const int64_t bytes = groups.max_tiles * sizeof(Group) + (problem.m + 1) * sizeof(int);
  groups.tiles = static_cast<Group*>(problem.call->workspace(problem.call->context, bytes));
  groups.order = reinterpret_cast<int*>(groups.tiles + groups.max_tiles);
  groups.tile_count = groups.order + problem.m;
  groups.is_grouping_launch = !is_persistent;
  return groups;
}

}  // namespace relax_blas::gemm
