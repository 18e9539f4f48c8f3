// The runtime's copy of relax_blas/descriptions/signature.py and sizes.py, which document each
// field. A signature is the same for every kind of operation, and is all that the core checks.
#pragma once

#include <tvm/ffi/dtype.h>

#include "core/export.h"
#include "core/json.h"

namespace relax_blas {

struct Size {
  int64_t factor = 0;
  std::vector<int> symbols;
};

template <>
inline Size FromJson(const ffi::Any& value) {
  if (auto number = value.as<int64_t>()) return {*number, {}};
  const auto parts = FromJson<std::vector<int64_t>>(value);
  return {parts.at(0), std::vector<int>(parts.begin() + 1, parts.end())};
}

struct Symbol : JsonRecord {
  enum Kind { kAxis, kAdd, kSubtract, kFloorDivide, kFloorModulo, kMin, kMax };

  Kind kind = ParseEnum<Kind>(json.At("op"), {"axis", "+", "-", "//", "%", "min", "max"});
  Size left = json.Get<Size>("left"), right = json.Get<Size>("right");
};

struct Argument : JsonRecord {
  bool is_tensor = json.Get<std::string>("dtype") != "shape";
  DLDataType dtype = is_tensor ? json.Get<DLDataType>("dtype") : DLDataType();
  std::vector<Size> shape = json.List<Size>("shape");
  std::optional<std::vector<Size>> strides = json.Optional<std::vector<Size>>("strides");
  bool read = true, written = json.Get("updated", false);
};

struct Signature {
  explicit Signature(const Json& json)
      : arguments(json.List<Argument>("arguments")),
        input_count(arguments.size()),
        symbols(json.List<Symbol>("symbols")) {
    for (Argument& output : json.List<Argument>("outputs")) {
      output.read = false, output.written = true;
      arguments.push_back(output);
    }
  }

  std::vector<Argument> arguments;  // The inputs, then the outputs.
  int input_count;
  std::vector<Symbol> symbols;
};

}  // namespace relax_blas
