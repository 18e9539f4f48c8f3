// A graph of cuDNN's operations, and the plan that runs it. Neither knows a kind of operation.
//
// This is the C backend API. NVIDIA's C++ frontend emits the same graphs, but takes a minute to
// compile.
#pragma once

#include "cudnn/descriptor.h"

namespace relax_blas::cudnn {

using Extents = std::vector<int64_t>;

struct Tensor {
  Descriptor descriptor;
  Extents shape;
};

// The GPU to plan for: a handle's or, where there is none, one that `properties` describe.
struct Target {
  cudnnHandle_t handle;
  Descriptor properties;
};

// One entry for each spatial axis. The padding is symmetric.
struct Window {
  Extents strides, dilations, padding;
};

// Which of the engines that cuDNN's heuristic lists to take.
struct EngineChoice {
  // Counts the engines that are allowed and that build. If there are fewer, the last is taken.
  int rank = 0;
  // Whether it must accumulate in float32, deterministically, with no Winograd or FFT transform.
  bool is_exact = false;
  bool avoids_tensor_cores = false;
};

struct Plan {
  // Throws if it was refused.
  void Require() const;
  // `pointers[port]` is the address of the tensor at that port.
  void Run(cudnnHandle_t handle, void* const* pointers, void* workspace) const;

  Descriptor descriptor;
  std::vector<int64_t> ports;
  int64_t workspace_bytes;
  std::string refusal;  // Why there is no kernel.
};

// The caller numbers the tensors that it passes, from 1 to kMaxPort. A port is cuDNN's UID.
class Graph {
 public:
  static constexpr int kMaxPort = 31;

  // In device memory, aligned to 16 bytes.
  Tensor Stored(int port, cudnnDataType_t dtype, const Extents& shape, const Extents& strides);
  // In host memory, and read at each run.
  Tensor Scalar(int port, cudnnDataType_t dtype, int rank);
  Tensor Intermediate(const Extents& shape, cudnnDataType_t dtype = CUDNN_DATA_FLOAT,
                      const Extents& strides = {});

  // Each computes in float32 unless told otherwise, and returns its `result`.
  Tensor Matmul(const Tensor& a, const Tensor& b, const Tensor& result);
  Tensor Convolve(const Tensor& x, const Tensor& weight, const Tensor& result, const Window& window,
                  bool transposed);
  Tensor Reduce(cudnnReduceTensorOp_t op, const Tensor& x, const Tensor& result);
  Tensor Pointwise(cudnnPointwiseMode_t op, const std::vector<Tensor>& operands,
                   const Tensor& result, cudnnDataType_t arithmetic = CUDNN_DATA_FLOAT);
  // With a float32 result of the first operand's shape.
  Tensor Pointwise(cudnnPointwiseMode_t op, const std::vector<Tensor>& operands);
  // The int32 index of each element of `x` along an axis.
  Tensor Index(const Tensor& x, int64_t axis);

  // A plan is for these sizes alone. cuDNN's kernel cache is not used, because in 9.19 it reuses
  // an attention kernel for sizes at which that is wrong.
  Plan Build(const Target& target) const;

  EngineChoice choice;

 private:
  Descriptor Describe(int64_t id, cudnnDataType_t dtype, const Extents& shape,
                      const Extents& strides);
  Tensor Apply(Descriptor pointwise, const std::vector<Tensor>& operands, const Tensor& result);

  std::vector<Descriptor> operations_;
  std::vector<int64_t> ports_;
  int64_t last_id_ = kMaxPort;
};

// All that a plan depends on. Each kind of operation has its own.
struct Problem {
  // Equal for problems with the same graph, and for no others of any kind.
  virtual std::vector<int64_t> Key() const = 0;
  virtual Graph MakeGraph() const = 0;

 protected:
  ~Problem() = default;
};

// The strides of a row-major tensor.
Extents Contiguous(const Extents& shape);

}  // namespace relax_blas::cudnn
