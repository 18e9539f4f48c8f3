#pragma once

#include "core/backend.h"

namespace relax_blas {

Kernel* CreateCblasAttention(const Function& function);
Kernel* CreateCblasConv(const Function& function);
Kernel* CreateCblasGemm(const Function& function);
Kernel* CreateCblasPagedAttention(const Function& function);
Kernel* CreateCblasRows(const Function& function);

}  // namespace relax_blas
