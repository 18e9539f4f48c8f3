// The one entry through which the runtime calls a generated kernel of any kind.
//
// A kernel is a shared object that defines RELAX_BLAS_ENTRY. The runtime knows nothing of what it
// computes: the module's plan lists the arguments and the sizes to pass, which arguments.h reads
// into named fields. Exported libraries embed such objects, so a change here needs a new version of
// the payload's format.
#pragma once

#include <cstdint>

namespace relax_blas::abi {

struct Call {
  // Checked against the signature, on the current device, and aligned to 16 bytes. At least one
  // tensor that is written has an element.
  void* const* buffers;
  // The plan's sizes, with this call's values for the symbols.
  const int64_t* sizes;
  void* stream;
  int device, sm_count;
  // Returns device memory that is safe to use on `stream` until the next call.
  void* (*workspace)(void* context, int64_t bytes);
  void* context;
};

// Enqueues the work and returns null, or returns what went wrong. Threads may call it at once.
using Entry = const char* (*)(const Call& call);
constexpr char kEntryName[] = "relax_blas_entry";

}  // namespace relax_blas::abi

#define RELAX_BLAS_ENTRY \
  extern "C" __attribute__((visibility("default"))) const char* relax_blas_entry
