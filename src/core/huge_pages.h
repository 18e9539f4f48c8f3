// Huge pages for the CPU's tensors. In a virtual machine, small pages cost a third of the memory's
// bandwidth, and faulting them in takes longer than most kernels do.
#pragma once

#include <sys/mman.h>

#include <cstdint>

namespace relax_blas {

constexpr int64_t kHugePageBytes = 2 << 20;

// Gives `advice` for the huge pages that lie wholly within this memory. The system may ignore it.
inline void AdviseHugePages(const void* data, int64_t bytes, int advice = MADV_HUGEPAGE) {
  const uintptr_t address = reinterpret_cast<uintptr_t>(data), mask = kHugePageBytes - 1;
  const uintptr_t start = (address + mask) & ~mask, end = (address + bytes) & ~mask;
  if (start < end) madvise(reinterpret_cast<void*>(start), end - start, advice);
}

}  // namespace relax_blas
