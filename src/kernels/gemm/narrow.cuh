// Loads weights of 4 or 8 bits, and widens them in registers to the activations' f16 or bf16.
//
// A weight is (code - origin - zero) * scale + shift. The codes run along K as users store them, so
// no kernel needs a layout of its own. A thread takes them in pieces of 16 aligned bytes, and gets
// the weights in order. The config's `GetBlocks` describes the scales, zero points and shifts,
// whose columns are a multiple of 16. With `kInHalves` all three are exact in the activations'
// type, and the arithmetic is done in that, on two weights at once. Otherwise it is done in
// float32.
#pragma once

#include "kernels/gemm/problem.h"
#include "kernels/math/conversions.cuh"
#include "kernels/sm80/loads.cuh"

namespace relax_blas::gemm {

template <Element kElement>
__device__ __forceinline__ uint32_t MultiplyAddPairs(uint32_t a, uint32_t b, uint32_t c) {
  if constexpr (kElement == Element::kF16) {
    asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  } else {
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  }
  return a;
}

constexpr uint32_t kPairSigns = 0x80008000;

// Two f16 from e4m3 in the high byte of each half. The addition carries only for NaN.
__device__ __forceinline__ uint32_t FromE4M3(uint32_t high_bytes) {
  constexpr uint32_t kRebias = 0x5C005C00;  // 256
  const uint32_t size = high_bytes >> 1 & 0x3F803F80, nan = (size + 0x00800080) & 0x40004000;
  return MultiplyAddPairs<Element::kF16>(size | nan | (high_bytes & kPairSigns), kRebias,
                                         kPairSigns);
}

__device__ __forceinline__ float DecodeBlock(Element element, uint32_t bits) {
  switch (element) {
    case Element::kE4M3:
      return Widen(Element::kF16, FromE4M3(bits << 8));
    case Element::kE8M0:
      return __uint_as_float(bits == 0 || bits == 255 ? bits << 23 | 1 << 22 : bits << 23);
    case Element::kI8:
      return static_cast<int8_t>(bits);
    case Element::kU8:
    case Element::kI32:
      return static_cast<int32_t>(bits);
    default:
      return Decode(element, bits);
  }
}

// Where one row of a weight has its codes, and its scales, zero points and shifts.
template <typename C>
struct NarrowRow {
  static constexpr Blocks Form(int i) { return C::GetBlocks(i); }

  __device__ __forceinline__ void Locate(const Weight& weight, int batch, int row) {
    codes = Start(weight.values, batch, row, 1);
#pragma unroll
    for (int i = 0; i < 3; ++i) {
      if (!Form(i).columns) continue;
      blocks[i] = Start(weight.blocks[i], batch, row / Form(i).rows, SizeOf(Form(i).element));
      strides[i] = weight.blocks[i].column_stride * SizeOf(Form(i).element);
    }
  }

  __device__ __forceinline__ static const char* Start(const Operand& x, int batch, int row,
                                                      int size) {
    return static_cast<const char*>(x.data) + (batch * x.batch_stride + row * x.row_stride) * size;
  }

  const char *codes, *blocks[3];
  uint32_t strides[3];
};

template <typename C>
class Piece {
  using Row = NarrowRow<C>;
  static constexpr Element kCode = C::kCode, kExact = C::kInHalves ? C::kElement : Element::kF16;
  static constexpr bool kIsSigned = kCode == Element::kI4 || kCode == Element::kI8;
  static constexpr bool kIsInteger = kIsSigned || kCode == Element::kU4 || kCode == Element::kU8;
  static constexpr uint32_t kOnes = kExact == Element::kF16 ? 0x3C003C00 : 0x3F803F80;
  // A small integer in the low bits of this number adds itself to it.
  static constexpr uint32_t kBaseByte = kExact == Element::kF16 ? 0x64 : 0x43;
  static constexpr float kBase = (kExact == Element::kF16 ? 1024 : 128) +
                                 (kCode == Element::kI4 ? 8 : 0) +
                                 (kCode == Element::kI8 ? 128 : 0);
  // Then base and zero point are subtracted at once, as their sum is exact.
  static constexpr bool kFoldsZero = C::kInHalves && kCode == Element::kU4 && C::kOrigin == 0 &&
                                     Row::Form(1).element == Element::kI8;

 public:
  static constexpr int kCodes = IsNibble(kCode) ? 32 : 16;

  // `k` is a multiple of `kCodes`. A piece that does not exist has finite weights.
  template <bool kReadOnce>
  __device__ __forceinline__ void Load(const Row& row, uint32_t k, bool exists) {
    const char* from = row.codes + k / (kCodes / 16);
    codes_ = kReadOnce ? sm80::StreamSixteen(from, exists) : sm80::LoadSixteen(from, exists);
#pragma unroll
    for (int i = 0; i < 3; ++i) {
#pragma unroll
      for (int part = 0; part < kCodes / 16; ++part) {
        if (!Row::Form(i).columns || (part && !IsSplit(i))) continue;
        const uint32_t block = (k + 16 * part) / Row::Form(i).columns;
        blocks_[i][part] = sm80::LoadBits(row.blocks[i] + uint64_t{block} * row.strides[i],
                                          SizeOf(Row::Form(i).element), exists);
      }
    }
  }

