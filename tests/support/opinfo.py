"""Runs the samples of torch's OpInfo database through `from_torch`, against eager torch.

Many samples share a compiled module. It runs on the samples' own values,
and again with non-finite and extreme values written over some of them.
"""

import copy
import itertools
import math
import random
import re
import warnings
from functools import cache

import torch
from torch.utils import _pytree as pytree

import relax_blas
from relax_blas.frontends.errors import first_line
from support.models import Function, compile_module

DTYPES = ["float32", "float16", "bfloat16", "int32", "uint8", "int64", "bool"]
_LARGEST_SAMPLE = 8000


def _names(text):
    return re.sub(r"\bF\.", "nn.functional.", text).split()


# What docs/frontends.md claims, and what torch decomposes into that.
ELEMENTWISE = _names("""
    abs neg positive sign sgn add sub rsub mul div.no_rounding_mode div.trunc_rounding
    div.floor_rounding true_divide floor_divide fmod remainder pow float_power square reciprocal
    addcmul addcdiv lerp __radd__ __rsub__ __rmul__ __rdiv__ __rmod__ __rpow__
    exp expm1 log log2 log10 log1p sqrt rsqrt sin cos atan tanh
    erf sigmoid logit sinc xlogy logaddexp deg2rad rad2deg
    floor ceil round trunc frac eq ne lt le gt ge isnan isinf isfinite isposinf isneginf isclose
    logical_and logical_or logical_xor logical_not bitwise_and bitwise_or bitwise_xor bitwise_not
    bitwise_left_shift bitwise_right_shift __rand__ __ror__ __rxor__
    maximum minimum max.binary min.binary clamp clamp_min clamp_max where masked_fill nan_to_num
    heaviside bool byte char short int long half bfloat16 float double
    F.relu F.relu6 F.leaky_relu F.prelu F.elu F.celu F.selu F.gelu F.silu F.mish F.glu F.softplus
    F.softsign F.logsigmoid F.hardsigmoid F.hardswish F.hardtanh F.hardshrink F.softshrink
    F.tanhshrink F.threshold
""")
REDUCTIONS = _names("""
    sum nansum mean prod var var.unbiased std std.unbiased var_mean std_mean norm norm.inf norm.fro
    linalg.vector_norm amax amin aminmax max.reduction_with_dim max.reduction_no_dim
    min.reduction_with_dim min.reduction_no_dim argmax argmin any all count_nonzero cumsum
    logsumexp sum_to_size trace diff F.normalize F.cosine_similarity F.mse_loss F.l1_loss
    F.nll_loss F.cross_entropy
""")
LAYOUT = _names("""
    view view_as reshape flatten unflatten ravel squeeze squeeze.multiple unsqueeze expand
    broadcast_to permute transpose movedim t T mT contiguous clone as_strided diagonal diag
    diag_embed narrow select slice select_scatter slice_scatter split split.list_args
    split_with_sizes chunk tensor_split unbind cat stack hstack vstack repeat tile flip roll rot90
    tril triu constant_pad_nd F.pad.constant F.pad.reflect F.pad.replicate F.pad.circular
    F.pixel_shuffle F.pixel_unshuffle F.unfold meshgrid.variadic_tensors
    F.embedding gather index_select take take_along_dim __getitem__ index_copy index_put scatter
    arange linspace eye full full_like ones_like zeros_like new_full new_ones new_zeros fill
""")
LAYERS = _names("""
    mm bmm mv dot matmul addmm baddbmm einsum outer inner tensordot F.linear
    F.scaled_dot_product_attention softmax softmax.with_dtype log_softmax F.softmin
    F.layer_norm F.rms_norm F.group_norm F.batch_norm F.conv1d F.conv2d F.conv3d
    F.conv_transpose1d F.conv_transpose2d F.conv_transpose3d F.max_pool1d F.max_pool2d F.avg_pool1d
    F.avg_pool2d F.adaptive_avg_pool1d F.adaptive_avg_pool2d F.interpolate.nearest
    F.interpolate.linear F.interpolate.bilinear F.interpolate.trilinear F.interpolate.bicubic
""")
# Few other tests have these, so they have one of their own.
RARER = _names("tan asin acos sinh cosh asinh acosh atanh exp2")
ELEMENTWISE += RARER
RARER += _names("cumprod bucketize unfold masked_scatter F.instance_norm F.grid_sample")
CLAIMED = list(dict.fromkeys([*ELEMENTWISE, *REDUCTIONS, *LAYOUT, *LAYERS, *RARER]))
# Which step overflows or rounds depends on how these are spelled.
_SEVERAL_STEPS = _names("addcmul addcdiv lerp F.cosine_similarity F.instance_norm F.grid_sample")
_TO_INTEGERS = {"byte", "char", "short", "int", "long"}


@cache
def database():
    from torch.testing._internal.common_methods_invocations import op_db

    return {info.full_name: info for info in op_db}


