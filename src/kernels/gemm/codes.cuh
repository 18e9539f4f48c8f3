// Widens weights of 4 or 8 bits, in registers, to the activations' f16 or bf16.
//
// A weight is (code - origin - zero) * scale + shift. The codes run along K as users store them, so
// no kernel needs a layout of its own. `Codes` makes pairs of 16-bit floats of them, and `Scaling`
// the weights. The config's `GetBlocks` describes the scales, zero points and shifts,
// whose columns are a multiple of 16. With `kInHalves` all three are exact in the activations'
// type, and the arithmetic is done in that, on two weights at once. Otherwise it is done in
// float32.
#pragma once

#include "kernels/gemm/problem.h"
#include "kernels/math/conversions.cuh"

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

// Which of eight codes make the four pairs. The last two are for integer nibbles, and take fewer
// instructions, as they leave a byte's second code where it counts sixteenfold. bf16 has no room
// for that above a base, so there such a pair is subnormal.
enum class Pairing {
  kPlain,        // (0, 1), (2, 3), (4, 5), (6, 7)
  kUneven,       // The same.
  kInterleaved,  // (0, 4), (1, 5), (2, 6), (3, 7)
};

// Brings eight activations to the order of `Pairing::kInterleaved`.
__device__ __forceinline__ uint4 Interleave(const uint4& x) {
  return {__byte_perm(x.x, x.z, 0x5410), __byte_perm(x.x, x.z, 0x7632),
          __byte_perm(x.y, x.w, 0x5410), __byte_perm(x.y, x.w, 0x7632)};
}

// A pair of integer codes is offset by `kBase`. Any other pair has the codes' values.
template <typename C>
struct Codes {
  static constexpr Element kCode = C::kCode, kExact = C::kInHalves ? C::kElement : Element::kF16;
  static constexpr bool kIsF16 = kExact == Element::kF16;
  static constexpr bool kIsSigned = kCode == Element::kI4 || kCode == Element::kI8;
  static constexpr bool kIsInteger = kIsSigned || kCode == Element::kU4 || kCode == Element::kU8;
  static constexpr bool kIsIntegerNibble = kIsInteger && IsNibble(kCode);
  // A signed code is made positive by flipping its highest bit.
  static constexpr float kBias = !kIsSigned ? 0 : IsNibble(kCode) ? 8 : 128;
  // A small integer in the low bits of this number adds itself to it.
  static constexpr float kBase = kIsF16 ? 1024 : 128;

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

  // The pair of one byte of integer nibbles, in `Pairing::kUneven`.
  __device__ __forceinline__ static uint32_t Uneven(uint32_t word, uint32_t byte) {
    asm("prmt.b32 %0, %0, 0, %1;" : "+r"(word) : "r"(byte * 0x101));
    return Masked<0x00F0000F>(word);
  }

  // Four pairs from a word of integer nibbles, in `Pairing::kInterleaved`.
  __device__ __forceinline__ static void Interleaved(uint32_t word, uint32_t* pairs) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      pairs[2 * i] = Masked<0x000F000F>(word >> 8 * i);
      pairs[2 * i + 1] = Masked<0x00F000F0>(word >> 8 * i);
    }
  }

 private:
  template <uint32_t kMask>
  __device__ __forceinline__ static uint32_t Masked(uint32_t x) {
    constexpr uint32_t kFlipped = (kIsF16 ? 0x64006400 : 0) | (kIsSigned ? kMask & 0x88888888 : 0);
    asm("lop3.b32 %0, %0, %1, %2, 0x6A;" : "+r"(x) : "n"(kMask), "r"(kFlipped));  // (a & b) ^ c
    return x;
  }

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

  // The eight magnitudes of e2m1 are a table that one permute can index with four codes.
  __device__ __forceinline__ static void LookUp(uint32_t word, uint32_t* pairs) {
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
};

