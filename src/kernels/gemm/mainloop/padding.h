// Copies operands whose rows are not aligned to 16 bytes into the workspace, with aligned rows.
//
// That takes a launch of its own. The elements have 16 bits, and there is no batch. A K of zero
// becomes one column of zeros. A line runs along an operand's axis of vector stride.
#pragma once

#include <algorithm>

#include "kernels/gemm/problem.h"

namespace relax_blas::gemm {

struct Padding {
  struct Copy {
    const uint16_t* from;
    uint16_t* to;
    int64_t lines, length, from_pitch, to_pitch;
  } copies[1 + kMaxProducts];
  int count;  // Zero in the launch that multiplies.
};

// Points the problem at the copies.
template <typename L>
Padding PlanPadding(Problem& problem) {
  Padding padding{};
  Operand* padded[1 + kMaxProducts];
  int64_t starts[2 + kMaxProducts] = {};
  auto add = [&](Operand& x, int64_t rows, bool k_major) {
    int64_t& pitch = k_major ? x.row_stride : x.column_stride;
    if (problem.k > 0 && pitch % 8 == 0 && reinterpret_cast<uintptr_t>(x.data) % 16 == 0) return;
    const int64_t k = std::max<int64_t>(problem.k, 1), lines = k_major ? rows : k;
    const int64_t length = k_major ? k : rows, aligned = (length + 63) / 64 * 64;
    padding.copies[padding.count] = {static_cast<uint16_t*>(x.data), nullptr, lines,
                                     problem.k ? length : 0,         pitch,   aligned};
    starts[padding.count + 1] = starts[padding.count] + lines * aligned;
    padded[padding.count++] = &x;
    pitch = aligned;
  };
  add(problem.a, problem.m, L::kAKMajor);
  for (int i = 0; i < L::kProducts; ++i)
    add(problem.products[i].b.values, problem.products[i].n, L::kBKMajor);
  problem.k = std::max<int64_t>(problem.k, 1);
  if (padding.count == 0) return padding;
  const abi::Call& call = *problem.call;
  auto* space = static_cast<uint16_t*>(call.workspace(call.context, 2 * starts[padding.count]));
  for (int i = 0; i < padding.count; ++i)
    padded[i]->data = padding.copies[i].to = space + starts[i];
  return padding;
}

#ifdef __CUDACC__
// The whole grid calls this. A thread writes 16 bytes at a time.
__device__ inline void Pad(const Padding& padding) {
#pragma unroll 1
  for (int index = 0; index < padding.count; ++index) {
    const Padding::Copy& copy = padding.copies[index];
    const int64_t per_line = copy.to_pitch / 8, step = int64_t{gridDim.x} * blockDim.x;
#pragma unroll 2
    for (int64_t vector = blockIdx.x * blockDim.x + threadIdx.x; vector < copy.lines * per_line;
         vector += step) {
      const int64_t line = vector / per_line, first = vector % per_line * 8;
      uint32_t words[4] = {};
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const uint32_t bits =
            first + i < copy.length ? copy.from[line * copy.from_pitch + first + i] : 0;
        words[i / 2] |= bits << i % 2 * 16;
      }
      reinterpret_cast<uint4*>(copy.to)[vector] = {words[0], words[1], words[2], words[3]};
    }
  }
}
#endif

}  // namespace relax_blas::gemm
