// The sm80 mainloop for few rows. Each warp accumulates its share of K into `WarpPartials`.
//
// Its time is that of reading the weights, so operands go straight from global memory to mma.sync.
// A dot product does not depend on the order of K. So a thread loads eight adjacent elements of
// both operands, and passes them to two MMAs in place of the columns that those assign to it.
//
// Global memory is only prefetched until the call of `begin()`. The prefetches also keep the
// compiler from sinking the address arithmetic below that call, where nothing would hide it.
#pragma once

#include <type_traits>

#include "kernels/gemm/mainloop/quantized_loads.cuh"
#include "kernels/gemm/scheduler/tiles.cuh"
#include "kernels/sm80/mma.cuh"

namespace relax_blas::gemm {

template <typename L>
using WarpPartials = float[L::kWarps][L::kTileM][L::kTileN];

// The start of one of the tile's rows of `a`. Only those below `tile.rows()` may be read.
template <typename L>
__device__ __forceinline__ const char* RowOfA(const Params<L>& params, const Tile& tile,
                                              int index) {
  const int position = tile.row + index;
  const int row = L::kIsRouted ? RowAt<L>(tile, position) / params.groups.repeats : position;
  return static_cast<const char*>(params.a.data) + Offset(params.a, tile.batch, row, 0) * 2;
}

// Two MMAs, for eight along K in each thread. `upper` and `lower` are rows eight apart of the first
// operand.
template <Element kElement>
__device__ __forceinline__ void MultiplyEight(const uint4& upper, const uint4& lower,
                                              const uint4& other, float* accumulators) {
  const uint32_t a[] = {upper.x, lower.x, upper.y, lower.y, upper.z, lower.z, upper.w, lower.w};
  const uint32_t b[] = {other.x, other.y, other.z, other.w};
  sm80::MultiplyAdd<kElement>(a, b, accumulators);
  sm80::MultiplyAdd<kElement>(a + 4, b + 2, accumulators);
}

// Keeps the compiler from recomputing `x` in every iteration. The quad must agree on its value.
template <typename T>
__device__ __forceinline__ void KeepInRegisters(T& x) {
  using Bits = std::conditional_t<sizeof(T) == 8, uint64_t, uint32_t>;
  x = T(__shfl_sync(~0u, Bits(x), 0, 4));
}

// For weights of the activations' type. An MMA takes 16 rows of `a`, and 8 of a weight.
template <typename L, typename Begin>
__device__ __forceinline__ void AccumulateDense(const Params<L>& params, const Tile& tile,
                                                WarpPartials<L>& partials, Begin begin) {
  constexpr int kRowGroups = L::kTileM / 16, kColumnGroups = L::kTileN / 8;
  // A warp takes K in chunks of one cache line, and has kDepth of them in flight.
  constexpr int kChunk = 64, kDepth = kRowGroups > 1 || kColumnGroups > 2 ? 1 : 4 / kColumnGroups;
  constexpr int kLoads = 2 * kDepth, kStep = L::kWarps * kChunk;
  const int quad = threadIdx.x % 32 / 4, rows = tile.rows() - quad;
  const char *weights[kColumnGroups], *a[2 * kRowGroups];
#pragma unroll
  for (int j = 0; j < kColumnGroups; ++j) {
    const Operand& b = params.weights[WeightAt<L>(tile, 8 * j)].values;
    const int row = WeightRowAt(params, tile, 8 * j + quad);
    weights[j] = static_cast<const char*>(b.data) + Offset(b, tile.batch, row, 0) * 2;
  }
#pragma unroll
  for (int i = 0; i < 2 * kRowGroups; ++i) a[i] = RowOfA(params, tile, 8 * i + quad);
#pragma unroll
  for (const char* row : weights) {
    sm80::Prefetch(row + 2 * min(int(threadIdx.x) / 32 * kChunk, params.k - 1));
  }
  begin();
  float accumulators[kRowGroups][kColumnGroups][4] = {};
#pragma unroll 1
  for (int first = threadIdx.x / 32 * kChunk; first < params.k; first += kDepth * kStep) {
    uint4 w[kLoads][kColumnGroups], x[kLoads][2 * kRowGroups];
    auto k_of = [&](int load) {
      return first + load / 2 * kStep + load % 2 * 32 + int(threadIdx.x % 4) * 8;
    };
#pragma unroll
    for (int load = 0; load < kLoads; ++load) {
#pragma unroll
      for (int j = 0; j < kColumnGroups; ++j) {
        w[load][j] = sm80::StreamSixteen(weights[j] + 2 * k_of(load), k_of(load) < params.k);
      }
    }
#pragma unroll
    for (int load = 0; load < kLoads; ++load) {
#pragma unroll
      for (int i = 0; i < 2 * kRowGroups; ++i) {
        x[load][i] =
            sm80::LoadSixteen(a[i] + 2 * k_of(load), k_of(load) < params.k && 8 * i < rows);
      }
    }
#pragma unroll
    for (int load = 0; load < kLoads; ++load) {
#pragma unroll
      for (int each = 0; each < kRowGroups * kColumnGroups; ++each) {
        const int i = each / kColumnGroups, j = each % kColumnGroups;
        MultiplyEight<L::kElement>(x[load][2 * i], x[load][2 * i + 1], w[load][j],
                                   accumulators[i][j]);
      }
    }
  }
#pragma unroll
  for (int i = 0; i < 2 * kRowGroups; ++i) {
#pragma unroll
    for (int j = 0; j < kColumnGroups; ++j) {
      float* pair = &partials[threadIdx.x / 32][8 * i + quad][8 * j + threadIdx.x % 4 * 2];
      pair[0] = accumulators[i / 2][j][i % 2 * 2], pair[1] = accumulators[i / 2][j][i % 2 * 2 + 1];
    }
  }
}

// For quantized weights. They are the MMA's first operand, as they can be dequantized into any
// register. That takes half as long as loading them, so the loads run one step ahead.
template <typename L, typename Begin>
__device__ __forceinline__ void AccumulateQuantized(const Params<L>& params, const Tile& tile,
                                                    WarpPartials<L>& partials, Begin begin) {
  constexpr int kRowGroups = L::kTileM / 8, kColumnGroups = L::kTileN / 8;
  constexpr int kEights = CodeVector<L>::kCodes / 8, kStep = L::kWarps * 4 * CodeVector<L>::kCodes;
  constexpr bool kInterleaves = Unpacker<L>::kIsIntegerNibble && kRowGroups < kColumnGroups;
  constexpr Pairing kPairing = kInterleaves ? Pairing::kInterleaved : Pairing::kPlain;
  constexpr bool kLoadsRowsAhead = kRowGroups == 1;
  const int quad = threadIdx.x % 32 / 4, rows = tile.rows() - quad;
  QuantizedRow<L> weights[kColumnGroups];
  const char* a[kRowGroups];
#pragma unroll
  for (int j = 0; j < kColumnGroups; ++j) {
    weights[j].Locate(params.weights[WeightAt<L>(tile, 8 * j)], tile.batch,
                      WeightRowAt(params, tile, 8 * j + quad));
    KeepInRegisters(weights[j].codes);
#pragma unroll
    for (int i = 0; i < kQuantParams; ++i) {
      if (L::GetQuantFormat(i).columns) KeepInRegisters(weights[j].offsets[i]);
    }
  }
#pragma unroll
  for (int i = 0; i < kRowGroups; ++i)
    a[i] = RowOfA(params, tile, 8 * i + quad), KeepInRegisters(a[i]);

  struct Step {
    CodeVector<L, kPairing> w[kColumnGroups];
    uint4 x[kRowGroups][kEights];
  };
  auto load_rows = [&](Step& step, uint32_t k) {
#pragma unroll
    for (int each = 0; each < kRowGroups * kEights; ++each) {
      const int i = each / kEights, eight = each % kEights;
      step.x[i][eight] = sm80::LoadSixteen(a[i] + 2 * k + 16 * eight, k < params.k && 8 * i < rows);
    }
  };
  auto load = [&](Step& step, uint32_t k) {
#pragma unroll
    for (int j = 0; j < kColumnGroups; ++j) step.w[j].Load(weights[j], k, k < params.k);
    if constexpr (kLoadsRowsAhead) load_rows(step, k);
  };

  float accumulators[kRowGroups][kColumnGroups / 2][4] = {};
  const int own = threadIdx.x % 4 * CodeVector<L>::kCodes;
  const int start = threadIdx.x / 32 * 4 * CodeVector<L>::kCodes;
#pragma unroll
  for (const QuantizedRow<L>& row : weights) row.Prefetch(min(start + own, params.k - 1));
  begin();
  Step steps[2];
  load(steps[0], start + own);
#pragma unroll 1
  for (int first = start; first < params.k; first += 2 * kStep) {
#pragma unroll
    for (int slot = 0; slot < 2; ++slot) {
      const int k = first + slot * kStep;
      if (k >= params.k) break;
      Step& step = steps[slot];
      if constexpr (!kLoadsRowsAhead) load_rows(step, k + own);
      // The wait for this step's loads covers all loads in flight, so it must precede the next
      // step's. A false dependency forces that: M is below 2^30, which the compiler cannot know.
      const int next = k + kStep + (step.w[0].first_word() & uint32_t(params.m >> 30));
      if (next < params.k) load(steps[1 - slot], next + own);
#pragma unroll
      for (int each = 0; each < kEights * kColumnGroups / 2; ++each) {
        const int eight = each / (kColumnGroups / 2), j = each % (kColumnGroups / 2);
        const uint4 upper = step.w[2 * j].Dequantize(eight),
                    lower = step.w[2 * j + 1].Dequantize(eight);
#pragma unroll
        for (int i = 0; i < kRowGroups; ++i) {
          const uint4& rows = step.x[i][eight];
          MultiplyEight<L::kElement>(upper, lower, kInterleaves ? Interleave(rows) : rows,
                                     accumulators[i][j]);
        }
      }
    }
  }
#pragma unroll
  for (int i = 0; i < 2 * kRowGroups; ++i) {
#pragma unroll
    for (int j = 0; j < kColumnGroups; ++j) {
      const int row = i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2;
      partials[threadIdx.x / 32][row][8 * j + quad] =
          accumulators[i / 2][j / 2][j % 2 * 2 + i % 2] / Dequantizer<L, kPairing>::kFactor;
    }
  }
}

}  // namespace relax_blas::gemm
