// Widens a tile's weights into registers, which wgmma takes as its first operand.
//
// Of each eight codes of a row, a thread needs the two at twice its place in the quad. So the quad
// reads the same 16 bytes, and each thread picks its own. That is as fast as to reorder `a`. One
// batch is widened while the one before is multiplied.
#pragma once

#include "kernels/gemm/hopper/pipeline.cuh"
#include "kernels/gemm/narrow.cuh"
#include "kernels/sm90/wgmma.cuh"

namespace relax_blas::hopper::transposed {

// A thread's sums for 64 weights: for each eight rows of `a`, two neighbours with its first weight
// and the same two with its second.
template <typename L>
using Sums = float[L::kRowBlocks][L::kAccumulators];

// The tile's line for each of a thread's weights. It has two for each block of 64.
template <typename L>
__device__ int WeightLine(int index) {
  return (threadIdx.x / 128 * L::kRowBlocks + index / 2) * 64 + ThreadRow() + index % 2 * 8;
}

// The codes of 32 along K for each of a thread's weights.
template <typename L>
class Batch {
  using Codes = gemm::Codes<L>;
  static constexpr int kUnits = IsNibble(L::kCode) ? 1 : 2;

 public:
  static constexpr auto kPairing =
      Codes::kIsIntegerNibble ? gemm::Pairing::kUneven : gemm::Pairing::kPlain;

  __device__ Batch()
      : own_(WeightLine<L>(0) * L::kCodeBytes + ThreadRow() % 8 * L::kCodeBytes / kLineBytes * 16) {
    asm volatile("" : "+r"(own_));  // Or it would be computed again for each stage.
  }

  __device__ void Load(const Pipeline<L>& pipeline, int batch) {
    const uint32_t first = own_ + pipeline.stage * L::kBBytes;
#pragma unroll
    for (int each = 0; each < 2 * L::kRowBlocks * kUnits; ++each) {
      const int i = each / kUnits, unit = batch * kUnits + each % kUnits;
      const char* lines = pipeline.shared + L::kBOffset + (i / 2 * 64 + i % 2 * 8) * L::kCodeBytes;
      units_[i][each % kUnits] = *reinterpret_cast<const uint4*>(lines + (first ^ unit * 16));
    }
  }

  // Of one weight, two for each step.
  __device__ void Pairs(int i, uint32_t* pairs) const {
    const uint32_t place = threadIdx.x % 4;
    auto pick = [](const uint4& x, uint32_t bytes) {
      return __byte_perm(__byte_perm(x.x, x.y, bytes), __byte_perm(x.z, x.w, bytes), 0x5410);
    };
    if constexpr (!IsNibble(L::kCode)) {
      Codes::FromBytes(pick(units_[i][0], 0x10 + place * 0x22), pairs);
      Codes::FromBytes(pick(units_[i][1], 0x10 + place * 0x22), pairs + 2);
    } else if constexpr (Codes::kIsInteger) {
      const uint32_t words[] = {units_[i][0].x, units_[i][0].y, units_[i][0].z, units_[i][0].w};
#pragma unroll
      for (int j = 0; j < 4; ++j) pairs[j] = Codes::Uneven(words[j], place);
    } else {
      Codes::FromNibbles(pick(units_[i][0], 0x40 + place * 0x11), pairs);
    }
  }

 private:
  uint32_t own_;  // Where the swizzle has the first unit of the first weight, in a stage.
  uint4 units_[2 * L::kRowBlocks][kUnits];
};

template <typename L>
using Scaling = gemm::Scaling<L, Batch<L>::kPairing>;

// Steps through the blocks of a thread's weights. The threads of a quad share those weights, and
// each loads every fourth stretch of them, one round ahead.
template <typename L>
class Scalings {
  using Row = gemm::NarrowRow<L>;
  static constexpr int kWeights = 2 * L::kRowBlocks;

 public:
  // So many codes along K have one scaling.
  static constexpr int kStretch = [] {
    int multiples = L::kBlockK;
    for (int i = 0; i < 3; ++i) multiples |= Row::Form(i).columns;
    return multiples & -multiples;
  }();

