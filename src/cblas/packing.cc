#include "cblas/packing.h"

#include <mutex>
#include <unordered_set>

#include "core/huge_pages.h"

namespace relax_blas {
namespace {

using simd::kLineBytes;
using simd::kPanelColumns;

// Where the panels of packed weights lie. A tile that is wider than the last one repeats it.
simd::Panels PackedPanels(const Weights& b, Range columns, Range channels) {
  const int64_t in_word = 4 / ItemSize(b.matrix.dtype);
  const int64_t tap_step = CeilDiv(b.channels, in_word) * kLineBytes, stride = b.taps * tap_step;
  const int64_t offset =
      columns.start / kPanelColumns * stride + channels.start / in_word * kLineBytes;
  return {b.matrix.data + offset, columns.count > kPanelColumns ? stride : 0, kLineBytes, tap_step};
}

// Whether each channel's taps are neighbours, as in PyTorch's filters.
bool HasTapsLast(const Weights& b) {
  for (int64_t tap = 0; b.taps > 1 && tap < b.taps; ++tap) {
    if (b.tap_offsets[tap] != tap) return false;
  }
  return b.taps > 1 && (b.matrix.column_stride == b.taps || b.channels == 1);
}

void PackFloatPanel(const BoundMatrix& matrix, Range columns, Range inner, float* panel) {
  if (matrix.is_plain() && !IsNibble(matrix.dtype)) {
    const Strided lines = matrix.From(columns.start, inner.start).Transposed();
    return LoadMatrix(lines, inner.count, columns.count, panel, kPanelColumns);
  }
  Scratch scratch;
  float* rows = scratch.Take<float>(columns.count * inner.count);
  matrix.Read(columns, inner, rows, inner.count);
  Simd().transpose(rows, inner.count, columns.count, inner.count, panel, kPanelColumns);
}

// A word holds four codes. What is beyond the columns or the channels is left as it is.
void PackBytePanel(const Strided& matrix, int64_t columns, int64_t channels, char* panel) {
  const int64_t whole = channels / 4;
  int64_t done = 0;
  if (matrix.column_stride == 1 && matrix.row_stride % 4 == 0) {
    Simd().transpose(matrix.data, matrix.row_stride / 4, columns, whole, panel, kPanelColumns);
    done = 4 * whole;
  } else if (matrix.row_stride == 1 && columns == kPanelColumns) {
    IntegerSimd().interleave(reinterpret_cast<uint8_t*>(matrix.data), matrix.column_stride, whole,
                             panel);
    done = 4 * whole;
  }
  for (int64_t column = 0; done < channels && column < columns; ++column) {
    const char* from = matrix.data + column * matrix.row_stride;
    for (int64_t k = done; k < channels; ++k) {
      panel[(k >> 2) * kLineBytes + 4 * column + (k & 3)] = from[k * matrix.column_stride];
    }
  }
}

}  // namespace

void MoveToHugePages(const char* data, int64_t bytes) {
  constexpr int kCollapse = 25;  // MADV_COLLAPSE, which kernels before 6.1 refuse.
  constexpr size_t kMostKnown = 1 << 14;
  if (bytes < kHugePageBytes) return;
  static std::mutex mutex;
  static std::unordered_set<const char*> known;
  // A forked child may have inherited the lock, and can do without.
  std::unique_lock lock(mutex, std::try_to_lock);
  if (!lock || known.size() >= kMostKnown || !known.insert(data).second) return;
  AdviseHugePages(data, bytes, kCollapse);
}

simd::Panels PackFloats(const Weights& b, Range columns, Range channels, bool keeps_taps_apart,
                        float* buffer) {
  if (b.is_packed) return PackedPanels(b, columns, channels);
  const int64_t tap_size = channels.count * kPanelColumns, size = b.taps * tap_size;
  const int64_t whole = columns.count / kPanelColumns * size;
  std::fill(buffer + whole, buffer + PackedSize(b, columns.count, channels.count), 0.f);
  const bool has_taps_last = HasTapsLast(b);
  const bool reorders = has_taps_last && keeps_taps_apart && channels.count > 1;
  Scratch scratch;
  float* interleaved = reorders ? scratch.Take<float>(size) : nullptr;
  const Cut panels{columns.count, kPanelColumns};
  for (int64_t i = 0; i < panels.count(); ++i) {
    const Range own{columns.start + panels[i].start, panels[i].count};
    float* panel = buffer + i * size;
    if (!has_taps_last) {
      for (int64_t tap = 0; tap < b.taps; ++tap) {
        PackFloatPanel(b.AtTap(tap), own, channels, panel + tap * tap_size);
      }
      continue;
    }
    BoundMatrix flat = b.matrix;
    flat.column_stride = 1;
    const Range inner{channels.start * b.taps, channels.count * b.taps};
    PackFloatPanel(flat, own, inner, reorders ? interleaved : panel);
    for (int64_t line = 0; reorders && line < inner.count; ++line) {
      std::copy_n(interleaved + line * kPanelColumns, own.count,
                  panel + line % b.taps * tap_size + line / b.taps * kPanelColumns);
    }
  }
  const char* data = reinterpret_cast<char*>(buffer);
  if (has_taps_last && !reorders) return {data, 4 * size, b.taps * kLineBytes, kLineBytes};
  return {data, 4 * size, kLineBytes, 4 * tap_size};
}

const char* BytePanel(const Weights& b, Range columns, Range channels, int64_t tap, char* buffer) {
  if (b.is_packed) {
    const simd::Panels packed = PackedPanels(b, columns, channels);
    return packed.data + tap * packed.tap_step;
  }
  const Strided own = b.AtTap(tap).From(columns.start, channels.start);
  PackBytePanel(own, columns.count, channels.count, buffer);
  return buffer;
}

simd::Panels PackIntegers(const Weights& b, Range columns, Range channels, const int32_t* zeros,
                          char* buffer, uint32_t* column_terms) {
  const simd::IntegerKernels& kernels = b.integers();
  const bool is_unsigned = b.matrix.dtype == DType::kUInt8;
  const bool is_ready = !kernels.upcasts && !is_unsigned;
  if (b.is_packed && is_ready) return PackedPanels(b, columns, channels);
  const int64_t lines = CeilDiv(channels.count, 4);
  const int64_t tap_step = (1 + kernels.upcasts) * lines * kLineBytes;
  Scratch scratch;
  char* bytes = scratch.Take<char>(lines * kLineBytes);
  std::fill_n(column_terms, Simd().tile_columns, 0);
  const Cut panels{columns.count, kPanelColumns};
  for (int64_t i = 0; i < panels.count(); ++i) {
    const auto [first, count] = panels[i];
    for (int64_t tap = 0; tap < b.taps; ++tap) {
      char* to = buffer + (i * b.taps + tap) * tap_step;
      const char* from =
          BytePanel(b, {columns.start + first, count}, channels, tap, is_ready ? to : bytes);
      if (!is_ready)
        kernels.prepare(from, lines, is_unsigned, zeros + first, to, column_terms + first);
    }
  }
  return {buffer, panels.count() > 1 ? b.taps * tap_step : 0, kLineBytes, tap_step};
}

simd::Prefetch PrefetchOf(const Weights& b, Range columns, Range channels, int64_t tiles,
                          int64_t lines) {
  if (columns.count <= 0 || lines == 0) return {};
  auto contiguous = [&](const char* data, int64_t bytes) -> simd::Prefetch {
    const int64_t line_step = std::min(kLineBytes, CeilDiv(bytes, tiles * lines));
    return {data, line_step, line_step * lines, CeilDiv(bytes, line_step * lines)};
  };
  const Strided& matrix = b.matrix;
  const bool is_whole = channels.count == b.channels;
  if (b.is_packed) {
    const simd::Panels panels = PackedPanels(b, columns, channels);
    const int64_t bytes = ByteCount(matrix.dtype, kPanelColumns * channels.count);
    if (is_whole) return contiguous(panels.data, b.taps * panels.tap_step + panels.stride);
    if (b.taps == 1 && !panels.stride) return contiguous(panels.data, bytes);
    // A tile fetches one tap, or one panel.
    if (b.taps == 1) return {panels.data, CeilDiv(bytes, lines), panels.stride, 2};
    return {panels.data, CeilDiv(bytes, lines), panels.tap_step, b.taps};
  }
  const char* data = matrix.From(columns.start, channels.start).data;
  const int64_t row_bytes = ByteCount(matrix.dtype, b.taps * channels.count);
  const int64_t pitch = ByteCount(matrix.dtype, matrix.row_stride);
  if (matrix.row_stride == 1 && matrix.column_stride != 1) {
    const int64_t line_bytes = ByteCount(matrix.dtype, matrix.column_stride);
    return {data, line_bytes, lines * line_bytes, b.taps == 1 ? CeilDiv(channels.count, lines) : 0};
  }
  if (pitch == row_bytes) return contiguous(data, columns.count * row_bytes);
  return {data, CeilDiv(row_bytes, lines), pitch, columns.count};
}

}  // namespace relax_blas
