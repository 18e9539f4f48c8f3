// Launches the kernels that a module embeds, one for each architecture and range of M.
#pragma once

#include <atomic>

#include "cuda/kernels.h"

namespace relax_blas {

class EmbeddedKernel : public GpuKernel {
 protected:
  // Each binary exports a function named `entry`.
  EmbeddedKernel(const Function& function, const char* entry);

  // The entry point for this call's GPU and M. Its binary is loaded on first use.
  void* Entry(const GpuCall& call);
  // Throws the error message that an entry point returned, unless that is null.
  void CheckLaunch(const char* error) const;
  // The `workspace` callback of the entry's ABI. Its context is the call's `Scratch`.
  static void* Workspace(void* scratch, int64_t bytes);

 private:
  const char* entry_name_;
  const Size m_;
  std::map<int, Buckets> binaries_;
  std::vector<std::atomic<void*>> entries_;
};

}  // namespace relax_blas
