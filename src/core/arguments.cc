#include "core/arguments.h"

#include <tvm/ffi/container/shape.h>
#include <tvm/ffi/dtype.h>

#include <algorithm>
#include <numeric>

namespace relax_blas {
namespace {

std::string ShapeText(ffi::ShapeView sizes) {
  std::string text;
  for (int64_t size : sizes) text += (text.empty() ? "" : ", ") + std::to_string(size);
  return "[" + text + "]";
}

std::string ShapeText(const std::vector<Size>& sizes, const BoundCall& call) {
  std::vector<int64_t> values;
  for (const Size& size : sizes) values.push_back(call(size));
  return ShapeText(ffi::Shape(values));
}

std::string DeviceText(DLDeviceType type) {
  if (type == kDLCPU) return "cpu";
  if (type == kDLCUDA) return "cuda";
  return type == kDLROCM ? "rocm" : "DLPack device type " + std::to_string(type);
}

int ElementBytes(const DLTensor& tensor) { return (tensor.dtype.bits + 7) / 8; }

int64_t Evaluate(Symbol::Kind kind, int64_t left, int64_t right) {
  if (kind == Symbol::kAdd) return left + right;
  if (kind == Symbol::kSubtract) return left - right;
  if (kind == Symbol::kMin) return std::min(left, right);
  if (kind == Symbol::kMax) return std::max(left, right);
  if (right == 0) return 0;  // A reshape of an empty tensor.
  int64_t remainder = (left % right + right) % right;
  return kind == Symbol::kFloorModulo ? remainder : (left - remainder) / right;
}

class Binder {
 public:
  Binder(const Function& function, ffi::PackedArgs passed, const ffi::Array<ffi::Tensor>& constants)
      : function_(function),
        signature_(function.signature),
        passed_(passed),
        constants_(constants) {}

  bool Bind(DLDeviceType device_type, BoundCall& call) {
    const int count = static_cast<int>(signature_.arguments.size());
    const int expected = count - static_cast<int>(function_.constants.size());
    if (passed_.size() != expected) {
      TVM_FFI_THROW(TypeError) << function_.symbol << " takes " << expected
                               << " arguments, outputs included, but got " << passed_.size();
    }
    if (constants_.size() != function_.constants.size()) {
      TVM_FFI_THROW(RuntimeError) << function_.symbol << " was not given its bound constants; "
                                  << "call it through the executable that it was compiled into";
    }
    call.symbols.clear();
    for (const Symbol& symbol : signature_.symbols) {
      const int64_t left = call(symbol.left), right = call(symbol.right);
      call.symbols.push_back(symbol.kind == Symbol::kAxis ? ShapeOf(static_cast<int>(left))[right]
                                                          : Evaluate(symbol.kind, left, right));
    }
    call.buffers.assign(count, {});
    call.device = {device_type, -1};
    bool has_output = false;
    for (int index = 0; index < count; ++index) {
      CheckShape(index, call);
      if (signature_.arguments[index].is_tensor) call.buffers[index] = CheckTensor(index, call);
      has_output |= signature_.arguments[index].written && call.buffers[index].bytes > 0;
    }
    return has_output;
  }

 private:
  bool IsConstant(int index) const {
    return index >= function_.first_constant() && index < signature_.input_count;
  }

  // Among the passed arguments, which leave out the bound constants.
  int Position(int index) const {
    return index < signature_.input_count ? index : index - static_cast<int>(constants_.size());
  }

  std::string Name(int index) const {
    const std::string role = size_t(index) < function_.roles.size() ? function_.roles[index] : "";
    return function_.symbol + ": argument " + std::to_string(Position(index)) +
           (role.empty() ? "" : " (" + role + ")");
  }

  const DLTensor& TensorOf(int index) const {
    if (IsConstant(index)) return *constants_[index - function_.first_constant()].GetDLTensorPtr();
    auto tensor = passed_[Position(index)].try_cast<DLTensor*>();
    if (!tensor) {
      TVM_FFI_THROW(TypeError) << Name(index) << " must be a tensor, but is "
                               << passed_[Position(index)].GetTypeKey();
    }
    return **tensor;
  }

