"""What a compiled function takes and returns. docs/deployment.md specifies the stored form."""

import json
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass

# A library's function that returns the interfaces of the others, as JSON.
INTERFACES = "relax_blas_interfaces"

Shape = tuple[int | str | None, ...]


@dataclass(frozen=True)
class TensorInfo:
    """An input or an output. A size is a number, an axis's name, a formula, or None if unknown."""

    name: str
    dtype: str
    shape: Shape

    def __str__(self) -> str:
        sizes = ", ".join("?" if size is None else str(size) for size in self.shape)
        return f"{self.dtype}[{sizes}]"


@dataclass(frozen=True)
class Interface:
    inputs: tuple[TensorInfo, ...]
    # None if the library does not list them.
    outputs: tuple[TensorInfo, ...] | None
    # The positions of the inputs that a call may write to.
    written: tuple[int, ...]
    # The positions of the outputs that share no memory with an input, a constant or each other.
    owned: tuple[int, ...] = ()


def output_name(position: int) -> str:
    """For an output that its model does not name."""
    return f"output{position}"


def size_text(printed: str) -> str:
    """A symbolic size as TVM prints it, without the dtypes of its numbers."""
    return re.sub(r"T\.int64\((-?\d+)\)", r"\1", printed)


def to_json(interfaces: Mapping[str, Interface]) -> str:
    return json.dumps({name: asdict(each) for name, each in interfaces.items()})


def from_json(text: str) -> dict[str, Interface]:
    def tensors(listed: list[dict]) -> tuple[TensorInfo, ...]:
        return tuple(TensorInfo(x["name"], x["dtype"], tuple(x["shape"])) for x in listed)

    return {
        name: Interface(
            tensors(x["inputs"]), tensors(x["outputs"]), tuple(x["written"]), tuple(x["owned"])
        )
        for name, x in json.loads(text).items()
    }
