// The row kernel for a group norm with the channels last (NHWC), where groups interleave in memory.
//
// Here a row is a slab: `kInner` adjacent channels of every pixel of an image. It holds whole
// groups of `kGroupSize` channels, each normalized separately. A team covers a whole number of
// pixels, so element j of a thread's chunks is always the same channel, and has its own moments
// until the CTA merges them.
#pragma once

#include "kernels/rows/kernel.cuh"

namespace relax_blas::rows {

template <typename C>
class GroupNormWorker : Worker<C, C::kWidth> {
  using Base = Worker<C, C::kWidth>;
  using Base::block_, Base::lane_, Base::params_, Base::split_, Base::phase, Base::fragment_;
  using Moments = Reducer<Reduction::kLayerNorm>;
  static constexpr unsigned kWidth = C::kWidth, kGroupSize = C::kGroupSize;
  static constexpr unsigned kPixelThreads = C::kInner / kWidth, kGroups = C::kInner / kGroupSize;

  // The threads that merge one group's moments.
  static constexpr unsigned Mergers() {
    unsigned count = 32;
    while (count * kGroups > kGroupNormThreads) count /= 2;
    return count;
  }
  static constexpr unsigned kMergers = Mergers();

 public:
  __device__ __forceinline__ explicit GroupNormWorker(const Params<C>& params) : Base(params) {
    if (threadIdx.x >= params.team) this->columns_ = 0;
  }

  __device__ __forceinline__ void Run() {
    __shared__ __align__(16) char shared[(kWidth * kGroupNormThreads + kGroups) * kReducerBytes];
    Moments* const staged = reinterpret_cast<Moments*>(shared);
    Moments* const finished = staged + kWidth * kGroupNormThreads;
    Moments* const splits = static_cast<Moments*>(params_.partials) + (block_ - split_) * kGroups;
    const unsigned first = this->FirstTile(), last = this->LastTile();
    const unsigned group = threadIdx.x / kMergers, merger = threadIdx.x % kMergers;
    AdmitNextKernel();
    AwaitPreviousKernel();

    Moments moments;
    if (phase() == Phase::kNormalize) {
      this->Read(last);
#pragma unroll 4
      for (unsigned split = merger; group < kGroups && split < params_.splits; split += kMergers) {
        moments.Merge(splits[split * kGroups + group]);
      }
    } else {
      ReduceChannels(first, last, staged);
      constexpr unsigned kCount = kGroupNormThreads / kPixelThreads * kGroupSize;
      for (unsigned i = merger; group < kGroups && i < kCount; i += kMergers) {
        const unsigned channel = group * kGroupSize + i % kGroupSize;
        const unsigned thread = i / kGroupSize * kPixelThreads + channel / kWidth;
        moments.Merge(staged[channel % kWidth * kGroupNormThreads + thread]);
      }
    }
    moments.AllReduce(Team{kMergers, 0});
    const bool leads = merger == 0 && group < kGroups;
    if (phase() == Phase::kReduce) {
      if (leads) splits[split_ * kGroups + group] = moments;
      return;
    }
    moments.Finalize(__fdividef(kGroups, params_.columns), C::kEpsilon);
    if (leads) finished[group] = moments;
    __syncthreads();

    Moments own[kWidth];
#pragma unroll
    for (int j = 0; j < kWidth; ++j)
      own[j] = finished[(lane_ % kPixelThreads * kWidth + j) / kGroupSize];
    for (unsigned tile = last;; this->Read(--tile)) {
      this->Write([&](float x, int j) { return own[j].Apply(x); });
      if (tile == first) break;
    }
  }

 private:
  // Leaves the moments of each thread's channel j in `staged[j][thread]`, visible to the whole CTA.
  __device__ __forceinline__ void ReduceChannels(unsigned first, unsigned last, Moments* staged) {
    Moments own[kWidth];
    for (unsigned tile = first; tile <= last; ++tile) {
      this->Read(tile);
#pragma unroll
      for (int j = 0; j < kWidth; ++j) {
        Fragment<Base::kChunks, 1> channel;
#pragma unroll
        for (int i = 0; i < Base::kChunks; ++i) {
          channel.x[i][0] = fragment_.x[i][j], channel.valid[i] = fragment_.valid[i];
        }
        own[j].Accumulate(channel);
      }
    }
#pragma unroll
    for (int j = 0; j < kWidth; ++j) staged[j * kGroupNormThreads + threadIdx.x] = own[j];
    __syncthreads();
  }
};

template <typename C>
__device__ __forceinline__ void RunGroupNorm(const Params<C>& params) {
  GroupNormWorker<C>(params).Run();
}

}  // namespace relax_blas::rows
