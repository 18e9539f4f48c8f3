#include "cudnn/graph.h"

#include <dlfcn.h>

#include <algorithm>
#include <mutex>
#include <optional>

namespace relax_blas::cudnn {
namespace {

constexpr int kMaxSuggestions = 64;

// cuDNN compiles its kernels with an NVRTC beside it or in a neighbouring wheel. Unless NVRTC's
// second library is on the loader's path or already loaded, NVRTC does not find it.
void LoadCompilerBuiltins() {
  Dl_info cudnn;
  dladdr(reinterpret_cast<void*>(&cudnnGetVersion), &cudnn);
  for (const char* relative : {"", "../../cu13/lib/"}) {
    std::string folder = cudnn.dli_fname;
    folder.replace(folder.rfind('/') + 1, std::string::npos, relative);
    if (void* nvrtc = dlopen((folder + "libnvrtc.so.13").c_str(), RTLD_NOW)) {
      int major = 0, minor = 0;
      reinterpret_cast<int (*)(int*, int*)>(dlsym(nvrtc, "nvrtcVersion"))(&major, &minor);
      dlopen((folder + "libnvrtc-builtins.so.13." + std::to_string(minor)).c_str(), RTLD_NOW);
      return;
    }
  }
}

bool IsAllowed(const Descriptor& configuration, const EngineChoice& choice) {
  if (!choice.is_exact) return true;
  const Descriptor engine =
      configuration.GetParts(CUDNN_ATTR_ENGINECFG_ENGINE, CUDNN_BACKEND_ENGINE_DESCRIPTOR, 1).at(0);
  cudnnBackendNumericalNote_t notes[32];
  int64_t count = 0;
  CheckStatus(cudnnBackendGetAttribute(engine.get(), CUDNN_ATTR_ENGINE_NUMERICAL_NOTE,
                                       CUDNN_TYPE_NUMERICAL_NOTE, std::size(notes), &count, notes),
              "answer a query");
  // The notes between these two mean down-converted inputs or reductions, transforms, or atomics.
  return std::all_of(notes, notes + count, [&](cudnnBackendNumericalNote_t note) {
    return note >= CUDNN_NUMERICAL_NOTE_STRICT_NAN_PROP ||
           (note == CUDNN_NUMERICAL_NOTE_TENSOR_CORE && !choice.avoids_tensor_cores);
  });
}

}  // namespace

Extents Contiguous(const Extents& shape) {
  Extents strides(shape.size(), 1);
  for (size_t axis = shape.size(); --axis;) strides[axis - 1] = strides[axis] * shape[axis];
  return strides;
}

Descriptor Graph::Describe(int64_t id, cudnnDataType_t dtype, const Extents& shape,
                           const Extents& strides) {
  if (id <= kMaxPort) ports_.push_back(id);
  return Descriptor(CUDNN_BACKEND_TENSOR_DESCRIPTOR)
      .Set(CUDNN_ATTR_TENSOR_UNIQUE_ID, id)
      .Set(CUDNN_ATTR_TENSOR_DATA_TYPE, dtype)
      .Set(CUDNN_ATTR_TENSOR_DIMENSIONS, shape)
      .Set(CUDNN_ATTR_TENSOR_STRIDES, strides)
      .Set(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, int64_t{16});
}

Tensor Graph::Stored(int port, cudnnDataType_t dtype, const Extents& shape,
                     const Extents& strides) {
  return {Describe(port, dtype, shape, strides).Finalize(), shape};
}

Tensor Graph::Scalar(int port, cudnnDataType_t dtype, int rank) {
  const Extents ones(rank, 1);
  return {Describe(port, dtype, ones, ones).Set(CUDNN_ATTR_TENSOR_IS_BY_VALUE, true).Finalize(),
          ones};
}

Tensor Graph::Intermediate(const Extents& shape, cudnnDataType_t dtype, const Extents& strides) {
  Descriptor tensor =
      Describe(++last_id_, dtype, shape, strides.empty() ? Contiguous(shape) : strides);
  return {tensor.Set(CUDNN_ATTR_TENSOR_IS_VIRTUAL, true).Finalize(), shape};
}

Tensor Graph::Matmul(const Tensor& a, const Tensor& b, const Tensor& result) {
  Descriptor matmul(CUDNN_BACKEND_MATMUL_DESCRIPTOR);
  matmul.Set(CUDNN_ATTR_MATMUL_COMP_TYPE, CUDNN_DATA_FLOAT).Finalize();
  operations_.emplace_back(CUDNN_BACKEND_OPERATION_MATMUL_DESCRIPTOR)
      .Set(CUDNN_ATTR_OPERATION_MATMUL_DESC, matmul)
      .Set(CUDNN_ATTR_OPERATION_MATMUL_ADESC, a.descriptor)
      .Set(CUDNN_ATTR_OPERATION_MATMUL_BDESC, b.descriptor)
      .Set(CUDNN_ATTR_OPERATION_MATMUL_CDESC, result.descriptor)
      .Finalize();
  return result;
}

Tensor Graph::Convolve(const Tensor& x, const Tensor& weight, const Tensor& result,
                       const Window& window, bool transposed) {
  Descriptor convolution(CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR);
  convolution.Set(CUDNN_ATTR_CONVOLUTION_COMP_TYPE, CUDNN_DATA_FLOAT)
      .Set(CUDNN_ATTR_CONVOLUTION_CONV_MODE, CUDNN_CROSS_CORRELATION)
      .Set(CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS, static_cast<int64_t>(window.strides.size()))
      .Set(CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES, window.strides)
      .Set(CUDNN_ATTR_CONVOLUTION_DILATIONS, window.dilations)
      .Set(CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS, window.padding)
      .Set(CUDNN_ATTR_CONVOLUTION_POST_PADDINGS, window.padding)
      .Finalize();
  if (transposed) {
    operations_.emplace_back(CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR)
        .Set(CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_CONV_DESC, convolution)
        .Set(CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DY, x.descriptor)
        .Set(CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_W, weight.descriptor)
        .Set(CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DX, result.descriptor)
        .Set(CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_ALPHA, 1.0f)
        .Set(CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_BETA, 0.0f)
        .Finalize();
  } else {
    operations_.emplace_back(CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR)
        .Set(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_CONV_DESC, convolution)
        .Set(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_X, x.descriptor)
        .Set(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_W, weight.descriptor)
        .Set(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_Y, result.descriptor)
        .Set(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_ALPHA, 1.0f)
        .Set(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_BETA, 0.0f)
        .Finalize();
  }
  return result;
}

Tensor Graph::Reduce(cudnnReduceTensorOp_t op, const Tensor& x, const Tensor& result) {
  Descriptor reduction(CUDNN_BACKEND_REDUCTION_DESCRIPTOR);
  reduction.Set(CUDNN_ATTR_REDUCTION_OPERATOR, op)
      .Set(CUDNN_ATTR_REDUCTION_COMP_TYPE, CUDNN_DATA_FLOAT)
      .Finalize();
  operations_.emplace_back(CUDNN_BACKEND_OPERATION_REDUCTION_DESCRIPTOR)
      .Set(CUDNN_ATTR_OPERATION_REDUCTION_DESC, reduction)
      .Set(CUDNN_ATTR_OPERATION_REDUCTION_XDESC, x.descriptor)
      .Set(CUDNN_ATTR_OPERATION_REDUCTION_YDESC, result.descriptor)
      .Finalize();
  return result;
}

Tensor Graph::Apply(Descriptor pointwise, const std::vector<Tensor>& operands,
                    const Tensor& result) {
  constexpr Descriptor::Name kOperands[] = {CUDNN_ATTR_OPERATION_POINTWISE_XDESC,
                                            CUDNN_ATTR_OPERATION_POINTWISE_BDESC,
                                            CUDNN_ATTR_OPERATION_POINTWISE_TDESC};
  Descriptor& operation = operations_.emplace_back(CUDNN_BACKEND_OPERATION_POINTWISE_DESCRIPTOR);
  operation.Set(CUDNN_ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR, pointwise.Finalize());
  for (size_t i = 0; i < operands.size(); ++i) operation.Set(kOperands[i], operands[i].descriptor);
  operation.Set(CUDNN_ATTR_OPERATION_POINTWISE_YDESC, result.descriptor).Finalize();
  return result;
}

Tensor Graph::Pointwise(cudnnPointwiseMode_t op, const std::vector<Tensor>& operands,
                        const Tensor& result, cudnnDataType_t arithmetic) {
  Descriptor pointwise(CUDNN_BACKEND_POINTWISE_DESCRIPTOR);
  pointwise.Set(CUDNN_ATTR_POINTWISE_MODE, op).Set(CUDNN_ATTR_POINTWISE_MATH_PREC, arithmetic);
  if (op == CUDNN_POINTWISE_RELU_FWD)
    pointwise.Set(CUDNN_ATTR_POINTWISE_NAN_PROPAGATION, CUDNN_PROPAGATE_NAN);
  return Apply(pointwise, operands, result);
}

Tensor Graph::Pointwise(cudnnPointwiseMode_t op, const std::vector<Tensor>& operands) {
  return Pointwise(op, operands, Intermediate(operands.front().shape));
}

Tensor Graph::Index(const Tensor& x, int64_t axis) {
  Descriptor pointwise(CUDNN_BACKEND_POINTWISE_DESCRIPTOR);
  pointwise.Set(CUDNN_ATTR_POINTWISE_MODE, CUDNN_POINTWISE_GEN_INDEX)
      .Set(CUDNN_ATTR_POINTWISE_MATH_PREC, CUDNN_DATA_FLOAT)
      .Set(CUDNN_ATTR_POINTWISE_AXIS, axis);
  return Apply(pointwise, {x}, Intermediate(x.shape, CUDNN_DATA_INT32));
}

Plan Graph::Build(const Target& target) const {
  static std::once_flag once;
  std::call_once(once, LoadCompilerBuiltins);
  Descriptor graph(CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR);
  graph.Set(CUDNN_ATTR_OPERATIONGRAPH_OPS, operations_);
  if (target.handle) graph.Set(CUDNN_ATTR_OPERATIONGRAPH_HANDLE, target.handle);

  std::string refusal;
  auto finalizes = [&](const Descriptor& descriptor) {
    const cudnnStatus_t status = cudnnBackendFinalize(descriptor.get());
    if (status != CUDNN_STATUS_SUCCESS && refusal.empty()) refusal = Explain(status);
    return status == CUDNN_STATUS_SUCCESS;
  };
  const bool is_valid = finalizes(graph);
  std::optional<Plan> chosen;
  int rank = 0;
  for (cudnnBackendHeurMode_t mode : {CUDNN_HEUR_MODE_A, CUDNN_HEUR_MODE_FALLBACK}) {
    if (!is_valid || chosen) break;
    Descriptor heuristic(CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR);
    heuristic.Set(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, graph)
        .Set(CUDNN_ATTR_ENGINEHEUR_MODE, mode);
    if (!target.handle) heuristic.Set(CUDNN_ATTR_ENGINEHEUR_DEVICEPROP, target.properties);
    if (!finalizes(heuristic)) continue;
    for (const Descriptor& engine : heuristic.GetParts(
             CUDNN_ATTR_ENGINEHEUR_RESULTS, CUDNN_BACKEND_ENGINECFG_DESCRIPTOR, kMaxSuggestions)) {
      Descriptor plan(CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR);
      plan.Set(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, engine);
      if (!IsAllowed(engine, choice) || !finalizes(plan)) continue;
      chosen = {plan, ports_, plan.GetInteger(CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE), ""};
      if (rank++ == choice.rank) break;
    }
  }
  return chosen ? *chosen
                : Plan{{}, {}, 0, refusal.empty() ? Explain(CUDNN_STATUS_NOT_SUPPORTED) : refusal};
}

void Plan::Require() const {
  if (refusal.empty()) return;
  TVM_FFI_THROW(RuntimeError) << "cuDNN has no kernel for this call on this GPU. Compile the model "
                                 "for this architecture, or without the cudnn backend. "
                              << refusal;
}

void Plan::Run(cudnnHandle_t handle, void* const* pointers, void* workspace) const {
  void* used[Graph::kMaxPort];
  for (size_t index = 0; index < ports.size(); ++index) used[index] = pointers[ports[index]];
  Descriptor arguments(CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR);
  arguments.Set(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, ports)
      .Set(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, used, ports.size())
      .Set(CUDNN_ATTR_VARIANT_PACK_WORKSPACE, workspace)
      .Finalize();
  CheckStatus(cudnnBackendExecute(handle, descriptor.get(), arguments.get()), "launch a kernel");
}

}  // namespace relax_blas::cudnn
