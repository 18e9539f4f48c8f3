#pragma once

#include "core/backend.h"

namespace relax_blas::cudnn {

Kernel* CreateAttentionKernel(const Function& function);
Kernel* CreateConvKernel(const Function& function);

}  // namespace relax_blas::cudnn
