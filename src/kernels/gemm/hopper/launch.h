// The host side of the Hopper kernel and of the transposed one.
//
// `Launch` encodes the tensor maps of one problem and enqueues one grid, which may start while the
// stream's previous kernel ends. It never waits, so it can be captured.
#pragma once

#include "kernels/gemm/hopper/layout.h"
#include "kernels/gemm/launch.h"

namespace relax_blas::hopper {

using abi::CeilDiv;

template <typename L>
bool FillParams(const gemm::Problem& problem, Params<L>& params) {
  bool encoded = true;
  constexpr int kLineK = kLineBytes / L::kOperandBytes;
  auto matrix = [&](Map& map, const gemm::Operand& operand, bool k_major, int64_t rows, int box) {
    encoded &=
        k_major ? Encode(map, operand.data, L::kOperandBytes, problem.batch, operand.batch_stride,
                         rows, problem.k, operand.row_stride, box, kLineK)
                : Encode(map, operand.data, L::kOperandBytes, problem.batch, operand.batch_stride,
                         problem.k, rows, operand.column_stride, kLineK, box);
  };
  if (!L::kIsRouted) matrix(params.a, problem.a, L::kAKMajor, problem.m, L::kABox);
  params.gathered = problem.a, params.a_scale = problem.a_scale;
  int64_t n_tiles = 0;
  for (int i = 0; i < L::kProducts; ++i) {
    const gemm::Product& product = problem.products[i];
    const gemm::Operand& b = product.b.values;
    if constexpr (L::kIsNarrow) {
      encoded &= Encode(params.b[i], b.data, 1, problem.batch, b.batch_stride, product.n,
                        problem.k >> IsNibble(L::kCode), b.row_stride, L::kOutputN, L::kCodeBytes);
    } else {
      matrix(params.b[i], b, L::kBKMajor, product.n, L::kBBox);
    }
    params.weights[i] = product.b;
    encoded &= std::max(problem.k, product.n) < (1u << 31) - 1024;
    if (L::kGated && i == 0) continue;

    auto& output = params.outputs[L::kGated ? 0 : i];
    auto chunks = [&](Map& map, const gemm::Operand& operand) {
      encoded &= Encode(map, operand.data, 2, problem.batch, operand.batch_stride, problem.m,
                        product.n, operand.row_stride, 16, L::kChunkN);
    };
    output.operand = product.output;
    output.n = product.n;
    output.end_tile = n_tiles += CeilDiv(product.n, L::kOutputN);
    if (L::kTmaStore) chunks(output.map, product.output);
    for (int input = 0; input < L::kInputs; ++input) {
      output.inputs[input] = input < L::kHeldInputs ? problem.products[0].inputs[input]
                                                    : product.inputs[input - L::kHeldInputs];
      if (L::GetInput(input).access == Access::kTile) chunks(output.tile_map, output.inputs[input]);
    }
  }
  if (problem.m >= (L::kIsRouted ? 1 << 30 : (1u << 31) - 1024)) return false;
  int64_t m_units = CeilDiv(problem.m, L::kTileM * L::kClusterM), batch = problem.batch;
  params.weights_read_once = m_units == 1 && (batch == 1 || params.b[0].batched);
  if constexpr (L::kIsRouted) {
    params.groups = gemm::PlanGroups(problem, L::kTileM, L::kHasWideRoutes, L::kIsPersistent);
    params.weights_read_once = 2 * m_units <= batch;
    m_units = params.groups.most_tiles, batch = 1;
  }
  const int64_t n_units = CeilDiv(n_tiles, L::kClusterN), units = batch * m_units * n_units;
  params.m = problem.m, params.k = problem.k;
  params.k_blocks = CeilDiv(problem.k, L::kBlockK);
  params.m_units = m_units;
  params.n_units = n_units;
  params.units = units;
  return encoded && units * L::kCluster < 1 << 30;
}

template <typename L>
const char* Launch(const gemm::Problem& given) {
  gemm::Problem problem = given;
  Params<L> params{};
  if constexpr (L::kMayPad) {
    params.padding = PlanPadding<L>(problem);
    const abi::Grid all{dim3(problem.call->sm_count), L::kThreads, L::kUsedBytes};
    if (const char* error =
            params.padding.count ? gemm::Enqueue(*problem.call, all, params) : nullptr) {
      return error;
    }
    params.padding.count = 0;
  }
  if (!FillParams(problem, params)) return "a size or stride is beyond what TMA can address";

  const int resident = problem.call->sm_count / L::kCluster;
  const int clusters = L::kIsPersistent && params.units > resident ? resident : params.units;
  const abi::Grid grid{dim3(clusters * L::kCluster), L::kThreads, L::kUsedBytes, L::kCluster};
  return gemm::EnqueueGrouped(*problem.call, grid, params);
}

}  // namespace relax_blas::hopper
