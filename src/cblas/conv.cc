// Convolutions as GEMMs of the filters by panels of the source's windows, in bounded memory.
//
// The output's pixels are taken in phases, each of which meets one set of taps. A plain convolution
// has one phase, and a transposed one has one for each remainder of its strides, so that it never
// multiplies the zeros between its source's pixels.
#include "core/conv.h"

#include "cblas/kernels.h"
#include "cblas/panels.h"
#include "cblas/tiling.h"
#include "cblas/vectors.h"

namespace relax_blas {
namespace conv {
namespace {

// A panel of windows stays in L2.
constexpr int64_t kLongestSide = 512, kDepth = 384;

int64_t CeilDiv(int64_t x, int64_t y) { return x <= 0 ? 0 : (x + y - 1) / y; }

// Along one axis, the `count` places `first + i * step` of the output. Each reads the source at
// `i * source_step + shift` for each tap.
struct Lattice {
  int64_t first, step, count, source_step, source_size;
  struct Tap {
    int64_t index, shift;
  };
  std::vector<Tap> taps;
};

std::vector<Lattice> LatticesOf(const Conv::Axis& axis, bool transposed, const BoundCall& call) {
  const int64_t step = transposed ? axis.stride : 1, size = call(axis.output);
  std::vector<Lattice> lattices;
  for (int64_t first = 0; first < std::min(step, size); ++first) {
    Lattice& own = lattices.emplace_back(Lattice{
        first, step, CeilDiv(size - first, step), axis.stride / step, call(axis.source), {}});
    for (int64_t tap = 0; tap < axis.window; ++tap) {
      const int64_t shift = tap * axis.dilation - axis.padding;
      if (!transposed) own.taps.push_back({tap, shift});
      if (transposed && (first - shift) % step == 0)
        own.taps.push_back({tap, (first - shift) / step});
    }
  }
  return lattices;
}

// With axes of one place before those that the convolution has.
constexpr int kRank = 3;
using Phase = std::array<const Lattice*, kRank>;

struct Strides {
  Strides(const Operand& operand, const BoundCall& call)
      : dtype(operand.dtype),
        data(operand.Start(call)),
        outer(call(operand.strides[0])),
        inner(call(operand.strides[1])) {
    for (size_t i = 2; i < operand.strides.size(); ++i) {
      pixel[kRank + i - operand.strides.size()] = call(operand.strides[i]);
    }
  }

  DType dtype;
  char* data;
  int64_t outer, inner, pixel[kRank] = {};
};

// Neighbouring columns of a tile, which differ only along the last axis.
struct Run {
  int64_t column, count, image, place[kRank];
};

// `count` values from `offset` on, `stride` apart, to `column` of a row.
struct Copy {
  int64_t column, count, offset, stride;
};

template <typename T, typename Element>
RELAX_BLAS_FOR_EACH_CPU void Gather(const Element* from, const std::vector<Copy>& copies, T* row) {
  for (const auto [column, count, offset, stride] : copies) {
    auto copy = [&, column = column, count = count, offset = offset](auto step) {
#pragma omp simd
      for (int64_t i = 0; i < count; ++i) row[column + i] = static_cast<T>(from[offset + i * step]);
    };
    if (stride == 1) {
      copy(std::integral_constant<int, 1>());
    } else if (stride == 2) {
      copy(std::integral_constant<int, 2>());
    } else {
      copy(stride);
    }
  }
}

// One tile: some filters of a group, by some pixels of a phase through all the images.
template <typename T>
class Block {
 public:
  Block(const Conv& conv, const BoundCall& call, const Phase& phase, const Tile& tile)
      : conv_(conv),
        call_(call),
        phase_(phase),
        tile_(tile),
        width_(tile.columns.count),
        first_filter_(tile.batch * (conv.filters / conv.groups) + tile.rows.start) {
    for (int64_t column = 0; column < width_; column += runs_.back().count) {
      Run run{column, 0, tile.columns.start + column, {}};
      for (int axis = kRank; axis--; run.image /= phase[axis]->count) {
        run.place[axis] = run.image % phase[axis]->count;
      }
      run.count = std::min(width_ - column, phase[kRank - 1]->count - run.place[kRank - 1]);
      runs_.push_back(run);
    }
  }