def _is_excluded(name, dtype, sample):
    """Whether docs/frontends.md lists it as a difference or a refusal, or torch cannot trace it."""
    tensors = [x for x in pytree.tree_leaves((sample.args, sample.kwargs)) if torch.is_tensor(x)]
    if any(x.is_complex() for x in tensors) or "complex" in str(sample.kwargs.get("dtype")):
        return True
    if name in ("pow", "__rpow__"):
        return not dtype.is_floating_point and (bool(tensors) or name == "__rpow__")
    if name in ("narrow", "tensor_split"):
        return bool(tensors)
    if name == "linspace":  # torch's own decomposition truncates other floats than eager does.
        return not dtype.is_floating_point
    if name.endswith(("bilinear", "bicubic")):  # Eager rounds otherwise.
        return dtype == torch.uint8
    if name == "take":  # torch.export takes an index of rank 0 for a size.
        return tensors[0].ndim == 0
    if name == "scatter":
        return "reduce" in sample.kwargs
    if name in ("__getitem__", "index_put") and any(
        x.dtype in (torch.bool, torch.uint8) for x in tensors
    ):
        return True
    if name.endswith("batch_norm"):  # It would update the running statistics.
        return sample.kwargs.get("training", False) and sample.args[0] is not None
    if name.endswith("instance_norm"):
        return sample.kwargs.get("running_mean") is not None
    if name.endswith("grid_sample"):
        return sample.input.ndim == 5 or sample.kwargs["mode"] == "bicubic"
    return any(map(sample.kwargs.get, ("dropout_p", "max_norm", "return_indices", "accumulate")))


class Sample:
    """A call, as a function of its tensors that returns a list."""

    def __init__(self, info, dtype, given):
        self._info, self.name, self.dtype = info, info.full_name, dtype
        self._leaves, self._tree = pytree.tree_flatten((given.input, given.args, given.kwargs))
        self.options = given.kwargs
        self.tensors = [
            x.detach().clone(memory_format=torch.contiguous_format)
            for x in self._leaves
            if torch.is_tensor(x)
        ]

    def __call__(self, tensors):
        given = iter(tensors)
        leaves = [next(given) if torch.is_tensor(x) else x for x in self._leaves]
        first, args, kwargs = pytree.tree_unflatten(leaves, self._tree)
        # Some samples come wrapped in a seed, which cannot be traced and which we do not need.
        attention = self._info.name.endswith("scaled_dot_product_attention")
        function = torch.nn.functional.scaled_dot_product_attention if attention else self._info.op
        return pytree.tree_leaves(function(first, *args, **kwargs))

    def enlarged(self):
        """With enough elements for each pair of special values to meet."""
        sample = copy.copy(self)
        sample.tensors = [
            x.flatten().repeat(1024)[:1024] if x.ndim else x.clone() for x in self.tensors
        ]
        return sample

    def asking_for(self, wide):
        """With this dtype in place of any narrower float that its arguments name."""
        sample = copy.copy(self)
        sample._leaves = [
            wide if x is torch.float16 or x is torch.bfloat16 else x for x in self._leaves
        ]
        return sample

    def eager(self, tensors):
        """torch's results, or None where it rejects these values."""
        try:
            return self(tensors)
        except (RuntimeError, IndexError, TypeError, ValueError):
            return None

    def __str__(self):
        types = (f"{x.dtype}{list(x.shape)}" for x in self.tensors)
        shown = [next(types) if torch.is_tensor(x) else x for x in self._leaves]
        arguments = pytree.tree_unflatten(shown, self._tree)
        return f"{self.name} in {self.dtype} {arguments}".replace("torch.", "")


def samples_of(name, dtype, count):
    """Up to `count` samples. There are none in a dtype that torch does not take."""
    info, dtype = database()[name], getattr(torch, dtype)
    if dtype not in info.supported_dtypes("cpu"):
        return []
    torch.manual_seed(0)
    given = itertools.islice(info.sample_inputs("cpu", dtype), 300)
    samples = [Sample(info, dtype, each) for each in given if not _is_excluded(name, dtype, each)]
    samples = [each for each in samples if all(x.numel() <= _LARGEST_SAMPLE for x in each.tensors)]
    random.Random(f"{name} {dtype}").shuffle(samples)
    if name in ELEMENTWISE and samples:
        samples.insert(
            0, max(samples, key=lambda each: sum(x.numel() for x in each.tensors)).enlarged()
        )
    return list(itertools.islice((each for each in samples if each.eager(each.tensors)), count))


