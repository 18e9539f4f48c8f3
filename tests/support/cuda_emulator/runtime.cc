// Stands in for the CUDA runtime. A launch runs each CTA's threads as fibers, which switch at
// barriers and at warp-wide operations.
#include <cuda_runtime_api.h>
#include <pthread.h>
#include <setjmp.h>
#include <ucontext.h>

#include <memory>
#include <thread>
#include <vector>

#include "device.h"
#undef gridDim
#undef blockDim

// The kernels' source ends with this.
extern "C" void RunKernel(const char* name, const void* params);

namespace emulator {
namespace {

using Kernel = const char*;  // Its name.
constexpr size_t kStackBytes = 64 << 10;

struct Barrier {
  unsigned arrived = 0, generation = 0;
};

struct Fiber {
  Thread thread;
  jmp_buf resume;
  bool started = false, done = false;
};

struct Warp {
  Barrier barrier;
  Message messages[2][32];
};

struct Cluster {
  pthread_barrier_t barrier;
  char* anchors[8];  // Where each CTA has the same thread-local variable.
};

struct Cta {
  Kernel kernel;
  const void* params;
  Cluster& cluster;
  std::vector<Fiber> fibers;
  std::vector<Warp> warps;
  Barrier barrier;
  Fiber* running;
  jmp_buf scheduler;
  bool progressed;
};
thread_local Cta* cta;
// A kernel's shared memory is thread-local data of the same library.
thread_local char anchor;

void Yield() {
  if (!_setjmp(cta->running->resume)) _longjmp(cta->scheduler, 1);
}

void Wait(Barrier& barrier, unsigned count) {
  const unsigned generation = barrier.generation;
  cta->progressed = true;
  if (++barrier.arrived == count) barrier = {0, generation + 1};
  while (barrier.generation == generation) Yield();
}

void RunFiber() {
  RunKernel(cta->kernel, cta->params);
  cta->running->done = cta->progressed = true;
  _longjmp(cta->scheduler, 1);
}

void Resume(Fiber& fiber, char* stack) {
  cta->running = &fiber;
  if (_setjmp(cta->scheduler)) return;
  if (fiber.started) _longjmp(fiber.resume, 1);
  fiber.started = true;
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {stack, 0, kStackBytes};
  makecontext(&context, RunFiber, 0);
  setcontext(&context);
}

// Runs the CTAs of one rank in every cluster. Returns false if threads wait for each other forever.
bool RunCtas(const cudaLaunchConfig_t& config, Kernel kernel, const void* params, Cluster& cluster,
             unsigned rank, unsigned cluster_size) {
  const unsigned threads = config.blockDim.x;
  const std::unique_ptr<char[]> stacks(new char[threads * kStackBytes]);
  cluster.anchors[rank] = &anchor;
  for (unsigned block = rank; block < config.gridDim.x; block += cluster_size) {
    std::vector<char> shared(config.dynamicSmemBytes, -1);  // NaN until it is written.
    Cta own{kernel, params, cluster, std::vector<Fiber>(threads), std::vector<Warp>(threads / 32)};
    cta = &own;
    for (unsigned i = 0; i < threads; ++i) {
      own.fibers[i].thread = {{i}, {block}, config.blockDim, config.gridDim, shared.data()};
    }
    do {
      own.progressed = false;
      for (unsigned i = 0; i < threads; ++i) {
        if (!own.fibers[i].done) Resume(own.fibers[i], &stacks[i * kStackBytes]);
      }
    } while (own.progressed);
    for (const Fiber& fiber : own.fibers) {
      if (!fiber.done) return false;
    }
  }
  return true;
}

}  // namespace

const Thread& Current() { return cta->running->thread; }

void SyncThreads() { Wait(cta->barrier, cta->fibers.size()); }

void SyncCluster() {
  SyncThreads();
  if (threadIdx.x == 0) pthread_barrier_wait(&cta->cluster.barrier);
  SyncThreads();
}

void* MapShared(void* address, unsigned rank) {
  return cta->cluster.anchors[rank] + (static_cast<char*>(address) - &anchor);
}

const Message* Exchange(const void* data, int bytes) {
  Warp& warp = cta->warps[threadIdx.x / 32];
  Message* lanes = warp.messages[warp.barrier.generation % 2];
  std::memcpy(lanes[threadIdx.x % 32], data, bytes);
  Wait(warp.barrier, 32);
  return lanes;
}

void Multiply(const char* text, const uint32_t (&fragments)[6], double* sums) {
  const Message* lanes = Exchange(fragments, sizeof(fragments));
  const char* a_type = std::strstr(text, "col.") + 8;
  const char* b_type = std::strchr(a_type, '.') + 1;
  const int size = *a_type == 't' ? 4 : *a_type == 'e' || *a_type == 's' ? 1 : 2;
  // The element that starts so many bytes along K. `word` is the line's first register.
  auto at = [&](const char* type, int line, int byte, int word, int words_apart) -> double {
    const char* x =
        &lanes[line * 4 + byte % 16 / 4][4 * (word + byte / 16 * words_apart) + byte % 4];
    if (*type == 't') return Bits<float>(Bits<uint32_t>(*x) & ~0x1fff);
    if (*type == 'b') return Bits<float>(uint32_t{Bits<uint16_t>(*x)} << 16);
    if (*type == 'f') return Bits<_Float16>(*x);
    if (*type == 's') return int8_t(*x);
    if (type[1] == '5') return Bits<_Float16>(uint16_t(*x << 8));
    const uint16_t shifted = (*x & 0x80) << 8 | (*x & 0x7f) << 7;
    return (*x & 0x7f) == 0x7f ? NAN : 256 * double(Bits<_Float16>(shifted));
  };
  const int row = threadIdx.x % 32 / 4, column = threadIdx.x % 4 * 2;
  std::fill_n(sums, 4, 0);
  for (int byte = 0; byte < 32; byte += size) {
    const double a[] = {at(a_type, row, byte, 0, 2), at(a_type, row, byte, 1, 2)};
    const double b[] = {at(b_type, column, byte, 4, 1), at(b_type, column + 1, byte, 4, 1)};
    for (int i = 0; i < 4; ++i) sums[i] += a[i / 2] * b[i % 2];
  }
}

}  // namespace emulator

