// Which rows and columns a block of the portable GEMM computes, and its epilogue.
#pragma once

#include "kernels/gemm/grouping.cuh"
#include "kernels/gemm/portable/layout.h"
#include "kernels/math/activations.h"
#include "kernels/math/conversions.cuh"

namespace relax_blas::gemm::portable {

// Each warp's sums over its share of K.
template <typename C>
using Parts = float[C::kWarps][C::kRows][C::kColumns];

template <typename C>
class Tile {
  using L = Layout<C>;
  static constexpr int kOwn = (C::kRows * L::kOutputColumns + L::kThreads - 1) / L::kThreads;

 public:
  __device__ __forceinline__ explicit Tile(const Params<C>& params)
      : params_(params), part_(PartOf(params)) {
    const int rest = blockIdx.x / params.column_blocks;
    column_ = (blockIdx.x % params.column_blocks - part_.first_block) * L::kOutputColumns;
    row_ = C::kExperts ? rest : rest % params.row_blocks * C::kRows;
    rows_ = params.m - row_;
    batch_ = rest / params.row_blocks;
  }

  // Takes the tile's expert and rows from memory. It may have none.
  __device__ __forceinline__ void Route(FoundGroup<C::kExperts, C::kRows>& found) {
    const Groups& groups = params_.groups;
    if (!groups.tiles) FindGroup<C::kExperts>(groups, row_, found);
    const Group group = groups.tiles ? groups.tiles[row_] : found.group;
    order_ = groups.tiles ? groups.order : found.order;
    batch_ = group.expert, row_ = group.start, rows_ = group.count;
  }

  __device__ __forceinline__ int rows() const { return rows_; }
  __device__ __forceinline__ int k() const { return params_.k; }
  __device__ __forceinline__ uint32_t opaque_zero() const { return params_.m >> 30; }
  __device__ __forceinline__ int batch() const { return batch_; }

  // Only those below `rows()` may be read.
  __device__ __forceinline__ const char* RowOfA(int index) const {
    if constexpr (!C::kExperts) return At(params_.a, 2, row_ + index, 0);
    return At(params_.a, 2, Row(index) / params_.groups.repeats, 0);
  }

  // For each of the block's `kColumns`. One beyond the output reads the last, and is not stored.
  __device__ __forceinline__ const Weight& WeightOf(int index) const {
    return part_.weights[index / L::kOutputColumns];
  }
  __device__ __forceinline__ int Column(int index) const {
    return min(column_ + index % L::kOutputColumns, part_.n - 1);
  }

  __device__ __forceinline__ char* At(const Operand& x, int size, int row, int column) const {
    const int64_t offset = batch_ * x.batch_stride + row * x.row_stride + column * x.column_stride;
    return static_cast<char*>(x.data) + offset * size;
  }

  __device__ __forceinline__ void LoadInputs() {
#pragma unroll
    for (int own = 0; own < kOwn; ++own) {
      const int index = own * L::kThreads + threadIdx.x;
      const int row = Row(min(index / L::kOutputColumns, C::kRows - 1));
#pragma unroll
      for (int i = 0; i < C::kInputs; ++i) {
        const int size = SizeOf(C::GetInput(i));
        const char* at = At(part_.inputs[i], size, row, Column(index));
        inputs_[own][i] = size == 4 ? *reinterpret_cast<const uint32_t*>(at)
                                    : *reinterpret_cast<const uint16_t*>(at);
      }
    }
  }

  __device__ __forceinline__ void Store(const Parts<C>& parts) const {
#pragma unroll
    for (int own = 0; own < kOwn; ++own) {
      const int index = own * L::kThreads + threadIdx.x;
      const int row = index / L::kOutputColumns, column = index % L::kOutputColumns;
      if (row >= min(C::kRows, rows_) || column_ + column >= part_.n) continue;
      float first = 0, x = 0, in[C::kInputs + !C::kInputs];
#pragma unroll
      for (int warp = 0; warp < C::kWarps; ++warp) {
        first += parts[warp][row][column];
        x += parts[warp][row][column + C::kColumns - L::kOutputColumns];
      }
#pragma unroll
      for (int i = 0; i < C::kInputs; ++i) in[i] = Decode(C::GetInput(i), inputs_[own][i]);
      x = C::Apply(first, x, in);
      char* output = At(part_.output, SizeOf(C::kOutput), Row(row), column_ + column);
      if constexpr (C::kOutput == Element::kF32) {
        *reinterpret_cast<float*>(output) = x;
      } else {
        *reinterpret_cast<uint16_t*>(output) = Pack<C::kOutput>(x, 0);
      }
    }
  }

 private:
  __device__ __forceinline__ static const Part<C>& PartOf(const Params<C>& params) {
    int index = 0;
#pragma unroll
    for (int i = 1; i < L::kOutputs; ++i) {
      index += blockIdx.x % params.column_blocks >= params.parts[i].first_block;
    }
    return params.parts[index];
  }

  // Those beyond the output repeat the last.
  __device__ __forceinline__ int Row(int index) const {
    const int place = row_ + min(index, rows_ - 1);
    return C::kExperts ? order_[place] : place;
  }

  const Params<C>& params_;
  const Part<C>& part_;
  int batch_, row_, rows_, column_;
  const int* order_;
  uint32_t inputs_[kOwn][C::kInputs + !C::kInputs];
};

}  // namespace relax_blas::gemm::portable
