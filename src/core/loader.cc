#include "core/loader.h"

#include <dlfcn.h>
#include <tvm/ffi/function.h>
#include <unistd.h>

namespace relax_blas {
namespace {

struct BackendLibrary {
  const char* backend;
  const char* name;
  DLDeviceType device_type;
  const char* build_option;
  const char* remedy;
};

constexpr char kCudaRemedy[] = "Install NVIDIA's libraries with `pip install 'relax-blas[cuda]'`.";
constexpr BackendLibrary kLibraries[] = {
    {"cblas", "cblas", kDLCPU, "RELAX_BLAS_CBLAS",
     "Install OpenBLAS with `pip install scipy-openblas32`."},
    {"cublas", "cuda", kDLCUDA, "RELAX_BLAS_CUDA", kCudaRemedy},
    {"cutlass", "cuda", kDLCUDA, "RELAX_BLAS_CUDA", kCudaRemedy},
    {"cudnn", "cudnn", kDLCUDA, "RELAX_BLAS_CUDNN", kCudaRemedy},
    {"hipblas", "rocm", kDLROCM, "RELAX_BLAS_ROCM", "Install ROCm with hipBLASLt."},
};

const BackendLibrary& LibraryOf(const std::string& backend) {
  for (const BackendLibrary& library : kLibraries) {
    if (backend == library.backend) return library;
  }
  TVM_FFI_THROW(ValueError) << "This release of relax_blas has no backend named \"" << backend
                            << "\". Upgrade relax_blas.";
  TVM_FFI_UNREACHABLE();
}

// The path of `file` beside the core library or, if it is not there, its name for dlopen to search.
std::string Locate(const std::string& file) {
  Dl_info core;
  dladdr(kLibraries, &core);
  std::string path = core.dli_fname;
  path.replace(path.rfind('/') + 1, std::string::npos, file);
  return access(path.c_str(), F_OK) == 0 ? path : file;
}

}  // namespace

DLDeviceType DeviceTypeOf(const std::string& backend) { return LibraryOf(backend).device_type; }

std::unique_ptr<Kernel> CreateKernel(const Function& function) {
  const BackendLibrary& library = LibraryOf(function.backend);
  const std::string file = std::string("librelax_blas_") + library.name + ".so";
  const std::string path = Locate(file);
  // Never closed: kernels, and callbacks from captured graphs, may outlive any module.
  void* handle = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (!handle) {
    // Python knows where pip put the vendor's libraries when they are not beside this package.
    if (auto preload = ffi::Function::GetGlobal("relax_blas.preload")) (*preload)(library.name);
    handle = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  }
  if (!handle) {
    const std::string cause = dlerror();
    const bool missing = cause.rfind(file, 0) == 0;
    TVM_FFI_THROW(RuntimeError) << "Cannot load the " << function.backend << " backend: " << cause
                                << ". "
                                << (missing ? std::string("Build relax_blas with -D") +
                                                  library.build_option + "=ON."
                                            : library.remedy);
  }
  auto* create =
      reinterpret_cast<decltype(&RelaxBlasCreateKernel)>(dlsym(handle, "RelaxBlasCreateKernel"));
  return std::unique_ptr<Kernel>(create(function));
}

}  // namespace relax_blas
