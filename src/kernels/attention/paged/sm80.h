// The parameters of paged attention for sm_80 and later, and its host side.
#pragma once

#include "kernels/attention/paged/layout.h"
#include "kernels/attention/sm80/layout.h"
#ifndef __CUDACC__
#include "kernels/attention/paged/launch.h"
#endif

namespace relax_blas::attention::sm80 {

template <typename C>
struct PagedParams {
  Problem<C> problem;
  paged::Workspace workspace;
};

#ifndef __CUDACC__
template <typename C>
const char* LaunchPaged(const abi::Call& call, const paged::Arguments<C>& arguments) {
  if (!arguments.attention.queries) return nullptr;
  PagedParams<C> params{};
  const int ctas = call.sm_count * C::kResidentBlocks;
  const char* error = paged::LaunchWrite(call, arguments, ctas, params.problem, params.workspace);
  const abi::Grid grid{dim3(ctas), Layout<C>::kThreads, Layout<C>::kSharedBytes};
  return error ? error : abi::Enqueue(call, kKernelName, grid, params);
}
#endif

}  // namespace relax_blas::attention::sm80
