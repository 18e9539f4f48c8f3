// Sorts the rows of a routed GEMM by expert.
#pragma once

#include <numeric>
#include <vector>

#include "cblas/convert.h"
#include "cblas/ranges.h"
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

}  // namespace relax_blas
