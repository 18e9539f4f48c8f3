#pragma once

#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/function.h>

#include "core/backend.h"

namespace relax_blas {

// Checks a call's arguments against the signature and fills `call`. Returns false if every output
// is empty, so that there is nothing to run.
bool BindArguments(const Function& function, DLDeviceType device_type, ffi::PackedArgs passed,
                   const ffi::Array<ffi::Tensor>& constants, BoundCall& call);

}  // namespace relax_blas
