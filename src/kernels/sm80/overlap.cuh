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
// it before it waits, as the next launch would take longer than its own work.
__device__ inline void AdmitNextKernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

}  // namespace relax_blas
