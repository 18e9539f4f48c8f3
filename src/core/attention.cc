#include "core/attention.h"

namespace relax_blas {
namespace {

template <typename Parse>
auto ParseEach(const Json& json, const char* key, Parse parse) {
  std::vector<decltype(parse(json))> items;
  for (const ffi::Any& item : json.Get(key, ffi::json::Array())) items.push_back(parse(Json(item)));
  return items;
}

Bound ParseBound(const Json& json) {
  return {ParseSizes(json.Get("offset", ffi::json::Array())), OptionalOperand(json, "positions"),
          OptionalOperand(json, "key_positions")};
}

Flag ParseFlag(const Json& json) {
  return {ParseOperand(Json(json.At("operand"))), json.Get("hides", false)};
}

Mask ParseMask(const Json& json) {
  Mask mask{ParseEach(json, "first", ParseBound), ParseEach(json, "last", ParseBound),
            ParseEach(json, "flags", ParseFlag), std::nullopt, json.Get("replaces", false)};
  if (json.Has("fill")) mask.fill = json.Get<double>("fill");
  return mask;
}

}  // namespace

Attention ParseAttention(const Function& function) {
  const Json& json = function.operation;
  const std::vector<Size> batch = ParseSizes(json.List("batch"));
  Attention attention;
  attention.sequences = batch.at(0);
  attention.heads = batch.at(1);
  attention.queries = ParseSize(json.At("m"));
  attention.keys = ParseSize(json.At("keys"));
  attention.group = json.Get<int64_t>("group");
  attention.head_dim = json.Get<int64_t>("head_dim");
  attention.value_head_dim = json.Get<int64_t>("value_head_dim");
  attention.query = ParseOperand(Json(json.At("query")));
  attention.key = ParseOperand(Json(json.At("key")));
  attention.value = ParseOperand(Json(json.At("value")));
  attention.output = ParseOperand(Json(json.At("output")));
  attention.scale = json.Get<double>("scale");
  if (json.Has("cap")) attention.cap = json.Get<double>("cap");
  attention.biases = ParseEach(json, "biases", ParseOperand);
  if (json.Has("mask")) attention.mask = ParseMask(Json(json.At("mask")));
  if (json.Has("rounding")) attention.rounding = ParseDType(json.Get<std::string>("rounding"));
  attention.sinks = OptionalOperand(json, "sinks");
  attention.zeroes_empty_rows = json.Get("zeroes_empty_rows", false);
  attention.zeroes_nan_rows = json.Get("zeroes_nan_rows", false);
  return attention;
}

}  // namespace relax_blas
