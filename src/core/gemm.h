// The runtime's copy of relax_blas/descriptions/gemm.py, which documents each field. Only the
// backends that interpret a GEMM read it.
#pragma once

#include "core/expression.h"

namespace relax_blas {

struct BlockScale : JsonRecord {
  Operand operand = json.Get<Operand>("operand");
  int64_t rows = json.Get<int64_t>("rows"), columns = json.Get<int64_t>("columns");
  bool swizzled = json.Get<bool>("swizzled");
};

struct Matrix : JsonRecord {
  Operand operand = json.Get<Operand>("operand");
  std::optional<BlockScale> scale = json.Optional<BlockScale>("scale");
  std::optional<BlockScale> zero = json.Optional<BlockScale>("zero");
  std::optional<BlockScale> shift = json.Optional<BlockScale>("shift");
  double origin = json.Get("origin", 0.0);
  bool packed = json.Get("packed", false), reduced_range = json.Get("reduced_range", false);

  bool k_major() const {
    return operand.column_stride().factor == 1 && operand.column_stride().symbols.empty();
  }
};

struct Product : JsonRecord {
  Matrix b = json.Get<Matrix>("b");
  Size n = json.Get<Size>("n");
  Expression epilogue{json.List<Node>("epilogue")};
  std::optional<Operand> output = json.Optional<Operand>("output");
};

struct Routing : JsonRecord {
  Operand routes = json.Get<Operand>("routes");
  int64_t repeats = json.Get<int64_t>("repeats");
};

struct Gemm : JsonRecord {
  std::vector<Size> batch = json.List<Size>("batch");
  Size m = json.Get<Size>("m"), k = json.Get<Size>("k");
  Matrix a = json.Get<Matrix>("a");
  std::vector<Product> products = json.List<Product>("products");
  DType accumulator = json.Get<DType>("accumulator");
  bool tf32 = json.Get<bool>("tf32"), fast_accumulation = json.Get<bool>("fast_accumulation");
  std::optional<Routing> routing = json.Optional<Routing>("routing");
};

inline Gemm ParseGemm(const Function& function) {
  if (function.kind != "gemm") {
    TVM_FFI_THROW(ValueError) << "In this release of relax_blas, " << function.backend << " has no "
                              << function.kind << ". Upgrade relax_blas.";
  }
  return {{function.operation}};
}

// A host loop over the batch axes. The longest may be left out of it, to a strided batched GEMM.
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
