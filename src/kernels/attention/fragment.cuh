// The layout of a warp's accumulators, which mma.sync and wgmma share.
//
// Of a tile of 16 rows and N columns, a thread holds 2 rows and N / 4 columns in N / 2 registers.
// The rows are 8 apart. The columns come in adjacent pairs, one pair in every 8 columns, so the
// four threads of a quad hold whole rows between them. `r` and `c` index a thread's rows and
// columns.
#pragma once

#include "kernels/math/conversions.cuh"

namespace relax_blas::attention::fragment {

__device__ constexpr int Register(int r, int c) { return c / 2 * 4 + 2 * r + c % 2; }
__device__ constexpr int RowOfRegister(int index) { return index / 2 % 2; }

// The tile's row and column, for this thread.
__device__ inline unsigned Row(int first_row, int r) {
  return first_row + threadIdx.x % 32 / 4 + 8 * r;
}
__device__ inline int Column(int c) { return c / 2 * 8 + threadIdx.x % 4 * 2 + c % 2; }
// Column(c) - Column(0), which is the same for every thread.
__device__ constexpr int ColumnOffset(int c) { return c / 2 * 8 + c % 2; }

// Rounds accumulators to the A operand of the next MMA, which has the same layout.
template <Element kElement, int kCount>
__device__ void ToOperand(const float* accumulators, uint32_t (&operand)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    operand[i] = Pack<kElement>(accumulators[2 * i], accumulators[2 * i + 1]);
  }
}

}  // namespace relax_blas::attention::fragment
