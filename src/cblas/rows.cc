// Interprets a `Rows`, which relax_blas/descriptions/rows.py documents. Each row is upcast to
// float32, and its long sums are taken in float64.
#include <utility>

#include "cblas/convert.h"
#include "cblas/interpreter.h"
#include "cblas/kernels.h"
#include "cblas/threads.h"

namespace relax_blas {
namespace rows {
namespace {

// Fewer elements are not worth another thread.
constexpr int64_t kElementsPerTask = 1 << 12;

// Gives a norm the weight and the bias that follow it as its second and third arguments, which
// saves a pass over the row for each. The nodes in between become unused constants.
std::vector<Node> WithAffineNorm(std::vector<Node> nodes) {
  auto is_norm = [](const Node& x) { return x.op == Op::kLayerNorm || x.op == Op::kRmsNorm; };
  int at = std::find_if(nodes.begin(), nodes.end(), is_norm) - nodes.begin();
  for (Op op : {Op::kMultiply, Op::kAdd}) {
    auto reads = [=](const Node& x) { return std::count(x.args.begin(), x.args.end(), at); };
    const auto user = std::find_if(nodes.begin(), nodes.end(), reads);
    if (std::count_if(user, nodes.end(), reads) != 1 || user->op != op) break;
    const int other = user->args[1];
    // The result may overwrite the norm's first argument.
    if (nodes[other].op != Op::kLoad || other == nodes[at].args[0]) break;
    user->op = std::exchange(nodes[at].op, Op::kConstant), user->value = nodes[at].value;
    user->args = std::exchange(nodes[at].args, {});
    user->args.push_back(other);
    at = user - nodes.begin();
  }
  return nodes;
}

struct Branch : JsonRecord {
  std::vector<Size> rows = json.List<Size>("rows");
  Expression expression{WithAffineNorm(json.List<Node>("expression"))};
};

void SwapPartners(float* x, const Pairing& pairing) {
  const float first_sign = pairing.signs[0], second_sign = pairing.signs[1];
  const int64_t half = pairing.width / 2;
  auto swap = [&](float& a, float& b) { b = second_sign * std::exchange(a, first_sign * b); };
  for (int64_t i = 0; pairing.interleaved && i < half; ++i) swap(x[2 * i], x[2 * i + 1]);
  for (int64_t i = 0; !pairing.interleaved && i < half; ++i) swap(x[i], x[i + half]);
}

// A load or a store, bound to a call. Its row is `runs` runs of `length` elements.
struct BoundRow {
  DType dtype;
  char* data;
  int64_t runs, length, step, stride;
  // From a row to its neighbour.
  int64_t row_step;
  // Where the current row starts, and where it started when it was last read into `kept`.
  int64_t start, kept_start;
  float* kept;

  bool is_contiguous() const { return runs == 1 && stride == 1; }

  // The current row, if the vector kernels can use it where it lies.
  float* InPlace() const {
    const bool suits = dtype == DType::kFloat32 && is_contiguous() && length % Simd().lanes == 0;
    return suits ? reinterpret_cast<float*>(data) + start : nullptr;
  }

  // The row that is so many after the current one.
  simd::Upcoming Upcoming(int64_t rows) const {
    return {data + ByteCount(dtype, start + rows * row_step),
            is_contiguous() ? ItemSize(dtype) : 0};
  }
};

// Computes the rows of a branch that one thread takes.
class RowInterpreter {
 public:
  RowInterpreter(const BoundCall& call, const Branch& branch, int64_t outer, int64_t inner)
      : call_(call), branch_(branch), nodes_(branch.expression.nodes), count_(outer * inner) {
    for (size_t i = 0; i < nodes_.size(); ++i) {
      bound_[i] = nodes_[i].operand ? Bind(nodes_[i], outer, inner) : BoundRow{};
    }
  }

  void Run(int64_t row) {
    MoveTo(row);
    Interpret<float>(
        branch_.expression, count_, nullptr, nullptr,
        [&](int position, float* values) { return Read(bound_[position], values); },
        [&](const Node& node, const Values* earlier, float* values) {
          return Compute(node, earlier, values);
        },
        [&](size_t position) {
          const Node* next = position + 1 < nodes_.size() ? &nodes_[position + 1] : nullptr;
          const bool is_stored =
              next && next->op == Op::kStore && size_t(next->args[0]) == position;
          return is_stored ? bound_[position + 1].InPlace() : nullptr;
        });
  }

 private:
  using Values = RowValues<float>;

  BoundRow Bind(const Node& node, int64_t runs, int64_t length) {
    const Operand& operand = *node.operand;
    if (node.pairing) {
      runs = 2, length = node.pairing->width / 2;
      if (node.pairing->interleaved) std::swap(runs, length);
    }
    const int64_t step = call_(operand.row_stride()), stride = call_(operand.column_stride());
    if (step == length * stride) length *= std::exchange(runs, 1);
    const size_t rank = branch_.rows.size();
    const int64_t row_step = rank ? call_(operand.strides[rank - 1]) : 1;
    // What neighbouring rows share, such as a weight, is converted once for all of them.
    float* kept = node.op == Op::kLoad && row_step == 0 ? scratch_.Take<float>(count_) : nullptr;
    return {operand.dtype, operand.Start(call_), runs, length, step, stride, row_step, 0, -1, kept};
  }

