// Chooses the kernels of the best instruction set that this CPU has.
#pragma once

#include "cblas/simd/interface.h"

namespace relax_blas {

struct InstructionSet {
  const char* name;
  const simd::FloatKernels& floats;
  // The second are for weights of int8 that are all within 64 of zero.
  const simd::IntegerKernels &integers, &reduced_range;
  bool is_present;
};

// The one that RELAX_BLAS_CPU_ISA names, or else the best. Throws if this CPU lacks the named one.
const InstructionSet& ChooseInstructionSet();

inline const InstructionSet& ChosenInstructionSet() {
  static const InstructionSet& chosen = ChooseInstructionSet();
  return chosen;
}

inline const simd::FloatKernels& Simd() { return ChosenInstructionSet().floats; }
inline const simd::IntegerKernels& IntegerSimd(bool has_reduced_range = false) {
  return has_reduced_range ? ChosenInstructionSet().reduced_range : ChosenInstructionSet().integers;
}

}  // namespace relax_blas
