// The host side of the depthwise convolution.
//
// The sizes are the images, the source's height and width, the output's, and then each tensor's
// offset and strides. The buffers are the tensors, in the same order.
#pragma once

#include <initializer_list>
#include <limits>

#include "kernels/abi/launch.h"
#include "kernels/depthwise/layout.h"

namespace relax_blas::depthwise {

template <typename C>
const char* Launch(const abi::Call& call) {
  using abi::CeilDiv;
  constexpr int64_t kMost = std::numeric_limits<int>::max() / 2;
  Params<C> params{};
  const int64_t* size = call.sizes;
  const int64_t images = *size++;
  for (int* each : {&params.height, &params.width, &params.output_height, &params.output_width}) {
    if (*size > kMost) return "a side of the images has 2^30 pixels or more";
    *each = *size++;
  }
  for (int index = 0; index < Params<C>::kInputs + C::kInputs; ++index) {
    const int64_t bytes = size[0] * SizeOf(C::GetSlot(index).element);
    params.tensors[index] = {static_cast<char*>(call.buffers[index]) + bytes, size[1], size[2],
                             size[3], size[4]};
    size += 5;
  }
  params.strips_per_line = CeilDiv(params.output_width, C::kPixels);
  const int64_t strips = images * params.output_height * params.strips_per_line;
  if (strips > kMost) return "the images have more pixels than a grid can hold";
  params.strips = strips;

  // Few enough blocks to repay the loading of their weights, and enough to end together.
  const int64_t slabs = CeilDiv(C::kChannels, C::kUnits * kWidth);
  const int64_t turns = CeilDiv(strips, kThreads / C::kUnits);
  const int64_t each = CeilDiv(turns * slabs, 4 * kBlocksPerSm * call.sm_count);
  const abi::Grid grid{dim3(CeilDiv(turns, each) * slabs), kThreads};
  return abi::Enqueue(call, "relax_blas_depthwise", grid, params);
}

}  // namespace relax_blas::depthwise