  void MoveTo(int64_t row) {
    if (std::exchange(row_, row) == row - 1 && row < end_of_axis_) {
      for (size_t i = 0; i < nodes_.size(); ++i) bound_[i].start += bound_[i].row_step;
      return;
    }
    end_of_axis_ = branch_.rows.empty() ? 0 : RoundUp(row + 1, call_(branch_.rows.back()));
    for (size_t i = 0; i < nodes_.size(); ++i) bound_[i].start = 0;
    for (size_t axis = branch_.rows.size(); axis--;) {
      const int64_t size = call_(branch_.rows[axis]), index = row % size;
      for (size_t i = 0; i < nodes_.size(); ++i) {
        if (nodes_[i].operand) bound_[i].start += index * call_(nodes_[i].operand->strides[axis]);
      }
      row /= size;
    }
  }

  simd::UpcomingRows Upcoming() const {
    // A longer row would evict the one that is being computed.
    constexpr int64_t kLongest = 1 << 15;
    simd::UpcomingRows rows{bound_[source_].Upcoming(1), bound_[nodes_.size() - 1].Upcoming(0)};
    if (count_ > kLongest) rows.source.item_bytes = rows.output.item_bytes = 0;
    return rows;
  }

  Values Compute(const Node& node, const Values* earlier, float* result) const {
    if (node.op == Op::kIsPaired) {
      std::fill(std::fill_n(result, node.pairing->width, 1), result + count_, 0);
      return {result, false};
    }
    const Values x = earlier[node.args[0]];
    const float* values = x.is_uniform ? Spread(x, count_, result) : x.data;
    if (node.op == Op::kStore) return Write(bound_[&node - nodes_.data()], values, result);
    if (node.op == Op::kPartner) {
      SwapPartners(Spread({values, false}, count_, result), *node.pairing);
    } else if (node.op == Op::kLayerNorm || node.op == Op::kRmsNorm) {
      static constexpr float kOne = 1, kZero = -0.f;
      const Values weight = node.args.size() > 1 ? earlier[node.args[1]] : Values{&kOne, true};
      const Values bias = node.args.size() > 2 ? earlier[node.args[2]] : Values{&kZero, true};
      Simd().normalize(values, count_, node.op == Op::kLayerNorm, node.value,
                       {weight.data, bias.data, !weight.is_uniform, !bias.is_uniform}, result,
                       Upcoming());
    } else {
      Softmax(values, node.op == Op::kSafeSoftmax, result);
    }
    return {result, false};
  }

  void Softmax(const float* x, bool is_safe, float* result) const {
    if (is_safe && std::all_of(x, x + count_, [](float value) { return value == -INFINITY; })) {
      return std::fill(result, result + count_, 0);
    }
    // A NaN is not the maximum, but still propagates through the sum.
    const double sum = Simd().exp_and_sum(x, count_, Simd().row_max(x, count_), result, Upcoming());
    ApplyInPlace(Op::kMultiply, result, count_, 1 / sum);
  }

  Values Read(BoundRow& x, float* values) const {
    if (const float* row = x.InPlace(); row && x.length == count_) return {row, false};
    if (x.runs == 1 && x.stride == 0) {
      return Load(x.dtype, x.data, x.start, 0, 1, values), Values{values, true};
    }
    if (x.kept && std::exchange(x.kept_start, x.start) == x.start) return {x.kept, false};
    if (x.kept) values = x.kept;
    for (int64_t i = 0; i < x.runs; ++i) {
      Load(x.dtype, x.data, x.start + i * x.step, x.stride, x.length, values + i * x.length);
    }
    return {values, false};
  }

  // A store's result is its argument, which a later node may overwrite in its scratch memory.
  Values Write(const BoundRow& to, const float* x, float* result) const {
    if (x == to.InPlace()) return {x, false};
    for (int64_t i = 0; i < to.runs; ++i) {
      Store(to.dtype, to.data, to.start + i * to.step, to.length, x + i * to.length, to.stride);
    }
    const bool is_last = &to == bound_ + nodes_.size() - 1;
    return {is_last ? x : Spread({x, false}, count_, result), false};
  }

  const BoundCall& call_;
  const Branch& branch_;
  const std::vector<Node>& nodes_;
  const int64_t count_;
  // The position of the load of the rows.
  const size_t source_ =
      std::find_if(nodes_.begin(), nodes_.end(), [](const Node& x) { return x.op == Op::kLoad; }) -
      nodes_.begin();
  Scratch scratch_;
  // The current row, and the first that lies beyond its run along the last axis of the rows.
  int64_t row_ = 0, end_of_axis_ = 0;
  // For each node that has an operand.
  BoundRow* const bound_ = scratch_.Take<BoundRow>(nodes_.size());
};

class RowsKernel final : public Kernel {
 public:
  explicit RowsKernel(const Json& json)
      : columns_(json.List<Size>("columns")), branches_(json.List<Branch>("branches")) {}

  void Run(BoundCall& call) final {
    const int64_t outer = call(columns_.at(0)), inner = call(columns_.at(1));
    const int64_t per_task = std::max<int64_t>(1, kElementsPerTask / (outer * inner));
    for (const Branch& branch : branches_) {
      int64_t rows = 1;
      for (const Size& size : branch.rows) rows *= call(size);
      const Cut cut{rows, per_task};
      ShareTasks(cut.count(), AllowedThreads(), [&](Tasks& tasks) {
        RowInterpreter interpreter(call, branch, outer, inner);
        for (int64_t index; (index = tasks.Next()) >= 0;) {
          for (int64_t row = cut[index].start; row < cut[index].end(); ++row) interpreter.Run(row);
        }
      });
    }
  }

 private:
  const std::vector<Size> columns_;
  const std::vector<Branch> branches_;
};

}  // namespace
}  // namespace rows

Kernel* CreateCblasRows(const Function& function) {
  return new rows::RowsKernel(function.operation);
}

}  // namespace relax_blas
