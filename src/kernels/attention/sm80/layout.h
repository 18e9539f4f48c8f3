// The sm80 attention kernel's shared memory and parameters.
#pragma once

#include "kernels/attention/problem.h"

namespace relax_blas::attention::sm80 {

// The lanes that together combine the splits of four columns of a row.
constexpr int kCombineLanes = 4;

template <typename C>
struct Layout {
  static constexpr int kRowWarps = C::kBlockM / 16, kWarps = kRowWarps * C::kKeyWarps;
  static constexpr int kThreads = 32 * kWarps, kWarpKeys = C::kBlockN / C::kKeyWarps;
  // head_dim is padded with zeros to whole MMAs. 16 more bytes in each row avoid bank conflicts.
  static constexpr int kPaddedHeadDim = (C::kHeadDim + 15) / 16 * 16;
  static constexpr int kPaddedHeadDimV = (C::kHeadDimV + 15) / 16 * 16;
  static constexpr int kKeyPitch = kPaddedHeadDim * SizeOf(C::kElement) + 16;
  static constexpr int kValuePitch = kPaddedHeadDimV * SizeOf(C::kElement) + 16;
  static constexpr int kQueryBytes = C::kBlockM * kKeyPitch, kKeyBytes = C::kBlockN * kKeyPitch;
  static constexpr int kStageBytes = kKeyBytes + C::kBlockN * kValuePitch;
  // A partial result is a row's accumulators, then row_max and row_sum, padded to 16 bytes. The
  // warps' partial results reuse the tiles' memory.
  static constexpr int kPartialFloats = C::kHeadDimV + 4;
  static constexpr int kLoadedBytes = kQueryBytes + C::kStages * kStageBytes;
  static constexpr int kPartialBytes = 16 * kWarps * kPartialFloats * 4;
  static constexpr int kSharedBytes = kLoadedBytes > kPartialBytes ? kLoadedBytes : kPartialBytes;
};

template <typename C>
struct Params {
  Problem<C> problem;
  // The blocks of rows for each KV head, and the splits of each block's keys.
  int blocks, splits;
  // With several splits: partial results, as [sequence][head][query][split].
  float* partials;
  // Whether this is the second launch, which only combines `partials`.
  bool combines;
};

}  // namespace relax_blas::attention::sm80
