// Enqueues a GEMM, after the launch that groups its rows if it needs one.
#pragma once

#include "kernels/abi/launch.h"
#include "kernels/gemm/groups.h"

namespace relax_blas::gemm {

template <typename Params>
const char* EnqueueGrouped(const abi::Call& call, const abi::Grid& grid, Params& params) {
  constexpr char kName[] = "relax_blas_gemm";
  if (params.groups.is_first_launch) {
    const abi::Grid one_block{dim3(1), grid.threads, grid.shared_bytes};
    if (const char* error = abi::Enqueue(call, kName, one_block, params)) return error;
    params.groups.is_first_launch = false;
  }
  return abi::Enqueue(call, kName, grid, params);
}

}  // namespace relax_blas::gemm