  ffi::ShapeView ShapeOf(int index) const {
    const Argument& argument = signature_.arguments[index];
    ffi::ShapeView shape;
    if (argument.is_tensor) {
      const DLTensor& tensor = TensorOf(index);
      shape = {tensor.shape, static_cast<size_t>(tensor.ndim)};
    } else if (const auto* values = passed_[Position(index)].as<ffi::ShapeObj>()) {
      shape = {values->data, values->size};
    } else {
      TVM_FFI_THROW(TypeError) << Name(index) << " must be a shape";
    }
    if (shape.size() != argument.shape.size()) {
      TVM_FFI_THROW(ValueError) << Name(index) << " must have rank " << argument.shape.size()
                                << ", but has shape " << ShapeText(shape);
    }
    return shape;
  }

  void CheckShape(int index, const BoundCall& call) const {
    const ffi::ShapeView shape = ShapeOf(index);
    const std::vector<Size>& sizes = signature_.arguments[index].shape;
    auto same = [&](const Size& size, int64_t actual) { return call(size) == actual; };
    if (std::equal(sizes.begin(), sizes.end(), shape.begin(), same)) return;
    TVM_FFI_THROW(ValueError) << Name(index) << " must have shape " << ShapeText(sizes, call)
                              << ", but has " << ShapeText(shape);
  }

  // Returns the bytes that the tensor spans. Throws unless it has the signature's strides.
  int64_t CheckStrides(int index, const DLTensor& tensor, const BoundCall& call) const {
    const int64_t dense_bytes = static_cast<int64_t>(ffi::GetDataSize(tensor));
    const auto& wanted = signature_.arguments[index].strides;
    if (dense_bytes == 0 || (!wanted && ffi::IsContiguous(tensor))) return dense_bytes;
    const ffi::ShapeView shape(tensor.shape, tensor.ndim);
    auto actual = [&](int axis) {
      return tensor.strides ? tensor.strides[axis]
                            : std::accumulate(shape.begin() + axis + 1, shape.end(), int64_t{1},
                                              std::multiplies<>());
    };
    bool matches = wanted.has_value();
    int64_t last = 0;
    for (int axis = 0; matches && axis < tensor.ndim; ++axis) {
      matches = shape[axis] == 1 || actual(axis) == call(wanted->at(axis));
      last += (shape[axis] - 1) * actual(axis);
    }
    if (matches) return (last + 1) * ElementBytes(tensor);
    std::vector<int64_t> given;
    for (int axis = 0; axis < tensor.ndim; ++axis) given.push_back(actual(axis));
    TVM_FFI_THROW(ValueError) << Name(index) << " must "
                              << (wanted ? "have strides " + ShapeText(*wanted, call)
                                         : "be contiguous")
                              << ", but has strides " << ShapeText(ffi::Shape(given))
                              << " for shape " << ShapeText(shape);
    TVM_FFI_UNREACHABLE();
  }

  // The first tensor decides the index of the call's device.
  Buffer CheckTensor(int index, BoundCall& call) const {
    DLDevice& device = call.device;
    const Argument& argument = signature_.arguments[index];
    const DLTensor& tensor = TensorOf(index);
    if (!IsConstant(index)) {
      if (device.device_id < 0) device.device_id = tensor.device.device_id;
      if (tensor.device.device_type != device.device_type ||
          tensor.device.device_id != device.device_id) {
        TVM_FFI_THROW(ValueError) << Name(index) << " must be on " << DeviceText(device.device_type)
                                  << ':' << device.device_id << ", but is on "
                                  << DeviceText(tensor.device.device_type) << ':'
                                  << tensor.device.device_id;
      }
    }
    if (tensor.dtype != argument.dtype) {
      TVM_FFI_THROW(TypeError) << Name(index) << " must have dtype " << argument.dtype
                               << ", but has " << tensor.dtype;
    }
    Buffer buffer{static_cast<char*>(tensor.data) + tensor.byte_offset,
                  CheckStrides(index, tensor, call)};
    if (reinterpret_cast<uintptr_t>(buffer.data) % ElementBytes(tensor)) {
      TVM_FFI_THROW(ValueError) << Name(index) << " must be aligned to its " << ElementBytes(tensor)
                                << "-byte elements";
    }
    return buffer;
  }

  const Function& function_;
  const Signature& signature_;
  ffi::PackedArgs passed_;
  const ffi::Array<ffi::Tensor>& constants_;
};

}  // namespace

bool BindArguments(const Function& function, DLDeviceType device_type, ffi::PackedArgs passed,
                   const ffi::Array<ffi::Tensor>& constants, BoundCall& call) {
  return Binder(function, passed, constants).Bind(device_type, call);
}

}  // namespace relax_blas
