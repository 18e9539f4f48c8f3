"""Keeps a model's floats constant under `dynamic=True`.

Dynamo then makes a tensor of each float that it reads, such as a norm's epsilon or attention's
scale, which kernels need as constants.
"""

import torch
from torch import fx
from torch._dynamo.exc import TensorifyScalarRestartAnalysis
from torch._dynamo.source import LocalSource
from torch._dynamo.symbolic_convert import TensorifyState
from torch._guards import CompileContext

# By frame and source. A float that is seen to change stays a tensor.
_first_values: dict[tuple[int, str], float] = {}
_fixed: set[str] = set()


def fix_floats(graph: fx.GraphModule) -> None:
    """Has Dynamo trace again, with the floats that are not arguments as guarded constants."""
    names = []
    for node in graph.graph.find_nodes(op="placeholder"):
        argument = node.meta.get("grapharg")
        if not getattr(argument, "pass_arg_as_tensor", False):
            continue
        number = getattr(node.meta["example_value"], "item_memo", None)
        if not isinstance(number, torch.SymFloat) or isinstance(argument.source, LocalSource):
            continue
        symbol = number.node
        place = CompileContext.current_compile_id().frame_id, repr(argument.source)
        is_unchanged = _first_values.setdefault(place, symbol.hint) == symbol.hint
        if is_unchanged and not TensorifyState.should_specialize(str(symbol._expr)):
            names.append(str(symbol._expr))
    for name in names:
        TensorifyState.specialize(name)
    if names:
        _fixed.update(names)
        raise TensorifyScalarRestartAnalysis


def release_floats() -> None:
    """Undoes `fix_floats` after compiling, or Dynamo would fix them in every later graph too."""
    TensorifyState.force_specializations -= _fixed
    _fixed.clear()
