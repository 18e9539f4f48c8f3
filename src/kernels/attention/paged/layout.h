// The parameters of paged attention's two kernels, and their workspace.
//
// relax_blas/descriptions/paged_attention.py defines the operation. To the mainloops it is a
// `Problem` whose queries are all the tokens, in one sequence, and whose K and V are the pages.
#pragma once

#include "kernels/attention/problem.h"
#include "kernels/rows/layout.h"

namespace relax_blas::attention::paged {

constexpr char kWriteKernelName[] = "relax_blas_write_pages";
constexpr int kWriteThreads = 128;
// Pages are a multiple of this many rows, and spans of keys begin at such a multiple.
constexpr int kPageRows = 64;

// The first kernel clears the counters, which the second uses.
struct Workspace {
  // Counts the dealt items that have been taken. Entry 1 + i counts the finished splits of the item
  // whose first split CTA i has.
  int* counters;
  // Each CTA has two blocks of `rows` partial results. See `Work::Partials`.
  float* partials;
  int rows, ctas;
};

// `C::Query`, `C::Key` and `C::Value` configure the row kernel for one tensor each.
template <typename C>
struct WriteParams {
  rows::Params<typename C::Query> query;
  rows::Params<typename C::Key> key;
  rows::Params<typename C::Value> value;
  unsigned first_key_block, first_value_block;
  Problem<C> problem;
  Workspace workspace;
  char* discarded;  // Takes the keys and values of filler tokens.
};

}  // namespace relax_blas::attention::paged