extern "C" {

// The grid and the cluster's size of each launch since the count was last cleared.
unsigned launch_count, launches[8][2];

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* kernel,
                                void** arguments) {
  unsigned size = 1;
  for (unsigned i = 0; i < config->numAttrs; ++i) {
    const cudaLaunchAttribute& attribute = config->attrs[i];
    if (attribute.id == cudaLaunchAttributeClusterDimension) size = attribute.val.clusterDim.x;
  }
  const unsigned blocks = config->gridDim.x, threads = config->blockDim.x;
  if (!blocks || blocks % size || size > 8 || threads % 32 || threads > 1024) {
    return cudaErrorInvalidConfiguration;
  }
  launches[launch_count][0] = blocks, launches[launch_count++][1] = size;
  emulator::Cluster cluster;
  pthread_barrier_init(&cluster.barrier, nullptr, size);
  std::vector<std::thread> ranks;
  cudaError_t error = cudaSuccess;
  for (unsigned rank = 0; rank < size; ++rank) {
    ranks.emplace_back([&, rank] {
      if (!emulator::RunCtas(*config, static_cast<const char*>(kernel), arguments[0], cluster, rank,
                             size)) {
        error = cudaErrorLaunchTimeout;
      }
    });
  }
  for (std::thread& rank : ranks) rank.join();
  return error;
}

const char* cudaGetErrorString(cudaError_t error) {
  return error == cudaErrorLaunchTimeout ? "a barrier never completes" : "an invalid grid";
}

cudaError_t cudaLibraryLoadData(cudaLibrary_t*, const void*, cudaJitOption*, void**, unsigned,
                                cudaLibraryOption*, void**, unsigned) {
  return cudaSuccess;
}
cudaError_t cudaLibraryGetKernel(cudaKernel_t* kernel, cudaLibrary_t, const char* name) {
  *kernel = cudaKernel_t(name);
  return cudaSuccess;
}
cudaError_t cudaKernelSetAttributeForDevice(cudaKernel_t, cudaFuncAttribute, int, int) {
  return cudaSuccess;
}

}  // extern "C"
