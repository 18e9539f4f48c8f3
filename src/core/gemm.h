// The runtime's copy of relax_blas/descriptions/gemm.py, which documents each field. Only the
// backends that interpret a GEMM read it.
#pragma once

#include "core/expression.h"

namespace relax_blas {

struct BlockScale {
  Operand operand;
  int64_t rows, columns;
  bool swizzled;
};

struct Matrix {
  Operand operand;
  std::optional<BlockScale> scale, zero, shift;
  double origin;

  bool k_major() const {
    return operand.column_stride().factor == 1 && operand.column_stride().symbols.empty();
  }
};

struct Product {
  Matrix b;
  Size n;
  Expression epilogue;
  std::optional<Operand> output;
};

struct Routing {
  Operand routes;
  int64_t repeats;
};

struct Gemm {
  std::vector<Size> batch;
  Size m, k;
  Matrix a;
  std::vector<Product> products;
  DType accumulator;
  bool tf32, fast_accumulation;
  std::optional<Routing> routing;
};

// Refuses a function of another kind.
RELAX_BLAS_EXPORT Gemm ParseGemm(const Function& function);

// Counts through the batch axes. One axis may be left to a kernel that strides along it.
class BatchLoop {
 public:
  BatchLoop(const Gemm& gemm, const BoundCall& call, bool stride_longest_axis)
      : sizes_(gemm.batch), call_(call) {
    for (size_t axis = 0; axis < sizes_.size(); ++axis) {
      int64_t size = call(sizes_[axis]);
      count_ *= size;
      if (stride_longest_axis && size > strided_count_) {
        strided_axis_ = static_cast<int>(axis);
        strided_count_ = size;
      }
    }
    count_ /= strided_count_;
  }

  int64_t count() const { return count_; }
  int64_t strided_count() const { return strided_count_; }

  int64_t Stride(const Operand& operand) const {
    return strided_axis_ < 0 ? 0 : call_(operand.strides[strided_axis_]);
  }

  char* Address(const Operand& operand, int64_t index) const {
    int64_t offset = 0;
    for (int axis = static_cast<int>(sizes_.size()) - 1; axis >= 0 && index > 0; --axis) {
      if (axis == strided_axis_) continue;
      offset += index % call_(sizes_[axis]) * call_(operand.strides[axis]);
      index /= call_(sizes_[axis]);
    }
    return operand.Start(call_) + ByteCount(operand.dtype, offset);
  }

 private:
  const std::vector<Size>& sizes_;
  const BoundCall& call_;
  int strided_axis_ = -1;
  int64_t count_ = 1, strided_count_ = 1;
};

}  // namespace relax_blas
