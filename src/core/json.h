// Reads the JSON of a payload, with errors that say what is missing or unknown.
#pragma once

#include <tvm/ffi/extra/json.h>

#include <algorithm>
#include <initializer_list>
#include <optional>
#include <string>
#include <vector>

namespace relax_blas {

namespace ffi = tvm::ffi;

template <typename T>
T FromJson(const ffi::Any& value);

// A JSON object, whose fields are read as any type that `FromJson` knows.
class Json {
 public:
  Json() = default;
  explicit Json(const ffi::Any& value) : fields_(value.cast<ffi::json::Object>()) {}

  bool Has(const char* key) const { return fields_.count(ffi::String(key)); }
  ffi::Any At(const char* key) const {
    if (!Has(key)) TVM_FFI_THROW(ValueError) << "the field \"" << key << "\" is missing";
    return fields_.at(ffi::String(key));
  }
  template <typename T>
  T Get(const char* key) const {
    return FromJson<T>(At(key));
  }
  // The compiler does not store a field that is None, or at its default.
  template <typename T>
  T Get(const char* key, T absent) const {
    return Has(key) ? Get<T>(key) : absent;
  }
  template <typename T>
  std::optional<T> Optional(const char* key) const {
    return Has(key) ? std::optional(Get<T>(key)) : std::nullopt;
  }
  template <typename T>
  std::vector<T> List(const char* key) const {
    return Get<std::vector<T>>(key);
  }

 private:
  ffi::json::Object fields_;
};

// The base of each struct that mirrors a Python dataclass. Its members' initializers read `json`,
// so a field's name, type and default are declared in one place.
struct JsonRecord {
  Json json;
};

template <typename T>
constexpr bool kIsVector = false;
template <typename T>
constexpr bool kIsVector<std::vector<T>> = true;

// Specialized for `Size`, `DType` and `Op`, beside each.
template <typename T>
T FromJson(const ffi::Any& value) {
  if constexpr (kIsVector<T>) {
    T items;
    for (const ffi::Any& item : value.cast<ffi::json::Array>()) {
      items.push_back(FromJson<typename T::value_type>(item));
    }
    return items;
  } else if constexpr (std::is_base_of_v<JsonRecord, T>) {
    return T{{Json(value)}};
  } else if constexpr (std::is_same_v<T, Json>) {
    return Json(value);
  } else {
    return value.cast<T>();
  }
}

// `names` are in the enum's order.
template <typename Enum>
Enum ParseEnum(const ffi::Any& value, std::initializer_list<const char*> names) {
  const auto name = value.cast<std::string>();
  auto found = std::find(names.begin(), names.end(), name);
  if (found == names.end()) {
    TVM_FFI_THROW(ValueError) << "This release of relax_blas does not know \"" << name
                              << "\". Upgrade relax_blas.";
  }
  return static_cast<Enum>(found - names.begin());
}

}  // namespace relax_blas
