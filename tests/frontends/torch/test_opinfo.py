"""torch's OpInfo database against eager, for each operator that the manual claims."""

import random

import pytest

from support import opinfo

pytestmark = pytest.mark.filterwarnings("ignore")


def test_a_seeded_sample(target):
    draw = random.Random(0)
    names = draw.sample([x for x in opinfo.CLAIMED if x not in opinfo.RARER], 40)
    samples = [
        x for name in names for x in opinfo.samples_of(name, draw.choice(opinfo.DTYPES[:4]), 1)
    ]
    assert len(samples) >= 25
    assert opinfo.faults(samples, target) == []


def test_the_rarer_ones(target):
    samples = [x for name in opinfo.RARER for x in opinfo.samples_of(name, "float32", 1)]
    assert len(samples) == len(opinfo.RARER)
    assert opinfo.faults(samples, target) == []


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", opinfo.CLAIMED)
def test_every_operator(target, name):
    samples = [each for dtype in opinfo.DTYPES for each in opinfo.samples_of(name, dtype, 12)]
    assert samples
    assert opinfo.faults(samples, target) == []
