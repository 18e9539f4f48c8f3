// The host side of the GEMMs in kernel/.
//
// `Launch` enqueues the grid for one problem. Where operands need padding, or routed rows grouping,
// the same kernel does that in a launch before. It never waits, so a graph can capture it.
#pragma once

#include "kernels/abi/launch.h"
#include "kernels/gemm/params.h"

namespace relax_blas::gemm {

// A wave that starts early fills the first SMs to come free with two blocks each, and leaves others
// idle. From this size on that costs more than the early start saves, so each block takes an SM.
constexpr int64_t kLeastExclusiveWeights = 32 << 20;

template <typename L>
const char* Launch(const Problem& given) {
  const abi::Call& call = *given.call;
  Problem problem = given;
  Params<L> params{};
  auto enqueue = [&](int blocks, unsigned cluster = 1) {
    abi::Grid grid{dim3(blocks), L::kThreads, L::kSharedBytes, cluster};
    grid.carveout = L::kCarveout;
    if constexpr (L::kExclusiveBytes > L::kSharedBytes) {
      grid.most_shared_bytes = L::kExclusiveBytes;
      if (blocks <= call.sm_count && problem.k * problem.products[0].n >= kLeastExclusiveWeights) {
        grid.shared_bytes = L::kExclusiveBytes;
      }
    }
    return abi::Enqueue(call, "relax_blas_gemm", grid, params);
  };
  if constexpr (L::kMayPad) {
    params.padding = PlanPadding<L>(problem);
    if (const char* error = params.padding.count ? enqueue(call.sm_count) : nullptr) return error;
    params.padding.count = 0;
  }
  if (!FillParams(problem, params)) return "it has more tiles than a grid can hold";
  if constexpr (!std::is_same_v<typename L::TensorMap, Absent>) {
    if (!EncodeTensorMaps(problem, params))
      return "a size or stride is beyond what TMA can address";
  }
  if (params.groups.is_grouping_launch) {
    if (const char* error = enqueue(1)) return error;
    params.groups.is_grouping_launch = false;
  }
  if constexpr (L::kStreamsK) {
    params.stream_k = PlanStreamK<L>(call, params.units, params.k_blocks);
    return enqueue(params.stream_k.whole_units + params.stream_k.blocks);
  }
  const int resident = call.sm_count / L::kCluster;
  const int clusters = L::kIsPersistent ? std::min(params.units, resident) : params.units;
  return enqueue(clusters * L::kCluster, L::kCluster);
}

}  // namespace relax_blas::gemm
