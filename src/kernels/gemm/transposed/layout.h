// The threads and the shared memory of the transposed kernel.
//
// It shares the Hopper kernel's parameters, launch, scheduler and ring of stages, so its layout has
// the names that those read. A tile is kTileM rows of `a` by kTileN rows of the weights.
#pragma once

#include "kernels/gemm/hopper/layout.h"

namespace relax_blas::hopper::transposed {

template <typename Config>
struct Layout : Config {
  using C = Config;
  static constexpr bool kIsRouted = C::kExperts > 0, kIsPersistent = false, kTmaStore = false;
  static constexpr int kPair = 1, kCluster = C::kSplitK, kChunkN = 0;
  // MMAs of 64 weights for each warpgroup.
  static constexpr int kRowBlocks = C::kTileN / 64 / C::kWarpgroups, kAccumulators = C::kTileM / 2;
  // Then the loaders are a whole warpgroup, which can give its registers away.
  static constexpr bool kIsLarge = kRowBlocks * kAccumulators > 64;
  static constexpr int kConsumers = 128 * C::kWarpgroups, kLoaders = kIsLarge ? 128 : 32;
  static constexpr int kThreads = kConsumers + kLoaders;
  // With two, one block's start and end hide behind the other's loop, or the previous launch's.
  static constexpr int kBlocksPerSm = C::kTileN <= 128 && C::kTileM <= 64 ? 2 : 1;
  static constexpr int kOutputN = C::kGated ? C::kTileN / 2 : C::kTileN;
  static constexpr int kOutputs = C::kGated ? 1 : C::kProducts;

  // A stage has a slab of lines for each 64 of its k-block, and one line of codes for each weight.
  static constexpr int kBlockK = std::min(C::kTileM <= 32    ? 256
                                          : C::kTileM <= 128 ? 128
                                                             : 64,
                                          IsNibble(C::kCode) ? 256 : 128);
  static constexpr int kCodeBytes = kBlockK >> IsNibble(C::kCode), kABox = C::kTileM;
  static constexpr int kSlabBytes = C::kTileM * kLineBytes;
  static constexpr int kABytes = kBlockK / 64 * kSlabBytes, kBBytes = C::kTileN * kCodeBytes;
  static constexpr int kMaxStages = 8, kTailBytes = 1024 + C::kExperts;
  static constexpr int kFreeBytes = (kBlocksPerSm > 1 ? 113 : 227) * 1024 - kTailBytes;
  static constexpr int kStages = std::min(kMaxStages, kFreeBytes / (kABytes + kBBytes));

  // The sums take the place of the stages in the end. The padding spreads them over the banks.
  static constexpr int kSumsStride = C::kTileN + 4;
  static constexpr int kBOffset = kStages * kABytes;
  static constexpr int kBarrierOffset =
      std::max(kBOffset + kStages * kBBytes, C::kTileM * kSumsStride * 4);
  static constexpr int kFoundOffset = kBarrierOffset + 2 * kMaxStages * 8;
  static constexpr int kUsedBytes = kBarrierOffset + kTailBytes;

  static_assert(kStages >= 2 && kBarrierOffset <= kFreeBytes, "the tile does not fit");
  static_assert(kRowBlocks * 64 * C::kWarpgroups == C::kTileN &&
                (!kIsLarge || C::kWarpgroups == 2));
};

}  // namespace relax_blas::hopper::transposed
