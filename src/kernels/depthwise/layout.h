// The depthwise convolution's parameters, which the host and the device share.
//
// Each channel has one filter. The source and the output are dense NHWC, and a 1-D convolution has
// H = 1. A generated `Config` fixes the channels, the window and the epilogue. N, H and W are
// parameters.
//
// A thread computes `kWidth` channels (4, 2 or 1) of a strip: `kPixels` adjacent output pixels of
// one row. A CTA owns a slab of `kChannelThreads` * `kWidth` channels. It keeps their weights in
// shared memory, and loops over strips with a grid stride.
#pragma once

#include "kernels/rows/layout.h"

namespace relax_blas::depthwise {

using rows::Access, rows::Nest, rows::Slot;

constexpr int kThreads = 256, kBlocksPerSm = 2;

struct Axis {
  int window, stride, dilation, padding;
};

// Strides over (N, C, H, W), or for the weights over (filter, 1, R, S).
struct Tensor {
  char* data;
  int64_t image, channel, row, pixel;  // In elements.
};

template <typename C>
struct Params {
  int height, width, output_height, output_width;
  unsigned strips_per_row, strips;
  // The epilogue's inputs follow these three.
  enum { kSource, kWeight, kOutput, kInputs };
  Tensor tensors[kInputs + C::kInputs];
};

}  // namespace relax_blas::depthwise
