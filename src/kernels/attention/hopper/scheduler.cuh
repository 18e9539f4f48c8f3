// The persistent tile scheduler: which blocks of queries each CTA takes, and in what order.
//
// The items of schedule.h are dealt to the CTAs in waves, and every other wave in reverse. Under a
// causal mask two successive waves then give each CTA about the same work.
#pragma once

#include "kernels/attention/schedule.h"
#include "kernels/attention/span.cuh"

namespace relax_blas::attention::hopper {

template <typename C, typename Visit>
__device__ void ForEachBlock(const Problem<C>& problem, const Schedule& schedule, Visit visit) {
  for (uint32_t wave = 0;; ++wave) {
    const uint32_t index = wave * gridDim.x + (wave % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
    if (index >= schedule.items) return;
    const Schedule::Item item = schedule.At(index, C::kBounds);
    const int first_row = item.block * C::kBlockM;
    visit(QueryBlock{int(item.head / problem.heads), int(item.head % problem.heads), 1, first_row,
                     min(C::kBlockM, problem.queries - first_row)});
  }
}

template <typename C>
__device__ int TileCount(const Span& span) {
  return span.visited.empty() ? 0 : (span.visited.end - span.visited.begin - 1) / C::kBlockN + 1;
}

// The first key of the last tile. Tiles are visited from last to first. Dense ones are aligned to
// the span's end, so nothing after the span is read, where a cache may hold NaN, and the final tile
// may start before key 0. Paged ones are aligned to its begin, which is the edge of a page.
template <typename C>
__device__ int LastTileStart(const Span& span) {
  return C::kPaged ? span.visited.begin + (TileCount<C>(span) - 1) * C::kBlockN
                   : span.visited.end - C::kBlockN;
}

}  // namespace relax_blas::attention::hopper
