// What the im2col and the direct convolution share: the output's pixels, and the epilogue.
//
// A phase is the output pixels that use the same filter taps. A plain convolution has one. A
// transposed one has one for each remainder of its strides (the polyphase decomposition), so that
// it never multiplies the zeros that upsampling would put between the source's pixels.
#pragma once

#include <array>

#include "cblas/interpreter.h"
#include "cblas/tiling.h"
#include "core/conv.h"

namespace relax_blas::conv {

enum Slot { kInput, kFilters, kAccumulators };

inline int64_t CeilDiv(int64_t x, int64_t y) { return x <= 0 ? 0 : (x + y - 1) / y; }

// One axis of a phase: the `count` output indices `first + i * step`. For each tap, the i-th reads
// the source at `i * source_step + shift`.
struct PhaseAxis {
  int64_t first, step, count, source_step, source_size;
  struct Tap {
    int64_t index, shift;
  };
  std::vector<Tap> taps;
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

// Every convolution is run as a 3-D one, with leading axes of size one.
constexpr int kRank = 3;
using Phase = std::array<const PhaseAxis*, kRank>;

// An operand bound to a call. `outer` and `inner` are the strides of its first two axes.
struct BoundTensor {
  BoundTensor(const Operand& operand, const BoundCall& call)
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

// Neighbouring pixels, which differ only along the last axis.
struct PixelRun {
  int64_t column, count, image, position[kRank];
};

// A strided copy of `count` values, between `offset` in a tensor and `column` in a row.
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

// Merges `next` into the last copy if it continues that.
inline void Append(std::vector<Copy>& copies, const Copy& next) {
  Copy* last = copies.empty() ? nullptr : &copies.back();
  if (last && last->column + last->count == next.column &&
      last->offset + last->count * last->stride == next.offset) {
    last->count += next.count;
  } else if (next.count > 0) {
    copies.push_back(next);
  }
}

template <typename T>
void Read(const BoundTensor& x, int64_t offset, const std::vector<Copy>& copies, T* row) {
  if constexpr (std::is_same_v<T, float>) {
    WithFloats(x.dtype, x.data, [&](auto* elements) { Gather(elements + offset, copies, row); });
  } else {
    for (const Copy& each : copies)
      Load(x.dtype, x.data, offset + each.offset, each.stride, each.count, row + each.column);
  }
}

// A range of a phase's output pixels, which are numbered across all the images.
template <typename T>
class Pixels {
 public:
  Pixels(const Conv& conv, const BoundCall& call, const Phase& phase, Range columns)
      : conv_(conv), call_(call), phase_(phase), width_(columns.count), output_(conv.output, call) {
    for (int64_t column = 0; column < width_; column += runs_.back().count) {
      PixelRun run{column, 0, columns.start + column, {}};
      for (int axis = kRank; axis--; run.image /= phase[axis]->count) {
        run.position[axis] = run.image % phase[axis]->count;
      }
      run.count = std::min(width_ - column, phase[kRank - 1]->count - run.position[kRank - 1]);
      runs_.push_back(run);
    }
    for (const Node& node : conv.epilogue.nodes) {
      reads_.push_back(node.operand ? AtPixels({*node.operand, call}) : std::vector<Copy>());
    }
    writes_ = AtPixels(output_);
  }

  const std::vector<PixelRun>& runs() const { return runs_; }

  // Applies the epilogue to one filter's accumulators, in position, and stores them.
  void Finish(int64_t filter, T* row) const {
    auto load = [&](int position, T* values) { return ReadOperand(position, filter, values); };
    ApplyEpilogue<T>(conv_.epilogue, width_, row, nullptr, load);
    for (const Copy& to : writes_) {
      Store(output_.dtype, output_.data, to.offset + filter * output_.inner, to.count,
            row + to.column, to.stride);
    }
  }

 private:
  // Where these pixels lie in channel 0 of a tensor that has the output's shape.
  std::vector<Copy> AtPixels(const BoundTensor& x) const {
    std::vector<Copy> copies;
    for (const PixelRun& run : runs_) {
      int64_t offset = run.image * x.outer;
      for (int axis = 0; axis < kRank; ++axis) {
        offset += (phase_[axis]->first + run.position[axis] * phase_[axis]->step) * x.pixel[axis];
      }
      Append(copies, {run.column, run.count, offset, phase_[kRank - 1]->step * x.pixel[kRank - 1]});
    }
    return copies;
  }

  // Returns whether the operand is the same for all pixels, and so only one value was read.
  bool ReadOperand(int position, int64_t filter, T* values) const {
    const BoundTensor operand(*conv_.epilogue.nodes[position].operand, call_);
    const std::vector<Copy>& reads = reads_[position];
    const bool is_uniform = reads.size() == 1 && reads[0].stride == 0;
    if (is_uniform) {
      Load(operand.dtype, operand.data, reads[0].offset + filter * operand.inner, 0, 1, values);
    } else {
      Read(operand, filter * operand.inner, reads, values);
    }
    return is_uniform;
  }

  const Conv& conv_;
  const BoundCall& call_;
  const Phase& phase_;
  const int64_t width_;
  const BoundTensor output_;
  std::vector<PixelRun> runs_;
  std::vector<std::vector<Copy>> reads_;
  std::vector<Copy> writes_;
};

}  // namespace relax_blas::conv
