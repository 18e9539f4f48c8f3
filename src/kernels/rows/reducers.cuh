// The statistics that a norm or a softmax gathers from a row, and how it applies them.
//
//   Accumulate   Adds a thread's fragment of one tile.
//   AllReduce    Gives each thread the statistics of its team. The whole CTA must call it, once.
//   Finalize     Turns the statistics into the coefficients for `Apply`.
//   Apply        Normalizes one element.
#pragma once

#include "kernels/math/fast.cuh"
#include "kernels/rows/layout.h"

namespace relax_blas::rows {

// A thread's elements of a tile. A chunk past the row's end is not `valid`.
template <int kChunks, int kWidth>
struct Fragment {
  float x[kChunks][kWidth];
  bool valid[kChunks];

  // Reduces `term(x)` over the valid elements.
  template <typename Combine, typename Term>
  __device__ __forceinline__ float Fold(float identity, Combine combine, Term term) const {
    float total = identity;
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      float chunk = term(x[i][0]);
#pragma unroll
      for (int j = 1; j < kWidth; ++j) chunk = combine(chunk, term(x[i][j]));
      if (valid[i]) total = combine(total, chunk);
    }
    return total;
  }

  template <typename Term>
  __device__ __forceinline__ float Sum(Term term) const {
    return Fold(0, [](float a, float b) { return a + b; }, term);
  }
};

struct Team {
  unsigned size, index;  // `index` counts the teams of a block.

  // An all-reduce. Each `kRound` has its own shared memory, so that it needs only one barrier.
  template <int kRound, int kCount, typename Combine>
  __device__ __forceinline__ void Reduce(float (&values)[kCount], Combine combine) const {
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      if (distance >= size) return;
#pragma unroll
      for (float& value : values) value = combine(value, __shfl_xor_sync(~0u, value, distance));
    }
    if (size == 32) return;
    __shared__ float warps[kMaxThreads / 32][kCount];
    if (threadIdx.x % 32 == 0) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) warps[threadIdx.x / 32][i] = values[i];
    }
    __syncthreads();
    const unsigned count = size / 32, first = index * count;
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = warps[first][i];
#pragma unroll 4
    for (unsigned warp = 1; warp < count; ++warp) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) values[i] = combine(values[i], warps[first + warp][i]);
    }
  }

  template <int kRound, int kCount>
  __device__ __forceinline__ void Sum(float (&values)[kCount]) const {
    Reduce<kRound>(values, [](float a, float b) { return a + b; });
  }
};

template <Reduction kReduction>
struct Reducer;

template <>
struct Reducer<Reduction::kNone> {
  template <typename Fragment>
  __device__ void Accumulate(const Fragment&) {}
  __device__ void AllReduce(const Team&) {}
  __device__ void Finalize(float, float) {}
  __device__ float Apply(float x) const { return x; }
};

template <>
struct Reducer<Reduction::kRmsNorm> {
  float value = 0;  // The sum of squares, and after `Finalize` the reciprocal RMS.

  template <typename Fragment>
  __device__ void Accumulate(const Fragment& fragment) {
    value += fragment.Sum([](float x) { return x * x; });
  }

  __device__ void AllReduce(const Team& team) {
    float total[] = {value};
    team.Sum<0>(total);
    value = total[0];
  }

  __device__ void Finalize(float inverse_length, float epsilon) {
    value = rsqrtf(value * inverse_length + epsilon);
  }

  __device__ float Apply(float x) const { return x * value; }
};

// Leaves the elements as they are, for a quantization. NaN counts as the largest magnitude.
template <>
struct Reducer<Reduction::kAbsMax> {
  float amax = 0;

  template <typename Fragment>
  __device__ void Accumulate(const Fragment& fragment) {
    amax = fragment.Fold(
        amax, [](float a, float b) { return Max(a, b); }, [](float x) { return fabsf(x); });
  }

  __device__ void AllReduce(const Team& team) {
    float maxima[] = {amax};
    team.Reduce<2>(maxima, [](float a, float b) { return Max(a, b); });
    amax = maxima[0];
  }

  __device__ void Finalize(float, float) {}
  __device__ float Apply(float x) const { return x; }
};

