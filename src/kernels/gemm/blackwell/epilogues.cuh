// The two ways from a Blackwell kernel's accumulators to its output.
//
// Each calls the config's `Apply` in float32, rounds once, and stores only inside the output. Each
// gives a CUTLASS `Collective`, and a `Bind` that makes its arguments from a product. An input is a
// scalar or a contiguous vector, whose batch stride may be 0.
#pragma once

#include <cutlass/epilogue/collective/collective_builder.hpp>
#include <utility>

#include "kernels/gemm/epilogue/elementwise.cuh"

namespace relax_blas::gemm::blackwell {

namespace fusion = cutlass::epilogue::fusion;

template <Element kElement>
using CutlassType = std::conditional_t<
    kElement == Element::kF32, float,
    std::conditional_t<kElement == Element::kF16, cutlass::half_t, cutlass::bfloat16_t>>;

using RowMajorStride = cute::Stride<int64_t, cute::_1, int64_t>;

inline RowMajorStride StrideOf(const Operand& operand) {
  return {operand.row_stride, {}, operand.batch_stride};
}

// The leaf of an epilogue visitor tree (EVT) that broadcasts input `kIndex`.
template <typename C, typename CtaTile, int kIndex>
struct InputLeaf {
  using Type = CutlassType<C::GetInput(kIndex).element>;
  static constexpr bool kPerRow = C::GetInput(kIndex).access == Access::kPerRow;
  static constexpr bool kPerColumn = C::GetInput(kIndex).access == Access::kPerColumn;
  using Stride = cute::Stride<cute::Int<kPerRow>, cute::Int<kPerColumn>, int64_t>;
  // Each batch's vector starts wherever the last one ended, so loads cannot be wider.
  static constexpr int kAlignment = 1;
  // CUTLASS names a vector for its shape: a column holds a value for each row.
  using Column = fusion::Sm90ColBroadcast<0, CtaTile, Type, float, Stride, kAlignment, false>;
  using Row = fusion::Sm90RowBroadcast<0, CtaTile, Type, float, Stride, kAlignment, false>;
  using Scalar = fusion::Sm90ScalarBroadcast<Type, Stride>;
  using Node = std::conditional_t<kPerRow, Column, std::conditional_t<kPerColumn, Row, Scalar>>;

  static typename Node::Arguments Bind(const Product& product) {
    const auto* data = static_cast<const Type*>(product.inputs[kIndex].data);
    const Stride stride{{}, {}, product.inputs[kIndex].batch_stride};
    if constexpr (kPerRow || kPerColumn) {
      return {data, Type(0), stride};
    } else {
      return {{Type(0)}, {data}, {stride}};
    }
  }
};

// A tree with one compute node, whose children are the accumulators and the inputs.
template <typename C, typename CtaTile, typename = std::make_integer_sequence<int, C::kInputs>>
struct Visitor;

template <typename C, typename CtaTile, int... kIndex>
struct Visitor<C, CtaTile, std::integer_sequence<int, kIndex...>> {
  template <typename Fragment>
  struct Function {
    template <typename... Inputs>
    CUTLASS_DEVICE Fragment operator()(Fragment x, const Inputs&... inputs) const {
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < Fragment::kElements; ++i) {
        const float values[] = {inputs[i]..., 0};
        x[i] = C::Apply(0, x[i], values);
      }
      return x;
    }
  };
  using Root = fusion::Sm90Compute<Function, CutlassType<C::kOutput>, float,
                                   cutlass::FloatRoundStyle::round_to_nearest>;
  using Tree =
      fusion::Sm90EVT<Root, fusion::Sm90AccFetch, typename InputLeaf<C, CtaTile, kIndex>::Node...>;

  // A tree's arguments are those of its children, followed by those of its root.
  static typename Tree::Arguments Bind(const Product& product) {
    return {fusion::Sm90AccFetch::Arguments{}, InputLeaf<C, CtaTile, kIndex>::Bind(product)...,
            typename Root::Arguments{}};
  }
};

// Stores through shared memory and TMA.
template <typename Tactic, typename OpClass, typename C>
struct StagedEpilogue {
  using Applied = Visitor<C, typename Tactic::CtaTile>;
  using Output = CutlassType<C::kOutput>;
  static constexpr int kAlignment = 16 / sizeof(Output);
  using Collective = typename cutlass::epilogue::collective::CollectiveBuilder<
      typename Tactic::Arch, OpClass, typename Tactic::Tile, typename Tactic::Cluster,
      cutlass::epilogue::collective::EpilogueTileAuto, float, float, void,
      cutlass::layout::RowMajor, kAlignment, Output, cutlass::layout::RowMajor, kAlignment,
      typename Tactic::EpilogueSchedule, typename Applied::Tree>::CollectiveOp;

