// cp.async: asynchronous copies from global to shared memory.
//
// A thread commits its copies in groups. What it has awaited is visible to others after a barrier.
#pragma once

#include <cstdint>

namespace relax_blas::sm80 {

// Sixteen aligned bytes. Unless they `exist`, nothing is read and zeros are written.
__device__ inline void CopyAsync(void* shared, const void* global, bool exist) {
  const uint32_t address = __cvta_generic_to_shared(shared);
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(address), "l"(global),
               "r"(exist ? 16 : 0)
               : "memory");
}

// The first `bytes` of sixteen aligned ones, and zeros for the rest.
__device__ inline void CopyPartAsync(void* shared, const void* global, int bytes) {
  const uint32_t address = __cvta_generic_to_shared(shared);
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address), "l"(global),
               "r"(bytes)
               : "memory");
}

__device__ inline void CopyWordAsync(void* shared, const void* global) {
  const uint32_t address = __cvta_generic_to_shared(shared);
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(address), "l"(global) : "memory");
}

__device__ inline void CommitCopies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int kPendingGroups>
__device__ void AwaitCopies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPendingGroups) : "memory");
}

}  // namespace relax_blas::sm80
