// Attention on cuDNN, which supports a causal or sliding-window band, a soft cap and one bias.
//
// The call is first trimmed to the queries and keys that the band reaches. All other masks and
// biases are merged into that one bias, stored only over the axes along which they vary. Fully
// masked and NaN rows are fixed up afterwards, from each row's log-sum-exp.
#include <algorithm>
#include <cmath>

#include "core/attention.h"
#include "cuda/kernels.h"
#include "cudnn/attention_graph.h"
#include "cudnn/attention_helpers.h"
#include "cudnn/kernels.h"
#include "cudnn/library.h"

namespace relax_blas::cudnn {
namespace {

// Sequences and heads are axes of cuDNN's grid.
constexpr int64_t kMaxGridExtent = 65535;
// With this fill or less, a masked-out key has zero probability if its row attends to any key.
constexpr double kMaskingFill = -65504;
constexpr int kBiasSlot = Scratch::kA, kLseSlot = Scratch::kB;

// cuDNN's results for one query are wrong on sm_10x and sm_11x in these releases (pytorch#193893).
bool FailsOnOneQuery(int device) {
  const size_t version = cudnnGetVersion();
  const int family = Capability(device) / 10;
  return (family == 10 || family == 11) && version <= 92500 && version != 92401;
}

// A box of the scores, in which query i attends at most to the keys i + first to i + last. All
// count from the box's corner.
struct Region {
  Axes start, extents;
  int64_t first, last;
  // False if the diagonals are left to the bias.
  bool banded;

  bool empty() const { return extents.row <= 0 || extents.column <= 0; }
  bool has_first() const { return extents.row - 1 + first > 0; }
  bool has_last() const { return last < extents.column - 1; }

  // Without the rows and the keys that the band masks out entirely.
  Region Trimmed() const {
    const int64_t row = std::max<int64_t>(0, -last), column = std::max<int64_t>(0, row + first);
    const int64_t end_row = first > last ? row : std::min(extents.row, extents.column - first);
    const int64_t end_column = std::min(extents.column, end_row + last);
    return {{start.sequence, start.head, start.row + row, start.column + column},
            {extents.sequence, extents.head, end_row - row, end_column - column},
            first + row - column,
            last + row - column,
            banded};
  }

  Region Unbanded() const { return {start, extents, -extents.row, extents.column, false}; }
};

class AttentionKernel final : public GpuKernel {
 public:
  explicit AttentionKernel(const Function& function) : GpuKernel(function) {
    const Mask& mask = attention_.mask;
    const auto is_diagonal = [](const Bound& bound) { return bound.is_diagonal(); };
    has_terms_ = !attention_.biases.empty() || !mask.flags.empty() ||
                 !std::all_of(mask.first.begin(), mask.first.end(), is_diagonal) ||
                 !std::all_of(mask.last.begin(), mask.last.end(), is_diagonal);
  }

 private:
  void Launch(const GpuCall& call) final {
    const BoundCall& sizes = call.arguments;
    const int64_t sequences = sizes(attention_.sequences), heads = sizes(attention_.heads);
    const int64_t most_heads = kMaxGridExtent / attention_.group * attention_.group;
    for (int64_t sequence = 0; sequence < sequences; sequence += kMaxGridExtent) {
      for (int64_t head = 0; head < heads; head += most_heads) {
        const Axes extents = {std::min(sequences - sequence, kMaxGridExtent),
                              std::min(heads - head, most_heads), sizes(attention_.queries),
                              sizes(attention_.keys)};
        RunPart(call, Region{{sequence, head, 0, 0}, extents, 0, 0, false}.Unbanded());
      }
    }
  }

