// One warp's Q K^T and P V, on one or more tiles of 16 rows, and on K and V in shared memory.
//
// f16, bf16 and TF32 use mma.sync, and exact f32 uses FMAs. An FP8 cache is upcast to f16 in
// registers. The accumulators are in the layout of kernels/attention/fragment.cuh.
#pragma once

#include "kernels/attention/fragment.cuh"
#include "kernels/attention/sm80/layout.h"
#include "kernels/attention/span.cuh"
#include "kernels/sm80/mma.cuh"
#include "kernels/sm80/packed.cuh"

namespace relax_blas::attention::sm80 {

using namespace relax_blas::sm80;

// Four e4m3 as two pairs of f16: bytes (0, 1) and (2, 3), or with `kCrossed` (0, 2) and (1, 3).
template <bool kCrossed>
__device__ void UpcastFp8(uint32_t codes, uint32_t& first, uint32_t& second) {
  constexpr uint32_t kSwapMiddle = 0x3120;
#if __CUDA_ARCH__ >= 890
  if (kCrossed) codes = __byte_perm(codes, 0, kSwapMiddle);
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(first) : "h"(uint16_t(codes)));
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(second) : "h"(uint16_t(codes >> 16)));
#else
  // Moved into an f16's fields, a code is 2^-8 of its value. Only NaN carries into the top bit of
  // the exponent, which keeps it NaN.
  auto odd_bytes = [](uint32_t x) {
    const uint32_t fields = x >> 1 & 0x3f803f80, nan = (fields + 0x00800080) & 0x40004000;
    return MultiplyAddPairs<Element::kF16>(fields | nan | (x & 0x80008000), 0x5c005c00, 0);
  };
  if (!kCrossed) codes = __byte_perm(codes, 0, kSwapMiddle);
  first = odd_bytes(codes << 8), second = odd_bytes(codes);
#endif
}

// `T` is a `Tiling`. Tiles are given by their offsets in shared memory.
template <typename C, typename T>
class Gemms {
 public:
  using Scores = float[T::kRowTiles][T::kWarpKeys / 2];
  using Outputs = float[T::kRowTiles][T::kOutputRegisters];

  // The warp's rows start at `first_row` of Q, and its keys at `first_key` of each tile.
  __device__ Gemms(const char* shared, int first_row, int first_key)
      : shared_(shared), first_row_(first_row), first_key_(first_key) {}

  // With `T::kHoldsQuery`, call this once Q has arrived.
  __device__ void HoldQuery() {
#pragma unroll
    for (int step = 0; step < T::kQuerySteps; ++step) {
#pragma unroll
      for (int tile = 0; tile < T::kRowTiles; ++tile) ReadQuery(tile, step, held_[tile][step]);
    }
  }

  __device__ void MultiplyKeys(int keys, Scores& scores) const {
#pragma unroll
    for (auto& tile : scores) {
#pragma unroll
      for (float& score : tile) score = 0;
    }
    if constexpr (C::kElement == Element::kF32 && !C::kTf32) {
      MultiplyFloatKeys(shared_ + keys + first_key_ * Key::kPitch, scores[0]);
    } else {
      // An ldmatrix takes 16 keys by 32 bytes, which for FP8 serve two MMAs along head_dim.
      constexpr int kSteps = kIsFp8 ? 2 : 1;
      keys += Key::Offset(first_key_ + lane_ / 16 * 8 + lane_ % 8, lane_ / 8 % 2);
#pragma unroll
      for (int step = 0; step < T::kQuerySteps; step += kSteps) {
        uint32_t a[kSteps][T::kRowTiles][4];
#pragma unroll
        for (int i = 0; i < kSteps; ++i) {
          if (step + i < T::kQuerySteps) QueryOperands(step + i, a[i]);
        }
#pragma unroll
        for (int key = 0; key < T::kWarpKeys; key += 16) {
          uint32_t b[4], upcast[4];
          LoadMatrices<false>(shared_ + Key::Along(keys, step / kSteps) + key * Key::kPitch, b);
          if constexpr (C::kTf32) RoundToTf32(b);
#pragma unroll
          for (int i = 0; i < kSteps; ++i) {
            if (step + i >= T::kQuerySteps) continue;
            if constexpr (kIsFp8) {
              UpcastFp8<false>(b[i], upcast[0], upcast[1]);
              UpcastFp8<false>(b[2 + i], upcast[2], upcast[3]);
            }
            Multiply(a[i], kIsFp8 ? upcast : b, scores, key);
          }
        }
      }
    }
  }

