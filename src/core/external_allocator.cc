// An external allocator: a compiled function takes all its memory from its caller, without a call
// into Python. relax_blas/transform/external_allocator.py redirects its allocations here.
#include <tvm/ffi/container/array.h>
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/extra/c_env_api.h>
#include <tvm/ffi/reflection/registry.h>

#include <algorithm>
#include <map>
#include <unordered_set>
#include <utility>

#include "core/huge_pages.h"

namespace relax_blas {
namespace {

namespace ffi = tvm::ffi;

// The allocations of one call. While it lives, it is the thread's `current`.
class Allocations {
 public:
  Allocations(DLDevice device, ffi::Optional<ffi::Function> allocator)
      : device_(device), allocator_(std::move(allocator)), outer_(std::exchange(current_, this)) {}
  ~Allocations() { current_ = outer_; }
  Allocations(const Allocations&) = delete;

  static Allocations& Current() {
    if (!current_) TVM_FFI_THROW(RuntimeError) << "this function must be given its memory";
    return *current_;
  }

  ffi::Tensor Storage(int64_t bytes) {
    ffi::Tensor storage = Allocate(bytes);
    if (device_.device_type == kDLCPU) AdviseHugePages(storage.data_ptr(), bytes);
    unclaimed_.insert(storage.data_ptr());
    return storage;
  }

  // Valid until the next operator asks for the slot. By then this one's kernels are enqueued.
  void* Workspace(int64_t slot, int64_t bytes) {
    workspaces_.erase(slot);
    return workspaces_.emplace(slot, Allocate(std::max<int64_t>(bytes, 1)))
        .first->second.data_ptr();
  }

  // Whether a result owns its memory: false if it aliases an argument, a constant or another
  // result.
  bool Claim(const ffi::Any& result) {
    const auto* tensor = result.as<ffi::TensorObj>();
    return !tensor || unclaimed_.erase(tensor->data);
  }

 private:
  ffi::Tensor Allocate(int64_t bytes) {
    if (allocator_) return (*allocator_)(bytes).cast<ffi::Tensor>();
    return ffi::Tensor::FromEnvAlloc(TVMFFIEnvTensorAlloc, {&bytes, 1}, {kDLUInt, 8, 1}, device_);
  }

  static inline thread_local Allocations* current_ = nullptr;
  const DLDevice device_;
  const ffi::Optional<ffi::Function> allocator_;
  Allocations* const outer_;
  std::unordered_set<void*> unclaimed_;
  std::map<int64_t, ffi::Tensor> workspaces_;
};

// Takes any tensor on the device, an allocator (bytes -> tensor), the compiled function, and its
// arguments. If the allocator is None, the first tensor's framework allocates, through DLPack.
// Returns each result, followed by whether that result is the sole owner of its memory.
void CallWithAllocator(ffi::PackedArgs args, ffi::Any* returned) {
  Allocations allocations(args[0].cast<DLTensor*>()->device,
                          args[1].cast<ffi::Optional<ffi::Function>>());
  ffi::Any result;
  args[2].cast<ffi::Function>().CallPacked(args.Slice(3), &result);
  ffi::Array<ffi::Any> listed;
  const bool several = result.as<ffi::ArrayObj>();
  for (const ffi::Any& each :
       several ? result.cast<ffi::Array<ffi::Any>>() : ffi::Array<ffi::Any>{result}) {
    listed.push_back(each);
    listed.push_back(allocations.Claim(each));
  }
  *returned = listed;
}

}  // namespace

// Stored libraries call the last two by these names.
TVM_FFI_STATIC_INIT_BLOCK() {
  ffi::reflection::GlobalDef()
      .def_packed("relax_blas.call_with_allocator", CallWithAllocator)
      .def("relax_blas.borrow_storage",
           [](ffi::Shape size, DLDataType dtype) {
             return Allocations::Current().Storage(size[0] * ((dtype.bits * dtype.lanes + 7) / 8));
           })
      .def("relax_blas.borrow_workspace", [](int64_t slot, int64_t bytes) {
        return Allocations::Current().Workspace(slot, bytes);
      });
}

}  // namespace relax_blas
