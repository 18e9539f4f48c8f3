"""The versions of operators that later opsets replaced, against onnxruntime."""

import re

import numpy as np
import onnx
import pytest
from tvm_ffi import structural_equal

from relax_blas import from_onnx
from relax_blas.frontends.errors import ModelError
from support.functions import normal
from support.onnx_nodes import (
    MODULES,
    assert_as_onnxruntime,
    assert_same,
    build,
    by_onnxruntime,
    cases_in,
    model_of,
    prepared,
)

IMAGE = normal("float32", x=(2, 3, 5, 4))
SCALES = {"whole": [1, 1, 2, 3], "fractional": [1, 1, 1.5, 2.7], "shrinking": [1, 1, 0.6, 0.5]}
# Where onnxruntime departs from onnx's recorded results: it gives FP8 as bytes, a pool's `auto_pad`
# ignores dilations, a masked score is finite, it draws other random numbers, its normalization by
# a variance of 0 is NaN, and its DFT is off by up to 3e-4.
DEVIATIONS = "FLOAT8|averagepool.*dilations_same|qk_matmul.*causal|bernoulli|mvn_zero_variance|dft"


def test_upsample_repeats_each_element(target):
    inputs = {"x": np.float32([0, 1, 2])}
    main = build(model_of("y = Upsample<scales = [2.0]>(x)", inputs, opset=7), target)
    assert main(inputs["x"])[0].tolist() == [0, 0, 1, 1, 2, 2]


@pytest.mark.parametrize("opset", [7, 9, 10, 11])
def test_resizing(target, opset):
    node = {
        7: 'Upsample<mode = "{mode}", scales = {values}>(x)',
        9: 'Upsample<mode = "{mode}">(x, {name})',
        10: 'Resize<mode = "{mode}">(x, {name})',
        11: 'Resize<mode = "{mode}">(x, empty, {name})',
    }[opset]
    weights = {name: np.float32(values) for name, values in SCALES.items()}
    lines = [
        f"{mode}_{name} = " + node.format(mode=mode, name=name, values=values.tolist())
        for mode in ("nearest", "linear")
        for name, values in weights.items()
        if opset >= 10 or name != "shrinking"
    ]
    if opset == 11:
        lines.append('sized = Resize<mode = "linear">(x, empty, empty, sizes)')
        weights |= {"empty": np.float32([]), "sizes": [2, 3, 7, 3]}
    model = model_of("\n".join(lines), IMAGE, weights, opset)
    assert_as_onnxruntime(model, target, IMAGE, atol=1e-5)


@pytest.mark.parametrize("opset", [7, pytest.param(10, marks=pytest.mark.exhaustive), 11])
def test_attributes_that_became_inputs_or_changed_meaning(target, opset):
    text = """
        soft = Softmax(x)  log_soft = LogSoftmax<axis = 2>(x)  hard = Hardmax(x)
        _wider = Unsqueeze<axes = [0, 3]>(x)  narrower = Squeeze<axes = [3]>(_wider)
        a, b = Split<axis = 2, split = [2, 3]>(x)  sum = ReduceSum<axes = [1, 3]>(x)
        at = ArgMax<axis = -1>(x)  kept = Dropout<ratio = 0.3>(x)
        learnt = PRelu(x, slope)  normed = BatchNormalization(x, three, three, three, three)
    """
    if opset < 11:
        text += """
            padded = Pad<pads = [0, 0, 1, -1, 0, 0, 2, 1], value = 3.0>(x)
            mirrored = Pad<pads = [0, 0, 1, 2, 0, 0, 2, 1], mode = "reflect">(x)
            clipped = Clip<min = -0.5>(x)
        """
    if opset < 10:
        text += """
            sliced = Slice<starts = [1, -3], ends = [9, -1], axes = [1, 2]>(x)
            top, top_at = TopK<k = 2, axis = 2>(x)
        """
    weights = {"slope": np.float32([[[1]], [[2]], [[3]]]), "three": np.float32([1, 2, 3])}
    assert_as_onnxruntime(model_of(text, IMAGE, weights, opset), target, IMAGE, atol=1e-5)


def downgraded(case, schema):
    """A case of one node in an older version of its operator, where inputs may be attributes."""
    model, inputs, _ = prepared(case, None)
    (node,), values = model.graph.node, dict(zip((x.name for x in model.graph.input), inputs))  # noqa: B905
    formal = onnx.defs.get_schema(node.op_type).inputs
    for parameter, name in zip(formal[1:], node.input[1:], strict=False):
        key = parameter.name.lower().removeprefix("constant_")
        if name and key in schema.attributes and values[name].size:
            is_list = schema.attributes[key].type.name in ("INTS", "FLOATS")
            value = values.pop(name)
            node.attribute.append(
                onnx.helper.make_attribute(key, value.tolist() if is_list else value.item())
            )
    given = [name if name in values else "" for name in node.input]
    while given and not given[-1]:
        given.pop()
    node.input[:] = given
    for declared in [x for x in model.graph.input if x.name not in values]:
        model.graph.input.remove(declared)
    for output in model.graph.output:
        output.ClearField("type")
    # onnxruntime runs nothing older than opset 7.
    model.ir_version, model.opset_import[0].version = 10, max(schema.since_version, 7)
    return model, [*values.values()]


def old_schemas(name):
    schemas = {}
    for opset in range(7, onnx.defs.onnx_opset_version()):
        if onnx.defs.has(name, opset):
            schema = onnx.defs.get_schema(name, opset)
            schemas[schema.since_version] = schema
    schemas.pop(onnx.defs.get_schema(name).since_version, None)
    return schemas.values()


@pytest.mark.exhaustive
@pytest.mark.parametrize("module", MODULES)
def test_node_cases_in_older_opsets(module):
    """An older version may be refused only if the newest is too."""
    for case in cases_in(module):
        node, *others = case.model.graph.node
        if others or node.domain or "_expanded" in case.name:
            continue
        if re.search(DEVIATIONS, case.name):
            continue
        try:
            from_onnx(case.model)
        except ModelError:
            continue
        compiled = []
        for schema in old_schemas(node.op_type):
            model, inputs = downgraded(case, schema)
            try:
                expected = by_onnxruntime(model, *inputs)
            except Exception:  # noqa: BLE001 (the case uses something that this version lacks)
                continue
            mod = from_onnx(model)
            main = next((f for other, f in compiled if structural_equal(mod, other)), None)
            compiled.append((mod, main := main or build(model, "llvm")))
            name = f"{case.name} in opset {schema.since_version}"
            assert_same(main(*inputs), expected, case.rtol, 1e-5, name)
