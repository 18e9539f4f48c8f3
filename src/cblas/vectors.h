// Loops over a row of numbers, in forms that the compiler vectorizes.
#pragma once

#include "cblas/float_math.h"
#include "core/operators.h"

namespace relax_blas {

// A bool is 0 or 1.
template <typename T>
inline T ApplyInVectors(Op op, T x, T y) {
  if constexpr (std::is_same_v<T, float>) {
    if (op == Op::kSilu) return Gated(x, x);
    if (op == Op::kGeluTanh) return Gated(x, 1.59576912f * x * (1 + 0.044715f * x * x));
    if (op == Op::kGelu) return FittedGelu(x);
    if (op == Op::kExp) return FittedExp(x);
    if (op == Op::kLog) return FittedLog(x);
    if (op == Op::kLog1p) return FittedLog1p(x);
    if (op == Op::kTanh) return FittedTanh(x);
    if (op == Op::kErf) return FittedErf(x);
    if (op == Op::kSigmoid) return Gated(1, x);
  } else {
    if (op == Op::kExp) return std::exp(x);
    if (op == Op::kLog) return std::log(x);
    if (op == Op::kLog1p) return std::log1p(x);
    if (op == Op::kTanh) return std::tanh(x);
    if (op == Op::kErf) return std::erf(x);
    if (op == Op::kSigmoid) return 1 / (1 + std::exp(-x));
  }
  if (op == Op::kAbs) return std::fabs(x);
  if (op == Op::kSqrt) return std::sqrt(x);
  if (op == Op::kRsqrt) return 1 / std::sqrt(x);
  if (op == Op::kLess) return x < y ? T(1) : T(0);
  if (op == Op::kEqual) return x == y ? T(1) : T(0);
  if (op == Op::kAnd) return x * y;
  if (op == Op::kOr) return x < y ? y : x;
  if (op == Op::kNot) return 1 - x;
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

// Replaces each bool in `x` by `yes` or `no`. A step is 1, or 0 for one value in all columns.
template <typename T>
RELAX_BLAS_FOR_EACH_CPU void SelectInRow(T* x, int64_t count, const T* yes, bool yes_step,
                                         const T* no, bool no_step) {
  auto select = [=](auto if_true, auto if_false) {
    for (int64_t i = 0; i < count; ++i) {
      const T a = if_true(i), b = if_false(i);
      x[i] = x[i] != 0 ? a : b;
    }
  };
  auto with = [](const T* values, bool step, auto then) {
    step ? then([=](int64_t i) { return values[i]; }) : then([v = *values](int64_t) { return v; });
  };
  with(yes, yes_step, [=](auto a) { with(no, no_step, [=](auto b) { select(a, b); }); });
}

// Rounds `x` to f16 or bf16, and leaves it as T.
template <typename T>
void RoundRow(DType dtype, T* x, int64_t count) {
  constexpr int64_t kChunk = 1024;
  uint16_t halves[kChunk];
  for (int64_t i = 0; i < count; i += kChunk) {
    Store(dtype, halves, 0, std::min(kChunk, count - i), x + i);
    Load(dtype, halves, 0, 1, std::min(kChunk, count - i), x + i);
  }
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
