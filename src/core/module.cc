// The serializable tvm-ffi module that holds one offloaded function.
#include <tvm/ffi/extra/module.h>
#include <tvm/ffi/reflection/registry.h>

#include <atomic>
#include <mutex>

#include "core/arguments.h"
#include "core/formats/upgrade.h"
#include "core/loader.h"
#include "core/payload.h"

namespace relax_blas {
namespace {

Function ParseFunction(Payload payload) {
  const auto header = ffi::json::Parse(payload.sections.front()).cast<ffi::json::Object>();
  payload.sections.erase(payload.sections.begin());
  const Json json(formats::Upgraded(header, payload.format));
  return {{json}, payload.format, std::move(payload.sections)};
}

class OffloadedModule final : public ffi::ModuleObj {
 public:
  explicit OffloadedModule(Payload payload)
      : header_(payload.sections.front()),
        function_(ParseFunction(std::move(payload))),
        device_type_(DeviceTypeOf(function_.backend)) {}

  const char* kind() const final { return "relax_blas"; }

  int GetPropertyMask() const final {
    return ffi::Module::kBinarySerializable | ffi::Module::kRunnable;
  }

  ffi::String InspectSource(const ffi::String&) const final { return header_; }

  ffi::Bytes SaveToBytes() const final {
    std::vector<std::string> sections{header_};
    sections.insert(sections.end(), function_.binaries.begin(), function_.binaries.end());
    return PackPayload({function_.format, std::move(sections)});
  }

  ffi::Optional<ffi::Function> GetFunction(const ffi::String& name) final {
    // Each function keeps the module alive.
    const Self self{ffi::Module(ffi::details::ObjectUnsafe::ObjectPtrFromUnowned<ModuleObj>(this))};
    if (name == function_.symbol) {
      return ffi::Function::FromPacked(
          [self](ffi::PackedArgs args, ffi::Any*) { self->Run(args); });
    }
    if (name == "get_payload") {
      return ffi::Function::FromTyped([self] { return self->SaveToBytes(); });
    }
    // TVM's constant loader asks for these three.
    if (name == "get_symbol") {
      return ffi::Function::FromTyped([self] { return self->function_.symbol; });
    }
    if (name == "get_const_vars") {
      return ffi::Function::FromTyped([self] { return self->function_.json.At("constants"); });
    }
    if (name == "__init_" + function_.symbol) {
      return ffi::Function::FromTyped([self](ffi::Array<ffi::Tensor> constants) {
        if (self->constants_.empty()) self->constants_ = constants;
        return 0;
      });
    }
    return std::nullopt;
  }

 private:
  struct Self {
    ffi::Module module;
    OffloadedModule* operator->() const {
      return static_cast<OffloadedModule*>(module.operator->());
    }
  };

  void Run(ffi::PackedArgs args) {
    static thread_local BoundCall call;  // Keeps its capacity, so a warm call allocates nothing.
    if (BindArguments(function_, device_type_, args, constants_, call)) GetKernel().Run(call);
  }

  Kernel& GetKernel() {
    if (!ready_.load(std::memory_order_acquire)) {
      // Created outside the lock, because loading may wait for Python's GIL.
      std::unique_ptr<Kernel> kernel = CreateKernel(function_);
      std::lock_guard lock(mutex_);
      if (!kernel_) kernel_ = std::move(kernel);
      ready_.store(true, std::memory_order_release);
    }
    return *kernel_;
  }

  std::string header_;
  Function function_;
  DLDeviceType device_type_;
  ffi::Array<ffi::Tensor> constants_;
  std::mutex mutex_;
  std::atomic<bool> ready_{false};
  std::unique_ptr<Kernel> kernel_;
};

ffi::Module Create(Payload payload) {
  return ffi::Module(ffi::make_object<OffloadedModule>(std::move(payload)));
}

}  // namespace

TVM_FFI_STATIC_INIT_BLOCK() {
  ffi::reflection::GlobalDef()
      .def("relax_blas.create_module",
           [](const ffi::Array<ffi::Bytes>& sections) {
             return Create({kFormatVersion, {sections.begin(), sections.end()}});
           })
      .def("ffi.Module.load_from_bytes.relax_blas", [](const ffi::Bytes& payload) {
        return Create(UnpackPayload({payload.data(), payload.size()}));
      });
}

}  // namespace relax_blas
