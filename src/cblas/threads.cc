#include "cblas/threads.h"

#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <sys/syscall.h>
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/reflection/registry.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdlib>
#include <mutex>
#include <system_error>
#include <thread>
#include <utility>
#include <vector>

namespace relax_blas {
namespace {

using namespace std::chrono_literals;

// Half the number of concurrent callers for which OpenBLAS has working buffers.
constexpr int kMostThreads = 64;
// How long a worker polls for the next job, and a caller for the end of the last task.
constexpr auto kWorkerPolls = 200us, kCallerPolls = 100us;

thread_local int host_limit = 0;

// Limits are positive; 0 stands for none.
int Stricter(int a, int b) { return a > 0 && b > 0 ? std::min(a, b) : std::max({a, b, 0}); }

int FromEnvironment(const char* name) {
  const char* text = std::getenv(name);
  return text ? std::atoi(text) : 0;
}

struct Affinity {
  cpu_set_t mask{};  // Empty if the machine has more CPUs than the type can hold.
  int count = 0;
  timespec tick{};
};

// The system call would cost a small kernel a tenth of its time, so it is made once in a tick.
const Affinity& OwnAffinity() {
  static thread_local Affinity own;
  timespec now;
  clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
  if (now.tv_nsec != own.tick.tv_nsec || now.tv_sec != own.tick.tv_sec) {
    sched_getaffinity(0, sizeof(own.mask), &own.mask);
    own.count = CPU_COUNT(&own.mask), own.tick = now;
  }
  return own;
}

void SleepWhile(std::atomic<uint32_t>& word, uint32_t value) {
  syscall(SYS_futex, &word, FUTEX_WAIT_PRIVATE, value, nullptr, nullptr, 0);
}

void Wake(std::atomic<uint32_t>& word) {
  syscall(SYS_futex, &word, FUTEX_WAKE_PRIVATE, 1, nullptr, nullptr, 0);
}

// Returns whether `is_done()` came true in time.
template <typename IsDone>
bool Poll(std::chrono::microseconds patience, bool yields, IsDone is_done) {
  if (is_done()) return true;
  const auto end = std::chrono::steady_clock::now() + patience;
  do {
    for (int i = 0; i < 256; ++i) {
#if defined(__aarch64__)
      asm volatile("isb");
#else
      __builtin_ia32_pause();
#endif
      if (is_done()) return true;
    }
    if (yields) sched_yield();
  } while (std::chrono::steady_clock::now() < end);
  return false;
}

struct Job {
  // In `helpers`: the caller sleeps until the rest of the word, a count, is 0.
  static constexpr uint32_t kAwaited = 1u << 31;

  Job(int64_t count, int threads, void (*work)(const void*, Tasks&), const void* context)
      : threads(threads), work(work), context(context), mask(OwnAffinity().mask) {
    for (int i = 0; i < threads; ++i) {
      shares[i].next.store(count * i / threads, std::memory_order_relaxed);
      shares[i].end = count * (i + 1) / threads;
    }
  }

  void Run(Tasks& tasks) {
    try {
      work(context, tasks);
    } catch (...) {
      if (!has_failed.exchange(true)) error = std::current_exception();
    }
  }

  const int threads;
  void (*const work)(const void*, Tasks&);
  const void* const context;
  const cpu_set_t& mask;
  std::atomic<bool> has_failed{false};
  std::exception_ptr error;
  // The workers to which it has been offered, and that have not finished.
  std::atomic<uint32_t> helpers{0};
  struct alignas(64) Share {
    std::atomic<int64_t> next;
    int64_t end;
  } shares[kMostThreads];
};

class SharedTasks : public Tasks {
 public:
  SharedTasks(Job& job, int seat) : job_(job), seat_(seat) {}

  int64_t Next() override {
    for (; visited_ < job_.threads; ++visited_) {
      Job::Share& share = job_.shares[(seat_ + visited_) % job_.threads];
      const int64_t index = share.next.fetch_add(1, std::memory_order_relaxed);
      if (index < share.end) return index;
    }
    return -1;
  }

 protected:
  Job& job_;

 private:
  const int seat_;
  int visited_ = 0;
};

class alignas(64) Worker {
 public:
  bool Offer(Job& job) {
    if (mailbox_.load(std::memory_order_relaxed)) return false;
    Job* none = nullptr;
    ++job.helpers;
    if (!mailbox_.compare_exchange_strong(none, &job)) return --job.helpers, false;
    if (is_asleep_ && is_asleep_.exchange(false)) Wake(is_asleep_);
    return true;
  }

  // Takes the offer back, unless the worker has accepted it.
  void Withdraw(Job& job) {
    Job* offered = &job;
    if (mailbox_ == &job && mailbox_.compare_exchange_strong(offered, nullptr)) --job.helpers;
  }

  [[noreturn]] void Serve(int number) {
    cpu_set_t mask = OwnAffinity().mask;
    while (true) {
      Job& job = Accept();
      if (!CPU_EQUAL(&mask, &job.mask)) sched_setaffinity(0, sizeof(mask), &(mask = job.mask));
      SharedTasks tasks(job, number + 1);
      job.Run(tasks);
      mailbox_ = nullptr;
      // The job may be gone after this, but waking a stale address is harmless.
      if (job.helpers-- == Job::kAwaited + 1) Wake(job.helpers);
    }
  }

 private:
  Job& Accept() {
    // A worker's own address marks it as busy.
    Job *const busy = reinterpret_cast<Job*>(this), *job;
    do {
      if (!Poll(kWorkerPolls, /*yields=*/true, [&] { return mailbox_.load() != nullptr; })) {
        is_asleep_ = true;
        while (!mailbox_ && is_asleep_) SleepWhile(is_asleep_, true);
        is_asleep_ = false;
      }
    } while (!(job = mailbox_) || !mailbox_.compare_exchange_strong(job, busy));
    return *job;
  }

