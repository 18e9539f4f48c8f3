// The layout of the Hopper GEMM, which refuses at compile time a tile that does not fit.
//
// Its `Config` adds:
//   kSchedule, Mma                 How the warpgroups share tiles, and their instruction.
//   kAKMajor, kBKMajor             Whether each operand is contiguous along K.
//   kPromoted, kBlockScaled        For FP8: float32 accumulation, and scales for blocks of 128.
//   kEvenOutput, kAlignedOutput    Whether the outputs' rows are multiples of 2, and of 8 elements.
#pragma once

#include <numeric>

#include "kernels/gemm/mainloop/tensor_maps.h"

namespace relax_blas::gemm {

enum class Schedule {
  // Two warpgroups take turns at whole tiles: one's epilogue hides behind the other's MMAs.
  kPingPong,
  // Two warpgroups split the rows of a larger tile.
  kCooperative,
  // For few rows: one warpgroup streams a narrow strip of the weights, two blocks to an SM.
  kStreaming,
};

template <typename C>
struct HopperLayout : BaseLayout<C> {
  using Base = BaseLayout<C>;
  using Base::kIsRouted, Base::kMulticast, Base::kCluster, Base::kOutputN;
  using TensorMap = sm90::Map;

  static constexpr bool kPingPong = C::kSchedule == Schedule::kPingPong;
  static constexpr bool kStreaming = C::kSchedule == Schedule::kStreaming;
  static constexpr int kWarpgroups = kStreaming ? 1 : 2;
  static constexpr int kGroupsPerTile = kPingPong ? 1 : kWarpgroups;
  static constexpr int kConsumers = 128 * kWarpgroups;
  // The first producer warp issues TMA, and the others copy block scales.
  static constexpr int kThreads = kConsumers + (!kStreaming ? 128 : C::kBlockScaled ? 64 : 32);
  static constexpr int kScaleProducers = kThreads - kConsumers - 32;
  // With routes a whole warpgroup gathers `a`, and needs more registers.
  static constexpr int kProducerThreads = 128, kProducerRegisters = kIsRouted ? 56 : 40;
  static constexpr int kConsumerRegisters = 252 - kProducerRegisters / 2;
  // The arrivals that make a stage full: of TMA's thread, and of each thread that gathers rows or
  // each warp that copies scales.
  static constexpr int kArrivals = 1 + (kIsRouted ? 128 : kScaleProducers / 32 * C::kBlockScaled);
  static constexpr bool kIsPersistent = !kStreaming && C::kSplitK == 1;
  static constexpr int kBlocksPerSm = 1;

  // A k-block is one line in each row.
  static constexpr int kBlockK = kLineBytes / SizeOf(C::kElement);
  // MMAs of 64 rows for each warpgroup. A streaming tile may be shorter than its MMA.
  static constexpr int kRowBlocks = (C::kTileM / kGroupsPerTile + 63) / 64;
  static constexpr int kAccumulators = C::kTileN / 2;
  // A promoted MMA has accumulators of its own, which leave room for only half of 256 columns.
  static constexpr int kMmaN = C::kPromoted && C::kTileN == 256 ? 128 : C::kTileN;
  static constexpr bool kIsInteger = C::kElement == Element::kI8;

  // The rows that one TMA copy moves. The two blocks of a cluster each multicast half.
  static constexpr int kABox = C::kAKMajor ? C::kTileM / C::kClusterN : 64;
  static constexpr int kBBox = !C::kBKMajor ? 64 : C::kGated ? kOutputN : C::kTileN / C::kClusterM;

  // A warp stores its rows in chunks of 16 x kChunkN: by TMA, or if they are routed or of bytes
  // in vectors of eight elements.
  static constexpr bool kStoresVectors =
      C::kAlignedOutput && SizeOf(C::kOutput) <= 2 && !kStreaming;
  static constexpr bool kTmaStore = kStoresVectors && SizeOf(C::kOutput) == 2 && !kIsRouted;
  // Unaligned rows are staged in shared memory too, so that a warp's stores coalesce.
  static constexpr bool kStoresLines =
      !C::kAlignedOutput && SizeOf(C::kOutput) == 2 && !kStreaming && !kIsRouted;
  static constexpr int kChunkN = kOutputN % 64 == 0 ? 64 : kOutputN % 32 == 0 ? 32 : 16;
  static constexpr int kChunkBytes = 16 * kChunkN * 2;
  static constexpr int kChunks = kRowBlocks * kOutputN / kChunkN;

