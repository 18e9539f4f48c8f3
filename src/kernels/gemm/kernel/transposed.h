// The layout of the transposed GEMM, whose tile is kTileM rows of `a` by kTileN rows of weights.
//
// Its `Config` is Hopper's, with kWarpgroups in place of a schedule.
#pragma once

#include "kernels/gemm/mainloop/tensor_maps.h"

namespace relax_blas::gemm {

template <typename C>
struct TransposedLayout : BaseLayout<C> {
  using TensorMap = sm90::Map;
  static constexpr bool kTmaStore = false;
  // MMAs of 64 weights for each warpgroup.
  static constexpr int kRowBlocks = C::kTileN / 64 / C::kWarpgroups, kAccumulators = C::kTileM / 2;
  // A large tile's producers are a whole warpgroup, which can give its registers to the consumers.
  static constexpr bool kIsLarge = kRowBlocks * kAccumulators > 64;
  static constexpr int kConsumers = 128 * C::kWarpgroups, kProducerThreads = kIsLarge ? 128 : 32;
  static constexpr int kThreads = kConsumers + kProducerThreads;
  // With two, a block's prologue and epilogue hide behind the other's mainloop.
  static constexpr int kBlocksPerSm = C::kTileN <= 128 && C::kTileM <= 64 ? 2 : 1;
  static constexpr int kStoreWidth = 2, kMaxRowsPerThread = kIsLarge ? 8 : 4;

  // A stage has a slab of `a` for each 64 along K, and kCodeBytes of codes for each weight.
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

  // The partial sums later overwrite the stages. Their padding avoids bank conflicts.
  static constexpr int kPartialsStride = C::kTileN + 4;
  static constexpr int kBOffset = kStages * kABytes;
  static constexpr int kBarrierOffset =
      std::max(kBOffset + kStages * kBBytes, C::kTileM * kPartialsStride * 4);
  static constexpr int kFoundOffset = kBarrierOffset + 2 * kMaxStages * 8;
  static constexpr int kSharedBytes = kBarrierOffset + kTailBytes;

  static_assert(kStages >= 2 && kBarrierOffset <= kFreeBytes, "the tile does not fit");
  static_assert(kRowBlocks * 64 * C::kWarpgroups == C::kTileN &&
                (!kIsLarge || C::kWarpgroups == 2));
};

}  // namespace relax_blas::gemm
