// The kernels that are compiled once for each instruction set, as the rest of `cblas` calls them.
//
// Their translation units use nothing from the standard library and keep all else internal. The
// linker holds one copy of an inline function, and could pick one that this CPU cannot run.
#pragma once

#include <stdint.h>

#include "core/dtype.h"
#include "core/operators.h"

namespace relax_blas::simd {

// A panel is 16 columns of a GEMM's right operand. Each of its lines is one cache line, with a
// 32-bit word for each column: a float, or the integer codes of neighbours along K.
constexpr int64_t kPanelColumns = 16, kLineBytes = 64;

// Row r starts at `data + offsets[r]`, and is contiguous.
struct Rows {
  float* data;
  const int64_t* offsets;
};

// One instruction of an epilogue. It replaces the accumulators x by a function of them and of the
// operands y and z. A bool is 0 or 1.
struct Step {
  enum Code {
    kLoad,  // y
    kSave,  // Writes x to y.
    kAdd,
    kSubtract,
    kMultiply,
    kDivide,
    kMax,
    kMin,
    kAtLeast,  // The maximum and the minimum, where y is not NaN.
    kAtMost,
    kLess,
    kEqual,
    kSelect,  // x ? y : z
    kRound,
  } code;
  int y, z;  // Indices into `TileJob::operands`.
};

// All in bytes: from one panel to the next, from line to line, and from tap to tap.
struct Panels {
  const char* data;
  int64_t stride, line_step, tap_step;
};

// While the i-th of the first `tiles` tiles is computed, it fetches from `data + i * tile_step`
// into L2, and advances by `line_step` bytes for each line.
struct Prefetch {
  const char* data;
  int64_t line_step, tile_step, tiles;
};

// output = steps(left @ panels + initial), one tile of registers at a time.
//
// K runs over the taps, and within each over `lines` words. Those of row r start at the byte
// `left + left_rows[r] + taps[tap]`. A GEMM has one tap. All `Rows` have room for `columns`, which
// is a multiple of the tile's.
struct TileJob {
  int64_t rows, columns;
  const char* left;
  const int64_t *left_rows, *taps;
  int64_t tap_count, lines;
  Panels panels;
  Prefetch prefetch;
  // Zero if its data is null. The integer kernel reads int32 here.
  Rows initial;
  // From `row_terms` and `prepare`, for an integer kernel that upcasts.
  const uint32_t *row_terms, *column_terms;
  // The integer kernel then takes no steps and stores int32. Otherwise it converts to float first.
  bool keeps_integers;
  const Step *steps, *steps_end;
  const Rows* operands;
  Rows output;
};
using TileKernel = void (*)(const TileJob&);

// A `DotJob` has one row, two, or this many.
constexpr int kDotRows = 4;

// output = x @ weights.T for a few rows, with K-major weights that are decoded in registers.
//
// `x` and `sums` come from `arrange`. Codes of 4 bits have `scales` and `offsets`, and those of 8
// may. A weight is then code * scale + offset, with one of each for every `group` codes. Those of a
// column start `groups` after the last one's.
struct DotJob {
  int64_t rows, stored_rows, columns, k;
  const float *x, *sums;
  int64_t x_pitch, sums_pitch;
  DType dtype;
  const char* weights;
  int64_t weight_pitch;  // In bytes.
  const float *scales, *offsets;
  int64_t group, groups;
  float* output;
  int64_t output_pitch;
};

// A row that is about to be read or written. A kernel that works in the cache fetches it meanwhile,
// element for element, so that the memory is never idle.
struct Upcoming {
  const char* data;
  int64_t item_bytes;
};
struct UpcomingRows {
  Upcoming source, output;
};

// A norm's weight and bias. Where `steps` is false, there is one value for all.
struct Affine {
  const float *weight, *bias;
  bool weight_steps, bias_steps;
};

struct FloatKernels {
  int64_t lanes, tile_rows, tile_columns;

  // `multiply` takes one tile's columns. `depthwise` has one line for each tap, and multiplies it
  // by as many words of a row, column by column. `finish` has no product.
  TileKernel multiply, depthwise, finish;

  // How many codes `dot` decodes at once, or 0 if it does not know the dtype. `group` must be a
  // multiple of that. For 4-bit codes it may also divide it, and be a multiple of 8.
  int64_t (*dot_step)(DType);
  // Reorders and scales a row of x, which is padded with zeros to whole steps, for `dot`. Also
  // sums it over each group, lane by lane. Returns whether its range suits codes and offsets.
  bool (*arrange)(DType, float* x, int64_t k, int64_t group, float* sums);
  // Replaces each zero point by shift - (zero + origin) * scale, in whole vectors.
  void (*to_offsets)(float* zeros, int64_t count, float origin, const float* scales,
                     const float* shifts);
  void (*dot)(const DotJob&);
  // output[n] += x[k] * weights[k * pitch + n], for weights of 8 bits or more.
  void (*axpy)(DType, const void* weights, int64_t pitch, int64_t k, int64_t n, const float* x,
               float* output);

