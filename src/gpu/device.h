// Error checks, the current context, and device memory.
#pragma once

#include <cstdint>
#include <memory>

#include "core/export.h"
#include "vendor.h"

namespace relax_blas {

using Stream = GPU(Stream_t);
using vendor::Context;

RELAX_BLAS_EXPORT void Check(GPU(Error_t) error, const char* action);

// Makes a device current for a scope. If the caller's context is on that device, it stays.
class DeviceScope {
 public:
  explicit DeviceScope(int device);
  ~DeviceScope();
  DeviceScope(const DeviceScope&) = delete;

  const Context& context() const { return context_; }

 private:
  Context previous_, context_;
};

// Permits allocation while this or another thread captures a graph.
class CaptureExemption {
 public:
  CaptureExemption() { Swap(); }
  ~CaptureExemption() { Swap(); }
  CaptureExemption(const CaptureExemption&) = delete;

 private:
  void Swap() { static_cast<void>(GPU(ThreadExchangeStreamCaptureMode)(&mode_)); }

  GPU(StreamCaptureMode) mode_ = GPU(StreamCaptureModeRelaxed);
};

// Whether the vendor's runtime may have been torn down. HIP's cannot be asked: it may crash.
RELAX_BLAS_EXPORT bool ProcessIsExiting();

// Runs `release` in `context`. Nothing is left to release at process exit, or if the context has
// faulted or been destroyed. Errors are cleared, so that later calls do not see them.
template <typename Release>
void ReleaseIn(const Context& context, Release release) noexcept {
  if (ProcessIsExiting()) return;
  CaptureExemption exemption;
  Context previous;
  if (vendor::GetContext(&previous) == GPU(Success) &&
      vendor::SetContext(context) == GPU(Success)) {
    release();
    static_cast<void>(vendor::SetContext(previous));
  }
  static_cast<void>(GPU(GetLastError)());
}

class DeviceMemory {
 public:
  // `context` must be current.
  DeviceMemory(const Context& context, int64_t bytes);
  RELAX_BLAS_EXPORT ~DeviceMemory();
  DeviceMemory(const DeviceMemory&) = delete;

  char* data() const { return static_cast<char*>(data_); }
  int64_t bytes() const { return bytes_; }

 private:
  Context context_;
  int64_t bytes_;
  void* data_ = nullptr;
};

}  // namespace relax_blas
