// Functions of a float without calls or branches, which the compiler can vectorize, unlike C's.
//
// Each is within 5 ulps, and treats NaN and infinities as C does.
#pragma once

#include "cblas/convert.h"

namespace relax_blas {

// The terms run from the highest power down.
inline float Polynomial(float x, std::initializer_list<float> terms) {
  float sum = *terms.begin();
#pragma GCC unroll 16
  for (const float* term = terms.begin() + 1; term != terms.end(); ++term) sum = sum * x + *term;
  return sum;
}

// The first part of log(2) has so few bits that its product with any exponent is exact.
constexpr float kLog2High = 0.693145752f, kLog2Low = 1.42860677e-6f;

// e^x within 2 ulps, for x <= 88. It flushes denormals.
inline float DecayingExp(float x) {
  constexpr float kRounder = 12582912;
  const float shifted = x * 1.44269504f + kRounder, whole = shifted - kRounder;
  const float rest = x - whole * kLog2High - whole * kLog2Low;
  const float series =
      Polynomial(rest, {1.f / 5040, 1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f});
  const float power = BitCast<float>((BitCast<uint32_t>(shifted) + 127) << 23);
  return BitCast<float>(BitCast<uint32_t>(series * power) & -uint32_t{!(x < -87)});
}

// Squaring reaches the denormals and infinity.
inline float FittedExp(float x) {
  const float root = DecayingExp(x > 100 ? 50 : 0.5f * x);
  return root * root;
}

// x is 2^n m with m near 1, and log(m) is 2 atanh((m - 1) / (m + 1)).
inline float FittedLog(float x) {
  constexpr uint32_t kRootOfHalf = 0x3f3504f3;
  const bool is_denormal = x < std::numeric_limits<float>::min();
  const uint32_t bits = BitCast<uint32_t>(x * (is_denormal ? 0x1p23f : 1)) - kRootOfHalf;
  const float n = float(BitCast<int32_t>(bits) >> 23) - (is_denormal ? 23.f : 0.f);
  const float m = BitCast<float>((bits & 0x7fffff) + kRootOfHalf), s = (m - 1) / (m + 1);
  const float near = s * Polynomial(s * s, {2.f / 9, 2.f / 7, 2.f / 5, 2.f / 3, 2.f});
  const float result = x < INFINITY ? n * kLog2High + (n * kLog2Low + near) : x;
  return x > 0 ? result : x == 0 ? -INFINITY : NAN;
}

// The quotient corrects for the rounding of 1 + x.
inline float FittedLog1p(float x) {
  const float sum = 1 + x, corrected = FittedLog(sum) * (x / (sum - 1));
  return (sum == 1) | (x == INFINITY) ? x : corrected;
}

inline float FittedTanh(float x) {
  const float size = std::fabs(x), small = DecayingExp(-2 * size);
  const float near = size * Polynomial(x * x, {-1382.f / 155925, 62.f / 2835, -17.f / 315, 2.f / 15,
                                               -1.f / 3, 1.f});
  const float far = (1 - small) / (1 + small);
  return std::copysign(size < 0.4f ? near : far, x);
}

// The fits of relax_blas/tir/cpu_math.py: of erf(x) / x - 1 up to 1, and of log(erfc(x)) beyond.
inline float FittedErf(float x) {
  const float size = std::fabs(x) > 4 ? 4 : std::fabs(x);
  const float near = Polynomial(size * size, {-0.00056312163f, 0.004917484f, -0.026711227f,
                                              0.11280175f, -0.37612325f, 0.12837912f});
  const float tail = DecayingExp(Polynomial(size - 1, {-0.001162989f, 0.009063397f, -0.041062683f,
                                                       -0.84321296f, -2.6389604f, -1.8496056f}));
  return std::copysign(size < 1 ? near * size + size : 1 - tail, x);
}

// x * sigmoid(slope), without overflow.
inline float Gated(float x, float slope) {
  const float small = DecayingExp(-std::fabs(slope));
  return x * (slope < 0 ? small : 1) / (1 + small);
}

// The erf form of GELU. The polynomial fits the normal tail over its density.
inline float FittedGelu(float x) {
  const float u = 1 / (1 + 0.3f * std::fabs(x));
  const float series =
      Polynomial(u, {0.0036154869f, 0.0195963681f, -0.127109632f, 0.175508842f, -0.0348230489f,
                     0.121544339f, 0.101459116f, 0.120570272f, 0.119638294f});
  const float tail = series * u * DecayingExp(-0.5f * x * x);
  return x * (x < 0 ? tail : 1 - tail);
}

}  // namespace relax_blas