// Turns the pairs of one block into its weights times `kUnit`.
template <typename C, Pairing kPairing>
class Scaling {
  static constexpr Blocks Form(int i) { return C::GetBlocks(i); }
  static constexpr Element kExact = Codes<C>::kExact;
  static constexpr uint32_t kOnes = Codes<C>::kIsF16 ? 0x3C003C00 : 0x3F803F80;
  static constexpr bool kIsSubnormal = kPairing != Pairing::kPlain && !Codes<C>::kIsF16;
  // Then base and zero point are subtracted at once, as their sum is exact.
  static constexpr bool kFoldsZero = C::kInHalves && C::kCode == Element::kU4 && C::kOrigin == 0 &&
                                     Form(1).element == Element::kI8;
  static constexpr bool kHasZero = Form(1).columns && !kFoldsZero;
  static constexpr bool kHasScale = Form(0).columns, kHasShift = Form(2).columns;
  static constexpr int kOrigin = Codes<C>::kBias + C::kOrigin;
  static constexpr float kSecond = kPairing == Pairing::kUneven ? 1.0f / 16 : 1;

 public:
  // No bf16 is large enough to bring a subnormal pair all the way back.
  static constexpr float kUnit = kIsSubnormal ? 0x1p-6f : 1;

  // From the bits of the block's scale, zero point and shift.
  __device__ __forceinline__ Scaling(uint32_t scale = 0, uint32_t zero = 0, uint32_t shift = 0) {
    auto value = [](int i, uint32_t bits, float absent) {
      return Form(i).columns ? DecodeBlock(Form(i).element, bits) : absent;
    };
    auto word = [](float x) { return C::kInHalves ? Pack<kExact>(x, x) : __float_as_uint(x); };
    const float origin = kOrigin + (kFoldsZero ? value(1, zero, 0) : 0);
    const float base = kIsSubnormal ? 0 : Codes<C>::kBase, factor = value(0, scale, 1);
    offset_ = Pack<kExact>(-(base + origin) * kUnit, -(base * kSecond + origin) * kUnit);
    scale_ = word(factor);
    zero_ = word(-value(1, zero, 0) * kUnit);
    shift_ = word(value(2, shift, -0.0f) * kUnit);
  }

  // That of the `index`th thread in this one's quad. The whole warp calls it.
  __device__ __forceinline__ Scaling OfQuad(int index) const {
    Scaling other;
    if constexpr (kFoldsZero) other.offset_ = __shfl_sync(~0u, offset_, index, 4);
    if constexpr (kHasScale) other.scale_ = __shfl_sync(~0u, scale_, index, 4);
    if constexpr (kHasZero) other.zero_ = __shfl_sync(~0u, zero_, index, 4);
    if constexpr (kHasShift) other.shift_ = __shfl_sync(~0u, shift_, index, 4);
    return other;
  }

  // For the `index`th of four pairs.
  __device__ __forceinline__ uint32_t Apply(uint32_t pair, int index) const {
    constexpr auto fma = MultiplyAddPairs<kExact>;
    // The halves that count sixteenfold. A sixteenth lowers an exponent by four.
    const uint32_t high = kPairing == Pairing::kUneven                     ? 0x10000
                          : kPairing == Pairing::kInterleaved && index % 2 ? 0x10001
                                                                           : 0;
    const uint32_t lowered = high * (Codes<C>::kIsF16 ? 4 << 10 : 4 << 7);
    const bool are_both_high = high == 0x10001;
    if constexpr (Codes<C>::kIsInteger) {
      constexpr uint32_t kLargest = 0x7F007F00, kLessBase = 0x63806380;  // 2^127; 1024 - 64 in f16.
      const uint32_t offset =
          are_both_high && !kIsSubnormal ? fma(offset_, kOnes, kLessBase) : offset_;
      pair = fma(pair, (kIsSubnormal ? kLargest : kOnes) - lowered, offset);
    }
    if constexpr (C::kInHalves) {
      if constexpr (kHasZero) pair = fma(pair, kOnes, zero_);
      return kHasScale || kHasShift ? fma(pair, scale_, kHasShift ? shift_ : kPairSigns) : pair;
    } else {
      float both[] = {Widen(kExact, pair), Widen(kExact, pair >> 16)};
#pragma unroll
      for (float& x : both) {
        if constexpr (kHasZero) x += __uint_as_float(zero_);
        if (kHasScale || kHasShift) x = fmaf(x, __uint_as_float(scale_), __uint_as_float(shift_));
      }
      return Pack<C::kElement>(both[0], both[1]);
    }
  }

 private:
  // The first is a pair. So are the others with `kInHalves`; otherwise they are float32.
  uint32_t offset_, scale_, zero_, shift_;
};

}  // namespace relax_blas::gemm
