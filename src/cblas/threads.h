// The thread pool of the CPU kernels.
//
// Idle workers block instead of spinning, and the caller runs every task that no worker has
// started. So a busy or oversubscribed core delays a call by one task at most.
// Any number of threads may call at once, and a process may fork while they do.
#pragma once

#include <cstdint>
#include <functional>

#include "core/export.h"

namespace relax_blas {

// How many threads the calling thread may keep busy, itself included. This is the least of:
//   - the CPUs in its affinity mask;
//   - what it gave the global function "relax_blas.limit_threads", unless that was 0;
//   - TVM_NUM_THREADS and OPENBLAS_NUM_THREADS;
//   - OMP_NUM_THREADS, if neither of the last two rules applies.
// The environment is read once, on the first call.
RELAX_BLAS_EXPORT int AllowedThreads();

// Runs task(0) to task(count - 1) on at most `threads` threads, and returns when all have ended.
// If a task throws, so does this. A task must not call this function.
RELAX_BLAS_EXPORT void ParallelFor(int64_t count, int threads,
                                   const std::function<void(int64_t)>& task);

}  // namespace relax_blas
