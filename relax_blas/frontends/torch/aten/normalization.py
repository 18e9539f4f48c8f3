"""Softmax and the normalization layers."""

from typing import Any

import torch
from tvm import relax
from tvm.relax import op

from ....ir import layers
from ....ir.queries import compute_dtype, dtype_of
from ....ir.shapes import same_size
from ...common.normalization import normalize, softmax
from .registry import Site, lowers


@lowers("_softmax")
def _softmax(site: Site, x: relax.Expr, axis: int, _to_float: bool) -> relax.Expr:
    return softmax(site, x, site.dtype, axis)


@lowers("_log_softmax")
def _log_softmax(site: Site, x: relax.Expr, axis: int, _to_float: bool) -> relax.Expr:
    return layers.softmax(site, x, site.dtype, axis, log=True)


@lowers("_safe_softmax")
def _safe_softmax(site: Site, x: relax.Expr, axis: int, _dtype: Any) -> relax.Expr:
    return softmax(site, x, site.dtype, axis, zero_masked_rows=True)


@lowers("native_layer_norm")
def _layer_norm(site: Site, x: Any, shape: Any, weight: Any, bias: Any, epsilon: float) -> Any:
    return [normalize(site, x, len(shape), weight, bias, epsilon, centre=True)]


@lowers("rms_norm")
def _rms_norm(site: Site, x: relax.Expr, shape: Any, weight: Any, epsilon: float | None) -> Any:
    if epsilon is None:
        epsilon = torch.finfo(getattr(torch, compute_dtype(dtype_of(x)))).eps
    return normalize(site, x, len(shape), weight, None, epsilon, centre=False)


lowers("_fused_rms_norm")(lambda site, *arguments: [_rms_norm(site, *arguments)])


@lowers("_native_batch_norm_legit_no_training")
def _batch_norm(site: Site, x: relax.Expr, weight: Any, bias: Any, *statistics: Any) -> Any:
    mean, variance, _momentum, epsilon = statistics
    x = site.upcast(x)

    def per_channel(value: relax.Expr) -> relax.Expr:
        shape = [site.shape[1], *[1] * (x.ty.ndim - 2)]
        return site.reshape(site.cast(value, dtype_of(x)), shape)

    factor = op.rsqrt(op.add(per_channel(variance), site.tensor(epsilon, dtype_of(x))))
    if weight is not None:
        factor = op.multiply(factor, per_channel(weight))
    result = op.multiply(op.subtract(x, per_channel(mean)), factor)
    return [site.emit(result if bias is None else op.add(result, per_channel(bias)))]


@lowers("_native_batch_norm_legit.no_stats")
def _by_own_statistics(site: Site, x: relax.Expr, weight: Any, bias: Any, *options: Any) -> Any:
    """A batch norm with no running statistics, which is also how torch spells an instance norm."""
    _training, _momentum, epsilon = options
    channels, rest = site.shape[1], x.ty.ndim - 2
    swap = [1, 0, *range(2, x.ty.ndim)]
    weight, bias = (
        p if p is None else site.reshape(p, [channels, *[1] * rest]) for p in (weight, bias)
    )
    if same_size(site.shape[0], 1) and rest:
        return [normalize(site, x, rest, weight, bias, epsilon, centre=True)]
    weight, bias = (p if p is None else site.emit(op.expand_dims(p, 1)) for p in (weight, bias))
    result = normalize(site, site.permute(x, swap), rest + 1, weight, bias, epsilon, centre=True)
    return [site.permute(result, swap)]


@lowers("native_group_norm")
def _group_norm(site: Site, x: relax.Expr, weight: Any, bias: Any, *sizes: Any) -> Any:
    # TVM's own group norm takes the variance as E[x^2] - E[x]^2, which cancels.
    batch, channels, pixels, groups, epsilon = sizes
    grouped = [groups, channels // groups]
    weight, bias = (p if p is None else site.reshape(p, [*grouped, 1]) for p in (weight, bias))
    x = site.reshape(x, [batch, *grouped, pixels])
    return [site.reshape(normalize(site, x, 2, weight, bias, epsilon, centre=True), site.shape)]
