// The hipblas backend: the shared Lt kernel, within hipBLASLt's limits.
#include <algorithm>
#include <climits>

#include "gpu/lt_kernel.h"

namespace relax_blas {
namespace {

// hipblasLtCreate ends the process if there is no GPU, so this comes before it.
hipError_t FindGpu() {
  int count = 0;
  const hipError_t error = hipGetDeviceCount(&count);
  return error == hipSuccess && count == 0 ? hipErrorNoDevice : error;
}

class HipblasKernel final : public LtKernel {
 public:
  explicit HipblasKernel(const Function& function)
      : LtKernel(function), has_tf32_(function.plan.Get<bool>("has_tf32")) {}

 private:
  // Its kernels take strides as 32-bit numbers.
  bool StridesBatch(const GpuCall& call) const final {
    auto fits = [&](const Operand& operand) {
      return std::all_of(operand.strides.begin(), operand.strides.end() - 2,
                         [&](const Size& stride) { return call.arguments(stride) <= INT_MAX; });
    };
    return LtKernel::StridesBatch(call) && fits(gemm_.a.operand) && fits(product_.b.operand) &&
           fits(*product_.output) &&
           !product_.epilogue.AnyOperand([&](const Operand& operand) { return !fits(operand); });
  }

  bool Multiply(const Slice& slice, LtProblem problem) final {
    problem.tf32 &= has_tf32_;
    return RunFused(slice, problem);
  }

  bool has_tf32_;
};

}  // namespace

// We know of no such faults in hipBLASLt.
bool vendor::IsSound(const hipblasLtMatmulAlgo_t&, const LtProblem&) { return true; }
void vendor::CheckCanPlan() {}

}  // namespace relax_blas

relax_blas::Kernel* RelaxBlasCreateKernel(const relax_blas::Function& function) {
  relax_blas::Check(relax_blas::FindGpu(), "find a GPU");
  return new relax_blas::HipblasKernel(function);
}

// Only a handle knows the loaded library's version; without a GPU, this is that of the headers.
extern "C" RELAX_BLAS_EXPORT int64_t RelaxBlasHipblasLtVersion() {
  hipblasLtHandle_t handle = nullptr;
  if (relax_blas::FindGpu() != hipSuccess || hipblasLtCreate(&handle) != HIPBLAS_STATUS_SUCCESS) {
    static_cast<void>(hipGetLastError());
    return HIPBLASLT_VERSION_MAJOR * 100000 + HIPBLASLT_VERSION_MINOR * 100 +
           HIPBLASLT_VERSION_PATCH;
  }
  const int64_t version = relax_blas::vendor::LibraryVersion(handle);
  hipblasLtDestroy(handle);
  return version;
}