  static typename Collective::Arguments Bind(const Product& product) {
    const RowMajorStride stride = StrideOf(product.output);
    return {Applied::Bind(product), nullptr, stride, static_cast<Output*>(product.output.data),
            stride};
  }
};

// Whether each thread's accumulators 2i and 2i + 1 are columns 2j and 2j + 1 of one row.
template <typename TiledMma>
constexpr CUTE_HOST_DEVICE bool HoldsColumnPairs() {
  using Atom = typename TiledMma::Atom;
  constexpr typename Atom::LayoutC_TV to_column_major;
  constexpr int kRows = cute::size<0>(typename Atom::Shape_MNK{});
  // A layout is the sum of its modes. Trying every pair would exceed nvcc's constexpr limit.
  for (int thread = 0; thread < cute::size<0>(to_column_major); ++thread) {
    if (to_column_major(thread, 0) / kRows % 2) return false;
  }
  for (int value = 0; value < cute::size<1>(to_column_major); value += 2) {
    const int first = to_column_major(0, value);
    if (first / kRows % 2 || to_column_major(0, value + 1) != first + kRows) return false;
  }
  return true;
}

// Stores from registers, which leaves all of shared memory to the operands. CUTLASS's own epilogue
// of this kind cannot read a vector.
template <typename C>
class RegisterStore {
 public:
  using ElementC = void;
  using ElementD = CutlassType<C::kOutput>;
  using StrideC = RowMajorStride;
  using StrideD = RowMajorStride;
  using ThreadEpilogueOp = void;
  struct SharedStorage {};
  using Arguments = Product;
  using Params = Product;

  template <typename Shape>
  static Params to_underlying_arguments(const Shape&, const Arguments& product, void*) {
    return product;
  }
  template <typename Shape>
  static bool can_implement(const Shape& shape, const Arguments&) {
    return cute::get<1>(shape) % 2 == 0;
  }
  template <typename Shape>
  static size_t get_workspace_size(const Shape&, const Arguments&) {
    return 0;
  }
  template <typename... Unused>
  static cutlass::Status initialize_workspace(const Unused&...) {
    return cutlass::Status::kSuccess;
  }

  CUTLASS_HOST_DEVICE explicit RegisterStore(const Params& product) : product_(product) {}

  template <typename Shape, typename Tile, typename TileIndex, typename Accumulators,
            typename TiledMma, typename Residue>
  CUTLASS_DEVICE void operator()(Shape shape, Tile tile, TileIndex index,
                                 const Accumulators& accumulators, TiledMma mma, Residue,
                                 int thread, char*) const {
    using cute::get;
    static_assert(HoldsColumnPairs<TiledMma>());
    const auto coordinates = mma.get_thread_slice(thread).partition_C(
        cute::make_identity_tensor(cute::take<0, 2>(tile)));
    CUTE_STATIC_ASSERT_V(cute::size(coordinates) == cute::size(accumulators));
    const int m = get<0>(shape), n = get<1>(shape), batch = get<3>(index);
    const Operand& output = product_.output;
    ElementD* matrix = static_cast<ElementD*>(output.data) + batch * output.batch_stride;
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < cute::size(accumulators); i += 2) {
      const int row = get<0>(index) * get<0>(tile) + get<0>(coordinates(i));
      const int column = get<1>(index) * get<1>(tile) + get<1>(coordinates(i));
      // Clamping keeps the inputs' loads in bounds without putting them under a branch.
      const int safe_row = min(row, m - 1), safe_column = min(column, n - 2);
      const float2 pair{Finish(accumulators(i), batch, safe_row, safe_column),
                        Finish(accumulators(i + 1), batch, safe_row, safe_column + 1)};
      if (row < m && column < n)
        StorePair<C::kOutput>(matrix, row * output.row_stride + column, pair);
    }
  }

 private:
  CUTLASS_DEVICE float Finish(float x, int batch, int row, int column) const {
    uint32_t bits[C::kInputs + 1];
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < C::kInputs; ++i) {
      const auto [access, element] = C::GetInput(i);
      const Operand& input = product_.inputs[i];
      const int index = access == Access::kPerRow ? row : access == Access::kPerColumn ? column : 0;
      const int64_t offset = batch * input.batch_stride + index;
      // Unlike `Fetch`, a read-only load can be shared by elements across the stores between them.
      bits[i] = element == Element::kF32 ? __ldg(static_cast<const uint32_t*>(input.data) + offset)
                                         : __ldg(static_cast<const uint16_t*>(input.data) + offset);
    }
    return ApplyToBits<C>(0, x, bits);
  }

  const Params& product_;
};

template <typename C>
struct DirectEpilogue {
  using Collective =
      cutlass::epilogue::collective::detail::Sm90TmaWarpSpecializedAdapter<RegisterStore<C>>;

  static Product Bind(const Product& product) { return product; }
};

}  // namespace relax_blas::gemm::blackwell
