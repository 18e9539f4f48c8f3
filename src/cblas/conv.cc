// Convolutions as GEMMs of the filters by im2col panels. One panel is built at a time, which bounds
// the memory.
#include "cblas/conv_direct.h"
#include "cblas/conv_pixels.h"
#include "cblas/kernels.h"

namespace relax_blas {
namespace conv {
namespace {

// The largest N and K of an im2col panel, chosen so that it stays in L2.
constexpr int64_t kLongestSide = 512, kPanelK = 384;

// One tile of the GEMM. Its rows are filters of one group, and its columns are output pixels.
template <typename T>
class Im2colTile {
 public:
  Im2colTile(const Conv& conv, const BoundCall& call, const Phase& phase, const Tile& tile)
      : conv_(conv),
        call_(call),
        phase_(phase),
        tile_(tile),
        width_(tile.columns.count),
        first_filter_(tile.batch * (conv.filters / conv.groups) + tile.rows.start),
        pixels_(conv, call, phase, tile.columns) {}

  void Compute() {
    T* accumulators = Scratch<T>(kAccumulators, tile_.rows.count * width_);
    Accumulate(accumulators);
    for (int64_t i = 0; i < tile_.rows.count; ++i)
      pixels_.Finish(first_filter_ + i, accumulators + i * width_);
  }

 private:
  // The copies that fill one tap's im2col row from channel 0. Columns that they skip are padding.
  std::vector<Copy> Im2colRow(const BoundTensor& source, const int64_t (&shifts)[kRank]) const {
    std::vector<Copy> copies;
    const int64_t step = phase_[kRank - 1]->source_step;
    for (const PixelRun& run : pixels_.runs()) {
      int64_t offset = run.image * source.outer, begin = 0, end = run.count;
      for (int axis = 0; axis < kRank; ++axis) {
        const int64_t at = run.position[axis] * phase_[axis]->source_step + shifts[axis];
        offset += at * source.pixel[axis];
        if (axis == kRank - 1) {
          begin = CeilDiv(-at, step);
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

  void Accumulate(T* accumulators) const {
    const BoundTensor source(conv_.source, call_), weight(conv_.weight, call_);
    std::vector<std::vector<Copy>> im2col_rows;
    std::vector<int64_t> tap_offsets;
    for (const auto& deep : phase_[0]->taps) {
      for (const auto& down : phase_[1]->taps) {
        for (const auto& across : phase_[2]->taps) {
          im2col_rows.push_back(Im2colRow(source, {deep.shift, down.shift, across.shift}));
          tap_offsets.push_back(deep.index * weight.pixel[0] + down.index * weight.pixel[1] +
                                across.index * weight.pixel[2]);
        }
      }
    }
    const int64_t taps = im2col_rows.size(), channels = conv_.channels / conv_.groups;
    if (taps == 0) return std::fill(accumulators, accumulators + tile_.rows.count * width_, T(0));
    // Each tap has the same rows in every panel, so its padding is written once.
    const int64_t most_taps = std::min(taps, kPanelK),
                  most_channels = std::min(channels, kPanelK / most_taps);
    T* panel = Scratch<T>(kInput, most_taps * most_channels * width_);
    for (int64_t tap = 0; tap < taps; tap += most_taps) {
      const Range own_taps{tap, std::min(most_taps, taps - tap)};
      std::fill_n(panel, own_taps.count * most_channels * width_, T(0));
      for (int64_t channel = 0; channel < channels; channel += most_channels) {
        const Range own_channels{channel, std::min(most_channels, channels - channel)};
        const int64_t depth = own_channels.count * own_taps.count;
        for (int64_t i = 0; i < depth; ++i) {
          Read(source, (tile_.batch * channels + channel + i / own_taps.count) * source.inner,
               im2col_rows[tap + i % own_taps.count], panel + i * width_);
        }
        Multiply(Filters(weight, tap_offsets, own_channels, own_taps), {panel, width_, false},
                 tile_.rows.count, width_, depth, tap || channel, accumulators, width_);
      }
    }
  }

  Panel<T> Filters(const BoundTensor& weight, const std::vector<int64_t>& tap_offsets,
                   Range channels, Range taps) const {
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

  const Conv& conv_;
  const BoundCall& call_;
  const Phase& phase_;
  const Tile tile_;
  const int64_t width_, first_filter_;
  const Pixels<T> pixels_;
};

class ConvKernel final : public Kernel {
 public:
  explicit ConvKernel(const Function& function) : conv_(ParseConv(function, kRank)) {}

  void Run(BoundCall& call) final {
    std::vector<PhaseAxis> along[kRank];
    for (int i = 0; i < kRank; ++i) along[i] = PhasesAlong(conv_.axes[i], conv_.transposed, call);
    for (const PhaseAxis& deep : along[0]) {
      for (const PhaseAxis& down : along[1]) {
        for (const PhaseAxis& across : along[2]) RunPhase(call, {&deep, &down, &across});
      }
    }
  }

 private:
  void RunPhase(const BoundCall& call, const Phase& phase) const {
    int64_t pixels = call(conv_.images), depth = conv_.channels / conv_.groups;
    for (const PhaseAxis* each : phase) pixels *= each->count, depth *= each->taps.size();
    const bool is_double =
        conv_.source.dtype == DType::kFloat64 || conv_.output.dtype == DType::kFloat64 ||
        conv_.epilogue.AnyOperand([](const Operand& x) { return x.dtype == DType::kFloat64; });
    if (!is_double && HasSmallGroups(conv_, phase)) return RunDirectly(conv_, call, phase);
    const Tiling tiling(conv_.groups, conv_.filters / conv_.groups, pixels, depth, kLongestSide);
    ParallelFor(tiling.count(), tiling.threads(), [&](int64_t index) {
      if (is_double) return Im2colTile<double>(conv_, call, phase, tiling[index]).Compute();
      Im2colTile<float>(conv_, call, phase, tiling[index]).Compute();
    });
  }

  const Conv conv_;
};

}  // namespace
}  // namespace conv

Kernel* CreateCblasConv(const Function& function) { return new conv::ConvKernel(function); }

}  // namespace relax_blas
