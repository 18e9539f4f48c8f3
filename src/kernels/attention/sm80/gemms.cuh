// One warp's Q K^T and P V, on 16 rows and on tiles in shared memory.
//
// f16 and bf16 use mma.sync. f32 uses FMAs, since TF32 would lose bits. Either way the accumulators
// are in the layout of kernels/attention/fragment.cuh.
#pragma once

#include "kernels/attention/fragment.cuh"
#include "kernels/attention/sm80/layout.h"
#include "kernels/attention/span.cuh"
#include "kernels/sm80/mma.cuh"

namespace relax_blas::attention::sm80 {

using namespace relax_blas::sm80;

template <typename C, typename L = Layout<C>>
__device__ void GemmQK(const char* queries, const char* keys, float (&scores)[L::kWarpKeys / 2]) {
  const int lane = threadIdx.x % 32;
  if constexpr (C::kElement == Element::kF32) {
    queries += lane / 4 * L::kKeyPitch, keys += lane % 4 * 2 * L::kKeyPitch;
#pragma unroll 2
    for (int offset = 0; offset < 4 * C::kHeadDim; offset += 16) {
      auto read = [&](const char* rows, int row) {
        return *reinterpret_cast<const float4*>(rows + row * L::kKeyPitch + offset);
      };
      const float4 q[] = {read(queries, 0), read(queries, 8)};
#pragma unroll
      for (int c = 0; c < L::kWarpKeys / 4; ++c) {
        const float4 k = read(keys, fragment::ColumnOffset(c));
#pragma unroll
        for (int r = 0; r < 2; ++r) {
          float& sum = scores[fragment::Register(r, c)];
          sum = fmaf(q[r].w, k.w, fmaf(q[r].z, k.z, fmaf(q[r].y, k.y, fmaf(q[r].x, k.x, sum))));
        }
      }
    }
  } else {
    queries += lane % 16 * L::kKeyPitch + lane / 16 * 16;
    keys += (lane / 16 * 8 + lane % 8) * L::kKeyPitch + lane / 8 % 2 * 16;
#pragma unroll
    for (int step = 0; step < L::kPaddedHeadDim / 16; ++step) {
      uint32_t a[4], b[4];
      LoadMatrices<false>(queries + 32 * step, a);
#pragma unroll
      for (int key = 0; key < L::kWarpKeys; key += 16) {
        LoadMatrices<false>(keys + key * L::kKeyPitch + 32 * step, b);
        MultiplyAdd<C::kElement>(a, b, scores + key / 2);
        MultiplyAdd<C::kElement>(a, b + 2, scores + key / 2 + 4);
      }
    }
  }
}

template <typename C, typename L = Layout<C>>
__device__ void GemmPV(const float (&probabilities)[L::kWarpKeys / 2], const char* values,
                       float (&acc_o)[L::kPaddedHeadDimV / 2]) {
  const int lane = threadIdx.x % 32;
  if constexpr (C::kElement == Element::kF32) {
#pragma unroll
    for (int c = 0; c < L::kWarpKeys / 4; ++c) {
#pragma unroll 1
      for (int source_lane = 0; source_lane < 4; ++source_lane) {
        const int key = fragment::ColumnOffset(c) + 2 * source_lane;
        const float upper =
            __shfl_sync(kAllLanes, probabilities[fragment::Register(0, c)], source_lane, 4);
        const float lower =
            __shfl_sync(kAllLanes, probabilities[fragment::Register(1, c)], source_lane, 4);
        const auto* row = reinterpret_cast<const float2*>(values + key * L::kValuePitch) + lane % 4;
#pragma unroll
        for (int i = 0; i < L::kPaddedHeadDimV / 2; i += 4) {
          const float2 pair = row[i];
          acc_o[i] += upper * pair.x, acc_o[i + 1] += upper * pair.y;
          acc_o[i + 2] += lower * pair.x, acc_o[i + 3] += lower * pair.y;
        }
      }
    }
  } else {
    values += lane % 16 * L::kValuePitch + lane / 16 * 16;
#pragma unroll
    for (int key = 0; key < L::kWarpKeys; key += 16) {
      uint32_t a[4], b[4];
      fragment::ToOperand<C::kElement>(probabilities + key / 2, a);
#pragma unroll
      for (int column = 0; column < L::kPaddedHeadDimV; column += 16) {
        LoadMatrices<true>(values + key * L::kValuePitch + 2 * column, b);
        MultiplyAdd<C::kElement>(a, b, acc_o + column / 2);
        MultiplyAdd<C::kElement>(a, b + 2, acc_o + column / 2 + 4);
      }
    }
  }
}

}  // namespace relax_blas::attention::sm80
