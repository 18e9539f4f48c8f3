"""The reference with which paged attention is checked before it is first chosen."""

from dataclasses import replace

import numpy as np
import pytest

import relax_blas
from relax_blas.backends import BACKENDS
from relax_blas.descriptions.sizes import SIZE_OPERATORS
from relax_blas.matching.functions import recover
from relax_blas.tuning.paged_attention_reference import PagedAttentionReference
from relax_blas.tuning.trials import made_up_arguments
from support.cuda_emulator import Emulator
from support.paged_attention import LAYERS, Layer
from support.platforms import cuda_target

# The default run has a sample in the tests of `selftest`.
pytestmark = pytest.mark.exhaustive


def described(layer, target, backend):
    functions = relax_blas.Partition(target, [backend])(layer.imported()).functions.values()
    found = (recover(each)[0] for each in functions if "Codegen" in each.attrs)
    return next(each for each in found if each.kind == "paged_attention")


def check(attention, run):
    """`run` takes the arguments as arrays, and returns them as they are afterwards."""
    free = {*attention.m.symbols, *attention.pages.symbols, *attention.table_width.symbols}
    symbols = []
    for index, symbol in enumerate(attention.signature.symbols):
        if symbol.op == "axis":
            symbols.append(12 if index in free else 4)
        else:
            symbols.append(
                SIZE_OPERATORS[symbol.op](*(x.value(symbols) for x in (symbol.left, symbol.right)))
            )
    inputs, specs = made_up_arguments(attention, symbols)
    outputs = [np.zeros(shape, dtype) for dtype, shape in specs[len(inputs) :]]
    after = run([*map(np.copy, inputs), *outputs])
    results = [after[index] for index in attention.signature.written]
    reference = PagedAttentionReference(attention, symbols, inputs)
    assert reference.accepts(results)
    for index, result in enumerate(results):
        assert not reference.accepts(
            [*results[:index], np.roll(result, 1, -1), *results[index + 1 :]]
        )


@pytest.mark.parametrize("name", LAYERS)
def test_it_tells_right_from_wrong(cpu, name):
    def run(arrays):
        tensors = cpu.tensors(arrays)
        cpu.function_of(attention)(*tensors)
        return [tensor.numpy() for tensor in tensors]

    attention = described(LAYERS[name], cpu.target, "cblas")
    check(attention, run)


@pytest.mark.skipif(bool(BACKENDS["cutlass"].missing_tool()), reason="needs CUDA's headers")
@pytest.mark.parametrize("layer", [Layer(3, 1, 64, 24), Layer(3, 1, 64, 32, int8=True)])
def test_with_a_norm_and_a_rotary_embedding(tmp_path, layer):
    def run(arrays):
        Emulator(tmp_path).call(attention, arrays, "sm80 64x32/1 s2 r1 w32", sm_count=3)
        return arrays

    attention = described(replace(layer, rotary=32, norm=True), cuda_target(), "cutlass")
    assert attention.query_rotation and attention.key_rotation
    assert bool(attention.quantization) == layer.int8
    check(attention, run)