// Shifted moments: sums are taken about a pivot near the mean. The mean is pivot + sum / count,
// which is never formed: as one float32 it would be too coarse for a row whose spread is far below
// its mean.
template <>
struct Reducer<Reduction::kLayerNorm> {
  float count = 0, pivot = 0, sum = 0, squares = 0;

  template <typename Fragment>
  __device__ void Accumulate(const Fragment& fragment) {
    const float added = fragment.Sum([](float) { return 1.f; });
    if (count == 0) pivot = __fdividef(fragment.Sum([](float x) { return x; }), fmaxf(added, 1));
    count += added;
    sum += fragment.Sum([&](float x) { return x - pivot; });
    squares += fragment.Sum([&](float x) { return (x - pivot) * (x - pivot); });
  }

  __device__ void Merge(const Reducer& other) {
    if (count == 0) pivot = other.pivot;
    const float shift = other.pivot - pivot;
    count += other.count;
    sum += other.sum + other.count * shift;
    squares += other.squares + shift * (2 * other.sum + other.count * shift);
  }

  __device__ void AllReduce(const Team& team) {
    float totals[] = {count, count * pivot + sum};
    team.Sum<0>(totals);
    const float common = __fdividef(totals[1], totals[0]), shift = pivot - common;
    float moved[] = {sum + count * shift, squares + shift * (2 * sum + count * shift)};
    team.Sum<1>(moved);
    *this = {totals[0], common, moved[0], moved[1]};
  }

  // Replaces `Accumulate` and `AllReduce` for a row of one tile, where the mean can be the pivot.
  template <typename Fragment>
  __device__ void TwoPass(const Fragment& fragment, const Team& team, float inverse_length) {
    float total[] = {fragment.Sum([](float x) { return x; })};
    team.Sum<0>(total);
    pivot = total[0] * inverse_length;
    float moments[] = {fragment.Sum([&](float x) { return x - pivot; }),
                       fragment.Sum([&](float x) { return (x - pivot) * (x - pivot); })};
    team.Sum<1>(moments);
    sum = moments[0], squares = moments[1];
  }

  // Leaves the reciprocal standard deviation in `squares`, and the remaining shift in `sum`.
  __device__ void Finalize(float inverse_length, float epsilon) {
    const float rest = sum * inverse_length;
    squares = rsqrtf(Max(squares * inverse_length - rest * rest, 0) + epsilon);
    sum = -rest * squares;
  }

  __device__ float Apply(float x) const { return (x - pivot) * squares + sum; }
};

// An online softmax.
template <>
struct Reducer<Reduction::kSoftmax> {
  float row_max = -INFINITY, row_sum = 0;  // The sum is of exp(x - row_max).

  static __device__ float Exp(float x) { return Exp2(x * 1.44269504f); }

  // Returns what to subtract from each element. That is never -inf, since a fragment may be all
  // -inf where its row is not.
  __device__ float Rescale(float new_max) {
    const float base = new_max == -INFINITY ? 0 : new_max;
    row_sum *= Exp(row_max - base);
    row_max = new_max;
    return base;
  }

  template <typename Fragment>
  __device__ void Accumulate(const Fragment& fragment) {
    const float base = Rescale(fragment.Fold(
        row_max, [](float a, float b) { return Max(a, b); }, [](float x) { return x; }));
    row_sum += fragment.Sum([&](float x) { return Exp(x - base); });
  }

  __device__ void AllReduce(const Team& team) {
    float maxima[] = {row_max};
    team.Reduce<0>(maxima, [](float a, float b) { return Max(a, b); });
    Rescale(maxima[0]);
    float total[] = {row_sum};
    team.Sum<1>(total);
    row_sum = total[0];
  }

  __device__ void Finalize(float, float) { row_sum = __fdividef(1, row_sum); }
  __device__ float Apply(float x) const { return Exp(x - row_max) * row_sum; }
};

// Gives zeros for a row that is all -inf.
template <>
struct Reducer<Reduction::kSafeSoftmax> : Reducer<Reduction::kSoftmax> {
  __device__ void Finalize(float, float) {
    if (row_max == -INFINITY) row_max = 0, row_sum = 1;
    row_sum = __fdividef(1, row_sum);
  }
};

}  // namespace relax_blas::rows
