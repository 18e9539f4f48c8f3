// Direct convolution in float32, for groups that are too small for a GEMM, such as depthwise ones.
//
// The input patch of a box of output pixels is copied with its padding, and split by the strides
// into planes (space-to-depth). Each tap is then a fixed offset into the copy, so the box is one
// long vector. The accumulators between the end of a line and the next are computed and dropped.
#pragma once

#include "cblas/conv_pixels.h"

namespace relax_blas::conv {

// Limits on a group's channels and filters, and on a box's pixels.
constexpr int64_t kLargestGroup = 8, kBoxPixels = 4096;
// How many accumulators stay in registers.
constexpr int64_t kInRegisters = 64;

inline bool HasSmallGroups(const Conv& conv, const Phase& phase) {
  const auto has_taps = [](const PhaseAxis* each) { return !each->taps.empty(); };
  return conv.groups > 1 && std::max(conv.channels, conv.filters) <= kLargestGroup * conv.groups &&
         std::all_of(phase.begin(), phase.end(), has_taps);
}

// `count` is a multiple of `kInRegisters`.
RELAX_BLAS_FOR_EACH_CPU static void AccumulateTaps(const float* planes,
                                                   const std::vector<int64_t>& offsets,
                                                   const float* weights, int64_t count,
                                                   float* accumulators) {
  // Given an array of floats, the compiler keeps the accumulators in memory.
  using Vector [[gnu::vector_size(32), gnu::aligned(4), gnu::may_alias]] = float;
  constexpr int kVectors = kInRegisters * sizeof(float) / sizeof(Vector);
  for (int64_t first = 0; first < count; first += kInRegisters) {
    Vector registers[kVectors] = {};
    for (size_t tap = 0; tap < offsets.size(); ++tap) {
      const Vector* values = reinterpret_cast<const Vector*>(planes + first + offsets[tap]);
#pragma GCC unroll kVectors
      for (int i = 0; i < kVectors; ++i) registers[i] += weights[tap] * values[i];
    }
#pragma GCC unroll kVectors
    for (int i = 0; i < kVectors; ++i)
      reinterpret_cast<Vector*>(accumulators + first)[i] = registers[i];
  }
}

// A box of output pixels: whole lines of one image at one depth, or a part of one line.
class Box {
 public:
  Box(const Conv& conv, const BoundCall& call, const Phase& phase, Range columns)
      : conv_(conv),
        source_(conv.source, call),
        weight_(conv.weight, call),
        channels_(conv.channels / conv.groups),
        pixels_(conv, call, phase, columns) {
    const PixelRun& first = pixels_.runs().front();
    const int64_t counts[kRank] = {1, columns.count / first.count, first.count};
    for (int axis = 0; axis < kRank; ++axis) {
      sides_[axis] = PatchAxis(*phase[axis], first.position[axis], counts[axis]);
      plane_size_ *= sides_[axis].extent, plane_count_ *= sides_[axis].remainders;
    }
    ListCopies(first.image);
    for (int64_t channel = 0; channel < channels_; ++channel) ListTaps(phase, channel);
  }

  void Compute(Range groups) const {
    const int64_t width = sides_[2].count, pitch = sides_[2].extent, lines = sides_[1].count;
    const int64_t length = CeilDiv((lines - 1) * pitch + width, kInRegisters) * kInRegisters;
    const int64_t size = plane_count_ * plane_size_, filters = conv_.filters / conv_.groups;
    float* planes = Scratch<float>(kInput, channels_ * size + kInRegisters);
    float* weights = Scratch<float>(kFilters, offsets_.size());
    float* accumulators = Scratch<float>(kAccumulators, length);
    std::fill_n(planes, channels_ * size + kInRegisters, 0.f);
    for (int64_t group = groups.start; group < groups.start + groups.count; ++group) {
      for (int64_t i = 0; i < channels_; ++i) {
        Read(source_, (group * channels_ + i) * source_.inner, copies_, planes + i * size);
      }
      for (int64_t i = 0; i < filters; ++i) {
        const int64_t start = conv_.transposed
                                  ? group * channels_ * weight_.outer + i * weight_.inner
                                  : (group * filters + i) * weight_.outer;
        Read(weight_, start, weight_copies_, weights);
        AccumulateTaps(planes, offsets_, weights, length, accumulators);
        for (int64_t line = 1; line < lines; ++line) {
          std::memmove(accumulators + line * width, accumulators + line * pitch,
                       width * sizeof(float));
        }
        pixels_.Finish(group * filters + i, accumulators);
      }
    }
  }

