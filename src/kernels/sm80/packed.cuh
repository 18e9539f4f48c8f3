// Single instructions on the bytes or the halves of a register, for which CUDA has no intrinsic.
#pragma once

#include <cstdint>

#include "kernels/math/elements.h"

namespace relax_blas::sm80 {

// a * b + c on two f16 or bf16, rounded once.
template <Element kElement>
__device__ __forceinline__ uint32_t MultiplyAddPairs(uint32_t a, uint32_t b, uint32_t c) {
  if constexpr (kElement == Element::kF16) {
    asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  } else {
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  }
  return a;
}

// `__byte_perm(x, 0, selector)`, for selectors below 8, which that would spend an instruction to
// mask.
__device__ __forceinline__ uint32_t Permute(uint32_t x, uint32_t selector) {
  asm("prmt.b32 %0, %0, 0, %1;" : "+r"(x) : "r"(selector));
  return x;
}

// (x & kMask) ^ flipped. With two constants the compiler would take two instructions.
template <uint32_t kMask>
__device__ __forceinline__ uint32_t AndXor(uint32_t x, uint32_t flipped) {
  asm("lop3.b32 %0, %0, %1, %2, 0x6A;" : "+r"(x) : "n"(kMask), "r"(flipped));
  return x;
}

}  // namespace relax_blas::sm80
