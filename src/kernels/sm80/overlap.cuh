// Programmatic dependent launch: a kernel may start while the stream's previous kernel ends.
//
// Before sm_90 launches do not overlap, and these do nothing.
#pragma once

namespace relax_blas {

// Returns when the previous kernel has finished and its writes are visible.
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
