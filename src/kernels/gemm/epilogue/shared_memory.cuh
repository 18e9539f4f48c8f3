// The epilogue for a mainloop that leaves partial sums in shared memory. It runs on any GPU.
//
// Each of `L::kConsumers` threads has `L::kStoreWidth` adjacent columns, 1 or 2, which must divide
// N. It takes up to `L::kMaxRowsPerThread` rows in a round. With split-K, the blocks of a cluster
// take the tile's rows in turn. Nothing outside the output is read or written.
#pragma once

#include "kernels/gemm/epilogue/elementwise.cuh"
#include "kernels/gemm/scheduler/tiles.cuh"

namespace relax_blas::gemm {

template <typename L>
class SharedMemoryEpilogue {
  static constexpr int kWidth = L::kStoreWidth, kThreadsPerRow = L::kOutputN / kWidth;
  static constexpr int kRowStep = L::kConsumers / kThreadsPerRow * L::kSplitK;
  static constexpr int kRows =
      std::min((L::kTileM + kRowStep - 1) / kRowStep, L::kMaxRowsPerThread);
  static_assert(L::kConsumers % kThreadsPerRow == 0);

 public:
  static constexpr int kRowsPerRound = kRows * kRowStep;

  __device__ SharedMemoryEpilogue(const Params<L>& params, const Tile& tile, int rank)
      : output_(params.outputs[tile.output]),
        tile_(tile),
        own_column_(threadIdx.x % kThreadsPerRow * kWidth),
        own_row_(threadIdx.x / kThreadsPerRow * L::kSplitK + rank) {}

  // Whether this thread stores nothing in any round.
  __device__ bool IsIdle() const {
    return own_row_ >= tile_.rows() || tile_.column + own_column_ >= output_.n;
  }

  // Starts to load the inputs of the round that begins at row `first` of the tile.
  __device__ void Load(int first) {
    const int column = min(tile_.column + own_column_, output_.n - kWidth);
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      rows_[i] = RowAt<L>(tile_, tile_.row + first + own_row_ + i * kRowStep);
#pragma unroll
      for (int each = 0; each < kWidth * L::kInputs; ++each) {
        const int input = each / kWidth, next = each % kWidth;
        const auto [access, element] = L::GetInput(input);
        inputs_[i][next][input] = Fetch(element, output_.inputs[input], tile_.batch,
                                        access == Access::kPerColumn ? 0 : rows_[i],
                                        access == Access::kPerRow ? 0 : column + next);
      }
    }
  }

  // Finishes that round. `reduce(row, column, exists)` returns, as a float2, the accumulators from
  // that position in the tile on. Unless the position `exists`, it must read nothing.
  template <typename Reduce>
  __device__ void Store(int first, Reduce reduce) const {
    const int rows = tile_.rows(), column = tile_.column + own_column_;
    float2 accumulators[kRows][1 + L::kGated];
#pragma unroll
    for (int each = 0; each < kRows << L::kGated; ++each) {
      const int i = each % kRows, half = each / kRows, row = first + own_row_ + i * kRowStep;
      accumulators[i][half] =
          reduce(row, own_column_ + half * L::kOutputN, row < rows && column < output_.n);
    }
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      if (first + own_row_ + i * kRowStep >= rows || column >= output_.n) break;
      const Operand& target = output_.operand;
      const int64_t start = tile_.batch * target.batch_stride + rows_[i] * target.row_stride;
      const float2 &gate = accumulators[i][0], &x = accumulators[i][L::kGated];
      const float left = ApplyToBits<L>(gate.x, x.x, inputs_[i][0]);
      if constexpr (kWidth == 1) {
        StoreOne<L::kOutput>(target.data, start + column, left);
      } else {
        const float right = ApplyToBits<L>(gate.y, x.y, inputs_[i][1]);
        StorePair<L::kOutput>(target.data, start + column, {left, right});
      }
    }
  }

 private:
  const typename Params<L>::Output& output_;
  const Tile& tile_;
  const int own_column_, own_row_;  // In the tile.
  int rows_[kRows];                 // In the output.
  uint32_t inputs_[kRows][kWidth][L::kInputs + 1];
};

}  // namespace relax_blas::gemm
