// The sizes of the portable GEMM's tiles, and its parameters.
#pragma once

#include "kernels/gemm/problem.h"
#include "kernels/math/elements.h"

namespace relax_blas::gemm::portable {

template <typename C>
struct Layout {
  static constexpr int kThreads = 32 * C::kWarps;
  // An MMA takes 16 rows of `a` and 8 of a weight. A gated pair has half of the latter each.
  static constexpr int kRowGroups = C::kRows / 16, kColumnGroups = C::kColumns / 8;
  static constexpr int kOutputColumns = C::kGated ? C::kColumns / 2 : C::kColumns;
  // A warp takes K in chunks of one cache line, and has so many in flight.
  static constexpr int kChunk = 64;
  static constexpr int kDepth = kRowGroups > 1 || kColumnGroups > 2 ? 1 : 4 / kColumnGroups;
  static constexpr int kOutputs = C::kGated ? 1 : C::kProducts;
};

// What the blocks of one output read and write. The second weight is that of a gated pair.
template <typename C>
struct Part {
  Operand weights[1 + C::kGated], output, inputs[C::kInputs + !C::kInputs];
  int n, first_block;
};

template <typename C>
struct Params {
  Operand a;
  Part<C> parts[Layout<C>::kOutputs];
  int m, k, row_blocks, column_blocks;
};

}  // namespace relax_blas::gemm::portable
