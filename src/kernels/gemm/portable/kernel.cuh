// A GEMM for sm_80 and later, made for a few rows of `a`, and right for any.
//
// It stores epilogue(a @ b.T) for f16 or bf16 operands that run along K, which is a multiple of 8.
// Its time is that of reading the weights, so they go straight from global memory to the MMAs. A
// block takes a few of their rows. Its warps divide K, and their sums are added in a fixed order.
//
// A sum does not depend on the order of K. So a thread loads eight neighbours of both operands at
// once, and hands them to two MMAs as if they were the columns that those expect of it.
#pragma once

#include "kernels/gemm/portable/layout.h"
#include "kernels/math/activations.h"
#include "kernels/math/conversions.cuh"
#include "kernels/sm80/mma.cuh"
#include "kernels/sm80/overlap.cuh"

namespace relax_blas::gemm::portable {

// Eight elements, or zeros if they do not exist.
__device__ __forceinline__ uint4 LoadEight(const char* from, bool exist) {
  uint4 x{};
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %5, 0; @p ld.global.v4.u32 {%0, %1, %2, %3}, [%4]; }"
               : "+r"(x.x), "+r"(x.y), "+r"(x.z), "+r"(x.w)
               : "l"(from), "r"(int{exist}));
  return x;
}

// The same, but leaves the caches to what is read again.
__device__ __forceinline__ uint4 StreamEight(const char* from, bool exist) {
  constexpr uint64_t kEvictFirst = 0x12F0000000000000;
  uint4 x{};
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %5, 0;"
      "@p ld.global.L1::no_allocate.L2::cache_hint.L2::256B.v4.u32 {%0, %1, %2, %3}, [%4], %6; }"
      : "+r"(x.x), "+r"(x.y), "+r"(x.z), "+r"(x.w)
      : "l"(from), "r"(int{exist}), "l"(kEvictFirst));
  return x;
}

template <typename C>
class Tile {
  using L = Layout<C>;
  static constexpr int kOwn = (C::kRows * L::kOutputColumns + L::kThreads - 1) / L::kThreads;

 public:
  using Sums = float[L::kRowGroups][L::kColumnGroups][4];

  __device__ __forceinline__ explicit Tile(const Params<C>& params)
      : params_(params), part_(PartOf(params)) {
    const int rest = blockIdx.x / params.column_blocks;
    column_ = (blockIdx.x % params.column_blocks - part_.first_block) * L::kOutputColumns;
    row_ = rest % params.row_blocks * C::kRows;
    batch_ = rest / params.row_blocks;
  }

  // A row or a column beyond the output reads the last one, and is not stored.
  __device__ __forceinline__ void LoadInputs() {
#pragma unroll
    for (int own = 0; own < kOwn; ++own) {
      const int index = own * L::kThreads + threadIdx.x;
      const int row = min(row_ + index / L::kOutputColumns, params_.m - 1);
      const int column = min(column_ + index % L::kOutputColumns, part_.n - 1);
#pragma unroll
      for (int i = 0; i < C::kInputs; ++i) {
        const int size = SizeOf(C::GetInput(i));
        const char* at = At(part_.inputs[i], size, row, column);
        inputs_[own][i] = size == 4 ? *reinterpret_cast<const uint32_t*>(at)
                                    : *reinterpret_cast<const uint16_t*>(at);
      }
    }
  }

