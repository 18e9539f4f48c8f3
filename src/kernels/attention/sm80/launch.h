// The host side of the sm80 attention kernel.
//
// Where too few blocks of rows would leave SMs idle, `Launch` splits their keys, and enqueues a
// second grid to combine the splits. It never synchronizes, so a CUDA graph can capture it.
#pragma once

#include <algorithm>

#include "kernels/abi/launch.h"
#include "kernels/attention/sm80/layout.h"

namespace relax_blas::attention::sm80 {

// With fewer keys, combining costs more than splitting saves.
constexpr int kMinKeysPerSplit = 128, kMinKeysToSplit = 384;

template <typename C>
const char* Launch(const abi::Call& call, const Arguments<C>& arguments) {
  using L = Layout<C>;
  Params<C> params{};
  Problem<C>& p = params.problem;
  if (!MakeProblem(arguments, p) || !MakeSchedule(p, p.group, params.schedule)) return kTooLarge;
  const int64_t items = params.schedule.items;
  const int64_t wanted = int64_t{call.sm_count} * C::kResidentBlocks / items;
  params.splits =
      p.keys < kMinKeysToSplit ? 1 : std::clamp<int64_t>(wanted, 1, p.keys / kMinKeysPerSplit);
  params.rows = std::min(C::kBlockM, p.queries * p.group);
  const int64_t rows = items * params.rows;
  if (params.splits > 1) {
    const int64_t bytes = rows * params.splits * kPartialFloats<C> * sizeof(float);
    params.partials = static_cast<float*>(call.workspace(call.context, bytes));
  }
  const abi::Grid grid{dim3(items * params.splits), L::kThreads, L::kSharedBytes};
  const char* error = abi::Enqueue(call, kKernelName, grid, params);
  if (error || params.splits == 1) return error;
  params.combines = true;
  const dim3 blocks(abi::CeilDiv(rows * (C::kHeadDimV / 4) * kCombineLanes, L::kThreads));
  return abi::Enqueue(call, kKernelName, {blocks, L::kThreads}, params);
}

}  // namespace relax_blas::attention::sm80
