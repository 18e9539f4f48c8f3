// A warp's MMA, and the loads of its operands from shared memory.
//
// Every lane of the warp must take part in each.
#pragma once

#include <cstdint>

#include "kernels/math/elements.h"

namespace relax_blas::sm80 {

// Four 8 x 8 matrices of 16-bit elements. Lanes 8 * i to 8 * i + 7 point at the rows of matrix i.
template <bool kTransposed>
__device__ void LoadMatrices(const void* row, uint32_t (&x)[4]) {
  const uint32_t address = __cvta_generic_to_shared(row);
#define RELAX_BLAS_LOAD(form)                                                             \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" form ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])                           \
               : "r"(address)                                                             \
               : "memory")
  if constexpr (kTransposed) {
    RELAX_BLAS_LOAD(".trans");
  } else {
    RELAX_BLAS_LOAD("");
  }
#undef RELAX_BLAS_LOAD
}

// mma.sync m16n8, 32 bytes deep: c += a * b, on fragments of four, four and two registers. kF32 is
// multiplied as TF32. Only FP8 may mix types, and it needs sm_89.
template <Element kA, Element kB = kA>
__device__ void MultiplyAdd(const uint32_t* a, const uint32_t* b, float* c) {
#define RELAX_BLAS_MMA(depth, a_type, b_type)                           \
  asm("mma.sync.aligned.m16n8k" depth ".row.col.f32." a_type "." b_type \
      ".f32 "                                                           \
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                  \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  if constexpr (kA == Element::kF16) {
    RELAX_BLAS_MMA("16", "f16", "f16");
  } else if constexpr (kA == Element::kBF16) {
    RELAX_BLAS_MMA("16", "bf16", "bf16");
  } else if constexpr (kA == Element::kF32) {
    RELAX_BLAS_MMA("8", "tf32", "tf32");
  } else if constexpr (kA == Element::kE4M3 && kB == Element::kE4M3) {
    RELAX_BLAS_MMA("32", "e4m3", "e4m3");
  } else if constexpr (kA == Element::kE4M3) {
    RELAX_BLAS_MMA("32", "e4m3", "e5m2");
  } else if constexpr (kB == Element::kE4M3) {
    RELAX_BLAS_MMA("32", "e5m2", "e4m3");
  } else {
    RELAX_BLAS_MMA("32", "e5m2", "e5m2");
  }
#undef RELAX_BLAS_MMA
}

// The same for int8, whose sums wrap around.
template <Element kA, Element kB = kA>
__device__ void MultiplyAdd(const uint32_t* a, const uint32_t* b, int* c) {
  static_assert(kA == Element::kI8 && kB == Element::kI8);
  asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

// To the nearest. The MMA would truncate, which biases every product toward zero.
template <int kCount>
__device__ void RoundToTf32(uint32_t (&operand)[kCount]) {
#pragma unroll
  for (uint32_t& bits : operand) {
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(__uint_as_float(bits)));
  }
}

}  // namespace relax_blas::sm80
