"""The suite of sm_80's code, run on whichever later GPU is present, beside peers of the same age.

    python benchmarks/sm80.py    # Prints its rows as JSON lines.

Its times say nothing about an A100's.
"""

import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial

import torch

import cutlass_sm80
import relax_blas
import sm80_inputs
from marlin import Marlin
from relax_blas import ops
from relax_blas.host.devices import best_target
from workloads import BF16, GEMM_SUITES, Workload

INT4_SIZES = [(m, n, k) for n, k in ((28672, 4096), (4096, 14336)) for m in (64, 256, 4096)]
PLAIN = [each for each in GEMM_SUITES["plain"] if each.inputs[0][0][0] >= 128]


def int4(m: int, n: int, k: int) -> Workload:
    inputs = [([m, k], BF16), ([n, k // 2], "uint8"), ([n, k // sm80_inputs.GROUP], BF16)]
    in_relax = partial(ops.mm_quantized, zero_point=8, code="uint4")
    return Workload("int4", f"{m}, {n}, {k}", inputs, in_relax, sm80_inputs.exact)


def untuned(workload: Workload) -> Callable:
    """The generated kernel, as a function of the workload's inputs and its output."""
    offloaded = relax_blas.Offload(best_target(), ["cutlass"])(workload.module())
    (module,) = offloaded.attrs["external_mods"]
    function, main = module[module["get_symbol"]()], offloaded["main"]
    arguments = main.body.blocks[0].bindings[0].value.args[1].fields
    order = [list(main.params).index(argument) for argument in arguments]
    return lambda *tensors: function(*(tensors[index] for index in order), tensors[-1])


def measure(functions: dict[str, Callable], sets: list, wanted: torch.Tensor) -> dict[str, float]:
    output = torch.empty_like(wanted, dtype=torch.bfloat16)
    calls = {name: [partial(f, *x, output) for x in sets] for name, f in functions.items()}
    for name, own in calls.items():
        output.fill_(torch.nan)
        own[0]()
        sm80_inputs.check(output, wanted, name)
    return sm80_inputs.microseconds(calls)


def _row(workload: Workload, times: dict[str, float]) -> dict:
    rounded = {name: round(time, 2) for name, time in times.items()}
    return {"workload": workload.name, "size": workload.size, "microseconds": rounded}


def int4_row(size: tuple[int, int, int], ours: Callable, marlin: Marlin) -> dict:
    sets = sm80_inputs.input_sets(*size)
    times = measure({"untuned": ours}, sets, sm80_inputs.exact(*sets[0]))
    return _row(int4(*size), times | {"Marlin": marlin.microseconds(*size)})


def plain_row(workload: Workload, ours: Callable, peer: cutlass_sm80.Cutlass) -> dict:
    ((m, k), _), ((n, _), _) = workload.inputs
    sets = [workload.random_inputs("cuda") for _ in range(sm80_inputs.set_count(2 * (m + n) * k))]
    wanted = workload.in_torch(*(x.double() for x in sets[0]))
    times = measure({"untuned": ours, **peer.variants(m, n)}, sets, wanted)
    own, best = times.pop("untuned"), min(times, key=times.__getitem__)
    return _row(workload, {"untuned": own, "CUTLASS sm_80": times[best]}) | {"peer_tile": best}


def _measured() -> Iterator[dict]:
    with closing(Marlin()) as marlin:
        peer = cutlass_sm80.Cutlass(cutlass_sm80.build())
        yield from (int4_row(size, untuned(int4(*size)), marlin) for size in INT4_SIZES)
    yield from (plain_row(each, untuned(each), peer) for each in PLAIN)


def rows() -> Iterator[dict]:
    return rows_as_sm80(__file__)


def rows_as_sm80(script: str) -> Iterator[dict]:
    """From a process of its own, as TVM must be told the architecture before it is imported."""
    environment = {**os.environ, "RELAX_BLAS_RUN_AS": "sm_80"}
    output = subprocess.check_output([sys.executable, script], env=environment, text=True)
    return map(json.loads, output.splitlines())


if __name__ == "__main__":
    for row in _measured() if os.environ.get("RELAX_BLAS_RUN_AS") == "sm_80" else rows():
        print(json.dumps(row), flush=True)
