// The libraries are column-major, so they compute d.T = b @ a.T: their A is our b.
#include "gpu/lt_library.h"

#include <tvm/ffi/error.h>

#include <algorithm>
#include <climits>

namespace relax_blas {
namespace {

constexpr size_t kMaxPlans = 4096;
constexpr uint64_t kMaxWorkspace = 32 << 20;
constexpr int kMaxRank = 8;
// How many of the heuristic's results to search for an algorithm with no known fault.
constexpr int kMaxSearch = 32;

void CheckLt(BLAS(Status_t) status, const char* action) {
  if (status == BLAS_ENUM(STATUS_SUCCESS)) return;
  TVM_FFI_THROW(RuntimeError) << vendor::kLibrary << " could not " << action << ": "
                              << vendor::StatusText(status);
}

template <typename Handle>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, BLAS(Status_t) (*)(Handle)>;

std::shared_ptr<std::remove_pointer_t<LT(Handle_t)>> MakeHandle(const Context& context) {
  CaptureExemption exemption;
  LT(Handle_t) handle;
  CheckLt(LT(Create)(&handle), "start");
  return {handle,
          [context](LT(Handle_t) owned) { ReleaseIn(context, [&] { LT(Destroy)(owned); }); }};
}

uint32_t Alignment(const LtProblem& p) {
  uintptr_t bits = 256;
  for (const char* data : {p.a.data, p.b.data, p.d.data, p.residual.value_or(p.d).data}) {
    bits |= reinterpret_cast<uintptr_t>(data);
  }
  return static_cast<uint32_t>(bits & -bits);
}

Owned<LT(MatrixLayout_t)> MakeLayout(const Strided& matrix, int64_t rows, int64_t columns,
                                     int32_t batch) {
  const bool row_major = matrix.column_stride == 1;
  // A column-major matrix that has one row at run time has two unit strides.
  const int64_t row_stride = std::max(matrix.row_stride, rows == 1 ? columns : 0);
  LT(MatrixLayout_t) layout;
  CheckLt(LT(MatrixLayoutCreate)(&layout, vendor::ToDataType(matrix.dtype),
                                 row_major ? columns : rows, row_major ? rows : columns,
                                 row_major ? row_stride : matrix.column_stride),
          "describe a matrix");
  Owned<LT(MatrixLayout_t)> owned(layout, LT(MatrixLayoutDestroy));
  auto set = [&](LT(MatrixLayoutAttribute_t) name, auto value) {
    CheckLt(LT(MatrixLayoutSetAttribute)(layout, name, &value, sizeof(value)), "describe a batch");
  };
  if (batch > 1) {
    set(LT_ENUM(MATRIX_LAYOUT_BATCH_COUNT), batch);
    set(LT_ENUM(MATRIX_LAYOUT_STRIDED_BATCH_OFFSET), matrix.batch_stride);
  }
  return owned;
}

int32_t Epilogue(const LtProblem& p) {
  if (p.activation == Op::kSilu) return p.bias ? vendor::kSiluBiasEpilogue : vendor::kSiluEpilogue;
  if (p.activation == Op::kRelu)
    return p.bias ? LT_ENUM(EPILOGUE_RELU_BIAS) : LT_ENUM(EPILOGUE_RELU);
  if (p.activation) return p.bias ? LT_ENUM(EPILOGUE_GELU_BIAS) : LT_ENUM(EPILOGUE_GELU);
  return p.bias ? LT_ENUM(EPILOGUE_BIAS) : LT_ENUM(EPILOGUE_DEFAULT);
}

BLAS(ComputeType_t) ComputeType(const LtProblem& p) {
  if (p.accumulator == DType::kFloat64) return BLAS_ENUM(COMPUTE_64F);
  if (p.accumulator == DType::kInt32) return BLAS_ENUM(COMPUTE_32I);
  return p.tf32 ? BLAS_ENUM(COMPUTE_32F_FAST_TF32) : BLAS_ENUM(COMPUTE_32F);
}

// Alpha or beta, in the accumulator's type.
union Scalar {
  Scalar(double value, DType dtype) : f64(value) {
    if (dtype == DType::kFloat32) f32 = static_cast<float>(value);
    if (dtype == DType::kInt32) i32 = static_cast<int32_t>(value);
  }
  double f64;
  float f32;
  int32_t i32;
};

}  // namespace

class LtLibrary::Plan {
 public:
  Plan(LT(Handle_t) handle, const LtProblem& p)
      : a_(MakeLayout(p.a, p.m, p.k, p.batch)),
        b_(MakeLayout(p.b, p.n, p.k, p.batch)),
        c_(MakeLayout(CMatrix(p), p.m, p.n, p.batch)),
        d_(MakeLayout(p.d, p.m, p.n, p.batch)),
        operation_(nullptr, LT(MatmulDescDestroy)) {
    Describe(p);
    SetPointers(p);  // The heuristic looks at which are present.
    Choose(handle, p);
  }

