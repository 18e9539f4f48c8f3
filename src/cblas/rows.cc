// Interprets a `Rows`, which relax_blas/descriptions/rows.py documents. Each row is widened to
// float32, and its sums are taken in float64.
#include <functional>
#include <utility>

#include "cblas/convert.h"
#include "cblas/kernels.h"
#include "cblas/threads.h"
#include "cblas/vectors.h"
#include "core/gemm.h"

namespace relax_blas {
namespace rows {
namespace {

// Fewer are not worth waking a thread for.
constexpr int64_t kElementsPerTask = 1 << 15;

enum class Reduction { kNone, kLayerNorm, kRmsNorm, kSoftmax, kSafeSoftmax };

struct Rotation {
  explicit Rotation(const Json& json)
      : half(json.Get<int64_t>("width") / 2),
        interleaved(json.Get<bool>("interleaved")),
        signs{json.List("signs")[0].cast<float>(), json.List("signs")[1].cast<float>()},
        cos(ParseOperand(Json(json.At("cos")))),
        sin(ParseOperand(Json(json.At("sin")))) {}

  int64_t half;
  bool interleaved;
  float signs[2];
  Operand cos, sin;
};

struct Branch {
  explicit Branch(const Json& json)
      : rows(ParseSizes(json.List("rows"))),
        source(ParseOperand(Json(json.At("source")))),
        output(ParseOperand(Json(json.At("output")))),
        before(ParseSteps(json, "before")),
        after(ParseSteps(json, "after")),
        rounding(ParseDType(json.Get<std::string>("rounding", "float32"))),
        kept(OptionalOperand(json, "kept")) {
    if (json.Has("rotation")) rotation.emplace(Json(json.At("rotation")));
  }

  std::vector<Size> rows;
  Operand source, output;
  std::vector<Step> before, after;
  DType rounding;
  std::optional<Operand> kept;
  std::optional<Rotation> rotation;
};

RELAX_BLAS_FOR_EACH_CPU void Normalise(std::vector<float>& x, bool centre, double epsilon) {
  auto mean_of = [&](auto term) {
    return Fold(x.data(), x.size(), 0.0, std::plus(), term) / x.size();
  };
  const double mean = centre ? mean_of([](double value) { return value; }) : 0;
  const double variance = mean_of([&](double value) { return (value - mean) * (value - mean); });
  const double factor = 1 / std::sqrt(variance + epsilon);
  for (float& value : x) value = (value - mean) * factor;
}

RELAX_BLAS_FOR_EACH_CPU void Softmax(std::vector<float>& x, Reduction reduction) {
  const auto is_hidden = [](float value) { return value == -INFINITY; };
  if (reduction == Reduction::kSafeSoftmax && std::all_of(x.begin(), x.end(), is_hidden)) {
    return std::fill(x.begin(), x.end(), 0);
  }
  const float top = Largest(x.data(), x.size(), -INFINITY);  // A NaN that it misses spoils the sum.
  for (float& value : x) value = DecayingExp(value - top);
  const float factor =
      1 / Fold(x.data(), x.size(), 0.0, std::plus(), [](double value) { return value; });
  for (float& value : x) value *= factor;
}

// One thread's pass over some rows of a branch.
class Pass {
 public:
  Pass(const BoundCall& call, const Branch& branch, int64_t outer, int64_t inner)
      : call_(call),
        branch_(branch),
        outer_(outer),
        inner_(inner),
        index_(branch.rows.size()),
        x_(outer * inner),
        y_(x_.size()) {}

  void Run(int64_t row, Reduction reduction, double epsilon) {
    for (size_t axis = index_.size(); axis--;) {
      index_[axis] = row % call_(branch_.rows[axis]);
      row /= call_(branch_.rows[axis]);
    }
    Read(branch_.source, outer_, inner_, x_.data());
    for (const Step& step : branch_.before) Apply(step);
    if (branch_.rounding != DType::kFloat32) {
      halves_.resize(x_.size());
      Store(branch_.rounding, halves_.data(), 0, x_.size(), x_.data());
      Load(branch_.rounding, halves_.data(), 0, 1, x_.size(), x_.data());
    }
    if (branch_.kept) Write(*branch_.kept);
    if (reduction == Reduction::kLayerNorm || reduction == Reduction::kRmsNorm) {
      Normalise(x_, reduction == Reduction::kLayerNorm, epsilon);
    } else if (reduction != Reduction::kNone) {
      Softmax(x_, reduction);
    }
    for (const Step& step : branch_.after) Apply(step);
    if (branch_.rotation) Rotate(*branch_.rotation);
    Write(branch_.output);
  }

