#include "cblas/epilogue.h"

#include <map>

namespace relax_blas {
namespace {

using simd::Step;

// The step that computes a node. If that has one argument, the step's other operand is 0.
std::optional<Step::Code> StepFor(const Node& node, const std::vector<Node>& nodes) {
  const Node* other = node.args.size() > 1 ? &nodes[node.args[1]] : nullptr;
  const bool is_number = other && other->op == Op::kConstant && !std::isnan(other->value);
  const std::map<Op, Step::Code> codes = {
      {Op::kAdd, Step::kAdd},
      {Op::kSubtract, Step::kSubtract},
      {Op::kMultiply, Step::kMultiply},
      {Op::kDivide, Step::kDivide},
      {Op::kMax, is_number ? Step::kAtLeast : Step::kMax},
      {Op::kMin, is_number ? Step::kAtMost : Step::kMin},
      {Op::kRelu, Step::kAtLeast},
      {Op::kLess, Step::kLess},
      {Op::kEqual, Step::kEqual},
      {Op::kAnd, Step::kMultiply},
      {Op::kOr, Step::kAtLeast},
      {Op::kNot, Step::kEqual},
      {Op::kSelect, Step::kSelect},
      {Op::kRound, Step::kRound},
  };
  const auto found = codes.find(node.op);
  return found == codes.end() ? std::nullopt : std::optional(found->second);
}

bool AreConsecutive(const int64_t* offsets, int64_t count) {
  return std::adjacent_find(offsets, offsets + count,
                            [](int64_t a, int64_t b) { return b != a + 1; }) == offsets + count;
}

void LoadBlock(const Access& x, int64_t rows, Range columns, float* values, int64_t pitch) {
  char* data = x.data + ByteCount(x.dtype, columns.start * x.column_stride);
  if (x.column_stride == 1 &&
      Simd().load(x.dtype, data, x.offsets, rows, columns.count, values, pitch)) {
    return;
  }
  if (AreConsecutive(x.offsets, rows)) {
    const Strided matrix{x.dtype, data, 1, x.column_stride};
    return LoadMatrix(matrix.From(x.offsets[0]), rows, columns.count, values, pitch);
  }
  for (int64_t row = 0; row < rows; ++row) {
    Load(x.dtype, data, x.offsets[row], x.column_stride, columns.count, values + row * pitch);
  }
}

void StoreBlock(const Access& x, int64_t rows, Range columns, const float* values, int64_t pitch) {
  char* data = x.data + ByteCount(x.dtype, columns.start * x.column_stride);
  if (x.column_stride == 1 &&
      Simd().store(x.dtype, data, x.offsets, rows, columns.count, values, pitch)) {
    return;
  }
  if (rows > 1 && AreConsecutive(x.offsets, rows)) {  // As in an image whose channels are first.
    Scratch scratch;
    float* lines = scratch.Take<float>(columns.count * rows);
    Simd().transpose(values, pitch, rows, columns.count, lines, rows);
    for (int64_t i = 0; i < columns.count; ++i) {
      Store(x.dtype, data, x.offsets[0] + i * x.column_stride, rows, lines + i * rows);
    }
    return;
  }
  for (int64_t row = 0; row < rows; ++row) {
    Store(x.dtype, data, x.offsets[row], columns.count, values + row * pitch, x.column_stride);
  }
}

}  // namespace

EpilogueProgram::EpilogueProgram(const Expression& expression) {
  const std::vector<Node>& nodes = expression.nodes;
  const int count = nodes.size();
  auto is_accumulators = [&](int at) { return nodes[at].op == Op::kInput && nodes[at].value == 0; };
  // The nodes whose values pass through the accumulator, in order.
  std::vector<int> computed;
  for (int at = 0; at < count; ++at) {
    if (is_accumulators(at)) computed.insert(computed.begin(), at);
    if (!nodes[at].args.empty()) computed.push_back(at);
  }
  // A value is saved unless its only use is as the first argument of the next one.
  std::vector<bool> is_saved(count);
  for (size_t i = 0; i < computed.size(); ++i) {
    const std::vector<int>& args = nodes[computed[i]].args;
    for (size_t j = 0; j < args.size(); ++j) {
      if (j > 0 || i == 0 || args[j] != computed[i - 1]) is_saved[args[j]] = true;
    }
  }
  std::vector<int> source_of(count, -1);
  auto add = [&](Source source) { return sources.push_back(source), int(sources.size()) - 1; };
  auto source = [&](int at) {
    const Node& node = nodes[at];
    const Source::Kind kind = node.op == Op::kConstant              ? Source::kConstant
                              : node.op == Op::kLoad                ? Source::kLoad
                              : node.op == Op::kInput && node.value ? Source::kHeld
                                                                    : Source::kTemporary;
    const Operand* operand = node.operand ? &*node.operand : nullptr;
    return source_of[at] =
               source_of[at] >= 0 ? source_of[at] : add({kind, float(node.value), operand});
  };
  auto emit = [&](Step::Code code, int y, int z = 0) {
    stretches.back().steps.push_back({code, y, z});
  };
  int current = -1;
  for (int at : computed) {
    const Node& node = nodes[at];
    if (!node.args.empty()) {
      if (node.args[0] != current) emit(Step::kLoad, source(node.args[0]));
      if (const auto step = StepFor(node, nodes)) {
        const int y = node.args.size() > 1 ? source(node.args[1]) : add({Source::kConstant, 0, {}});
        emit(*step, y, node.args.size() > 2 ? source(node.args[2]) : y);
      } else {
        stretches.back().function = &node;
        stretches.emplace_back();
      }
    }
    if (is_saved[current = at]) emit(Step::kSave, source(at));
  }
  if (current != count - 1) emit(Step::kLoad, source(count - 1));
  if (stretches.size() > 1 && stretches.back().steps.empty()) stretches.pop_back();
}

Epilogue::Epilogue(const EpilogueProgram& program, int64_t rows, int64_t columns, Scratch& scratch)
    : program_(program),
      pitch_(RoundUp(columns, Simd().tile_columns)),
      same_(scratch.Filled<int64_t>(rows, 0)),
      dense_(scratch.Multiples(rows, pitch_)),
      output_offsets_(scratch.Take<int64_t>(rows)),
      values_(scratch.Take<float>(rows * pitch_)),
      loads_(scratch.Take<BoundLoad>(program.sources.size())),
      operands_(scratch.Take<simd::Rows>(program.sources.size())) {
  using Source = EpilogueProgram::Source;
  for (size_t i = 0; i < program.sources.size(); ++i) {
    const Source& source = program.sources[i];
    loads_[i] = {};
    if (source.kind == Source::kConstant) {
      operands_[i] = {scratch.Filled(pitch_, source.value), same_};
    } else {
      operands_[i] = {loads_[i].buffer = scratch.Take<float>(rows * pitch_), dense_};
      if (source.operand) loads_[i].access.offsets = scratch.Take<int64_t>(rows);
    }
  }
}

void Epilogue::BindLoad(size_t index, const Access& access) {
  BoundLoad& load = loads_[index];
  const int64_t *offsets = access.offsets, *end = offsets + rows_;
  load.access = access;
  load.varies_by_row = std::adjacent_find(offsets, end, std::not_equal_to()) != end;
  if (access.column_stride) return;
  for (int64_t row = 0; row < (load.varies_by_row ? rows_ : 1); ++row) {
    float value;
    Load(access.dtype, access.data, offsets[row], 0, 1, &value);
    std::fill_n(load.buffer + row * pitch_, pitch_, value);
  }
  operands_[index] = {load.buffer, load.varies_by_row ? dense_ : same_};
}

void Epilogue::ReadHeldFrom(const Access& held) {
  for (size_t i = 0; i < program_.sources.size(); ++i) {
    if (program_.sources[i].kind == EpilogueProgram::Source::kHeld) BindLoad(i, held);
  }
}

// The output's rows are far apart, so storing them would wait for each. It fetches them meanwhile.
void Epilogue::Apply(const Node& function, Range columns, bool is_dense) const {
  constexpr int64_t kRowsAtOnce = 8;
  const Cut cut{rows_, is_dense ? kRowsAtOnce : 1};
  const bool fetches = output_.column_stride == 1 && pitch_ == Simd().tile_columns;
  for (int64_t i = 0; i < cut.count(); ++i) {
    for (int64_t row = cut[i].start; fetches && row < cut[i].end(); ++row) {
      const int64_t first = output_.offsets[row] + columns.start;
      __builtin_prefetch(output_.data + ByteCount(output_.dtype, first), 1, 2);
    }
    float* x = values_ + cut[i].start * pitch_;
    const int64_t count = is_dense ? cut[i].count * pitch_ : columns.count;
    function.op == Op::kCast ? RoundRow(function.dtype, x, count)
                             : Simd().apply(function.op, x, count, x, false, x);
  }
}

void Epilogue::Run(simd::TileJob& job, simd::TileKernel kernel, Range columns) {
  const simd::FloatKernels& kernels = Simd();
  job.columns = RoundUp(columns.count, kernels.tile_columns);
  auto in_place = [&](const Access& x, DType dtype) -> std::optional<simd::Rows> {
    if (x.dtype != dtype || x.column_stride != 1 || columns.count != job.columns) return {};
    return simd::Rows{reinterpret_cast<float*>(x.data) + columns.start, x.offsets};
  };
  for (size_t i = 0; i < program_.sources.size(); ++i) {
    const BoundLoad& load = loads_[i];
    if (!load.access.column_stride) continue;
    if (const auto rows = in_place(load.access, DType::kFloat32)) {
      operands_[i] = *rows;
    } else {
      LoadBlock(load.access, load.varies_by_row ? rows_ : 1, columns, load.buffer, pitch_);
      operands_[i] = {load.buffer, load.varies_by_row ? dense_ : same_};
    }
  }
  job.operands = operands_;
  job.keeps_integers &= output_.dtype == DType::kInt32;
  const simd::Rows values{values_, dense_};
  for (const EpilogueProgram::Stretch& stretch : program_.stretches) {
    const bool is_last = &stretch == &program_.stretches.back() && !stretch.function;
    const auto output = in_place(output_, job.keeps_integers ? DType::kInt32 : DType::kFloat32);
    job.steps = stretch.steps.data(), job.steps_end = job.steps + stretch.steps.size();
    job.output = is_last && output ? *output : values;
    kernel(job);
    if (is_last && output) return;
    if (stretch.function) Apply(*stretch.function, columns, job.columns == pitch_);
    kernel = kernels.finish, job.initial = values;
  }
  if (!job.keeps_integers) return StoreBlock(output_, rows_, columns, values_, pitch_);
  for (int64_t row = 0; row < rows_; ++row) {
    for (int64_t i = 0; i < columns.count; ++i) {
      const int64_t offset = output_.offsets[row] + (columns.start + i) * output_.column_stride;
      std::memcpy(output_.data + 4 * offset, values_ + row * pitch_ + i, 4);
    }
  }
}

}  // namespace relax_blas
