"""onnx's own test cases: each gives its result, or is listed as refused and is so."""

import random
from fnmatch import fnmatchcase
from pathlib import Path

import ml_dtypes
import pytest
from onnx.reference import ReferenceEvaluator

from relax_blas.frontends.errors import ModelError
from support.onnx_nodes import FEEDS, MODULES, assert_same, build, cases_in, prepared

# The ends of the names of cases that TVM alone gets wrong, or cannot compile.
ALWAYS = {
    "attention": "4d_with_past_and_present_qk_matmul_bias",
    "bitshift": "shift_ge_width",
    "clip": "min_greater_than_max",
    "constantofshape": "float_ones",
    "logsoftmax": "small_log_probability_float32_axis_0",
    "reducemax": "bool_inputs",
}
SLOW_TO_MAKE = ("lppool", "maxpool")
CPU_ONLY = ("compress", "nonmaxsuppression", "nonzero", "roialign", "unique")
# Patterns of MODULE/CASE/FEEDS. They match every case that is refused, and no other.
REFUSED = Path(__file__).with_name("refused_node_cases.txt").read_text().split()


def check(module, case, feeds, target):
    name = f"{module}/{case.name.removeprefix('test_')}/{feeds}"
    is_listed = any(fnmatchcase(name, pattern) for pattern in REFUSED)
    assert is_imported(case, FEEDS[feeds], target) != is_listed, name


def is_imported(case, feeds, target):
    model, inputs, expected = prepared(case, feeds)
    try:
        main = build(model, target)
    except ModelError:
        return False
    actual = main(*inputs)
    if case.name.startswith("test_bernoulli"):  # The result on record is one random draw.
        assert [(x.dtype, x.shape) for x in actual] == [(x.dtype, x.shape) for x in expected]
        return True
    try:
        assert_same(actual, expected, case.rtol, case.atol, case.name)
    except AssertionError:
        names = [each.name for each in model.graph.input]
        if case.name.startswith("test_attention") and actual[0].dtype.itemsize == 2:
            # The result on record rounds every step to half precision, and is the further off.
            whole = case.name.partition("_expanded")[0]
            operator = next(each for each in cases_in("attention") if each.name == whole)
            model, inputs, _ = prepared(operator, FEEDS["all"])
            wide = [x.astype("float64") if "float" in x.dtype.name else x for x in inputs]
            given = dict(zip([each.name for each in model.graph.input], wide, strict=True))
            exact = ReferenceEvaluator(model).run(None, given)
            step = float(ml_dtypes.finfo(actual[0].dtype).eps)
            assert_same([x.astype("float64") for x in actual], exact, step, case.atol, case.name)
            return True
        if case.name.startswith("test_dft"):
            # The result on record has float32's noise where the exact one is zero.
            whole, wide = prepared(case, None)[:2]
            wide = [x.astype("float64") if x.dtype == "float32" else x for x in wide]
            given = dict(zip([each.name for each in whole.graph.input], wide, strict=True))
            exact = ReferenceEvaluator(whole).run(None, given)
            assert_same([x.astype("float64") for x in actual], exact, case.rtol, case.atol)
            return True
        if "_expanded" not in case.name:
            raise
        # The result on record is the operator's. Spelled out in steps, each of which rounds, it
        # can have another.
        in_steps = ReferenceEvaluator(model).run(None, dict(zip(names, inputs, strict=True)))
        assert_same(actual, in_steps, case.rtol, case.atol, case.name)
    return True


@pytest.mark.parametrize("module", ALWAYS)
def test_known_faults(target, module):
    cases = [case for case in cases_in(module) if case.name.endswith(ALWAYS[module])]
    if not cases:
        pytest.skip("this release of onnx has no such case")
    assert is_imported(cases[0], FEEDS["first"], target)


def test_a_sample(target):
    generator = random.Random(0)
    left_out = SLOW_TO_MAKE + (CPU_ONLY if target.kind.name == "cuda" else ())
    for module in generator.sample(MODULES, 60):
        if module not in left_out and (cases := cases_in(module)):
            feeds = generator.choice(list(FEEDS))
            check(module, generator.choice(cases), feeds, target)


@pytest.mark.exhaustive
@pytest.mark.parametrize("feeds", FEEDS)
@pytest.mark.parametrize("module", MODULES)
def test_all(module, feeds):
    for case in cases_in(module):
        check(module, case, feeds, "llvm")
