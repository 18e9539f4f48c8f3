"""Exports 1-D max pooling as 2-D, since torch's own check of its arguments fixes their sizes."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode


class KeepLengthsDynamic(TorchFunctionMode):
    def __torch_function__(
        self, function: Callable[..., Any], _types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        is_pool = function in (F.max_pool1d, torch.max_pool1d)
        return (_max_pool1d if is_pool else function)(*args, **kwargs or {})


def _max_pool1d(
    input: torch.Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> torch.Tensor:
    """It has the parameters of `F.max_pool1d`, which passes a call for indices on elsewhere."""
    given = kernel_size, stride or kernel_size, padding, dilation
    pairs = (
        (first, *each) if isinstance(each, tuple | list) else (first, each)
        for first, each in zip((1, 1, 0, 1), given, strict=True)
    )
    return torch.max_pool2d(input.unsqueeze(-2), *pairs, ceil_mode).squeeze(-2)
