// Enqueues the kernel that a generated source embeds.
//
// From sm_90 on it may start while the stream's previous kernel ends, so it must call
// `AwaitPreviousKernel` of kernels/sm80/overlap.cuh before it touches global memory.
//
// The compiler's flags give the architecture and its shared memory. Those decide rather than the
// GPU, which may be a later one that runs an earlier one's code.
#pragma once

#include "kernels/abi/arguments.h"
#include "kernels/abi/cubin.h"

namespace relax_blas::abi {

struct Grid {
  dim3 blocks;
  int threads;
  int shared_bytes = 0;  // At most that of the kernel's first launch.
  unsigned cluster = 1;
};

// Returns null, or what went wrong. The kernel's one parameter is `params`.
template <typename Params>
const char* Enqueue(const Call& call, const char* name, const Grid& grid, Params& params) {
  constexpr bool kHasAttributes = RELAX_BLAS_CAPABILITY >= 90;
  if (grid.shared_bytes > RELAX_BLAS_SHARED_BYTES) return "it needs too much shared memory";
  if (grid.cluster > 1 && !kHasAttributes) return "clusters need sm_90";
  cudaLaunchAttribute attributes[2];
  attributes[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attributes[0].val.programmaticStreamSerializationAllowed = 1;
  attributes[1].id = cudaLaunchAttributeClusterDimension;
  attributes[1].val.clusterDim = {grid.cluster, 1, 1};
  const cudaLaunchConfig_t config{grid.blocks,
                                  dim3(grid.threads),
                                  static_cast<size_t>(grid.shared_bytes),
                                  static_cast<cudaStream_t>(call.stream),
                                  attributes,
                                  !kHasAttributes    ? 0u
                                  : grid.cluster > 1 ? 2u
                                                     : 1u};
  cudaKernel_t kernel;
  void* arguments[] = {&params};
  cudaError_t error = Prepare<Params>(name, call.device, grid.shared_bytes, kernel);
  if (!error) error = cudaLaunchKernelExC(&config, kernel, arguments);
  return error ? cudaGetErrorString(error) : nullptr;
}

}  // namespace relax_blas::abi
