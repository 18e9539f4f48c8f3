// Convolutions on cuDNN, with dense tensors whose channels are last.
//
// cuDNN fuses the epilogue's first `fused_steps` operators (a residual, a bias and an activation)
// if it has an engine for them. A second launch applies the rest in place.
//
// With `splits_groups`, each group is a dense convolution between scratch buffers. One launch
// before them gathers the groups' channels, and each one's epilogue writes its own to the output.
#include "core/conv.h"
#include "cuda/helpers.h"
#include "cudnn/conv_graph.h"
#include "cudnn/kernels.h"
#include "cudnn/library.h"

namespace relax_blas::cudnn {
namespace {

std::optional<cudnnPointwiseMode_t> ActivationOf(Op op) {
  switch (op) {
    case Op::kRelu:
      return CUDNN_POINTWISE_RELU_FWD;
    case Op::kGelu:
      return CUDNN_POINTWISE_GELU_FWD;
    case Op::kGeluTanh:
      return CUDNN_POINTWISE_GELU_APPROX_TANH_FWD;
    case Op::kSilu:
      return CUDNN_POINTWISE_SWISH_FWD;
    default:
      return std::nullopt;
  }
}

class ConvKernel final : public GpuKernel {
 public:
  using GpuKernel::GpuKernel;

 private:
  void Launch(const GpuCall& call) final {
    const BoundCall& sizes = call.arguments;
    const ConvProblem bare = Describe(sizes);
    const bool is_split = parts_ > 1;
    char* source = is_split ? GatherGroups(call, bare.source) : conv_.source.Start(sizes);
    char* result = is_split ? call.scratch.Get(Scratch::kProduct, Bytes(bare.result))
                            : conv_.output.Start(sizes);
    Library& library = call.shared.Extension<Library>();
    for (int64_t part = 0; part < parts_; ++part) {
      const int64_t first_filter = part * bare.result[1];
      void* pointers[kConvPorts] = {nullptr, source + part * Bytes(bare.source),
                                    conv_.weight.Start(sizes) + part * Bytes(bare.weight), result};
      ConvProblem fused = bare;
      const bool is_fused = fused_steps_ && AddEpilogue(sizes, first_filter, fused, pointers) &&
                            library.TryRun(call, fused, pointers);
      if (!is_fused) library.Run(call, bare, pointers);
      const size_t applied = is_fused ? fused_steps_ : 0;
      if (is_split || applied < chain_.size()) {
        ApplyEpilogue(call, result, bare.result, first_filter, applied);
      }
    }
  }

  static int64_t Pixels(const Extents& shape) { return ChannelsLast(shape)[0] / shape[1]; }

  int64_t Bytes(const Extents& shape) const {
    return ByteCount(conv_.source.dtype, shape[0] * ChannelsLast(shape)[0]);
  }

  // The images of each group in turn, each of `shape`.
  char* GatherGroups(const GpuCall& call, const Extents& shape) const {
    const Extent extent{parts_, shape[0] * Pixels(shape), shape[1]};
    const DType dtype = conv_.source.dtype;
    const Strided from{dtype, conv_.source.Start(call.arguments), conv_.channels, 1, shape[1]};
    const Strided to{dtype, call.scratch.Get(Scratch::kA, parts_ * Bytes(shape)), shape[1], 1,
                     extent.rows * shape[1]};
    Check(LaunchEpilogue(extent, from, {}, to, call.stream), "gather a convolution's groups");
    return to.data;
  }

  // The bare convolution of one part: of all groups, or with `splits_groups` of one.
  ConvProblem Describe(const BoundCall& sizes) const {
    const Conv& c = conv_;
    ConvProblem p;
    p.dtype = ToCudnn(c.source.dtype), p.transposed = c.transposed, p.tf32 = c.tf32;
    p.rank = ranks_.For(sizes(c.images));
    p.source = {sizes(c.images), c.channels / parts_};
    p.result = {sizes(c.images), c.filters / parts_};
    p.weight = c.transposed ? Extents{c.channels, c.filters / c.groups}
                            : Extents{c.filters / parts_, c.channels / c.groups};
    for (const ConvAxis& axis : c.axes) {
      p.source.push_back(sizes(axis.source));
      p.weight.push_back(axis.window);
      p.result.push_back(sizes(axis.output));
      p.window.strides.push_back(axis.stride);
      p.window.dilations.push_back(axis.dilation);
      p.window.padding.push_back(axis.padding);
    }
    return p;
  }

  static bool VariesByPixel(const Operand& operand) {
    const auto is_step = [](const Size& stride) { return stride.factor != 0; };
    return std::any_of(operand.strides.begin() + 2, operand.strides.end(), is_step);
  }

  static char* AtFilter(const Operand& x, const BoundCall& sizes, int64_t filter) {
    return x.Start(sizes) + ByteCount(x.dtype, filter * sizes(x.strides[1]));
  }

  bool AddEpilogue(const BoundCall& sizes, int64_t first_filter, ConvProblem& problem,
                   void** pointers) const {
    for (size_t index = 0; index < fused_steps_; ++index) {
      if (const auto& operand = chain_.at(index).other.operand) {
        const bool is_bias = !VariesByPixel(*operand) && !operand->strides[0].factor;
        (is_bias ? problem.has_bias : problem.has_residual) = true;
        pointers[is_bias ? kChannelBias : kResidual] = AtFilter(*operand, sizes, first_filter);
      } else if (!(problem.activation = ActivationOf(chain_[index].op))) {
        return false;
      }
    }
    return true;
  }

  void ApplyEpilogue(const GpuCall& call, char* result, const Extents& shape, int64_t first_filter,
                     size_t first_step) const {
    const BoundCall& sizes = call.arguments;
    auto by_pixel = [&](const Operand& x) {
      return Strided{x.dtype, AtFilter(x, sizes, first_filter),
                     VariesByPixel(x) ? conv_.filters : 0, sizes(x.strides[1]),
                     sizes(x.strides[0])};
    };
    const auto program = EpilogueProgram::Of(chain_, first_step, by_pixel);
    const Extent extent{shape[0], Pixels(shape), shape[1]};
    const Strided sums{conv_.output.dtype, result, shape[1], 1, extent.rows * shape[1]};
    Check(LaunchEpilogue(extent, sums, program, by_pixel(conv_.output), call.stream),
          "run an epilogue");
  }

  const Conv conv_ = ParseConv(function_, /*min_rank=*/2);  // cuDNN has no 1-D convolution.
  const std::vector<Expression::Link> chain_ = conv_.epilogue.Chain();
  const Buckets ranks_{function_.plan.List<Json>("ranks")};
  const size_t fused_steps_ = function_.plan.Get<int64_t>("fused_steps");
  const int64_t parts_ = function_.plan.Get("splits_groups", false) ? conv_.groups : 1;
};

}  // namespace

Kernel* CreateConvKernel(const Function& function) { return new ConvKernel(function); }

}  // namespace relax_blas::cudnn