  // Convert `rows` runs of `count` elements, at `offsets`, to or from floats that are `pitch`
  // apart. They return false if they do not know the dtype.
  bool (*load)(DType, const void* data, const int64_t* offsets, int64_t rows, int64_t count,
               float* values, int64_t pitch);
  bool (*store)(DType, void* data, const int64_t* offsets, int64_t rows, int64_t count,
                const float* values, int64_t pitch);
  // Moves 32-bit words unchanged. The pitches count words.
  void (*transpose)(const void* from, int64_t from_pitch, int64_t rows, int64_t columns, void* to,
                    int64_t to_pitch);
  // x = (x - zero) * scale + shift, with one of each for every `group` values. The first group has
  // only `first` values left. Any of the three may be null.
  void (*dequantize)(float* x, int64_t count, int64_t first, int64_t group, const float* zeros,
                     const float* scales, const float* shifts);

  // These read and write whole vectors, so their rows must be padded to a multiple of `lanes`.
  // `result` may be x.
  // An elementwise operator. If `y_step` is false, y is one value for all.
  void (*apply)(Op, const float* x, int64_t count, const float* y, bool y_step, float* result);
  void (*select)(float* x, int64_t count, const float* yes, bool yes_step, const float* no,
                 bool no_step);
  // Where a byte of `attended` is 0, `fill` replaces x, or with `adds` is added to it.
  void (*mask)(float* x, int64_t count, const uint8_t* attended, float fill, bool adds);
  void (*normalize)(const float* x, int64_t count, bool center, double epsilon, const Affine&,
                    float* result, const UpcomingRows&);
  // The maximum, ignoring NaN.
  float (*row_max)(const float* x, int64_t count);
  // result = exp(x - base), where x <= base. Returns the sum.
  double (*exp_and_sum)(const float* x, int64_t count, float base, float* result,
                        const UpcomingRows&);
};

// The nine taps of a panel of bytes, and where the four elements of a row of their transform go.
// Each element gets a prepared panel, and a tile's `column_terms`.
struct FilterJob {
  const char* taps[9];
  int64_t lines;
  bool is_unsigned;
  const int32_t* zeros;
  char* panels;
  int64_t panel_step;
  uint32_t* column_terms;
};

// Exact products of 8-bit codes, modulo 2^32.
//
// Where there is a dot product of bytes that cannot saturate, the operands stay bytes, and the
// caller corrects for their zero points. Elsewhere both are upcast to int16, less their zero
// points. A multiplication then takes half as many codes, which Winograd's inner product makes up
// for: a0 b0 + a1 b1 = (a0 + b1)(a1 + b0) - a0 a1 - b0 b1. The last two are summed once for each
// row and each column.
struct IntegerKernels {
  bool upcasts;
  // Whether the dot product of bytes takes the left operand as unsigned. The right one is signed.
  bool is_left_unsigned;
  int64_t tile_rows;
  TileKernel multiply;
  // Writes `count` codes, a multiple of 4, as `multiply` reads its left operand.
  void (*stage)(const uint8_t* codes, int64_t count, bool is_unsigned, int zero, void* staged);
  // Writes a panel of bytes, which has four in a word, as `multiply` reads it. If it upcasts, it
  // also adds to the panel's `column_terms`.
  void (*prepare)(const void* panel, int64_t lines, bool is_unsigned, const int32_t* zeros,
                  void* prepared, uint32_t* column_terms);
  // Makes such a panel from 4 * `lines` rows of 16 codes that are `pitch` apart.
  void (*interleave)(const uint8_t* codes, int64_t pitch, int64_t lines, void* panel);

  // These serve only kernels that upcast.
  void (*row_terms)(const TileJob&, uint32_t* terms);
  // The product of one staged row and a panel of bytes, which one row would not repay preparing.
  void (*dot)(const void* row, const void* panel, int64_t lines, bool is_unsigned,
              const int32_t* zeros, uint32_t* sums);
  // See winograd.h. The first takes 4 x 4 staged pixels, and writes 16 rows `to_step` bytes apart.
  void (*transform_pixels)(const char* pixels, int64_t row_step, int64_t pixel_bytes, char* to,
                           int64_t to_step);
  void (*transform_filters)(const FilterJob&, int row);
  // From [16, tiles, a tile's columns] to [tiles, 4, a tile's columns].
  void (*transform_products)(const uint32_t* products, int64_t tiles, int32_t* outputs);
};

}  // namespace relax_blas::simd
