// The order of the work items of dense attention. An item is one block of one head's rows.
//
// A section is a run of heads that are in flight together, so that their K and V stay in L2. Its
// items run one block at a time across its heads. Under a causal mask a block's cost grows with its
// index, so sections run through their blocks in alternate directions, ending on the cheapest.
#pragma once

#include <algorithm>

#include "kernels/attention/problem.h"

namespace relax_blas::attention {

// The K and V of a section should fit this much of L2.
constexpr int64_t kSectionBytes = 24 << 20;

// Where a block packs the query heads of a KV head into its rows, those count as one head.
struct Schedule {
  int heads, blocks, items;  // `blocks` are those of one head.
  int sections, section_heads;

  struct Item {
    uint32_t head, block;
  };

#ifdef __CUDACC__
  __device__ Item At(uint32_t item, bool alternates) const {
    const uint32_t section_items = section_heads * blocks;
    const uint32_t section = item / section_items, index = item % section_items;
    const uint32_t first_head = section * section_heads;
    const uint32_t count = min(section_heads, heads - first_head);
    const bool ascends = alternates && (sections - section) % 2 == 0;
    return {first_head + index % count, ascends ? index / count : blocks - 1 - index / count};
  }
#endif
};

// A block has the queries of `packed` heads. Returns false if there are too many items.
template <typename C>
bool MakeSchedule(const Problem<C>& p, int packed, Schedule& schedule) {
  const int kv_heads = p.sequences * p.heads / p.group;
  schedule.heads = p.sequences * p.heads / packed;
  schedule.blocks = abi::CeilDiv(p.queries * packed, C::kBlockM);
  if (int64_t{schedule.blocks} * schedule.heads >= kMaxIndex) return false;
  schedule.items = schedule.blocks * schedule.heads;
  // Without a bound all blocks cost the same, so there is nothing to balance across KV heads.
  const int64_t head_bytes = std::max<int64_t>(p.keys, 1) * kCachedBytes<C>;
  const int64_t fitting = C::kBounds ? std::max<int64_t>(kSectionBytes / head_bytes, 1) : 1;
  schedule.sections = abi::CeilDiv(kv_heads, fitting);
  schedule.section_heads = abi::CeilDiv(kv_heads, schedule.sections) * p.group / packed;
  return true;
}

}  // namespace relax_blas::attention
