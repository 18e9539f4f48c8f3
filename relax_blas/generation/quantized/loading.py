"""Fills a model from a quantized checkpoint, without ever dequantizing a weight."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import nn
from transformers.core_model_loading import Concatenate, MergeModulelist, WeightConverter

from ...frontends.errors import ModelError, as_model_error
from ..stored_tensors import Destination, Renamer, owner
from .formats import WEIGHT_PARTS, Tensors
from .settings import Settings, holds_codes, reader_for
from .weights import EXPERT_WEIGHTS, Quantized, install, is_transposed, of_experts, split_rows

Weight: TypeAlias = Quantized | torch.Tensor

# The codes or scales of a weight that holds all experts, as in `experts.down_proj_blocks`.
_FUSED_PART = re.compile(
    rf"(.+\.(?:{'|'.join(EXPERT_WEIGHTS)}))_(?:weight_)?(blocks|scales|scale|scale_inv)"
)


def load_quantized(
    model_class: Any,
    config: Any,
    tensors: Mapping[str, torch.Tensor],
    dtype: str | None,
    attention: str,
    settings: Settings,
) -> tuple[Any, list[str], list[str]]:
    """The model, its missing keys, and the keys of the tensors that it did not use."""
    wanted = getattr(torch, dtype) if dtype else config.dtype or torch.bfloat16

    def to_meta(_module: nn.Module, _name: str, x: nn.Parameter) -> nn.Parameter:
        return x if x.is_meta else nn.Parameter(x.to("meta"), requires_grad=False)

    # Parameters go to the meta device, but buffers such as inv_freq must still be computed.
    with nn.modules.module.register_module_parameter_registration_hook(to_meta):
        model = model_class._from_config(config, dtype=wanted, attn_implementation=attention)
    stored = _stored_weights(tensors)
    missing = _WeightLoader(model, settings, wanted).fill(stored)
    return model, missing, [each.keys[part] for each in stored for part in each.parts]


@dataclass
class _Stored:
    """The stored tensors that stand for one weight: itself, or its codes, scales and so on."""

    key: str
    # The tensors that no reader has used yet. An unquantized weight is the part `weight`.
    parts: Tensors = field(default_factory=dict)
    # The checkpoint's key for each part.
    keys: dict[str, str] = field(default_factory=dict)


def _stored_weights(tensors: Mapping[str, torch.Tensor]) -> list[_Stored]:
    stored: dict[str, _Stored] = {}
    for key, tensor in tensors.items():
        layer, _, leaf = key.rpartition(".")
        has_weight = any(f"{layer}.{x}" in tensors for x in ("weight", "qweight", "weight_packed"))
        whole, part = key, "weight"
        if has_weight and leaf in WEIGHT_PARTS:
            whole, part = f"{layer}.weight", leaf
        elif fused := _FUSED_PART.fullmatch(key):
            whole, part = fused[1], fused[2] if fused[2] in WEIGHT_PARTS else f"weight_{fused[2]}"
        each = stored.setdefault(whole, _Stored(whole))
        each.parts[part], each.keys[part] = tensor, key
    return list(stored.values())


def _expert_converters() -> list[Any]:
    """Quantizers save a linear layer per expert, even if the family's checkpoints stack them."""
    layers = {"gate_up_proj": ["gate_proj", "up_proj"], "down_proj": ["down_proj"]}
    return [
        WeightConverter(
            [f".experts.*.{name}.weight" for name in names],
            f".experts.{fused}",
            [MergeModulelist(0), Concatenate(1)],
        )
        for fused, names in layers.items()
    ]


