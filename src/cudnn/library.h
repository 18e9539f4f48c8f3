// cuDNN in one CUDA context: its handle, and the plans that have been built.
#pragma once

#include <deque>
#include <map>
#include <mutex>

#include "core/dtype.h"
#include "cudnn/graph.h"
#include "gpu/gpu_kernel.h"

namespace relax_blas::cudnn {

inline cudnnDataType_t ToCudnn(DType dtype) {
  if (dtype == DType::kFloat32) return CUDNN_DATA_FLOAT;
  return dtype == DType::kFloat16 ? CUDNN_DATA_HALF : CUDNN_DATA_BFLOAT16;
}

class Library {
 public:
  // `context` must be current.
  explicit Library(const Context& context);

  // Enqueues a problem, whose `pointers` are by port.
  void Run(const GpuCall& call, const Problem& problem, void* const* pointers);
  // The same, but false if cuDNN has no kernel for it.
  bool TryRun(const GpuCall& call, const Problem& problem, void* const* pointers);

 private:
  using Key = std::vector<int64_t>;

  std::shared_ptr<Plan> Enqueue(const GpuCall& call, const Problem& problem, void* const* pointers);
  std::shared_ptr<Plan> GetPlan(const Problem& problem);

  const Context context_;
  std::shared_ptr<cudnnContext> handle_;
  // Held while the handle is in use, as it stores the stream.
  std::mutex mutex_;
  std::map<Key, std::shared_ptr<Plan>> plans_;
  std::deque<Key> oldest_first_;
};

}  // namespace relax_blas::cudnn