  bool Run(LT(Handle_t) handle, const LtProblem& p, Stream stream, Scratch& scratch) {
    if (!choice_) return false;
    const size_t bytes = choice_->workspaceSize;
    char* workspace = bytes ? scratch.Get(Scratch::kWorkspace, bytes) : nullptr;
    const Scalar alpha(p.alpha, p.accumulator), beta(p.residual ? 1 : 0, p.accumulator);
    std::lock_guard lock(mutex_);  // The operation holds this call's pointers.
    SetPointers(p);
    CheckLt(LT(Matmul)(handle, operation_.get(), &alpha, p.b.data, b_.get(), p.a.data, a_.get(),
                       &beta, CMatrix(p).data, c_.get(), p.d.data, d_.get(), &choice_->algo,
                       workspace, bytes, stream),
            "launch a matmul");
    return true;
  }

 private:
  // Without a residual C is not read, but must be described; it cannot be FP8.
  static Strided CMatrix(const LtProblem& p) {
    Strided c = p.residual.value_or(p.d);
    if (ItemSize(c.dtype) == 1 && vendor::kFp8OutputNeedsWideC) {
      c.dtype = p.bias ? p.bias_dtype : DType::kBFloat16;
      c.data = nullptr;
    }
    return c;
  }

  template <typename T>
  void Set(LT(MatmulDescAttributes_t) name, T value) {
    CheckLt(LT(MatmulDescSetAttribute)(operation_.get(), name, &value, sizeof(value)),
            "describe a matmul");
  }

  void Describe(const LtProblem& p) {
    LT(MatmulDesc_t) operation;
    CheckLt(LT(MatmulDescCreate)(&operation, ComputeType(p), vendor::ToDataType(p.accumulator)),
            "describe a matmul");
    operation_.reset(operation);
    Set<int32_t>(LT_ENUM(MATMUL_DESC_TRANSA),
                 p.b.column_stride == 1 ? BLAS_ENUM(OP_T) : BLAS_ENUM(OP_N));
    Set<int32_t>(LT_ENUM(MATMUL_DESC_TRANSB),
                 p.a.column_stride == 1 ? BLAS_ENUM(OP_N) : BLAS_ENUM(OP_T));
    Set(LT_ENUM(MATMUL_DESC_EPILOGUE), Epilogue(p));
    if (p.bias) Set<int32_t>(LT_ENUM(MATMUL_DESC_BIAS_DATA_TYPE), vendor::ToDataType(p.bias_dtype));
    if (p.fast_accumulation) CheckLt(vendor::AllowFastAccumulation(operation), "describe a matmul");
    auto set_modes = [&](int32_t a, int32_t b) {
      Set(LT_ENUM(MATMUL_DESC_A_SCALE_MODE), b);
      Set(LT_ENUM(MATMUL_DESC_B_SCALE_MODE), a);
    };
#define MODE(name) LT_ENUM(MATMUL_MATRIX_SCALE_##name)
    if (p.scaling == LtScaling::kVector) set_modes(MODE(OUTER_VEC_32F), MODE(OUTER_VEC_32F));
    if (p.scaling == LtScaling::kBlock) set_modes(MODE(VEC128_32F), MODE(BLK128x128_32F));
    if (p.scaling == LtScaling::kMx) set_modes(MODE(VEC32_UE8M0), MODE(VEC32_UE8M0));
#undef MODE
  }

  void SetPointers(const LtProblem& p) {
    if (p.bias) Set(LT_ENUM(MATMUL_DESC_BIAS_POINTER), p.bias);
    if (p.b_scale) Set(LT_ENUM(MATMUL_DESC_A_SCALE_POINTER), p.b_scale);
    if (p.a_scale) Set(LT_ENUM(MATMUL_DESC_B_SCALE_POINTER), p.a_scale);
    if (p.d_scale) Set(LT_ENUM(MATMUL_DESC_D_SCALE_POINTER), p.d_scale);
  }

