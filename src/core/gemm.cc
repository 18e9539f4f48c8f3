#include "core/gemm.h"

namespace relax_blas {
namespace {

std::optional<BlockScale> OptionalBlocks(const Json& json, const char* key) {
  if (!json.Has(key)) return std::nullopt;
  Json blocks(json.At(key));
  return BlockScale{ParseOperand(Json(blocks.At("operand"))), blocks.Get<int64_t>("rows"),
                    blocks.Get<int64_t>("columns"), blocks.Get<bool>("swizzled")};
}

Matrix ParseMatrix(const Json& json) {
  return {ParseOperand(Json(json.At("operand"))), OptionalBlocks(json, "scale"),
          OptionalBlocks(json, "zero"), OptionalBlocks(json, "shift"), json.Get("origin", 0.0)};
}

Product ParseProduct(const Json& json) {
  return {ParseMatrix(Json(json.At("b"))), ParseSize(json.At("n")),
          ParseExpression(json.List("epilogue")), OptionalOperand(json, "output")};
}

}  // namespace

Gemm ParseGemm(const Function& function) {
  if (function.kind != "gemm") {
    TVM_FFI_THROW(ValueError) << "In this release of relax_blas, " << function.backend << " has no "
                              << function.kind << ". Upgrade relax_blas.";
  }
  const Json& json = function.operation;
  Gemm gemm;
  gemm.batch = ParseSizes(json.List("batch"));
  gemm.m = ParseSize(json.At("m"));
  gemm.k = ParseSize(json.At("k"));
  gemm.a = ParseMatrix(Json(json.At("a")));
  for (const ffi::Any& item : json.List("products")) {
    gemm.products.push_back(ParseProduct(Json(item)));
  }
  gemm.accumulator = ParseDType(json.Get<std::string>("accumulator"));
  gemm.tf32 = json.Get<bool>("tf32");
  gemm.fast_accumulation = json.Get<bool>("fast_accumulation");
  if (json.Has("routing")) {
    Json routing(json.At("routing"));
    gemm.routing = {ParseOperand(Json(routing.At("routes"))), routing.Get<int64_t>("repeats")};
  }
  return gemm;
}

}  // namespace relax_blas