  __device__ Scalings(const Params<L>& params, const Tile& tile)
      : k_(tile.first_k * L::kBlockK + threadIdx.x % 4 * kStretch), end_(params.k) {
#pragma unroll
    for (int i = 0; i < kWeights; ++i) {
      const int line = WeightLine<L>(i), last = params.outputs[tile.output].n - 1;
      rows_[i].Locate(params.weights[L::kGated ? line / L::kOutputN : tile.output], tile.batch,
                      min(tile.column + line % L::kOutputN, last));
    }
    Load();
  }

  // Goes on to `k` within a k-block, which is a multiple of 16.
  __device__ void Reach(int k) {
    if (k % kStretch) return;
    if (turn_ == 0) {
#pragma unroll
      for (int i = 0; i < kWeights; ++i) held_[i] = {bits_[i][0], bits_[i][1], bits_[i][2]};
      Load();
    }
#pragma unroll
    for (int i = 0; i < kWeights; ++i) {
      current[i] = held_[i].OfQuad(turn_);
    }
    turn_ = (turn_ + 1) & 3;
  }

  Scaling<L> current[kWeights];

 private:
  // Beyond K, `a` is zero.
  __device__ void Load() {
#pragma unroll
    for (int each = 0; each < 3 * kWeights; ++each) {
      const int i = each / 3, kind = each % 3;
      bits_[i][kind] =
          Row::Form(kind).columns ? rows_[i].LoadBlock(kind, min(k_, end_ - 1), true) : 0;
    }
    k_ += 4 * kStretch;
  }

  int k_, turn_ = 0;
  const int& end_;
  Row rows_[kWeights];
  uint32_t bits_[kWeights][3];
  // ptxas 13.0 loses a constant in these if they start undefined.
  Scaling<L> held_[kWeights]{};
};

// For a whole warpgroup. The sums are those of `Scaling`'s weights, and no MMA is left in flight.
template <typename L>
__device__ void Accumulate(const Params<L>& params, const Tile& tile, char* shared, Sums<L>& sums) {
  constexpr int kSteps = 2, kBatches = L::kBlockK / 16 / kSteps;
  Pipeline<L> pipeline{shared};
  Scalings<L> scalings(params, tile);
  Batch<L> codes;
  uint32_t weights[2][kSteps][L::kRowBlocks][4];  // By the batch's parity, and by step of 16.
  int previous = 0;
#pragma unroll
  for (auto& block : sums) {
#pragma unroll
    for (float& sum : block) sum = 0;
    Fence(block);
  }
#pragma unroll 1
  for (int block = tile.first_k; block < tile.end_k; ++block, pipeline.Advance()) {
    pipeline.AwaitFull();
    codes.Load(pipeline, 0);
    const uint32_t a = cute::cast_smem_ptr_to_uint(pipeline.a());
#pragma unroll
    for (int batch = 0; batch < kBatches; ++batch) {
      auto& own = weights[batch % 2];
      uint32_t pairs[2 * L::kRowBlocks][2 * kSteps];
#pragma unroll
      for (int i = 0; i < 2 * L::kRowBlocks; ++i) codes.Pairs(i, pairs[i]);
      if (batch + 1 < kBatches) codes.Load(pipeline, batch + 1);
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        scalings.Reach(16 * (kSteps * batch + step));
#pragma unroll
        for (int each = 0; each < 4 * L::kRowBlocks; ++each) {
          const int i = each / 4 * 2 + each % 2, pair = 2 * step + each / 2 % 2;
          own[step][each / 4][each % 4] = scalings.current[i].Apply(pairs[i][pair], pair);
        }
#pragma unroll
        for (auto& registers : own[step]) Fence(registers);
      }
      cute::warpgroup_arrive();
#pragma unroll
      for (int each = 0; each < kSteps * L::kRowBlocks; ++each) {
        const int step = each / L::kRowBlocks, i = each % L::kRowBlocks;
        const int place = kSteps * batch + step;
        const uint64_t rows = Describe<true>(a, place % 4) + place / 4 * L::kSlabBytes / 16;
        IssueFromRegisters<typename L::Mma>(own[step][i], rows, sums[i],
                                            std::make_index_sequence<L::kAccumulators>());
      }
      cute::warpgroup_commit_batch();
      cute::warpgroup_wait<1>();
      if (batch == 0 && block > tile.first_k) pipeline.Release(previous);
    }
    previous = pipeline.stage;
  }
  cute::warpgroup_wait<0>();
#pragma unroll
  for (auto& block : sums) Fence(block);
}

}  // namespace relax_blas::hopper::transposed
