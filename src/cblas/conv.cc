// Direct convolutions. A task is a box of output pixels, which are the rows of a GEMM, by some
// filters of one group, which are its columns.
//
// Groups of a few filters, such as depthwise ones, would leave most of a panel empty. There the
// columns run across the groups, and the patch holds for each column the channels that it reads.
#include "cblas/float64.h"
#include "cblas/kernels.h"
#include "cblas/multiply.h"
#include "cblas/patches.h"
#include "cblas/threads.h"
#include "cblas/winograd.h"

namespace relax_blas {
namespace conv {
namespace {

enum class Method { kFloats, kIntegers, kByColumn, kDoubles };

// The most products of two differences of bytes whose sum is exact in float.
constexpr int64_t kExactInFloat = 258;

Method MethodOf(const Conv& conv) {
  auto is_double = [](const Operand& x) { return x.dtype == DType::kFloat64; };
  if (is_double(conv.source) || is_double(conv.output) || conv.epilogue.AnyOperand(is_double)) {
    return Method::kDoubles;
  }
  int64_t depth = conv.channels / conv.groups;
  for (const ConvAxis& axis : conv.axes) depth *= axis.window;
  const bool is_integer = IsByte(conv.source.dtype);
  const bool is_narrow = conv.filters / conv.groups <= (conv.transposed ? 1 : 4);
  if (conv.groups > 1 && is_narrow && !conv.packed && (!is_integer || depth <= kExactInFloat)) {
    return Method::kByColumn;
  }
  return is_integer ? Method::kIntegers : Method::kFloats;
}

// How one phase is cut into tasks: by box, then by group, then by columns.
struct Plan {
  Plan(const Conv& conv, Method method, const Phase& phase, const BoundCall& call)
      : conv(conv),
        method(method),
        phase(phase),
        call(call),
        channels(conv.channels / conv.groups) {
    constexpr int64_t kPixels = 384, kPatchBytes = 256 << 10, kSlab = 256;
    const bool by_column = method == Method::kByColumn;
    groups = by_column ? 1 : conv.groups;
    const int64_t filters = conv.filters / groups, tile = Simd().tile_columns;
    int64_t pixels = 1;
    for (const PhaseAxis* axis : phase) pixels *= axis->count, taps *= axis->taps.size();
    ListTaps();
    by_winograd = method == Method::kIntegers && Winograd::Suits(phase, pixels, channels, filters);
    threads = ThreadsFor(double(pixels) * conv.filters * (taps * channels + 16) / 16);

    columns = Cut::Evenly(filters, by_column ? kSlab : 512, tile);
    pixel_bytes = by_column                    ? 4 * channels * RoundUp(columns.length, tile)
                  : method == Method::kFloats  ? 4 * channels
                  : method == Method::kDoubles ? 8 * channels
                  : IntegerSimd().upcasts      ? 2 * RoundUp(channels, 4)
                                               : RoundUp(channels, 4);
    CutBoxes(by_column ? 4 * kPixels : kPixels, kPatchBytes);
    if (!by_column && threads > 1) {
      const int64_t pieces = CeilDiv(8 * threads, boxes * groups);
      columns = Cut::Evenly(filters, std::min(columns.length, CeilDiv(filters, pieces)), tile);
    }
  }

  void ListTaps() {
    const BoundTensor weight(conv.weight, call);
    tap_offsets.resize(std::max<int64_t>(taps, 1));
    auto offset = [&](int axis, int64_t tap) {
      return phase[axis]->taps[tap].index * weight.along[axis];
    };
    if (taps)
      ListOffsets([&](int axis) { return phase[axis]->taps.size(); }, offset, tap_offsets.data());
  }

  // A box grows along an axis only once it spans the next one, so its pixels are consecutive.
  void CutBoxes(int64_t most_pixels, int64_t most_bytes) {
    // Fewer pixels would not repay reading the weights, however large their patch.
    const int64_t fewest_pixels = by_winograd ? 192 : 48;
    int64_t window = 1;
    for (const PhaseAxis* axis : phase) window *= std::max<int64_t>(axis->Extent(1), 1);
    bool may_grow = true;
    for (int axis = kAxes; axis--;) {
      const PhaseAxis& own = *phase[axis];
      window /= std::max<int64_t>(own.Extent(1), 1);
      auto fits = [&](int64_t count) {
        const int64_t bytes = window * patch_pixels * own.Extent(count) * pixel_bytes;
        return box_pixels * count <= most_pixels &&
               (bytes <= most_bytes || box_pixels * (count - 1) < fewest_pixels);
      };
      int64_t longest = may_grow ? std::clamp<int64_t>(most_pixels / box_pixels, 1, own.count) : 1;
      while (longest > 1 && !fits(longest)) longest -= CeilDiv(longest, 16);
      const int64_t step = by_winograd && axis >= kAxes - 2 ? 2 : 1;
      cuts[axis] = Cut::Evenly(own.count, longest, step);
      may_grow = cuts[axis].count() == 1;
      const int64_t length = RoundUp(cuts[axis].length, step);
      box_pixels *= length, patch_pixels *= own.Extent(length);
      boxes *= cuts[axis].count();
    }
  }

