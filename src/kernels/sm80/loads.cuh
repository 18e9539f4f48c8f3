// Predicated loads from global memory. What does not exist is not read, and gives zeros.
#pragma once

#include <cstdint>

namespace relax_blas::sm80 {

// Sixteen aligned bytes.
__device__ __forceinline__ uint4 LoadSixteen(const char* from, bool exist) {
  uint4 x{};
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %5, 0; @p ld.global.v4.u32 {%0, %1, %2, %3}, [%4]; }"
               : "+r"(x.x), "+r"(x.y), "+r"(x.z), "+r"(x.w)
               : "l"(from), "r"(int{exist}));
  return x;
}

// The same for data that is read once: it bypasses L1, and is the first to leave L2.
__device__ __forceinline__ uint4 StreamSixteen(const char* from, bool exist) {
  constexpr uint64_t kEvictFirst = 0x12F0000000000000;
  uint4 x{};
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %5, 0;"
      "@p ld.global.L1::no_allocate.L2::cache_hint.L2::256B.v4.u32 {%0, %1, %2, %3}, [%4], %6; }"
      : "+r"(x.x), "+r"(x.y), "+r"(x.z), "+r"(x.w)
      : "l"(from), "r"(int{exist}), "l"(kEvictFirst));
  return x;
}

// Into L2. That is coherent, so this is right even while the data is being written.
__device__ __forceinline__ void Prefetch(const char* from) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(from));
}

// One element of 1, 2 or 4 bytes, in the low bits.
__device__ __forceinline__ uint32_t LoadBits(const char* from, int size, bool exists) {
  uint32_t x = 0;
#define RELAX_BLAS_LOAD(type)                                                                     \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p ld.global.L2::128B." type " %0, [%1]; }" \
               : "+r"(x)                                                                          \
               : "l"(from), "r"(int{exists}))
  if (size == 1) RELAX_BLAS_LOAD("u8");
  if (size == 2) RELAX_BLAS_LOAD("u16");
  if (size == 4) RELAX_BLAS_LOAD("u32");
#undef RELAX_BLAS_LOAD
  return x;
}

}  // namespace relax_blas::sm80