  __device__ void MultiplyValues(const Scores& probabilities, int values, Outputs& acc_o) const {
    if constexpr (C::kTf32) {
      MultiplyTf32Values(probabilities[0], shared_ + values + first_key_ * Value::kPitch, acc_o[0]);
    } else if constexpr (C::kElement == Element::kF32) {
      MultiplyFloatValues(probabilities[0], shared_ + values + first_key_ * Value::kPitch,
                          acc_o[0]);
    } else {
      values += Value::Offset(first_key_ + lane_ % 16, lane_ / 16);
#pragma unroll
      for (int key = 0; key < T::kWarpKeys; key += 16) {
        uint32_t a[T::kRowTiles][4];
#pragma unroll
        for (int tile = 0; tile < T::kRowTiles; ++tile) {
          fragment::ToOperand<C::kElement>(probabilities[tile] + key / 2, a[tile]);
        }
#pragma unroll
        for (int step = 0; step < Value::kPaddedBytes / 32; ++step) {
          uint32_t b[4], upcast[4];
          LoadMatrices<true>(shared_ + Value::Along(values, step) + key * Value::kPitch, b);
          if constexpr (kIsFp8) {
            // ldmatrix transposes pairs of columns. One MMA takes the even ones, and one the odd.
#pragma unroll
            for (int i = 0; i < 2; ++i) {
              UpcastFp8<true>(b[2 * i], upcast[0], upcast[2]);
              UpcastFp8<true>(b[2 * i + 1], upcast[1], upcast[3]);
              Multiply(a, upcast, acc_o, 32 * step + 16 * i);
            }
          } else {
            Multiply(a, b, acc_o, 16 * step);
          }
        }
      }
    }
  }

  // With an FP8 cache, lane t of a quad has columns 4t to 4t + 3 of every 16. This gives them to
  // the lanes that the usual layout has.
  __device__ void Reorder(Outputs& acc_o) const {
    if constexpr (kIsFp8) {
#pragma unroll
      for (int i = 0; i < T::kRowTiles * T::kOutputRegisters; i += 8) {
        float* x = acc_o[i / T::kOutputRegisters] + i % T::kOutputRegisters;
        float moved[8];
#pragma unroll
        for (int j = 0; j < 8; ++j) {
          const int at = j % 2 * 4 + fragment::RowOfRegister(j) * 2,
                    from = j / 4 * 2 + lane_ % 4 / 2;
          const float low = __shfl_sync(kAllLanes, x[at], from, 4);
          const float high = __shfl_sync(kAllLanes, x[at + 1], from, 4);
          moved[j] = lane_ % 2 ? high : low;
        }
#pragma unroll
        for (int j = 0; j < 8; ++j) x[j] = moved[j];
      }
    }
  }

 private:
  using Query = typename Layout<C>::Query;
  using Key = typename Layout<C>::Key;
  using Value = typename Layout<C>::Value;
  static constexpr bool kIsFp8 = C::kCache == Element::kE4M3;

