// Turns the transposed sums round in shared memory, adds the parts of K, and stores the results.
//
// The blocks of a cluster share out the tile's rows, and each adds all the parts of its own in a
// fixed order. Each element is computed in float32 and rounded once. N is even.
#pragma once

#include "kernels/gemm/hopper/epilogue.cuh"
#include "kernels/gemm/transposed/mainloop.cuh"

namespace relax_blas::hopper::transposed {

// For all consumers.
template <typename L>
__device__ void ShareSums(const Sums<L>& sums, int rows, char* shared) {
  NamedBarrier::sync(L::kConsumers, kConsumersBarrier);  // The stages are no longer read.
#pragma unroll
  for (int each = 0; each < L::kRowBlocks * L::kAccumulators; ++each) {
    const int block = each / L::kAccumulators, index = each % L::kAccumulators;
    const int row = index / 4 * 8 + threadIdx.x % 4 * 2 + index % 2;
    const int line = WeightLine<L>(2 * block + index / 2 % 2);
    if (row < rows)
      reinterpret_cast<float*>(shared)[row * L::kSumsStride + line] = sums[block][index];
  }
}

// A thread has two neighbouring columns, and takes a few rows in each round.
template <typename L>
class Epilogue {
  static constexpr int kPairs = L::kOutputN / 2, kRowStep = L::kConsumers / kPairs * L::kSplitK;
  static constexpr int kAtOnce =
      std::min((L::kTileM + kRowStep - 1) / kRowStep, L::kIsLarge ? 8 : 4);

 public:
  static constexpr int kRowsPerRound = kAtOnce * kRowStep;

  __device__ Epilogue(const Params<L>& params, const Tile& tile, int rank)
      : output_(params.outputs[tile.output]),
        tile_(tile),
        line_(threadIdx.x % kPairs * 2),
        own_row_(threadIdx.x / kPairs * L::kSplitK + rank) {}

  // Starts the loads of the round whose first row is `first`.
  __device__ void Load(int first) {
    const int column = min(tile_.column + line_, output_.n - 2);
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int place = min(tile_.row + first + own_row_ + i * kRowStep, tile_.end_row - 1);
      rows_[i] = L::kIsRouted ? tile_.order[place] : place;
#pragma unroll
      for (int each = 0; each < 2 * L::kInputs; ++each) {
        const auto [access, element] = L::GetInput(each / 2);
        inputs_[i][each % 2][each / 2] = Fetch(element, output_.inputs[each / 2], tile_.batch,
                                               access == Access::kColumn ? 0 : rows_[i],
                                               access == Access::kRow ? 0 : column + each % 2);
      }
    }
  }

  __device__ void Store(int first, char* shared) const {
    const int rows = tile_.end_row - tile_.row, column = tile_.column + line_;
    float2 sums[kAtOnce][1 + L::kGated];
#pragma unroll
    for (int each = 0; each < kAtOnce << L::kGated; ++each) {
      const int i = each % kAtOnce, row = first + own_row_ + i * kRowStep;
      const int line = line_ + each / kAtOnce * L::kOutputN;
      float* own = reinterpret_cast<float*>(shared) + row * L::kSumsStride + line;
      sums[i][each / kAtOnce] = AddParts(own, row < rows && column < output_.n);
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (first + own_row_ + i * kRowStep >= rows || column >= output_.n) break;
      const gemm::Operand& target = output_.operand;
      const int64_t start = tile_.batch * target.batch_stride + rows_[i] * target.row_stride;
      StorePair<L::kOutput>(target.data, start + column,
                            {Compute(sums[i][0].x, sums[i][L::kGated].x, inputs_[i][0]),
                             Compute(sums[i][0].y, sums[i][L::kGated].y, inputs_[i][1])});
    }
  }

 private:
  __device__ static float2 AddParts(float* own, bool exists) {
    float2 sum{};
#pragma unroll
    for (int part = 0; part < L::kSplitK; ++part) {
      const uint32_t address = cute::cast_smem_ptr_to_uint(own);
      float2 x{};
      if constexpr (L::kSplitK > 1) {
        // A branch would keep the loads from overlapping.
        asm volatile(
            "{ .reg .pred p; setp.ne.b32 p, %3, 0; @p ld.shared::cluster.v2.f32 {%0, %1}, [%2]; }"
            : "+f"(x.x), "+f"(x.y)
            : "r"(cute::set_block_rank(address, part)), "r"(int{exists}));
      } else if (exists) {
        x = *reinterpret_cast<float2*>(own);
      }
      sum.x += x.x, sum.y += x.y;
    }
    return {sum.x / Scaling<L>::kUnit, sum.y / Scaling<L>::kUnit};
  }

  __device__ static float Compute(float first, float x, const uint32_t* bits) {
    float operands[L::kInputs + 1];
#pragma unroll
    for (int i = 0; i < L::kInputs; ++i) operands[i] = Decode(L::GetInput(i).element, bits[i]);
    return L::Apply(first, x, operands);
  }

  const typename Params<L>::Output& output_;
  const Tile& tile_;
  const int line_, own_row_;
  int rows_[kAtOnce];
  uint32_t inputs_[kAtOnce][2][L::kInputs + 1];
};

}  // namespace relax_blas::hopper::transposed