  void RunPart(const GpuCall& call, const Region& whole) const {
    const Attention& a = attention_;
    Region region = NeededRegion(call.arguments, whole);
    if (region.extents.row == 1 && !region.empty() && FailsOnOneQuery(call.device())) {
      if (whole.extents.row == 1) {
        TVM_FFI_THROW(RuntimeError)
            << function_.symbol << ": this cuDNN is wrong for one query on this GPU. Compile the "
            << "model again, or install cuDNN 9.25.1 or later.";
      }
      region = whole;
    }
    RowFixup finish = {};
    if (!region.empty()) {
      finish.first_row = region.start.row;
      finish.end_row = region.start.row + region.extents.row;
      finish.lse = RunRegion(call, region);
      if (!finish.lse && region.extents.row == whole.extents.row) return;
    }
    finish.output = ViewOf(call.arguments, a.output, whole.start);
    // A product over no keys is zero, however the softmax is written.
    finish.zeroes_empty_rows = a.zeroes_empty_rows || whole.extents.column == 0;
    finish.zeroes_nan_rows = a.zeroes_nan_rows;
    const Axes extents = {whole.extents.sequence, whole.extents.head, whole.extents.row,
                          a.value_head_dim};
    Check(LaunchRowFixup(extents, finish, call.stream), "finish attention");
  }

  // The part of the scores that has to be computed.
  Region NeededRegion(const BoundCall& sizes, const Region& whole) const {
    const Mask& mask = attention_.mask;
    Region band = whole;
    band.banded = true;
    for (const Bound& bound : mask.first) {
      if (bound.is_diagonal()) band.first = std::max(band.first, bound.Offset(sizes));
    }
    for (const Bound& bound : mask.last) {
      if (bound.is_diagonal()) band.last = std::min(band.last, bound.Offset(sizes));
    }
    band = band.Trimmed();
    // With a finite fill, masked-out keys count in a row that attends to no key.
    const bool has_no_empty_row = !has_terms_ && band.extents.row == whole.extents.row;
    if (mask.fill && !(has_no_empty_row && *mask.fill <= kMaskingFill)) return whole;
    // cuDNN has no window for more queries than keys.
    return band.has_first() && band.extents.row > band.extents.column ? band.Unbanded() : band;
  }

  // Returns each row's log-sum-exp if the rows need fixing up, and else null.
  float* RunRegion(const GpuCall& call, const Region& region) const {
    const Attention& a = attention_;
    const auto [sequence, head, row, column] = region.start;
    AttentionProblem p;
    p.dtype = ToCudnn(a.query.dtype);
    p.sequences = region.extents.sequence;
    p.heads = region.extents.head;
    p.group = a.group;
    p.queries = region.extents.row;
    p.keys = region.extents.column;
    p.head_dim = a.head_dim;
    p.value_head_dim = a.value_head_dim;
    p.capped = a.cap.has_value();
    p.has_last = region.has_last();
    p.shifted = p.has_last && region.last != 0;
    p.has_window = region.has_first();
    p.has_bias = has_terms_ || !region.banded;
    const bool may_have_empty_rows = a.mask.fill ? !a.biases.empty() : has_terms_;
    p.has_log_sums = a.zeroes_nan_rows || (may_have_empty_rows && !a.zeroes_empty_rows);

    void* pointers[kAttentionPorts] = {};
    auto place = [&](AttentionPort port, const Operand& operand, int64_t group, int64_t position,
                     int64_t length) {
      const View view = ViewOf(call.arguments, operand, {sequence, head / group, position, 0});
      pointers[port] = view.data;
      // cuDNN wants a stride even for an axis of size one. This is a contiguous tensor's.
      const int64_t head_dim = port == kQuery || port == kKey ? a.head_dim : a.value_head_dim;
      const int64_t row_stride = view.strides.row ? view.strides.row : head_dim;
      const int64_t head_stride = view.strides.head ? view.strides.head : length * row_stride;
      const int64_t span = std::max(p.heads / group * head_stride, length * row_stride);
      return AttentionProblem::Strides{view.strides.sequence ? view.strides.sequence : span,
                                       head_stride, row_stride};
    };
    p.query = place(kQuery, a.query, 1, row, p.queries);
    p.key = place(kKey, a.key, a.group, column, p.keys);
    p.value = place(kValue, a.value, a.group, column, p.keys);
    p.output = place(kOutput, a.output, 1, row, p.queries);
    if (p.has_bias) pointers[kBias] = WriteBias(call, region, &p);
    if (p.has_log_sums) {
      pointers[kLse] =
          call.scratch.Get(kLseSlot, p.sequences * p.heads * p.queries * sizeof(float));
    }
    float scale = a.scale, cap = a.cap.value_or(1), window = 1 - region.first,
          masked_score = -INFINITY;
    int32_t last_key = region.last;
    pointers[kScale] = &scale;
    pointers[kCap] = &cap;
    pointers[kLastKey] = &last_key;
    pointers[kWindow] = &window;
    pointers[kAfterLast] = pointers[kBeforeFirst] = &masked_score;
    call.shared.Extension<Library>().Run(call, p, pointers);
    return static_cast<float*>(pointers[kLse]);
  }

