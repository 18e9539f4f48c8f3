// The depthwise convolution. layout.h says how its work is shared.
//
// Sums and the epilogue are in float32, and only the store rounds. For each line of the window a
// thread loads the pixels under its strip once, and every tap then finds them in registers.
#pragma once

#include "kernels/depthwise/layout.h"
#include "kernels/math/activations.h"
#include "kernels/rows/chunks.cuh"
#include "kernels/sm80/overlap.cuh"

namespace relax_blas::depthwise {

template <typename C>
class Strip {
  using P = Params<C>;
  using Chunk = rows::Chunk<kWidth>;

 public:
  // A line of the weights is padded, so that they are stored to different banks.
  using Weights = float4[C::Down().window * C::Across().window][C::kUnits + 1];

  __device__ __forceinline__ Strip(const P& params, unsigned number, int channel)
      : params_(params),
        image_(number / params.strips_per_line / params.output_height),
        line_(number / params.strips_per_line % params.output_height),
        first_(number % params.strips_per_line * C::kPixels),
        channel_(channel) {}

  __device__ __forceinline__ void Sum(const Weights& weights, int unit) {
    constexpr Axis kDown = C::Down(), kAcross = C::Across();
    constexpr Slot kSlot = C::GetSlot(P::kSource);
    constexpr int kReach = (kAcross.window - 1) * kAcross.dilation;
    constexpr int kSpan = (C::kPixels - 1) * kAcross.stride + kReach + 1;
    const int left = first_ * kAcross.stride - kAcross.padding;
#pragma unroll(kDown.window <= 3 ? 3 : 1)
    for (int down = 0; down < kDown.window; ++down) {
      const int line = line_ * kDown.stride + down * kDown.dilation - kDown.padding;
      const bool is_inside = unsigned(line) < unsigned(params_.height);
      const int64_t pixel = (int64_t{image_} * params_.height + line) * params_.width + left;
      const char* start = params_.tensors[P::kSource].data +
                          (pixel * C::kChannels + channel_) * SizeOf(kSlot.element);
      Chunk values[kSpan] = {};  // The compiler drops those that no tap meets.
#pragma unroll
      for (int i = 0; i < kSpan; ++i) {
        if (is_inside && unsigned(left + i) < unsigned(params_.width)) {
          values[i].Load(kSlot, start + i * C::kChannels * SizeOf(kSlot.element), 0, 1);
        }
      }
#pragma unroll
      for (int across = 0; across < kAcross.window; ++across) {
        const float4 packed = weights[down * kAcross.window + across][unit];
        const float weight[] = {packed.x, packed.y, packed.z, packed.w};
#pragma unroll
        for (int i = 0; i < C::kPixels; ++i) {
          const Chunk& value = values[i * kAcross.stride + across * kAcross.dilation];
#pragma unroll
          for (int j = 0; j < kWidth; ++j) sums_[i][j] += weight[j] * value.Get(kSlot, j);
        }
      }
    }
  }

  __device__ __forceinline__ void Finish() {
#pragma unroll
    for (int i = 0; i < C::kPixels; ++i) {
      const int pixel = min(first_ + i, params_.output_width - 1);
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
        sums_[i][j] = C::After(sums_[i][j], in);
      }
    }
    constexpr Element kElement = C::GetSlot(P::kOutput).element;
    char* const start = Address(P::kOutput, first_);
#pragma unroll
    for (int i = 0; i < C::kPixels; ++i) {
      if (first_ + i < params_.output_width) {
        rows::Store<kElement>(start + i * C::kChannels * SizeOf(kElement), sums_[i]);
      }
    }
  }

 private:
  // A tensor whose nest is flat is the same at every pixel.
  __device__ __forceinline__ char* Address(int index, int pixel) const {
    const Tensor& x = params_.tensors[index];
    int64_t offset = image_ * x.image + channel_ * x.channel;
    if (C::GetSlot(index).nest != Nest::kFlat) offset += line_ * x.line + pixel * x.pixel;
    return x.data + offset * SizeOf(C::GetSlot(index).element);
  }

  const P& params_;
  const int image_, line_, first_, channel_;
  float sums_[C::kPixels][kWidth] = {};
};

template <typename C>
__device__ __forceinline__ void Run(const Params<C>& params) {
  constexpr int kSlab = C::kUnits * kWidth, kSlabs = (C::kChannels + kSlab - 1) / kSlab;
  constexpr int kAcross = C::Across().window, kTaps = C::Down().window * kAcross;
  constexpr unsigned kStrips = kThreads / C::kUnits;
  constexpr Slot kSlot = C::GetSlot(Params<C>::kWeight);
  __shared__ typename Strip<C>::Weights weights;
  const int slab = blockIdx.x % kSlabs * kSlab, unit = threadIdx.x % C::kUnits;
  const Tensor& weight = params.tensors[Params<C>::kWeight];
  AdmitNextKernel();
  AwaitPreviousKernel();

#pragma unroll 8
  for (unsigned i = threadIdx.x; i < kTaps * kSlab; i += kThreads) {
    const int tap = i % kTaps, own = i / kTaps, channel = min(slab + own, C::kChannels - 1);
    const int64_t offset =
        channel * weight.image + tap / kAcross * weight.line + tap % kAcross * weight.pixel;
    rows::Chunk<1> value;
    value.Load(kSlot, weight.data + offset * SizeOf(kSlot.element), 0, 1);
    reinterpret_cast<float*>(weights[tap])[own] = value.Get(kSlot, 0);
  }
  __syncthreads();

  const int channel = slab + unit * kWidth;
  if (channel >= C::kChannels || threadIdx.x / C::kUnits >= kStrips) return;
  for (unsigned number = blockIdx.x / kSlabs * kStrips + threadIdx.x / C::kUnits;
       number < params.strips; number += gridDim.x / kSlabs * kStrips) {
    Strip<C> strip(params, number, channel);
    strip.Sum(weights, unit);
    strip.Finish();
  }
}

}  // namespace relax_blas::depthwise
