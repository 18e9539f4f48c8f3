// The operators of the expression language that the runtime interprets, and the arithmetic of those
// in a chain. cblas/vectors.h has that of the others.
#pragma once

#include "kernels/math/activations.h"

#define RELAX_BLAS_ELEMENTWISE(X) \
  X(Multiply, "multiply")         \
  X(Divide, "divide")             \
  X(Add, "add")                   \
  X(Subtract, "subtract")         \
  X(Max, "max")                   \
  X(Min, "min")                   \
  X(Abs, "abs")                   \
  X(Round, "round")               \
  X(Exp, "exp")                   \
  X(Log, "log")                   \
  X(Log1p, "log1p")               \
  X(Tanh, "tanh")                 \
  X(Erf, "erf")                   \
  X(Sqrt, "sqrt")                 \
  X(Rsqrt, "rsqrt")               \
  X(Sigmoid, "sigmoid")           \
  X(Less, "less")                 \
  X(Equal, "equal")               \
  X(And, "and")                   \
  X(Or, "or")                     \
  X(Not, "not")                   \
  RELAX_BLAS_ACTIVATIONS(X)

#define RELAX_BLAS_OTHER_OPERATORS(X) \
  X(Input, "input")                   \
  X(Constant, "constant")             \
  X(Load, "load")                     \
  X(LoadIndex, "load_index")          \
  X(Gather, "gather")                 \
  X(Store, "store")                   \
  X(Cast, "cast")                     \
  X(Select, "select")                 \
  X(Partner, "partner")               \
  X(IsPaired, "is_paired")            \
  X(LayerNorm, "layer_norm")          \
  X(RmsNorm, "rms_norm")              \
  X(Softmax, "softmax")               \
  X(SafeSoftmax, "safe_softmax")

namespace relax_blas {

#define RELAX_BLAS_ENUMERATOR(Type, name) k##Type,
enum class Op : int {
  RELAX_BLAS_ELEMENTWISE(RELAX_BLAS_ENUMERATOR) RELAX_BLAS_OTHER_OPERATORS(RELAX_BLAS_ENUMERATOR)
};
#undef RELAX_BLAS_ENUMERATOR

constexpr bool IsElementwise(Op op) { return op < Op::kInput; }

// An activation ignores `y`. The comparisons are written so that NaN in either argument stays NaN.
template <typename T>
RELAX_BLAS_DEVICE inline T ApplyElementwise(Op op, T x, T y) {
  switch (op) {
    case Op::kMultiply:
      return x * y;
    case Op::kDivide:
      return x / y;
    case Op::kAdd:
      return x + y;
    case Op::kSubtract:
      return x - y;
    case Op::kMax:
      return x < y || y != y ? y : x;
    case Op::kMin:
      return x > y || y != y ? y : x;
#define RELAX_BLAS_CASE(Type, name) \
  case Op::k##Type:                 \
    return Type::Exact(x);
      RELAX_BLAS_ACTIVATIONS(RELAX_BLAS_CASE)
#undef RELAX_BLAS_CASE
    default:
      return x;
  }
}

}  // namespace relax_blas
