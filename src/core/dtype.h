// Element types, shared by host and device code.
#pragma once

namespace relax_blas {

enum class DType : int {
  kFloat16,
  kBFloat16,
  kFloat32,
  kFloat64,
  kInt8,
  kInt32,
  kE4M3,
  kE5M2,
  kE4M3Fnuz,
  kE5M2Fnuz,
  kE8M0,
  kInt64,
  kBool,
  kUInt8,
  // Two of these share a byte, the first in its low half.
  kUInt4,
  kInt4,
  kE2M1,
};

constexpr bool IsNibble(DType dtype) { return dtype >= DType::kUInt4; }
constexpr bool IsByte(DType dtype) { return dtype == DType::kInt8 || dtype == DType::kUInt8; }

constexpr int ItemSize(DType dtype) {
  switch (dtype) {
    case DType::kFloat16:
    case DType::kBFloat16:
      return 2;
    case DType::kFloat32:
    case DType::kInt32:
      return 4;
    case DType::kFloat64:
    case DType::kInt64:
      return 8;
    default:
      return 1;
  }
}

// The count of 4-bit elements must be even.
constexpr long long ByteCount(DType dtype, long long elements) {
  return IsNibble(dtype) ? elements / 2 : elements * ItemSize(dtype);
}

}  // namespace relax_blas
