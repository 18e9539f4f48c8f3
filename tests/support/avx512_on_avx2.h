// Included before every file of a build, it makes the tables `sse2` and `avx2` of src/cblas/simd
// from the source for AVX-512, without and with VNNI. SIMDe stands in for the instructions.
#define EMULATED_kFloats_sse2 1
#define EMULATED_kIntegers_sse2 1
#define EMULATED_kFloats_avx2 1
#define EMULATED_kIntegers_avx2 2
#define EMULATED_kIntegers_avx2_reduced 1
#define EMULATED_(table) EMULATED_##table
#define EMULATED(table) EMULATED_(table)

#if EMULATED(RELAX_BLAS_TABLE)
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

// SIMDe 0.7 lacks these conversions, so each is two of AVX2's.
template <typename Whole, typename Half>
inline Whole Joined(Half low, Half high) {
  const Half halves[] = {low, high};
  Whole whole;
  __builtin_memcpy(&whole, halves, sizeof(whole));
  return whole;
}
#define BY_HALVES(Whole, convert, x) \
  Joined<Whole>(convert(_mm256_castsi256_si128(x)), convert(_mm256_extracti128_si256(x, 1)))
#define BY_EIGHTS(convert, x) Joined<__m512i>(convert(x), convert(_mm_srli_si128(x, 8)))
#define _mm512_cvtepu16_epi32(x) BY_HALVES(__m512i, _mm256_cvtepu16_epi32, x)
#define _mm512_cvtph_ps(...) BY_HALVES(__m512, _mm256_cvtph_ps, (__VA_ARGS__))
#define _mm512_cvtepi8_epi32(x) BY_EIGHTS(_mm256_cvtepi8_epi32, x)
#define _mm512_cvtepu8_epi32(x) BY_EIGHTS(_mm256_cvtepu8_epi32, x)
#define _mm512_cvtps_ph(x, mode)                             \
  Joined<__m256i>(                                           \
      _mm256_cvtps_ph(simde_mm512_castps512_ps256(x), mode), \
      _mm256_cvtps_ph((__m256{x[8], x[9], x[10], x[11], x[12], x[13], x[14], x[15]}), mode))
#undef _mm512_madd_epi16  // Its alias has the wrong parameters.
#define _mm512_madd_epi16 simde_mm512_madd_epi16

#define __AVX512BW__ 1
#if EMULATED(RELAX_BLAS_TABLE) == 2
#define __AVX512VNNI__ 1
#endif
#endif
