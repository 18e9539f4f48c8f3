// What the host and the device code of the Hopper kernel agree on.
//
// relax_blas/backends/generated/gemm/hopper.py writes a `Config` from the description and the
// tactic. `Layout` derives the threads and the shared memory from it, and refuses at compile time
// what does not fit. Sizes and strides arrive at run time in `Params`, so one binary serves many
// shapes.
#pragma once

#include <algorithm>
#include <type_traits>

#include "kernels/gemm/groups.h"
#include "kernels/gemm/hopper/padding.h"
#include "kernels/sm90/tensor_map.h"

namespace relax_blas::hopper {

using namespace sm90;

enum class Schedule {
  // Two warpgroups take turns at whole tiles: one's epilogue hides behind the other's MMAs.
  kPingPong,
  // Two warpgroups split the rows of a larger tile.
  kCooperative,
  // For few rows: one warpgroup streams a narrow strip of the weights, two blocks to an SM.
  kStreaming,
};

// How an operand of the epilogue reaches its threads.
enum class Access {
  kRow,     // Constant along a row: in registers.
  kColumn,  // Constant along a column: through shared memory.
  kTile,    // By TMA, into the buffers from which the output is stored.
  kDense,   // Read in place.
};

struct Input {
  Access access;
  Element element;
};

// Each k-block is one swizzled line of this many bytes in each row.
constexpr int kLineBytes = 128;

template <typename Config>
struct Layout : Config {
  using C = Config;
  static constexpr bool kPingPong = C::kSchedule == Schedule::kPingPong;
  static constexpr bool kStreaming = C::kSchedule == Schedule::kStreaming;
  static constexpr int kWarpgroups = kStreaming ? 1 : 2;
  static constexpr int kGroupsPerTile = kPingPong ? 1 : kWarpgroups;
  static constexpr int kConsumers = 128 * kWarpgroups;
  // One more warp loads the operands, and the others their block scales.
  static constexpr int kThreads = kConsumers + (!kStreaming ? 128 : C::kBlockScaled ? 64 : 32);
  static constexpr int kScaleLoaders = kThreads - kConsumers - 32;
  static constexpr bool kIsRouted = C::kExperts > 0;
  // Then the third warpgroup's threads load `a` themselves, and need more registers.
  static constexpr int kLoaderRegisters = kIsRouted ? 56 : 40;
  static constexpr int kConsumerRegisters = 252 - kLoaderRegisters / 2;
  // What makes a stage full: TMA's thread, and each thread that copies.
  static constexpr int kArrivals = 1 + (kIsRouted ? 128 : kScaleLoaders * C::kBlockScaled);
  static constexpr int kPair = C::kClusterM * C::kClusterN;
  static constexpr int kCluster = kPair * C::kSplitK;

  static constexpr bool kIsPersistent = !kStreaming && C::kSplitK == 1;
  static constexpr int kLoaders = 128, kBlocksPerSm = 1;

  static constexpr int kBlockK = kLineBytes / C::kOperandBytes;
  // MMAs of 64 rows for each warpgroup. A streaming tile may be shorter than its MMA.
  static constexpr int kRowBlocks = (C::kTileM / kGroupsPerTile + 63) / 64;
  static constexpr int kAccumulators = C::kTileN / 2;
  // The two weights of a gated pair share a tile, so that one thread holds both results.
  static constexpr int kOutputN = C::kGated ? C::kTileN / 2 : C::kTileN;
  static constexpr int kOutputs = C::kGated ? 1 : C::kProducts;

  // The rows that one TMA copy moves. The blocks of a pair take turns and multicast.
  static constexpr int kABox = C::kAKMajor ? C::kTileM / C::kClusterN : 64;
  static constexpr int kBBox = !C::kBKMajor ? 64 : C::kGated ? kOutputN : C::kTileN / C::kClusterM;

  // Each warp stores its rows in chunks of 16 x kChunkN: by TMA, or if routed in units of 16 bytes.
  static constexpr bool kStoresUnits = C::kAlignedOutput && SizeOf(C::kOutput) == 2 && !kStreaming;
  static constexpr bool kTmaStore = kStoresUnits && !kIsRouted;
  // Rows that start anywhere pass through a buffer too, so that a warp stores neighbours.
  static constexpr bool kStoresLines =
      !C::kAlignedOutput && SizeOf(C::kOutput) == 2 && !kStreaming && !kIsRouted;
  static constexpr int kChunkN = kOutputN % 64 == 0 ? 64 : kOutputN % 32 == 0 ? 32 : 16;
  static constexpr int kChunkBytes = 16 * kChunkN * 2;
  static constexpr int kChunks = kRowBlocks * kOutputN / kChunkN;

