// Dequantizes 4-bit and 8-bit weights, in registers, to the activations' f16 or bf16.
//
// A weight is (code - origin - zero) * scale + shift, with one scale, zero point and shift for each
// block of codes. Codes run along K as checkpoints store them, low nibble first. There are two
// steps, both on a pair: two 16-bit floats in one register.
// 1. `Unpacker` turns codes into pairs with bit operations alone.
// 2. `Dequantizer` turns a pair into two weights, with one block's scale, zero point and shift.
//
// The config `C` gives:
//   kCode, kOrigin   The codes' type, and a constant to subtract from each.
//   GetQuantFormat   Each `QuantParam`'s type and block, whose columns are a multiple of 16.
//   kPackedMath      Whether all three are exact in kElement, so that f16x2 or bf16x2 arithmetic
//                    suffices. Otherwise codes are unpacked to f16, and scaled in float32.
#pragma once

#include "kernels/gemm/problem.h"
#include "kernels/math/conversions.cuh"
#include "kernels/sm80/packed.cuh"

namespace relax_blas::gemm {

// The sign bits of a pair. As an addend this is -0, which changes no product.
constexpr uint32_t kPairSigns = 0x80008000;

// Converts the e4m3 in the high byte of each half to f16: shifts its exponent and mantissa into
// place, and multiplies by 2^8 for the difference in bias. The addition carries only for NaN.
__device__ __forceinline__ uint32_t FromE4M3(uint32_t high_bytes) {
  constexpr uint32_t kRebias = 0x5C005C00;  // 256
  const uint32_t magnitude = high_bytes >> 1 & 0x3F803F80,
                 nan = (magnitude + 0x00800080) & 0x40004000;
  return sm80::MultiplyAddPairs<Element::kF16>(magnitude | nan | (high_bytes & kPairSigns), kRebias,
                                               kPairSigns);
}

// The value of a scale, a zero point or a shift.
__device__ __forceinline__ float DecodeQuantParam(Element element, uint32_t bits) {
  switch (element) {
    case Element::kE4M3:
      return Upcast(Element::kF16, FromE4M3(bits << 8));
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

// Which of eight codes make the four pairs.
//
// The last two are for 4-bit integers, and save a shift: a byte's high nibble stays where it is, so
// it counts 16 times, and `Dequantizer` divides by that. bf16's mantissa cannot hold such a nibble
// beside `kMagic`, so there the pairs have no magic number and are subnormal.
enum class Pairing {
  kPlain,        // (0, 1), (2, 3), (4, 5), (6, 7)
  kUneven,       // The same, and the second code of each pair counts 16 times.
  kInterleaved,  // (0, 4), (1, 5), (2, 6), (3, 7), and both codes of odd pairs count 16 times.
};

// Permutes eight activations into the order of `Pairing::kInterleaved`.
__device__ __forceinline__ uint4 Interleave(const uint4& x) {
  return {__byte_perm(x.x, x.z, 0x5410), __byte_perm(x.x, x.z, 0x7632),
          __byte_perm(x.y, x.w, 0x5410), __byte_perm(x.y, x.w, 0x7632)};
}

// Makes pairs of `kExact`. A float code gives its value, and an integer code + kBias + kMagic.
template <typename C>
struct Unpacker {
  static constexpr Element kCode = C::kCode, kExact = C::kPackedMath ? C::kElement : Element::kF16;
  static constexpr bool kIsF16 = kExact == Element::kF16;
  static constexpr bool kIsSigned = kCode == Element::kI4 || kCode == Element::kI8;
  static constexpr bool kIsInteger = kIsSigned || kCode == Element::kU4 || kCode == Element::kU8;
  static constexpr bool kIsIntegerNibble = kIsInteger && IsNibble(kCode);
  // Flipping a signed code's highest bit adds this, and makes it unsigned.
  static constexpr float kBias = !kIsSigned ? 0 : IsNibble(kCode) ? 8 : 128;
  // This number's last mantissa bit is worth 1, so a small integer ORed into it is added to it.
  static constexpr float kMagic = kIsF16 ? 1024 : 128;

  // Four pairs from the eight nibbles of a word.
  __device__ __forceinline__ static void FromNibbles(uint32_t word, uint32_t* pairs) {
    if constexpr (kCode == Element::kE2M1) return LookUp(word, pairs);
    word ^= kIsSigned ? 0x88888888 : 0;
    const uint32_t even = word & 0x0F0F0F0F, odd = word >> 4 & 0x0F0F0F0F;
    Spread(__byte_perm(even, odd, 0x5140), pairs);
    Spread(__byte_perm(even, odd, 0x7362), pairs + 2);
  }

  // Two pairs from the four bytes of a word.
  __device__ __forceinline__ static void FromBytes(uint32_t word, uint32_t* pairs) {
    Spread(word ^ (kIsSigned ? 0x80808080 : 0), pairs);
  }

  // Four pairs from a word of integer nibbles, in `Pairing::kInterleaved`.
  __device__ __forceinline__ static void Interleaved(uint32_t word, uint32_t* pairs) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      pairs[2 * i] = Masked<0x000F000F>(word >> 8 * i);
      pairs[2 * i + 1] = Masked<0x00F000F0>(word >> 8 * i);
    }
  }

  // The pairs that wgmma assigns to `lane` of a quad, from 32 codes in one or two vectors: of each
  // eight codes, the two from 2 * lane on. They are in `kQuadPairing`.
  static constexpr Pairing kQuadPairing = kIsIntegerNibble ? Pairing::kUneven : Pairing::kPlain;
  __device__ __forceinline__ static void ForQuad(const uint4* codes, uint32_t lane,
                                                 uint32_t* pairs) {
    auto pick = [](const uint4& x, uint32_t bytes) {
      return __byte_perm(__byte_perm(x.x, x.y, bytes), __byte_perm(x.z, x.w, bytes), 0x5410);
    };
    if constexpr (!IsNibble(kCode)) {
      FromBytes(pick(codes[0], 0x10 + lane * 0x22), pairs);
      FromBytes(pick(codes[1], 0x10 + lane * 0x22), pairs + 2);
    } else if constexpr (kIsInteger) {
      const uint32_t words[] = {codes->x, codes->y, codes->z, codes->w};
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        pairs[j] = Masked<0x00F0000F>(sm80::Permute(words[j], lane * 0x101));
      }
    } else {
      FromNibbles(pick(*codes, 0x40 + lane * 0x11), pairs);
    }
  }

