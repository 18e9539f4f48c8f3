// Convolutions as GEMMs of the filters by panels of the source's windows, in bounded memory.
#include "cblas/conv_direct.h"
#include "cblas/conv_pixels.h"
#include "cblas/kernels.h"

namespace relax_blas {
namespace conv {
namespace {

// A panel of windows stays in L2.
constexpr int64_t kLongestSide = 512, kDepth = 384;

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
        first_filter_(tile.batch * (conv.filters / conv.groups) + tile.rows.start),
        pixels_(conv, call, phase, tile.columns) {}

  void Compute() {
    T* sums = Scratch<T>(kSums, tile_.rows.count * width_);
    Sum(sums);
    for (int64_t i = 0; i < tile_.rows.count; ++i)
      pixels_.Finish(first_filter_ + i, sums + i * width_);
  }

 private:
  // What the columns have under one tap, in the source's first channel. The rest is padding.
  std::vector<Copy> UnderTap(const Strides& source, const int64_t (&shifts)[kRank]) const {
    std::vector<Copy> copies;
    const int64_t step = phase_[kRank - 1]->source_step;
    for (const Run& run : pixels_.runs()) {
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

  const Conv& conv_;
  const BoundCall& call_;
  const Phase& phase_;
  const Tile tile_;
  const int64_t width_, first_filter_;
  const Pixels<T> pixels_;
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
    const bool is_double =
        conv_.source.dtype == DType::kFloat64 || conv_.output.dtype == DType::kFloat64 ||
        conv_.epilogue.AnyOperand([](const Operand& x) { return x.dtype == DType::kFloat64; });
    if (!is_double && HasSmallGroups(conv_, phase)) return RunDirectly(conv_, call, phase);
    const Tiling tiling(conv_.groups, conv_.filters / conv_.groups, pixels, depth, kLongestSide);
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
