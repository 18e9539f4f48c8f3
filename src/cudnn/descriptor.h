// An object of cuDNN's backend API, on which attributes are set until it is finalized.
#pragma once

#include <cudnn_graph.h>
#include <tvm/ffi/error.h>

#include <memory>
#include <string>
#include <vector>

namespace relax_blas::cudnn {

// cuDNN's account of the thread's last failure.
inline std::string Explain(cudnnStatus_t status) {
  char detail[1024] = "";
  cudnnGetLastErrorString(detail, sizeof(detail));
  return std::string(cudnnGetErrorString(status)) + (*detail ? ": " : "") + detail;
}

inline void CheckStatus(cudnnStatus_t status, const char* action) {
  if (status == CUDNN_STATUS_SUCCESS) return;
  TVM_FFI_THROW(RuntimeError) << "cuDNN could not " << action << ": " << Explain(status);
}

// Copies refer to one object, which keeps alive the descriptors that were set on it.
class Descriptor {
 public:
  using Name = cudnnBackendAttributeName_t;

  Descriptor() = default;
  explicit Descriptor(cudnnBackendDescriptorType_t type) : object_(std::make_shared<Object>()) {
    CheckStatus(cudnnBackendCreateDescriptor(type, &object_->raw), "make a descriptor");
  }

  cudnnBackendDescriptor_t get() const { return object_->raw; }

  template <typename T>
  Descriptor& Set(Name name, const T* values, int64_t count) {
    CheckStatus(cudnnBackendSetAttribute(get(), name, TypeOf(*values), count, values),
                "describe an operation");
    return *this;
  }
  template <typename T>
  Descriptor& Set(Name name, const T& value) {
    return Set(name, &value, 1);
  }
  template <typename T>
  Descriptor& Set(Name name, const std::vector<T>& values) {
    return Set(name, values.data(), values.size());
  }
  Descriptor& Set(Name name, const Descriptor& part) { return Set(name, std::vector{part}); }
  Descriptor& Set(Name name, const std::vector<Descriptor>& parts) {
    object_->parts.insert(object_->parts.end(), parts.begin(), parts.end());
    CheckStatus(cudnnBackendSetAttribute(get(), name, CUDNN_TYPE_BACKEND_DESCRIPTOR, parts.size(),
                                         Raw(parts).data()),
                "describe an operation");
    return *this;
  }

  Descriptor& Finalize() {
    CheckStatus(cudnnBackendFinalize(get()), "accept an operation");
    return *this;
  }

  int64_t GetInteger(Name name) const {
    int64_t value = 0;
    CheckStatus(cudnnBackendGetAttribute(get(), name, CUDNN_TYPE_INT64, 1, nullptr, &value),
                "answer a query");
    return value;
  }

  // The first `most` of an attribute's descriptors, which are of this type.
  std::vector<Descriptor> GetParts(Name name, cudnnBackendDescriptorType_t type, int most) const {
    std::vector<Descriptor> parts;
    while (static_cast<int>(parts.size()) < most) parts.emplace_back(type);
    int64_t count = 0;
    CheckStatus(cudnnBackendGetAttribute(get(), name, CUDNN_TYPE_BACKEND_DESCRIPTOR, most, &count,
                                         Raw(parts).data()),
                "answer a query");
    if (count < most) parts.resize(count);
    for (Descriptor& part : parts) part.object_->parts.push_back(*this);
    return parts;
  }

 private:
  struct Object {
    ~Object() {
      if (raw) cudnnBackendDestroyDescriptor(raw);
    }
    cudnnBackendDescriptor_t raw = nullptr;
    std::vector<Descriptor> parts;
  };

  static std::vector<cudnnBackendDescriptor_t> Raw(const std::vector<Descriptor>& descriptors) {
    std::vector<cudnnBackendDescriptor_t> raw;
    for (const Descriptor& descriptor : descriptors) raw.push_back(descriptor.get());
    return raw;
  }

  static auto TypeOf(bool) { return CUDNN_TYPE_BOOLEAN; }
  static auto TypeOf(char) { return CUDNN_TYPE_CHAR; }
  static auto TypeOf(int64_t) { return CUDNN_TYPE_INT64; }
  static auto TypeOf(float) { return CUDNN_TYPE_FLOAT; }
  static auto TypeOf(cudnnConvolutionMode_t) { return CUDNN_TYPE_CONVOLUTION_MODE; }
  static auto TypeOf(cudnnNanPropagation_t) { return CUDNN_TYPE_NAN_PROPOGATION; }
  static auto TypeOf(void*) { return CUDNN_TYPE_VOID_PTR; }
  static auto TypeOf(cudnnHandle_t) { return CUDNN_TYPE_HANDLE; }
  static auto TypeOf(cudnnDataType_t) { return CUDNN_TYPE_DATA_TYPE; }
  static auto TypeOf(cudnnPointwiseMode_t) { return CUDNN_TYPE_POINTWISE_MODE; }
  static auto TypeOf(cudnnReduceTensorOp_t) { return CUDNN_TYPE_REDUCTION_OPERATOR_TYPE; }
  static auto TypeOf(cudnnBackendHeurMode_t) { return CUDNN_TYPE_HEUR_MODE; }

  std::shared_ptr<Object> object_;
};

}  // namespace relax_blas::cudnn
