// The multistage mainloop: mma.sync on fragments from a ring of stages, which cp.async fills.
//
// While a step is multiplied, the next one's fragments are loaded, and a share of the copies for a
// later stage is issued. There is one barrier in a k-block, before its last step is multiplied.
//
// Quantized weights stay as they are stored. A dot product does not depend on the order of K, so a
// thread takes eight adjacent codes and activations, in place of those that two MMAs assign to it.
#pragma once

#include "kernels/gemm/mainloop/quantized_loads.cuh"
#include "kernels/gemm/mainloop/stage_copies.cuh"
#include "kernels/sm80/mma.cuh"

namespace relax_blas::gemm {

// For each MMA: two adjacent rows for the thread's weight, then for the one eight lines further.
template <typename L>
using WarpAccumulators = typename L::Sum[L::kRowGroups][L::kColumnBlocks][4];

template <typename L>
__device__ __forceinline__ uint32_t FirstRowOfWarp() {
  return threadIdx.x / 32 % L::kWarpsM * 16;
}

template <typename L>
__device__ __forceinline__ uint32_t FirstLineOfWarp() {
  return threadIdx.x / 32 / L::kWarpsM * L::kWarpN;
}

// Counted from the warp's first row.
template <typename L>
constexpr int RowOfGroup(int group) {
  return group / 2 * 16 * L::kWarpsM + group % 2 * 8;
}

template <typename L>
using RowFragments = uint32_t[L::kPartGroups][2 * L::kMmasPerStep];
template <typename L>
using WeightFragments = uint32_t[L::kColumnBlocks][4 * L::kMmasPerStep];

// Reads the fragments of operands that are stored in the type in which they are multiplied.
template <typename L>
class DenseReader {
  using A = typename L::ATile;
  using B = typename L::BTile;

 public:
  __device__ __forceinline__ DenseReader(const Params<L>&, const Tile&) {
    const uint32_t second = threadIdx.x / 8 % 2, later = threadIdx.x / 16 % 2;
    a_ = Own<A, L::kAKMajor>(FirstRowOfWarp<L>() + 8 * later, second);
    b_ = Own<B, L::kBKMajor>(FirstLineOfWarp<L>() + 8 * second, later);
  }

  __device__ __forceinline__ void ReadRows(const char* stage, int k_step, int part,
                                           RowFragments<L>& rows) const {
#pragma unroll
    for (int i = 0; i < L::kPartGroups; i += 2) {
      uint32_t x[4];
      Read<A, L::kAKMajor>(stage, a_, RowOfGroup<L>(part * L::kPartGroups + i), k_step, x);
#pragma unroll
      for (int j = 0; j < 4; ++j) rows[i + j / 2][j % 2] = x[j];
    }
  }

  __device__ __forceinline__ void ReadWeights(const char* stage, int k_step,
                                              WeightFragments<L>& weights) const {
#pragma unroll
    for (int i = 0; i < L::kColumnBlocks; ++i) {
      Read<B, L::kBKMajor>(stage + A::kBytes, b_, 16 * i, k_step, weights[i]);
    }
  }

 private:
  // This lane's row for ldmatrix, in the matrix of the eight positions from `first` on.
  template <typename T, bool kKMajor>
  static __device__ __forceinline__ uint32_t Own(uint32_t first, uint32_t half_of_k) {
    const uint32_t lane = threadIdx.x % 8;
    return kKMajor ? T::At(first + lane, half_of_k) : T::At(8 * half_of_k + lane, first / 8);
  }

  template <typename T, bool kKMajor>
  static __device__ __forceinline__ void Read(const char* tile, uint32_t own, int further,
                                              int k_step, uint32_t (&x)[4]) {
    own = kKMajor ? T::Moved(own, further, 2 * k_step) : T::Moved(own, 16 * k_step, further / 8);
    sm80::LoadMatrices<!kKMajor>(tile + own, x);
    if constexpr (L::kElement == Element::kF32) sm80::RoundToTf32(x);
  }

  uint32_t a_, b_;
};

// Reads the fragments of halves and of quantized weights, which it dequantizes.
template <typename L>
class QuantizedReader {
  using A = typename L::ATile;
  using B = typename L::BTile;
  static constexpr int kWeights = 2 * L::kColumnBlocks, kWords = L::kBBits / 4;

 public:
  __device__ __forceinline__ QuantizedReader(const Params<L>& params, const Tile& tile)
      : dequantizers_(params, tile, [](int i) {
          return ColumnOfLine<L>(8 * i) +
                 ColumnOfLine<L>(FirstLineOfWarp<L>() + Quad()) % L::kOutputN;
        }) {
    const uint32_t lane = threadIdx.x % 4, byte = 4 * kWords * lane;
    a_ = A::At(FirstRowOfWarp<L>() + Quad(), lane);
    b_ = B::At(FirstLineOfWarp<L>() + Quad(), byte / 16) + byte % 16;
    Refill(0);
  }

  // It follows each call of `ReadWeights`.
  __device__ __forceinline__ void Refill(int k_step) { dequantizers_.Refill(k_step * L::kStepK); }

  __device__ __forceinline__ void ReadRows(const char* stage, int k_step, int part,
                                           RowFragments<L>& rows) const {
#pragma unroll
    for (int i = 0; i < L::kPartGroups; ++i) {
      const uint32_t at = A::Moved(a_, RowOfGroup<L>(part * L::kPartGroups + i), 4 * k_step);
      const uint4 x = *reinterpret_cast<const uint4*>(stage + at);
      rows[i][0] = x.x, rows[i][1] = x.y, rows[i][2] = x.z, rows[i][3] = x.w;
    }
  }

