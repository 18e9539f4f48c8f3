// Stream-K: where the last wave's tiles would leave SMs idle, more blocks share their k-blocks.
//
// The first `whole_units` blocks compute a tile each. The k-blocks of the other tiles, end to end,
// are divided evenly among `blocks` more. The block that has a tile's last k-block adds the partial
// sums of those before it, in a fixed order, and runs the epilogue. The host decides at each
// launch, so one binary fills any number of SMs at any M.
#pragma once

#include <algorithm>

#include "kernels/gemm/problem.h"

namespace relax_blas::gemm {

struct StreamK {
  int whole_units, blocks;
  // For each of those blocks: the sums that it hands over, and whether they are there.
  char* partials;
  uint64_t* flags;
};

// The number of blocks that finishes the last `tiles` soonest. It is `tiles` if sharing does not
// pay.
template <typename L>
int CountSharingBlocks(int tiles, int k_blocks, int sm_count) {
  // Times are in elements of K that an SM could multiply meanwhile, and were fitted on Hopper. One
  // block cannot keep busy an SM that has room for more. Short tiles wait for the weights instead,
  // which a part of the SMs can read as fast as all.
  constexpr double kHandOver = 224, kEachPartial = 96, kAlone = L::kBlocksPerSm > 1 ? 1.2 : 1;
  constexpr double kLoading = 96.0 / std::max(L::kTileM, 48) * L::kBBits / L::kABits;
  constexpr int kMostPartials = 16, kDepth = L::kBlockK * L::kABits / 16;
  const int slots = sm_count * L::kBlocksPerSm;
  const double loading = kLoading * tiles * k_blocks * kDepth / sm_count;
  auto time = [&](int blocks) {
    const int together = abi::CeilDiv(blocks, sm_count), parts = abi::CeilDiv(blocks, tiles);
    const double each = abi::CeilDiv(int64_t{tiles} * k_blocks, blocks) * kDepth;
    const double multiplying = each * (together > 1 ? together : kAlone);
    const int partials = parts - (blocks % tiles == 0), pieces = (parts > 1) + (blocks % tiles > 0);
    // <cmath> would take a tenth of a kernel's compile time.
    return __builtin_sqrt(__builtin_hypot(multiplying * multiplying, loading * loading)) +
           pieces * kHandOver + partials * kEachPartial;
  };
  int best = tiles;
  auto consider = [&](int blocks) {
    const bool fits = blocks > tiles && blocks <= std::min(k_blocks, kMostPartials) * tiles;
    if (fits && time(blocks) < time(best)) best = blocks;
  };
  for (int blocks = 2 * tiles; blocks <= slots && blocks <= kMostPartials * tiles;
       blocks += tiles) {
    consider(blocks);
  }
  for (int blocks = sm_count; blocks <= slots; blocks += sm_count) consider(blocks);
  return best;
}

template <typename L>
StreamK PlanStreamK(const abi::Call& call, int units, int k_blocks) {
  const int slots = call.sm_count * L::kBlocksPerSm, tiles = units % slots;
  // The device divides the k-blocks with 32-bit arithmetic.
  if (tiles == 0 || int64_t{tiles} * k_blocks * slots >= INT32_MAX) return {units};
  const int blocks = CountSharingBlocks<L>(tiles, k_blocks, call.sm_count);
  if (blocks == tiles) return {units};
  const int64_t bytes = int64_t{blocks} * L::kTileM * L::kTileN * 4;
  auto* space = static_cast<char*>(call.workspace(call.context, bytes + blocks * sizeof(uint64_t)));
  return {units - tiles, blocks, space, reinterpret_cast<uint64_t*>(space + bytes)};
}

}  // namespace relax_blas::gemm
