// The HIP runtime calls that the backend and its tests make.
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <set>
#include <utility>
#include <vector>

#include "state.h"

struct hipUserObject {
  void* data;
  hipHostFn_t destroy;
};

struct ihipGraph {
  unsigned long long id;
  std::vector<std::function<void()>> work;
  std::vector<hipUserObject_t> objects;
};

struct ihipStream_t {
  int device;
  hipGraph_t capture;
};

namespace stand_in {
namespace {

struct Allocation {
  int device;
  int64_t bytes;
};

struct State {
  std::recursive_mutex mutex;
  std::map<std::string, int64_t> values{{"devices", 2}, {"architecture", 0x942}};
  std::multimap<const char*, Allocation> memory;
  std::set<hipStream_t> streams;
  std::string misuses;
  bool torn_down = false;
};

State& state = *new State;
thread_local int current_device = 0;
thread_local hipError_t last_error = hipSuccess;
thread_local hipStreamCaptureMode capture_mode = hipStreamCaptureModeGlobal;

hipError_t Fail(hipError_t error) { return last_error = error; }

bool IsCreated(hipStream_t stream) { return state.streams.count(stream); }

// Allocating and freeing synchronize, which a capture allows only to threads that ask.
bool BreaksCapture(const char* call) {
  if (!AnyStreamCaptures() || capture_mode == hipStreamCaptureModeRelaxed) return false;
  Misuse(std::string(call) + " during a capture");
  return true;
}

}  // namespace

std::unique_lock<std::recursive_mutex> Enter() {
  [[maybe_unused]] static const int registered = std::atexit([] { state.torn_down = true; });
  if (state.torn_down) {
    std::fputs("HIP was called after its teardown\n", stderr);
    std::abort();
  }
  return std::unique_lock(state.mutex);
}

int64_t& Value(const std::string& name) { return state.values[name]; }

void Misuse(const std::string& what) { state.misuses += what + "\n"; }

int CurrentDevice() { return current_device; }

bool Captures(hipStream_t stream) { return IsCreated(stream) && stream->capture; }

bool AnyStreamCaptures() {
  for (hipStream_t stream : state.streams) {
    if (stream->capture) return true;
  }
  return false;
}

bool Accessible(int device, const void* data, int64_t bytes, const std::string& name) {
  const char* first = static_cast<const char*>(data);
  for (const auto& [start, block] : state.memory) {
    if (block.device == device && start <= first && first + bytes <= start + block.bytes)
      return true;
  }
  Misuse(name + " is not within live memory of device " + std::to_string(device));
  return false;
}

bool Enqueue(hipStream_t stream, std::function<void()> work) {
  const bool built_in = !stream || stream == hipStreamPerThread;
  if (!built_in && (!IsCreated(stream) || stream->device != current_device)) return false;
  if (Captures(stream)) {
    stream->capture->work.push_back(std::move(work));
  } else {
    work();
  }
  return true;
}

}  // namespace stand_in

using namespace stand_in;

