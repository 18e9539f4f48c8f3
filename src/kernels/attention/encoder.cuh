// Turns attention's float32 results into the bits of its output, if that has 16 or 8 bits.
//
// For 8 bits, `C::Quantize` computes the codes from a result and the problem's `scalars`.
#pragma once

#include "kernels/attention/bias.cuh"

namespace relax_blas::attention {

template <typename C>
class Encoder {
 public:
  static constexpr bool kQuantizes = SizeOf(C::kOutput) == 1;
  // Four adjacent columns.
  using Vector = std::conditional_t<kQuantizes, uint32_t, uint2>;

  __device__ explicit Encoder(const Problem<C>& problem) {
#pragma unroll
    for (int i = 0; i < C::kScalars; ++i) {
      const Scalar& x = problem.scalars[i];
      scalars_[i] = x.tensor.data ? ReadFloat(C::ScalarElement(i), x.tensor.data) : x.constant;
    }
  }

  // Two adjacent columns, in the low bits.
  __device__ uint32_t Pair(float first, float second) const {
    if constexpr (kQuantizes) {
      first = C::Quantize(first, scalars_), second = C::Quantize(second, scalars_);
    }
    return Pack<C::kOutput>(first, second);
  }

  __device__ static Vector Join(uint32_t first_pair, uint32_t second_pair) {
    if constexpr (kQuantizes) {
      return first_pair | second_pair << 16;
    } else {
      return {first_pair, second_pair};
    }
  }

  // With a zero point, these bits are not zero.
  __device__ Vector Zeros() const { return Join(Pair(0, 0), Pair(0, 0)); }

 private:
  float scalars_[C::kScalars + !C::kScalars];
};

}  // namespace relax_blas::attention
