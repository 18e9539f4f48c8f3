// The sm80 attention kernel's shared memory, its warps and its parameters.
//
// Shared memory holds a block of Q, and a ring of slots that take a tile of K and one of V in turn.
#pragma once

#include "kernels/attention/schedule.h"

namespace relax_blas::attention::sm80 {

// The lanes that together combine the splits of four columns of a row.
constexpr int kCombineLanes = 4;

constexpr int RoundUp(int x, int multiple) { return (x + multiple - 1) / multiple * multiple; }
constexpr int Least(int x, int y) { return x < y ? x : y; }
constexpr int Greatest(int x, int y) { return x < y ? y : x; }

// Rows of `kColumns` elements, padded with zeros to whole MMAs. To avoid bank conflicts, rows of
// whole 128-byte lines are swizzled in chunks of 16 bytes, and any others have one spare chunk.
template <Element kElement, int kColumns>
struct Rows {
  static constexpr int kBytes = kColumns * SizeOf(kElement);
  static constexpr int kPaddedBytes = RoundUp(RoundUp(kColumns, 16) * SizeOf(kElement), 32);
  static constexpr bool kSwizzled = kElement != Element::kF32 && kPaddedBytes % 128 == 0;
  static constexpr int kPitch = kSwizzled ? kPaddedBytes : kPaddedBytes + 16;

  static constexpr int Offset(unsigned row, unsigned chunk) {
    return row * kPitch + (kSwizzled ? chunk ^ row % 8 : chunk) * 16;
  }
  // Moves the offset of a row's first or second chunk along the row, by steps of 32 bytes.
  static constexpr int Along(int offset, int steps) {
    return kSwizzled ? (offset ^ steps % 4 * 32) + steps / 4 * 128 : offset + steps * 32;
  }
};

template <typename C>
struct Layout {
  using Query = Rows<C::kElement, C::kHeadDim>;
  using Key = Rows<C::kCache, C::kHeadDim>;
  using Value = Rows<C::kCache, C::kHeadDimV>;
  static constexpr int kWarps = C::kBlockM / C::kWarpRows * C::kKeyWarps, kThreads = 32 * kWarps;
  static constexpr int kSlotBytes = C::kBlockN * Greatest(Key::kPitch, Value::kPitch);
  static constexpr int kLoadedBytes = C::kBlockM * Query::kPitch + C::kSlots * kSlotBytes;
  // The partial results of warps that divide the keys reuse that memory.
  static constexpr int kPartialRows = Greatest(C::kKeyWarps > 1 ? C::kKeyWarps * C::kBlockM : 0,
                                               C::kPaged ? Least(16 * kWarps, C::kBlockN) : 0);
  static constexpr int kSharedBytes = Greatest(kLoadedBytes, kPartialRows* kPartialFloats<C> * 4);
};

// How the warps divide a block of `kBlockRows`: each takes `kOwnRows` rows, and one of `kShares`
// of each tile's keys. The ring takes the shared memory that Q leaves.
template <typename C, int kBlockRows, int kOwnRows, int kShares>
struct Tiling {
  using L = Layout<C>;
  static constexpr int kRows = kBlockRows, kWarpRows = kOwnRows, kKeyWarps = kShares;
  static constexpr int kRowTiles = kWarpRows / 16, kWarpKeys = C::kBlockN / kKeyWarps;
  static constexpr int kQueryBytes = kRows * L::Query::kPitch;
  static constexpr int kSlots = (L::kLoadedBytes - kQueryBytes) / L::kSlotBytes;
  static constexpr int kOutputRegisters = L::Value::kPaddedBytes / SizeOf(C::kCache) / 2;
  static constexpr int kQuerySteps = L::Query::kPaddedBytes / 32;
  // Q stays in registers if the accumulators leave room for it.
  static constexpr bool kHoldsQuery =
      (C::kElement != Element::kF32 || C::kTf32) &&
      kRowTiles * (4 * kQuerySteps + kOutputRegisters + kWarpKeys / 2) + 56 <=
          Least(256, 65536 / (L::kThreads * C::kResidentBlocks));
};

template <typename C>
using ChosenTiling = Tiling<C, C::kBlockM, C::kWarpRows, C::kKeyWarps>;

template <typename C>
struct Params {
  Problem<C> problem;
  Schedule schedule;
  int splits;  // Of each block's keys.
  int rows;    // The most that a block has.
  // With several splits: partial results, as [item][split][row].
  float* partials;
  // Whether this is the second launch, which only combines `partials`.
  bool combines;
};

}  // namespace relax_blas::attention::sm80
