"""Replaces the calls that recurrent modules make, before torch traces them step by step."""

from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch.overrides import TorchFunctionMode

from .aten.recurrent import KINDS, is_kept_whole, kept_whole

_KIND_OF = {getattr(torch, kind): kind for kind in KINDS}


class KeepRecurrence(TorchFunctionMode):
    """For an export. Tracing the steps would also fix their number."""

    def __torch_function__(
        self, function: Callable[..., Any], _types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function in _KIND_OF and is_kept_whole(args):
            return kept_whole(_KIND_OF[function], *args)
        return function(*args, **kwargs or {})


def keep_recurrence(graph: fx.GraphModule) -> None:
    """For a graph of Dynamo's. Under autocast, torch's own operator decides on the dtypes."""
    if any(map(torch.is_autocast_enabled, ("cpu", "cuda"))):
        return
    for function, kind in _KIND_OF.items():
        for node in graph.graph.find_nodes(op="call_function", target=function):
            if is_kept_whole(node.args):
                node.target, node.args = kept_whole, (kind, *node.args)
    graph.recompile()
