// Loops over a row of numbers, in forms that the compiler vectorizes.
#pragma once

#include "cblas/convert.h"
#include "core/operators.h"

namespace relax_blas {

// e^x within 2 ulps, for x <= 0. The compiler cannot vectorize std::exp.
inline float DecayingExp(float x) {
  constexpr float kRounder = 12582912, kLog2High = 0.693145752f, kLog2Low = 1.42860677e-6f;
  const float shifted = x * 1.44269504f + kRounder, whole = shifted - kRounder;
  const float rest = x - whole * kLog2High - whole * kLog2Low;
  float series = 1.f / 5040;
  for (float term : {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f}) {
    series = series * rest + term;
  }
  const float power = BitCast<float>((BitCast<uint32_t>(shifted) + 127) << 23);
  return BitCast<float>(BitCast<uint32_t>(series * power) & -uint32_t{!(x < -87)});
}

// x * sigmoid(slope), without overflow.
inline float Gated(float x, float slope) {
  const float small = DecayingExp(-std::fabs(slope));
  return x * (slope < 0 ? small : 1) / (1 + small);
}

// The erf form of GELU. The polynomial fits the normal tail over its density, within 5 ulps.
inline float FittedGelu(float x) {
  const float u = 1 / (1 + 0.3f * std::fabs(x));
  float series = 0;
  for (float term : {0.0036154869f, 0.0195963681f, -0.127109632f, 0.175508842f, -0.0348230489f,
                     0.121544339f, 0.101459116f, 0.120570272f, 0.119638294f}) {
    series = series * u + term;
  }
  const float tail = series * u * DecayingExp(-0.5f * x * x);
  return x * (x < 0 ? tail : 1 - tail);
}

template <typename T>
inline T ApplyInVectors(Op op, T x, T y) {
  if constexpr (std::is_same_v<T, float>) {
    if (op == Op::kSilu) return Gated(x, x);
    if (op == Op::kGeluTanh) return Gated(x, 1.59576912f * x * (1 + 0.044715f * x * x));
    if (op == Op::kGelu) return FittedGelu(x);
  }
  return ApplyElementwise(op, x, y);
}

// Applies an elementwise operator to `x`. The second argument is `y`, or `scalar` if `y` is null.
template <typename T>
RELAX_BLAS_FOR_EACH_CPU void ApplyToRow(Op op, T* x, int64_t count, const T* y, T scalar) {
  auto apply = [=](auto known) {
    if (y) {
      for (int64_t i = 0; i < count; ++i) x[i] = ApplyInVectors(known.value, x[i], y[i]);
    } else {
      for (int64_t i = 0; i < count; ++i) x[i] = ApplyInVectors(known.value, x[i], scalar);
    }
  };
#define RELAX_BLAS_CASE(Type, ...) \
  case Op::k##Type:                \
    return apply(std::integral_constant<Op, Op::k##Type>());
  switch (op) {
    RELAX_BLAS_ELEMENTWISE(RELAX_BLAS_CASE)
    default:
      return;
  }
#undef RELAX_BLAS_CASE
}

// Folds `term(value)` in lanes, since the compiler may not reorder a sum of floats.
template <typename T, typename Combine, typename Term>
inline T Fold(const float* values, int64_t count, T start, Combine combine, Term term) {
  constexpr int kLanes = 32;
  T lanes[kLanes];
  std::fill_n(lanes, kLanes, start);
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) {
#pragma GCC unroll 1
    for (int lane = 0; lane < kLanes; ++lane) {
      lanes[lane] = combine(lanes[lane], term(values[i + lane]));
    }
  }
  for (; i < count; ++i) start = combine(start, term(values[i]));
  for (int half = kLanes / 2; half; half /= 2) {
    for (int lane = 0; lane < half; ++lane) lanes[lane] = combine(lanes[lane], lanes[lane + half]);
  }
  return combine(start, lanes[0]);
}

// The maximum, ignoring NaN.
inline float MaxOf(const float* values, int64_t count, float start) {
  const auto larger = [](float a, float b) { return a < b ? b : a; };
  return Fold(values, count, start, larger, [](float value) { return value; });
}

}  // namespace relax_blas
