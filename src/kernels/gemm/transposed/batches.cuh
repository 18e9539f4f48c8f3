// Hands each thread the codes that wgmma expects of it, a batch of MMAs at a time.
//
// Of each eight along K, a thread's are the two at twice its place in the quad. Either the quad
// reads the same 16 bytes and each thread picks its own, or, with nibbles and few rows, each takes
// one word whole and `a` is reordered to match.
#pragma once

#include <cute/arch/copy_sm90.hpp>

#include "kernels/gemm/codes.cuh"
#include "kernels/gemm/hopper/loaders.cuh"
#include "kernels/sm80/mma.cuh"
#include "kernels/sm90/wgmma.cuh"

namespace relax_blas::hopper::transposed {

// The tile's line for each of a thread's weights. It has two for each block of 64.
template <typename L>
__device__ int WeightLine(int index) {
  return (threadIdx.x / 128 * L::kRowBlocks + index / 2) * 64 + ThreadRow() + index % 2 * 8;
}

// Where the swizzle has a unit of 16 bytes in a stage of codes.
template <typename L>
__device__ uint32_t CodesAt(int line, int unit) {
  uint32_t offset = line * L::kCodeBytes + (unit ^ line % 8 * L::kCodeBytes / kLineBytes) * 16;
  asm volatile("" : "+r"(offset));  // Or it would be computed again for each stage.
  return offset;
}

template <typename L>
class PickedBatch {
  using Codes = gemm::Codes<L>;
  static constexpr int kUnits = IsNibble(L::kCode) ? 1 : 2;

 public:
  static constexpr int kSteps = 2;
  static constexpr auto kPairing =
      Codes::kIsIntegerNibble ? gemm::Pairing::kUneven : gemm::Pairing::kPlain;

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
  const uint32_t own_ = CodesAt<L>(WeightLine<L>(0), 0);
  uint4 units_[2 * L::kRowBlocks][kUnits];
};

template <typename L>
class WordBatch {
  using Codes = gemm::Codes<L>;

 public:
  static constexpr int kSteps = 4;
  static constexpr auto kPairing =
      Codes::kIsInteger ? gemm::Pairing::kInterleaved : gemm::Pairing::kPlain;

  __device__ void Load(const Pipeline<L>& pipeline, int batch) {
    const uint32_t first = (own_ + pipeline.stage * L::kBBytes) ^ batch * 32;
#pragma unroll
    for (int block = 0; block < L::kRowBlocks; ++block) {
      const char* lines = pipeline.shared + L::kBOffset + block * 64 * L::kCodeBytes;
      sm80::LoadMatrices<false>(lines + first, words_[block]);
    }
  }

  __device__ void Pairs(int i, uint32_t* pairs) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint32_t word = words_[i / 2][2 * half + i % 2];
      if constexpr (Codes::kIsInteger) {
        Codes::Interleaved(word, pairs + 4 * half);
      } else {
        Codes::FromNibbles(word, pairs + 4 * half);
      }
    }
  }

 private:
  const uint32_t own_ =
      CodesAt<L>(WeightLine<L>(0) / 16 * 16 + threadIdx.x % 16, threadIdx.x % 32 / 16);
  uint32_t words_[L::kRowBlocks][4];
};

template <typename L>
using Batch = std::conditional_t<(L::kOrderers > 0), WordBatch<L>, PickedBatch<L>>;

template <typename L>
__device__ Barrier& Ordered(const Pipeline<L>& pipeline) {
  return pipeline.extra(pipeline.stage);
}

// For the `warp`th orderer. In each 32 of a row, the four units exchange their pairs.
template <typename L>
__device__ void OrderRows(const Tile& tile, char* shared, int warp) {
  constexpr int kAtoms = L::kABytes / 1024, kOwn = (kAtoms + L::kOrderers - 1) / L::kOrderers;
  // Neighbouring quads take rows that the swizzle keeps in different banks.
  auto line = [](int quad) { return quad % 2 * 4 + quad / 2; };
  const int lane = threadIdx.x % 32;
  const int from = Swizzled(line(lane / 4), lane % 4), to = Swizzled(line(lane % 8), lane / 8);
  Pipeline<L> pipeline{shared};
#pragma unroll 1
  for (int block = tile.first_k; block < tile.end_k; ++block, pipeline.Advance()) {
    pipeline.full(pipeline.stage).wait(pipeline.phase);
    auto for_each_unit = [&](auto visit) {
#pragma unroll
      for (int i = 0; i < 2 * kOwn; ++i) {
        const int atom = i / 2 * L::kOrderers + warp;
        if (i / 2 < kOwn - 1 || atom < kAtoms) visit(i, pipeline.a() + atom * 1024, i % 2 * 64);
      }
    };
    uint4 units[2 * kOwn] = {};
    for_each_unit([&](int i, char* atom, int half) {
      units[i] = *reinterpret_cast<uint4*>(atom + (from ^ half));
    });
    __syncwarp();
    for_each_unit([&](int i, char* atom, int half) {
      const uint4 x = gemm::Codes<L>::kIsInteger ? gemm::Interleave(units[i]) : units[i];
      cute::SM90_U32x4_STSM_N::copy(x.x, x.y, x.z, x.w,
                                    *reinterpret_cast<cute::uint128_t*>(atom + (to ^ half)));
    });
    cutlass::arch::fence_view_async_shared();
    __syncwarp();
    if (lane == 0) Ordered(pipeline).arrive();
  }
}

}  // namespace relax_blas::hopper::transposed
