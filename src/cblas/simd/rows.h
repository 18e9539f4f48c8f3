// Elementwise operators and reductions over a row of floats that is padded to whole vectors.
#pragma once

#include "cblas/simd/math.h"

namespace relax_blas::simd {
namespace {

// A bool is 0 or 1.
template <Op kOp>
RELAX_BLAS_INLINE Floats Elementwise(Floats x, Floats y) {
  const Floats zero{}, one = Splat(1);
#define RELAX_BLAS_IF(name) if constexpr (kOp == Op::name)
  RELAX_BLAS_IF(kMultiply || kOp == Op::kAnd) return x * y;
  RELAX_BLAS_IF(kDivide) return x / y;
  RELAX_BLAS_IF(kAdd) return x + y;
  RELAX_BLAS_IF(kSubtract) return x - y;
  RELAX_BLAS_IF(kMax || kOp == Op::kOr) return y != y ? y : AtLeast(x, y);
  RELAX_BLAS_IF(kMin) return y != y ? y : AtMost(x, y);
  RELAX_BLAS_IF(kAbs) return Abs(x);
  RELAX_BLAS_IF(kRound) return Round(x);
  RELAX_BLAS_IF(kExp) return Exp(x);
  RELAX_BLAS_IF(kLog) return Log(x);
  RELAX_BLAS_IF(kLog1p) return Log1p(x);
  RELAX_BLAS_IF(kTanh) return Tanh(x);
  RELAX_BLAS_IF(kErf) return Erf(x);
  RELAX_BLAS_IF(kSqrt) return Sqrt(x);
  RELAX_BLAS_IF(kRsqrt) return 1 / Sqrt(x);
  RELAX_BLAS_IF(kSigmoid) return Gated(one, x);
  RELAX_BLAS_IF(kLess) return x < y ? one : zero;
  RELAX_BLAS_IF(kEqual) return x == y ? one : zero;
  RELAX_BLAS_IF(kNot) return 1 - x;
  RELAX_BLAS_IF(kRelu) return AtLeast(x, zero);
  RELAX_BLAS_IF(kGelu) return ErfGelu(x);
  RELAX_BLAS_IF(kGeluTanh) return Gated(x, 1.59576912f * x * (1 + 0.044715f * x * x));
  RELAX_BLAS_IF(kSilu) return Gated(x, x);
#undef RELAX_BLAS_IF
}

// A polynomial is one long chain of multiply-adds, so several vectors take turns in the pipelines.
constexpr int kInterleaved = 4, kStride = kInterleaved * kLanes;

// A row that is read vector by vector, or one value that stands for every vector.
class RowOrValue {
 public:
  RowOrValue(const float* values, bool steps)
      : data_(steps ? values : spread_), mask_(-int64_t{steps}) {
    RELAX_BLAS_UNROLL for (int i = 0; i < kStride; i += kLanes) Write(spread_ + i, Splat(*values));
  }
  // The next `kStride` elements.
  RELAX_BLAS_INLINE const float* From(int64_t i) const { return data_ + (i & mask_); }
  RELAX_BLAS_INLINE Floats operator[](int64_t i) const { return Read(From(i)); }

