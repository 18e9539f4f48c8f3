// The vectors of the instruction set that this is compiled for, and all that needs its intrinsics.
// The rest of the folder uses only these and the compiler's vector operators.
#pragma once

#include "cblas/simd/interface.h"

// The tile of accumulators is as large as the registers allow beside one line of the panels.
#if defined(__aarch64__)
#include <arm_neon.h>
#define RELAX_BLAS_LANES 4
#define RELAX_BLAS_TILE 6, 4
#elif defined(__AVX512BW__)
#include <immintrin.h>
#define RELAX_BLAS_LANES 16
#define RELAX_BLAS_TILE 8, 2
#define RELAX_BLAS_X86(name) _mm512_##name
#elif defined(__AVX2__)
#include <immintrin.h>
#define RELAX_BLAS_LANES 8
#define RELAX_BLAS_TILE 6, 2
#define RELAX_BLAS_X86(name) _mm256_##name
#else
#include <emmintrin.h>
#define RELAX_BLAS_LANES 4
#define RELAX_BLAS_TILE 2, 4
#define RELAX_BLAS_X86(name) _mm_##name
#endif

#define RELAX_BLAS_INLINED __attribute__((always_inline))
#define RELAX_BLAS_INLINE inline RELAX_BLAS_INLINED
#define RELAX_BLAS_UNROLL _Pragma("GCC unroll 16")

