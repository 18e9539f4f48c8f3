// The row kernel's parameters, which the host and the device share.
//
// relax_blas/descriptions/rows.py says what it computes. A generated `Config` fixes the elementwise
// code, and each tensor's dtype and access pattern. Sizes and strides are parameters.
//
//   chunk   `kWidth` adjacent columns, which one vectorized access moves.
//   team    The threads that share a row: a power of two within a warp, or whole warps.
//   tile    The columns that a team holds in registers, `kElements` for each thread.
//   split   The tiles of a row that one CTA takes.
//
// A row of one tile is read once. Only a `kLongRows` kernel takes longer ones, and reads them
// twice. With `kClusters` the splits of such a row go to the CTAs of a cluster, so that the second
// read hits L2. Rows too few to fill the GPU get more splits, and two launches: see `Phase`.
//
// A `kQuantizes` kernel ends in a dynamic quantization, which needs the largest magnitude of the
// row, or of each `kScaleBlock` columns. Without a norm that is the reduction, `kAbsMax`. After a
// norm the row must be one tile, and a block a power of two of chunks within a warp and a team.
#pragma once

#include <cstdint>

#include "kernels/math/elements.h"

namespace relax_blas::rows {

constexpr int kMaxThreads = 1024;
constexpr int kMaxCluster = 8;
// The threads of a CTA in group_norm.cuh, and the CTAs on each SM.
constexpr int kGroupNormThreads = 256, kGroupNormBlocks = 2;

enum class Reduction { kNone, kLayerNorm, kRmsNorm, kSoftmax, kSafeSoftmax, kAbsMax };
// A rotary embedding pairs columns half its width apart, as in GPT-NeoX, or adjacent, as in GPT-J.
enum class Rotation { kNone, kHalves, kPairs };

// A tensor's stride within a chunk: 1, 0, or any other.
enum class Access { kContiguous, kBroadcast, kStrided };
// How a column is split into (outer, inner) indices, for a tensor's two column strides: not at all;
// by `Params::inner`; or, for a rotary embedding's tables, as (half, pair) or (pair, member).
enum class Nest { kFlat, kNested, kHalves, kPairs };

// What is compiled in about one tensor.
struct Slot {
  Element element;
  Access access;
  Nest nest;
};

// Indices into `Branch::tensors`: the inputs before the reduction, those after it, the cos and sin
// tables, the stored input of the reduction (such as a residual sum), that of a dynamic
// quantization, its scales, and the output.
template <typename C>
struct Slots {
  static constexpr int kAfter = C::kInputsBefore;
  static constexpr int kTables = kAfter + C::kInputsAfter;
  static constexpr int kKept = kTables + (C::kRotation == Rotation::kNone ? 0 : 2);
  static constexpr int kUnquantized = kKept + C::kKeeps;
  static constexpr int kScales = kUnquantized + C::kKeepsUnquantized;
  static constexpr int kOutput = kScales + C::kScales;
  static constexpr int kCount = kOutput + 1;
};

template <typename C>
struct Tensor {
  char* data;
  int64_t row_strides[C::kAxes], outer, inner;  // In elements.
};

// One set of rows. Queries and keys are two branches of one launch.
template <typename C>
struct Branch {
  int64_t sizes[C::kAxes], rows;
  Tensor<C> tensors[Slots<C>::kCount];
};

// Outside a cluster, split rows take two launches. `kReduce` stores each split's reducer, and
// `kNormalize` combines those and writes the output.
enum class Phase { kSinglePass, kCluster, kReduce, kNormalize };
constexpr int kReducerBytes = 16;

template <typename C>
struct Params {
  Branch<C> branches[C::kBranches];
  unsigned columns;
  // The size of a row's inner axis, or half the rotary width. A nonzero `kInner` is the same.
  unsigned inner;
  unsigned tiles, tiles_per_split;
  unsigned team, rows_per_block, splits;
  unsigned first_blocks;  // The CTAs of the first branch.
  Phase phase;
  bool aligned;    // With `kMayBeUnaligned`: whether this call's sizes allow chunks of `kWidth`.
  void* partials;  // The reducers that `Phase::kReduce` stores.
};

}  // namespace relax_blas::rows
