// Enqueues a GEMM, after the launch that groups its rows if it needs one.
#pragma once

#include "kernels/abi/launch.h"
#include "kernels/gemm/groups.h"

namespace relax_blas::gemm {

template <typename Params>
const char* Enqueue(const abi::Call& call, const abi::Grid& grid, Params& params) {
  return abi::Enqueue(call, "relax_blas_gemm", grid, params);
}

template <typename Params>
const char* EnqueueGrouped(const abi::Call& call, const abi::Grid& grid, Params& params) {
  if (params.groups.is_first_launch) {
    const abi::Grid one_block{dim3(1), grid.threads, grid.shared_bytes};
    if (const char* error = gemm::Enqueue(call, one_block, params)) return error;
    params.groups.is_first_launch = false;
  }
  return gemm::Enqueue(call, grid, params);
}

}  // namespace relax_blas::gemm
