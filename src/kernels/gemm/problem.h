// The arguments of a GEMM of any family, and their split into problems with one batch axis.
#pragma once

#include "kernels/abi/arguments.h"
#include "kernels/math/elements.h"

namespace relax_blas::gemm {

constexpr int kMaxProducts = 4;
constexpr int kMaxInputs = 8;
// M, N and K stay below this, so that an int can round them up to whole tiles.
constexpr int64_t kMaxExtent = (int64_t{1} << 31) - 1024;

// Strides are in elements, except that 4-bit codes are counted in bytes.
struct Operand {
  void* data;
  int64_t batch_stride, row_stride, column_stride;
};

constexpr int64_t Offset(const Operand& x, int batch, int row, int column) {
  return batch * x.batch_stride + row * x.row_stride + column * x.column_stride;
}

// How an input of the epilogue varies, which decides how it is loaded.
enum class Access {
  kPerBatch,   // One value for the whole matrix. Only Blackwell tells this from the next.
  kPerRow,     // One value for each row.
  kPerColumn,  // One value for each column.
  kTile,       // An aligned matrix, which is loaded by TMA or in vectors.
  kDense,      // Any strides; read where it is used.
};

struct Input {
  Access access;
  Element element;
};

// What a quantized weight may have for each block of its codes.
enum QuantParam { kScale, kZero, kShift, kQuantParams };

// The type of one of those, and its block's size along N and K. It is absent if `columns` is 0.
struct QuantFormat {
  Element element;
  int rows, columns;
};

struct Weight {
  Operand values, quant[kQuantParams];
};

struct Product {
  int64_t n;
  Weight b;
  Operand output;
  Operand inputs[kMaxInputs];  // Of its epilogue.
};

// Every product multiplies the same `a`. Batch and M are at least 1.
struct Problem {
  const abi::Call* call;
  int64_t batch, m, k;
  Operand a, a_scale;
  // With routes, the batch is the experts, and row i of the output reads row i / repeats of `a`.
  Operand routes;
  int64_t repeats;
  Product products[kMaxProducts];
};

// The fields that backends/generated/gemm/problem.py fills. Strides run over (*batch, row, column).
struct Arguments {
  abi::Sizes batch;
  int64_t m, k, repeats;
  abi::Tensor a, a_scale, routes;
  struct {
    int64_t n;
    abi::Tensor b, scale, zero, shift, output, inputs[kMaxInputs];
  } products[kMaxProducts];
};

// The problem whose batch is `axis`, or 1 if that is -1, at a flat `index` into the other axes.
inline Problem Slice(const abi::Call& call, const Arguments& arguments, int axis, int64_t index) {
  const abi::Sizes& batch = arguments.batch;
  auto slice = [&](const abi::Tensor& x) -> Operand {
    if (x.element_bytes == 0) return {};
    int64_t offset = 0;
    for (int64_t other = batch.count - 1, rest = index; other >= 0 && rest > 0; --other) {
      if (other == axis) continue;
      offset += rest % batch[other] * x.strides[other];
      rest /= batch[other];
    }
    return {x.data + offset * x.element_bytes, axis < 0 ? 0 : x.strides[axis],
            x.strides[batch.count], x.strides[batch.count + 1]};
  };
  Problem problem{};
  problem.call = &call, problem.batch = axis < 0 ? 1 : batch[axis];
  problem.m = arguments.m, problem.k = arguments.k;
  problem.a = slice(arguments.a), problem.a_scale = slice(arguments.a_scale);
  problem.routes = slice(arguments.routes), problem.repeats = arguments.repeats;
  for (int i = 0; i < kMaxProducts; ++i) {
    const auto& from = arguments.products[i];
    Product& to = problem.products[i];
    to.n = from.n, to.output = slice(from.output);
    to.b = {slice(from.b), {slice(from.scale), slice(from.zero), slice(from.shift)}};
    for (int input = 0; input < kMaxInputs; ++input) to.inputs[input] = slice(from.inputs[input]);
  }
  return problem;
}

// Leaves the longest batch axis to `kLaunch`, and calls it for each index of the others.
template <const char* (*kLaunch)(const Problem&)>
const char* ForEachProblem(const abi::Call& call, const Arguments& arguments) {
  int longest = -1;
  int64_t length = 1, count = 1;
  for (int axis = 0; axis < arguments.batch.count; ++axis) {
    const int64_t size = arguments.batch[axis];
    count *= size;
    if (size > length) longest = axis, length = size;
  }
  for (int64_t index = 0; index < count / length; ++index) {
    if (const char* error = kLaunch(Slice(call, arguments, longest, index))) return error;
  }
  return nullptr;
}

}  // namespace relax_blas::gemm
