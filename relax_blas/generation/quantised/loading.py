"""Fills a model from a quantised checkpoint, without ever holding a weight at its full width."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn

from ...errors import ModelError
from .formats import Reader
from .weights import EXPERT_PARTS, Quantised, install, is_transposed, of_experts

# These would change what a layer computes.
_UNREAD = (".act.scales", ".pre_quant_scale")


def without_weights(make: Any) -> Any:
    """`make()` with parameters that hold no data. Its buffers are computed as ever."""

    def hollow(_module: nn.Module, _name: str, x: nn.Parameter) -> nn.Parameter:
        return x if x.is_meta else nn.Parameter(x.to("meta"), requires_grad=False)

    with nn.modules.module.register_module_parameter_registration_hook(hollow):
        return make()


class Checkpoint:
    def __init__(self, shards: Iterable[Path], read: Reader) -> None:
        self._read = read
        self._layers: dict[str, dict[str, torch.Tensor]] = defaultdict(dict)
        for path in shards:
            for key, tensor in safetensors.torch.load_file(path).items():
                layer, _, name = key.replace(".block_sparse_moe.", ".mlp.").rpartition(".")
                self._layers[layer][name] = tensor
                if key.endswith(_UNREAD):
                    raise ModelError(f"scales for activations, as {key}, are not supported")

    def fill(self, model: Any) -> list[str]:
        """Returns the names of the parameters that it lacks."""
        stored, prefix = model.state_dict(), f"{model.base_model_prefix}."
        for path, module in list(model.named_modules()):
            layer = path if path in self._layers else path.removeprefix(prefix)
            for name, old in [*module._parameters.items(), *module._buffers.items()]:
                if f"{path}.{name}".lstrip(".") in stored:
                    try:
                        self._fill(module, name, old, layer if layer in self._layers else path)
                    except KeyError as error:
                        raise ModelError(f"{path} lacks its {error.args[0]}") from error
                    except ModelError as error:
                        raise ModelError(f"cannot read {path}: {error}") from error
        last = model.get_output_embeddings()
        if (
            model.config.tie_word_embeddings
            and last._parameters.get("weight", torch.ones(())).is_meta
        ):
            last.weight = model.get_input_embeddings().weight
        return [name for name, x in model.named_parameters() if x.is_meta]

    def _fill(self, module: nn.Module, name: str, old: torch.Tensor, path: str) -> None:
        layer, new = self._layers.get(path, {}), None
        if old.ndim > 1 and (name == "weight" or name in EXPERT_PARTS):
            n, k = (old.mT if is_transposed(module) else old).shape[-2:]
            if name == "weight":
                new = self._read(layer, n, k)
            elif merged := {
                x.removeprefix(f"{name}_"): y for x, y in layer.items() if x.startswith(name)
            }:
                merged |= {"weight": layer[name]} if name in layer else {}
                new = self._read(merged, n, k)
            else:
                new = self._experts(path, name, len(old), n, k)
        if isinstance(new, Quantised):
            install(module, name, new.check(f"{path}.{name}"), is_transposed(module))
        elif (new := layer.get(name) if new is None else new) is not None:
            if new.shape != old.shape:
                raise ModelError(f"its {name} does not fit config.json")
            if old.is_floating_point() and (new.itemsize == 1 or not new.is_floating_point()):
                raise ModelError(f"config.json does not explain its {name} in {new.dtype}")
            new = new.to(old.dtype)
            setattr(module, name, nn.Parameter(new, False) if name in module._parameters else new)

    def _experts(self, path: str, name: str, count: int, n: int, k: int) -> Any:
        """A checkpoint has each expert as linear layers of its own."""
        spellings = (x for x in EXPERT_PARTS[name] if f"{path}.0.{x[0]}" in self._layers)
        if not (parts := next(spellings, None)):
            return None
        layers = [[self._layers[f"{path}.{index}.{x}"] for x in parts] for index in range(count)]
        experts = [[self._read(x, n // len(parts), k) for x in expert] for expert in layers]
        read = [[part.check(path) for part in expert if part] for expert in experts]
        if not any(read):
            return torch.stack([torch.cat([x["weight"] for x in expert]) for expert in layers])
        if any(len(expert) < len(parts) for expert in read):
            raise ModelError("some of its experts are missing, or are not quantised")
        return of_experts(read)