  // Also describes the bias in `problem`.
  char* WriteBias(const GpuCall& call, const Region& region, AttentionProblem* problem) const {
    const Mask& mask = attention_.mask;
    Axes extents = {1, 1, 1, region.extents.column};
    auto read = [&](const std::optional<Operand>& operand) {
      if (!operand) return View{};
      const View view = ViewOf(call.arguments, *operand, region.start);
      if (view.strides.sequence) extents.sequence = region.extents.sequence;
      if (view.strides.head) extents.head = region.extents.head;
      if (view.strides.row) extents.row = region.extents.row;
      return view;
    };
    ScoreTerms terms = {};
    for (const Expression& load : attention_.biases) {
      terms.biases[terms.bias_count++] = read(load.nodes[0].operand);
    }
    for (const Flag& flag : mask.flags)
      terms.flags[terms.flag_count++] = {read(flag.operand), flag.hides};
    for (const auto* bounds : {&mask.first, &mask.last}) {
      for (const Bound& bound : *bounds) {
        if (region.banded && bound.is_diagonal()) continue;
        if (!bound.positions) extents.row = region.extents.row;
        // The kernel's indices count from the region's corner.
        const int64_t shift = (bound.positions ? 0 : region.start.row) -
                              (bound.key_positions ? 0 : region.start.column);
        terms.bounds[terms.bound_count++] = {bounds == &mask.last,
                                             bound.Offset(call.arguments) + shift,
                                             read(bound.positions), read(bound.key_positions)};
      }
    }
    terms.fill = mask.fill.value_or(-INFINITY);
    terms.replaces = mask.replaces;
    terms.swallowing = swallowing_;

    problem->bias_dtype = ToCudnn(bias_dtype_);
    problem->bias_extents = {extents.sequence, extents.head, extents.row};
    const int64_t pitch = problem->BiasPitch(), per_head = extents.row * pitch;
    const Axes strides = {extents.head * per_head, per_head, pitch, 1};
    char* data =
        call.scratch.Get(kBiasSlot, extents.sequence * strides.sequence * ItemSize(bias_dtype_));
    Check(LaunchBias(extents, terms, {data, bias_dtype_, strides}, call.stream), "write a bias");
    return data;
  }

  static View ViewOf(const BoundCall& call, const Operand& operand, Axes start) {
    const std::vector<Size>& sizes = operand.strides;
    const Axes s = {call(sizes[0]), call(sizes[1]), call(sizes[2]), call(sizes[3])};
    const int64_t offset = start.sequence * s.sequence + start.head * s.head + start.row * s.row +
                           start.column * s.column;
    return {operand.Start(call) + offset * ItemSize(operand.dtype), operand.dtype, s};
  }

  const Attention attention_{{function_.operation}};
  const DType bias_dtype_ = function_.plan.Get<DType>("bias_dtype");
  const float swallowing_ = function_.plan.Get<double>("swallowing");
  // Whether there is a bias, or any mask besides the band.
  bool has_terms_;
};

}  // namespace

Kernel* CreateAttentionKernel(const Function& function) { return new AttentionKernel(function); }

}  // namespace relax_blas::cudnn
