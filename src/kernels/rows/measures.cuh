// What a reduction learns of a row, and how it then changes each element.
//
// A measure starts as zeros, or as that of a part of the row. `Add` takes a thread's share of a
// tile. After `Join`, which every thread of the block must call once, each has its team's measure.
// `Finish` then prepares `Apply`.
#pragma once

#include "kernels/math/fast.cuh"
#include "kernels/rows/layout.h"

namespace relax_blas::rows {

template <int kChunks, int kWidth>
struct Share {
  float x[kChunks][kWidth];
  bool valid[kChunks];

  // Folds `term` of the valid elements with `join`, for which `neutral` changes nothing.
  template <typename Join, typename Term>
  __device__ __forceinline__ float Fold(float neutral, Join join, Term term) const {
    float total = neutral;
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      float chunk = term(x[i][0]);
#pragma unroll
      for (int j = 1; j < kWidth; ++j) chunk = join(chunk, term(x[i][j]));
      if (valid[i]) total = join(total, chunk);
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

  // Each `kRound` has its own shared memory, so that one barrier is enough for it.
  template <int kRound, int kCount, typename Join>
  __device__ __forceinline__ void Reduce(float (&values)[kCount], Join join) const {
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      if (distance >= size) return;
#pragma unroll
      for (float& value : values) value = join(value, __shfl_xor_sync(~0u, value, distance));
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
      for (int i = 0; i < kCount; ++i) values[i] = join(values[i], warps[first + warp][i]);
    }
  }

  template <int kRound, int kCount>
  __device__ __forceinline__ void Sum(float (&values)[kCount]) const {
    Reduce<kRound>(values, [](float a, float b) { return a + b; });
  }
};

template <Reduction kReduction>
struct Measure;

template <>
struct Measure<Reduction::kNone> {
  template <typename Share>
  __device__ void Add(const Share&) {}
  __device__ void Join(const Team&) {}
  __device__ void Finish(float, float) {}
  __device__ float Apply(float x) const { return x; }
};

template <>
struct Measure<Reduction::kRmsNorm> {
  float value = 0;  // The sum of squares, and once finished the factor.

  template <typename Share>
  __device__ void Add(const Share& share) {
    value += share.Sum([](float x) { return x * x; });
  }

  __device__ void Join(const Team& team) {
    float total[] = {value};
    team.Sum<0>(total);
    value = total[0];
  }

  __device__ void Finish(float inverse_length, float epsilon) {
    value = rsqrtf(value * inverse_length + epsilon);
  }

  __device__ float Apply(float x) const { return x * value; }
};

// Sums are taken about a pivot near the mean. The mean is pivot + sum / count, which is never
// formed: as one float32 it would be too coarse for a row whose spread is far below its mean.
template <>
struct Measure<Reduction::kLayerNorm> {
  float count = 0, pivot = 0, sum = 0, squares = 0;

  template <typename Share>
  __device__ void Add(const Share& share) {
    const float added = share.Sum([](float) { return 1.f; });
    if (count == 0) pivot = __fdividef(share.Sum([](float x) { return x; }), fmaxf(added, 1));
    count += added;
    sum += share.Sum([&](float x) { return x - pivot; });
    squares += share.Sum([&](float x) { return (x - pivot) * (x - pivot); });
  }

  __device__ void Merge(const Measure& other) {
    if (count == 0) pivot = other.pivot;
    const float shift = other.pivot - pivot;
    count += other.count;
    sum += other.sum + other.count * shift;
    squares += other.squares + shift * (2 * other.sum + other.count * shift);
  }

  __device__ void Join(const Team& team) {
    float totals[] = {count, count * pivot + sum};
    team.Sum<0>(totals);
    const float common = __fdividef(totals[1], totals[0]), shift = pivot - common;
    float moved[] = {sum + count * shift, squares + shift * (2 * sum + count * shift)};
    team.Sum<1>(moved);
    *this = {totals[0], common, moved[0], moved[1]};
  }

  // For a row of one tile, where it is cheaper to agree on the pivot first.
  template <typename Share>
  __device__ void AddAndJoin(const Share& share, const Team& team, float inverse_length) {
    float total[] = {share.Sum([](float x) { return x; })};
    team.Sum<0>(total);
    pivot = total[0] * inverse_length;
    float moments[] = {share.Sum([&](float x) { return x - pivot; }),
                       share.Sum([&](float x) { return (x - pivot) * (x - pivot); })};
    team.Sum<1>(moments);
    sum = moments[0], squares = moments[1];
  }

  // Leaves the factor in `squares`, and the addend in `sum`.
  __device__ void Finish(float inverse_length, float epsilon) {
    const float rest = sum * inverse_length;
    squares = rsqrtf(Max(squares * inverse_length - rest * rest, 0) + epsilon);
    sum = -rest * squares;
  }

  __device__ float Apply(float x) const { return (x - pivot) * squares + sum; }
};

template <>
struct Measure<Reduction::kSoftmax> {
  float top = -INFINITY, sum = 0;  // The sum is that of exp(x - top).

  static __device__ float Exp(float x) { return Exp2(x * 1.44269504f); }

  // Returns what to subtract from an element: a share may be -inf throughout where its row is not.
  __device__ float Raise(float higher) {
    const float origin = higher == -INFINITY ? 0 : higher;
    sum *= Exp(top - origin);
    top = higher;
    return origin;
  }

  template <typename Share>
  __device__ void Add(const Share& share) {
    const float origin = Raise(
        share.Fold(top, [](float a, float b) { return Max(a, b); }, [](float x) { return x; }));
    sum += share.Sum([&](float x) { return Exp(x - origin); });
  }

  __device__ void Join(const Team& team) {
    float highest[] = {top};
    team.Reduce<0>(highest, [](float a, float b) { return Max(a, b); });
    Raise(highest[0]);
    float total[] = {sum};
    team.Sum<1>(total);
    sum = total[0];
  }

  __device__ void Finish(float, float) { sum = __fdividef(1, sum); }
  __device__ float Apply(float x) const { return Exp(x - top) * sum; }
};

template <>
struct Measure<Reduction::kSafeSoftmax> : Measure<Reduction::kSoftmax> {
  __device__ void Finish(float, float) {
    if (top == -INFINITY) top = 0, sum = 1;
    sum = __fdividef(1, sum);
  }
};

}  // namespace relax_blas::rows
