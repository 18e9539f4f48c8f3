// Gives the micro-kernel its right operand as panels. Weights that are not packed already are
// packed one tile's columns at a time, into memory that stays in the cache.
#pragma once

#include "cblas/matrices.h"

namespace relax_blas {

// The floats that `PackFloats` writes at most.
inline int64_t PackedSize(const Weights& b, int64_t columns, int64_t channels) {
  return RoundUp(columns, Simd().tile_columns) * b.taps * channels;
}

// Panels of these columns and channels, for all taps. Columns beyond the end are zero. Unless
// `keeps_taps_apart`, the lines of the taps may be interleaved.
simd::Panels PackFloats(const Weights& b, Range columns, Range channels, bool keeps_taps_apart,
                        float* buffer);

// The same for the integer kernel. `channels` starts at a multiple of 4, and is padded to one.
// `zeros` and `column_terms` have an element for each column of the tile.
simd::Panels PackIntegers(const Weights& b, Range columns, Range channels, const int32_t* zeros,
                          char* buffer, uint32_t* column_terms);

// One tap of one panel as bytes, four in a word: where it lies, or else packed into `buffer`.
const char* BytePanel(const Weights& b, Range columns, Range channels, int64_t tap, char* buffer);

// What so many tiles should fetch for the packing or the kernel of these columns and channels,
// while each multiplies `lines` lines.
simd::Prefetch PrefetchOf(const Weights& b, Range columns, Range channels, int64_t tiles,
                          int64_t lines);

// For packed weights, which last as long as their model and are read on every call. It acts once
// for each address.
void MoveToHugePages(const char* data, int64_t bytes);

}  // namespace relax_blas
