// The runtime's copy of relax_blas/descriptions/conv.py, which documents each field.
#pragma once

#include "core/expression.h"

namespace relax_blas {

struct Conv {
  struct Axis {
    Size source, output;
    int64_t window, stride, dilation, padding;
  };

  Size images;
  int64_t channels, filters, groups;
  std::vector<Axis> axes;
  Operand source, weight, output;
  Expression epilogue;
  bool transposed, tf32;
};

inline Conv ParseConv(const Json& json) {
  Conv conv{ParseSize(json.At("m")),
            json.Get<int64_t>("channels"),
            json.Get<int64_t>("filters"),
            json.Get<int64_t>("groups"),
            {},
            ParseOperand(Json(json.At("source"))),
            ParseOperand(Json(json.At("weight"))),
            ParseOperand(Json(json.At("output"))),
            ParseExpression(json.List("epilogue")),
            json.Get("transposed", false),
            json.Get("tf32", false)};
  for (const ffi::Any& item : json.List("axes")) {
    const Json axis(item);
    conv.axes.push_back({ParseSize(axis.At("source")), ParseSize(axis.At("output")),
                         axis.Get<int64_t>("window"), axis.Get<int64_t>("stride"),
                         axis.Get<int64_t>("dilation"), axis.Get<int64_t>("padding")});
  }
  return conv;
}

}  // namespace relax_blas
