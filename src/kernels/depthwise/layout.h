// What the host and the device agree on about the depthwise convolution.
//
// Each channel has one filter. The source and the output are dense, with the channels last. A
// generated `Config` fixes the channels, the window and the epilogue; the images' sizes are
// parameters. A convolution along one axis has images of one line.
//
// A thread computes `kWidth` channels of a strip, which is `kPixels` neighbours in a line. A block
// has `kUnits` threads side by side on a strip, keeps their weights in shared memory, and takes
// strip after strip.
#pragma once

#include "kernels/rows/layout.h"

namespace relax_blas::depthwise {

using rows::Access, rows::Nest, rows::Slot;

constexpr int kThreads = 256, kBlocksPerSm = 2, kWidth = 4;

struct Axis {
  int window, stride, dilation, padding;
};

// A weight's strides are those of its filter, of nothing, and of its window.
struct Tensor {
  char* data;
  int64_t image, channel, line, pixel;  // In elements.
};

template <typename C>
struct Params {
  int height, width, output_height, output_width;
  unsigned strips_per_line, strips;
  // The epilogue's inputs follow these three.
  enum { kSource, kWeight, kOutput, kInputs };
  Tensor tensors[kInputs + C::kInputs];
};

}  // namespace relax_blas::depthwise
