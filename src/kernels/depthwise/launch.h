// The host side of the depthwise convolution.
#pragma once

#include <algorithm>
#include <limits>

#include "kernels/abi/launch.h"
#include "kernels/depthwise/layout.h"

namespace relax_blas::depthwise {

template <typename C>
struct Arguments {
  int64_t images, height, width, output_height, output_width;
  // In the order of `Params::tensors`. Those of a 1-D convolution have no stride for H.
  abi::Tensor tensors[Params<C>::kInputs + C::kInputs];
};

template <typename C>
const char* Launch(const abi::Call& call, const Arguments<C>& a) {
  using abi::CeilDiv;
  constexpr int64_t kMaxIndex = std::numeric_limits<int>::max() / 2;
  if (std::max({a.height, a.width, a.output_height, a.output_width}) > kMaxIndex) {
    return "a side of the images has 2^30 pixels or more";
  }
  Params<C> params{int(a.height), int(a.width), int(a.output_height), int(a.output_width)};
  for (int index = 0; index < Params<C>::kInputs + C::kInputs; ++index) {
    const abi::Sizes& strides = a.tensors[index].strides;
    params.tensors[index] = {a.tensors[index].data, strides[0], strides[1],
                             strides.count == 4 ? strides[2] : 0, strides[strides.count - 1]};
  }
  params.strips_per_row = CeilDiv(params.output_width, C::kPixels);
  const int64_t strips = a.images * params.output_height * params.strips_per_row;
  if (strips > kMaxIndex) return "the images have more pixels than a grid can hold";
  params.strips = strips;

  // About four waves: few enough CTAs to amortize loading the weights, and enough for a short tail.
  const int64_t slabs = CeilDiv(C::kChannels, C::kChannelThreads * C::kWidth);
  const int64_t steps = CeilDiv(strips, kThreads / C::kChannelThreads);
  const int64_t steps_per_block = CeilDiv(steps * slabs, 4 * kBlocksPerSm * call.sm_count);
  const abi::Grid grid{dim3(CeilDiv(steps, steps_per_block) * slabs), kThreads};
  return abi::Enqueue(call, "relax_blas_depthwise", grid, params);
}

}  // namespace relax_blas::depthwise
