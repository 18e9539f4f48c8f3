// Converts between float32, in which kernels compute, and the bits of stored elements.
//
// An upcast is exact. A downcast rounds to the nearest value, keeps NaN, and for FP8 saturates.
// An int32 is not converted: it travels as the bits of a float.
#pragma once

#include <cstdint>

#include "kernels/math/elements.h"

namespace relax_blas {

// For chips before sm_89, which have no instruction for it.
__device__ inline uint32_t EncodeE4M3(float x) {
  const float magnitude = fminf(fabsf(x), 448);
  const uint32_t bits = __float_as_uint(magnitude);
  const uint32_t normal = (bits - (120 << 23) + 0x7ffff + (bits >> 20 & 1)) >> 20;
  // The sum's last bit has the value of the smallest subnormal.
  const uint32_t subnormal = __float_as_uint(magnitude + 0x1p14f) & 15;
  return x != x ? 0x7f : (magnitude < 0x1p-6f ? subnormal : normal) | __float_as_uint(x) >> 31 << 7;
}

__device__ inline float Upcast(Element element, uint16_t bits) {
  if (element == Element::kBF16) return __uint_as_float(uint32_t{bits} << 16);
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

__device__ inline float Decode(Element element, uint32_t bits) {
  const bool is_wide = element == Element::kF32 || element == Element::kI32;
  return is_wide ? __uint_as_float(bits) : Upcast(element, bits);
}

// Two neighbours in the low 16 or 32 bits. Bytes saturate, and as an integer NaN is 0.
template <Element kElement>
__device__ uint32_t Pack(float first, float second) {
  uint32_t wide = 0;
  uint16_t narrow = 0;
  if constexpr (kElement == Element::kF16) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(wide) : "f"(second), "f"(first));
  } else if constexpr (kElement == Element::kBF16) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(wide) : "f"(second), "f"(first));
  } else if constexpr (kElement == Element::kI8) {
    asm("cvt.pack.sat.s8.s32.b32 %0, %1, %2, 0;"
        : "=r"(wide)
        : "r"(__float2int_rn(second)), "r"(__float2int_rn(first)));
  } else if constexpr (kElement == Element::kU8) {
    asm("cvt.pack.sat.u8.s32.b32 %0, %1, %2, 0;"
        : "=r"(wide)
        : "r"(__float2int_rn(second)), "r"(__float2int_rn(first)));
  } else if constexpr (kElement == Element::kE4M3) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 890
    wide = EncodeE4M3(first) | EncodeE4M3(second) << 8;
#else
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(narrow) : "f"(second), "f"(first));
#endif
  } else {
    asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(narrow) : "f"(second), "f"(first));
  }
  return wide | narrow;
}

// To the nearest f16 or bf16.
template <Element kElement>
__device__ __forceinline__ float Round(float x) {
  return Upcast(kElement, Pack<kElement>(x, 0));
}

}  // namespace relax_blas
