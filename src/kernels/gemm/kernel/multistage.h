// The layout of the multistage GEMM, which refuses at compile time a tile that does not fit.
//
// Its `Config` adds:
//   kBlockK, kStages          A stage's extent along K, and the stages in shared memory.
//   kWarpsM, kWarpsN          How the warps divide the tile.
//   kBlocksPerSm              The blocks for which an SM has the registers and the shared memory.
//   kAKMajor, kBKMajor        Whether each operand is contiguous along K. Only halves may not be.
//   kWeightElement            The type in which the weights are multiplied.
//   kRaggedK                  Whether K may end inside a vector of 16 bytes.
//   kPromoted, kBlockScaled   For FP8: float32 accumulation, and scales for blocks of 128.
//   kStoreWidth               1, 2 or 4, which divides the outputs' N, strides and offsets.
#pragma once

#include "kernels/gemm/params.h"

namespace relax_blas::gemm {

// An operand's tile in a stage: lines along its contiguous axis, in vectors of 16 bytes. They are
// swizzled so that a warp has no bank conflict if it reads kUnit adjacent vectors of each line.
template <int kLineCount, int kLineBytes, int kUnit>
struct StageTile {
  static constexpr int kLines = kLineCount, kVectors = kLineBytes / 16;
  static constexpr int kBytes = kLines * kLineBytes;
  static_assert(kVectors >= kUnit && (kVectors & (kVectors - 1)) == 0);

  static constexpr uint32_t At(uint32_t line, uint32_t vector) {
    return line * kLineBytes + (vector ^ Swizzle(line)) * 16;
  }

  // `At` for a position that is further by so much. Neither sum may carry in its low three bits.
  static constexpr uint32_t Moved(uint32_t at, uint32_t lines, uint32_t vectors) {
    return (at ^ (vectors % 8 ^ Swizzle(lines)) * 16) + lines * kLineBytes + vectors / 8 * 128;
  }

 private:
  static constexpr uint32_t Swizzle(uint32_t line) {
    constexpr uint32_t kSpan = kVectors < 8 ? kVectors : 8;
    return line / (8 / kSpan) % (kSpan / kUnit) * kUnit;
  }
};

template <typename C>
struct MultistageLayout : BaseLayout<C> {
  using Base = BaseLayout<C>;
  using Base::kIsRouted, Base::kOutputN;
  using Sum = std::conditional_t<C::kElement == Element::kI8, int, float>;

  static constexpr int kThreads = 32 * C::kWarpsM * C::kWarpsN, kConsumers = kThreads;
  // The host cannot count a routed GEMM's tiles, and padding needs the workspace for itself.
  static constexpr bool kStreamsK = !kIsRouted && !C::kMayPad;

  // The weights are the MMA's first operand, since they can be dequantized into any register. So an
  // MMA takes a block of 16 weights and a group of 8 rows. The warps take 16 rows in turn.
  static constexpr int kWarpM = C::kTileM / C::kWarpsM, kWarpN = C::kTileN / C::kWarpsN;
  static constexpr int kRowGroups = kWarpM / 8, kColumnBlocks = kWarpN / 16;
  // A k-step is one MMA deep, or two for 32 codes. Its rows are loaded in parts, to save registers.
  static constexpr int kMmasPerStep = C::kWeightOnly ? 2 : 1;
  static constexpr int kStepK = kMmasPerStep * 32 / SizeOf(C::kElement);
  static constexpr int kPartGroups = std::min(kRowGroups, 8 / kMmasPerStep);
  static constexpr int kParts = kRowGroups / kPartGroups, kSteps = C::kBlockK / kStepK * kParts;

  static constexpr int kABits = 8 * SizeOf(C::kElement);
  static constexpr int kBBits = [] {
    if constexpr (C::kWeightOnly) return IsNibble(C::kCode) ? 4 : 8;
    return kABits;
  }();
  template <int kExtent, int kBits, bool kKMajor, int kUnit>
  using TileOf = StageTile<kKMajor ? kExtent : C::kBlockK,
                           (kKMajor ? C::kBlockK : kExtent) * kBits / 8, kUnit>;
  using ATile = TileOf<C::kTileM, kABits, C::kAKMajor, C::kWeightOnly ? 4 : 1>;
  using BTile = TileOf<C::kTileN, kBBits, C::kBKMajor, C::kWeightOnly ? kBBits / 4 : 1>;

  // Shared memory has the stages, their block scales, and a routed tile's `FoundGroup`.
  static constexpr int kStageBytes = ATile::kBytes + BTile::kBytes;
  static constexpr int kScaleOffset = C::kStages * kStageBytes;
  static constexpr int kScaleBytes = C::kBlockScaled ? (C::kTileM + 4) * 4 : 0;
  static constexpr int kFoundOffset = kScaleOffset + C::kStages * kScaleBytes;
  static constexpr int kSharedBytes = kFoundOffset + kIsRouted * (32 + 4 * C::kTileM + C::kExperts);

  // The accumulators reach the epilogue over the stages, in slices of as many rows as fit. The
  // padding avoids bank conflicts.
  static constexpr int kSliceStride = C::kTileN + 4;
  static constexpr int kSliceRows = [] {
    int rows = C::kTileM;
    while (rows * kSliceStride * 4 > kScaleOffset) rows /= 2;
    return rows;
  }();
  static constexpr int kRowsAtOnce = kThreads * C::kStoreWidth / kOutputN;
  static constexpr int kMaxRowsPerThread =
      std::clamp(kSliceRows / kRowsAtOnce, 1, C::kInputs > 2 ? 4 : 8);

  static_assert(kSharedBytes <= RELAX_BLAS_SHARED_BYTES, "the tile does not fit in shared memory");
  static_assert(C::kStages >= 3 && C::kBlockK % (2 * kStepK) == 0);
  static_assert(kWarpM % 16 == 0 && kWarpN % 16 == 0 && kSliceRows >= 16 * C::kWarpsM);
  static_assert(kRowsAtOnce <= kSliceRows || kSliceRows == C::kTileM);
  static_assert(!C::kBlockScaled || (128 % kOutputN == 0 && 128 % C::kBlockK == 0 &&
                                     C::kTileM <= kThreads && kParts == 1));
};

}  // namespace relax_blas::gemm
