// Multiplies a block of rows by some columns of the weights, on one thread.
//
// For each block of K, each tile's columns of panels meet all the rows. So the rows stay in L2, and
// the weights are read once. GEMMs, convolutions and attention differ only in where the rows lie.
#pragma once

#include "cblas/packing.h"

namespace relax_blas {

// The left operand, for one block of channels. See `simd::TileJob`.
struct Left {
  const char* data;
  const int64_t *rows, *taps;
  // For integers: each row's zero point, as `stage` writes a code.
  const int32_t* zeros = nullptr;
};

// The channels of a block of K. They decide the order of a sum, so the threads play no part.
Cut ChannelBlocks(const Weights& b, bool is_integer, int64_t rows);

// A zero point of codes of `dtype`, as the integer kernel's left operand has it.
int32_t StagedZero(const simd::IntegerKernels& kernels, DType dtype, int32_t zero);

class Multiplier {
 public:
  Multiplier(const Weights& b, bool is_integer, int64_t rows, Range columns, Cut blocks);

  // `stage(channels)` gives the `Left`. `finish(job, kernel, columns)` gets each job of the last
  // block, sets its steps and its output, and runs it.
  template <typename Stage, typename Finish>
  void Run(Stage stage, Finish finish) {
    const int64_t last = std::max<int64_t>(blocks_.count(), 1) - 1;
    for (int64_t block = 0; block <= last; ++block) {
      StartBlock(stage(blocks_[block]), blocks_[block]);
      for (int64_t tile = 0; tile < tiles_.count(); ++tile) {
        simd::TileJob job = JobFor(block, tile);
        block == last ? finish(job, kernel_, ColumnsOf(tile)) : kernel_(job);
      }
    }
  }

 private:
  Range ColumnsOf(int64_t tile) const { return {first_ + tiles_[tile].start, tiles_[tile].count}; }
  void StartBlock(const Left& left, Range channels);
  simd::TileJob JobFor(int64_t block, int64_t tile);
  void MergeTaps(simd::TileJob& job);
  void ByDots(simd::TileJob& job, Range columns, Range channels, const int32_t* zeros);
  void CorrectForZeros(simd::TileJob& job, const int32_t* zeros);

  const Weights& b_;
  const bool is_integer_, corrects_;
  const int64_t rows_, first_;
  const Cut tiles_, blocks_;
  const simd::TileKernel kernel_;
  Scratch scratch_;
  const int64_t* dense_;
  int64_t* merged_taps_;
  // The panels of one tile, and the sums of the blocks so far.
  float *panels_, *partial_;
  const int32_t* zeros_ = nullptr;
  Left left_{};
  int64_t lines_ = 0, taps_in_run_ = 1;
  // For integers: sums that belong to a row or a column, and what a job's accumulators start at.
  uint32_t *row_sums_ = nullptr, *column_terms_ = nullptr, *corrections_ = nullptr;
  const int64_t* same_ = nullptr;
  const uint8_t* ones_ = nullptr;
  bool has_row_sums_ = false;
};

// Beyond so many rows, packing the weights costs less than decoding them again.
constexpr int64_t kMostFewRows = 12;

// A few rows times weights that are read where they lie, at the memory's speed.
class FewRows {
 public:
  static bool Suits(const Weights& b, int64_t rows);

  FewRows(int64_t most_rows, int64_t k, Scratch& scratch);

  // Call this when the rows change.
  void Forget() { arranged_ = {}; }

  // `read(values, pitch)` writes the rows as floats. The rows of `output` must be padded to whole
  // vectors. Returns false, having done nothing, if their values need the general kernel.
  template <typename Read>
  bool Multiply(const Weights& b, int64_t rows, Read read, Range columns, float* output,
                int64_t pitch) {
    const Arrangement wanted = ArrangementFor(b);
    if (wanted != arranged_) {
      read(x_, x_pitch_);
      is_in_range_ = Arrange(b, rows), arranged_ = wanted;
    }
    if (is_in_range_) Run(b, rows, columns, output, pitch);
    return is_in_range_;
  }

 private:
  // The dtype of the weights, and the size of their groups or -1.
  using Arrangement = std::pair<DType, int64_t>;

  static Arrangement ArrangementFor(const Weights& b);
  bool Arrange(const Weights& b, int64_t rows);
  void Run(const Weights& b, int64_t rows, Range columns, float* output, int64_t pitch) const;

  const int64_t x_pitch_;
  float *const x_, *const sums_;
  Arrangement arranged_{};
  bool is_in_range_ = false;
};

}  // namespace relax_blas
