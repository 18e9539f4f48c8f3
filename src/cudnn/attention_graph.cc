// cuDNN finds its fused kernel, and the tiles that a mask lets it skip, by the exact pattern of
// these operations. An equivalent graph may be slower, or refused.
#include "cudnn/attention_graph.h"

namespace relax_blas::cudnn {
namespace {

constexpr int kRank = 4, kQueryAxis = 2, kKeyAxis = 3;

// The scores where `op(larger, smaller)` holds, and elsewhere the scalar at `masked_score`.
Tensor Where(Graph& graph, const Tensor& scores, cudnnPointwiseMode_t op, const Tensor& larger,
             const Tensor& smaller, AttentionPort masked_score) {
  const Tensor attended =
      graph.Pointwise(op, {larger, smaller}, graph.Intermediate(scores.shape, CUDNN_DATA_BOOLEAN),
                      CUDNN_DATA_BOOLEAN);
  return graph.Pointwise(CUDNN_POINTWISE_BINARY_SELECT,
                         {scores, graph.Scalar(masked_score, CUDNN_DATA_FLOAT, kRank), attended});
}

Tensor Plus(Graph& graph, const Tensor& index, AttentionPort port, cudnnDataType_t dtype) {
  return graph.Pointwise(CUDNN_POINTWISE_ADD, {index, graph.Scalar(port, dtype, kRank)},
                         graph.Intermediate(index.shape, dtype), dtype);
}

Tensor Masked(Graph& graph, const AttentionProblem& p, Tensor scores) {
  if (p.has_last) {
    Tensor query = graph.Index(scores, kQueryAxis);
    const Tensor key = graph.Index(scores, kKeyAxis);
    if (p.shifted) query = Plus(graph, query, kLastKey, CUDNN_DATA_INT32);
    scores = Where(graph, scores, CUDNN_POINTWISE_CMP_GE, query, key, kAfterLast);
  }
  if (p.has_window) {
    const Tensor query = graph.Index(scores, kQueryAxis);
    const Tensor key = Plus(graph, graph.Index(scores, kKeyAxis), kWindow, CUDNN_DATA_FLOAT);
    scores = Where(graph, scores, CUDNN_POINTWISE_CMP_GT, key, query, kBeforeFirst);
  }
  return scores;
}

Tensor Softmax(Graph& graph, const AttentionProblem& p, const Tensor& scores) {
  const Extents rows = {p.sequences, p.heads, p.queries, 1};
  const Tensor row_max = graph.Reduce(CUDNN_REDUCE_TENSOR_MAX, scores, graph.Intermediate(rows));
  const Tensor weights = graph.Pointwise(CUDNN_POINTWISE_EXP,
                                         {graph.Pointwise(CUDNN_POINTWISE_SUB, {scores, row_max})});
  const Tensor row_sum = graph.Reduce(CUDNN_REDUCE_TENSOR_ADD, weights, graph.Intermediate(rows));
  graph.Pointwise(CUDNN_POINTWISE_ADD, {row_max, graph.Pointwise(CUDNN_POINTWISE_LOG, {row_sum})},
                  p.has_log_sums ? graph.Stored(kLse, CUDNN_DATA_FLOAT, rows, Contiguous(rows))
                                 : graph.Intermediate(rows));
  return graph.Pointwise(CUDNN_POINTWISE_DIV, {weights, row_sum},
                         graph.Intermediate(scores.shape, p.dtype));
}

}  // namespace

std::vector<int64_t> AttentionProblem::Key() const {
  std::vector<int64_t> fields = {dtype,    sequences, heads,          group,    queries,
                                 keys,     head_dim,  value_head_dim, capped,   has_log_sums,
                                 has_last, shifted,   has_window,     has_bias, bias_dtype};
  for (const Strides& each : {query, key, value, output, bias_extents}) {
    fields.insert(fields.end(), each.begin(), each.end());
  }
  return fields;
}

Graph AttentionProblem::MakeGraph() const {
  const AttentionProblem& p = *this;
  Graph graph;
  auto by_rows = [&](AttentionPort port, int64_t heads, int64_t length, int64_t head_dim,
                     const AttentionProblem::Strides& strides) {
    return graph.Stored(port, p.dtype, {p.sequences, heads, length, head_dim},
                        {strides[0], strides[1], strides[2], 1});
  };
  const int64_t key_heads = p.heads / p.group;
  const Tensor query = by_rows(kQuery, p.heads, p.queries, p.head_dim, p.query);
  const Tensor key_transposed =
      graph.Stored(kKey, p.dtype, {p.sequences, key_heads, p.head_dim, p.keys},
                   {p.key[0], p.key[1], 1, p.key[2]});
  Tensor scores = graph.Matmul(query, key_transposed,
                               graph.Intermediate({p.sequences, p.heads, p.queries, p.keys}));
  scores =
      graph.Pointwise(CUDNN_POINTWISE_MUL, {scores, graph.Scalar(kScale, CUDNN_DATA_FLOAT, kRank)});
  if (p.capped) {
    const Tensor cap = graph.Scalar(kCap, CUDNN_DATA_FLOAT, kRank);
    scores = graph.Pointwise(CUDNN_POINTWISE_DIV, {scores, cap});
    scores = graph.Pointwise(CUDNN_POINTWISE_TANH_FWD, {scores});
    scores = graph.Pointwise(CUDNN_POINTWISE_MUL, {scores, cap});
  }
  if (p.has_bias) {
    const auto [sequences, heads, queries] = p.bias_extents;
    const Tensor bias = graph.Stored(kBias, p.bias_dtype, {sequences, heads, queries, p.keys},
                                     Contiguous({sequences, heads, queries, p.BiasPitch()}));
    scores = graph.Pointwise(CUDNN_POINTWISE_ADD, {scores, bias});
  }
  const Tensor probabilities = Softmax(graph, p, Masked(graph, p, scores));
  graph.Matmul(probabilities, by_rows(kValue, key_heads, p.keys, p.value_head_dim, p.value),
               by_rows(kOutput, p.heads, p.queries, p.value_head_dim, p.output));
  return graph;
}

}  // namespace relax_blas::cudnn
