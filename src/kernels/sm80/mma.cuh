// A warp's MMA on half precision, and the loads of its operands from shared memory.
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

// mma.sync m16n8k16: c += a * b, on fragments of four, four and two registers.
template <Element kElement>
__device__ void MultiplyAdd(const uint32_t* a, const uint32_t* b, float* c) {
#define RELAX_BLAS_MMA(type)                                            \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type            \
      ".f32 "                                                           \
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                  \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  if constexpr (kElement == Element::kF16) {
    RELAX_BLAS_MMA("f16");
  } else {
    RELAX_BLAS_MMA("bf16");
  }
#undef RELAX_BLAS_MMA
}

}  // namespace relax_blas::sm80
