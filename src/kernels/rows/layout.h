// What the host and the device agree on about the row kernel.
//
// relax_blas/descriptions/rows.py says what it computes. A generated `Config` fixes the form: the
// steps, and each tensor's dtype and access. Sizes and strides are parameters.
//
// A team of threads shares a row, and each thread holds `kElements` of it in registers, in chunks
// of `kWidth` neighbours. What a team holds at once is a tile. Only a `kLong` kernel takes rows of
// several tiles, which it reads twice. With `kClusters` such a row is cut into parts for a cluster
// of blocks, so that what is read again is still in L2. Rows that are too few to fill the GPU are
// cut into more parts: one launch measures each, and a second one joins the measures and writes.
#pragma once

#include <cstdint>

#include "kernels/math/elements.h"

namespace relax_blas::rows {

constexpr int kMaxThreads = 1024;
constexpr int kMaxCluster = 8;
// The block of interleaved.cuh, and how many of them an SM holds.
constexpr int kSpanThreads = 256, kSpanBlocks = 2;

enum class Reduction { kNone, kLayerNorm, kRmsNorm, kSoftmax, kSafeSoftmax };
enum class Rotation { kNone, kHalves, kPairs };

// How the elements of a chunk lie in a tensor.
enum class Access { kAdjacent, kRepeated, kStrided };
// How a column splits into the indices that `outer` and `inner` multiply. The last two are for a
// rotation's tables.
enum class Nest { kFlat, kNested, kHalves, kPairs };

struct Slot {
  Element element;
  Access access;
  Nest nest;
};

// Tensors come in this order: the source and the other inputs before the reduction, the inputs
// after it, the tables, the kept sum, the output.
template <typename C>
struct Slots {
  static constexpr int kAfter = C::kInputsBefore;
  static constexpr int kTables = kAfter + C::kInputsAfter;
  static constexpr int kKept = kTables + (C::kRotation == Rotation::kNone ? 0 : 2);
  static constexpr int kOutput = kKept + C::kKeeps;
  static constexpr int kCount = kOutput + 1;
};

template <typename C>
struct Tensor {
  char* data;
  int64_t row_strides[C::kAxes], outer, inner;  // In elements.
};

template <typename C>
struct Branch {
  int64_t sizes[C::kAxes], rows;
  Tensor<C> tensors[Slots<C>::kCount];
};

enum class Phase { kWhole, kCluster, kMeasure, kWrite };
constexpr int kMeasureBytes = 16;

template <typename C>
struct Params {
  Branch<C> branches[C::kBranches];
  unsigned columns;
  // The size of a row's inner axis, or half of a rotation's width. `kInner` repeats it, unless 0.
  unsigned inner;
  unsigned tiles, tiles_per_part;
  unsigned team, rows_per_block, parts;
  unsigned first_blocks;  // Those of the first branch.
  Phase phase;
  bool aligned;  // Whether chunks of `kWidth` can be used, where only the call's sizes tell.
  void* measures;
};

}  // namespace relax_blas::rows
