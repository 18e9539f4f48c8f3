// The order in which the Hopper kernel visits its tiles.
//
// A unit is the work of one cluster: a tile for each block, or one tile's K in parts. Units are
// numbered by batch, then by band of rows, then along N through all outputs. Every role of a block
// calls `Locate` with the same units, and so agrees on the tiles without exchanging them.
// The tiles of a routed GEMM are those of its `Groups`.
#pragma once

#include "kernels/gemm/hopper/layout.h"

namespace relax_blas::hopper {

// The origin may lie outside the output, when its pair's does not. TMA ignores what is outside.
struct Tile {
  int batch, row, column, output;
  int first_k, end_k;
  // If the GEMM is routed, `row` and this are places in `order`.
  int end_row;
  const int* order;

  __device__ void Take(const gemm::Group& group, const int* rows) {
    batch = group.expert, row = group.start, end_row = group.start + group.count, order = rows;
  }
};

template <typename L>
__device__ bool HasGroupTables(const Params<L>& params) {
  return L::kIsRouted && (L::kIsPersistent || params.groups.tiles);
}

template <typename L>
__device__ int CountUnits(const Params<L>& params) {
  return HasGroupTables(params) ? *params.groups.tile_count * params.n_units : params.units;
}

// These two set the tile's batch and rows, and return its unit along N.
template <typename L>
__device__ int LocateInBand(const Params<L>& params, uint32_t unit, int rank, Tile& tile) {
  constexpr uint32_t kBand = gemm::kBandRows / (L::kTileM * L::kClusterM);
  const uint32_t m_units = params.m_units, n_units = params.n_units;
  tile.batch = unit / (m_units * n_units);
  unit %= m_units * n_units;
  const uint32_t height = min(kBand, m_units);
  const uint32_t band = unit / (height * n_units), rest = unit % (height * n_units);
  const uint32_t rows = min(height, m_units - band * height);
  const int m = band * height + rest % rows;
  tile.row = (m * L::kClusterM + (L::kClusterM > 1 ? rank : 0)) * L::kTileM;
  tile.end_row = min(params.m, tile.row + L::kTileM);
  return band % 2 ? n_units - 1 - rest / rows : rest / rows;  // There and back again.
}

template <typename L>
__device__ int LocateInGroup(const Params<L>& params, uint32_t unit, Tile& tile) {
  const uint32_t n_units = params.n_units;
  gemm::Group group = params.groups.tiles[unit / n_units];
  const uint32_t height = group.place + (group.count + L::kTileM - 1) / L::kTileM;
  const uint32_t rest = group.place * n_units + unit % n_units;
  const int later = (int(rest % height) - group.place) * L::kTileM;
  group.start += later, group.count = min(group.count - later, L::kTileM);
  tile.Take(group, params.groups.order);
  return rest / height;
}

template <typename L>
__device__ Tile Locate(const Params<L>& params, uint32_t unit, int rank) {
  Tile tile;
  const int n = HasGroupTables(params) ? LocateInGroup(params, unit, tile)
                                       : LocateInBand(params, unit, rank, tile);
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
  const int part = L::kSplitK > 1 ? rank : 0;
  tile.first_k = params.k_blocks * part / L::kSplitK;
  tile.end_k = params.k_blocks * (part + 1) / L::kSplitK;
  return tile;
}

}  // namespace relax_blas::hopper
