// Vectorized loads and stores of a chunk: `kWidth` adjacent columns of a row.
//
// A contiguous chunk must be aligned to its size, or to 16 bytes if it is larger. Callers pass a
// `Slot` that is known at compile time, so every branch on it folds away.
#pragma once

#include "kernels/math/conversions.cuh"
#include "kernels/rows/layout.h"

namespace relax_blas::rows {

// Holds the raw bits. Upcasting them only in `Get` keeps the thread from stalling on the load.
template <int kWidth>
class Chunk {
 public:
  __device__ __forceinline__ void Load(Slot slot, const char* first, int64_t outer, int64_t inner) {
    const int size = SizeOf(slot.element);
    if (slot.access == Access::kStrided) {
#pragma unroll
      for (int j = 0; j < kWidth; ++j) {
        const int64_t offset =
            slot.nest == Nest::kPairs ? j / 2 * outer + j % 2 * inner : j * inner;
        LoadBytes(first + offset * size, size, j);
      }
      return;
    }
    const int bytes = slot.access == Access::kContiguous ? size * kWidth : size;
    LoadBytes(first, bytes, 0);
    if (bytes > 16) LoadBytes(first + 16, 16, 4);
  }

  __device__ __forceinline__ float Get(Slot slot, int j) const {
    if (slot.access == Access::kBroadcast) return Decode(slot.element, words_[0]);
    if (slot.access == Access::kStrided || slot.element == Element::kF32) {
      return Decode(slot.element, words_[j]);
    }
    const uint32_t pair = words_[j / 2];
    if (slot.element == Element::kBF16)
      return __uint_as_float(j % 2 ? pair & ~0xffffu : pair << 16);
    return Upcast(slot.element, j % 2 ? pair >> 16 : pair);
  }

  __device__ __forceinline__ uint32_t word(int index) const { return words_[index]; }

 private:
  __device__ __forceinline__ void LoadBytes(const char* from, int bytes, int word) {
    if (bytes >= 16) {
      const uint4 bits = *reinterpret_cast<const uint4*>(from);
      words_[word] = bits.x, words_[word + 1] = bits.y;
      words_[word + 2] = bits.z, words_[word + 3] = bits.w;
    } else if (bytes == 8) {
      const uint2 bits = *reinterpret_cast<const uint2*>(from);
      words_[word] = bits.x, words_[word + 1] = bits.y;
    } else if (bytes == 4) {
      words_[word] = *reinterpret_cast<const uint32_t*>(from);
    } else {
      words_[word] = *reinterpret_cast<const uint16_t*>(from);
    }
  }

  uint32_t words_[8];
};

template <Element kElement, int kWidth>
__device__ __forceinline__ void Store(char* first, const float (&x)[kWidth]) {
  constexpr int kSize = SizeOf(kElement), kBytes = kSize * kWidth;
  uint32_t words[8] = {};
#pragma unroll
  for (int j = 0; j < kWidth; j += kSize == 4 ? 1 : 2) {
    if constexpr (kSize == 4) {
      words[j] = __float_as_uint(x[j]);
    } else {
      words[j * kSize / 4] |= Pack<kElement>(x[j], x[(j + 1) % kWidth]) << j * kSize % 4 * 8;
    }
  }
  if constexpr (kBytes >= 16) {
#pragma unroll
    for (int i = 0; i < kBytes / 4; i += 4) {
      reinterpret_cast<uint4*>(first)[i / 4] = {words[i], words[i + 1], words[i + 2], words[i + 3]};
    }
  } else if constexpr (kBytes == 8) {
    *reinterpret_cast<uint2*>(first) = {words[0], words[1]};
  } else if constexpr (kBytes == 4) {
    *reinterpret_cast<uint32_t*>(first) = words[0];
  } else if constexpr (kBytes == 2) {
    *reinterpret_cast<uint16_t*>(first) = words[0];
  } else {
    *first = words[0];
  }
}

}  // namespace relax_blas::rows
