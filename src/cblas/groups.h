// Sorts the rows of a routed GEMM by expert, and cuts each expert's product into tiles.
#pragma once

#include <numeric>
#include <vector>

#include "cblas/convert.h"
#include "cblas/tiling.h"
#include "core/gemm.h"

namespace relax_blas {

class ExpertGroups {
 public:
  ExpertGroups(const Gemm& gemm, const BoundCall& call)
      : order_(call(gemm.m)), starts_(call(gemm.batch[0]) + 1) {
    const Operand& given = gemm.routing->routes;
    std::vector<int64_t> routes(order_.size());
    Load(given.dtype, given.Start(call), 0, call(given.row_stride()), routes.size(), routes.data());
    for (int64_t& route : routes) ++starts_[route = (route % experts() + experts()) % experts()];
    std::partial_sum(starts_.begin(), starts_.end(), starts_.begin());
    for (int64_t row = routes.size(); row-- > 0;) order_[--starts_[routes[row]]] = row;
  }

  int64_t experts() const { return starts_.size() - 1; }
  const int64_t* order() const { return order_.data(); }
  // An expert's rows, as a range of `order`.
  Range rows(int64_t expert) const {
    return {starts_[expert], starts_[expert + 1] - starts_[expert]};
  }

 private:
  std::vector<int64_t> order_, starts_;
};

class GroupTiling {
 public:
  GroupTiling(const ExpertGroups& groups, int64_t n, int64_t k, int64_t longest) {
    for (int64_t expert = 0; expert < groups.experts(); ++expert) {
      const Range rows = groups.rows(expert);
      if (rows.count == 0) continue;
      const Tiling own(1, rows.count, n, k, longest);
      for (int64_t index = 0; index < own.count(); ++index) {
        Tile& tile = tiles_.emplace_back(own[index]);
        tile.batch = expert, tile.rows.start += rows.start;
      }
    }
  }

  int threads() const { return std::min<int64_t>(count(), AllowedThreads()); }
  int64_t count() const { return tiles_.size(); }
  Tile operator[](int64_t index) const { return tiles_[index]; }

 private:
  std::vector<Tile> tiles_;
};

}  // namespace relax_blas
