// The depthwise convolution. layout.h defines strips and slabs.
//
// Accumulators and the epilogue are float32, and only the store rounds. For each row r of the
// filter a thread loads its strip's input pixels once, and every tap s then reads them from
// registers.
#pragma once

#include "kernels/depthwise/layout.h"
#include "kernels/math/activations.h"
#include "kernels/rows/chunks.cuh"
#include "kernels/sm80/overlap.cuh"

namespace relax_blas::depthwise {

template <typename C>
class Strip {
  using P = Params<C>;
  static constexpr int kWidth = C::kWidth;
  using Chunk = rows::Chunk<kWidth>;
  struct alignas(4 * kWidth) Tap {
    float channels[kWidth];
  };

 public:
  // [tap][channel], padded so that the transposing stores avoid bank conflicts.
  using Weights = Tap[C::AxisH().window * C::AxisW().window][C::kChannelThreads + 1];

  __device__ __forceinline__ Strip(const P& params, unsigned index, int channel)
      : params_(params),
        image_(index / params.strips_per_row / params.output_height),
        row_(index / params.strips_per_row % params.output_height),
        first_pixel_(index % params.strips_per_row * C::kPixels),
        channel_(channel) {}

  __device__ __forceinline__ void Accumulate(const Weights& weights, int channel_thread) {
    constexpr Axis kH = C::AxisH(), kW = C::AxisW();
    constexpr Slot kSlot = C::GetSlot(P::kSource);
    constexpr int kReach = (kW.window - 1) * kW.dilation;
    constexpr int kFootprint = (C::kPixels - 1) * kW.stride + kReach + 1;
    const int left = first_pixel_ * kW.stride - kW.padding;
#pragma unroll(kH.window <= 3 ? 3 : 1)
    for (int r = 0; r < kH.window; ++r) {
      const int row = row_ * kH.stride + r * kH.dilation - kH.padding;
      const bool in_bounds = unsigned(row) < unsigned(params_.height);
      const int64_t pixel = (int64_t{image_} * params_.height + row) * params_.width + left;
      const char* start = params_.tensors[P::kSource].data +
                          (pixel * C::kChannels + channel_) * SizeOf(kSlot.element);
      Chunk values[kFootprint] = {};  // The compiler drops those that no tap reads.
#pragma unroll
      for (int i = 0; i < kFootprint; ++i) {
        if (in_bounds && unsigned(left + i) < unsigned(params_.width)) {
          values[i].Load(kSlot, start + i * C::kChannels * SizeOf(kSlot.element), 0, 1);
        }
      }
#pragma unroll
      for (int s = 0; s < kW.window; ++s) {
        const Tap tap = weights[r * kW.window + s][channel_thread];
#pragma unroll
        for (int i = 0; i < C::kPixels; ++i) {
          const Chunk& value = values[i * kW.stride + s * kW.dilation];
#pragma unroll
          for (int j = 0; j < kWidth; ++j) acc_[i][j] += tap.channels[j] * value.Get(kSlot, j);
        }
      }
    }
  }

  __device__ __forceinline__ void Epilogue() {
#pragma unroll
    for (int i = 0; i < C::kPixels; ++i) {
      const int pixel = min(first_pixel_ + i, params_.output_width - 1);
      Chunk inputs[C::kInputs + 1];
#pragma unroll
      for (int k = 0; k < C::kInputs; ++k) {
        const int index = P::kInputs + k;
        inputs[k].Load(C::GetSlot(index), Address(index, pixel), 0, params_.tensors[index].channel);
      }
#pragma unroll
      for (int j = 0; j < kWidth; ++j) {
        float in[C::kInputs + 1];
#pragma unroll
        for (int k = 0; k < C::kInputs; ++k) in[k] = inputs[k].Get(C::GetSlot(P::kInputs + k), j);
        acc_[i][j] = C::Epilogue(acc_[i][j], in);
      }
    }
    constexpr Element kElement = C::GetSlot(P::kOutput).element;
    char* const start = Address(P::kOutput, first_pixel_);
#pragma unroll
    for (int i = 0; i < C::kPixels; ++i) {
      if (first_pixel_ + i < params_.output_width) {
        rows::Store<kElement>(start + i * C::kChannels * SizeOf(kElement), acc_[i]);
      }
    }
  }

 private:
  // `Nest::kFlat` marks a tensor that is broadcast over the pixels, such as a bias.
  __device__ __forceinline__ char* Address(int index, int pixel) const {
    const Tensor& x = params_.tensors[index];
    int64_t offset = image_ * x.image + channel_ * x.channel;
    if (C::GetSlot(index).nest != Nest::kFlat) offset += row_ * x.row + pixel * x.pixel;
    return x.data + offset * SizeOf(C::GetSlot(index).element);
  }

  const P& params_;
  const int image_, row_, first_pixel_, channel_;
  float acc_[C::kPixels][kWidth] = {};
};

template <typename C>
__device__ __forceinline__ void Run(const Params<C>& params) {
  constexpr int kSlab = C::kChannelThreads * C::kWidth, kSlabs = (C::kChannels + kSlab - 1) / kSlab;
  constexpr int kW = C::AxisW().window, kTaps = C::AxisH().window * kW;
  constexpr unsigned kStrips = kThreads / C::kChannelThreads;
  constexpr Slot kSlot = C::GetSlot(Params<C>::kWeight);
  __shared__ typename Strip<C>::Weights weights;
  const int slab = blockIdx.x % kSlabs * kSlab, channel_thread = threadIdx.x % C::kChannelThreads;
  const Tensor& weight = params.tensors[Params<C>::kWeight];
  AdmitNextKernel();
  AwaitPreviousKernel();

#pragma unroll 8
  for (unsigned i = threadIdx.x; i < kTaps * kSlab; i += kThreads) {
    const int tap = i % kTaps, own = i / kTaps, channel = min(slab + own, C::kChannels - 1);
    const int64_t offset = channel * weight.image + tap / kW * weight.row + tap % kW * weight.pixel;
    rows::Chunk<1> value;
    value.Load(kSlot, weight.data + offset * SizeOf(kSlot.element), 0, 1);
    reinterpret_cast<float*>(weights[tap])[own] = value.Get(kSlot, 0);
  }
  __syncthreads();

  const int channel = slab + channel_thread * C::kWidth;
  if (channel >= C::kChannels || threadIdx.x / C::kChannelThreads >= kStrips) return;
  for (unsigned index = blockIdx.x / kSlabs * kStrips + threadIdx.x / C::kChannelThreads;
       index < params.strips; index += gridDim.x / kSlabs * kStrips) {
    Strip<C> strip(params, index, channel);
    strip.Accumulate(weights, channel_thread);
    strip.Epilogue();
  }
}

}  // namespace relax_blas::depthwise
