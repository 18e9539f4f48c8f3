// Issues Hopper's warpgroup MMAs on operands in shared memory.
//
// An operand is a tile of 128-byte lines that TMA has swizzled, aligned to 1 KiB. An MMA is
// asynchronous: its accumulators may be read only after `warpgroup_wait` and a `Fence` on them.
#pragma once

#include <cute/arch/mma_sm90_gmma.hpp>
#include <utility>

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

template <typename Mma, typename T, size_t... kIndex>
__device__ void Issue(uint64_t a, uint64_t b, T* accumulators, bool add,
                      std::index_sequence<kIndex...>) {
  Mma::fma(a, b, accumulators[kIndex]..., static_cast<cute::SM90::GMMA::ScaleOut>(add));
}

// Adds the product of four registers of A, which must stay as they are until it has finished.
template <typename Mma, size_t... kIndex>
__device__ void IssueFromRegisters(const uint32_t* a, uint64_t b, float* accumulators,
                                   std::index_sequence<kIndex...>) {
  Mma::fma(a[0], a[1], a[2], a[3], b, accumulators[kIndex]...);
}

template <typename T, int kCount>
__device__ void Fence(T (&registers)[kCount]) {
#pragma unroll
  for (T& value : registers) cute::warpgroup_fence_operand(value);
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