  // Takes the heuristic's result at `p.rank` or, if that has a known fault, the first without one.
  void Choose(LT(Handle_t) handle, const LtProblem& p) {
    const auto ranked = Suggest(handle, Alignment(p), p.rank ? kMaxRank : 1);
    if (ranked.empty()) return;
    const auto& wanted = ranked[p.rank < static_cast<int>(ranked.size()) ? p.rank : 0];
    if (vendor::IsSound(wanted.algo, p)) {
      choice_ = wanted;
      return;
    }
    // Claiming less alignment rules out the kernels that use TMA, which may fill the first list.
    for (uint32_t alignment : {Alignment(p), std::min(Alignment(p), 8u)}) {
      for (const auto& other : Suggest(handle, alignment, kMaxSearch)) {
        if (!vendor::IsSound(other.algo, p)) continue;
        choice_ = other;
        return;
      }
    }
  }

  std::vector<LT(MatmulHeuristicResult_t)> Suggest(LT(Handle_t) handle, uint32_t alignment,
                                                   int most) const {
    LT(MatmulPreference_t) preference;
    CheckLt(LT(MatmulPreferenceCreate)(&preference), "choose an algorithm");
    Owned<LT(MatmulPreference_t)> owned(preference, LT(MatmulPreferenceDestroy));
    CheckLt(LT(MatmulPreferenceSetAttribute)(preference, LT_ENUM(MATMUL_PREF_MAX_WORKSPACE_BYTES),
                                             &kMaxWorkspace, sizeof(kMaxWorkspace)),
            "choose an algorithm");
    CheckLt(vendor::Restrict(preference, alignment), "choose an algorithm");
    std::vector<LT(MatmulHeuristicResult_t)> results(most);
    int count = 0;
    const auto status =
        LT(MatmulAlgoGetHeuristic)(handle, operation_.get(), b_.get(), a_.get(), c_.get(), d_.get(),
                                   preference, most, results.data(), &count);
    if (status == BLAS_ENUM(STATUS_NOT_SUPPORTED) || status == BLAS_ENUM(STATUS_INVALID_VALUE)) {
      return {};
    }
    CheckLt(status, "choose an algorithm");
    results.resize(count);
    return results;
  }

  Owned<LT(MatrixLayout_t)> a_, b_, c_, d_;
  Owned<LT(MatmulDesc_t)> operation_;
  std::optional<LT(MatmulHeuristicResult_t)> choice_;
  std::mutex mutex_;
};

LtLibrary::LtLibrary(const Context& context)
    : context_(context),
      handle_(MakeHandle(context)),
      version_(vendor::LibraryVersion(handle_.get())) {}

LT(Handle_t) LtLibrary::HandleFor(Scratch& scratch) const {
  if (!kHandleOwnsMemory) return handle_.get();
  // No handle can be created during a capture, so graphs share `handle_`, which no stream uses.
  std::shared_ptr<void>& handle = scratch.arena().handle;
  if (!handle) handle = scratch.capturing() ? handle_ : MakeHandle(context_);
  return static_cast<LT(Handle_t)>(handle.get());
}

bool LtLibrary::Run(const LtProblem& problem, Stream stream, Scratch& scratch) {
  return GetPlan(problem)->Run(HandleFor(scratch), problem, stream, scratch);
}

std::shared_ptr<LtLibrary::Plan> LtLibrary::GetPlan(const LtProblem& p) {
  Key key{};
  auto add = [next = key.begin()](auto... values) mutable {
    ((*next++ = static_cast<int64_t>(values)), ...);
  };
  add(p.batch, p.m, p.n, p.k, p.accumulator, p.tf32 + 2 * p.fast_accumulation, p.rank, p.scaling);
  add(!p.a_scale + 2 * !p.b_scale + 4 * !p.d_scale + 8 * !p.residual, Epilogue(p), p.bias_dtype);
  add(Alignment(p));
  for (const Strided& matrix : {p.a, p.b, p.d, p.residual.value_or(p.d)}) {
    add(matrix.dtype, matrix.row_stride, matrix.column_stride, matrix.batch_stride);
  }
  std::lock_guard lock(mutex_);
  if (auto found = plans_.find(key); found != plans_.end()) return found->second;

  if (std::max({p.batch, p.m, p.n, p.k}) > INT_MAX) {
    TVM_FFI_THROW(ValueError) << vendor::kLibrary << " needs batch, M, N and K below 2^31, but got "
                              << p.batch << ", " << p.m << ", " << p.n << " and " << p.k;
  }
  vendor::CheckCanPlan();
  CaptureExemption exemption;
  auto plan = std::make_shared<Plan>(handle_.get(), p);
  if (plans_.size() == kMaxPlans) {
    plans_.erase(oldest_first_.front());
    oldest_first_.pop_front();
  }
  oldest_first_.push_back(key);
  return plans_[key] = plan;
}

}  // namespace relax_blas
