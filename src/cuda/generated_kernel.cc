#include "cuda/generated_kernel.h"

#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <unordered_map>

#include "kernels/abi/entry.h"

namespace relax_blas {
namespace {

// dlopen returns an already loaded object if the path is the same, and file descriptors are reused.
// So each path is made unique by encoding a serial number in redundant "/" and "./".
std::string UniquePath(int descriptor, size_t serial) {
  std::string path = "/proc/self/fd/";
  for (; serial; serial /= 2) path += serial % 2 ? "./" : "/";
  return path + std::to_string(descriptor);
}

// Each distinct binary is loaded once and never unloaded, so running work and captured graphs
// survive their module, and unloading a module cannot fail.
void* Load(const std::string& binary) {
  static auto* mutex = new std::mutex;
  static auto* loaded = new std::unordered_map<std::string, void*>;
  std::lock_guard lock(*mutex);
  if (auto found = loaded->find(binary); found != loaded->end()) return found->second;

  const int descriptor = memfd_create("relax_blas_kernel", MFD_CLOEXEC);
  const bool written =
      write(descriptor, binary.data(), binary.size()) == static_cast<ssize_t>(binary.size());
  const std::string write_error = std::strerror(errno);
  CaptureExemption exemption;
  void* handle =
      written ? dlopen(UniquePath(descriptor, loaded->size()).c_str(), RTLD_NOW) : nullptr;
  close(descriptor);
  if (!handle) {
    TVM_FFI_THROW(RuntimeError) << "relax_blas could not load an embedded kernel: "
                                << (written ? dlerror() : write_error);
  }
  return (*loaded)[binary] = handle;
}

// Serves every kind: it passes the buffers and the sizes that the plan lists.
class GeneratedKernel final : public EmbeddedKernel {
 public:
  explicit GeneratedKernel(const Function& function) : EmbeddedKernel(function, abi::kEntryName) {}

 private:
  void Launch(const GpuCall& call) final {
    // They keep their capacity, so that a warm call allocates nothing.
    static thread_local std::vector<void*> buffers;
    static thread_local std::vector<int64_t> sizes;
    buffers.clear();
    sizes.clear();
    for (int index : buffers_) buffers.push_back(call.arguments.buffers.at(index).data);
    for (const Size& size : sizes_) sizes.push_back(call.arguments(size));
    const auto entry = reinterpret_cast<abi::Entry>(Entry(call));
    CheckLaunch(entry({buffers.data(), sizes.data(), call.stream, call.device(),
                       DeviceAttribute(cudaDevAttrMultiProcessorCount, call.device()), Workspace,
                       &call.scratch}));
  }

  const std::vector<int> buffers_ = function_.plan.List<int>("buffers");
  const std::vector<Size> sizes_ = function_.plan.List<Size>("sizes");
};

}  // namespace

EmbeddedKernel::EmbeddedKernel(const Function& function, const char* entry)
    : GpuKernel(function),
      entry_name_(entry),
      m_(function.operation.Get<Size>("m")),
      entries_(function.binaries.size()) {
  for (const Json& item : function.plan.List<Json>("architectures")) {
    binaries_.emplace(item.Get<int>("capability"), Buckets(item.List<Json>("binaries")));
  }
}

void* EmbeddedKernel::Entry(const GpuCall& call) {
  const int capability = Capability(call.device());
  auto found = binaries_.find(capability);
  if (found == binaries_.end()) {
    std::string held;
    for (const auto& entry : binaries_) held += " sm_" + std::to_string(entry.first);
    TVM_FFI_THROW(RuntimeError) << function_.symbol << " has kernels for" << held
                                << ", but this GPU is sm_" << capability
                                << ". Compile the model for this architecture.";
  }
  const int index = found->second.For(call.arguments(m_));
  if (!entries_.at(index)) entries_[index] = dlsym(Load(function_.binaries[index]), entry_name_);
  if (!entries_[index]) CheckLaunch("its kernel has no entry, so the library is damaged");
  return entries_[index];
}

void EmbeddedKernel::CheckLaunch(const char* error) const {
  if (!error) return;
  static_cast<void>(cudaGetLastError());
  TVM_FFI_THROW(RuntimeError) << function_.symbol << " could not launch: " << error;
}

void* EmbeddedKernel::Workspace(void* scratch, int64_t bytes) {
  return static_cast<Scratch*>(scratch)->Get(Scratch::kWorkspace, bytes);
}

Kernel* CreateGeneratedKernel(const Function& function) { return new GeneratedKernel(function); }

}  // namespace relax_blas
