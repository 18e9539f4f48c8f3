"""Times Marlin, vLLM's kernel for 4-bit weights, in a process of its own.

vLLM needs another tvm-ffi than TVM does. `$PYTHON_OF_VLLM` may name a Python that has it.
"""

import os
import subprocess
import sys
from collections.abc import Callable
from functools import partial

import torch

import sm80_inputs
from vllm_contender import python_of_vllm


class Marlin:
    def __init__(self) -> None:
        self._process = subprocess.Popen(
            [*python_of_vllm(), __file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env={**os.environ, "VLLM_NO_USAGE_STATS": "1"},
        )

    def microseconds(self, m: int, n: int, k: int) -> float:
        print(m, n, k, file=self._process.stdin, flush=True)
        for line in self._process.stdout:  # vLLM logs there too.
            if line.startswith("microseconds "):
                return float(line.split()[1])
        raise RuntimeError("Marlin's process has ended; is vLLM installed?")

    def close(self) -> None:
        self._process.communicate()


def _layer(codes: torch.Tensor, scales: torch.Tensor) -> Callable:
    n, k, none = len(codes), 2 * codes.shape[1], codes.new_empty(0, dtype=torch.int32)
    as_gptq = codes.view(torch.int32).T.contiguous()
    return partial(
        marlin_utils.apply_gptq_marlin_linear,
        weight=_custom_ops.gptq_marlin_repack(as_gptq, none, k, n, 4),
        weight_scale=marlin_utils.marlin_permute_scales(
            scales.T.contiguous(), k, n, sm80_inputs.GROUP
        ),
        weight_zp=none,
        g_idx=none,
        g_idx_sort_indices=none,
        workspace=marlin_utils.marlin_make_workspace_new(codes.device),
        wtype=scalar_types.uint4b8,
        output_size_per_partition=n,
        input_size_per_partition=k,
        is_k_full=True,
    )


def _serve() -> None:
    for line in sys.stdin:
        sets = sm80_inputs.input_sets(*map(int, line.split()))
        calls = [partial(_layer(*weight), x) for x, *weight in sets]
        sm80_inputs.check(calls[0](), sm80_inputs.exact(*sets[0]), "Marlin")
        print("microseconds", sm80_inputs.microseconds({"": calls})[""], flush=True)


if __name__ == "__main__":
    from vllm import _custom_ops
    from vllm.model_executor.layers.quantization.utils import marlin_utils
    from vllm.scalar_type import scalar_types

    _serve()
