// The thread pool of the CPU kernels.
//
// A decoding step is hundreds of kernels of some microseconds, and waking a thread takes longer
// than one of them. So a worker polls for a moment after each job, yielding its core to any thread
// that wants it, and then sleeps. The caller runs every task that no worker has started, so a busy
// or oversubscribed core delays a call by one task at most.
// Any number of threads may call at once, and a process may fork while they do.
#pragma once

#include <cstdint>

#include "core/export.h"

namespace relax_blas {

// How many threads the calling thread may keep busy, itself included. This is the least of:
//   - the CPUs in its affinity mask, which is read again after some milliseconds;
//   - what it gave the global function "relax_blas.limit_threads", unless that was 0;
//   - TVM_NUM_THREADS and OPENBLAS_NUM_THREADS;
//   - OMP_NUM_THREADS, if neither of the last two rules applies.
// The environment is read once, on the first call.
RELAX_BLAS_EXPORT int AllowedThreads();

// One thread's way through a job's tasks. It takes its own consecutive share first, which keeps
// data in its core's cache from one kernel to the next, and then what the others have left.
class Tasks {
 public:
  // -1 when none is left.
  virtual int64_t Next() = 0;
};

RELAX_BLAS_EXPORT void ShareTasks(int64_t count, int threads, void (*work)(const void*, Tasks&),
                                  const void* context);

// Calls `work(tasks)` on at most `threads` threads, which between them get the tasks 0 to
// `count - 1`, and returns when all have. If one throws, so does this. Calls must not be nested.
template <typename Work>
void ShareTasks(int64_t count, int threads, const Work& work) {
  auto call = [](const void* own, Tasks& tasks) { (*static_cast<const Work*>(own))(tasks); };
  ShareTasks(count, threads, call, &work);
}

// For tasks that share nothing.
template <typename Task>
void ParallelFor(int64_t count, int threads, const Task& task) {
  ShareTasks(count, threads, [&](Tasks& tasks) {
    for (int64_t index; (index = tasks.Next()) >= 0;) task(index);
  });
}

// The threads for a job that would take one so many cycles.
inline int ThreadsFor(double cycles) {
  constexpr double kSmallestShare = 8000;
  const double shares = cycles / kSmallestShare;
  const int allowed = shares < 2 ? 1 : AllowedThreads();
  return shares >= 2 && shares < allowed ? static_cast<int>(shares) : allowed;
}

}  // namespace relax_blas
