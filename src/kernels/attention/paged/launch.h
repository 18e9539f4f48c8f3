// The host side of paged attention: the workspace, and the launch of the kernel that writes.
//
// Launches depend on sizes and addresses only, so a CUDA graph can be replayed with other lengths.
#pragma once

#include "kernels/attention/paged/layout.h"
#include "kernels/rows/launch.h"

namespace relax_blas::attention::paged {

template <typename C>
struct Arguments {
  attention::Arguments<C> attention;
  rows::Arguments<typename C::Query> query;
  rows::Arguments<typename C::Key> key;
  rows::Arguments<typename C::Value> value;
};

// Returns the CTAs for these heads.
template <typename R>
int64_t PlanHeads(const rows::Arguments<R>& arguments, rows::Params<R>& params) {
  params = rows::MakeParams(arguments);
  params.team = rows::TeamSize(abi::CeilDiv(params.columns, R::kElements));
  params.rows_per_block = kWriteThreads / params.team;
  return abi::CeilDiv(params.branches[0].rows, params.rows_per_block);
}

// Whether every count of the scheduler's fits an `int`, whatever the lengths are.
template <typename C>
bool IsCountable(const Problem<C>& p, int ctas) {
  const double kv_heads = p.heads / C::kGroup, items = p.sequences * kv_heads;
  return (items + 2 * ctas) * (p.keys / C::kBlockN + 8) < kMaxIndex &&
         items * (p.queries * C::kGroup / (C::kBlockM / 2) + 1) < 2. * kMaxIndex &&
         double(p.queries) * p.heads < kMaxIndex &&
         p.cache.pages * kv_heads * C::kPageSize < 2. * kMaxIndex - 1;
}

// Enqueues the first kernel, and sets what the second needs for a grid of `ctas`.
template <typename C>
const char* LaunchWrite(const abi::Call& call, const Arguments<C>& arguments, int ctas,
                        Problem<C>& problem, Workspace& workspace) {
  if (!MakeProblem(arguments.attention, problem) || !IsCountable(problem, ctas)) return kTooLarge;
  if (!problem.cache.pages) problem.keys = 0;
  // The queries wait in the output's place if they fit it exactly: an item reads its rows first.
  constexpr int64_t kQueryBytes = C::kHeadDim * SizeOf(C::kElement);
  constexpr bool kFitsOutput = kQueryBytes == C::kHeadDimV * SizeOf(C::kOutput);
  const int rows = std::min(C::kBlockM, problem.queries * C::kGroup);
  const int64_t sizes[] = {int64_t{sizeof(int)} * (1 + ctas),
                           int64_t{sizeof(float)} * 2 * ctas * rows * kPartialFloats<C>,
                           kCachedBytes<C>,
                           kFitsOutput ? 0 : kQueryBytes * problem.heads * problem.queries};
  int64_t offsets[5] = {};
  for (int i = 0; i < 4; ++i) offsets[i + 1] = offsets[i] + abi::CeilDiv(sizes[i], 256) * 256;
  char* memory = static_cast<char*>(call.workspace(call.context, offsets[4]));
  workspace = {reinterpret_cast<int*>(memory), reinterpret_cast<float*>(memory + offsets[1]), rows,
               ctas};
  problem.query.data = kFitsOutput ? problem.output.data : memory + offsets[3];

  WriteParams<C> params{};
  params.problem = problem, params.workspace = workspace, params.discarded = memory + offsets[2];
  unsigned blocks = params.first_key_block = PlanHeads(arguments.query, params.query);
  params.first_value_block = blocks += PlanHeads(arguments.key, params.key);
  blocks += PlanHeads(arguments.value, params.value);
  return abi::Enqueue(call, kWriteKernelName, {dim3(blocks), kWriteThreads}, params);
}

}  // namespace relax_blas::attention::paged
