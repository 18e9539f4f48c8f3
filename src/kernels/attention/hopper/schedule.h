// The parameters of the persistent tile scheduler in scheduler.cuh, which the host computes.
#pragma once

#include <algorithm>

#include "kernels/attention/problem.h"

namespace relax_blas::attention::hopper {

// A section is a run of heads that are in flight together. Its K and V should fit this much of L2.
constexpr int64_t kSectionBytes = 24 << 20;

struct Schedule {
  int blocks, items;  // Blocks of queries in one head, and in all of them.
  int sections, section_heads;
};

// Returns false if there are too many items.
template <typename C>
bool MakeSchedule(const Problem<C>& p, Schedule& schedule) {
  const int heads = p.sequences * p.heads, kv_heads = heads / p.group;
  schedule.blocks = abi::CeilDiv(p.queries, C::kBlockM);
  if (int64_t{schedule.blocks} * heads >= kMaxIndex) return false;
  schedule.items = schedule.blocks * heads;
  // Without a bound all blocks cost the same, so there is nothing to balance across KV heads.
  const int64_t head_bytes = std::max<int64_t>(p.keys, 1) * (C::kHeadDim + C::kHeadDimV) * 2;
  const int64_t fitting = C::kBounds ? std::max<int64_t>(kSectionBytes / head_bytes, 1) : 1;
  schedule.sections = abi::CeilDiv(kv_heads, fitting);
  schedule.section_heads = abi::CeilDiv(kv_heads, schedule.sections) * p.group;
  return true;
}

}  // namespace relax_blas::attention::hopper
