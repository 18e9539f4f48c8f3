#include "core/operand.h"

namespace relax_blas {

DType ParseDType(const std::string& name) {
  return ParseEnum<DType>(
      name, {"float16", "bfloat16", "float32", "float64", "int8", "int32", "float8_e4m3fn",
             "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu", "int64", "bool",
             "uint8", "uint4", "int4", "float4_e2m1fn"});
}

Operand ParseOperand(const Json& json) {
  return {json.Get<int>("argument"), ParseDType(json.Get<std::string>("dtype")),
          ParseSizes(json.List("strides")),
          json.Has("offset") ? ParseSize(json.At("offset")) : Size{}};
}

std::optional<Operand> OptionalOperand(const Json& json, const char* key) {
  if (!json.Has(key)) return std::nullopt;
  return ParseOperand(Json(json.At(key)));
}

}  // namespace relax_blas
