"""Traces a model as `start` and `extend`, which hand on the tensors of its own dynamic cache.

It serves the models that need the cache's length as a Python number, or that keep more than keys
and values. Both functions return the last logits and then the cache's tensors.
"""

import copy
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from transformers import cache_utils

from ..frontends.errors import ModelError
from ..frontends.torch.importer import exported
from .packed_layers import cache_argument

# Whatever differs between the caches of two such prompts follows the length.
_SHORTER, _LONGER = 5, 7


def _mapped(x: Any, function: Callable[[Any], Any]) -> Any:
    """A copy of a cache, with `function` of each of its tensors and integers."""
    if isinstance(x, torch.Tensor | torch.SymInt) or type(x) is int:
        return function(x)
    if type(x) in (list, tuple):
        return type(x)(_mapped(each, function) for each in x)
    if type(x) is dict:
        return {name: _mapped(each, function) for name, each in x.items()}
    if not isinstance(x, type) and any(
        each.__module__ == cache_utils.__name__ for each in type(x).__mro__
    ):
        x = copy.copy(x)
        vars(x).update(_mapped(dict(vars(x)), function))
    return x


def _leaves(cache: Any) -> list[Any]:
    found: list[Any] = []
    _mapped(cache, found.append)
    return found


def _tensors(cache: Any) -> list[torch.Tensor]:
    return [x for x in _leaves(cache) if isinstance(x, torch.Tensor) and x.shape != (0,)]


def _searchsorted(sequence: Any, values: Any, right: bool = False, out_int32: bool = False) -> Any:
    sequence, values = sequence[..., None, :], values[..., None]
    before = sequence <= values if right else sequence < values
    return before.sum(-1, dtype=torch.int32 if out_int32 else torch.int64)


def _cummax(x: Any, dim: int) -> Any:
    x, places = x.movedim(dim, -1), torch.arange(x.shape[dim], device=x.device)
    # The first element stands in for those after each place.
    earlier = torch.where(places <= places[:, None], x[..., None, :], x[..., None, :1])
    values = earlier.amax(-1, keepdim=True)
    indices = (places * ((places <= places[:, None]) & (earlier == values))).amax(-1)
    return values[..., 0].movedim(-1, dim), indices.movedim(-1, dim)


class _SpelledOut(torch.overrides.TorchFunctionMode):
    """Sparse attention's indexers use these. Comparing all pairs costs no more than attention."""

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        own: dict[Any, Any] = {torch.searchsorted: _searchsorted, torch.Tensor.cummax: _cummax}
        return own.get(function, function)(*args, **kwargs or {})


class _Start(torch.nn.Module):
    def __init__(self, model: Any, length: int) -> None:
        super().__init__()
        self.model, self.length = model, length

    def forward(self, ids: torch.Tensor) -> tuple[torch.Tensor, ...]:
        logits, cache = self.run(ids, self.first_cache())
        return logits, *_tensors(cache)

    def first_cache(self) -> Any:
        """None lets the model make its own. A sliding window keeps all, and is only a mask."""
        cache = cache_utils.DynamicCache(config=self.model.config)
        sliding = [x for x in cache.layers if getattr(x, "is_sliding", False)]
        for layer in sliding:
            layer.sliding_window = self.length + 2
        return cache if sliding else None

    def run(self, ids: torch.Tensor, cache: Any) -> tuple[torch.Tensor, Any]:
        name, options = cache_argument(self.model), dict[str, Any](use_cache=True)
        if "logits_to_keep" in inspect.signature(self.model.forward).parameters:
            options["logits_to_keep"] = 1
        with _SpelledOut():
            results = self.model(input_ids=ids, **{name: cache}, **options)
        if not isinstance(cache := results.get(name), cache_utils.Cache):
            raise ModelError("it returns no cache")
        return results.logits[:, -1].float(), cache


class _Extend(_Start):
    def __init__(self, model: Any, length: int, shorter: Any, longer: Any) -> None:
        super().__init__(model, length)
        self._cache, self._shorter = _mapped(longer, _outline), _leaves(_mapped(shorter, _outline))
        pairs = zip(_tensors(shorter), _tensors(longer), strict=True)
        # For each tensor, the axes that have an element for each token.
        self.axes = [[*_growing(x.shape, y.shape)] for x, y in pairs]

    def forward(self, ids: torch.Tensor, tensors: list[torch.Tensor]) -> tuple[torch.Tensor, ...]:  # type: ignore[override]
        pairs = [*zip(tensors, self.axes, strict=True)]
        past = next((x.shape[axes[0]] for x, axes in pairs if axes), None)
        # A layer may write to a state of a fixed size.
        given, shorter = (x if axes else x.clone() for x, axes in pairs), iter(self._shorter)

        def filled(x: Any) -> Any:
            other = next(shorter)
            if isinstance(x, torch.Tensor):
                return next(given) if x.shape != (0,) else ids.new_empty(0, dtype=x.dtype)
            return past if [*_growing([other], [x])] else x

        logits, cache = self.run(ids, _mapped(self._cache, filled))
        return logits, *_tensors(cache)


def _outline(x: Any) -> Any:
    return torch.empty(x.shape, dtype=x.dtype, device="meta") if torch.is_tensor(x) else x


def _growing(shorter: Any, longer: Any) -> Iterator[int]:
    for axis, sizes in enumerate(zip(shorter, longer, strict=True)):
        if sizes == (_SHORTER, _LONGER):
            yield axis
        elif sizes[0] != sizes[1]:
            raise ModelError("its cache does not grow by one entry for each token")


def export_dynamic(model: Any, length: int) -> tuple[dict[str, Any], int]:
    """The two programs by name, and the vocabulary's size."""

    def ids(count: int) -> torch.Tensor:
        return torch.zeros(1, count, dtype=torch.int64, device=model.device)

    start = _Start(model, length)
    with torch.no_grad(), FakeTensorMode(allow_non_fake_inputs=True):
        (_, shorter), (logits, longer) = (
            start.run(ids(count), start.first_cache()) for count in (_SHORTER, _LONGER)
        )
    extend, past = _Extend(model, length, shorter, longer), torch.export.Dim("past", max=length - 1)
    tensors = [torch.empty(x.shape, dtype=x.dtype, device=model.device) for x in _tensors(longer)]
    sizes = [dict.fromkeys(axes, past) for axes in extend.axes]
    programs = {
        "start": exported(start, (ids(_LONGER),), ({1: torch.export.Dim("prompt", max=length)},)),
        "extend": exported(extend, (ids(1), tensors), (None, sizes)),
    }
    return programs, logits.shape[1]
