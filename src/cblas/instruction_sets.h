// Chooses the kernels of the best instruction set that this CPU has.
#pragma once

#include "cblas/simd/interface.h"

namespace relax_blas {

struct InstructionSet {
  const char* name;
  const simd::FloatKernels& floats;
  const simd::IntegerKernels& integers;
  bool is_present;
};

// The one that RELAX_BLAS_CPU_ISA names, or else the best. Throws if this CPU lacks the named one.
const InstructionSet& ChooseInstructionSet();

inline const InstructionSet& ChosenInstructionSet() {
  static const InstructionSet& chosen = ChooseInstructionSet();
  return chosen;
}

inline const simd::FloatKernels& Simd() { return ChosenInstructionSet().floats; }
inline const simd::IntegerKernels& IntegerSimd() { return ChosenInstructionSet().integers; }

}  // namespace relax_blas
