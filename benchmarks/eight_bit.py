"""Linear layers with 8-bit activations beside vLLM's kernels, DeepGEMM and cuBLASLt, and models.

`$PYTHON_OF_VLLM` names the Python that has vLLM, if this one has not.
"""

import json
import subprocess
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import torch
import tvm
from tvm import relax

import eight_bit_peers as peers
from gemms import with_one_output_buffer
from relax_blas import ops
from timing import capture, replay_microseconds, take_turns
from vllm_contender import python_of_vllm

_LINEAR_SIZES = [(16, 6144, 4096), (256, 6144, 4096), (2048, 4096, 4096), (2048, 4096, 14336)]
_BLOCK_SIZES = [(64, 2048, 7168), (4096, 7168, 2048), (4096, 7168, 16384)]
_BMM_SIZES = [(128, 64, 512, 128), (16, 48, 1024, 4096), (16, 1024, 1024, 1024)]
_TURNS = 21
Ask = Callable[..., float]


@dataclass(frozen=True)
class Row:
    name: str
    kind: str
    sizes: tuple[int, ...]
    peer: str
    # vLLM's FP8 kernels always accumulate so.
    fast_accumulation: bool = False


ROWS = [
    *(Row("FP8 linear, dynamic scales", "fp8", x, "vLLM") for x in _LINEAR_SIZES),
    *(
        Row("FP8 linear, dynamic scales, fast accumulation", "fp8", x, "vLLM", True)
        for x in _LINEAR_SIZES
    ),
    *(Row("int8 linear, dynamic scales", "int8", x, "vLLM") for x in _LINEAR_SIZES),
    *(Row("FP8, block scales", "blocks", x, "DeepGEMM") for x in _BLOCK_SIZES),
    *(Row("FP8 bmm, a scale for each operand", "bmm", x, "cuBLASLt") for x in _BMM_SIZES),
]


def module_of(kind: str, operands: peers.Operands) -> tvm.IRModule:
    types = (relax.TensorType(x.shape, str(x.dtype).removeprefix("torch.")) for x in operands)
    given = [relax.Var(f"x{index}", each) for index, each in enumerate(types)]
    if kind in ("fp8", "int8"):
        codes, scales = ops.quantize(given[0], str(given[1].ty.dtype))
        result = (ops.mm_fp8 if kind == "fp8" else ops.mm_int8)(codes, given[1], scales, given[2])
    else:
        result = (ops.bmm_fp8 if kind == "bmm" else ops.mm_fp8)(*given)
    blocks = relax.BlockBuilder()
    with blocks.function("main", given):
        with blocks.dataflow():
            output = blocks.emit_output(result)
        blocks.emit_func_output(output)
    return blocks.get()


@contextmanager
def vllm_process() -> Iterator[Ask]:
    command = [*python_of_vllm(), peers.__file__]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as process:

        def ask(*request: object) -> float:
            print(json.dumps(request), file=process.stdin, flush=True)
            for line in process.stdout:
                if line.startswith("answer "):
                    return float(line.split()[1])
            raise RuntimeError("vLLM's process has ended; set PYTHON_OF_VLLM")

        yield ask


def _timer(function: Callable, sets: list) -> Callable[[], float]:
    graph = capture(run := partial(peers.cycle, function, sets))
    # A graph does not keep its operands.
    return lambda _kept=run: replay_microseconds(graph) / peers.LAUNCHES


def prepared(row: Row, ask: Ask) -> Callable[[], dict]:
    """Compiles and checks the row's contenders. The result times them."""
    sets = peers.operand_sets(row.kind, *row.sizes)
    error = partial(peers.relative_error, row.kind, sets[0])
    ours = with_one_output_buffer(
        module_of(row.kind, sets[0]), fast_accumulation=row.fast_accumulation
    )
    own_sets = [[*map(tvm.runtime.from_dlpack, operands)] for operands in sets]
    errors = {"untuned": error(torch.from_dlpack(ours(*own_sets[0])))}
    timers = {"untuned": _timer(ours, own_sets)}
    if row.kind == "bmm":
        peer = peers.cublaslt_bmm(*row.sizes)
        errors[row.peer], timers[row.peer] = error(peer(*sets[0])), _timer(peer, sets)
    else:
        timers[row.peer] = partial(ask, "time", row.kind, *row.sizes)
        errors[row.peer] = ask("error", row.kind, *row.sizes)

    def measure() -> dict:
        return {
            "workload": row.name,
            "size": ", ".join(map(str, row.sizes)),
            "microseconds": {name: round(x, 2) for name, x in take_turns(timers, _TURNS).items()},
            "relative_error": {name: float(f"{x:.3g}") for name, x in errors.items()},
        }

    return measure


def rows() -> Iterator[dict]:
    with vllm_process() as ask:
        for row in ROWS:
            yield prepared(row, ask)()
