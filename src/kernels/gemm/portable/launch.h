// The host side of the portable GEMM.
#pragma once

#include "kernels/gemm/launch.h"
#include "kernels/gemm/portable/layout.h"

namespace relax_blas::gemm::portable {

template <typename C>
const char* Launch(const Problem& problem) {
  using L = Layout<C>;
  Params<C> params{};
  params.a = problem.a;
  int64_t columns = 0;
  for (int index = 0, input = 0; index < C::kProducts; ++index) {
    const Product& product = problem.products[index];
    Part<C>& part = params.parts[C::kGated ? 0 : index];
    part.weights[C::kGated ? index : 0] = product.b;
    const bool is_held = C::kGated && index == 0;
    input = C::kGated ? input : 0;
    const int count = is_held ? C::kHeldInputs : C::kInputs - C::kHeldInputs;
    for (int own = 0; own < count; ++own) part.inputs[input++] = product.inputs[own];
    if (is_held) continue;
    part.output = product.output;
    part.n = product.n;
    part.first_block = columns;
    columns += abi::CeilDiv(product.n, L::kOutputColumns);
  }
  int64_t rows = abi::CeilDiv(problem.m, C::kRows);
  if (problem.m >= 1 << 30) return "it has more tiles than a grid can hold";
  if constexpr (C::kExperts > 0) {
    params.groups = PlanGroups(problem, C::kRows, C::kHasWideRoutes, /*is_persistent=*/false);
    rows = params.groups.most_tiles;
  }
  const int64_t blocks = (C::kExperts ? 1 : problem.batch) * rows * columns;
  if (blocks >= 1 << 30) return "it has more tiles than a grid can hold";
  params.m = problem.m, params.k = problem.k;
  params.row_blocks = rows, params.column_blocks = columns;
  return EnqueueGrouped(*problem.call, {dim3(blocks), L::kThreads}, params);
}

}  // namespace relax_blas::gemm::portable
