// The runtime's copy of relax_blas/descriptions/operands.py, for the backends that interpret a
// description.
#pragma once

#include "core/backend.h"
#include "core/dtype.h"

namespace relax_blas {

template <>
inline DType FromJson(const ffi::Any& value) {
  return ParseEnum<DType>(
      value, {"float16", "bfloat16", "float32", "float64", "int8", "int32", "float8_e4m3fn",
              "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu", "int64",
              "bool", "uint8", "uint4", "int4", "float4_e2m1fn"});
}

struct Operand : JsonRecord {
  int argument = json.Get<int>("argument");
  DType dtype = json.Get<DType>("dtype");
  std::vector<Size> strides = json.List<Size>("strides");
  Size offset = json.Get("offset", Size());

  const Size& row_stride() const { return strides[strides.size() - 2]; }
  const Size& column_stride() const { return strides.back(); }

  // The address of its first element.
  char* Start(const BoundCall& call) const {
    return call.buffers[argument].data + ByteCount(dtype, call(offset));
  }
};

}  // namespace relax_blas