  void Compute() {
    T* sums = Scratch<T>(kSums, tile_.rows.count * width_);
    Sum(sums);
    std::vector<std::vector<Copy>> reads;
    for (const Step& step : conv_.epilogue) {
      reads.push_back(step.operand ? AtPixels({*step.operand, call_}) : std::vector<Copy>());
    }
    const Strides output(conv_.output, call_);
    const std::vector<Copy> writes = AtPixels(output);
    for (int64_t i = 0; i < tile_.rows.count; ++i) {
      T* row = sums + i * width_;
      for (size_t step = 0; step < reads.size(); ++step) {
        Apply(conv_.epilogue[step], reads[step], first_filter_ + i, row);
      }
      for (const Copy& to : writes) {
        Store(output.dtype, output.data, to.offset + (first_filter_ + i) * output.inner, to.count,
              row + to.column, to.stride);
      }
    }
  }

 private:
  enum Slot { kWindows, kFilters, kSums, kOperand };

  static void Append(std::vector<Copy>& copies, const Copy& next) {
    Copy* last = copies.empty() ? nullptr : &copies.back();
    if (last && last->column + last->count == next.column &&
        last->offset + last->count * last->stride == next.offset) {
      last->count += next.count;
    } else if (next.count > 0) {
      copies.push_back(next);
    }
  }

  // The tile's columns in the first channel of a tensor that is shaped as the output.
  std::vector<Copy> AtPixels(const Strides& x) const {
    std::vector<Copy> copies;
    for (const Run& run : runs_) {
      int64_t offset = run.image * x.outer;
      for (int axis = 0; axis < kRank; ++axis) {
        offset += (phase_[axis]->first + run.place[axis] * phase_[axis]->step) * x.pixel[axis];
      }
      Append(copies, {run.column, run.count, offset, phase_[kRank - 1]->step * x.pixel[kRank - 1]});
    }
    return copies;
  }

  // What the columns have under one tap, in the source's first channel. The rest is padding.
  std::vector<Copy> UnderTap(const Strides& source, const int64_t (&shifts)[kRank]) const {
    std::vector<Copy> copies;
    const int64_t step = phase_[kRank - 1]->source_step;
    for (const Run& run : runs_) {
      int64_t offset = run.image * source.outer, begin = 0, end = run.count;
      for (int axis = 0; axis < kRank; ++axis) {
        const int64_t at = run.place[axis] * phase_[axis]->source_step + shifts[axis];
        offset += at * source.pixel[axis];
        if (axis == kRank - 1) {
          begin = CeilDiv(-at, step),
          end = std::min(end, CeilDiv(phase_[axis]->source_size - at, step));
        } else if (at < 0 || at >= phase_[axis]->source_size) {
          end = 0;
        }
      }
      const int64_t stride = step * source.pixel[kRank - 1];
      if (begin < end)
        Append(copies, {run.column + begin, end - begin, offset + begin * stride, stride});
    }
    return copies;
  }

  static void Read(const Strides& x, int64_t offset, const std::vector<Copy>& copies, T* row) {
    if constexpr (std::is_same_v<T, float>) {
      WithFloats(x.dtype, x.data, [&](auto* elements) { Gather(elements + offset, copies, row); });
    } else {
      for (const Copy& each : copies)
        Load(x.dtype, x.data, offset + each.offset, each.stride, each.count, row + each.column);
    }
  }

  void Sum(T* sums) const {
    const Strides source(conv_.source, call_), weight(conv_.weight, call_);
    std::vector<std::vector<Copy>> windows;
    std::vector<int64_t> tap_offsets;
    for (const auto& deep : phase_[0]->taps) {
      for (const auto& down : phase_[1]->taps) {
        for (const auto& across : phase_[2]->taps) {
          windows.push_back(UnderTap(source, {deep.shift, down.shift, across.shift}));
          tap_offsets.push_back(deep.index * weight.pixel[0] + down.index * weight.pixel[1] +
                                across.index * weight.pixel[2]);
        }
      }
    }
    const int64_t taps = windows.size(), channels = conv_.channels / conv_.groups;
    if (taps == 0) std::fill_n(sums, tile_.rows.count * width_, T(0));
    if (taps == 0) return;
    // Each tap has the same rows in every panel, so its padding is written once.
    const int64_t most_taps = std::min(taps, kDepth),
                  most_channels = std::min(channels, kDepth / most_taps);
    T* panel = Scratch<T>(kWindows, most_taps * most_channels * width_);
    for (int64_t tap = 0; tap < taps; tap += most_taps) {
      const Range own_taps{tap, std::min(most_taps, taps - tap)};
      std::fill_n(panel, own_taps.count * most_channels * width_, T(0));
      for (int64_t channel = 0; channel < channels; channel += most_channels) {
        const Range own_channels{channel, std::min(most_channels, channels - channel)};
        const int64_t depth = own_channels.count * own_taps.count;
        for (int64_t i = 0; i < depth; ++i) {
          Read(source, (tile_.batch * channels + channel + i / own_taps.count) * source.inner,
               windows[tap + i % own_taps.count], panel + i * width_);
        }
        Multiply(Filters(weight, tap_offsets, own_channels, own_taps), {panel, width_, false},
                 tile_.rows.count, width_, depth, tap || channel, sums, width_);
      }
    }
  }