  Box BoxAt(int64_t index) const {
    Box box;
    for (int axis = kAxes; axis--; index /= cuts[axis].count()) {
      box[axis] = cuts[axis][index % cuts[axis].count()];
    }
    return box;
  }

  const Conv& conv;
  const Method method;
  const Phase& phase;
  const BoundCall& call;
  // Those of a group, and the groups that are tasks of their own.
  const int64_t channels;
  int64_t groups, taps = 1;
  std::vector<int64_t> tap_offsets;
  int threads;
  bool by_winograd;
  Cut columns, cuts[kAxes];
  // The number of boxes, and the largest one's sizes.
  int64_t boxes = 1, box_pixels = 1, patch_pixels = 1, pixel_bytes;
};

// One thread's part in a phase. It keeps a patch for its next task.
class ConvWorker {
 public:
  ConvWorker(const Plan& plan, const EpilogueProgram& program)
      : plan_(plan),
        conv_(plan.conv),
        by_column_(plan.method == Method::kByColumn),
        source_(conv_.source, plan.call),
        epilogue_(program, plan.box_pixels, by_column_ ? plan.columns.length : Simd().tile_columns,
                  scratch_),
        patch_(scratch_.Take<char>(plan.patch_pixels * plan.pixel_bytes)),
        places_(scratch_.Take<int64_t>(plan.box_pixels)),
        taps_(scratch_.Take<int64_t>(std::max<int64_t>(plan.taps, 1) *
                                     (by_column_ ? plan.channels : 1))) {
    if (const auto& zero = conv_.source_zero.operand)
      Load(zero->dtype, zero->Start(plan.call), 0, 0, 1, &zero_);
    if (plan.method == Method::kIntegers) {
      zeros_ = scratch_.Filled(plan.box_pixels, StagedZero(IntegerSimd(), source_.dtype, zero_));
    }
    if (plan.by_winograd) winograd_.emplace(plan.box_pixels, plan.channels, scratch_);
    if (by_column_) {
      panels_ = scratch_.Take<float>(PackedSize(WeightsOf(0), conv_.filters, plan.channels));
      packed_ = scratch_.Filled(plan.columns.count(), simd::Panels{});
    }
  }

  void Run(int64_t task) {
    const int64_t across = plan_.columns.count();
    const Range columns = plan_.columns[task % across];
    const bool has_moved = std::exchange(index_, task / across) != task / across;
    if (has_moved) MoveTo(index_ / plan_.groups, index_ % plan_.groups);
    if (by_column_) return RunByColumn(task % across);
    if (has_moved)
      plan_.method == Method::kDoubles  ? StageValues<double>()
      : plan_.method == Method::kFloats ? StageValues<float>()
                                        : StageCodes();
    const Weights b = WeightsOf(group_);
    if (plan_.method == Method::kDoubles) return RunInDouble(b, columns);
    const bool is_integer = plan_.method == Method::kIntegers;
    const int64_t bytes = is_integer ? 1 + IntegerSimd().upcasts : 4;
    auto stage = [&](Range inner) {
      return Left{patch_ + inner.start * bytes, places_, taps_, zeros_};
    };
    auto finish = [&](simd::TileJob& job, simd::TileKernel kernel, Range own) {
      epilogue_.Run(job, kernel, own);
    };
    if (winograd_) return winograd_->Run(b, columns, finish);
    Multiplier(b, is_integer, rows_, columns, ChannelBlocks(b, is_integer, plan_.box_pixels))
        .Run(stage, finish);
  }

 private:
  auto Locator() const {
    return [this](const Operand& operand, int64_t* offsets) {
      const BoundTensor x(operand, plan_.call);
      auto offset = [&](int axis, int64_t index) {
        const PhaseAxis& own = *plan_.phase[axis];
        return (own.first + (box_[axis].start + index) * own.step) * x.along[axis];
      };
      ListOffsets([&](int axis) { return box_[axis].count; }, offset, offsets);
      const int64_t first = group_ * plan_.columns.size * x.channel;
      return Access{x.dtype, x.data + ByteCount(x.dtype, first), x.channel, offsets};
    };
  }

  Patch OwnPatch() const { return {plan_.phase, winograd_ ? Winograd::InTiles(box_) : box_}; }