  // The weights from 8 * index on.
  __device__ __forceinline__ uint4 Eight(int index) const {
    const uint32_t words[] = {codes_.x, codes_.y, codes_.z, codes_.w};
    uint32_t pairs[4];
    if constexpr (kCode == Element::kE2M1) {
      LookUp(words[index], pairs);
    } else if constexpr (IsNibble(kCode)) {
      const uint32_t word = words[index] ^ (kIsSigned ? 0x88888888 : 0);
      const uint32_t even = word & 0x0F0F0F0F, odd = word >> 4 & 0x0F0F0F0F;
      Spread(__byte_perm(even, odd, 0x5140), pairs);
      Spread(__byte_perm(even, odd, 0x7362), pairs + 2);
    } else {
      Spread(words[2 * index] ^ (kIsSigned ? 0x80808080 : 0), pairs);
      Spread(words[2 * index + 1] ^ (kIsSigned ? 0x80808080 : 0), pairs + 2);
    }
    const int part = index / 2;
    return {Finish(pairs[0], part), Finish(pairs[1], part), Finish(pairs[2], part),
            Finish(pairs[3], part)};
  }

 private:
  // Whether the halves of a piece may lie in different blocks.
  static constexpr bool IsSplit(int i) { return Row::Form(i).columns % kCodes != 0; }

  __device__ __forceinline__ static void Spread(uint32_t bytes, uint32_t* pairs) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if constexpr (kIsInteger) {
        pairs[i] = __byte_perm(bytes, kBaseByte, i ? 0x4342 : 0x4140);
      } else {
        pairs[i] = __byte_perm(bytes, 0, i ? 0x3424 : 0x1404);
        if constexpr (kCode == Element::kE4M3) pairs[i] = FromE4M3(pairs[i]);
      }
    }
  }

  // The eight magnitudes of e2m1 are a table that one permute can index with four codes.
  __device__ __forceinline__ static void LookUp(uint32_t word, uint32_t* pairs) {
    constexpr bool kIsF16 = kExact == Element::kF16;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const uint32_t sizes = (word & 0x77777777) >> 16 * i;
      const uint32_t signs = __byte_perm(word << 4, word, i ? 0x7362 : 0x5140) & 0x80808080;
      const uint32_t low = kIsF16 ? 0 : __byte_perm(0xC0800000, 0xC0804000, sizes);
      const uint32_t high = signs | (kIsF16 ? __byte_perm(0x3E3C3800, 0x46444240, sizes)
                                            : __byte_perm(0x3F3F3F00, 0x40404040, sizes));
      pairs[2 * i] = __byte_perm(low, high, 0x5140);
      pairs[2 * i + 1] = __byte_perm(low, high, 0x7362);
    }
  }

  __device__ __forceinline__ float Value(int i, int part, float absent) const {
    if (!Row::Form(i).columns) return absent;
    return DecodeBlock(Row::Form(i).element, blocks_[i][IsSplit(i) ? part : 0]);
  }

  __device__ __forceinline__ static uint32_t Twice(float x) { return Pack<kExact>(x, x); }

  __device__ __forceinline__ uint32_t Finish(uint32_t pair, int part) const {
    constexpr bool kHasZero = Row::Form(1).columns && !kFoldsZero;
    constexpr bool kIsScaled = Row::Form(0).columns || Row::Form(2).columns;
    const float scale = Value(0, part, 1), zero = Value(1, part, 0), shift = Value(2, part, -0.0f);
    if constexpr (kIsInteger) {
      const float base = kBase + C::kOrigin + (kFoldsZero ? zero : 0);
      pair = MultiplyAddPairs<kExact>(pair, kOnes, Twice(-base));
    }
    if constexpr (C::kInHalves) {
      if constexpr (kHasZero) pair = MultiplyAddPairs<kExact>(pair, kOnes, Twice(-zero));
      return kIsScaled ? MultiplyAddPairs<kExact>(pair, Twice(scale), Twice(shift)) : pair;
    } else {
      float both[] = {Widen(kExact, pair), Widen(kExact, pair >> 16)};
#pragma unroll
      for (float& x : both) {
        if constexpr (kHasZero) x -= zero;
        if constexpr (kIsScaled) x = fmaf(x, scale, shift);
      }
      return Pack<C::kElement>(both[0], both[1]);
    }
  }

  uint4 codes_;
  uint32_t blocks_[3][2];
};

}  // namespace relax_blas::gemm
