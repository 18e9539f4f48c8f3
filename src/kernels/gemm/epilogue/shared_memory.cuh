// The epilogue for a mainloop that leaves partial sums in shared memory. It runs on any GPU.
//
// Each of `L::kConsumers` threads has `L::kStoreWidth` adjacent columns, 1, 2 or 4, which must
// divide N. It takes up to `L::kMaxRowsPerThread` rows in a round. With split-K, the blocks of a
// cluster take the tile's rows in turn. Nothing outside the output is read or written.
#pragma once

#include "kernels/gemm/epilogue/elementwise.cuh"
#include "kernels/gemm/scheduler/tiles.cuh"

namespace relax_blas::gemm {

// The raw bits of four adjacent halves or floats, which are aligned.
__device__ inline void FetchFour(Element element, const void* data, int64_t offset,
                                 uint32_t* bits) {
  if (SizeOf(element) == 4) {
    const uint4 x = *reinterpret_cast<const uint4*>(static_cast<const float*>(data) + offset);
    bits[0] = x.x, bits[1] = x.y, bits[2] = x.z, bits[3] = x.w;
  } else {
    const uint2 x = *reinterpret_cast<const uint2*>(static_cast<const uint16_t*>(data) + offset);
    bits[0] = x.x, bits[1] = x.x >> 16, bits[2] = x.y, bits[3] = x.y >> 16;
  }
}

template <Element kElement>
__device__ void StoreFour(void* output, int64_t offset, float4 x) {
  void* data = static_cast<char*>(output) + offset * SizeOf(kElement);
  if constexpr (kElement == Element::kF32) {
    *static_cast<float4*>(data) = x;
  } else if constexpr (SizeOf(kElement) == 2) {
    *static_cast<uint2*>(data) = {Pack<kElement>(x.x, x.y), Pack<kElement>(x.z, x.w)};
  } else {
    *static_cast<uint32_t*>(data) =
        __byte_perm(Pack<kElement>(x.x, x.y), Pack<kElement>(x.z, x.w), 0x5410);
  }
}

template <typename L>
class SharedMemoryEpilogue {
  static constexpr int kWidth = L::kStoreWidth, kThreadsPerRow = L::kOutputN / kWidth;
  static constexpr int kRowStep = L::kConsumers / kThreadsPerRow * L::kSplitK;
  static constexpr int kRows =
      std::min((L::kTileM + kRowStep - 1) / kRowStep, L::kMaxRowsPerThread);
  static_assert(L::kConsumers % kThreadsPerRow == 0);

 public:
  using Sums = std::conditional_t<kWidth == 4, float4, float2>;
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
      for (int input = 0; input < L::kInputs; ++input) {
        const auto [access, element] = L::GetInput(input);
        const Operand& operand = output_.inputs[input];
        uint32_t bits[kWidth];
        if (kWidth == 4 && access == Access::kTile) {
          FetchFour(element, operand.data, Offset(operand, tile_.batch, rows_[i], 0) + column,
                    bits);
        } else {
#pragma unroll
          for (int next = 0; next < kWidth; ++next) {
            bits[next] =
                Fetch(element, operand, tile_.batch, access == Access::kPerColumn ? 0 : rows_[i],
                      access == Access::kPerRow ? 0 : column + next);
          }
        }
#pragma unroll
        for (int next = 0; next < kWidth; ++next) inputs_[i][next][input] = bits[next];
      }
    }
  }

  // Finishes that round. `reduce(row, column, exists)` returns, as `Sums`, the accumulators from
  // that position in the tile on. Unless the position `exists`, it must read nothing.
  template <typename Reduce>
  __device__ void Store(int first, Reduce reduce) const {
    const int rows = tile_.rows(), column = tile_.column + own_column_;
    Sums accumulators[kRows][1 + L::kGated];
#pragma unroll
    for (int each = 0; each < kRows << L::kGated; ++each) {
      const int i = each % kRows, half = each / kRows, row = first + own_row_ + i * kRowStep;
      accumulators[i][half] =
          reduce(row, own_column_ + half * L::kOutputN, row < rows && column < output_.n);
    }
    const Operand& target = output_.operand;
    char* to = nullptr;
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const bool exists = first + own_row_ + i * kRowStep < rows && column < output_.n;
      // Wide stores are for large tiles, whose rows overlap better without a branch between them.
      if (!exists && kWidth < 4) break;
      if (L::kIsRouted || i == 0) {
        const int64_t offset = Offset(target, tile_.batch, rows_[i], 0) + column;
        to = static_cast<char*>(target.data) + offset * SizeOf(L::kOutput);
      } else {
        to += target.row_stride * (kRowStep * SizeOf(L::kOutput));
      }
      const Sums &gate = accumulators[i][0], &x = accumulators[i][L::kGated];
      const float left = ApplyToBits<L>(gate.x, x.x, inputs_[i][0]);
      if constexpr (kWidth == 1) {
        StoreOne<L::kOutput>(to, 0, left);
      } else {
        const float right = ApplyToBits<L>(gate.y, x.y, inputs_[i][1]);
        if constexpr (kWidth == 2) {
          StorePair<L::kOutput>(to, 0, {left, right});
        } else {
          const float4 results{left, right, ApplyToBits<L>(gate.z, x.z, inputs_[i][2]),
                               ApplyToBits<L>(gate.w, x.w, inputs_[i][3])};
          if (exists) StoreFour<L::kOutput>(to, 0, results);
        }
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