  void MoveTo(int64_t box, int64_t group) {
    box_ = plan_.BoxAt(box), group_ = group, rows_ = 1;
    for (const Range& side : box_) rows_ *= side.count;
    OwnPatch().ListPlaces(plan_.pixel_bytes, places_, taps_);
    // By column, each channel of a group is a tap of its own.
    for (int64_t i = by_column_ ? plan_.taps * plan_.channels : 0; i--;) {
      taps_[i] =
          taps_[i / plan_.channels] + i % plan_.channels * plan_.pixel_bytes / plan_.channels;
    }
    if (plan_.method != Method::kDoubles) epilogue_.Bind(rows_, &conv_.output, Locator());
  }

  Weights WeightsOf(int64_t group) const {
    const BoundTensor weight(conv_.weight, plan_.call);
    const int64_t filters = plan_.columns.size, channels = plan_.channels;
    Strided matrix{weight.dtype, weight.data, weight.along[0], weight.channel};
    if (conv_.packed) {
      const int64_t padded = RoundUp(channels, 4 / ItemSize(weight.dtype));
      matrix = matrix.From(group * RoundUp(filters, simd::kPanelColumns) * plan_.taps * padded);
    } else if (!conv_.transposed) {
      matrix = matrix.From(group * filters, 0);
    } else if (by_column_) {
      matrix = {weight.dtype, weight.data, channels * weight.along[0], weight.along[0]};
    } else {
      matrix = matrix.From(group * channels, 0).Transposed();
    }
    Weights b{{matrix}, filters, channels, conv_.packed, plan_.taps, plan_.tap_offsets.data()};
    b.matrix.origin = conv_.weight_zero.value;
    if (const auto& zero = conv_.weight_zero.operand) {
      const Strided all{zero->dtype, zero->Start(plan_.call), plan_.call(zero->strides[0]), 0};
      b.matrix.zero = {all.From(group * filters, 0)};
    }
    return b;
  }

  // Stages `count` channels from `first` on, as pixels that are `pitch` apart.
  template <typename T>
  void StageValues(int64_t first, int64_t count, T* patch, int64_t pitch) const {
    auto pad = [&](int64_t place, int64_t pixels) {
      std::fill_n(patch + place * pitch, pixels * pitch, T(0));
    };
    auto copy = [&](const Strided& pixels, int64_t rows, int64_t place, int64_t step) {
      BoundMatrix{pixels, double(zero_)}.Read({0, rows}, {first, count}, patch + place * pitch,
                                              step * pitch);
    };
    OwnPatch().Fill(source_, pad, copy);
  }

  template <typename T>
  void StageValues() const {
    StageValues(group_ * plan_.channels, plan_.channels, reinterpret_cast<T*>(patch_),
                plan_.channels);
  }

  // The padding, and the channels that fill a word, are the zero point.
  void StageCodes() {
    Scratch scratch;
    const Patch patch = OwnPatch();
    const int64_t channels = plan_.channels, pitch = RoundUp(channels, 4);
    uint8_t* codes = scratch.Take<uint8_t>(patch.size() * pitch);
    auto pad = [&](int64_t place, int64_t pixels) {
      std::memset(codes + place * pitch, zero_, pixels * pitch);
    };
    auto copy = [&](Strided pixels, int64_t rows, int64_t place, int64_t step) {
      const char* from = pixels.From(0, group_ * channels).data;
      uint8_t* to = codes + place * pitch;
      if (pixels.column_stride == 1 && pixels.row_stride == channels && step * pitch == channels) {
        std::memcpy(to, from, rows * channels);
        return;
      }
      for (; rows--; from += pixels.row_stride, to += step * pitch) {
        for (int64_t i = 0; i < channels; ++i) to[i] = from[i * pixels.column_stride];
      }
    };
    if (pitch != channels) pad(0, patch.size());
    patch.Fill(source_, pad, copy);
    IntegerSimd().stage(codes, patch.size() * pitch, source_.dtype == DType::kUInt8, zero_, patch_);
    if (winograd_) winograd_->TransformPatch(box_, patch_, places_, taps_);
  }