 private:
  int64_t RowOffset(const Operand& operand) const {
    int64_t offset = 0;
    for (size_t axis = 0; axis < index_.size(); ++axis) {
      offset += index_[axis] * call_(operand.strides[axis]);
    }
    return offset;
  }

  void Read(const Operand& operand, int64_t outer, int64_t inner, float* values) const {
    const int64_t start = RowOffset(operand);
    const int64_t step = call_(operand.row_stride()), stride = call_(operand.column_stride());
    if (step == inner * stride) inner *= std::exchange(outer, 1);
    for (int64_t i = 0; i < outer; ++i) {
      Load(operand.dtype, operand.Start(call_), start + i * step, stride, inner,
           values + i * inner);
    }
  }

  void Write(const Operand& operand) const {
    const int64_t start = RowOffset(operand), size = x_.size();
    const int64_t step = call_(operand.row_stride()), stride = call_(operand.column_stride());
    const int64_t run = step == inner_ * stride ? size : inner_;
    for (int64_t i = 0; i < size / run; ++i) {
      Store(operand.dtype, operand.Start(call_), start + i * step, run, &x_[i * run], stride);
    }
  }

  void Apply(const Step& step) {
    const float constant = step.constant;
    if (step.operand) Read(*step.operand, outer_, inner_, y_.data());
    if (step.operand && constant) {
      for (float& value : y_) value += constant;
    }
    ApplyToRow(step.op, x_.data(), x_.size(), step.operand ? y_.data() : nullptr, constant);
  }

  void Rotate(const Rotation& rotation) {
    const int64_t half = rotation.half, outer = rotation.interleaved ? half : 2;
    sines_.resize(2 * half);
    Read(rotation.cos, outer, 2 * half / outer, y_.data());
    Read(rotation.sin, outer, 2 * half / outer, sines_.data());
    for (int64_t pair = 0; pair < half; ++pair) {
      const int64_t i = rotation.interleaved ? 2 * pair : pair;
      const int64_t j = i + (rotation.interleaved ? 1 : half);
      const float a = x_[i], b = x_[j];
      x_[i] = a * y_[i] + rotation.signs[0] * b * sines_[i];
      x_[j] = b * y_[j] + rotation.signs[1] * a * sines_[j];
    }
  }

  const BoundCall& call_;
  const Branch& branch_;
  const int64_t outer_, inner_;
  std::vector<int64_t> index_;
  std::vector<float> x_, y_, sines_;
  std::vector<uint16_t> halves_;
};

class RowsKernel final : public Kernel {
 public:
  explicit RowsKernel(const Json& json)
      : columns_(ParseSizes(json.List("columns"))),
        reduction_(ParseEnum<Reduction>(json.Get<std::string>("reduction", ""),
                                        {"", "layer_norm", "rms_norm", "softmax", "safe_softmax"})),
        epsilon_(json.Get("epsilon", 0.0)) {
    for (const ffi::Any& item : json.List("branches")) branches_.emplace_back(Json(item));
  }

  void Run(BoundCall& call) final {
    const int64_t outer = call(columns_.at(0)), inner = call(columns_.at(1));
    const int64_t per_task = std::max<int64_t>(1, kElementsPerTask / (outer * inner));
    for (const Branch& branch : branches_) {
      int64_t rows = 1;
      for (const Size& size : branch.rows) rows *= call(size);
      auto task = [&](int64_t index) {
        Pass pass(call, branch, outer, inner);
        const int64_t end = std::min(rows, (index + 1) * per_task);
        for (int64_t row = index * per_task; row < end; ++row) pass.Run(row, reduction_, epsilon_);
      };
      ParallelFor((rows + per_task - 1) / per_task, AllowedThreads(), std::cref(task));
    }
  }

 private:
  const std::vector<Size> columns_;
  const Reduction reduction_;
  const double epsilon_;
  std::vector<Branch> branches_;
};

}  // namespace
}  // namespace rows

Kernel* CreateCblasRows(const Function& function) {
  return new rows::RowsKernel(function.operation);
}

}  // namespace relax_blas
