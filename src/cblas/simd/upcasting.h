// Upcasts bytes to int16. The even bytes of a word go to one word and the odd bytes to the next, as
// that needs only shifts. Both operands of a product are in that order, so their codes pair up.
#pragma once

#include "cblas/simd/vector.h"

namespace relax_blas::simd {
namespace {

using UnsignedShorts = VectorOf<uint16_t, 2 * kLanes>::Type;

// The even and the odd bytes of `codes`, less `zero`.
RELAX_BLAS_INLINE void Upcast(Words codes, bool is_unsigned, Shorts zero, Shorts (&halves)[2]) {
  const UnsignedShorts pairs = UnsignedShorts(is_unsigned ? codes : codes ^ 0x80808080u);
  const Shorts offset = is_unsigned ? zero : zero + 128;
  halves[0] = Shorts(pairs & 255) - offset, halves[1] = Shorts(pairs >> 8) - offset;
}

// Each lane's zero point, in both of its halves.
RELAX_BLAS_INLINE Shorts ReadZeros(const int32_t* zeros) {
  const Words zero = Read<Words>(zeros) & 0xffffu;
  return Shorts(zero | zero << 16);
}

}  // namespace
}  // namespace relax_blas::simd