def _special_values(name, dtype, extreme):
    if dtype.is_floating_point:
        # The cast of such a value to an integer is undefined.
        if name in _TO_INTEGERS:
            return []
        # A running mean turns an infinity into NaN.
        if name in ("var_mean", "std_mean"):
            return [math.nan, 0.0]
        extreme = extreme and name not in _SEVERAL_STEPS
        limits = torch.finfo(dtype)
        sizes = [limits.max, limits.tiny, 1e4, 100, 20, 1, 0.5, 1e-4] if extreme else []
        return [math.nan, *(sign * size for size in [math.inf, 0.0, *sizes] for sign in (1, -1))]
    if dtype == torch.bool or not extreme:
        return []
    # The lowest value over -1 kills the process in torch.
    limits = torch.iinfo(dtype)
    return [limits.max, limits.min + 1, limits.max // 2 + 1, limits.bits, 2, 1, max(limits.min, -1)]


def _spoiled(sample):
    name, dtype = sample.name, sample.dtype
    # In a sum of floats, whether large values overflow depends on the order.
    extreme = name in (*ELEMENTWISE, *(LAYOUT if dtype.is_floating_point else REDUCTIONS))
    extreme &= not (dtype.is_floating_point and "alpha" in sample.options)  # It is two steps.
    values = torch.tensor(_special_values(name, dtype, extreme), dtype=dtype)
    share = 0.9 if name in ELEMENTWISE else 0.1
    torch.manual_seed(0)

    def spoiled(x):
        special = values[torch.randint(len(values), x.shape)]
        return torch.where(torch.rand(x.shape) < share, special, x)

    # What an infinite weight gives depends on the spelling, and on whether padding is multiplied.
    # Likewise a hidden key or value, which torch multiplies by zero and we do not read.
    is_first_only = re.search("_norm|conv", name) or sample.options.get("is_causal")
    count = 1 if is_first_only else len(sample.tensors)
    if name.endswith("grid_sample"):  # See the differences in docs/frontends.md.
        count = 0
    data = [spoiled(x) if x.dtype == dtype and len(values) else x for x in sample.tensors[:count]]
    return [*data, *sample.tensors[count:]]


def _difference(actual, references, inputs, name):
    """Each element must be close to one of the references, at torch's default tolerances."""
    own = references[0]
    if (actual.dtype, actual.shape) != (own.dtype, own.shape):
        return f"{actual.dtype}{list(actual.shape)} for {own.dtype}{list(own.shape)}"
    right = actual == own
    if own.is_floating_point():
        rtol, atol = torch.testing._comparison.default_tolerances(own.dtype)
        if name in (*LAYERS, *_SEVERAL_STEPS) and own.numel():
            # Where terms cancel, allow a few times torch's own worst error.
            atol = max(atol, 4 * (own - references[-1]).nan_to_num(0, 0, 0).abs().max().item())
        for value in references:
            value = value.to(own.dtype).double()
            right |= torch.isclose(actual.double(), value, rtol, atol, equal_nan=True)
    if right.all():
        return None
    at = tuple((~right).nonzero()[0].tolist())
    given = [x[at].item() for x in inputs if x.shape == own.shape]
    count = int((~right).sum())
    return f"{actual[at].item()} for {own[at].item()} at {at}, from {given}; {count} are wrong"


def _causal_attention(query, key, value):
    """Eager adds its mask to a hidden score, which makes NaN of an infinite one."""
    scores = query.double() @ key.double().mT / math.sqrt(query.shape[-1])
    hidden = torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1)
    return torch._safe_softmax(scores.masked_fill(hidden, -math.inf), -1) @ value.double()


def _references(sample, tensors):
    """Eager's results, then those of eager in wider floats, which we may be closer to."""
    results = [sample.eager(tensors)]
    for wide in (torch.float32, torch.float64):
        widened = [
            x.to(wide) if x.is_floating_point() and x.itemsize < wide.itemsize else x
            for x in tensors
        ]
        results.append((sample if tensors else sample.asking_for(wide)).eager(widened))
    if sample.options.get("is_causal") and not sample.options.get("enable_gqa"):
        results.append([_causal_attention(*tensors)])
    return results[0] and [each for each in results if each]


def _compare(samples, target):
    def function(*tensors):
        given = iter(tensors)
        return [y for each in samples for y in each([next(given) for _ in each.tensors])]

    plain = tuple(x for each in samples for x in each.tensors)
    main = compile_module(relax_blas.from_torch(Function(function), plain), target)
    for values in ("plain", "special"):
        inputs, expected = [], []
        for each in samples:
            tensors = each.tensors if values == "plain" else _spoiled(each)
            if not (references := _references(each, tensors)):
                tensors, references = each.tensors, _references(each, each.tensors)
            inputs += tensors
            expected += [(each, tensors, alike) for alike in zip(*references, strict=True)]
        for actual, (each, tensors, references) in zip(main(*inputs), expected, strict=True):
            if difference := _difference(actual, references, tensors, each.name):
                yield f"{each}, {values} values: {difference}"


def faults(samples, target):
    """What goes wrong in these samples. A refusal is a fault too."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return list(_compare(samples, target))
    except Exception as error:  # noqa: BLE001  (it is reported, with the sample that causes it)
        if len(samples) == 1:
            return [f"{samples[0]}: {type(error).__name__}: {first_line(error)}"]
        half = len(samples) // 2
        parts = faults(samples[:half], target) + faults(samples[half:], target)
        return parts or [f"{samples[0]} and others together: {first_line(error)}"]