  static constexpr bool kHasTile = CountInputs<C>(Access::kTile) > 0;

  // Shared memory, in order. The MMA of a short tile reads on past A, and ignores those rows.
  static constexpr int kABytes = C::kTileM * kLineBytes, kBBytes = C::kTileN * kLineBytes;
  static constexpr int kBufferBytes = 4 * kWarpgroups * kChunkBytes;
  // A slot has a k-block's scales: one for each row, then one for each segment of the columns,
  // which lies within one block of one weight. Its length avoids bank conflicts in the copies.
  static constexpr int kScaleRows = kRowBlocks * kGroupsPerTile * 64;
  static constexpr int kSegmentN = std::gcd(kOutputN, 128), kSegments = C::kTileN / kSegmentN;
  static constexpr int kScaleBytes = C::kBlockScaled ? (kScaleRows + 4) * 4 : 0;
  // The scales of so many k-blocks are copied at once, as a row's lie in one sector. So their ring
  // is longer than that of the stages: by two groups, as they are copied a group early.
  static constexpr int kScaleGroup = 8, kSpareSlots = 2 * kScaleGroup;
  static constexpr int kSpareScaleBytes = (kSpareSlots + 3) * kScaleBytes;  // To whole quads.
  static constexpr int kColumnBytes =
      kWarpgroups * CountInputs<C>(Access::kPerColumn) * kOutputN * 4;
  static constexpr int kMaxStages = 24, kBarrierBytes = (2 * kMaxStages + 8) * 8;

  // Streaming leaves room for a second block, which may be the next launch's.
  static constexpr int kFreeBytes =
      (kStreaming ? 112 : 227) * 1024 - kSpareScaleBytes - kColumnBytes - kBarrierBytes;
  static constexpr int kStageBytes = kABytes + kBBytes + kScaleBytes;
  // An input tile gets the buffers that four stages leave, and arrives in as many rounds as needed.
  static constexpr int kTileBuffers = (kFreeBytes - 4 * kStageBytes) / kBufferBytes;
  // A fourth stage is worth more than a second buffer.
  static constexpr int kWanted = kHasTile ? std::max(2, kTileBuffers) : kTileBuffers == 1 ? 1 : 2;
  static constexpr int kBuffers = kTmaStore ? std::min(kChunks, kWanted) : kStoresLines;
  static constexpr int kStages =
      std::min(kMaxStages, (kFreeBytes - kBuffers * kBufferBytes) / kStageBytes);

  static constexpr int kScaleSlots = (kStages + kSpareSlots + 3) / 4 * 4;

  static constexpr int kBOffset = kStages * kABytes;
  static constexpr int kBufferOffset = kBOffset + kStages * kBBytes;
  static constexpr int kScaleOffset = kBufferOffset + kBuffers * kBufferBytes;
  static constexpr int kColumnOffset = kScaleOffset + kScaleSlots * kScaleBytes;
  static constexpr int kBarrierOffset = kColumnOffset + kColumnBytes;
  static constexpr int kSharedBytes = kBarrierOffset + kBarrierBytes;
  static constexpr int kExclusiveBytes = kStreaming ? 114 * 1024 : 0;

  static_assert(kStages >= 2, "the tile does not fit in shared memory");
  static_assert(kABox % 8 == 0 && C::kTileM % kABox == 0 && kBBox % 8 == 0 &&
                kOutputN % kBBox == 0);
  static_assert(kMulticast <= 2 &&
                (C::kSplitK == 1 || (kMulticast == 1 && !kPingPong && !kHasTile)));
  static_assert(!kIsRouted || (!kStreaming && C::kTileN % 64 == 0 && kCluster == 1));
  static_assert(!C::kBlockScaled || kSegments <= 4);
  static_assert(!kHasTile || kTmaStore);
  static_assert(!(kStoresVectors || kStoresLines) || kChunkN >= 32);
};

}  // namespace relax_blas::gemm
