// The row kernel for a dynamic quantization alone, of short rows of contiguous 16-bit elements.
//
// A thread keeps its elements packed, and so has twice as many of them in flight.
#pragma once

#include "kernels/rows/kernel.cuh"

namespace relax_blas::rows {

template <typename C>
class QuantizingWorker : Worker<C, 8> {
  using Base = Worker<C, 8>;
  using S = Slots<C>;
  using Base::ColumnOf, Base::inputs_, Base::fragment_, Base::kChunks;

 public:
  __device__ __forceinline__ explicit QuantizingWorker(const Params<C>& params) : Base(params) {
    this->start_ = 0;
#pragma unroll
    for (int i = 0; i < kChunks; ++i) fragment_.valid[i] = ColumnOf(i) < this->columns_;
  }

  __device__ __forceinline__ void Run() {
    AdmitNextKernel();
    AwaitPreviousKernel();
    this->template Load<0, 1>();
    Reducer<Reduction::kAbsMax> peak{LargestMagnitude()};
    peak.AllReduce(this->team_);
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
#pragma unroll
      for (int j = 0; j < 8; ++j) fragment_.x[i][j] = this->Input(0, i, j);
      this->QuantizeChunk(i, peak.amax);
      this->template StoreChunk<S::kOutput>(i);
    }
  }

 private:
  // Magnitudes are ordered as their bits are, with NaN last. A chunk past the row's end counts too,
  // as it holds the first.
  __device__ __forceinline__ float LargestMagnitude() const {
    uint32_t pair = 0;
#pragma unroll
    for (int i = 0; i < 4 * kChunks; ++i) {
      pair = __vmaxu2(pair, inputs_[0][i / 4].word(i % 4) & 0x7fff7fff);
    }
    return Upcast(C::GetSlot(0).element, max(pair >> 16, pair & 0xffff));
  }
};

template <typename C>
__device__ __forceinline__ void RunQuantization(const Params<C>& params) {
  QuantizingWorker<C>(params).Run();
}

}  // namespace relax_blas::rows