 private:
  // Keeps the nibbles in `kMask`, and adds kBias and, in f16, kMagic.
  template <uint32_t kMask>
  __device__ __forceinline__ static uint32_t Masked(uint32_t x) {
    constexpr uint32_t kFlipped = (kIsF16 ? 0x64006400 : 0) | (kIsSigned ? kMask & 0x88888888 : 0);
    return sm80::AndXor<kMask>(x, kFlipped);
  }

  // Two pairs from four codes in a byte each, which are unsigned if they are integers.
  __device__ __forceinline__ static void Spread(uint32_t bytes, uint32_t* pairs) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if constexpr (kIsInteger) {
        pairs[i] = __byte_perm(bytes, kIsF16 ? 0x64 : 0x43, i ? 0x4342 : 0x4140);
      } else {
        pairs[i] = __byte_perm(bytes, 0, i ? 0x3424 : 0x1404);
        if constexpr (kCode == Element::kE4M3) pairs[i] = FromE4M3(pairs[i]);
      }
    }
  }

  // e2m1 has eight magnitudes, so a byte permute looks up four at once: their low or high bytes.
  __device__ __forceinline__ static void LookUp(uint32_t word, uint32_t* pairs) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const uint32_t magnitudes = (word & 0x77777777) >> 16 * i;
      const uint32_t signs = __byte_perm(word << 4, word, i ? 0x7362 : 0x5140) & 0x80808080;
      const uint32_t low = kIsF16 ? 0 : __byte_perm(0xC0800000, 0xC0804000, magnitudes);
      const uint32_t high = signs | (kIsF16 ? __byte_perm(0x3E3C3800, 0x46444240, magnitudes)
                                            : __byte_perm(0x3F3F3F00, 0x40404040, magnitudes));
      pairs[2 * i] = __byte_perm(low, high, 0x5140);
      pairs[2 * i + 1] = __byte_perm(low, high, 0x7362);
    }
  }
};

// Turns the pairs of one block into its weights times `kFactor`, in kElement.
template <typename C, Pairing kPairing>
class Dequantizer {
  static constexpr QuantFormat Format(int param) { return C::GetQuantFormat(param); }
  static constexpr Element kExact = Unpacker<C>::kExact;
  static constexpr uint32_t kOnes = Unpacker<C>::kIsF16 ? 0x3C003C00 : 0x3F803F80;
  static constexpr bool kIsSubnormal = kPairing != Pairing::kPlain && !Unpacker<C>::kIsF16;
  // Whether the zero point is subtracted together with kMagic, which needs their sum to be exact.
  static constexpr bool kFoldsZero = C::kPackedMath && C::kCode == Element::kU4 &&
                                     C::kOrigin == 0 && Format(kZero).element == Element::kI8;
  static constexpr bool kHasZero = Format(kZero).columns && !kFoldsZero;
  static constexpr bool kHasScale = Format(kScale).columns, kHasShift = Format(kShift).columns;
  static constexpr int kOrigin = Unpacker<C>::kBias + C::kOrigin;
  static constexpr float kSecondWorth = kPairing == Pairing::kUneven ? 1.0f / 16 : 1;

