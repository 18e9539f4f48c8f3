#include "cblas/instruction_sets.h"

#include <tvm/ffi/error.h>

#include <cstdlib>
#include <string>

#if defined(__aarch64__)
#include <sys/auxv.h>
#endif

namespace relax_blas {
namespace simd {

// cmake/CPU.cmake compiles those of its architecture.
extern const FloatKernels kFloats_sse2, kFloats_avx2, kFloats_avx512, kFloats_neon;
extern const IntegerKernels kIntegers_sse2, kIntegers_avx2, kIntegers_avx512, kIntegers_avx512_vnni,
    kIntegers_avx2_reduced, kIntegers_avx512_reduced, kIntegers_neon, kIntegers_neon_dotprod;

}  // namespace simd

const InstructionSet& ChooseInstructionSet() {
  using namespace simd;
#if defined(__aarch64__)
  static const InstructionSet kBestFirst[] = {
      {"neon_dotprod", kFloats_neon, kIntegers_neon_dotprod, kIntegers_neon_dotprod,
       (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0},
      {"neon", kFloats_neon, kIntegers_neon, kIntegers_neon, true},
  };
#else
  // Every CPU with AVX2 and FMA also has F16C.
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool has_avx512 = __builtin_cpu_supports("avx512bw") &&
                          __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  static const InstructionSet kBestFirst[] = {
      {"avx512_vnni", kFloats_avx512, kIntegers_avx512_vnni, kIntegers_avx512_vnni,
       has_avx512 && __builtin_cpu_supports("avx512vnni")},
      {"avx512", kFloats_avx512, kIntegers_avx512, kIntegers_avx512_reduced, has_avx512},
      {"avx2", kFloats_avx2, kIntegers_avx2, kIntegers_avx2_reduced, has_avx2},
      {"sse2", kFloats_sse2, kIntegers_sse2, kIntegers_sse2, true},
  };
#endif
  const char* wanted = std::getenv("RELAX_BLAS_CPU_ISA");
  std::string present;
  for (const InstructionSet& each : kBestFirst) {
    if (!each.is_present) continue;
    if (!wanted || !*wanted || wanted == std::string(each.name)) return each;
    present += (present.empty() ? "" : ", ") + std::string(each.name);
  }
  TVM_FFI_THROW(ValueError) << "RELAX_BLAS_CPU_ISA is " << wanted << ", but this CPU has only "
                            << present;
  TVM_FFI_UNREACHABLE();
}

}  // namespace relax_blas