namespace relax_blas::simd {
namespace {

constexpr int kLanes = RELAX_BLAS_LANES, kTile[] = {RELAX_BLAS_TILE};
constexpr int kTileRows = kTile[0], kTileVectors = kTile[1], kTileColumns = kTileVectors * kLanes;

template <typename T, int kCount = kLanes>
struct VectorOf {
  typedef T Type __attribute__((vector_size(kCount * sizeof(T))));
};
using Floats = VectorOf<float>::Type;
using Ints = VectorOf<int32_t>::Type;
using Words = VectorOf<uint32_t>::Type;
using Shorts = VectorOf<int16_t, 2 * kLanes>::Type;
using Quad = VectorOf<float, 4>::Type;
// One element for each lane.
using Halves = VectorOf<uint16_t>::Type;
using Bytes = VectorOf<uint8_t>::Type;
#if !defined(__aarch64__)
using X86Ints = VectorOf<long long, kLanes / 2>::Type;
#endif

// Calls `body(0)` to `body(kCount - 1)`. If a loop runs once, GCC may apply its pragma for
// unrolling to the loop around it.
template <int kCount, typename Body>
RELAX_BLAS_INLINE void Repeat(Body body) {
  if constexpr (kCount > 1) Repeat<kCount - 1>(body);
  body(kCount - 1);
}

RELAX_BLAS_INLINE int64_t Least(int64_t a, int64_t b) { return a < b ? a : b; }

template <typename T = Floats>
RELAX_BLAS_INLINE T Read(const void* from) {
  T value;
  __builtin_memcpy(&value, from, sizeof(value));
  return value;
}

template <typename T>
RELAX_BLAS_INLINE void Write(void* to, T value) {
  __builtin_memcpy(to, &value, sizeof(value));
}

// Subtracting zero, unlike adding it, keeps -0.
RELAX_BLAS_INLINE Floats Splat(float x) { return x - Floats{}; }
RELAX_BLAS_INLINE Floats ToFloats(Ints x) { return __builtin_convertvector(x, Floats); }
RELAX_BLAS_INLINE Floats Abs(Floats x) { return Floats(Words(x) & 0x7fffffffu); }
RELAX_BLAS_INLINE Floats CopySign(Floats size, Floats sign) {
  return Floats(Words(Abs(size)) | (Words(sign) & 0x80000000u));
}

RELAX_BLAS_INLINE Ints LaneNumbers() {
  static const int32_t kNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return Read<Ints>(kNumbers);
}

template <int kCount>
RELAX_BLAS_INLINE float SumOf(typename VectorOf<float, kCount>::Type x) {
  if constexpr (kCount == 4) {
    return (x[0] + x[2]) + (x[1] + x[3]);
  } else {
    typename VectorOf<float, kCount / 2>::Type halves[2];
    __builtin_memcpy(halves, &x, sizeof(x));
    return SumOf<kCount / 2>(halves[0] + halves[1]);
  }
}
RELAX_BLAS_INLINE float Sum(Floats x) { return SumOf<kLanes>(x); }

// x < y ? y : x, and x > y ? y : x. So a NaN in x stays.
RELAX_BLAS_INLINE Floats AtLeast(Floats x, Floats y) {
#if defined(__aarch64__)
  return x < y ? y : x;
#else
  return RELAX_BLAS_X86(max_ps)(y, x);
#endif
}

RELAX_BLAS_INLINE Floats AtMost(Floats x, Floats y) {
#if defined(__aarch64__)
  return x > y ? y : x;
#else
  return RELAX_BLAS_X86(min_ps)(y, x);
#endif
}

RELAX_BLAS_INLINE Floats Sqrt(Floats x) {
#if defined(__aarch64__)
  return vsqrtq_f32(x);
#else
  return RELAX_BLAS_X86(sqrt_ps)(x);
#endif
}

// To the nearest whole number, and ties to the even one.
RELAX_BLAS_INLINE Floats Round(Floats x) {
#if defined(__aarch64__)
  return vrndnq_f32(x);
#elif RELAX_BLAS_LANES == 16
  return _mm512_roundscale_ps(x, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
#elif RELAX_BLAS_LANES == 8
  return _mm256_round_ps(x, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
#else
  return Abs(x) < 0x1p23f ? CopySign(Abs(x) + 0x1p23f - 0x1p23f, x) : x;
#endif
}

// Lane i gets x[index[i]].
RELAX_BLAS_INLINE Floats Permute(Floats x, Ints index) {
#if defined(__aarch64__)
  return Floats(vqtbl1q_u8(uint8x16_t(x), uint8x16_t(index * 0x04040404 + 0x03020100)));
#elif RELAX_BLAS_LANES == 16
  return _mm512_permutexvar_ps(X86Ints(index), x);
#elif RELAX_BLAS_LANES == 8
  return _mm256_permutevar8x32_ps(x, X86Ints(index));
#else
  return Floats{x[index[0]], x[index[1]], x[index[2]], x[index[3]]};
#endif
}

// These read one element for each lane.
RELAX_BLAS_INLINE Words ReadHalves(const void* from) {
#if defined(__aarch64__)
  return vmovl_u16(Read<uint16x4_t>(from));
#elif RELAX_BLAS_LANES == 16
  return Words(_mm512_cvtepu16_epi32(Read<__m256i>(from)));
#elif RELAX_BLAS_LANES == 8
  return Words(_mm256_cvtepu16_epi32(Read<__m128i>(from)));
#else
  return __builtin_convertvector(Read<Halves>(from), Words);
#endif
}

template <bool kSigned>
RELAX_BLAS_INLINE Ints ReadBytes(const void* from) {
#if defined(__aarch64__)
  const uint32x2_t bytes = vdup_n_u32(Read<uint32_t>(from));
  if (kSigned) return vmovl_s16(vget_low_s16(vmovl_s8(int8x8_t(bytes))));
  return Ints(vmovl_u16(vget_low_u16(vmovl_u8(uint8x8_t(bytes)))));
#elif RELAX_BLAS_LANES > 4
  const __m128i bytes =
      kLanes == 16 ? Read<__m128i>(from) : _mm_loadl_epi64(static_cast<const __m128i*>(from));
  return Ints(kSigned ? RELAX_BLAS_X86(cvtepi8_epi32)(bytes)
                      : RELAX_BLAS_X86(cvtepu8_epi32)(bytes));
#else
  __m128i bytes = _mm_cvtsi32_si128(Read<int32_t>(from));
  bytes = _mm_unpacklo_epi8(bytes, bytes);
  bytes = _mm_unpacklo_epi16(bytes, bytes);
  return kSigned ? Ints(bytes) >> 24 : Ints(Words(bytes) >> 24);
#endif
}

// It extends the sign.
RELAX_BLAS_INLINE Halves ReadBytesAsHalves(const void* from) {
#if RELAX_BLAS_LANES == 16
  return Halves(_mm256_cvtepi8_epi16(Read<__m128i>(from)));
#elif RELAX_BLAS_LANES == 8
  return Halves(_mm_cvtepi8_epi16(_mm_loadl_epi64(static_cast<const __m128i*>(from))));
#else
  return __builtin_convertvector(ReadBytes<true>(from), Halves);
#endif
}

// The low bits of each lane.
RELAX_BLAS_INLINE Halves ToHalves(Words x) { return __builtin_convertvector(x, Halves); }
RELAX_BLAS_INLINE Bytes ToBytes(Words x) {
#if RELAX_BLAS_LANES == 8
  const __m256i firsts = _mm256_shuffle_epi8(X86Ints(x), _mm256_set1_epi32(0x0c080400));
  const __m128i low = _mm256_castsi256_si128(firsts), high = _mm256_extracti128_si256(firsts, 1);
  return Bytes(_mm_cvtsi128_si64(_mm_unpacklo_epi32(low, high)));
#else
  return __builtin_convertvector(x, Bytes);
#endif
}

#if defined(__aarch64__)
constexpr bool kHasFloat16 = true;
RELAX_BLAS_INLINE Floats FromFloat16(Halves x) { return vcvt_f32_f16(float16x4_t(x)); }
RELAX_BLAS_INLINE Halves ToFloat16(Floats x) { return Halves(vcvt_f16_f32(x)); }
#elif RELAX_BLAS_LANES > 4
constexpr bool kHasFloat16 = true;
RELAX_BLAS_INLINE Floats FromFloat16(Halves x) {
  return RELAX_BLAS_X86(cvtph_ps)(VectorOf<long long, kLanes / 4>::Type(x));
}
RELAX_BLAS_INLINE Halves ToFloat16(Floats x) {
  return Halves(RELAX_BLAS_X86(cvtps_ph)(x, _MM_FROUND_TO_NEAREST_INT));
}
#else
constexpr bool kHasFloat16 = false;
// The conversions of SSE2 are left to the scalar code.
RELAX_BLAS_INLINE Floats FromFloat16(Halves) { __builtin_unreachable(); }
RELAX_BLAS_INLINE Halves ToFloat16(Floats) { __builtin_unreachable(); }
#endif

// Reads four words from every fourth row of a matrix, and so fills a vector.
RELAX_BLAS_INLINE Floats ReadQuads(const float* from, [[maybe_unused]] int64_t pitch) {
#if RELAX_BLAS_LANES == 16
  Floats x = _mm512_castps128_ps512(Read<Quad>(from));
  x = _mm512_insertf32x4(x, Read<Quad>(from + 4 * pitch), 1);
  x = _mm512_insertf32x4(x, Read<Quad>(from + 8 * pitch), 2);
  return _mm512_insertf32x4(x, Read<Quad>(from + 12 * pitch), 3);
#elif RELAX_BLAS_LANES == 8
  const Floats low = _mm256_castps128_ps256(Read<Quad>(from));
  return _mm256_insertf128_ps(low, Read<Quad>(from + 4 * pitch), 1);
#else
  return Read(from);
#endif
}

// Transposes each 4 x 4 block of four vectors.
RELAX_BLAS_INLINE void TransposeQuads(Floats (&x)[4]) {
#if defined(__aarch64__)
  const Floats a = vzip1q_f32(x[0], x[2]), b = vzip2q_f32(x[0], x[2]);
  const Floats c = vzip1q_f32(x[1], x[3]), d = vzip2q_f32(x[1], x[3]);
  x[0] = vzip1q_f32(a, c), x[1] = vzip2q_f32(a, c);
  x[2] = vzip1q_f32(b, d), x[3] = vzip2q_f32(b, d);
#else
  const Floats a = RELAX_BLAS_X86(unpacklo_ps)(x[0], x[2]);
  const Floats b = RELAX_BLAS_X86(unpackhi_ps)(x[0], x[2]);
  const Floats c = RELAX_BLAS_X86(unpacklo_ps)(x[1], x[3]);
  const Floats d = RELAX_BLAS_X86(unpackhi_ps)(x[1], x[3]);
  x[0] = RELAX_BLAS_X86(unpacklo_ps)(a, c), x[1] = RELAX_BLAS_X86(unpackhi_ps)(a, c);
  x[2] = RELAX_BLAS_X86(unpacklo_ps)(b, d), x[3] = RELAX_BLAS_X86(unpackhi_ps)(b, d);
#endif
}

// Adds to each lane the dot product of the codes in its words of `a` and `b`: four bytes if there
// is an exact instruction for those, and else two int16. AVX2's for bytes saturates a pair's sum to
// int16, and so is exact only where `b` is within 64 of zero.
#if defined(__ARM_FEATURE_DOTPROD)
constexpr bool kDotsBytes = true, kIsLeftUnsigned = false;
RELAX_BLAS_INLINE Words AddDots(Words sums, Words a, Words b) {
  return Words(vdotq_s32(Ints(sums), int8x16_t(a), int8x16_t(b)));
}
#elif defined(__aarch64__)
constexpr bool kDotsBytes = false, kIsLeftUnsigned = false;
RELAX_BLAS_INLINE Words AddDots(Words sums, Words a, Words b) {
  const Ints low = vmull_s16(vget_low_s16(Shorts(a)), vget_low_s16(Shorts(b)));
  return sums + Words(vpaddq_s32(low, vmull_high_s16(Shorts(a), Shorts(b))));
}
#elif defined(__AVX512VNNI__)
constexpr bool kDotsBytes = true, kIsLeftUnsigned = true;
RELAX_BLAS_INLINE Words AddDots(Words sums, Words a, Words b) {
  return Words(_mm512_dpbusd_epi32(X86Ints(sums), X86Ints(a), X86Ints(b)));
}
#elif defined(RELAX_BLAS_REDUCED_RANGE)
constexpr bool kDotsBytes = true, kIsLeftUnsigned = true;
RELAX_BLAS_INLINE Words AddDots(Words sums, Words a, Words b) {
  const X86Ints pairs = RELAX_BLAS_X86(maddubs_epi16)(X86Ints(a), X86Ints(b));
  return sums + Words(RELAX_BLAS_X86(madd_epi16)(pairs, X86Ints(Shorts{} + 1)));
}
#else
constexpr bool kDotsBytes = false, kIsLeftUnsigned = false;
RELAX_BLAS_INLINE Words AddDots(Words sums, Words a, Words b) {
  return sums + Words(RELAX_BLAS_X86(madd_epi16)(X86Ints(a), X86Ints(b)));
}
#endif

// Keeps the compiler from reordering arithmetic across this point, which would spill registers.
template <typename Vector>
RELAX_BLAS_INLINE void KeepInRegister([[maybe_unused]] Vector& x) {
#if defined(__aarch64__)
  asm volatile("" : "+w"(x));
#elif RELAX_BLAS_LANES < 16 || defined(__AVX512F__)
  asm volatile("" : "+v"(x));
#endif
}

}  // namespace
}  // namespace relax_blas::simd
