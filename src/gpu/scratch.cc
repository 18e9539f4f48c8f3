#include "gpu/scratch.h"

#include <algorithm>

namespace relax_blas {
namespace {

// Nothing says when a stream is destroyed, so the least recently used arena is dropped.
constexpr size_t kMaxStreams = 64;

// The arenas of captured graphs, which may outlive every module.
class GraphArenas {
 public:
  // Never destroyed: a graph may call back during process exit.
  static GraphArenas& Global() {
    static auto* arenas = new GraphArenas;
    return *arenas;
  }

  std::shared_ptr<Arena> Get(const Context& context, Stream stream, unsigned long long capture,
                             GPU(Graph_t) graph) {
    std::lock_guard lock(mutex_);
    std::shared_ptr<Arena> arena;
    for (const auto& other : arenas_) {
      if (other->context.id != context.id) continue;
      if (other->graph_destroyed) {
        arena = other;
      } else if (other->key == capture && other->stream == stream) {
        return other;
      }
    }
    if (!arena) arena = arenas_.emplace_back(std::make_shared<Arena>());
    arena->context = context;
    arena->key = capture;
    arena->stream = stream;
    arena->graph_destroyed = false;
    // The callback may not call the driver, so it leaves the memory for FreeUnused.
    auto on_destroy = [](void* owned) {
      static_cast<Arena*>(owned)->graph_destroyed = true;
      Global().has_unused_ = true;
    };
    CaptureExemption exemption;
    GPU(UserObject_t) owner;
    Check(
        GPU(UserObjectCreate)(&owner, arena.get(), on_destroy, 1, GPU(UserObjectNoDestructorSync)),
        "tie memory to a graph");
    Check(GPU(GraphRetainUserObject)(graph, owner, 1, GPU(GraphUserObjectMove)),
          "tie memory to a graph");
    return arena;
  }

  void FreeUnused() {
    if (!has_unused_.exchange(false)) return;
    std::lock_guard lock(mutex_);
    arenas_.remove_if([](const auto& arena) { return arena->graph_destroyed.load(); });
  }

 private:
  std::mutex mutex_;
  std::list<std::shared_ptr<Arena>> arenas_;
  std::atomic<bool> has_unused_{false};
};

// Rounds up to a size class, so that a growing shape reallocates rarely.
int64_t RoundUp(int64_t bytes) {
  int64_t step = 1 << 16;
  while (step * 8 < bytes) step *= 2;
  return (bytes + step - 1) / step * step;
}

}  // namespace

StreamArenas::~StreamArenas() { GraphArenas::Global().FreeUnused(); }

std::shared_ptr<Arena> StreamArenas::Get(const Context& context, Stream stream) {
  GraphArenas::Global().FreeUnused();
  unsigned long long id = 0;
  Check(vendor::StreamId(stream, &id), "identify the stream");
  std::lock_guard lock(mutex_);
  auto found = std::find_if(recent_first_.begin(), recent_first_.end(),
                            [&](const auto& arena) { return arena->key == id; });
  if (found != recent_first_.end()) {
    recent_first_.splice(recent_first_.begin(), recent_first_, found);
  } else {
    if (recent_first_.size() == kMaxStreams) recent_first_.pop_back();
    Arena& arena = *recent_first_.emplace_front(std::make_shared<Arena>());
    arena.context = context;
    arena.key = id;
  }
  return recent_first_.front();
}

Arena& Scratch::arena() {
  if (!arena_) {
    GPU(StreamCaptureStatus) status;
    unsigned long long capture = 0;
    GPU(Graph_t) graph = nullptr;
    Check(vendor::CaptureInfo(stream_, &status, &capture, &graph), "query the stream");
    capturing_ = status == GPU(StreamCaptureStatusActive);
    arena_ = capturing_ ? GraphArenas::Global().Get(context_, stream_, capture, graph)
                        : arenas_.Get(context_, stream_);
    lock_ = std::unique_lock(arena_->mutex);
  }
  return *arena_;
}

char* Scratch::Get(int slot, int64_t bytes) {
  if (static_cast<int>(arena().slots.size()) <= slot) arena_->slots.resize(slot + 1);
  std::unique_ptr<DeviceMemory>& memory = arena_->slots[slot];
  if (!memory || memory->bytes() < bytes) {
    if (memory && capturing_) arena_->retired.push_back(std::move(memory));
    memory.reset();  // Freeing waits for the work that uses it.
    memory = std::make_unique<DeviceMemory>(context_, RoundUp(std::max<int64_t>(bytes, 1)));
  }
  return memory->data();
}

}  // namespace relax_blas