  std::atomic<Job*> mailbox_{nullptr};
  std::atomic<uint32_t> is_asleep_{false};
};

class Pool {
 public:
  void Run(Job& job) {
    Grow(job.threads - 1);
    CallersTasks tasks(job, *this);
    job.Run(tasks);
    for (int i = 0; i < tasks.recruited; ++i) tasks.workers[i]->Withdraw(job);
    // A yield could cost the caller a whole time slice, so it sleeps instead.
    if (!Poll(kCallerPolls, /*yields=*/false, [&] { return job.helpers == 0; })) {
      for (uint32_t seen = job.helpers |= Job::kAwaited; seen != Job::kAwaited;
           seen = job.helpers) {
        SleepWhile(job.helpers, seen);
      }
    }
    if (job.error) std::rethrow_exception(job.error);
  }

 private:
  // Before each task it recruits the workers that another caller's job has let go.
  struct CallersTasks : SharedTasks {
    CallersTasks(Job& job, Pool& pool) : SharedTasks(job, 0), pool(pool) { Recruit(); }

    int64_t Next() override {
      Recruit();
      return SharedTasks::Next();
    }

    void Recruit() {
      for (int i = 0; recruited < job_.threads - 1 && i < pool.size_; ++i) {
        if (pool.workers_[i].Offer(job_)) workers[recruited++] = &pool.workers_[i];
      }
    }

    Pool& pool;
    Worker* workers[kMostThreads];
    int recruited = 0;
  };

  void Grow(int size) {
    if (size_ >= size) return;
    std::lock_guard lock(growing_);
    try {
      for (; size_ < size; ++size_) {
        std::thread thread([this, number = size_.load()] { workers_[number].Serve(number); });
        pthread_setname_np(thread.native_handle(), "relax_blas");
        thread.detach();
      }
    } catch (const std::system_error&) {
      // The process may have no more threads. The caller then does their share.
    }
  }

  std::mutex growing_;
  std::atomic<int> size_{0};
  Worker workers_[kMostThreads];
};

// Calls hold this lock for reading and fork() for writing, so that no child process inherits one
// of OpenBLAS's locks while it is held, or an unfinished job.
pthread_rwlock_t calls = PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP;
// Never destroyed: its threads wait in it until the process ends.
Pool* pool = nullptr;

void StartAfresh() {
  calls = PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP;
  pool = new Pool;
}

struct CallInProgress {
  CallInProgress() {
    // Registered after OpenBLAS's own handler, so it runs before that.
    static std::once_flag once;
    std::call_once(once, [] {
      StartAfresh();
      pthread_atfork([] { pthread_rwlock_wrlock(&calls); }, [] { pthread_rwlock_unlock(&calls); },
                     StartAfresh);
    });
    pthread_rwlock_rdlock(&calls);
  }
  ~CallInProgress() { pthread_rwlock_unlock(&calls); }
};

struct AllTasks : Tasks {
  explicit AllTasks(int64_t count) : count(count) {}
  int64_t Next() override { return next < count ? next++ : -1; }

  int64_t count, next = 0;
};

}  // namespace

int AllowedThreads() {
  static const int own =
      Stricter(FromEnvironment("TVM_NUM_THREADS"), FromEnvironment("OPENBLAS_NUM_THREADS"));
  static const int openmp = FromEnvironment("OMP_NUM_THREADS");
  const int chosen = Stricter(own, host_limit);
  return Stricter(Stricter(chosen ? chosen : openmp, OwnAffinity().count), kMostThreads);
}

void ShareTasks(int64_t count, int threads, void (*work)(const void*, Tasks&),
                const void* context) {
  const CallInProgress in_progress;
  if (count > 1 && threads > 1) {
    Job job(count, std::min<int64_t>(count, threads), work, context);
    pool->Run(job);
  } else if (count > 0) {
    AllTasks tasks(count);
    work(context, tasks);
  }
}

// Takes a kernel and its arguments. relax_blas/fusion/cpu.py makes the kernel, whose first two
// parameters say which part of how many it computes.
static void RunInParts(tvm::ffi::PackedArgs args, tvm::ffi::Any*) {
  namespace ffi = tvm::ffi;
  constexpr int64_t kElementsPerPart = 1 << 13;
  int64_t largest = 0;
  for (int i = 1; i < args.size(); ++i) {
    if (auto x = args[i].try_cast<ffi::TensorView>()) largest = std::max(largest, x->numel());
  }
  const int threads = largest < 2 * kElementsPerPart ? 1 : AllowedThreads();
  const int64_t parts =
      threads == 1 ? 1 : std::min<int64_t>(largest / kElementsPerPart, 4 * threads);
  const auto kernel = args[0].cast<ffi::Function>();
  ParallelFor(parts, threads, [&](int64_t part) {
    std::vector<ffi::AnyView> own{part, parts};
    own.insert(own.end(), args.data() + 1, args.data() + args.size());
    ffi::Any unused;
    kernel.CallPacked(own.data(), own.size(), &unused);
  });
}

TVM_FFI_STATIC_INIT_BLOCK() {
  tvm::ffi::reflection::GlobalDef().def_packed("relax_blas.in_parts", RunInParts);
  tvm::ffi::reflection::GlobalDef().def("relax_blas.limit_threads",
                                        [](int limit) { return std::exchange(host_limit, limit); });
}

}  // namespace relax_blas
