// The persistent tile scheduler: which blocks of queries each CTA takes, and in what order.
//
// A work item is one block of one head's queries. A section's items run one block at a time across
// its heads. Under a causal mask a block's cost grows with its index. So sections run through their
// blocks in alternate directions, ending on the cheapest, and every other wave is dealt to the CTAs
// in reverse. Two successive waves then give each CTA about the same work.
#pragma once

#include "kernels/attention/hopper/schedule.h"
#include "kernels/attention/span.cuh"

namespace relax_blas::attention::hopper {

template <typename C, typename Visit>
__device__ void ForEachBlock(const Problem<C>& problem, const Schedule& schedule, Visit visit) {
  const uint32_t section_items = schedule.section_heads * schedule.blocks;
  for (uint32_t wave = 0;; ++wave) {
    const uint32_t item = wave * gridDim.x + (wave % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
    if (item >= schedule.items) return;
    const uint32_t section = item / section_items, index = item % section_items;
    const uint32_t first_head = section * schedule.section_heads;
    const uint32_t heads =
        min(schedule.section_heads, problem.sequences * problem.heads - first_head);
    const uint32_t head = first_head + index % heads;
    const bool ascends = C::kBounds && (schedule.sections - section) % 2 == 0;
    const int first_row =
        (ascends ? index / heads : schedule.blocks - 1 - index / heads) * C::kBlockM;
    visit(QueryBlock{int(head / problem.heads), int(head % problem.heads), 1, first_row,
                     min(C::kBlockM, problem.queries - first_row)});
  }
}

// Tiles of keys are visited from last to first, and are aligned to the span's end. So nothing after
// the span is read, where a cache may hold NaN, and the final tile may start before key 0.
template <typename C>
__device__ int TileCount(const Span& span) {
  return span.visited.empty() ? 0 : (span.visited.end - span.visited.begin - 1) / C::kBlockN + 1;
}

}  // namespace relax_blas::attention::hopper
