"""Paged attention's scheduler, its write and its sm80 kernel, run on the CPU."""

from functools import partial

import numpy as np
import pytest

from relax_blas.backends import BACKENDS
from support.paged_attention import Layer, Step

pytestmark = pytest.mark.skipif(
    bool(BACKENDS["cutlass"].missing_tool()), reason="needs CUDA's headers"
)


def test_every_key_counts_once_in_any_mix(emulator, cpu):
    """In float32, one key too many or too few is far beyond the tolerance."""
    layer = Layer(6, 2, 4, dtype="float32", window=500, chunk=700, sinks=True, alibi=True)
    main, splits = emulator.function(layer.imported(), "sm80 32x32/1 s2 r1"), set()
    for seed, sm_count in enumerate([1, 3, 7, 30]):
        random = np.random.default_rng(seed)
        counts = random.choice([0, 1, 1, 2, 12, 25], 4)
        sequences = [(n, n + random.choice([0, 60, 450, 640, 800])) for n in counts]
        sequences += [(0, 0)] * 30 * (seed % 2) + [(1, 690)]
        Step(layer, sequences, gap=0, seed=seed).check(cpu, partial(main, sm_count=sm_count))
        splits.update(emulator.workspace.view("int32")[1 : 1 + sm_count])
    assert {0, 2} <= splits and max(splits) > 3


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("layer", "tactic"),
    [
        (Layer(3, 1, 64, 24, rotary=32, norm=True), "sm80 64x32/1 s1.5 r1 w32"),
        (Layer(3, 1, 48, 128, fp8=True), "sm80 64x32/1 s3 r1 w32"),
    ],
)
def test_tensor_cores(emulator, cpu, layer, tactic):
    main = partial(emulator.function(layer.imported(), tactic), sm_count=3)
    Step(layer, [(1, 400), (23, 65)]).check(cpu, main)
