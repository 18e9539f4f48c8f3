"""Finds the weights and buffers that exported programs share."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import fx
from torch.export.graph_signature import InputKind, OutputKind
from tvm import relax

from ..common.entry_points import Held
from .aten import memory_order
from .aten.translator import dtype_name, identity


def placeholders(program: Any) -> Iterator[tuple[fx.Node, Any, Any]]:
    """Each placeholder with its input spec, and its tensor unless it is a user's input."""
    tensors = {**program.state_dict, **program.constants}
    nodes = program.graph.find_nodes(op="placeholder")
    for node, spec in zip(nodes, program.graph_signature.input_specs, strict=True):
        yield node, spec, None if spec.kind == InputKind.USER_INPUT else tensors.get(spec.target)


class HeldTensors:
    """The model's tensors that become parameters: written buffers first, then any weights."""

    def __init__(self, programs: list[Any], takes_weights: bool) -> None:
        names: dict[Any, str] = {}
        tensors, written, read = {}, set(), set()
        for program in programs:
            outputs = program.graph_signature.output_specs
            targets = {x.target for x in outputs if x.kind != OutputKind.USER_INPUT_MUTATION}
            for node, spec, tensor in placeholders(program):
                if isinstance(tensor, torch.Tensor) and tensor.layout == torch.strided:
                    key = identity(tensor)
                    names.setdefault(key, spec.target)
                    tensors[key] = tensor
                    if spec.target in targets:
                        written.add(key)
                    # What a checkpoint leaves out, such as rotary frequencies, stays a constant.
                    elif takes_weights and node.users and spec.target in program.state_dict:
                        read.add(key)
        self._held: dict[Any, Held] = {}
        self.tensors: dict[str, torch.Tensor] = {}
        for key in sorted(
            (x for x in names if x in written | read), key=lambda x: x not in written
        ):
            name, order = names[key], memory_order(tensors[key])
            if order != sorted(order):
                name += f".permute({', '.join(map(str, order))})"
            stored = self.tensors[name] = tensors[key].permute(order)
            ty = relax.TensorType(list(stored.shape), dtype_name(stored.dtype))
            self._held[key] = Held(name, ty, key in written)

    @property
    def listed(self) -> list[Held]:
        return list(self._held.values())

    def name_of(self, tensor: Any) -> str | None:
        is_dense = isinstance(tensor, torch.Tensor) and tensor.layout == torch.strided
        held = self._held.get(identity(tensor)) if is_dense else None
        return held.name if held else None