  __device__ void ReadQuery(int tile, int step, uint32_t (&a)[4]) const {
    const char* rows = shared_ + 16 * tile * Query::kPitch;
    if constexpr (kIsFp8) {
      // ldmatrix gives a lane four adjacent columns of FP8 keys, so it takes the same ones of Q.
      const int offset = Query::Offset(first_row_ + lane_ / 4, lane_ % 4 / 2) + lane_ % 2 * 8;
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        const char* at = rows + Query::Along(offset, step) + 8 * r * Query::kPitch;
        const uint2 columns = *reinterpret_cast<const uint2*>(at);
        a[r] = columns.x, a[2 + r] = columns.y;
      }
    } else {
      const int offset = Query::Offset(first_row_ + lane_ % 16, lane_ / 16);
      LoadMatrices<false>(rows + Query::Along(offset, step), a);
      if constexpr (C::kTf32) RoundToTf32(a);
    }
  }

  __device__ void QueryOperands(int step, uint32_t (&a)[T::kRowTiles][4]) const {
#pragma unroll
    for (int tile = 0; tile < T::kRowTiles; ++tile) {
      if constexpr (T::kHoldsQuery) {
#pragma unroll
        for (int i = 0; i < 4; ++i) a[tile][i] = held_[tile][step][i];
      } else {
        ReadQuery(tile, step, a[tile]);
      }
    }
  }

  // Adds to the 16 columns from `column` on, in every tile of rows.
  template <int kCount>
  __device__ static void Multiply(const uint32_t (&a)[T::kRowTiles][4], const uint32_t* b,
                                  float (&accumulators)[T::kRowTiles][kCount], int column) {
#pragma unroll
    for (int tile = 0; tile < T::kRowTiles; ++tile) {
      MultiplyAdd<C::kElement>(a[tile], b, accumulators[tile] + column / 2);
      MultiplyAdd<C::kElement>(a[tile], b + 2, accumulators[tile] + column / 2 + 4);
    }
  }

  __device__ void MultiplyFloatKeys(const char* keys, float* scores) const {
    static_assert(T::kRowTiles == 1);
    const char* queries = shared_ + (first_row_ + lane_ / 4) * Key::kPitch;
    keys += lane_ % 4 * 2 * Key::kPitch;
#pragma unroll 2
    for (int offset = 0; offset < Key::kBytes; offset += 16) {
      auto read = [&](const char* rows, int row) {
        return *reinterpret_cast<const float4*>(rows + row * Key::kPitch + offset);
      };
      const float4 q[] = {read(queries, 0), read(queries, 8)};
#pragma unroll
      for (int c = 0; c < T::kWarpKeys / 4; ++c) {
        const float4 k = read(keys, fragment::ColumnOffset(c));
#pragma unroll
        for (int r = 0; r < 2; ++r) {
          float& sum = scores[fragment::Register(r, c)];
          sum = fmaf(q[r].w, k.w, fmaf(q[r].z, k.z, fmaf(q[r].y, k.y, fmaf(q[r].x, k.x, sum))));
        }
      }
    }
  }

  __device__ void MultiplyFloatValues(const float* probabilities, const char* values,
                                      float* acc_o) const {
#pragma unroll
    for (int c = 0; c < T::kWarpKeys / 4; ++c) {
#pragma unroll 1
      for (int source_lane = 0; source_lane < 4; ++source_lane) {
        const int key = fragment::ColumnOffset(c) + 2 * source_lane;
        const float upper =
            __shfl_sync(kAllLanes, probabilities[fragment::Register(0, c)], source_lane, 4);
        const float lower =
            __shfl_sync(kAllLanes, probabilities[fragment::Register(1, c)], source_lane, 4);
        const auto* row = reinterpret_cast<const float2*>(values + key * Value::kPitch) + lane_ % 4;
#pragma unroll
        for (int i = 0; i < T::kOutputRegisters; i += 4) {
          const float2 pair = row[i];
          acc_o[i] += upper * pair.x, acc_o[i + 1] += upper * pair.y;
          acc_o[i + 2] += lower * pair.x, acc_o[i + 3] += lower * pair.y;
        }
      }
    }
  }

  // Of every eight keys, lane t of a quad has the probabilities of 2t and 2t + 1, and the MMA wants
  // those of t and t + 4. The sum takes the keys in any order, so V's rows are permuted to match.
  __device__ void MultiplyTf32Values(const float* probabilities, const char* values,
                                     float* acc_o) const {
    static_assert(T::kRowTiles == 1);
    constexpr int kPitch = Value::kPitch / 4;
    const auto* own =
        reinterpret_cast<const uint32_t*>(values) + lane_ % 4 * 2 * kPitch + lane_ / 4;
#pragma unroll
    for (int key = 0; key < T::kWarpKeys; key += 8) {
      const float* p = probabilities + key / 2;
      uint32_t a[] = {__float_as_uint(p[0]), __float_as_uint(p[2]), __float_as_uint(p[1]),
                      __float_as_uint(p[3])};
      RoundToTf32(a);
#pragma unroll
      for (int i = 0; i < T::kOutputRegisters; i += 4) {
        const uint32_t* pair = own + key * kPitch + 2 * i;
        uint32_t b[] = {pair[0], pair[kPitch]};
        RoundToTf32(b);
        MultiplyAdd<Element::kF32>(a, b, acc_o + i);
      }
    }
  }

  const char* const shared_;
  const unsigned first_row_, first_key_, lane_ = threadIdx.x % 32;
  uint32_t held_[T::kRowTiles][T::kHoldsQuery ? T::kQuerySteps : 1][4];
};

}  // namespace relax_blas::attention::sm80
