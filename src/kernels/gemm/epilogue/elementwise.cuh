// What every epilogue does to one element: fetch its inputs, apply the generated arithmetic, store.
//
// An element is computed in float32, and rounded once. The accumulators of int8 operands arrive as
// the bits of an int32 in each float.
#pragma once

#include <type_traits>

#include "kernels/gemm/problem.h"
#include "kernels/math/activations.h"
#include "kernels/math/conversions.cuh"

namespace relax_blas::gemm {

// Returns raw bits, so that the load need not be waited for until `Decode` reads them.
__device__ inline uint32_t Fetch(Element element, const Operand& operand, int batch, int row,
                                 int column) {
  const int64_t offset = Offset(operand, batch, row, column);
  if (SizeOf(element) == 4) return static_cast<const uint32_t*>(operand.data)[offset];
  return static_cast<const uint16_t*>(operand.data)[offset];
}

// `C::Apply` on the inputs' raw `bits`. `gate` is read only for a gated pair.
template <typename C>
__device__ float ApplyToBits(float gate, float x, const uint32_t* bits) {
  float inputs[C::kInputs + 1];
#pragma unroll
  for (int i = 0; i < C::kInputs; ++i) inputs[i] = Decode(C::GetInput(i).element, bits[i]);
  return C::Apply(gate, x, inputs);
}

template <Element kElement>
__device__ void StorePair(void* output, int64_t offset, float2 pair) {
  void* data = static_cast<char*>(output) + offset * SizeOf(kElement);
  if constexpr (kElement == Element::kF32) {
    *static_cast<float2*>(data) = pair;
  } else if constexpr (SizeOf(kElement) == 2) {
    *static_cast<uint32_t*>(data) = Pack<kElement>(pair.x, pair.y);
  } else {
    *static_cast<uint16_t*>(data) = Pack<kElement>(pair.x, pair.y);
  }
}

template <Element kElement>
__device__ void StoreOne(void* output, int64_t offset, float x) {
  if constexpr (kElement == Element::kF32) {
    static_cast<float*>(output)[offset] = x;
  } else {
    using Bits = std::conditional_t<SizeOf(kElement) == 2, uint16_t, uint8_t>;
    static_cast<Bits*>(output)[offset] = Pack<kElement>(x, 0);
  }
}

}  // namespace relax_blas::gemm
