// Copies the pixels that a box of a convolution's output reads, with their padding, into a patch
// whose channels are last. Each tap is then a fixed offset from an output pixel's place in it, so
// the micro-kernel convolves directly, with no im2col and no test for an edge.
//
// A phase is the output pixels that use the same filter taps. A plain convolution has one. A
// transposed one has one for each remainder of its strides (the polyphase decomposition), so that
// it never multiplies the zeros that upsampling would put between the source's pixels.
#pragma once

#include <array>

#include "cblas/matrices.h"
#include "core/conv.h"

namespace relax_blas::conv {

// One axis of a phase: the `count` output indices `first + i * step`. For each tap, the i-th reads
// the source at `i * source_step + shift`.
struct PhaseAxis {
  int64_t first, step, count, source_step, source_size;
  struct Tap {
    int64_t index, shift;
  };
  std::vector<Tap> taps;

  int64_t least_shift() const { return std::min(taps.front().shift, taps.back().shift); }

  // The source pixels from the first that so many outputs read to the last.
  int64_t Span(int64_t outputs) const {
    return (outputs - 1) * source_step + std::abs(taps.back().shift - taps.front().shift) + 1;
  }

  // A patch has that span, or each output's own taps if those are fewer, as with a wide dilation.
  int64_t Extent(int64_t outputs) const {
    return taps.empty() ? 0 : std::min<int64_t>(Span(outputs), outputs * taps.size());
  }
};

inline std::vector<PhaseAxis> PhasesAlong(const ConvAxis& axis, bool transposed,
                                          const BoundCall& call) {
  const int64_t step = transposed ? axis.stride : 1, size = call(axis.output);
  std::vector<PhaseAxis> phases;
  for (int64_t first = 0; first < std::min(step, size); ++first) {
    PhaseAxis& own = phases.emplace_back(PhaseAxis{
        first, step, CeilDiv(size - first, step), axis.stride / step, call(axis.source), {}});
    for (int64_t tap = 0; tap < axis.window; ++tap) {
      const int64_t shift = tap * axis.dilation - axis.padding;
      if (!transposed) own.taps.push_back({tap, shift});
      if (transposed && (first - shift) % step == 0)
        own.taps.push_back({tap, (first - shift) / step});
    }
  }
  return phases;
}

// Every convolution is run as a 3-D one, and the images are one more axis, with a single tap.
constexpr int kRank = 3, kAxes = kRank + 1;
using Phase = std::array<const PhaseAxis*, kAxes>;
// A range of a phase's outputs along each axis.
using Box = std::array<Range, kAxes>;

// An operand bound to a call. For the weight, the images' axis is its first and the channels' its
// second.
struct BoundTensor {
  BoundTensor(const Operand& operand, const BoundCall& call)
      : dtype(operand.dtype), data(operand.Start(call)), channel(call(operand.strides[1])) {
    along[0] = call(operand.strides[0]);
    for (size_t i = 2; i < operand.strides.size(); ++i) {
      along[kAxes + i - operand.strides.size()] = call(operand.strides[i]);
    }
  }

  DType dtype;
  char* data;
  int64_t channel, along[kAxes] = {};
};

// Writes the sum of `term(axis, index)` for each index of an array with these counts, in order.
template <typename Count, typename Term>
void ListOffsets(Count count, Term term, int64_t* offsets) {
  int64_t done = 1;
  offsets[0] = 0;
  for (int axis = kAxes; axis--;) {
    const int64_t size = count(axis);
    for (int64_t index = size; index--;) {
      const int64_t added = term(axis, index);
      for (int64_t i = 0; i < done; ++i) offsets[index * done + i] = offsets[i] + added;
    }
    done *= size;
  }
}

class Patch {
 public:
  Patch(const Phase& phase, const Box& box) : phase_(phase), box_(box) {
    for (int axis = kAxes; axis--;) {
      extents_[axis] = phase[axis]->Extent(box[axis].count);
      is_dense_[axis] = extents_[axis] && extents_[axis] == phase[axis]->Span(box[axis].count);
      strides_[axis] = size_, size_ *= extents_[axis];
    }
  }

  // In pixels.
  int64_t size() const { return size_; }

  // Where each output's window starts, and where each tap lies from there, if a pixel has `bytes`.
  void ListPlaces(int64_t bytes, int64_t* outputs, int64_t* taps) const {
    auto output = [&](int axis, int64_t index) {
      const PhaseAxis& own = *phase_[axis];
      return index * (is_dense_[axis] ? own.source_step : own.taps.size()) * strides_[axis] * bytes;
    };
    auto tap = [&](int axis, int64_t index) {
      const PhaseAxis& own = *phase_[axis];
      const int64_t place = is_dense_[axis] ? own.taps[index].shift - own.least_shift() : index;
      return place * strides_[axis] * bytes;
    };
    ListOffsets([&](int axis) { return box_[axis].count; }, output, outputs);
    ListOffsets([&](int axis) { return phase_[axis]->taps.size(); }, tap, taps);
  }

  // Calls `pad(place, count)` for pixels of padding. Then it calls `copy(pixels, count, place,
  // step)` for the source's, which are the rows of a matrix and go `step` places apart.
  template <typename Pad, typename Copy>
  void Fill(const BoundTensor& source, Pad pad, Copy copy) const {
    constexpr int kLast = kAxes - 1;
    const PhaseAxis& last = *phase_[kLast];
    const int64_t width = extents_[kLast];
    for (int64_t place = 0; place < size_; place += width) {
      int64_t offset = 0;
      bool is_inside = true;
      for (int axis = 0; axis < kLast; ++axis) {
        const int64_t at = SourceIndex(axis, place / strides_[axis] % extents_[axis]);
        is_inside &= at >= 0 && at < phase_[axis]->source_size;
        offset += at * source.along[axis];
      }
      const bool is_dense = is_dense_[kLast];
      const int64_t runs = is_dense ? 1 : last.taps.size(), step = is_dense ? 1 : last.source_step;
      if (!is_inside || !is_dense) pad(place, width);
      for (int64_t run = 0; is_inside && run < runs; ++run) {
        const int64_t first = SourceIndex(kLast, run), count = width / runs;
        const int64_t begin = std::min(count, CeilDiv(-first, step));
        const int64_t end = std::clamp(CeilDiv(last.source_size - first, step), begin, count);
        if (is_dense) pad(place, begin), pad(place + end, width - end);
        if (begin == end) continue;
        const Strided pixels{source.dtype, source.data, step * source.along[kLast], source.channel};
        copy(pixels.From(offset + (first + begin * step) * source.along[kLast]), end - begin,
             place + run + begin * runs, runs);
      }
    }
  }

 private:
  int64_t SourceIndex(int axis, int64_t place) const {
    const PhaseAxis& own = *phase_[axis];
    const int64_t start = box_[axis].start, taps = own.taps.size();
    if (is_dense_[axis]) return start * own.source_step + own.least_shift() + place;
    return (start + place / taps) * own.source_step + own.taps[place % taps].shift;
  }

  const Phase& phase_;
  const Box box_;
  int64_t extents_[kAxes], strides_[kAxes], size_ = 1;
  bool is_dense_[kAxes];
};

}  // namespace relax_blas::conv
