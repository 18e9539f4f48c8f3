#include "cblas/threads.h"

#include <pthread.h>
#include <sched.h>
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/reflection/registry.h>

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <cstdlib>
#include <mutex>
#include <system_error>
#include <thread>
#include <utility>
#include <vector>

namespace relax_blas {
namespace {

// Half the number of concurrent callers for which OpenBLAS has working buffers.
constexpr int kMostThreads = 64;

thread_local int host_limit = 0;

// Limits are positive; 0 stands for none.
int Stricter(int a, int b) { return a > 0 && b > 0 ? std::min(a, b) : std::max({a, b, 0}); }

int FromEnvironment(const char* name) {
  const char* text = std::getenv(name);
  return text ? std::atoi(text) : 0;
}

// Empty if the machine has more CPUs than the type can hold.
cpu_set_t AffinityMask() {
  cpu_set_t mask{};
  sched_getaffinity(0, sizeof(mask), &mask);
  return mask;
}

struct Job {
  const std::function<void(int64_t)>& task;
  const int64_t count;
  const cpu_set_t mask;
  int vacancies;    // How many more workers may join.
  int helpers = 0;  // How many are running its tasks.
  std::atomic<int64_t> next{0};
  std::exception_ptr error{};
  std::condition_variable helpers_left{};

  std::exception_ptr RunTasks() {
    try {
      for (int64_t index; (index = next++) < count;) task(index);
      return nullptr;
    } catch (...) {
      return std::current_exception();
    }
  }
};

class Pool {
 public:
  void Run(Job& job) {
    const int wanted = job.vacancies;
    std::unique_lock lock(mutex_);
    Grow(wanted);
    jobs_.push_back(&job);
    lock.unlock();
    for (int i = 0; i < wanted; ++i) work_arrived_.notify_one();
    const std::exception_ptr error = job.RunTasks();
    lock.lock();
    Withdraw(job);
    job.helpers_left.wait(lock, [&] { return job.helpers == 0; });
    if (error || job.error) std::rethrow_exception(error ? error : job.error);
  }

 private:
  void Grow(int workers) {
    try {
      for (; workers_ < workers; ++workers_) {
        std::thread worker([this] { Serve(); });
        pthread_setname_np(worker.native_handle(), "relax_blas");
        worker.detach();
      }
    } catch (const std::system_error&) {
      // The process may have no more threads. The caller then does their share.
    }
  }

  void Withdraw(Job& job) {
    jobs_.erase(std::remove(jobs_.begin(), jobs_.end(), &job), jobs_.end());
  }

  void Serve() {
    cpu_set_t mask = AffinityMask();
    std::unique_lock lock(mutex_);
    while (true) {
      work_arrived_.wait(lock, [&] { return !jobs_.empty(); });
      Job& job = *jobs_.front();
      ++job.helpers;
      if (--job.vacancies == 0) Withdraw(job);
      lock.unlock();
      if (!CPU_EQUAL(&mask, &job.mask)) sched_setaffinity(0, sizeof(mask), &(mask = job.mask));
      const std::exception_ptr error = job.RunTasks();
      lock.lock();
      if (error) job.error = error;
      Withdraw(job);
      if (--job.helpers == 0) job.helpers_left.notify_one();
    }
  }

  std::mutex mutex_;
  std::condition_variable work_arrived_;
  std::vector<Job*> jobs_;
  int workers_ = 0;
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

}  // namespace

int AllowedThreads() {
  static const int own =
      Stricter(FromEnvironment("TVM_NUM_THREADS"), FromEnvironment("OPENBLAS_NUM_THREADS"));
  static const int openmp = FromEnvironment("OMP_NUM_THREADS");
  const int chosen = Stricter(own, host_limit);
  const cpu_set_t mask = AffinityMask();
  return Stricter(Stricter(chosen ? chosen : openmp, CPU_COUNT(&mask)), kMostThreads);
}

void ParallelFor(int64_t count, int threads, const std::function<void(int64_t)>& task) {
  const CallInProgress in_progress;
  const int helpers = static_cast<int>(std::min<int64_t>(count, threads)) - 1;
  if (helpers > 0) {
    Job job{task, count, AffinityMask(), helpers};
    pool->Run(job);
  } else {
    for (int64_t index = 0; index < count; ++index) task(index);
  }
}

// Takes a kernel and its arguments. relax_blas/transform/scheduling/cpu.py makes the kernel, whose
// first two parameters say which part of how many it computes.
static void RunInParts(tvm::ffi::PackedArgs args, tvm::ffi::Any*) {
  namespace ffi = tvm::ffi;
  constexpr int64_t kElementsPerPart = 1 << 16;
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