 private:
  float spread_[kStride];
  const float* data_;
  int64_t mask_;
};

// Fetches the `kStride` elements from `i` on.
RELAX_BLAS_INLINE void Fetch(Upcoming row, int64_t i) {
  RELAX_BLAS_UNROLL for (int j = 0; j < kStride; j += kLineBytes / 4) {
    __builtin_prefetch(row.data + (i + j) * row.item_bytes, 0, 2);
  }
}

// GCC interleaves vectors only if it schedules before it allocates registers.
#define RELAX_BLAS_INTERLEAVES \
  [[gnu::noinline, gnu::optimize("schedule-insns", "no-schedule-insns2")]]

template <Op kOp>
RELAX_BLAS_INTERLEAVES void ApplyToRow(const float* x, int64_t count, const RowOrValue& y,
                                       float* result) {
  constexpr bool kIsLong = kOp >= Op::kGelu || kOp == Op::kSigmoid || kOp == Op::kTanh;
  constexpr bool kIsCommon = kOp == Op::kAdd || kOp == Op::kMultiply;
  int64_t i = 0;
  for (; (kIsLong || kIsCommon) && i + kStride <= count; i += kStride) {
    Floats values[kInterleaved];
    const float* other = y.From(i);
    RELAX_BLAS_UNROLL for (int j = 0; j < kInterleaved; ++j) {
      values[j] = Elementwise<kOp>(Read(x + i + j * kLanes), Read(other + j * kLanes));
    }
    RELAX_BLAS_UNROLL for (int j = 0; j < kInterleaved; ++j) {
      Write(result + i + j * kLanes, values[j]);
    }
  }
  for (; i < count; i += kLanes) Write(result + i, Elementwise<kOp>(Read(x + i), y[i]));
}

void Apply(Op op, const float* x, int64_t count, const float* y, bool y_step, float* result) {
  const RowOrValue other(y, y_step);
#define RELAX_BLAS_CASE(Type, ...) \
  case Op::k##Type:                \
    return ApplyToRow<Op::k##Type>(x, count, other, result);
  switch (op) {
    RELAX_BLAS_ELEMENTWISE(RELAX_BLAS_CASE)
    default:
      return;
  }
#undef RELAX_BLAS_CASE
}

void Select(float* x, int64_t count, const float* yes, bool yes_step, const float* no,
            bool no_step) {
  const RowOrValue if_true(yes, yes_step), if_false(no, no_step);
  for (int64_t i = 0; i < count; i += kLanes) {
    Write(x + i, Read(x + i) != 0 ? if_true[i] : if_false[i]);
  }
}

void Mask(float* x, int64_t count, const uint8_t* attended, float fill, bool adds) {
  for (int64_t i = 0; i < count; i += kLanes) {
    const Floats values = Read(x + i), filled = adds ? values + fill : Splat(fill);
    Write(x + i, ReadBytes<false>(attended + i) == 0 ? filled : values);
  }
}

// The vector at `i`, with `fill` in the lanes beyond the row's end.
RELAX_BLAS_INLINE Floats ReadWithin(const float* x, int64_t i, int64_t count, float fill) {
  const Floats values = Read(x + i);
  if (__builtin_expect(i + kLanes <= count, true)) return values;
  return LaneNumbers() < static_cast<int32_t>(count - i) ? values : Splat(fill);
}

// In double, in which no sum of squares of floats overflows. The compiler vectorizes it.
template <typename Term>
RELAX_BLAS_INLINE double MeanOf(const float* x, int64_t count, Term term) {
  constexpr int kSums = 2 * kLanes;
  double sums[kSums] = {}, total = 0;
  int64_t i = 0;
  for (; i + kSums <= count; i += kSums) {
#pragma GCC unroll 1
    for (int lane = 0; lane < kSums; ++lane) sums[lane] += term(x[i + lane]);
  }
  for (; i < count; ++i) total += term(x[i]);
  RELAX_BLAS_UNROLL for (int half = kSums / 2; half; half /= 2) {
    for (int lane = 0; lane < half; ++lane) sums[lane] += sums[lane + half];
  }
  return (total + sums[0]) / count;
}

// The sum of `term(vector)` over the row, where the lanes beyond it hold `fill`. Only short runs
// are summed in float. `meanwhile(i)` is called for each `kStride` elements.
template <typename Term, typename Meanwhile>
RELAX_BLAS_INLINE double SumOver(const float* x, int64_t count, float fill, Term term,
                                 Meanwhile meanwhile) {
  constexpr int64_t kRun = 32 * kStride;
  double total = 0;
  for (int64_t i = 0; i < count;) {
    Floats sums[kInterleaved] = {};
    const int64_t end = Least(count, i + kRun);
    for (; i + kStride <= end; i += kStride) {
      meanwhile(i);
      RELAX_BLAS_UNROLL for (int j = 0; j < kInterleaved; ++j) {
        sums[j] += term(Read(x + i + j * kLanes));
      }
    }
    for (; i < end; i += kLanes) sums[0] += term(ReadWithin(x, i, count, fill));
    total += Sum((sums[0] + sums[1]) + (sums[2] + sums[3]));
  }
  return total;
}

// Returns false, having changed nothing, where float would lose what double keeps.
bool NormalizeInFloat(const float* x, int64_t count, bool center, float epsilon,
                      const Affine& affine, float* result, const UpcomingRows& upcoming) {
  const auto [source, output] = upcoming;
  auto itself = [](Floats v) { return v; };
  const float mean = center ? SumOver(x, count, 0, itself, [](int64_t) {}) / count : 0;
  auto square = [=](Floats v) { return (v - mean) * (v - mean); };
  auto fetch = [row = output](int64_t i) RELAX_BLAS_INLINED { Fetch(row, i); };
  const float variance = SumOver(x, count, mean, square, fetch) / count;
  if (!(variance > 0x1p-60f && variance < 0x1p100f && mean * mean < variance)) return false;
  const float factor = 1 / __builtin_sqrtf(variance + epsilon);
  const RowOrValue weight(affine.weight, affine.weight_steps), bias(affine.bias, affine.bias_steps);
  auto write = [=](int64_t i, Floats w, Floats b) {
    Floats scaled = (Read(x + i) - mean) * factor * w;
    KeepInRegister(scaled);  // It is rounded before the sum, as the graph says.
    Write(result + i, scaled + b);
  };
  int64_t i = 0;
  for (; i + kStride <= count; i += kStride) {
    const float *w = weight.From(i), *b = bias.From(i);
    Fetch(source, i);
    RELAX_BLAS_UNROLL for (int j = 0; j < kStride; j += kLanes)
        write(i + j, Read(w + j), Read(b + j));
  }
  for (; i < count; i += kLanes) write(i, weight[i], bias[i]);
  return true;
}

void Normalize(const float* x, int64_t count, bool center, double epsilon, const Affine& affine,
               float* result, const UpcomingRows& upcoming) {
  if (NormalizeInFloat(x, count, center, epsilon, affine, result, upcoming)) return;
  const double mean = center ? MeanOf(x, count, [](double value) { return value; }) : 0;
  const double variance =
      MeanOf(x, count, [=](double value) { return (value - mean) * (value - mean); });
  const double factor = 1 / __builtin_sqrt(variance + epsilon);
  for (int64_t i = 0; i < count; ++i) result[i] = (x[i] - mean) * factor;
  Apply(Op::kMultiply, result, count, affine.weight, affine.weight_steps, result);
  Apply(Op::kAdd, result, count, affine.bias, affine.bias_steps, result);
}

float RowMax(const float* x, int64_t count) {
  Floats lanes = Splat(-kInfinity), other = lanes;
  int64_t i = 0;
  for (; i + 2 * kLanes <= count; i += 2 * kLanes) {
    lanes = AtLeast(lanes, Read(x + i)), other = AtLeast(other, Read(x + i + kLanes));
  }
  for (; i < count; i += kLanes) lanes = AtLeast(lanes, ReadWithin(x, i, count, -kInfinity));
  lanes = AtLeast(lanes, other);
  RELAX_BLAS_UNROLL for (int half = kLanes / 2; half; half /= 2) {
    lanes = AtLeast(lanes, Permute(lanes, LaneNumbers() ^ half));
  }
  return lanes[0];
}

RELAX_BLAS_INTERLEAVES double ExpAndSum(const float* x, int64_t count, float base, float* result,
                                        const UpcomingRows& upcoming) {
  const auto [source, output] = upcoming;
  // Only so many are summed in float.
  constexpr int64_t kRun = 32 * kLanes;
  double total = 0;
  for (int64_t first = 0; first < count; first += kRun) {
    Floats lanes{};
    int64_t i = first;
    const int64_t end = Least(count, first + kRun);
    for (; i + kStride <= end; i += kStride) {
      if (source.data) Fetch(source, i), Fetch(output, i);
      Floats values[kInterleaved];
      RELAX_BLAS_UNROLL for (int j = 0; j < kInterleaved; ++j) {
        values[j] = DecayingExp(Read(x + i + j * kLanes) - base);
      }
      RELAX_BLAS_UNROLL for (int j = 0; j < kInterleaved; ++j) {
        Write(result + i + j * kLanes, values[j]);
      }
      lanes += (values[0] + values[1]) + (values[2] + values[3]);
    }
    for (; i < end; i += kLanes) {
      const Floats values = DecayingExp(ReadWithin(x, i, count, -kInfinity) - base);
      Write(result + i, values);
      lanes += values;
    }
    total += Sum(lanes);
  }
  return total;
}

}  // namespace
}  // namespace relax_blas::simd
