// Runs an epilogue on the accumulators of the micro-kernel.
//
// Arithmetic, comparisons and selects are steps, which the kernel takes in registers. A function
// such as GELU needs those registers for itself. So the steps stop before it, it runs over the
// block while that is in the L1 cache, and a kernel without a product takes the steps after it.
#pragma once

#include "cblas/matrices.h"

namespace relax_blas {

// An expression as instructions for a machine with one accumulator.
class EpilogueProgram {
 public:
  explicit EpilogueProgram(const Expression& expression);

  // What a step's operand is.
  struct Source {
    enum Kind { kConstant, kLoad, kHeld, kTemporary } kind;
    float value;
    const Operand* operand;
  };
  // Steps, and then perhaps a function of one argument or a cast.
  struct Stretch {
    std::vector<simd::Step> steps;
    const Node* function = nullptr;
  };

  std::vector<Source> sources;
  std::vector<Stretch> stretches{1};

  bool is_identity() const { return stretches.size() == 1 && stretches[0].steps.empty(); }
};

// A tensor with the result's shape, for a block of its rows. Row r starts at element `offsets[r]`.
struct Access {
  DType dtype;
  char* data;
  int64_t column_stride;
  int64_t* offsets;
};

// One thread's buffers for a program.
class Epilogue {
 public:
  // It will serve blocks of at most so many rows and columns.
  Epilogue(const EpilogueProgram& program, int64_t rows, int64_t columns, Scratch& scratch);

  // Moves to a block of rows. `locate(operand, offsets)` fills those in, and returns the `Access`.
  template <typename Locate>
  void Bind(int64_t rows, const Operand* output, Locate locate) {
    rows_ = rows;
    for (size_t i = 0; i < program_.sources.size(); ++i) {
      if (const Operand* operand = program_.sources[i].operand) {
        BindLoad(i, locate(*operand, loads_[i].access.offsets));
      }
    }
    if (output) output_ = locate(*output, output_offsets_);
  }

  // The product that gates this one.
  void ReadHeldFrom(const Access& held);
  void StoreTo(const Access& output) { output_ = output; }

  // Completes the job, which has all but its steps and its output, and runs it.
  void Run(simd::TileJob& job, simd::TileKernel kernel, Range columns);

 private:
  struct BoundLoad {
    Access access;
    bool varies_by_row;
    float* buffer;
  };

  void BindLoad(size_t index, const Access& access);
  void Apply(const Node& function, Range columns, bool is_dense) const;

  const EpilogueProgram& program_;
  const int64_t pitch_;
  int64_t rows_ = 0;
  // The offsets of a buffer with one row for all, and of one with a row for each.
  const int64_t *const same_, *const dense_;
  int64_t* const output_offsets_;
  float* const values_;
  BoundLoad* const loads_;
  simd::Rows* const operands_;
  Access output_{};
};

}  // namespace relax_blas
