// Enqueues the kernel that a generated source embeds.
//
// From sm_90 on it may start while the stream's previous kernel ends, so it must call
// `AwaitPreviousKernel` of kernels/sm80/overlap.cuh before it touches global memory.
//
// The compiler's flags give the architecture and its shared memory. Those decide rather than the
// GPU, which may be a later one that runs an earlier one's code.
#pragma once

#include <algorithm>

#include "kernels/abi/arguments.h"
#include "kernels/abi/cubin.h"

namespace relax_blas::abi {

struct Grid {
  dim3 blocks;
  int threads;
  int shared_bytes = 0;
  unsigned cluster = 1;
  // The kernel's first launch must state the most that a later one takes, if that is more.
  int most_shared_bytes = 0;
  // The percentage of an SM's L1 that may be shared memory, or -1 for the driver's choice.
  // Under overlapping launches no SM drains, and each would keep an earlier kernel's larger share.
  int carveout = -1;
};

// Returns null, or what went wrong. The kernel's one parameter is `params`.
template <typename Params>
const char* Enqueue(const Call& call, const char* name, const Grid& grid, Params& params) {
  constexpr bool kHasAttributes = RELAX_BLAS_CAPABILITY >= 90;
  if (grid.shared_bytes > RELAX_BLAS_SHARED_BYTES) return "it needs too much shared memory";
  if (grid.cluster > 1 && !kHasAttributes) return "clusters need sm_90";
  cudaLaunchAttribute attributes[3];
  unsigned count = 0;
  auto add = [&](cudaLaunchAttributeID id) -> cudaLaunchAttributeValue& {
    attributes[count].id = id;
    return attributes[count++].val;
  };
  add(cudaLaunchAttributeProgrammaticStreamSerialization).programmaticStreamSerializationAllowed =
      1;
  if (grid.cluster > 1) add(cudaLaunchAttributeClusterDimension).clusterDim = {grid.cluster, 1, 1};
  if (grid.carveout >= 0) {
    add(cudaLaunchAttributePreferredSharedMemoryCarveout).sharedMemCarveout = grid.carveout;
  }
  const cudaLaunchConfig_t config{grid.blocks,
                                  dim3(grid.threads),
                                  static_cast<size_t>(grid.shared_bytes),
                                  static_cast<cudaStream_t>(call.stream),
                                  attributes,
                                  kHasAttributes ? count : 0};
  cudaKernel_t kernel;
  void* arguments[] = {&params};
  const int granted = std::max(grid.shared_bytes, grid.most_shared_bytes);
  cudaError_t error = Prepare<Params>(name, call.device, granted, kernel);
  if (!error) error = cudaLaunchKernelExC(&config, kernel, arguments);
  return error ? cudaGetErrorString(error) : nullptr;
}

}  // namespace relax_blas::abi
