// Small kernels for what cuDNN's attention leaves undone: one before it, and one after.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "core/dtype.h"

namespace relax_blas::cudnn {

// Over (sequence, head, query, key or head_dim).
struct Axes {
  int64_t sequence, head, row, column;
};

// Absent if `data` is null. Strides are in elements.
struct View {
  char* data;
  DType dtype;
  Axes strides;
};

// Everything that is added to a score or hides it.
struct ScoreTerms {
  static constexpr int kMaxBiases = 2, kMaxFlags = 4, kMaxBounds = 4;
  struct Flag {
    View view;
    bool hides;
  };
  struct Bound {
    bool is_last;
    int64_t offset;
    View positions, key_positions;
  };

  int bias_count, flag_count, bound_count;
  View biases[kMaxBiases];
  Flag flags[kMaxFlags];
  Bound bounds[kMaxBounds];
  float fill;  // -inf if a hidden key takes no part.
  bool replaces;
  // A term of this or less is so large that the graph's rounding loses the score.
  float swallowing;
};

// Writes the terms as one bias. Rows are `bias.strides.row` long, and zero past their last key.
//
// A finite term that swallows its score is written as a larger power of two. That does the same in
// float32, and stays finite and exact when cuDNN multiplies it by log2(e).
cudaError_t LaunchBias(Axes extents, const ScoreTerms& terms, View bias, cudaStream_t stream);

// cuDNN has written the output's rows from `first_row` up to `end_row`. The rest see no key.
struct Finish {
  View output;
  int64_t first_row, end_row;
  // Of the written rows, contiguous. If it is null they are left as they are.
  const float* log_sums;
  bool zeroes_empty_rows, zeroes_nan_rows;
};

// Gives rows without a softmax their value.
cudaError_t LaunchFinish(Axes extents, const Finish& finish, cudaStream_t stream);

}  // namespace relax_blas::cudnn
