// What surrounds Hopper's warpgroup MMAs. The instruction itself is a function of a kernel's
// `Config`, which relax_blas/backends/generated/wgmma.py prints.
//
// An operand is a tile of 128-byte lines that TMA has swizzled, aligned to 1 KiB. An MMA is
// asynchronous: its accumulators, and an A in registers, may be touched only after `AwaitMmas` and
// a `Fence` on them.
#pragma once

#include <cstdint>

namespace relax_blas::sm90 {

// wgmma's matrix descriptor for 128-byte swizzled lines. Groups of eight lie 1 KiB apart, and an
// MN-major operand's groups of 64 rows `kLines` lines apart. `step` counts the MMAs along K.
template <bool kKMajor, int kLines = 64>
__device__ uint64_t Describe(uint32_t address, int step) {
  constexpr uint32_t kSwizzleAndStride = 1u << 30 | 1024 >> 4;
  const uint32_t leading = kKMajor ? 1 : kLines * 128 >> 4;
  const uint32_t start = (address & 0x3ffff) >> 4;
  return uint64_t{kSwizzleAndStride} << 32 | (start | leading << 16) + step * (kKMajor ? 2 : 128);
}

// Orders the warpgroup's accesses to registers before the MMAs that follow.
__device__ inline void BeginMmas() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

// Makes one group of the MMAs issued since the last.
__device__ inline void CommitMmas() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Waits for all but the latest `kPending` groups.
template <int kPending>
__device__ void AwaitMmas() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Keeps the compiler from moving an access to these registers across this point.
__device__ inline void Fence(float& value) { asm volatile("" : "+f"(value)::"memory"); }
__device__ inline void Fence(uint32_t& value) { asm volatile("" : "+r"(value)::"memory"); }

template <typename T, int kCount>
__device__ void Fence(T (&registers)[kCount]) {
#pragma unroll
  for (T& value : registers) Fence(value);
}

// stmatrix: the inverse of `sm80::LoadMatrices`, for fragments of accumulators.
__device__ inline void StoreMatrices(void* row, const uint32_t (&x)[4]) {
  const uint32_t address = __cvta_generic_to_shared(row);
  asm volatile("stmatrix.sync.aligned.x4.m8n8.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
               "r"(x[0]), "r"(x[1]), "r"(x[2]), "r"(x[3]));
}

// The row within a block of 64 where a thread's accumulators start.
__device__ inline int ThreadRow() { return threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4; }

}  // namespace relax_blas::sm90
