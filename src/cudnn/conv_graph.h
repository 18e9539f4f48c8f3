// cuDNN's graph of a convolution, with the steps that it may fuse. Shapes are (N, C, *pixels).
#pragma once

#include <optional>

#include "cudnn/graph.h"

namespace relax_blas::cudnn {

enum ConvPort { kSource = 1, kWeight, kResult, kChannelBias, kResidual, kConvPorts };

inline Extents ChannelsLast(const Extents& shape) {
  Extents strides(shape.size(), 1);
  int64_t stride = shape[1];
  for (size_t axis = shape.size() - 1; axis > 1; stride *= shape[axis--]) strides[axis] = stride;
  strides[0] = stride;
  return strides;
}

struct ConvProblem final : Problem {
  std::vector<int64_t> Key() const final {
    std::vector<int64_t> key = {-1,   dtype,    transposed,   tf32,
                                rank, has_bias, has_residual, activation ? *activation : -1};
    for (const Extents* each :
         {&source, &weight, &result, &window.strides, &window.dilations, &window.padding}) {
      key.insert(key.end(), each->begin(), each->end());
    }
    return key;
  }

  Graph MakeGraph() const final {
    Graph graph;
    graph.choice = {rank, /*is_exact=*/true,
                    /*avoids_tensor_cores=*/dtype == CUDNN_DATA_FLOAT && !tf32};
    auto stored = [&](ConvPort port, const Extents& shape) {
      return graph.Stored(port, dtype, shape, ChannelsLast(shape));
    };
    int steps_left = has_bias + has_residual + activation.has_value();
    auto next = [&] {
      return steps_left-- ? graph.Intermediate(result, CUDNN_DATA_FLOAT, ChannelsLast(result))
                          : stored(kResult, result);
    };
    const Tensor images = stored(kSource, source), filters = stored(kWeight, weight);
    Tensor x = graph.Convolve(images, filters, next(), window, transposed);
    // cuDNN matches its precompiled engines only in this order: residual, bias, activation.
    if (has_residual)
      x = graph.Pointwise(CUDNN_POINTWISE_ADD, {x, stored(kResidual, result)}, next());
    if (has_bias) {
      Extents channels(result.size(), 1);
      channels[1] = result[1];
      x = graph.Pointwise(CUDNN_POINTWISE_ADD, {x, stored(kChannelBias, channels)}, next());
    }
    if (activation) graph.Pointwise(*activation, {x}, next());
    return graph;
  }

  cudnnDataType_t dtype;
  Extents source, weight, result;
  Window window;
  bool transposed, tf32;
  int rank;
  bool has_bias = false, has_residual = false;
  std::optional<cudnnPointwiseMode_t> activation;
};

}  // namespace relax_blas::cudnn
