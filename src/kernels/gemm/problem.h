// Reads a call of the entry as GEMMs with one batch axis, which is what the kernels launch.
//
// backends/generated/gemm/generator.py lists the sizes in this order:
//   the batch's rank, its sizes, M, K, a, its scales, the routes, their repeats, the number of
//   products, and for each product N, the number of its epilogue's inputs, b, its scales, zero
//   points and shifts, the output, and those inputs.
// An operand is the bytes of an element, which are 0 if it is absent. Otherwise its strides follow,
// and it takes the next buffer. One that starts inside its buffer has the bytes negated, and its
// offset before the strides. Codes of 4 bits are counted in bytes.
#pragma once

#include <cstdlib>

#include "kernels/abi/entry.h"
#include "kernels/math/elements.h"

namespace relax_blas::gemm {

constexpr int kMaxProducts = 4;
constexpr int kMaxInputs = 6;

// Strides are in elements, as in the description.
struct Operand {
  void* data;
  int64_t batch_stride, row_stride, column_stride;
};

// How a narrow weight shares a scale, a zero point or a shift. Without columns it has none.
struct Blocks {
  Element element;
  int rows, columns;
};

struct Weight {
  Operand values;
  Operand blocks[3];  // The scales, the zero points and the shifts.
};

struct Product {
  int64_t n;
  Weight b;
  Operand output;
  Operand inputs[kMaxInputs];  // The operands of the epilogue's steps, in order.
};

// Batch and M are at least 1.
struct Problem {
  const abi::Call* call;
  int64_t batch, m, k;
  Operand a, a_scale;
  // With routes, the batch is the experts, and so many rows in turn read one row of `a`.
  Operand routes;
  int64_t repeats;
  Product products[kMaxProducts];
};

class ProblemReader {
 public:
  // The kernel strides along `axis`, and `index` counts through the other batch axes.
  ProblemReader(const abi::Call& call, int axis, int64_t index)
      : call_(call), rank_(call.sizes[0]), batch_(call.sizes + 1), axis_(axis), index_(index) {}

  Problem Read() {
    Problem problem{};
    problem.call = &call_;
    problem.batch = axis_ < 0 ? 1 : batch_[axis_];
    problem.m = *size_++;
    problem.k = *size_++;
    problem.a = NextOperand();
    problem.a_scale = NextOperand();
    problem.routes = NextOperand();
    problem.repeats = *size_++;
    for (int64_t count = *size_++, i = 0; i < count; ++i) {
      Product& product = problem.products[i];
      product.n = *size_++;
      const int64_t inputs = *size_++;
      product.b.values = NextOperand();
      for (Operand& blocks : product.b.blocks) blocks = NextOperand();
      product.output = NextOperand();
      for (int input = 0; input < inputs; ++input) product.inputs[input] = NextOperand();
    }
    return problem;
  }

 private:
  Operand NextOperand() {
    const int64_t element_bytes = std::abs(*size_);
    int64_t offset = *size_++ < 0 ? *size_++ : 0;
    if (element_bytes == 0) return {};
    const int64_t* strides = size_;
    size_ += rank_ + 2;
    for (int64_t axis = rank_ - 1, rest = index_; axis >= 0 && rest > 0; --axis) {
      if (axis == axis_) continue;
      offset += rest % batch_[axis] * strides[axis];
      rest /= batch_[axis];
    }
    return {static_cast<char*>(*buffer_++) + offset * element_bytes, axis_ < 0 ? 0 : strides[axis_],
            strides[rank_], strides[rank_ + 1]};
  }

  const abi::Call& call_;
  const int64_t rank_;
  const int64_t* const batch_;
  const int axis_;
  const int64_t index_;
  const int64_t* size_ = batch_ + rank_;
  void* const* buffer_ = call_.buffers;
};

// Leaves the longest batch axis to `launch`, and calls it for each index of the others.
inline const char* ForEachProblem(const abi::Call& call, const char* (*launch)(const Problem&)) {
  int longest = -1;
  int64_t length = 1, count = 1;
  for (int axis = 0; axis < call.sizes[0]; ++axis) {
    const int64_t size = call.sizes[1 + axis];
    count *= size;
    if (size > length) longest = axis, length = size;
  }
  for (int64_t index = 0; index < count / length; ++index) {
    if (const char* error = launch(ProblemReader(call, longest, index).Read())) return error;
  }
  return nullptr;
}

}  // namespace relax_blas::gemm
