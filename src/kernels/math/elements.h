// The element types that generated kernels read and write, as host and device code name them.
#pragma once

namespace relax_blas {

// Those from kE8M0 on are only for quantized operands and their parameters.
enum class Element { kF16, kBF16, kF32, kE4M3, kE5M2, kE8M0, kI8, kU8, kI32, kU4, kI4, kE2M1 };

constexpr bool IsNibble(Element element) { return element >= Element::kU4; }

constexpr int SizeOf(Element element) {
  return element == Element::kF32 || element == Element::kI32 ? 4
         : element <= Element::kBF16                          ? 2
                                                              : 1;
}

}  // namespace relax_blas
