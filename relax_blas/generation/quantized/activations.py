"""Has the layers of a model quantize their inputs, where the checkpoint or `--quantize` asks."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import tvm
from torch import nn
from torch.overrides import TorchFunctionMode

from ...backends import select
from ...descriptions.gemm import ROUTED_FEATURE, Gemm
from ...frontends.errors import ModelError
from ...host.devices import device_of
from .weights import EXPERT_WEIGHTS, Activations, is_transposed

_FEATURES = {torch.float8_e4m3fn: "e4m3", torch.int8: "int8"}
# The only blocks that the GEMMs take with 8-bit activations.
_BLOCK = 128


def quantize_activations(model: Any, target: tvm.target.Target) -> None:
    """Changes the layers that the target can multiply in 8 bits.

    The others keep their activations in the model's dtype.
    """
    static_scales: dict[tuple[str, float], torch.Tensor] = {}
    for path, module in model.named_modules():
        names = [x for x in ("weight", *EXPERT_WEIGHTS) if hasattr(module, f"{x}_activations")]
        wanted = {getattr(module, f"{name}_activations") for name in names}
        if len(wanted) != 1 or (activations := wanted.pop()) is None:
            continue
        if not all(_can_multiply(module, name, activations, target) for name in names):
            continue
        for name in names:
            _widen_scales(module, name)
        scale = None
        if activations.scale is not None:  # Layers that share an input then share its codes too.
            own = torch.tensor(activations.scale, device=module.weight_codes.device)
            scale = static_scales.setdefault((path.rpartition(".")[0], activations.scale), own)
        module.register_buffer("input_scale", scale)
        mode = partial(_QuantizingInputs, module, activations)
        module.forward = partial(_forward_in, mode, module.forward)


def _can_multiply(
    module: nn.Module, name: str, activations: Activations, target: tvm.target.Target
) -> bool:
    codes, (origin, code, block, *_) = (getattr(module, f"{name}_{x}") for x in ("codes", "form"))
    is_symmetric = not origin and getattr(module, f"{name}_zero") is None
    if code or not is_symmetric or codes.dtype != activations.dtype or codes.shape[-1] % 16:
        return False
    features = {_FEATURES[codes.dtype], *[ROUTED_FEATURE] * (codes.ndim > 2)}
    if block[1] < codes.shape[-1] or 0 < activations.group < codes.shape[-1]:
        if (*block, activations.group) != (_BLOCK,) * 3:
            return False
        features.add("block scales")
    if isinstance(module, nn.Embedding) or ("int8" in features and len(features) > 1):
        return False
    if target.kind.name == "llvm":  # It has no FP8 instructions, so that would only be slower.
        return activations.is_required or "int8" in features
    if not _has_gemm(target, features) and activations.is_required and codes.ndim == 2:
        names = ", ".join(device_of(target).architectures)
        raise ModelError(f"{names} cannot multiply in {codes.dtype}; quantize the weights alone")
    return _has_gemm(target, features)


def _has_gemm(target: tvm.target.Target, features: set[str]) -> bool:
    gemms = [each.implementations.get(Gemm.kind) for each in select(None, target.kind.name)]
    return all(
        any(
            gemm and (own := gemm.support_on(name)) and features <= {*own.features}
            for gemm in gemms
        )
        for name in device_of(target).architectures
    )


def _widen_scales(module: nn.Module, name: str) -> None:
    """The GEMMs take float32 scales: one for the tensor, for each row, or for each block."""
    codes, scale = getattr(module, f"{name}_codes"), getattr(module, f"{name}_scale").float()
    origin, code, block, *rest = getattr(module, f"{name}_form")
    n, k = codes.shape[-2:]
    if block[1] >= k and scale.numel() > 1:
        scale, block = scale.repeat_interleave(block[0], -2)[..., :n, :].contiguous(), (1, k)
    setattr(module, f"{name}_scale", scale)
    setattr(module, f"{name}_form", (origin, code, block, *rest))


def _forward_in(
    mode: Callable[[], Any], forward: Callable[..., Any], *args: Any, **options: Any
) -> Any:
    with mode():
        return forward(*args, **options)


class _QuantizingInputs(TorchFunctionMode):
    """Within a layer's own code, a matmul takes both operands dequantized to float32.

    Neither is rounded, so that is exactly the product of their codes and scales.
    """

    def __init__(self, module: nn.Module, activations: Activations) -> None:
        super().__init__()
        self._module, self._activations = module, activations

    def __torch_function__(
        self, function: Any, _types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if function is torch.ops.relax_blas.dequantize:
            return function(*args[:-1], torch.float32)
        if name not in ("linear", "addmm", "bmm", "matmul", "__matmul__"):
            return function(*args, **kwargs)
        # Experts whose weights are [N, K] multiply them by a column.
        is_column = name == "bmm" and not is_transposed(self._module)
        position = int(is_column or name == "addmm")
        x, operands = args[position], [each if each is None else each.float() for each in args]
        rows = x.squeeze(-1 if is_column else -2) if name == "bmm" else x
        group = self._activations.group if self._activations.group < rows.shape[-1] else 0
        rounded = torch.ops.relax_blas.fake_quantize(
            rows, self._activations.dtype, group, self._module.input_scale
        )
        operands[position] = rounded.view(x.shape)
        return function(*operands, **kwargs).to(x.dtype)