  static constexpr int Count(Access access, int end = C::kInputs) {
    int count = 0;
    for (int i = 0; i < C::kInputs; ++i) count += i < end && C::GetInput(i).access == access;
    return count;
  }
  static constexpr bool kHasTile = Count(Access::kTile) > 0;
  static constexpr int kColumns = Count(Access::kColumn);

  // Shared memory, in order. The MMA of a short tile reads on past A, and ignores those rows.
  static constexpr int kABytes = C::kTileM * kLineBytes, kBBytes = C::kTileN * kLineBytes;
  static constexpr int kBufferBytes = 4 * kWarpgroups * kChunkBytes;
  // A stage's block scales: one for each row, then one for each weight.
  static constexpr int kScaleRows = kRowBlocks * kGroupsPerTile * 64;
  static constexpr int kScaleBytes = C::kBlockScaled ? (kScaleRows + 2) * 4 : 0;
  static constexpr int kColumnBytes = kWarpgroups * kColumns * kOutputN * 4;
  static constexpr int kMaxStages = 24, kBarrierBytes = (2 * kMaxStages + 8) * 8;

  // Streaming leaves room for a second block, which may be the next launch's.
  static constexpr int kFreeBytes = (kStreaming ? 112 : 227) * 1024 - kColumnBytes - kBarrierBytes;
  static constexpr int kStageBytes = kABytes + kBBytes + kScaleBytes;
  // An input tile gets the buffers that four stages leave, and arrives in as many rounds as needed.
  static constexpr int kTileBuffers = (kFreeBytes - 4 * kStageBytes) / kBufferBytes;
  // A fourth stage is worth more than a second buffer.
  static constexpr int kWanted = kHasTile ? std::max(2, kTileBuffers) : kTileBuffers == 1 ? 1 : 2;
  static constexpr int kBuffers = kTmaStore ? std::min(kChunks, kWanted) : kStoresLines;
  static constexpr int kStages =
      std::min(kMaxStages, (kFreeBytes - kBuffers * kBufferBytes) / kStageBytes);

  static constexpr int kBOffset = kStages * kABytes;
  static constexpr int kBufferOffset = kBOffset + kStages * kBBytes;
  static constexpr int kScaleOffset = kBufferOffset + kBuffers * kBufferBytes;
  static constexpr int kColumnOffset = kScaleOffset + kStages * kScaleBytes;
  static constexpr int kBarrierOffset = kColumnOffset + kColumnBytes;
  static constexpr int kUsedBytes = kBarrierOffset + kBarrierBytes;

  static_assert(kStages >= 2, "the tile does not fit in shared memory");
  static_assert(kABox % 8 == 0 && C::kTileM % kABox == 0 && kBBox % 8 == 0 &&
                kOutputN % kBBox == 0);
  static_assert(kPair <= 2 && (C::kSplitK == 1 || (kPair == 1 && !kPingPong && !kHasTile)));
  static_assert(!kIsRouted || (!kStreaming && C::kTileN % 64 == 0 && kCluster == 1));
  static_assert(!kHasTile || kTmaStore);
  static_assert(!(kStoresUnits || kStoresLines) || kChunkN >= 32);
};

template <typename L>
struct Params {
  Map a, b[L::kProducts];
  struct Output {
    Map map, tile_map;
    gemm::Operand operand, inputs[L::kInputs + 1];
    int n;
    int end_tile;  // The tiles along N are numbered through all outputs.
  } outputs[L::kOutputs];
  gemm::Operand gathered, a_scale;  // The first is `a` where it is routed.
  gemm::Weight weights[L::kProducts];
  gemm::Groups groups;
  std::conditional_t<L::kMayPad, Padding, char> padding;
  int m, k, k_blocks;
  // A unit is what one cluster computes at a time. Of a routed GEMM these are the most.
  int m_units, n_units, units;
  // Then they need not stay in L2.
  bool weights_read_once;
};

}  // namespace relax_blas::hopper
