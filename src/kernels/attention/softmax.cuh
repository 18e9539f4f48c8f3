// The online softmax, over tiles of scores in the layout of fragment.cuh.
//
// Each row keeps `row_max`, its largest score so far, and `row_sum`, the sum of its exponentials
// e^(score - row_max). When row_max grows, row_sum and the output's accumulators are rescaled to
// match. A row that is all -inf has a row_sum of zero, and a NaN or +inf makes it NaN.
//
// As in FlashAttention-4, row_max stays as it is until an exponential would pass 2^8. Most tiles
// then need no rescaling.
#pragma once

#include "kernels/attention/scores.cuh"

namespace relax_blas::attention {

// One row's state over some of its keys.
struct SoftmaxState {
  float row_max = -INFINITY, row_sum = 0;

  // Adds the state over other keys. Returns the rescaling of this one's accumulators and of its.
  __device__ float2 Merge(SoftmaxState other) {
    const float new_max = fmaxf(row_max, other.row_max), base = new_max == -INFINITY ? 0 : new_max;
    const float2 scales{Exp2((row_max - base) * kLog2E), Exp2((other.row_max - base) * kLog2E)};
    row_max = new_max, row_sum = row_sum * scales.x + other.row_sum * scales.y;
    return scales;
  }
};

// The factor that turns a finished row's accumulators into its output: 1 / row_sum, with the sink
// counted in. If it is zero, the caller must store zeros, since the accumulators may be NaN.
template <typename C>
__device__ float OutputScale(const Problem<C>& problem, int sequence, int head, int query,
                             SoftmaxState state) {
  float scale = 1;
  if constexpr (C::kHasSinks) {
    scale = state.Merge({ReadFloat(C::kSinks, problem.sinks.At(sequence, head, query)), 1}).x;
  }
  const bool is_zero = problem.keys == 0 ||
                       (C::kZeroRows != ZeroRows::kNone && state.row_sum == 0) ||
                       (C::kZeroRows == ZeroRows::kAnyNaN && isnan(state.row_sum));
  return is_zero ? 0 : state.row_sum == 0 ? NAN : __fdividef(scale, state.row_sum);
}

// A whole warp calls each method.
template <typename C>
class OnlineSoftmax {
 public:
  __device__ explicit OnlineSoftmax(float scale) : scale_(scale) {}

  template <int kCount>
  __device__ void UpdateMax(const float (&scores)[kCount]) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      float row_max = row_max_[r];
#pragma unroll
      for (int c = 0; c < kCount / 2; c += 2) {
        const float* pair = scores + fragment::Register(r, c);
        row_max = fmaxf(row_max, fmaxf(pair[0], pair[1]));
      }
      row_max = fmaxf(row_max, __shfl_xor_sync(kAllLanes, row_max, 1));
      row_max = fmaxf(row_max, __shfl_xor_sync(kAllLanes, row_max, 2));
      if ((row_max - row_max_[r]) * ScaleLog2() <= 8) row_max = row_max_[r];
      const float previous = row_max_[r];
      row_max_[r] = row_max;
      rescale_[r] = Exp2(C::kScaleInSoftmax ? __fmul_rn(previous, ScaleLog2()) - Offset(r)
                                            : (previous - Base(r)) * ScaleLog2());
    }
  }

  // Whether the last `UpdateMax` calls for a `Rescale`, in this thread's rows.
  __device__ bool HasGrown() const { return rescale_[0] != 1 || rescale_[1] != 1; }

  // After `UpdateMax`, replaces the tile's scores with e^(score - row_max).
  template <int kCount>
  __device__ void Exponentiate(float (&scores)[kCount]) {
    row_sum_[0] *= rescale_[0], row_sum_[1] *= rescale_[1];
#pragma unroll
    for (int i = 0; i < kCount; i += 2) {
      const int r = fragment::RowOfRegister(i);
#pragma unroll
      for (int j = i; j < i + 2; ++j) {
        // Scaling before subtracting makes the exponent one FMA. It would overflow on a score near
        // the lowest float, so it is only for kernels without biases or fills.
        scores[j] = Exp2(C::kScaleInSoftmax ? fmaf(scores[j], ScaleLog2(), -Offset(r))
                                            : (scores[j] - Base(r)) * ScaleLog2());
      }
      row_sum_[r] += scores[i] + scores[i + 1];
    }
  }

  // Brings the output's accumulators from the previous row_max to that of the last `UpdateMax`.
  template <int kCount>
  __device__ void Rescale(float (&acc_o)[kCount]) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) acc_o[i] *= rescale_[fragment::RowOfRegister(i)];
  }

  __device__ SoftmaxState Finalize(int r) const {
    float row_sum = row_sum_[r] + __shfl_xor_sync(kAllLanes, row_sum_[r], 1);
    row_sum += __shfl_xor_sync(kAllLanes, row_sum, 2);
    return {C::kScaleInSoftmax ? row_max_[r] * scale_ : row_max_[r], row_sum};
  }

 private:
  __device__ float ScaleLog2() const { return C::kScaleInSoftmax ? scale_ * kLog2E : kLog2E; }
  __device__ float Base(int r) const { return row_max_[r] == -INFINITY ? 0 : row_max_[r]; }
  __device__ float Offset(int r) const { return __fmul_rn(Base(r), ScaleLog2()); }

  const float scale_;
  // `row_sum_` covers only this thread's columns, until `Finalize` adds up the quad's.
  float row_max_[2] = {-INFINITY, -INFINITY}, row_sum_[2] = {0, 0}, rescale_[2];
};

}  // namespace relax_blas::attention
