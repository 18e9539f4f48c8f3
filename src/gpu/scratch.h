// Temporary device memory. Work that may run at the same time never shares it: each stream has its
// own, and so has each captured graph, which keeps it for as long as the graph lives.
#pragma once

#include <atomic>
#include <list>
#include <mutex>
#include <set>
#include <vector>

#include "gpu/device.h"

namespace relax_blas {

struct Arena {
  Context context;
  unsigned long long key;  // A stream's id, or a capture's.
  Stream stream;
  // Held while a call enqueues, as two threads may use one stream.
  std::mutex mutex;
  std::vector<std::unique_ptr<DeviceMemory>> slots;
  // Outgrown blocks that a graph still refers to.
  std::vector<std::unique_ptr<DeviceMemory>> retired;
  // Whatever else a graph refers to, such as a plan that owns its kernel.
  std::set<std::shared_ptr<void>> kept;
  // The hipBLASLt handle, which owns device memory too.
  std::shared_ptr<void> handle;
  std::atomic<bool> graph_destroyed{false};
};

// The arenas of one context's streams.
class StreamArenas {
 public:
  ~StreamArenas();
  std::shared_ptr<Arena> Get(const Context& context, Stream stream);

 private:
  std::mutex mutex_;
  std::list<std::shared_ptr<Arena>> recent_first_;
};

// One call's access to its arena, which it looks up only if it needs memory.
class Scratch {
 public:
  // A copy of argument i takes slot kArguments + i.
  enum Slot {
    kWorkspace,
    kProduct,
    kA,
    kB,
    kAScale,
    kBScale,
    kZeros,
    kUpcastA,
    kUpcastB,
    kArguments
  };

  Scratch(StreamArenas& arenas, const Context& context, Stream stream)
      : arenas_(arenas), context_(context), stream_(stream) {}

  // Aligned to 256 bytes, and valid until the slot is asked for again.
  RELAX_BLAS_EXPORT char* Get(int slot, int64_t bytes);
  // Locked until the call ends.
  RELAX_BLAS_EXPORT Arena& arena();
  bool capturing() {
    arena();
    return capturing_;
  }

 private:
  StreamArenas& arenas_;
  const Context& context_;
  Stream stream_;
  bool capturing_ = false;
  std::shared_ptr<Arena> arena_;
  std::unique_lock<std::mutex> lock_;
};

}  // namespace relax_blas