 public:
  // In a subnormal pair 1 is worth 2^-133, and the largest multiplier in bf16 is 2^127. The
  // mainloop divides its accumulators by the factor that remains.
  static constexpr float kFactor = kIsSubnormal ? 0x1p-6f : 1;

  // From the raw bits of the block's scale, zero point and shift.
  __device__ __forceinline__ Dequantizer(uint32_t scale = 0, uint32_t zero = 0,
                                         uint32_t shift = 0) {
    auto value = [](int i, uint32_t bits, float absent) {
      return Format(i).columns ? DecodeQuantParam(Format(i).element, bits) : absent;
    };
    auto word = [](float x) { return C::kPackedMath ? Pack<kExact>(x, x) : __float_as_uint(x); };
    const float origin = kOrigin + (kFoldsZero ? value(kZero, zero, 0) : 0);
    const float magic = kIsSubnormal ? 0 : Unpacker<C>::kMagic,
                block_scale = value(kScale, scale, 1);
    offset_ = Pack<kExact>(-(magic + origin) * kFactor, -(magic * kSecondWorth + origin) * kFactor);
    scale_ = word(block_scale);
    zero_ = word(-value(kZero, zero, 0) * kFactor);
    shift_ = word(value(kShift, shift, -0.0f) * kFactor);
  }

  // A copy of that in lane `index` of this thread's quad. The whole warp calls it.
  __device__ __forceinline__ Dequantizer FromQuadLane(int index) const {
    Dequantizer other;
    if constexpr (kFoldsZero) other.offset_ = __shfl_sync(~0u, offset_, index, 4);
    if constexpr (kHasScale) other.scale_ = __shfl_sync(~0u, scale_, index, 4);
    if constexpr (kHasZero) other.zero_ = __shfl_sync(~0u, zero_, index, 4);
    if constexpr (kHasShift) other.shift_ = __shfl_sync(~0u, shift_, index, 4);
    return other;
  }

  // `index` counts the four pairs of eight codes.
  __device__ __forceinline__ uint32_t Apply(uint32_t pair, int index) const {
    constexpr auto fma = sm80::MultiplyAddPairs<kExact>;
    // A 1 in each half that counts 16 times. Its multiplier gets an exponent that is lower by four.
    const uint32_t high = kPairing == Pairing::kUneven                     ? 0x10000
                          : kPairing == Pairing::kInterleaved && index % 2 ? 0x10001
                                                                           : 0;
    const uint32_t lowered = high * (Unpacker<C>::kIsF16 ? 4 << 10 : 4 << 7);
    const bool are_both_high = high == 0x10001;
    if constexpr (Unpacker<C>::kIsInteger) {
      constexpr uint32_t kLargest = 0x7F007F00,
                         kLessMagic = 0x63806380;  // 2^127; 1024 - 64 in f16.
      const uint32_t offset =
          are_both_high && !kIsSubnormal ? fma(offset_, kOnes, kLessMagic) : offset_;
      pair = fma(pair, (kIsSubnormal ? kLargest : kOnes) - lowered, offset);
    }
    if constexpr (C::kPackedMath) {
      if constexpr (kHasZero) pair = fma(pair, kOnes, zero_);
      return kHasScale || kHasShift ? fma(pair, scale_, kHasShift ? shift_ : kPairSigns) : pair;
    } else {
      float both[] = {Upcast(kExact, pair), Upcast(kExact, pair >> 16)};
#pragma unroll
      for (float& x : both) {
        if constexpr (kHasZero) x += __uint_as_float(zero_);
        if (kHasScale || kHasShift) x = fmaf(x, __uint_as_float(scale_), __uint_as_float(shift_));
      }
      return Pack<C::kElement>(both[0], both[1]);
    }
  }

 private:
  // `offset_` is the pair that removes kMagic, kBias and the origin. The others are pairs with
  // `kPackedMath`, and otherwise float32.
  uint32_t offset_, scale_, zero_, shift_;
};

}  // namespace relax_blas::gemm
