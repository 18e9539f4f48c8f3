// Lets a compiled function take all its memory from its caller, without a call into Python.
//
// relax_blas/transform/lending.py makes a function ask for its memory here.
#include <tvm/ffi/container/array.h>
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/extra/c_env_api.h>
#include <tvm/ffi/reflection/registry.h>

#include <algorithm>
#include <map>
#include <unordered_set>
#include <utility>

namespace relax_blas {
namespace {

namespace ffi = tvm::ffi;

// What one call has been lent. While it lives, it is the thread's `current`.
class Loans {
 public:
  Loans(DLDevice device, ffi::Optional<ffi::Function> lender)
      : device_(device), lender_(std::move(lender)), outer_(std::exchange(current_, this)) {}
  ~Loans() { current_ = outer_; }
  Loans(const Loans&) = delete;

  static Loans& Current() {
    if (!current_) TVM_FFI_THROW(RuntimeError) << "this function must be given its memory";
    return *current_;
  }

  ffi::Tensor Storage(int64_t bytes) {
    ffi::Tensor storage = Borrow(bytes);
    unclaimed_.insert(storage.data_ptr());
    return storage;
  }

  // Lasts until the next operator asks for the slot: by then its kernels are on the stream.
  void* Workspace(int64_t slot, int64_t bytes) {
    workspaces_.erase(slot);
    return workspaces_.emplace(slot, Borrow(std::max<int64_t>(bytes, 1))).first->second.data_ptr();
  }

  // False for an argument, a constant, or memory that an earlier result has.
  bool Claim(const ffi::Any& result) {
    const auto* tensor = result.as<ffi::TensorObj>();
    return !tensor || unclaimed_.erase(tensor->data);
  }

 private:
  ffi::Tensor Borrow(int64_t bytes) {
    if (lender_) return (*lender_)(bytes).cast<ffi::Tensor>();
    return ffi::Tensor::FromEnvAlloc(TVMFFIEnvTensorAlloc, {&bytes, 1}, {kDLUInt, 8, 1}, device_);
  }

  static inline thread_local Loans* current_ = nullptr;
  const DLDevice device_;
  const ffi::Optional<ffi::Function> lender_;
  Loans* const outer_;
  std::unordered_set<void*> unclaimed_;
  std::map<int64_t, ffi::Tensor> workspaces_;
};

// Takes any tensor on the device, a function from a count of bytes to a tensor, the compiled
// function, and its arguments. Without the lender, the first tensor's framework allocates.
// Returns each result, followed by whether its memory is its own.
void CallLending(ffi::PackedArgs args, ffi::Any* returned) {
  Loans loans(args[0].cast<DLTensor*>()->device, args[1].cast<ffi::Optional<ffi::Function>>());
  ffi::Any result;
  args[2].cast<ffi::Function>().CallPacked(args.Slice(3), &result);
  ffi::Array<ffi::Any> listed;
  const bool several = result.as<ffi::ArrayObj>();
  for (const ffi::Any& each :
       several ? result.cast<ffi::Array<ffi::Any>>() : ffi::Array<ffi::Any>{result}) {
    listed.push_back(each);
    listed.push_back(loans.Claim(each));
  }
  *returned = listed;
}

}  // namespace

TVM_FFI_STATIC_INIT_BLOCK() {
  ffi::reflection::GlobalDef()
      .def_packed("relax_blas.call_lending", CallLending)
      .def("relax_blas.borrow_storage",
           [](ffi::Shape size, DLDataType dtype) {
             return Loans::Current().Storage(size[0] * ((dtype.bits * dtype.lanes + 7) / 8));
           })
      .def("relax_blas.borrow_workspace",
           [](int64_t slot, int64_t bytes) { return Loans::Current().Workspace(slot, bytes); });
}

}  // namespace relax_blas