 private:
  // One axis of the patch. Index i of plane r holds the source at `origin + i * step + r`.
  struct PatchAxis {
    PatchAxis() = default;
    PatchAxis(const PhaseAxis& phase, int64_t first, int64_t places)
        : count(places), step(phase.source_step), size(phase.source_size) {
      const int64_t front = phase.taps.front().shift, back = phase.taps.back().shift;
      least = std::min(front, back), origin = first * step + least;
      remainders = std::min(step, std::abs(back - front) + 1);
      extent = count + std::abs(back - front) / step;
    }

    int64_t count, step, size, least, origin, remainders, extent;
  };

  void ListCopies(int64_t image) {
    const PatchAxis& last = sides_[2];
    for (int64_t column = 0; column < plane_count_ * plane_size_; column += last.extent) {
      int64_t plane = column / plane_size_, position = column % plane_size_, at[kRank];
      int64_t offset = image * source_.outer;
      for (int axis = kRank; axis--;) {
        const PatchAxis& side = sides_[axis];
        at[axis] = side.origin + position % side.extent * side.step + plane % side.remainders;
        offset += at[axis] * source_.pixel[axis];
        position /= side.extent, plane /= side.remainders;
      }
      if (at[0] < 0 || at[0] >= sides_[0].size || at[1] < 0 || at[1] >= sides_[1].size) continue;
      const int64_t begin = CeilDiv(-at[2], last.step), stride = last.step * source_.pixel[2];
      const int64_t end = std::min(last.extent, CeilDiv(last.size - at[2], last.step));
      if (begin < end)
        Append(copies_, {column + begin, end - begin, offset + begin * stride, stride});
    }
  }

  void ListTaps(const Phase& phase, int64_t channel) {
    for (const auto& deep : phase[0]->taps) {
      for (const auto& down : phase[1]->taps) {
        for (const auto& across : phase[2]->taps) {
          const PhaseAxis::Tap taps[kRank] = {deep, down, across};
          int64_t plane = channel, position = 0;
          int64_t weight = channel * (conv_.transposed ? weight_.outer : weight_.inner);
          for (int axis = 0; axis < kRank; ++axis) {
            const PatchAxis& side = sides_[axis];
            plane = plane * side.remainders + (taps[axis].shift - side.least) % side.step;
            position = position * side.extent + (taps[axis].shift - side.least) / side.step;
            weight += taps[axis].index * weight_.pixel[axis];
          }
          Append(weight_copies_, {static_cast<int64_t>(offsets_.size()), 1, weight, 1});
          offsets_.push_back(plane * plane_size_ + position);
        }
      }
    }
  }

  const Conv& conv_;
  const BoundTensor source_, weight_;
  const int64_t channels_;
  const Pixels<float> pixels_;
  PatchAxis sides_[kRank];
  int64_t plane_size_ = 1, plane_count_ = 1;
  std::vector<Copy> copies_, weight_copies_;
  std::vector<int64_t> offsets_;
};

inline void RunDirectly(const Conv& conv, const BoundCall& call, const Phase& phase) {
  // A task takes enough groups to amortize its `Box`, and to use whole channels-last cache lines.
  constexpr int64_t kTaskPixels = 1 << 15, kFewestGroups = 16;
  const int64_t width = phase[2]->count, height = phase[1]->count;
  const int64_t across = CeilDiv(width, kBoxPixels);
  const int64_t lines = std::clamp<int64_t>(kBoxPixels / width, 1, height);
  const int64_t down = CeilDiv(height, lines), sheets = call(conv.images) * phase[0]->count;
  const int64_t groups = std::max(kFewestGroups, kTaskPixels / (lines * width));
  const int64_t shares = CeilDiv(conv.groups, groups);
  ParallelFor(sheets * down * across * shares, AllowedThreads(), [&](int64_t index) {
    const int64_t group = index % shares * groups, box = index / shares;
    const int64_t left = box % across * kBoxPixels, top = box / across % down * lines;
    const Range columns{(box / across / down * height + top) * width + left,
                        std::min(lines, height - top) * std::min(kBoxPixels, width - left)};
    Box(conv, call, phase, columns).Compute({group, std::min(groups, conv.groups - group)});
  });
}

}  // namespace relax_blas::conv
