// The row kernel for a group norm whose channels are last, where the rows of a `Rows` interleave.
//
// Here a row is a span: `kInner` neighbouring channels of every pixel, in groups of `kMembers`,
// each of which is normalised by itself. A team is a whole number of spans wide, so each place in a
// thread's chunks keeps its channel, and has a measure of its own until the block merges them.
#pragma once

#include "kernels/rows/kernel.cuh"

namespace relax_blas::rows {

template <typename C>
class SpanWorker : Worker<C, C::kWidth> {
  using Base = Worker<C, C::kWidth>;
  using Base::block_, Base::lane_, Base::params_, Base::part_, Base::phase, Base::share_;
  using Moments = Measure<Reduction::kLayerNorm>;
  static constexpr unsigned kWidth = C::kWidth, kMembers = C::kMembers;
  static constexpr unsigned kUnits = C::kInner / kWidth, kGroups = C::kInner / kMembers;

  // The threads that merge one group's measures.
  static constexpr unsigned Mergers() {
    unsigned count = 32;
    while (count * kGroups > kSpanThreads) count /= 2;
    return count;
  }
  static constexpr unsigned kMergers = Mergers();

 public:
  __device__ __forceinline__ explicit SpanWorker(const Params<C>& params) : Base(params) {
    if (threadIdx.x >= params.team) this->columns_ = 0;
  }

  __device__ __forceinline__ void Run() {
    __shared__ __align__(16) char shared[(kWidth * kSpanThreads + kGroups) * kMeasureBytes];
    Moments* const staged = reinterpret_cast<Moments*>(shared);
    Moments* const finished = staged + kWidth * kSpanThreads;
    Moments* const parts = static_cast<Moments*>(params_.measures) + (block_ - part_) * kGroups;
    const unsigned first = this->FirstTile(), last = this->LastTile();
    const unsigned group = threadIdx.x / kMergers, merger = threadIdx.x % kMergers;
    AdmitNextKernel();
    AwaitPreviousKernel();

    Moments moments;
    if (phase() == Phase::kWrite) {
      this->Read(last);
#pragma unroll 4
      for (unsigned part = merger; group < kGroups && part < params_.parts; part += kMergers) {
        moments.Merge(parts[part * kGroups + group]);
      }
    } else {
      MeasureChannels(first, last, staged);
      constexpr unsigned kCount = kSpanThreads / kUnits * kMembers;
      for (unsigned i = merger; group < kGroups && i < kCount; i += kMergers) {
        const unsigned channel = group * kMembers + i % kMembers;
        const unsigned thread = i / kMembers * kUnits + channel / kWidth;
        moments.Merge(staged[channel % kWidth * kSpanThreads + thread]);
      }
    }
    moments.Join(Team{kMergers, 0});
    const bool leads = merger == 0 && group < kGroups;
    if (phase() == Phase::kMeasure) {
      if (leads) parts[part_ * kGroups + group] = moments;
      return;
    }
    moments.Finish(__fdividef(kGroups, params_.columns), C::kEpsilon);
    if (leads) finished[group] = moments;
    __syncthreads();

    Moments own[kWidth];
#pragma unroll
    for (int j = 0; j < kWidth; ++j) own[j] = finished[(lane_ % kUnits * kWidth + j) / kMembers];
    for (unsigned tile = last;; this->Read(--tile)) {
      this->Write([&](float x, int j) { return own[j].Apply(x); });
      if (tile == first) break;
    }
  }

 private:
  // Leaves the measure of place j of each thread in `staged[j][thread]`, for the whole block.
  __device__ __forceinline__ void MeasureChannels(unsigned first, unsigned last, Moments* staged) {
    Moments own[kWidth];
    for (unsigned tile = first; tile <= last; ++tile) {
      this->Read(tile);
#pragma unroll
      for (int j = 0; j < kWidth; ++j) {
        Share<Base::kChunks, 1> channel;
#pragma unroll
        for (int i = 0; i < Base::kChunks; ++i) {
          channel.x[i][0] = share_.x[i][j], channel.valid[i] = share_.valid[i];
        }
        own[j].Add(channel);
      }
    }
#pragma unroll
    for (int j = 0; j < kWidth; ++j) staged[j * kSpanThreads + threadIdx.x] = own[j];
    __syncthreads();
  }
};

template <typename C>
__device__ __forceinline__ void RunSpans(const Params<C>& params) {
  SpanWorker<C>(params).Run();
}

}  // namespace relax_blas::rows
