// One matmul on cuBLASLt or hipBLASLt, with its plan cached.
#pragma once

#include <array>
#include <deque>
#include <map>
#include <optional>

#include "core/operators.h"
#include "gpu/scratch.h"
#include "gpu/strided.h"

namespace relax_blas {

#ifdef LT_HANDLE_OWNS_MEMORY
constexpr bool kHandleOwnsMemory = true;
#else
constexpr bool kHandleOwnsMemory = false;
#endif

enum class LtScaling { kScalar, kVector, kBlock, kMx };

// d = d_scale * activation(alpha * (a_scale * a) @ (b_scale * b).T + bias + residual), with a of
// M x K, b of N x K and d of M x N.
struct LtProblem {
  int64_t batch, m, n, k;
  Strided a, b, d;
  DType accumulator;
  bool tf32, fast_accumulation;
  // Which of the heuristic's results to take; 0 is the library's favourite.
  int rank = 0;
  double alpha = 1;
  LtScaling scaling = LtScaling::kScalar;
  const char *a_scale = nullptr, *b_scale = nullptr, *d_scale = nullptr;
  const char* bias = nullptr;
  DType bias_dtype = DType::kFloat32;
  std::optional<Strided> residual = std::nullopt;
  std::optional<Op> activation = std::nullopt;
};

namespace vendor {
// False if the library is known to be faulty with this algorithm on the current GPU.
bool IsSound(const LT(MatmulAlgo_t) & algorithm, const LtProblem& problem);
// Throws if the library is known to be faulty when it chooses an algorithm at this moment.
void CheckCanPlan();
}  // namespace vendor

class LtLibrary {
 public:
  // `context` must be current.
  explicit LtLibrary(const Context& context);

  int64_t version() const { return version_; }

  // False, with nothing enqueued, if the library has no algorithm for the problem.
  bool Run(const LtProblem& problem, Stream stream, Scratch& scratch);

 private:
  class Plan;
  using Key = std::array<int64_t, 32>;

  std::shared_ptr<Plan> GetPlan(const LtProblem& problem);
  LT(Handle_t) HandleFor(Scratch& scratch) const;

  Context context_;
  std::shared_ptr<std::remove_pointer_t<LT(Handle_t)>> handle_;
  int64_t version_;
  std::mutex mutex_;
  std::map<Key, std::shared_ptr<Plan>> plans_;
  std::deque<Key> oldest_first_;
};

}  // namespace relax_blas
