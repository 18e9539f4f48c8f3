// Functions of floats, without calls or branches. Each is within 5 ulps, and treats NaN and
// infinities as C does.
#pragma once

#include "cblas/simd/vector.h"

namespace relax_blas::simd {
namespace {

constexpr float kInfinity = __builtin_inff(), kNaN = __builtin_nanf("");

// The terms run from the highest power down.
template <int kCount>
RELAX_BLAS_INLINE Floats Polynomial(Floats x, const float (&terms)[kCount]) {
  Floats sum = Splat(terms[0]);
  RELAX_BLAS_UNROLL for (int i = 1; i < kCount; ++i) sum = sum * x + terms[i];
  return sum;
}

// The first part of log(2) has so few bits that its product with any exponent is exact.
constexpr float kLog2High = 0.693145752f, kLog2Low = 1.42860677e-6f;

// e^x within 2 ulps, for x <= 88. It flushes denormals.
RELAX_BLAS_INLINE Floats DecayingExp(Floats x) {
  constexpr float kRounder = 12582912;
  const Floats shifted = x * 1.44269504f + kRounder, whole = shifted - kRounder;
  const Floats rest = x - whole * kLog2High - whole * kLog2Low;
  const Floats series =
      Polynomial(rest, {1.f / 5040, 1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f});
  return x < -87.f ? Floats{} : series * Floats((Words(shifted) + 127u) << 23);
}

// Squaring reaches the denormals and infinity.
RELAX_BLAS_INLINE Floats Exp(Floats x) {
  const Floats root = DecayingExp(0.5f * AtMost(x, Splat(100)));
  return root * root;
}

// x is 2^n m with m near 1, and log(m) is 2 atanh((m - 1) / (m + 1)).
RELAX_BLAS_INLINE Floats Log(Floats x) {
  constexpr uint32_t kRootOfHalf = 0x3f3504f3;
  const Ints is_denormal = x < 0x1p-126f;
  const Words bits = Words(is_denormal ? x * 0x1p23f : x) - kRootOfHalf;
  const Floats n = ToFloats((Ints(bits) >> 23) - (is_denormal & 23));
  const Floats m = Floats((bits & 0x7fffffu) + kRootOfHalf), s = (m - 1) / (m + 1);
  const Floats near = s * Polynomial(s * s, {2.f / 9, 2.f / 7, 2.f / 5, 2.f / 3, 2.f});
  const Floats result = x < kInfinity ? n * kLog2High + (n * kLog2Low + near) : x;
  return x > 0 ? result : x == 0 ? Splat(-kInfinity) : Splat(kNaN);
}

// The quotient corrects for the rounding of 1 + x.
RELAX_BLAS_INLINE Floats Log1p(Floats x) {
  const Floats sum = 1 + x, corrected = Log(sum) * (x / (sum - 1));
  return (sum == 1) | (x == kInfinity) ? x : corrected;
}

RELAX_BLAS_INLINE Floats Tanh(Floats x) {
  const Floats size = Abs(x), small = DecayingExp(-2 * size);
  const Floats near = size * Polynomial(x * x, {-1382.f / 155925, 62.f / 2835, -17.f / 315,
                                                2.f / 15, -1.f / 3, 1.f});
  return CopySign(size < 0.4f ? near : (1 - small) / (1 + small), x);
}

// The fits of relax_blas/tir/cpu_math.py: of erf(x) / x - 1 up to 1, and of log(erfc(x)) beyond.
RELAX_BLAS_INLINE Floats Erf(Floats x) {
  const Floats size = AtMost(Abs(x), Splat(4));
  const Floats near = Polynomial(size * size, {-0.00056312163f, 0.004917484f, -0.026711227f,
                                               0.11280175f, -0.37612325f, 0.12837912f});
  const Floats tail = DecayingExp(Polynomial(size - 1, {-0.001162989f, 0.009063397f, -0.041062683f,
                                                        -0.84321296f, -2.6389604f, -1.8496056f}));
  return CopySign(size < 1 ? near * size + size : 1 - tail, x);
}

// x * sigmoid(slope), without overflow.
RELAX_BLAS_INLINE Floats Gated(Floats x, Floats slope) {
  const Floats small = DecayingExp(-Abs(slope));
  return x * (slope < 0 ? small : Splat(1)) / (1 + small);
}

// The erf form of GELU. The polynomial fits the normal tail over its density.
RELAX_BLAS_INLINE Floats ErfGelu(Floats x) {
  const Floats u = 1 / (1 + 0.3f * Abs(x));
  const Floats series =
      Polynomial(u, {0.0036154869f, 0.0195963681f, -0.127109632f, 0.175508842f, -0.0348230489f,
                     0.121544339f, 0.101459116f, 0.120570272f, 0.119638294f});
  const Floats tail = series * u * DecayingExp(-0.5f * x * x);
  return x * (x < 0 ? tail : 1 - tail);
}

}  // namespace
}  // namespace relax_blas::simd
