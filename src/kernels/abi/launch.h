// Enqueues the kernel that a generated source embeds.
//
// From sm_90 on it may start while the stream's previous kernel ends, so it must call
// `AwaitPreviousKernel` of kernels/sm80/overlap.cuh before it touches global memory.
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
  int major = 0;
  cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, call.device);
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
                                  major < 9          ? 0u
                                  : grid.cluster > 1 ? 2u
                                                     : 1u};
  cudaKernel_t kernel;
  void* arguments[] = {&params};
  cudaError_t error = Prepare(name, call.device, grid.shared_bytes, kernel);
  if (!error) error = cudaLaunchKernelExC(&config, kernel, arguments);
  return error ? cudaGetErrorString(error) : nullptr;
}

}  // namespace relax_blas::abi
