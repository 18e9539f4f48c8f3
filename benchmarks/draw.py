"""Models that nothing was tuned for: a fixed few, and any number that a seed draws.

A drawn model has its library's default widths, and at most two layers of a kind in a row.
"""

import random
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import groupby

import torch
import transformers
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.models.auto import modeling_auto

from forward import FirstOutput, forward, padded_tokens, unmasked
from programs import Inputs, Program, default_dtype
from vision import resnet

DRAWN = 40
_CONTENDERS = (("untuned", "torch.compile"),)
_MOST_PARAMETERS, _MOST_EXPERTS = 1_200_000_000, 16
# A model that calls more has a loop over positions in Python, which takes many minutes to trace.
_MOST_OPERATORS = 4000
_LAYER_COUNT = re.compile(r"(num_|n_)?(hidden_|encoder_|decoder_)?(layers?|blocks)|depths?")
_EXPERT_COUNT = re.compile(r"(num|n|moe_num)_(local_|routed_)?experts")


class _Counting(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.count += 1
        if self.count > _MOST_OPERATORS:
            raise ValueError(f"it calls more than {_MOST_OPERATORS} operators")
        return operator(*args, **kwargs or {})


def _check_size(model: nn.Module) -> None:
    if (count := sum(x.numel() for x in model.parameters())) > _MOST_PARAMETERS:
        raise ValueError(f"it has {count} parameters")


def _as_if_trained(model: nn.Module, inputs: Inputs) -> tuple[nn.Module, list[Inputs]]:
    """Weights that start near zero would hide their branch's errors, and so would stale norms."""
    for name, weight in model.named_parameters():
        if weight.is_floating_point() and "bias" not in name and weight.abs().max() < 1e-3:
            nn.init.normal_(weight, *(0.3, 0.02) if weight.squeeze().ndim < 2 else (0, 0.02))
    model.eval()
    for norm in (x for x in model.modules() if isinstance(x, nn.modules.batchnorm._BatchNorm)):
        norm.train().momentum = 1
        if norm.affine:
            nn.init.constant_(norm.weight, 0.3)
    with _Counting():
        result = model(*inputs)
    if not (result.isfinite().all() and result.any()):
        raise ValueError("its random weights give zeros, or values that are not finite")
    if (model(*inputs) - result).norm() > 0.1 * result.norm():
        raise ValueError("its result is random")
    return model.eval(), [inputs]


class _ByName(nn.Module):
    def __init__(self, model: nn.Module, names: list[str], **options) -> None:
        super().__init__()
        self.model, self.names, self.options = model, names, options

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.model(**dict(zip(self.names, inputs, strict=True)), **self.options)[0]


def _shallow(config: transformers.PretrainedConfig) -> transformers.PretrainedConfig:
    """A list with an entry for each layer keeps its first and last, which often differ in kind."""
    if config.sub_configs:
        raise ValueError("it is made of other models")
    settings = vars(config)
    counts = {x for name, x in settings.items() if _LAYER_COUNT.fullmatch(name) and type(x) is int}
    has_stages = "depths" in settings
    for name, value in settings.items():
        is_list = isinstance(value, list | tuple)
        if _LAYER_COUNT.fullmatch(name) and is_list:
            settings[name] = [min(x, 2) for x in value]
        elif has_stages:
            continue
        elif _LAYER_COUNT.fullmatch(name) and type(value) is int:
            settings[name] = min(value, 2)
        elif _EXPERT_COUNT.fullmatch(name) and type(value) is int:
            settings[name] = min(value, _MOST_EXPERTS)
        elif is_list and len(value) in counts and len(value) > 2:
            settings[name] = [value[0], value[-1]]
    return config


def _images(batch: int, channels: int, height: int, width: int) -> torch.Tensor:
    """`batch` is for 224 x 224. Larger images are fewer."""
    return torch.randn(
        min(batch, max(2, batch * 224**2 // (height * width))), channels, height, width
    )


def _inputs(config, main: str, batch: int) -> dict[str, torch.Tensor]:
    def tokens(count: int, length: int) -> torch.Tensor:
        longest = getattr(config, "max_position_embeddings", None) or -1
        length = length if longest < 0 or longest >= length else longest
        return torch.randint(min(config.vocab_size, 30000), (max(1, count), length))

    if main == "pixel_values":
        sides = getattr(config, "image_size", None) or 224
        sides = [sides] * 2 if isinstance(sides, int) else sides
        inputs = {main: _images(batch, getattr(config, "num_channels", 3), *sides)}
    elif main == "input_values":
        inputs = {main: torch.randn(max(1, batch // 4), 80000)}
    elif main == "input_features":
        frames = 2 * config.max_source_positions
        inputs = {main: torch.randn(max(1, batch // 4), config.num_mel_bins, frames)}
    elif main != "input_ids":
        raise ValueError(f"it takes {main}")
    elif _is_decoder(config):
        inputs = {main: tokens(batch // 16, 1024)}
    else:
        ids = tokens(batch // 2, 512)
        inputs = {main: ids, "attention_mask": padded_tokens(*ids.shape)[1]}
    if config.is_encoder_decoder:
        inputs["decoder_input_ids"] = tokens(len(inputs[main]), 128)
    return inputs


def _is_decoder(config) -> bool:
    """Encoders such as BERT have a causal head too."""
    return (
        config.model_type in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
        and config.model_type not in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
        and not config.is_encoder_decoder
    )


def from_transformers(model_type: str, batch: int = 32) -> tuple[nn.Module, list[Inputs]]:
    config = _shallow(transformers.AutoConfig.for_model(model_type))
    with torch.device("meta"):
        outline = transformers.AutoModel.from_config(config)
    _check_size(outline)
    options = {"dtype": torch.bfloat16}
    takes_no_mask = outline.main_input_name != "input_ids" and not config.is_encoder_decoder
    if takes_no_mask and outline._supports_attention_backend:
        options["attn_implementation"] = unmasked()
    model = transformers.AutoModel.from_config(config, **options)
    with default_dtype(torch.bfloat16):
        inputs = _inputs(config, model.main_input_name, batch)
    no_cache = {"use_cache": False} if hasattr(config, "use_cache") else {}
    return _as_if_trained(_ByName(model, [*inputs], **no_cache), [*inputs.values()])


def without_repeats(model: nn.Module) -> nn.Module:
    def form(block: nn.Module | None) -> tuple:
        return type(block), [] if block is None else [x.shape for x in block.parameters()]

    for blocks in [x for x in model.modules() if isinstance(x, nn.Sequential | nn.ModuleList)]:
        kept = []
        for (_, shapes), run in groupby(blocks._modules.items(), lambda x: form(x[1])):
            kept += [*run][: 2 if shapes else None]
        numbered = all(name.isdigit() for name, _ in kept)
        blocks._modules = {str(i) if numbered else name: x for i, (name, x) in enumerate(kept)}
    return model


def from_timm(
    name: str, layout: torch.memory_format, batch: int = 32, shallow: bool = True
) -> tuple[nn.Module, list[Inputs]]:
    import timm

    with torch.device("meta"):
        _check_size(timm.create_model(name))
    model = timm.create_model(name)
    model = (without_repeats(model) if shallow else model).to(torch.bfloat16)
    for convolution in (x for x in model.modules() if isinstance(x, nn.Conv2d)):
        convolution.to(memory_format=layout)
    images = _images(batch, *model.pretrained_cfg["input_size"]).bfloat16()
    return _as_if_trained(model, [images.contiguous(memory_format=layout)])


def _program(name: str, size: str, make: partial) -> Program:
    return Program(name, size, make, _CONTENDERS, None)


def _transformers_programs(order: random.Random) -> Iterator[Program]:
    types = sorted(modeling_auto.MODEL_MAPPING_NAMES)
    for name in order.sample(types, len(types)):
        yield _program(name, "transformers", partial(from_transformers, name))


def _timm_programs(order: random.Random) -> Iterator[Program]:
    """One model of each family, as a few families have most of the models."""
    import timm

    layouts = {"first": torch.contiguous_format, "last": torch.channels_last}
    families = sorted(timm.list_modules())
    for family in order.sample(families, len(families)):
        if names := timm.list_models(module=family, exclude_filters="test_*"):
            name, channels = order.choice(names), order.choice([*layouts])
            make = partial(from_timm, name, layouts[channels])
            yield _program(name, f"timm, channels {channels}", make)


class Draw:
    """Half of the models are from each library. `only` is a pattern for their labels."""

    def __init__(self, seed: int, only: str = "") -> None:
        sources = {"transformers": _transformers_programs, "timm": _timm_programs}
        self._left = {
            library: (x for x in source(random.Random(seed)) if re.search(only, str(x)))
            for library, source in sources.items()
        }

    def first(self, count: int) -> list[Program]:
        libraries = [*self._left.values()]
        return list(filter(None, (next(libraries[i % 2], None) for i in range(count))))

    def instead_of(self, unfit: Program) -> Program | None:
        return next(self._left[unfit.size.split(",")[0]], None)


def roberta(layers: int, batch: int, length: int):
    config = transformers.RobertaConfig(num_hidden_layers=layers)
    model = transformers.RobertaModel(config, add_pooling_layer=False)
    return FirstOutput(model), padded_tokens(batch, length)


def deberta(layers: int, batch: int, length: int):
    config = transformers.DebertaV2Config(
        hidden_size=768,
        intermediate_size=3072,
        num_attention_heads=12,
        num_hidden_layers=layers,
        relative_attention=True,
        position_buckets=256,
        pos_att_type=["p2c", "c2p"],
        norm_rel_ebd="layer_norm",
        share_att_key=True,
        position_biased_input=False,
    )
    return FirstOutput(transformers.DebertaV2Model(config)), padded_tokens(batch, length)


def _fixed(*arguments, f32: bool = False, **fields) -> Program:
    return replace(forward(*arguments, f32), processes=_CONTENDERS, kind=None, **fields)


UNSEEN = [
    _fixed("ResNet-34 in f32", resnet, 34, 32, 224, f32=True),
    _fixed(
        "RoBERTa in f32 with TF32, 4 layers", roberta, 4, 16, 256, f32=True, matmul_precision="high"
    ),
    _fixed("DeBERTa-v3-base, 3 layers", deberta, 3, 16, 512),
    _program(
        "EfficientNet-B0, channels last",
        "32 x 224",
        partial(from_timm, "efficientnet_b0", torch.channels_last, shallow=False),
    ),
]
