// Describes the operands and outputs of the Hopper and transposed GEMMs to TMA, on the host.
#pragma once

#include "kernels/gemm/params.h"
#include "kernels/sm90/tensor_map.h"

namespace relax_blas::gemm {

// A line is one row of a tile in shared memory, over which TMA's 128-byte swizzle runs.
constexpr int kLineBytes = 128;

// Completes what `FillParams` began. False if TMA cannot address a matrix.
template <typename L>
bool EncodeTensorMaps(const Problem& problem, Params<L>& params) {
  constexpr int kBytes = SizeOf(L::kElement), kLineK = kLineBytes / kBytes;
  const bool is_shared = problem.batch > 1 && problem.products[0].b.values.batch_stride == 0;
  params.weights_read_once = L::kIsRouted ? 2 * abi::CeilDiv(problem.m, L::kTileM) <= problem.batch
                                          : params.m_units == 1 && !is_shared;
  // Weights that stream from DRAM arrive 3% sooner on an H200 if L2 fetches no line ahead.
  const auto promotion = params.weights_read_once ? CU_TENSOR_MAP_L2_PROMOTION_L2_128B
                                                  : CU_TENSOR_MAP_L2_PROMOTION_L2_256B;
  bool encoded = true;
  auto encode = [&](sm90::Map& map, const Operand& x, int bytes, auto... shape_and_box) {
    encoded &= sm90::Encode(map, x.data, bytes, problem.batch, x.batch_stride, shape_and_box...);
  };
  auto matrix = [&](sm90::Map& map, const Operand& x, bool k_major, int64_t rows, int box,
                    auto... options) {
    k_major ? encode(map, x, kBytes, rows, problem.k, x.row_stride, box, kLineK, options...)
            : encode(map, x, kBytes, problem.k, rows, x.column_stride, kLineK, box, options...);
  };
  if (!L::kIsRouted) matrix(params.a_map, problem.a, L::kAKMajor, problem.m, L::kABox);
  if (const int rows = problem.m % L::kABox; !L::kIsRouted && L::kAKMajor && rows) {
    matrix(params.a_edge_map, problem.a, true, problem.m, rows);
  }
  for (int i = 0; i < L::kProducts; ++i) {
    const Operand& b = problem.products[i].b.values;
    const int64_t n = problem.products[i].n;
    if constexpr (L::kWeightOnly) {
      const int64_t row_bytes = problem.k >> IsNibble(L::kCode);
      encode(params.b_maps[i], b, 1, n, row_bytes, b.row_stride, L::kOutputN, L::kCodeBytes);
    } else {
      matrix(params.b_maps[i], b, L::kBKMajor, n, L::kBBox, promotion);
    }
  }
  if constexpr (L::kTmaStore) {
    for (auto& output : params.outputs) {
      auto chunks = [&](sm90::Map& map, const Operand& x) {
        encode(map, x, 2, problem.m, output.n, x.row_stride, 16, L::kChunkN);
      };
      chunks(output.map, output.operand);
      for (int i = 0; i < L::kInputs; ++i) {
        if (L::GetInput(i).access == Access::kTile) chunks(output.input_map, output.inputs[i]);
      }
    }
  }
  return encoded;
}

}  // namespace relax_blas::gemm
