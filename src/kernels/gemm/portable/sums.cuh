// A warp's sums over its share of K, which it leaves in its own `Parts`.
//
// A sum does not depend on the order of K. So a thread loads neighbours of both operands at once,
// and hands each eight to two MMAs as if they were the columns that those expect of it.
// Until `begin()` global memory is only prefetched. That also keeps the compiler from moving the
// addresses' arithmetic to after it, where nothing would hide it.
#pragma once

#include <type_traits>

#include "kernels/gemm/narrow.cuh"
#include "kernels/gemm/portable/tile.cuh"
#include "kernels/sm80/mma.cuh"

namespace relax_blas::gemm::portable {

// `upper` and `lower` are rows eight apart of the MMA's first operand.
template <Element kElement>
__device__ __forceinline__ void MultiplyEight(const uint4& upper, const uint4& lower,
                                              const uint4& other, float* sums) {
  const uint32_t a[] = {upper.x, lower.x, upper.y, lower.y, upper.z, lower.z, upper.w, lower.w};
  const uint32_t b[] = {other.x, other.y, other.z, other.w};
  sm80::MultiplyAdd<kElement>(a, b, sums);
  sm80::MultiplyAdd<kElement>(a + 4, b + 2, sums);
}

// For a value on which a quad agrees. The compiler would compute it again in every step.
template <typename T>
__device__ __forceinline__ void KeepInRegisters(T& x) {
  using Bits = std::conditional_t<sizeof(T) == 8, uint64_t, uint32_t>;
  x = T(__shfl_sync(~0u, Bits(x), 0, 4));
}

// For weights of the activations' type. An MMA takes 16 rows of `a`, and 8 of a weight.
template <typename C, typename Begin>
__device__ __forceinline__ void SumWide(const Tile<C>& tile, Parts<C>& parts, Begin begin) {
  constexpr int kRowGroups = C::kRows / 16, kColumnGroups = C::kColumns / 8;
  // A warp takes K in chunks of one cache line, and has so many in flight.
  constexpr int kChunk = 64, kDepth = kRowGroups > 1 || kColumnGroups > 2 ? 1 : 4 / kColumnGroups;
  constexpr int kLoads = 2 * kDepth, kStep = C::kWarps * kChunk;
  const int line = threadIdx.x % 32 / 4, rows = tile.rows() - line;
  const char *weights[kColumnGroups], *a[2 * kRowGroups];
#pragma unroll
  for (int j = 0; j < kColumnGroups; ++j) {
    weights[j] = tile.At(tile.WeightOf(8 * j).values, 2, tile.Column(8 * j + line), 0);
  }
#pragma unroll
  for (int i = 0; i < 2 * kRowGroups; ++i) a[i] = tile.RowOfA(8 * i + line);
#pragma unroll
  for (const char* row : weights) {
    sm80::Prefetch(row + 2 * min(int(threadIdx.x) / 32 * kChunk, tile.k() - 1));
  }
  begin();
  float sums[kRowGroups][kColumnGroups][4] = {};
#pragma unroll 1
  for (int first = threadIdx.x / 32 * kChunk; first < tile.k(); first += kDepth * kStep) {
    uint4 w[kLoads][kColumnGroups], x[kLoads][2 * kRowGroups];
    auto place = [&](int load) {
      return first + load / 2 * kStep + load % 2 * 32 + int(threadIdx.x % 4) * 8;
    };
#pragma unroll
    for (int load = 0; load < kLoads; ++load) {
#pragma unroll
      for (int j = 0; j < kColumnGroups; ++j) {
        w[load][j] = sm80::StreamSixteen(weights[j] + 2 * place(load), place(load) < tile.k());
      }
    }
#pragma unroll
    for (int load = 0; load < kLoads; ++load) {
#pragma unroll
      for (int i = 0; i < 2 * kRowGroups; ++i) {
        x[load][i] =
            sm80::LoadSixteen(a[i] + 2 * place(load), place(load) < tile.k() && 8 * i < rows);
      }
    }
#pragma unroll
    for (int load = 0; load < kLoads; ++load) {
#pragma unroll
      for (int each = 0; each < kRowGroups * kColumnGroups; ++each) {
        const int i = each / kColumnGroups, j = each % kColumnGroups;
        MultiplyEight<C::kElement>(x[load][2 * i], x[load][2 * i + 1], w[load][j], sums[i][j]);
      }
    }
  }
#pragma unroll
  for (int i = 0; i < 2 * kRowGroups; ++i) {
#pragma unroll
    for (int j = 0; j < kColumnGroups; ++j) {
      float* pair = &parts[threadIdx.x / 32][8 * i + line][8 * j + threadIdx.x % 4 * 2];
      pair[0] = sums[i / 2][j][i % 2 * 2], pair[1] = sums[i / 2][j][i % 2 * 2 + 1];
    }
  }
}

// For narrow weights, which are the MMA's first operand, as they can be widened into any register.
// Widening takes half as long as loading, so the next step is loaded while one is multiplied.
template <typename C, typename Begin>
__device__ __forceinline__ void SumNarrow(const Tile<C>& tile, Parts<C>& parts, Begin begin) {
  constexpr int kRowGroups = C::kRows / 8, kColumnGroups = C::kColumns / 8;
  constexpr int kEights = Piece<C>::kCodes / 8, kStep = C::kWarps * 4 * Piece<C>::kCodes;
  constexpr bool kInterleaves = Codes<C>::kIsIntegerNibble && kRowGroups < kColumnGroups;
  constexpr Pairing kPairing = kInterleaves ? Pairing::kInterleaved : Pairing::kPlain;
  constexpr bool kLoadsRowsAhead = kRowGroups == 1;
  const int line = threadIdx.x % 32 / 4, rows = tile.rows() - line;
  NarrowRow<C> weights[kColumnGroups];
  const char* a[kRowGroups];
#pragma unroll
  for (int j = 0; j < kColumnGroups; ++j) {
    weights[j].Locate(tile.WeightOf(8 * j), tile.batch(), tile.Column(8 * j + line));
    KeepInRegisters(weights[j].codes);
#pragma unroll
    for (int i = 0; i < 3; ++i) {
      if (C::GetBlocks(i).columns) KeepInRegisters(weights[j].offsets[i]);
    }
  }
#pragma unroll
  for (int i = 0; i < kRowGroups; ++i) a[i] = tile.RowOfA(8 * i + line), KeepInRegisters(a[i]);

  struct Step {
    Piece<C, kPairing> w[kColumnGroups];
    uint4 x[kRowGroups][kEights];
  };
  auto load_rows = [&](Step& step, uint32_t k) {
#pragma unroll
    for (int each = 0; each < kRowGroups * kEights; ++each) {
      const int i = each / kEights, eight = each % kEights;
      step.x[i][eight] = sm80::LoadSixteen(a[i] + 2 * k + 16 * eight, k < tile.k() && 8 * i < rows);
    }
  };
  auto load = [&](Step& step, uint32_t k) {
#pragma unroll
    for (int j = 0; j < kColumnGroups; ++j) step.w[j].Load(weights[j], k, k < tile.k());
    if constexpr (kLoadsRowsAhead) load_rows(step, k);
  };

  float sums[kRowGroups][kColumnGroups / 2][4] = {};
  const int own = threadIdx.x % 4 * Piece<C>::kCodes;
  const int start = threadIdx.x / 32 * 4 * Piece<C>::kCodes;
#pragma unroll
  for (const NarrowRow<C>& row : weights) row.Prefetch(min(start + own, tile.k() - 1));
  begin();
  Step steps[2];
  load(steps[0], start + own);
#pragma unroll 1
  for (int first = start; first < tile.k(); first += 2 * kStep) {
#pragma unroll
    for (int slot = 0; slot < 2; ++slot) {
      const int k = first + slot * kStep;
      if (k >= tile.k()) break;
      Step& step = steps[slot];
      if constexpr (!kLoadsRowsAhead) load_rows(step, k + own);
      // The compiler's wait is for all loads in flight, so it must come before the next ones.
      const int next = k + kStep + (step.w[0].first_codes() & tile.opaque_zero());
      if (next < tile.k()) load(steps[1 - slot], next + own);
#pragma unroll
      for (int each = 0; each < kEights * kColumnGroups / 2; ++each) {
        const int eight = each / (kColumnGroups / 2), j = each % (kColumnGroups / 2);
        const uint4 upper = step.w[2 * j].Eight(eight), lower = step.w[2 * j + 1].Eight(eight);
#pragma unroll
        for (int i = 0; i < kRowGroups; ++i) {
          const uint4& rows = step.x[i][eight];
          MultiplyEight<C::kElement>(upper, lower, kInterleaves ? Interleave(rows) : rows,
                                     sums[i][j]);
        }
      }
    }
  }
#pragma unroll
  for (int i = 0; i < 2 * kRowGroups; ++i) {
#pragma unroll
    for (int j = 0; j < kColumnGroups; ++j) {
      const int row = i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2;
      parts[threadIdx.x / 32][row][8 * j + line] =
          sums[i / 2][j / 2][j % 2 * 2 + i % 2] / Scaling<C, kPairing>::kUnit;
    }
  }
}

}  // namespace relax_blas::gemm::portable
