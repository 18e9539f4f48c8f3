// Has cuDNN plan and compile the backend's graphs for a GPU that is only described to it.
#include <cstring>

#include "cudnn/attention_graph.cc"
#include "cudnn/conv_graph.h"
#include "cudnn/graph.cc"

using namespace relax_blas::cudnn;

// Returns null, or why there is no plan.
const char* Refusal(const char* properties, const Problem& p) {
  static std::string failure;
  try {
    Descriptor gpu(CUDNN_BACKEND_DEVICEPROP_DESCRIPTOR);
    gpu.Set(CUDNN_ATTR_DEVICEPROP_JSON_REPRESENTATION, properties, std::strlen(properties));
    p.MakeGraph().Build({nullptr, gpu.Finalize()}).Require();
    return nullptr;
  } catch (const tvm::ffi::Error& error) {
    return (failure = error.message()).c_str();
  }
}

// `fields` are those of `Problem` in __init__.py.
extern "C" const char* PlanAttention(const char* properties, const int64_t* fields) {
  auto next = [&] { return *fields++; };
  AttentionProblem p;
  p.dtype = next() ? CUDNN_DATA_HALF : CUDNN_DATA_BFLOAT16;
  for (int64_t* size :
       {&p.sequences, &p.heads, &p.group, &p.queries, &p.keys, &p.head_dim, &p.value_head_dim}) {
    *size = next();
  }
  for (bool* flag : {&p.capped, &p.has_log_sums, &p.has_last, &p.shifted, &p.has_window}) {
    *flag = next();
  }
  if (next()) p.bias_dtype = CUDNN_DATA_BFLOAT16;
  for (int64_t& extent : p.bias_extents) p.has_bias = extent = next();
  auto strides = [&](int64_t heads, int64_t length, int64_t head_dim) {
    return AttentionProblem::Strides{length * heads * head_dim, head_dim, heads * head_dim};
  };
  p.query = strides(p.heads, p.queries, p.head_dim);
  p.key = strides(p.heads / p.group, p.keys, p.head_dim);
  p.value = strides(p.heads / p.group, p.keys, p.value_head_dim);
  p.output = strides(p.heads, p.queries, p.value_head_dim);
  return Refusal(properties, p);
}

// A padded 3 x 3 convolution in bf16, with a residual, a bias and this activation.
extern "C" const char* PlanConv(const char* properties, int activation) {
  ConvProblem p;
  p.dtype = CUDNN_DATA_BFLOAT16;
  p.source = {2, 16, 9, 7}, p.weight = {24, 16, 3, 3}, p.result = {2, 24, 9, 7};
  p.window = {{1, 1}, {1, 1}, {1, 1}};
  p.transposed = p.tf32 = false, p.rank = 0, p.has_bias = p.has_residual = true;
  p.activation = activation ? CUDNN_POINTWISE_SWISH_FWD : CUDNN_POINTWISE_RELU_FWD;
  return Refusal(properties, p);
}