  Panel<T> Filters(const Strides& weight, const std::vector<int64_t>& tap_offsets, Range channels,
                   Range taps) const {
    const bool is_transposed = conv_.transposed;
    const int64_t by_filter = is_transposed ? weight.inner : weight.outer;
    const int64_t by_channel = is_transposed ? weight.outer : weight.inner;
    const int64_t first_channel = is_transposed * tile_.batch * (conv_.channels / conv_.groups);
    const int64_t start = (is_transposed ? tile_.rows.start : first_filter_) * by_filter;
    const int64_t depth = channels.count * taps.count;
    std::vector<Copy> copies;
    for (int64_t i = 0; i < depth; ++i) {
      const int64_t channel = first_channel + channels.start + i / taps.count;
      Append(copies, {i, 1, channel * by_channel + tap_offsets[taps.start + i % taps.count], 1});
    }
    const bool is_native = weight.dtype == (sizeof(T) == 4 ? DType::kFloat32 : DType::kFloat64);
    if (is_native && copies.size() == 1 && by_filter >= depth && by_filter < INT32_MAX) {
      return {reinterpret_cast<T*>(weight.data) + start + copies[0].offset, by_filter, true};
    }
    T* panel = Scratch<T>(kFilters, tile_.rows.count * depth);
    for (int64_t i = 0; i < tile_.rows.count; ++i) {
      Read(weight, start + i * by_filter, copies, panel + i * depth);
    }
    return {panel, depth, true};
  }

  void Apply(const Step& step, const std::vector<Copy>& reads, int64_t filter, T* row) const {
    T same = step.constant, *each = nullptr;
    if (step.operand) {
      const Strides operand(*step.operand, call_);
      if (reads.size() == 1 && reads[0].stride == 0) {
        Load(operand.dtype, operand.data, reads[0].offset + filter * operand.inner, 0, 1, &same);
      } else {
        Read(operand, filter * operand.inner, reads, each = Scratch<T>(kOperand, width_));
      }
    }
    ApplyToRow<T>(step.op, row, width_, each, same);
  }

  const Conv& conv_;
  const BoundCall& call_;
  const Phase& phase_;
  const Tile tile_;
  const int64_t width_, first_filter_;
  std::vector<Run> runs_;
};

class ConvKernel final : public Kernel {
 public:
  explicit ConvKernel(const Json& json) : conv_(ParseConv(json)) {
    conv_.axes.insert(conv_.axes.begin(), kRank - conv_.axes.size(),
                      {{1, {}}, {1, {}}, 1, 1, 1, 0});
  }

  void Run(BoundCall& call) final {
    std::vector<Lattice> along[kRank];
    for (int i = 0; i < kRank; ++i) along[i] = LatticesOf(conv_.axes[i], conv_.transposed, call);
    for (const Lattice& deep : along[0]) {
      for (const Lattice& down : along[1]) {
        for (const Lattice& across : along[2]) RunPhase(call, {&deep, &down, &across});
      }
    }
  }

 private:
  void RunPhase(const BoundCall& call, const Phase& phase) const {
    int64_t pixels = call(conv_.images), depth = conv_.channels / conv_.groups;
    for (const Lattice* each : phase) pixels *= each->count, depth *= each->taps.size();
    const Tiling tiling(conv_.groups, conv_.filters / conv_.groups, pixels, depth, kLongestSide);
    const bool is_double =
        conv_.source.dtype == DType::kFloat64 || conv_.output.dtype == DType::kFloat64 ||
        std::any_of(conv_.epilogue.begin(), conv_.epilogue.end(), [](const Step& step) {
          return step.operand && step.operand->dtype == DType::kFloat64;
        });
    ParallelFor(tiling.count(), tiling.threads(), [&](int64_t index) {
      if (is_double) return Block<double>(conv_, call, phase, tiling[index]).Compute();
      Block<float>(conv_, call, phase, tiling[index]).Compute();
    });
  }

  Conv conv_;
};

}  // namespace
}  // namespace conv

Kernel* CreateCblasConv(const Function& function) {
  return new conv::ConvKernel(function.operation);
}

}  // namespace relax_blas
