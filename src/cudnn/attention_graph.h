// Attention in the form that cuDNN recognizes, and runs as one fused kernel.
#pragma once

#include <array>

#include "cudnn/graph.h"

namespace relax_blas::cudnn {

enum AttentionPort {
  kQuery = 1,
  kKey,
  kValue,
  kOutput,
  kBias,
  kLse,          // float32, for each row: the log-sum-exp of its scores, or -inf.
  kScale,        // float
  kCap,          // float
  kLastKey,      // int32: query i attends to no key after i + this.
  kWindow,       // float: query i attends only to keys after i - this.
  kAfterLast,    // -inf, the score of a key that kLastKey masks out.
  kBeforeFirst,  // The same for kWindow.
  kAttentionPorts,
};

// Sizes and strides are positive.
struct AttentionProblem final : Problem {
  // Over (sequence, head, position). The head_dim's stride is one.
  using Strides = std::array<int64_t, 3>;

  cudnnDataType_t dtype;
  int64_t sequences, heads, group, queries, keys, head_dim, value_head_dim;
  Strides query, key, value, output;
  bool capped = false, has_log_sums = false;
  // `shifted` is whether kLastKey is not zero.
  bool has_last = false, shifted = false, has_window = false;
  // A bias is contiguous, but for the padding of its rows to `BiasPitch`. Each of its extents
  // before the keys' is the scores' or one.
  bool has_bias = false;
  cudnnDataType_t bias_dtype = CUDNN_DATA_FLOAT;
  Strides bias_extents = {};

  int64_t BiasPitch() const { return (keys + 7) / 8 * 8; }
  std::vector<int64_t> Key() const final;
  Graph MakeGraph() const final;
};

}  // namespace relax_blas::cudnn
