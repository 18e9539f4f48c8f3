#include "cblas/multiply.h"

#include <utility>

namespace relax_blas {
namespace {

// The longest step of `simd::FloatKernels::dot`.
constexpr int64_t kLongestStep = 128;

// Whether the weights have scales or offsets, which `dot` applies to each group.
bool HasGroups(const BoundMatrix& matrix) { return !matrix.is_plain() || IsNibble(matrix.dtype); }

}  // namespace

Cut ChannelBlocks(const Weights& b, bool is_integer, int64_t rows) {
  // In words: a block of the rows fills half of an L2 cache of 512 KiB. With few rows K is not cut
  // so soon, since whole rows of the weights are the quickest to fetch.
  constexpr int64_t kRowsRoom = 1 << 16, kFewest = 384, kMost = 2048;
  const int64_t words = b.taps > 1 ? kMost : std::clamp(kRowsRoom / rows, kFewest, kMost);
  const int64_t channels = words * (is_integer ? 2 : 1) / std::max<int64_t>(b.taps, 1);
  return Cut::Evenly(b.channels, channels, b.taps > 1 ? 4 : 32);
}

int32_t StagedZero(const simd::IntegerKernels& kernels, DType dtype, int32_t zero) {
  return zero + 128 * (kernels.is_left_unsigned - (dtype == DType::kUInt8));
}

Multiplier::Multiplier(const Weights& b, bool is_integer, int64_t rows, Range columns, Cut blocks)
    : b_(b),
      is_integer_(is_integer),
      corrects_(is_integer && !b.integers().upcasts),
      rows_(rows),
      first_(columns.start),
      tiles_{columns.count, Simd().tile_columns},
      blocks_(blocks),
      kernel_(is_integer ? b.integers().multiply : Simd().multiply) {
  const int64_t width = tiles_.length, padded = tiles_.count() * width;
  dense_ = scratch_.Multiples(blocks.count() > 1 || is_integer ? rows : 0, width);
  merged_taps_ = scratch_.Take<int64_t>(b.taps);
  panels_ = scratch_.Take<float>(PackedSize(b, width, RoundUp(blocks.length, 4)));
  partial_ = scratch_.Take<float>(blocks.count() > 1 ? rows * padded : 0);
  if (is_integer) {
    int32_t* zeros = scratch_.Filled<int32_t>(padded, b.matrix.dtype == DType::kUInt8 ? 128 : 0);
    const int32_t* given = b.matrix.ReadZeros<int32_t>(columns, {0, 1}, 1, scratch_);
    given ? std::copy_n(given, columns.count, zeros) : std::fill_n(zeros, columns.count, 0);
    zeros_ = zeros;
    row_sums_ = scratch_.Take<uint32_t>(rows * width);
    column_terms_ = scratch_.Take<uint32_t>(width);
    corrections_ = scratch_.Take<uint32_t>(rows * width);
  }
  if (corrects_) {
    same_ = scratch_.Filled<int64_t>(std::max(rows, b.taps), 0);
    const int64_t codes = std::max(b.taps * RoundUp(blocks.length, 4), simd::kLineBytes);
    ones_ = scratch_.Filled<uint8_t>(codes, 1);
  }
}

void Multiplier::StartBlock(const Left& left, Range channels) {
  left_ = left, has_row_sums_ = false;
  lines_ = is_integer_ ? CeilDiv(channels.count, 4) * (corrects_ ? 1 : 2) : channels.count;
  // Taps that follow one another in the rows are one longer tap, as in a filter's row.
  auto follows = [&](int64_t tap) { return left.taps[tap] == left.taps[tap - 1] + 4 * lines_; };
  for (taps_in_run_ = 1; taps_in_run_ < b_.taps && follows(taps_in_run_);) ++taps_in_run_;
  bool is_regular = b_.taps % taps_in_run_ == 0;
  for (int64_t tap = 0; tap < b_.taps; ++tap) {
    if (tap % taps_in_run_ == 0) merged_taps_[tap / taps_in_run_] = left.taps[tap];
    is_regular &= tap % taps_in_run_ == 0 || follows(tap);
  }
  if (!is_regular) taps_in_run_ = 1;
}

simd::TileJob Multiplier::JobFor(int64_t block, int64_t tile) {
  const Range columns = ColumnsOf(tile), channels = blocks_[block];
  const int64_t width = tiles_.length;
  simd::TileJob job{};
  job.rows = rows_, job.columns = width;
  job.left = left_.data, job.left_rows = left_.rows;
  job.taps = left_.taps, job.tap_count = b_.taps, job.lines = lines_;
  job.output = {partial_ + tile * rows_ * width, dense_}, job.keeps_integers = is_integer_;
  if (block > 0) job.initial = job.output;
  const bool upcasts = is_integer_ && !corrects_;
  if (upcasts && rows_ <= 2) return ByDots(job, columns, channels, zeros_ + tile * width), job;
  job.panels = is_integer_ ? PackIntegers(b_, columns, channels, zeros_ + tile * width,
                                          reinterpret_cast<char*>(panels_), column_terms_)
                           : PackFloats(b_, columns, channels, channels.count < 16, panels_);
  MergeTaps(job);
  // After its last tile, a thread is likely to take the next columns.
  const bool wraps = tile + 1 == tiles_.count(), is_last = block + 1 >= blocks_.count();
  const int64_t next = wraps && !is_last ? first_ : columns.end();
  job.prefetch = PrefetchOf(
      b_, {next, std::min(width, b_.n - next)},
      blocks_[!wraps    ? block
              : is_last ? 0
                        : block + 1],
      CeilDiv(rows_, is_integer_ ? b_.integers().tile_rows : Simd().tile_rows), b_.taps * lines_);
  if (upcasts) {
    if (!std::exchange(has_row_sums_, true)) b_.integers().row_terms(job, row_sums_);
    job.row_terms = row_sums_, job.column_terms = column_terms_;
  }
  if (corrects_) CorrectForZeros(job, zeros_ + tile * width);
  return job;
}

// Computes the product, and leaves the job only its epilogue.
void Multiplier::ByDots(simd::TileJob& job, Range columns, Range channels, const int32_t* zeros) {
  const int64_t width = tiles_.length;
  std::fill_n(corrections_, rows_ * width, 0);
  if (job.initial.data) std::memcpy(corrections_, job.initial.data, 4 * rows_ * width);
  const Cut panels{columns.count, simd::kPanelColumns};
  for (int64_t i = 0; i < panels.count() * b_.taps; ++i) {
    const auto [first, count] = panels[i / b_.taps];
    const int64_t tap = i % b_.taps;
    const char* panel = BytePanel(b_, {columns.start + first, count}, channels, tap,
                                  reinterpret_cast<char*>(panels_));
    for (int64_t row = 0; row < rows_; ++row) {
      b_.integers().dot(left_.data + left_.rows[row] + left_.taps[tap], panel, lines_ / 2,
                        b_.matrix.dtype == DType::kUInt8, zeros + first,
                        corrections_ + row * width + first);
    }
  }
  job.tap_count = 0, job.initial = {reinterpret_cast<float*>(corrections_), dense_};
}

void Multiplier::MergeTaps(simd::TileJob& job) {
  if (taps_in_run_ == 1 || job.panels.tap_step != lines_ * job.panels.line_step) return;
  job.taps = merged_taps_, job.tap_count /= taps_in_run_;
  job.lines *= taps_in_run_, job.panels.tap_step *= taps_in_run_;
}

// sum((a - za) * (b - zb)) = sum(a * b) - za * sum(b) - zb * (sum(a) - K * za), modulo 2^32. The
// kernel itself takes those sums, as products with ones. Padding has a = za, and so adds nothing.
void Multiplier::CorrectForZeros(simd::TileJob& job, const int32_t* zeros) {
  const int64_t width = tiles_.length;
  const int32_t middle = b_.matrix.dtype == DType::kUInt8 ? 128 : 0;
  const int32_t* left_zeros = left_.zeros;
  const bool is_shifted = std::any_of(zeros, zeros + width, [&](int32_t x) { return x != middle; });
  const bool is_uniform = std::equal(left_zeros + 1, left_zeros + rows_, left_zeros);
  if (!is_shifted && is_uniform && left_zeros[0] == 0) return;

  simd::TileJob sums = job;
  sums.initial = {}, sums.prefetch = {};
  if (is_shifted && !has_row_sums_) {
    sums.panels = {reinterpret_cast<const char*>(ones_), 0, 0, 0};
    sums.output = {reinterpret_cast<float*>(row_sums_), dense_};
    kernel_(sums);
    sums.panels = job.panels, has_row_sums_ = true;
  }
  Scratch scratch;
  uint32_t* column_sums = scratch.Take<uint32_t>(width);
  sums.rows = 1, sums.left = reinterpret_cast<const char*>(ones_);
  sums.left_rows = sums.taps = same_;
  sums.output = {reinterpret_cast<float*>(column_sums), same_};
  kernel_(sums);

  const uint32_t k = 4 * job.lines * job.tap_count;
  const uint32_t* earlier = reinterpret_cast<const uint32_t*>(job.initial.data);
  const bool by_row = is_shifted || !is_uniform || earlier;
  for (int64_t row = 0; row < (by_row ? rows_ : 1); ++row) {
    const uint32_t left_zero = left_zeros[row];
    const uint32_t row_sum = is_shifted ? row_sums_[row * width] - k * left_zero : 0;
    for (int64_t i = 0; i < width; ++i) {
      corrections_[row * width + i] = (earlier ? earlier[row * width + i] : 0) -
                                      left_zero * column_sums[i] - (zeros[i] - middle) * row_sum;
    }
  }
  job.initial = {reinterpret_cast<float*>(corrections_), by_row ? dense_ : same_};
}

bool FewRows::Suits(const Weights& b, int64_t rows) {
  constexpr int64_t kMostByAxpy = 4;
  const BoundMatrix& matrix = b.matrix;
  const int64_t step = Simd().dot_step(matrix.dtype);
  if (b.is_packed || !step || b.channels == 0) return false;
  if (matrix.column_stride != 1) {
    return rows <= kMostByAxpy && matrix.row_stride == 1 && matrix.is_plain();
  }
  const int64_t group = matrix.group();
  const bool is_fine = IsNibble(matrix.dtype) && step % group == 0 && group % 8 == 0;
  return rows <= kMostFewRows && (group % step == 0 || is_fine) &&
         (matrix.is_plain() || ItemSize(matrix.dtype) == 1);
}

FewRows::FewRows(int64_t most_rows, int64_t k, Scratch& scratch)
    : x_pitch_(RoundUp(k, kLongestStep)),
      x_(scratch.Take<float>((most_rows + 1) * x_pitch_)),
      sums_(scratch.Take<float>((most_rows + 1) * x_pitch_)) {}

FewRows::Arrangement FewRows::ArrangementFor(const Weights& b) {
  if (b.matrix.column_stride != 1) return {DType::kFloat32, -1};
  return {b.matrix.dtype, HasGroups(b.matrix) ? b.matrix.group() : -1};
}

bool FewRows::Arrange(const Weights& b, int64_t rows) {
  const BoundMatrix& matrix = b.matrix;
  bool is_in_range = true;
  if (rows % simd::kDotRows == 3) {
    for (float* last : {x_, sums_}) std::fill_n(last + rows * x_pitch_, x_pitch_, 0.f);
  }
  for (int64_t row = 0; row < rows; ++row) {
    float *x = x_ + row * x_pitch_, *sums = sums_ + row * x_pitch_;
    std::fill(x + b.channels, x + x_pitch_, 0.f);
    if (matrix.column_stride != 1 || (matrix.dtype == DType::kFloat32 && matrix.is_plain()))
      continue;
    is_in_range &= Simd().arrange(matrix.dtype, x, b.channels, matrix.group(), sums);
  }
  return is_in_range || !(HasGroups(matrix) || IsByte(matrix.dtype));
}

void FewRows::Run(const Weights& b, int64_t rows, Range columns, float* output,
                  int64_t pitch) const {
  const simd::FloatKernels& kernels = Simd();
  const BoundMatrix& matrix = b.matrix;
  const char* weights = matrix.From(columns.start, 0).data;
  if (matrix.column_stride != 1) {
    // The rows take turns with a few lines at a time, which stay in the cache.
    const Cut lines{b.channels,
                    rows == 1 ? b.channels : std::max<int64_t>(8, 8192 / pitch / 8 * 8)};
    std::fill_n(output, rows * pitch, 0.f);
    for (int64_t i = 0; i < lines.count(); ++i) {
      for (int64_t row = 0; row < rows; ++row) {
        kernels.axpy(matrix.dtype, matrix.From(columns.start, lines[i].start).data,
                     matrix.column_stride, lines[i].count, columns.count,
                     x_ + row * x_pitch_ + lines[i].start, output + row * pitch);
      }
    }
    return;
  }
  simd::DotJob job{};
  job.columns = columns.count, job.k = b.channels, job.x_pitch = job.sums_pitch = x_pitch_;
  job.dtype = matrix.dtype, job.weights = weights;
  job.weight_pitch = ByteCount(matrix.dtype, matrix.row_stride), job.output_pitch = pitch;
  Scratch scratch;
  if (HasGroups(matrix)) {
    job.group = matrix.group(), job.groups = CeilDiv(b.channels, job.group);
    const Range groups{0, job.groups};
    const int64_t count = columns.count * job.groups;
    const float* scales = matrix.scale.Read<float>(columns, groups, job.group, scratch);
    job.scales = scales ? scales : scratch.Filled(count, 1.f);
    // (code - zero) * scale + shift is code * scale + offset.
    float* offsets = matrix.zero.Read<float>(columns, groups, job.group, scratch);
    const float* shifts = matrix.shift.Read<float>(columns, groups, job.group, scratch);
    const float origin = matrix.origin + 8 * (matrix.dtype == DType::kInt4);
    if (!offsets) offsets = scratch.Filled(count, 0.f);
    kernels.to_offsets(offsets, count, origin, job.scales, shifts);
    job.offsets = offsets;
  }
  for (int64_t row = 0; row < rows; row += job.rows) {
    // Three rows are a pass of four, whose last is zeros and is dropped.
    job.rows = rows - row <= 2 ? rows - row : simd::kDotRows;
    job.stored_rows = std::min(job.rows, rows - row), job.output = output + row * pitch;
    job.x = x_ + row * x_pitch_, job.sums = sums_ + row * x_pitch_;
    kernels.dot(job);
  }
}

}  // namespace relax_blas
