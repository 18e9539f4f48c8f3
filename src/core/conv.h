// The runtime's copy of relax_blas/descriptions/conv.py, which documents each field.
#pragma once

#include "core/expression.h"

namespace relax_blas {

struct ConvAxis : JsonRecord {
  Size source = json.Get<Size>("source"), output = json.Get<Size>("output");
  int64_t window = json.Get<int64_t>("window"), stride = json.Get<int64_t>("stride");
  int64_t dilation = json.Get<int64_t>("dilation"), padding = json.Get<int64_t>("padding");
};

// A tensor, or else a number.
struct ZeroPoint {
  std::optional<Operand> operand;
  int32_t value = 0;
};

template <>
inline ZeroPoint FromJson(const ffi::Any& value) {
  if (auto number = value.as<int64_t>()) return {std::nullopt, static_cast<int32_t>(*number)};
  return {FromJson<Operand>(value)};
}

struct Conv : JsonRecord {
  Size images = json.Get<Size>("m");
  int64_t channels = json.Get<int64_t>("channels"), filters = json.Get<int64_t>("filters");
  int64_t groups = json.Get<int64_t>("groups");
  std::vector<ConvAxis> axes = json.List<ConvAxis>("axes");
  Operand source = json.Get<Operand>("source"), weight = json.Get<Operand>("weight");
  Operand output = json.Get<Operand>("output");
  Expression epilogue{json.List<Node>("epilogue")};
  bool transposed = json.Get("transposed", false), tf32 = json.Get("tf32", false);
  ZeroPoint source_zero = json.Get("source_zero", ZeroPoint());
  ZeroPoint weight_zero = json.Get("weight_zero", ZeroPoint());
  bool packed = json.Get("packed", false);
};

// Prepends spatial axes of size one, until there are at least `min_rank`.
inline Conv ParseConv(const Function& function, size_t min_rank) {
  Conv conv{{function.operation}};
  const ConvAxis unit{{}, {1, {}}, {1, {}}, 1, 1, 1, 0};
  while (conv.axes.size() < min_rank) conv.axes.insert(conv.axes.begin(), unit);
  return conv;
}

}  // namespace relax_blas
