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

// The biases and masks that are merged into cuDNN's one bias.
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
  float fill;  // The score of a masked-out key: -inf, or the mask's finite fill.
  bool replaces;
  // A term of this or less swallows the score: in the model's precision, score + term == term.
  float swallowing;
};

// Writes the terms as one bias. Rows are `bias.strides.row` long, and zero past their last key.
//
// A finite term that swallows its score is written as a larger power of two. That does the same in
// float32, and stays finite and exact when cuDNN multiplies it by log2(e).
cudaError_t LaunchBias(Axes extents, const ScoreTerms& terms, View bias, cudaStream_t stream);

// cuDNN has written the output's rows from `first_row` up to `end_row`. The rest are fully masked.
struct RowFixup {
  View output;
  int64_t first_row, end_row;
  // The written rows' log-sum-exp, contiguous. If it is null, they are left as they are.
  const float* lse;
  bool zeroes_empty_rows, zeroes_nan_rows;
};

// Writes zero or NaN, as the description says, to rows that are fully masked or NaN.
cudaError_t LaunchRowFixup(Axes extents, const RowFixup& finish, cudaStream_t stream);

}  // namespace relax_blas::cudnn