  // This warp's share of K.
  __device__ __forceinline__ void Accumulate(Sums& sums) const {
    constexpr int kLoads = 2 * L::kDepth, kStep = C::kWarps * L::kChunk;
    const int line = threadIdx.x % 32 / 4, rows = params_.m - row_ - line;
    const char* weights[L::kColumnGroups];
#pragma unroll
    for (int j = 0; j < L::kColumnGroups; ++j) weights[j] = WeightRow(8 * j + line);
    const char* a = At(params_.a, 2, row_ + line, 0);
    const int64_t eight_rows = 16 * params_.a.row_stride;
#pragma unroll 1
    for (int first = threadIdx.x / 32 * L::kChunk; first < params_.k; first += L::kDepth * kStep) {
      uint4 w[kLoads][L::kColumnGroups], x[kLoads][2 * L::kRowGroups];
      auto place = [&](int load) {
        return first + load / 2 * kStep + load % 2 * 32 + int(threadIdx.x % 4) * 8;
      };
#pragma unroll
      for (int load = 0; load < kLoads; ++load) {
#pragma unroll
        for (int j = 0; j < L::kColumnGroups; ++j) {
          w[load][j] = StreamEight(weights[j] + 2 * place(load), place(load) < params_.k);
        }
      }
#pragma unroll
      for (int load = 0; load < kLoads; ++load) {
#pragma unroll
        for (int i = 0; i < 2 * L::kRowGroups; ++i) {
          x[load][i] = LoadEight(a + i * eight_rows + 2 * place(load),
                                 place(load) < params_.k && 8 * i < rows);
        }
      }
#pragma unroll
      for (int load = 0; load < kLoads; ++load) Multiply(x[load], w[load], sums);
    }
  }

  __device__ __forceinline__ void Store(const Sums& sums) const {
    __shared__ float parts[C::kWarps][C::kRows][C::kColumns];
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int i = 0; i < 2 * L::kRowGroups; ++i) {
#pragma unroll
      for (int j = 0; j < L::kColumnGroups; ++j) {
        float* pair = &parts[threadIdx.x / 32][8 * i + lane / 4][8 * j + lane % 4 * 2];
        pair[0] = sums[i / 2][j][i % 2 * 2], pair[1] = sums[i / 2][j][i % 2 * 2 + 1];
      }
    }
    __syncthreads();
#pragma unroll
    for (int own = 0; own < kOwn; ++own) {
      const int index = own * L::kThreads + threadIdx.x;
      const int row = index / L::kOutputColumns, column = index % L::kOutputColumns;
      if (row >= min(C::kRows, params_.m - row_) || column_ + column >= part_.n) continue;
      float first = 0, x = 0, in[C::kInputs + !C::kInputs];
#pragma unroll
      for (int warp = 0; warp < C::kWarps; ++warp) {
        first += parts[warp][row][column];
        x += parts[warp][row][column + C::kColumns - L::kOutputColumns];
      }
#pragma unroll
      for (int i = 0; i < C::kInputs; ++i) in[i] = Decode(C::GetInput(i), inputs_[own][i]);
      x = C::Apply(first, x, in);
      char* output = At(part_.output, SizeOf(C::kOutput), row_ + row, column_ + column);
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

  __device__ __forceinline__ static void Multiply(const uint4* x, const uint4* w, Sums& sums) {
#pragma unroll
    for (int i = 0; i < L::kRowGroups; ++i) {
      const uint4 &upper = x[2 * i], &lower = x[2 * i + 1];
      const uint32_t a[] = {upper.x, lower.x, upper.y, lower.y, upper.z, lower.z, upper.w, lower.w};
#pragma unroll
      for (int j = 0; j < L::kColumnGroups; ++j) {
        const uint32_t b[] = {w[j].x, w[j].y, w[j].z, w[j].w};
        sm80::MultiplyAdd<C::kElement>(a, b, sums[i][j]);
        sm80::MultiplyAdd<C::kElement>(a + 4, b + 2, sums[i][j]);
      }
    }
  }

  __device__ __forceinline__ char* At(const Operand& x, int size, int row, int column) const {
    const int64_t offset = batch_ * x.batch_stride + row * x.row_stride + column * x.column_stride;
    return static_cast<char*>(x.data) + offset * size;
  }

  __device__ __forceinline__ const char* WeightRow(int index) const {
    const int row = min(column_ + index % L::kOutputColumns, part_.n - 1);
    return At(part_.weights[index / L::kOutputColumns], 2, row, 0);
  }

  const Params<C>& params_;
  const Part<C>& part_;
  int batch_, row_, column_;
  uint32_t inputs_[kOwn][C::kInputs + !C::kInputs];
};

template <typename C>
__device__ __forceinline__ void Run(const Params<C>& params) {
  Tile<C> tile(params);
  AwaitPreviousKernel();
  AdmitNextKernel();
  tile.LoadInputs();
  typename Tile<C>::Sums sums = {};
  tile.Accumulate(sums);
  tile.Store(sums);
}

}  // namespace relax_blas::gemm::portable
