// The sizes of the portable GEMM's tiles, and its parameters.
#pragma once

#include "kernels/gemm/groups.h"

namespace relax_blas::gemm::portable {

template <typename C>
struct Layout {
  static constexpr int kThreads = 32 * C::kWarps;
  // Such a launch is planned as one wave of 16 warps on each SM. Zero sets no limit.
  static constexpr int kBlocksPerSm = C::kIsNarrow && C::kRows == 8 ? 16 / C::kWarps : 0;
  // The weights of a gated pair have half of a block's columns each.
  static constexpr int kOutputColumns = C::kGated ? C::kColumns / 2 : C::kColumns;
  static constexpr int kOutputs = C::kGated ? 1 : C::kProducts;
};

// What the blocks of one output read and write. The second weight is that of a gated pair.
template <typename C>
struct Part {
  Weight weights[1 + C::kGated];
  Operand output, inputs[C::kInputs + !C::kInputs];
  int n, first_block;
};

template <typename C>
struct Params {
  Operand a;
  Part<C> parts[Layout<C>::kOutputs];
  int m, k, row_blocks, column_blocks;
  Groups groups;
};

}  // namespace relax_blas::gemm::portable
