// 3 x 3 convolutions of 8-bit codes as 16 GEMMs on transformed operands: see simd/winograd.h.
//
// It serves instruction sets that must upcast bytes anyway, where it saves over half of the
// products. Floats do not use it, since their sums would cancel.
#pragma once

#include "cblas/packing.h"
#include "cblas/patches.h"

namespace relax_blas::conv {

// One thread's buffers. A tile is 2 x 2 outputs along the last two axes.
class Winograd {
 public:
  static constexpr int kElements = 16, kOutputs = 4;

  // `pixels` are the phase's outputs, and `channels` and `filters` those of a group.
  static bool Suits(const Phase& phase, int64_t pixels, int64_t channels, int64_t filters) {
    // With more channels, four times a sum might not fit in int32.
    constexpr int64_t kMostChannels = 896, kFewest = 32, kFewestPixels = 25;
    auto is_plain = [](const PhaseAxis* x) {
      return x->taps.size() == 3 && x->step == 1 && x->source_step == 1 && x->count > 2 &&
             x->taps[2].shift == x->taps[0].shift + 2;
    };
    return IntegerSimd().upcasts && is_plain(phase[kAxes - 1]) && is_plain(phase[kAxes - 2]) &&
           phase[1]->taps.size() == 1 && channels % kFewest == 0 && channels <= kMostChannels &&
           filters >= kFewest && pixels >= kFewestPixels;
  }

  // The box in whole tiles, whose patch `TransformPatch` takes.
  static Box InTiles(Box box) {
    for (int axis : {kAxes - 2, kAxes - 1}) box[axis].count = RoundUp(box[axis].count, 2);
    return box;
  }

  // `pixels` are those of the largest box in whole tiles.
  Winograd(int64_t pixels, int64_t channels, Scratch& scratch)
      : channels_(channels),
        pitch_((2 * channels / simd::kLineBytes | 1) * simd::kLineBytes),
        step_((pixels / kOutputs | 1) * pitch_),
        transformed_(scratch.Take<char>(kElements * step_)),
        left_rows_(scratch.Multiples(pixels / kOutputs, pitch_)),
        dense_(scratch.Multiples(pixels / kOutputs, Simd().tile_columns)),
        row_terms_(scratch.Take<uint32_t>(kElements * pixels / kOutputs)),
        output_rows_(scratch.Take<int64_t>(pixels)) {}

  // `places` and `taps` are those of the patch of `InTiles(box)`.
  void TransformPatch(const Box& box, const char* patch, const int64_t* places,
                      const int64_t* taps) {
    const Box whole = InTiles(box);
    const int64_t height = whole[kAxes - 2].count, width = whole[kAxes - 1].count;
    const int64_t planes = box[0].count * box[1].count;
    tiles_ = 0, rows_ = 0;
    for (int64_t y = 0; y < planes * height; y += 2) {
      for (int64_t x = 0; x < width; x += 2) {
        IntegerSimd().transform_pixels(patch + places[y * width + x], taps[3], 2 * channels_,
                                       transformed_ + tiles_++ * pitch_, step_);
      }
    }
    for (int64_t y = 0; y < planes * height; ++y) {
      for (int64_t x = 0; y % height < box[kAxes - 2].count && x < box[kAxes - 1].count; ++x) {
        const int64_t tile = y / 2 * (width / 2) + x / 2;
        output_rows_[rows_++] = (kOutputs * tile + y % 2 * 2 + x % 2) * Simd().tile_columns;
      }
    }
    for (int i = 0; i < kElements; ++i) IntegerSimd().row_terms(JobOf(i), row_terms_ + i * tiles_);
  }

