#include "cudnn/library.h"

namespace relax_blas::cudnn {
namespace {

constexpr size_t kMaxPlans = 1024;
constexpr size_t kOldestVersion = 91900;

}  // namespace

Library::Library(const Context& context) : context_(context) {
  if (const size_t version = cudnnGetVersion(); version < kOldestVersion) {
    TVM_FFI_THROW(RuntimeError) << "The cudnn backend needs cuDNN 9.19 or later, but this process "
                                << "has loaded 9." << version / 100 % 100 << ".";
  }
  CaptureExemption exemption;
  cudnnHandle_t handle;
  CheckStatus(cudnnCreate(&handle), "start");
  handle_.reset(
      handle, [context](cudnnHandle_t owned) { ReleaseIn(context, [&] { cudnnDestroy(owned); }); });
}

std::shared_ptr<Plan> Library::GetPlan(const Problem& problem) {
  const Key key = problem.Key();
  if (auto found = plans_.find(key); found != plans_.end()) return found->second;

  Plan built = problem.MakeGraph().Build({handle_.get(), {}});
  // A captured graph may keep the plan for longer than this library lives.
  auto release = [context = context_, handle = handle_](Plan* owned) {
    ReleaseIn(context, [&] { delete owned; });
  };
  if (plans_.size() == kMaxPlans) {
    plans_.erase(oldest_first_.front());
    oldest_first_.pop_front();
  }
  oldest_first_.push_back(key);
  return plans_[key] = {new Plan(std::move(built)), release};
}

void Library::Run(const GpuCall& call, const Problem& problem, void* const* pointers) {
  Enqueue(call, problem, pointers)->Require();
}

bool Library::TryRun(const GpuCall& call, const Problem& problem, void* const* pointers) {
  return Enqueue(call, problem, pointers)->refusal.empty();
}

std::shared_ptr<Plan> Library::Enqueue(const GpuCall& call, const Problem& problem,
                                       void* const* pointers) {
  Arena& arena = call.scratch.arena();  // Always locked before the mutex.
  std::lock_guard lock(mutex_);
  CaptureExemption exemption;  // A plan loads its kernel when it is built, or when it first runs.
  const std::shared_ptr<Plan> plan = GetPlan(problem);
  if (!plan->refusal.empty()) return plan;
  if (call.scratch.capturing()) arena.kept.insert(plan);
  const int64_t bytes = plan->workspace_bytes;
  CheckStatus(cudnnSetStream(handle_.get(), call.stream), "follow the stream");
  plan->Run(handle_.get(), pointers,
            bytes ? call.scratch.Get(Scratch::kWorkspace, bytes) : nullptr);
  return plan;
}

}  // namespace relax_blas::cudnn