class _WeightLoader:
    def __init__(self, model: Any, settings: Settings, dtype: torch.dtype) -> None:
        self._model, self._read, self._state = model, reader_for(settings), model.state_dict()
        self._owner = partial(owner, model)
        self._is_awq = str(settings.get("quant_method")).lower() == "awq"
        # The patterns of the tensors that transformers keeps in float32, such as routers.
        self._fp32 = [x.replace("*", ".*") for x in model._get_dtype_plan(dtype)]
        self._tied = model.get_expanded_tied_weights_keys(all_submodels=True)

    def fill(self, stored: list[_Stored]) -> list[str]:
        """Removes the parts that it uses from `stored`, and returns the model's missing keys."""
        rename = Renamer(self._model, _expert_converters())
        sources: dict[str, list[tuple[Destination, _Stored]]] = defaultdict(list)
        for each in stored:
            if (destination := rename(each.key)).name in self._state:
                sources[destination.name].append((destination, each))
            elif self._is_awq and each.key.endswith(".scales"):
                self._scale_activation(destination.name.removesuffix(".scales"), each)
        filled: dict[str, Weight] = {}
        for name in filter(sources.__contains__, self._state):
            try:
                for target, weight in self._converted(name, sources[name]).items():
                    if target in filled:
                        raise ModelError("the checkpoint has it twice")
                    self._set(target, weight)
                    filled[target] = weight
            except ModelError as error:
                raise ModelError(f"cannot read {name}: {error}") from error
        for pair in self._tied.items():
            for target, source in pair, pair[::-1]:
                if target not in filled and source in filled:
                    filled[target] = filled[source]
                    is_plain = isinstance(filled[source], torch.Tensor)
                    self._set(target, getattr(*self._owner(source)) if is_plain else filled[source])
        # A family may declare a buffer optional. It then keeps its initial value.
        optional = self._model._keys_to_ignore_on_load_missing or ()
        return [
            name
            for name, old in self._state.items()
            if name not in filled and (old.is_meta or not any(re.search(x, name) for x in optional))
        ]

    def _shape(self, name: str) -> tuple[int, ...]:
        """A tensor's shape in the model; for a matmul's weight, always as [..., N, K]."""
        old, (module, leaf) = self._state[name], self._owner(name)
        is_matrix = old.ndim > 1 and leaf in ("weight", *EXPERT_WEIGHTS)
        return tuple((old.mT if is_matrix and is_transposed(module) else old).shape)

    def _converted(self, name: str, group: list[tuple[Destination, _Stored]]) -> dict[str, Weight]:
        """Does for codes what transformers' converters do for plain tensors."""
        (destination, first), shape = group[0], self._shape(name)
        converter = destination.converter
        operations = converter.operations if converter else []
        kinds = [(type(x).__name__, getattr(x, "dim", None)) for x in operations]
        if kinds in ([("MergeModulelist", 0)], [("MergeModulelist", 0), ("Concatenate", 1)]):
            return {name: self._experts(name, [x for x in group if x[0].converter is converter])}
        if kinds in ([("Chunk", 0)], [("Split", 0)]):
            names = [
                name.replace(converter.target_patterns[0], x) for x in converter.target_patterns
            ]
            sizes = [self._shape(x)[0] for x in names]
            whole = self._weight(first, (sum(sizes), *shape[1:]))
            if whole.shape[0] != sum(sizes):
                raise ModelError(f"{first.key} does not fit config.json")
            pieces = (
                split_rows(whole, sizes) if isinstance(whole, Quantized) else whole.split(sizes)
            )
            return dict(zip(names, pieces, strict=True))
        if kinds and all(x.parts.keys() == {"weight"} for _, x in group):
            return self._by_transformers(name, converter, group)
        if kinds:
            raise ModelError(f"transformers' {kinds[0][0]} of {first.key} is not supported")
        if len(shape) == 3 and first.parts.keys() - {"weight", "blocks", "scales"}:
            return {name: self._stacked_experts(name, first)}
        return {name: self._weight(first, shape)}

    def _by_transformers(
        self, name: str, converter: Any, group: list[tuple[Destination, _Stored]]
    ) -> dict[str, Weight]:
        """For tensors that were not quantized, such as the filters that a hybrid model joins."""
        tensors: dict[Any, Any] = defaultdict(list)
        for destination, stored in group:
            if holds_codes(tensor := stored.parts.pop("weight")):
                raise ModelError(f"config.json does not explain the codes of {stored.key}")
            tensors[destination.pattern].append(tensor)
        sources, targets = converter.source_patterns, converter.target_patterns
        context = {"full_layer_name": name, "model": self._model, "config": self._model.config}
        with as_model_error("it does not fit config.json"):
            for operation in converter.operations:
                tensors = operation.convert(
                    tensors, source_patterns=sources, target_patterns=targets, **context
                )
        return {name.replace(targets[0], key): x for key, x in tensors.items()}

    def _weight(self, stored: _Stored, shape: tuple[int, ...]) -> Weight:
        layer = stored.key.removesuffix(".weight")
        try:
            is_matrix = len(shape) == 2 or "blocks" in stored.parts
            if is_matrix and (weight := self._read(stored.parts, *shape[-2:])):
                return weight.check(layer)
            return stored.parts.pop("weight")
        except KeyError as error:
            raise ModelError(f"{layer} lacks its {error.args[0]}") from error

    def _experts(self, name: str, group: list[tuple[Destination, _Stored]]) -> Weight:
        """Stacks a weight that is stored as separate linear layers for each expert."""
        (count, n, k), patterns = self._shape(name), group[0][0].converter.source_patterns
        columns = [[x for where, x in group if where.pattern == pattern] for pattern in patterns]
        for column in columns:
            if [x.key.split(".")[-3] for x in column] != [str(i) for i in range(count)]:
                raise ModelError(f"the checkpoint does not have all layers of {count} experts")
        shape = (n // len(patterns), k)
        experts = [[self._weight(x, shape) for x in row] for row in zip(*columns, strict=True)]
        return self._joined(name, experts)

    def _stacked_experts(self, name: str, stored: _Stored) -> Weight:
        """Reads a weight whose codes and scales are stored with a leading axis of experts."""
        count, n, k = self._shape(name)
        if is_transposed(self._owner(name)[0]):
            raise ModelError("codes that are stacked as [experts, K, N] are not supported")
        stacked = {part: x for part, x in stored.parts.items() if x.shape[:1] == (count,)}
        stacked.pop("weight_shape", None), stored.parts.pop("weight_shape", None)
        each = [
            _Stored(stored.key, {part: x[i] for part, x in stacked.items()}) for i in range(count)
        ]
        weight = self._joined(name, [[self._weight(x, (n, k))] for x in each])
        for part in stacked.keys() - each[0].parts.keys():
            del stored.parts[part]
        return weight

    def _joined(self, name: str, experts: list[list[Any]]) -> Weight:
        kinds = {isinstance(part, Quantized) for expert in experts for part in expert}
        if len(kinds) > 1:
            raise ModelError("only some of its experts are quantized")
        if kinds == {True}:
            return of_experts(experts)
        plain = torch.stack([torch.cat(expert) for expert in experts])
        return plain.mT if is_transposed(self._owner(name)[0]) else plain

    def _set(self, name: str, new: Weight) -> None:
        old, (module, leaf) = self._state[name], self._owner(name)
        if isinstance(new, Quantized):
            install(module, leaf, new)
            return
        if new.shape != old.shape:
            raise ModelError("it does not fit config.json")
        if old.is_floating_point() and holds_codes(new):
            raise ModelError(f"config.json does not explain its codes in {new.dtype}")
        new = new.to(torch.float32 if any(re.search(x, name) for x in self._fp32) else old.dtype)
        is_wrapped = leaf in module._buffers or isinstance(new, nn.Parameter)
        setattr(module, leaf, new if is_wrapped else nn.Parameter(new, False))

    def _scale_activation(self, path: str, stored: _Stored) -> None:
        """AWQ's ScaledActivation: it divides by a scale that no linear layer could absorb."""
        modules = dict(self._model.named_modules())
        module = modules.get(path, modules.get(f"{self._model.base_model_prefix}.{path}"))
        if module is not None and not module.state_dict():
            module.register_buffer("scales", stored.parts.pop("weight").flatten())
            module.register_forward_hook(lambda own, _given, x: x / own.scales.to(x.dtype))