  // A pixel of the patch has a run of the columns for each channel of a group.
  void StageByColumn(Range columns) const {
    const int64_t channels = plan_.channels, filters = conv_.filters / conv_.groups;
    const int64_t pitch = plan_.pixel_bytes / 4, size = OwnPatch().size();
    float* patch = reinterpret_cast<float*>(patch_);
    // What the last tile reads beyond the columns is dropped, but would be slow if denormal.
    if (columns.count % Simd().tile_columns) std::fill_n(patch, size * pitch, 0.f);
    if (channels == 1 && filters == 1)
      return StageValues(columns.start, columns.count, patch, pitch);
    Scratch scratch;
    const int64_t first = columns.start / filters;
    const int64_t count = (CeilDiv(columns.end(), filters) - first) * channels;
    float* values = scratch.Take<float>(size * count);
    int64_t* starts = scratch.Take<int64_t>(columns.count);
    StageValues(first * channels, count, values, count);
    for (int64_t i = 0; i < columns.count; ++i) {
      starts[i] = ((columns.start + i) / filters - first) * channels;
    }
    for (int64_t pixel = 0; pixel < size; ++pixel) {
      for (int64_t channel = 0; channel < channels; ++channel) {
        float* to = patch + pixel * pitch + channel * (pitch / channels);
        const float* from = values + pixel * count + channel;
        for (int64_t i = 0; i < columns.count; ++i) to[i] = from[starts[i]];
      }
    }
  }

  void RunByColumn(int64_t slab) {
    const Range columns = plan_.columns[slab];
    if (!packed_[slab].data) {
      const Weights b = WeightsOf(0);
      float* buffer = panels_ + PackedSize(b, columns.start, b.channels);
      packed_[slab] = PackFloats(b, columns, {0, b.channels}, true, buffer);
    }
    StageByColumn(columns);
    simd::TileJob job{};
    job.rows = rows_, job.left = patch_, job.left_rows = places_;
    job.taps = taps_, job.tap_count = plan_.taps * plan_.channels;
    job.panels = packed_[slab], job.panels.tap_step = simd::kLineBytes;
    epilogue_.Run(job, Simd().depthwise, columns);
  }

  void RunInDouble(const Weights& b, Range columns) const {
    Scratch scratch;
    double* values = scratch.Take<double>(rows_ * columns.count);
    auto left = [&](int64_t tap, Range inner, double* buffer) {
      for (int64_t row = 0; row < rows_; ++row) {
        const double* pixel = reinterpret_cast<double*>(patch_ + places_[row] + taps_[tap]);
        std::copy_n(pixel + inner.start, inner.count, buffer + row * inner.count);
      }
      return Strided{DType::kFloat64, reinterpret_cast<char*>(buffer), inner.count, 1};
    };
    MultiplyInDouble(b, rows_, columns, left, values);
    FinishInDouble(conv_.epilogue, rows_, columns, values, nullptr, &conv_.output, Locator());
  }

  const Plan& plan_;
  const Conv& conv_;
  const bool by_column_;
  const BoundTensor source_;
  int32_t zero_ = conv_.source_zero.value;
  Scratch scratch_;
  Epilogue epilogue_;
  char* const patch_;
  // In bytes: each output pixel's place in the patch, and each tap's offset from it.
  int64_t *const places_, *const taps_;
  const int32_t* zeros_ = nullptr;
  std::optional<Winograd> winograd_;
  // By column, a thread packs the weights of each slab of columns once.
  float* panels_ = nullptr;
  simd::Panels* packed_ = nullptr;

  // The current box and group.
  int64_t index_ = -1, group_ = 0, rows_ = 0;
  Box box_{};
};

class ConvKernel final : public Kernel {
 public:
  explicit ConvKernel(const Function& function)
      : conv_(ParseConv(function, kRank)), method_(MethodOf(conv_)), program_(conv_.epilogue) {}

  void Run(BoundCall& call) final {
    int64_t weights = conv_.filters * conv_.channels / conv_.groups;
    for (const ConvAxis& axis : conv_.axes) weights *= axis.window;
    if (conv_.packed)
      MoveToHugePages(conv_.weight.Start(call), ByteCount(conv_.weight.dtype, weights));
    const PhaseAxis images{0, 1, call(conv_.images), 1, call(conv_.images), {{0, 0}}};
    std::vector<PhaseAxis> along[kRank];
    for (int i = 0; i < kRank; ++i) along[i] = PhasesAlong(conv_.axes[i], conv_.transposed, call);
    for (const PhaseAxis& deep : along[0]) {
      for (const PhaseAxis& down : along[1]) {
        for (const PhaseAxis& across : along[2]) RunPhase(call, {&images, &deep, &down, &across});
      }
    }
  }

 private:
  void RunPhase(const BoundCall& call, const Phase& phase) const {
    const Plan plan(conv_, method_, phase, call);
    ShareTasks(plan.boxes * plan.groups * plan.columns.count(), plan.threads, [&](Tasks& tasks) {
      ConvWorker worker(plan, program_);
      for (int64_t index; (index = tasks.Next()) >= 0;) worker.Run(index);
    });
  }

  const Conv conv_;
  const Method method_;
  const EpilogueProgram program_;
};

}  // namespace
}  // namespace conv

Kernel* CreateCblasConv(const Function& function) { return new conv::ConvKernel(function); }

}  // namespace relax_blas
