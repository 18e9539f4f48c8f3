// What every GPU backend does around its launches: it follows the caller's device and stream,
// uploads bound constants, and copies arguments that are not aligned.
#pragma once

#include <map>
#include <typeindex>

#include "core/backend.h"
#include "gpu/lt_library.h"

namespace relax_blas {

// Shared by the live modules of one context, and released with the last.
class SharedResources {
 public:
  static std::shared_ptr<SharedResources> Get(const Context& context);
  explicit SharedResources(const Context& context) : context_(context) {}

  LtLibrary& lt();
  bool has_lt();
  StreamArenas& arenas() { return arenas_; }
  // Per-context state of a backend in another shared library, such as cuDNN's. Made on first use.
  template <typename State>
  State& Extension() {
    std::lock_guard lock(mutex_);
    std::shared_ptr<void>& state = extensions_[typeid(State)];
    if (!state) state = std::make_shared<State>(context_);
    return *static_cast<State*>(state.get());
  }

 private:
  Context context_;
  std::mutex mutex_;
  std::unique_ptr<LtLibrary> lt_;
  std::map<std::type_index, std::shared_ptr<void>> extensions_;
  StreamArenas arenas_;
};

// A call whose device is current, and whose buffers are on it, aligned to 16 bytes.
struct GpuCall {
  const BoundCall& arguments;
  SharedResources& shared;
  Stream stream;
  Scratch& scratch;

  int device() const { return arguments.device.device_id; }
};

class RELAX_BLAS_EXPORT GpuKernel : public Kernel {
 public:
  explicit GpuKernel(const Function& function) : function_(function) {}

  void Run(BoundCall& call) final;

 protected:
  virtual void Launch(const GpuCall& call) = 0;

  const Function& function_;

 private:
  // What this function keeps in one context.
  struct Resident {
    std::shared_ptr<SharedResources> shared;
    std::vector<std::unique_ptr<DeviceMemory>> constants;
  };

  const Resident& GetResident(const Context& context, const BoundCall& call);

  std::mutex mutex_;
  std::map<uint64_t, Resident> residents_;  // By the context's id.
};

// The tuned choice for each range of M: the first whose bound is not exceeded, else the last.
class Buckets {
 public:
  explicit Buckets(const std::vector<Json>& buckets) {
    for (const Json& each : buckets) choices_[each.Get<int64_t>("max_m")] = each.Get<int>("choice");
  }

  int For(int64_t m) const {
    auto found = choices_.lower_bound(m);
    return found == choices_.end() ? choices_.rbegin()->second : found->second;
  }

 private:
  std::map<int64_t, int> choices_;
};

}  // namespace relax_blas
