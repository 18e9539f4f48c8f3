// Convolutions on cuDNN, with dense tensors whose channels are last.
//
// Where the plan says so and cuDNN has the kernel, it also applies a residual, a bias and an
// activation. Otherwise it stores the sums, and a second launch applies the epilogue in place.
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
  explicit ConvKernel(const Function& function)
      : GpuKernel(function),
        conv_(ParseConv(function.operation)),
        ranks_(function.plan.List("ranks")),
        fuses_(function.plan.Get<bool>("fuses") && !conv_.epilogue.empty()) {}

 private:
  void Launch(const GpuCall& call) final {
    const BoundCall& sizes = call.arguments;
    const ConvProblem bare = Describe(sizes);
    void* pointers[kConvPorts] = {nullptr, conv_.source.Start(sizes), conv_.weight.Start(sizes),
                                  conv_.output.Start(sizes)};
    Library& library = call.shared.Extension<Library>();
    if (ConvProblem fused = bare; fuses_ && AddEpilogue(sizes, fused, pointers)) {
      if (library.TryRun(call, fused, pointers)) return;
    }
    library.Run(call, bare, pointers);
    if (!conv_.epilogue.empty()) ApplyEpilogue(call, bare.result);
  }

  ConvProblem Describe(const BoundCall& sizes) const {
    const Conv& c = conv_;
    ConvProblem p;
    p.dtype = ToCudnn(c.source.dtype), p.transposed = c.transposed, p.tf32 = c.tf32;
    p.rank = ranks_.For(sizes(c.images));
    p.source = {sizes(c.images), c.channels}, p.result = {sizes(c.images), c.filters};
    p.weight = c.transposed ? Extents{c.channels, c.filters / c.groups}
                            : Extents{c.filters, c.channels / c.groups};
    std::vector<Conv::Axis> axes = c.axes;
    // cuDNN has no convolution along one axis.
    if (axes.size() == 1) axes.insert(axes.begin(), {{1, {}}, {1, {}}, 1, 1, 1, 0});
    for (const Conv::Axis& axis : axes) {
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

  bool AddEpilogue(const BoundCall& sizes, ConvProblem& problem, void** pointers) const {
    for (const Step& step : conv_.epilogue) {
      if (step.operand) {
        const bool is_bias = !VariesByPixel(*step.operand) && !step.operand->strides[0].factor;
        (is_bias ? problem.has_bias : problem.has_residual) = true;
        pointers[is_bias ? kChannelBias : kResidual] = step.operand->Start(sizes);
      } else if (!(problem.activation = ActivationOf(step.op))) {
        return false;
      }
    }
    return true;
  }

  void ApplyEpilogue(const GpuCall& call, const Extents& shape) const {
    const BoundCall& sizes = call.arguments;
    auto by_pixel = [&](const Operand& x) {
      return Strided{x.dtype, x.Start(sizes), VariesByPixel(x) ? conv_.filters : 0,
                     sizes(x.strides[1]), sizes(x.strides[0])};
    };
    EpilogueProgram program{};
    for (const Step& step : conv_.epilogue) {
      program.steps[program.count++] = {step.op, static_cast<float>(step.constant),
                                        step.operand ? by_pixel(*step.operand) : Strided{}};
    }
    const Extent extent{shape[0], ChannelsLast(shape)[0] / shape[1], shape[1]};
    const Strided output = by_pixel(conv_.output);
    Check(LaunchEpilogue(extent, output, program, output, call.stream), "run an epilogue");
  }

  const Conv conv_;
  const Buckets ranks_;
  const bool fuses_;
};

}  // namespace

Kernel* CreateConvKernel(const Function& function) { return new ConvKernel(function); }

}  // namespace relax_blas::cudnn
