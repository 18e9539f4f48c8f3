// Lets a kernel's launch overlap the end of the stream's previous kernel.
//
// Before sm_90 launches do not overlap, and these do nothing.
#pragma once

namespace relax_blas {

// Global memory is ours after this.
__device__ inline void AwaitPreviousKernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// The next kernel may be launched once every block has called this or ended. A short kernel calls
// it before it waits, so that the GEMM behind it can already ask for its weights.
__device__ inline void AdmitNextKernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// For 16-byte multiples. It only asks, so it may come before `AwaitPreviousKernel`.
__device__ inline void PrefetchToL2(const void* first, int bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(first), "r"(bytes));
#endif
}

}  // namespace relax_blas
