// The tile scheduler: maps the number of a work unit to a block's tile.
//
// A work unit is what one cluster computes at a time: a tile for each block, or with split-K one
// tile for all. Units are numbered by batch, then in the layout's `Raster` order, with N running
// through all outputs. Producers and consumers call `Locate` with the same units, and so agree on
// the tiles without exchanging them. The rows of a routed GEMM's tiles come from its `Groups`.
#pragma once

#include "kernels/gemm/params.h"

namespace relax_blas::gemm {

// In a multicasting cluster, one block's tile may lie wholly outside the output.
struct Tile {
  int batch, row, column, output;
  int first_k, end_k;  // In k-blocks.
  // With routes, `batch` is the expert, and `row` and `end_row` index `order`.
  int end_row;
  const int* order;

  __device__ int rows() const { return end_row - row; }

  __device__ void Take(const Group& group, const int* rows) {
    batch = group.expert, row = group.start, end_row = group.start + group.count, order = rows;
  }
};

// The output's row for a `position` from `tile.row` on. Those beyond the tile repeat its last row.
template <typename L>
__device__ int RowAt(const Tile& tile, int position) {
  position = min(position, tile.end_row - 1);
  return L::kIsRouted ? tile.order[position] : position;
}

// The weight that one of the tile's kTileN columns multiplies, as an index of `Params::weights`.
template <typename L>
__device__ int WeightAt(const Tile& tile, int column) {
  return L::kGated ? column / L::kOutputN : tile.output;
}

// The row of that weight. Columns beyond the output repeat its last, and are not stored.
template <typename L>
__device__ int WeightRowAt(const Params<L>& params, const Tile& tile, int column) {
  return min(tile.column + column % L::kOutputN, params.outputs[tile.output].n - 1);
}

// Whether `Locate` reads the tables of `Groups`. If not, a routed tile still needs `TakeGroup`.
template <typename L>
__device__ bool ReadsGroupTables(const Params<L>& params) {
  return L::kIsRouted && L::kRaster == Raster::kBands && (L::kIsPersistent || params.groups.tiles);
}

template <typename L>
__device__ int CountUnits(const Params<L>& params) {
  return ReadsGroupTables(params) ? *params.groups.tile_count * params.n_units : params.units;
}

// Each of these three sets the tile's batch and rows, and returns its unit along N.

template <typename L>
__device__ int LocateAlongN(const Params<L>& params, uint32_t unit, Tile& tile) {
  static_assert(L::kMulticast == 1);
  const uint32_t m_units = params.m_units, n_units = params.n_units, rest = unit / n_units;
  tile.batch = rest / m_units;
  tile.row = (L::kIsRouted ? rest : rest % m_units) * L::kTileM;
  tile.end_row = min(params.m, tile.row + L::kTileM);
  return unit % n_units;
}

template <typename L>
__device__ int LocateInBand(const Params<L>& params, uint32_t unit, int rank, Tile& tile) {
  constexpr uint32_t kBand = kBandRows / (L::kTileM * L::kClusterM);
  const uint32_t m_units = params.m_units, n_units = params.n_units;
  tile.batch = unit / (m_units * n_units);
  unit %= m_units * n_units;
  const uint32_t height = min(kBand, m_units);
  const uint32_t band = unit / (height * n_units), rest = unit % (height * n_units);
  const uint32_t rows = min(height, m_units - band * height);
  const int m = band * height + rest % rows;
  tile.row = (m * L::kClusterM + (L::kClusterM > 1 ? rank : 0)) * L::kTileM;
  tile.end_row = min(params.m, tile.row + L::kTileM);
  // Odd bands run backwards, so that they start with the weights that are still in L2.
  return band % 2 ? n_units - 1 - rest / rows : rest / rows;
}

// The same order within each band of an expert's rows.
template <typename L>
__device__ int LocateInGroup(const Params<L>& params, uint32_t unit, Tile& tile) {
  const uint32_t n_units = params.n_units;
  Group group = params.groups.tiles[unit / n_units];
  const uint32_t height = group.index_in_band + (group.count + L::kTileM - 1) / L::kTileM;
  const uint32_t rest = group.index_in_band * n_units + unit % n_units;
  const int shift = (int(rest % height) - group.index_in_band) * L::kTileM;
  group.start += shift, group.count = min(group.count - shift, L::kTileM);
  tile.Take(group, params.groups.order);
  return rest / height;
}

// `rank` is the block's in its cluster.
template <typename L>
__device__ Tile Locate(const Params<L>& params, uint32_t unit, int rank) {
  Tile tile;
  int n;
  if constexpr (L::kRaster == Raster::kAlongN) {
    n = LocateAlongN(params, unit, tile);
  } else {
    n = ReadsGroupTables(params) ? LocateInGroup(params, unit, tile)
                                 : LocateInBand(params, unit, rank, tile);
  }
  const int n_tile = n * L::kClusterN + (L::kClusterN > 1 ? rank : 0);
  int first_tile = 0;
  tile.output = 0;
#pragma unroll
  for (int i = 1; i < L::kOutputs; ++i) {
    if (n_tile >= params.outputs[i - 1].end_tile) {
      tile.output = i;
      first_tile = params.outputs[i - 1].end_tile;
    }
  }
  tile.column = (n_tile - first_tile) * L::kOutputN;
  const int split = L::kSplitK > 1 ? rank : 0;
  tile.first_k = params.k_blocks * split / L::kSplitK;
  tile.end_k = params.k_blocks * (split + 1) / L::kSplitK;
  return tile;
}

}  // namespace relax_blas::gemm