  // It is called once for each k-step, in order.
  __device__ __forceinline__ void ReadWeights(const char* stage, int k_step,
                                              WeightFragments<L>& weights) {
    dequantizers_.AdvanceTo(k_step * L::kStepK);
#pragma unroll
    for (int i = 0; i < kWeights; ++i) {
      const char* codes = stage + A::kBytes + B::Moved(b_, 8 * i, kWords * k_step);
      uint32_t pairs[4];
      if constexpr (kWords == 1) {
        Unpacker<L>::FromNibbles(*reinterpret_cast<const uint32_t*>(codes), pairs);
      } else {
        const uint2 words = *reinterpret_cast<const uint2*>(codes);
        Unpacker<L>::FromBytes(words.x, pairs), Unpacker<L>::FromBytes(words.y, pairs + 2);
      }
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        weights[i / 2][2 * j + i % 2] = dequantizers_.current[i].Apply(pairs[j], j);
      }
    }
  }

 private:
  static __device__ __forceinline__ uint32_t Quad() { return threadIdx.x % 32 / 4; }

  DequantizerStream<L, kWeights, Pairing::kPlain, L::kStepK> dequantizers_;
  uint32_t a_, b_;
};

// The products of a stage's block scales: for each row group, half of a gated pair and row.
template <typename L>
struct BlockFactors {
  __device__ __forceinline__ void Read(const float* scales) {
    const float* own = scales + FirstRowOfWarp<L>() + threadIdx.x % 4 * 2;
#pragma unroll
    for (int each = 0; each < 4 * L::kRowGroups; ++each) {
      values[each / 4][each % 4] =
          own[RowOfGroup<L>(each / 4) + each % 2] * scales[L::kTileM + L::kGated * (each / 2 % 2)];
    }
  }

  float values[L::kRowGroups][4];
};

template <typename L>
__device__ __forceinline__ void MultiplyPart(const WeightFragments<L>& weights,
                                             const RowFragments<L>& rows, int part,
                                             const BlockFactors<L>& factors,
                                             WarpAccumulators<L>& accumulators) {
  constexpr int kCount = L::kPartGroups * L::kColumnBlocks;
#pragma unroll
  for (int each = 0; each < L::kMmasPerStep * kCount; ++each) {
    // There and back, so that each MMA shares an operand with the one before.
    const int mma = each / kCount, block = each % kCount / L::kPartGroups;
    const int along = each % L::kPartGroups, i = block % 2 ? L::kPartGroups - 1 - along : along;
    const int group = part * L::kPartGroups + i;
    auto multiply = [&](typename L::Sum* sums) {
      sm80::MultiplyAdd<L::kWeightElement, L::kElement>(weights[block] + 4 * mma, rows[i] + 2 * mma,
                                                        sums);
    };
    if constexpr (L::kPromoted) {
      // FP8 tensor cores keep only 13 fraction bits of a sum, so it is added in float32.
      float partial[4] = {};
      multiply(partial);
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        float& sum = accumulators[group][block][j];
        sum = L::kBlockScaled ? fmaf(partial[j], factors.values[group][j], sum) : sum + partial[j];
      }
    } else {
      multiply(accumulators[group][block]);
    }
  }
}

// The whole block calls this, when nothing else uses the stages. It leaves no copy in flight, but
// other warps may still be reading.
template <typename L>
__device__ __forceinline__ void AccumulateStages(const Params<L>& params, const Tile& tile,
                                                 char* shared, WarpAccumulators<L>& accumulators) {
  StageCopier<L> copier(params, tile, shared);
#pragma unroll 1
  for (int filled = 0; filled < L::kStages - 1; ++filled) {
#pragma unroll
    for (int step = 0; step < L::kSteps; ++step) copier.Copy(step);
  }
  std::conditional_t<L::kWeightOnly, QuantizedReader<L>, DenseReader<L>> reader(params, tile);
#pragma unroll
  for (int each = 0; each < L::kRowGroups * L::kColumnBlocks * 4; ++each) {
    accumulators[each / 4 / L::kColumnBlocks][each / 4 % L::kColumnBlocks][each % 4] = 0;
  }

  RowFragments<L> rows[2];
  WeightFragments<L> weights[2];
  BlockFactors<L> factors;
  int stage = 0;
  // The barrier also shows that all warps have read the stage before, which the copies now refill.
  auto prepare = [&](int step) {
    if (step == 0) sm80::AwaitCopies<L::kStages - 2>(), __syncthreads();
    const char* from = shared + stage * L::kStageBytes;
    const int k_step = step / L::kParts;
    if (step % L::kParts == 0) reader.ReadWeights(from, k_step, weights[k_step % 2]);
    reader.ReadRows(from, k_step, step % L::kParts, rows[step % 2]);
    copier.Copy(step);
  };
  prepare(0);
#pragma unroll 1
  for (int block = tile.first_k; block < tile.end_k; ++block) {
    if constexpr (L::kBlockScaled) factors.Read(BlockScalesOf<L>(shared, stage));
#pragma unroll
    for (int step = 0; step < L::kSteps; ++step) {
      if constexpr (L::kWeightOnly) {
        if (step % L::kParts == 0) reader.Refill(step / L::kParts);
      }
      if (step == L::kSteps - 1) stage = stage == L::kStages - 1 ? 0 : stage + 1;
      prepare((step + 1) % L::kSteps);
      MultiplyPart<L>(weights[step / L::kParts % 2], rows[step % 2], step % L::kParts, factors,
                      accumulators);
    }
  }
  sm80::CommitCopies();
  sm80::AwaitCopies<0>();
}

}  // namespace relax_blas::gemm