extern "C" {

const char* hipGetErrorString(hipError_t error) {
  if (error == hipErrorNoDevice) return "no ROCm-capable device is detected";
  if (error == hipErrorInvalidDevice) return "invalid device ordinal";
  return error == hipErrorOutOfMemory ? "out of memory" : "unspecified failure";
}

hipError_t hipGetLastError() {
  const auto lock = Enter();
  return std::exchange(last_error, hipSuccess);
}

hipError_t hipGetDeviceCount(int* count) {
  const auto lock = Enter();
  *count = Value("devices");
  return *count ? hipSuccess : Fail(hipErrorNoDevice);
}

hipError_t hipGetDevice(int* device) {
  const auto lock = Enter();
  *device = current_device;
  return hipSuccess;
}

hipError_t hipSetDevice(int device) {
  const auto lock = Enter();
  if (Value("fail_set_device")) return Fail(hipErrorIllegalAddress);
  if (device < 0 || device >= Value("devices")) return Fail(hipErrorInvalidDevice);
  current_device = device;
  return hipSuccess;
}

hipError_t hipMalloc(void** data, size_t bytes) {
  const auto lock = Enter();
  if (BreaksCapture("hipMalloc")) return Fail(hipErrorStreamCaptureUnsupported);
  if (Value("fail_malloc") || posix_memalign(data, 256, bytes)) return Fail(hipErrorOutOfMemory);
  std::memset(*data, 0xff, bytes);  // NaN, in most types.
  state.memory.emplace(static_cast<char*>(*data), Allocation{current_device, int64_t(bytes)});
  ++Value("allocations");
  ++Value("live_allocations");
  return hipSuccess;
}

hipError_t hipFree(void* data) {
  const auto lock = Enter();
  ++Value("frees");
  if (BreaksCapture("hipFree")) return Fail(hipErrorStreamCaptureUnsupported);
  if (Value("fail_free")) return Fail(hipErrorIllegalAddress);
  if (!Accessible(current_device, data, 1, "freed memory")) return Fail(hipErrorInvalidValue);
  state.memory.erase(static_cast<char*>(data));
  std::free(data);
  --Value("live_allocations");
  return hipSuccess;
}

hipError_t hipMemcpyAsync(void* to, const void* from, size_t bytes, hipMemcpyKind kind,
                          hipStream_t stream) {
  const auto lock = Enter();
  const bool upload = kind == hipMemcpyHostToDevice;
  if (!upload && kind != hipMemcpyDeviceToDevice) return Fail(hipErrorInvalidMemcpyDirection);
  ++Value(upload ? "uploads" : "copies");
  auto copy = [=, device = current_device] {
    if (Accessible(device, to, bytes, "a copy's destination") &&
        (upload || Accessible(device, from, bytes, "a copy's source"))) {
      std::memcpy(to, from, bytes);
    }
  };
  return Enqueue(stream, copy) ? hipSuccess : Fail(hipErrorInvalidHandle);
}

hipError_t hipMemsetAsync(void* data, int value, size_t bytes, hipStream_t stream) {
  const auto lock = Enter();
  auto fill = [=, device = current_device] {
    if (Accessible(device, data, bytes, "filled memory")) std::memset(data, value, bytes);
  };
  return Enqueue(stream, fill) ? hipSuccess : Fail(hipErrorInvalidHandle);
}

hipError_t hipStreamCreateWithFlags(hipStream_t* stream, unsigned) {
  const auto lock = Enter();
  state.streams.insert(*stream = new ihipStream_t{current_device, nullptr});
  ++Value("live_streams");
  return hipSuccess;
}

hipError_t hipStreamDestroy(hipStream_t stream) {
  const auto lock = Enter();
  if (!state.streams.erase(stream)) return Fail(hipErrorInvalidHandle);
  delete stream;
  --Value("live_streams");
  return hipSuccess;
}

hipError_t hipStreamSynchronize(hipStream_t stream) {
  const auto lock = Enter();
  return Captures(stream) ? Fail(hipErrorStreamCaptureUnsupported) : hipSuccess;
}

hipError_t hipThreadExchangeStreamCaptureMode(hipStreamCaptureMode* mode) {
  const auto lock = Enter();
  std::swap(*mode, capture_mode);
  return hipSuccess;
}

hipError_t hipStreamBeginCapture(hipStream_t stream, hipStreamCaptureMode) {
  const auto lock = Enter();
  if (!IsCreated(stream) || stream->capture) return Fail(hipErrorIllegalState);
  stream->capture = new ihipGraph{static_cast<unsigned long long>(++Value("captures")), {}, {}};
  return hipSuccess;
}

hipError_t hipStreamEndCapture(hipStream_t stream, hipGraph_t* graph) {
  const auto lock = Enter();
  if (!Captures(stream)) return Fail(hipErrorIllegalState);
  *graph = std::exchange(stream->capture, nullptr);
  return hipSuccess;
}

hipError_t hipStreamGetCaptureInfo_v2(hipStream_t stream, hipStreamCaptureStatus* status,
                                      unsigned long long* id, hipGraph_t* graph,
                                      const hipGraphNode_t**, size_t*) {
  const auto lock = Enter();
  if (!stream && AnyStreamCaptures()) return Fail(hipErrorStreamCaptureImplicit);
  *status = Captures(stream) ? hipStreamCaptureStatusActive : hipStreamCaptureStatusNone;
  if (Captures(stream)) {
    *id = stream->capture->id;
    *graph = stream->capture;
  }
  return hipSuccess;
}

// Only an object whose one reference moves to a graph is modelled.
hipError_t hipUserObjectCreate(hipUserObject_t* object, void* data, hipHostFn_t destroy,
                               unsigned references, unsigned flags) {
  const auto lock = Enter();
  if (references != 1 || flags != hipUserObjectNoDestructorSync) return Fail(hipErrorInvalidValue);
  *object = new hipUserObject{data, destroy};
  return hipSuccess;
}

hipError_t hipGraphRetainUserObject(hipGraph_t graph, hipUserObject_t object, unsigned references,
                                    unsigned flags) {
  const auto lock = Enter();
  if (references != 1 || flags != hipGraphUserObjectMove) return Fail(hipErrorInvalidValue);
  graph->objects.push_back(object);
  return hipSuccess;
}

hipError_t hipGraphDestroy(hipGraph_t graph) {
  const auto lock = Enter();
  for (hipUserObject_t object : graph->objects) {
    object->destroy(object->data);
    delete object;
  }
  delete graph;
  return hipSuccess;
}

// The rest is not HIP's: it is how tests control the stand-in.

int64_t StandInGet(const char* name) {
  const auto lock = Enter();
  return Value(name);
}

void StandInSet(const char* name, int64_t value) {
  const auto lock = Enter();
  Value(name) = value;
}

const char* StandInTakeMisuses() {
  const auto lock = Enter();
  static std::string taken;
  taken = std::exchange(state.misuses, "");
  return taken.c_str();
}

// Makes a test's own array count as device memory.
void StandInAdopt(int device, const char* data, int64_t bytes) {
  const auto lock = Enter();
  state.memory.emplace(data, Allocation{device, bytes});
}

void StandInDisown(const char* data) {
  const auto lock = Enter();
  state.memory.erase(state.memory.find(data));
}

void StandInReplay(hipGraph_t graph) {
  const auto lock = Enter();
  for (const auto& work : graph->work) work();
}

}  // extern "C"