  // Calls `finish(job, kernel, columns)` as `Multiplier::Run` does.
  template <typename Finish>
  void Run(const Weights& b, Range columns, Finish finish) const {
    Scratch scratch;
    const Cut cut{columns.count, Simd().tile_columns};
    uint32_t* products = scratch.Take<uint32_t>(kElements * tiles_ * cut.length);
    int32_t* outputs = scratch.Take<int32_t>(kOutputs * tiles_ * cut.length);
    for (int64_t i = 0; i < cut.count(); ++i) {
      const Range own{columns.start + cut[i].start, cut[i].count};
      Multiply(b, own, products);
      IntegerSimd().transform_products(products, tiles_, outputs);
      simd::TileJob job{};
      job.rows = rows_, job.left_rows = output_rows_, job.keeps_integers = true;
      job.initial = {reinterpret_cast<float*>(outputs), output_rows_};
      finish(job, IntegerSimd().multiply, own);
    }
  }

 private:
  // The GEMM of one element, without its weights.
  simd::TileJob JobOf(int element) const {
    static constexpr int64_t kOnlyTap = 0;
    simd::TileJob job{};
    job.rows = tiles_, job.columns = Simd().tile_columns, job.keeps_integers = true;
    job.left = transformed_ + element * step_, job.left_rows = left_rows_;
    job.taps = &kOnlyTap, job.tap_count = 1, job.lines = channels_ / 2;
    job.row_terms = row_terms_ + element * tiles_;
    return job;
  }

  // Transforms the filters of one tile's columns, four elements at a time, and multiplies them.
  void Multiply(const Weights& b, Range columns, uint32_t* products) const {
    Scratch scratch;
    const int64_t width = Simd().tile_columns, lines = channels_ / 4;
    const int64_t panel_bytes = (2 * lines + 1) * simd::kLineBytes;
    const Cut panels{columns.count, simd::kPanelColumns};
    char* filters = scratch.Take<char>(4 * panels.count() * panel_bytes);
    uint32_t* column_terms = scratch.Filled<uint32_t>(4 * width, 0);
    int32_t* zeros = scratch.Filled<int32_t>(width, 0);
    if (const int32_t* given = b.matrix.ReadZeros<int32_t>(columns, {0, 1}, 1, scratch)) {
      std::copy_n(given, columns.count, zeros);
    }
    simd::FilterJob* jobs = scratch.Take<simd::FilterJob>(panels.count());
    for (int64_t i = 0; i < panels.count(); ++i) {
      const auto [first, count] = panels[i];
      jobs[i] = {{},
                 lines,
                 b.matrix.dtype == DType::kUInt8,
                 zeros + first,
                 filters + i * panel_bytes,
                 panels.count() * panel_bytes,
                 column_terms + first};
      for (int tap = 0; tap < b.taps; ++tap) {
        char* buffer = scratch.Take<char>(b.is_packed ? 0 : lines * simd::kLineBytes);
        jobs[i].taps[tap] =
            BytePanel(b, {columns.start + first, count}, {0, channels_}, tap, buffer);
      }
    }
    const int64_t tiles = CeilDiv(tiles_, IntegerSimd().tile_rows);
    simd::Prefetch next = PrefetchOf(b, {columns.end(), std::min(width, b.n - columns.end())},
                                     {0, channels_}, kElements * tiles, 2 * lines);
    for (int element = 0; element < kElements; ++element) {
      for (int64_t i = 0; element % 4 == 0 && i < panels.count(); ++i) {
        IntegerSimd().transform_filters(jobs[i], element / 4);
      }
      simd::TileJob job = JobOf(element);
      job.panels = {filters + element % 4 * jobs->panel_step, panels.count() > 1 ? panel_bytes : 0,
                    simd::kLineBytes, 0};
      job.column_terms = column_terms + element % 4 * width, job.prefetch = next;
      job.output = {reinterpret_cast<float*>(products + element * tiles_ * width), dense_};
      IntegerSimd().multiply(job);
      next.data += tiles * next.tile_step, next.tiles -= tiles;
    }
  }

  // In bytes, from a tile to the next and from an element to the next. Both are odd numbers of
  // cache lines, so that neighbours do not evict each other.
  const int64_t channels_, pitch_, step_;
  char* const transformed_;
  const int64_t *const left_rows_, *const dense_;
  uint32_t* const row_terms_;
  // For each pixel of the box, where its sums lie among those of the tiles.
  int64_t* const output_rows_;
  int64_t tiles_ = 0, rows_ = 0;
};

}  // namespace relax_blas::conv
