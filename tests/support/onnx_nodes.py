"""Runs ONNX models of a few nodes, among them the test cases that come with onnx."""

import importlib
import pkgutil
import warnings

import numpy as np
import onnx
import onnx.parser
import onnxruntime
import tvm
from onnx.backend.test.case import node as node_cases
from tvm import relax

from relax_blas import from_onnx

MODULES = sorted(module.name for module in pkgutil.iter_modules(node_cases.__path__))
# How many of a case's inputs stay inputs. The rest become weights, which take other paths.
FEEDS = {"all": None, "first": 1, "none": 0}

_loaded = {}


def cases_in(module):
    """Importing a module of onnx's appends its cases to one list."""
    if module not in _loaded:
        before = len(node_cases._NodeTestCases)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            importlib.import_module(f"{node_cases.__name__}.{module}")
        _loaded[module] = node_cases._NodeTestCases[before:]
    return _loaded[module]


def _array(value):
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, np.generic | int | float) else value


def prepared(case, feeds):
    """The model, its inputs and its expected outputs."""
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    inputs, outputs = ([*map(_array, values)] for values in case.data_sets[0])
    if feeds is not None and all(isinstance(x, np.ndarray) for x in inputs):
        for value, declared in zip(inputs[feeds:], model.graph.input[feeds:], strict=True):
            model.graph.initializer.append(onnx.numpy_helper.from_array(value, declared.name))
        del model.graph.input[feeds:], inputs[feeds:]
    return model, inputs, outputs


def model_of(text, inputs, weights=(), opset=21, shapes=()):
    """Every result in `text` whose name does not start with an underscore is an output.

    `shapes` declares, for some of the inputs, a shape with named axes.
    """
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["" : {opset}]> test () => () {{ {text} }}'
    )
    for name, x in inputs.items():
        element, shape = onnx.helper.np_dtype_to_tensor_dtype(x.dtype), dict(shapes).get(name)
        model.graph.input.append(
            onnx.helper.make_tensor_value_info(name, element, shape or x.shape)
        )
    for name, x in dict(weights).items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(x), name))
    for name in (name for node in model.graph.node for name in node.output if name[0] != "_"):
        model.graph.output.append(onnx.helper.make_empty_tensor_value_info(name))
    return model


def by_onnxruntime(model, *inputs):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return session.run(
        None, {x.name: value for x, value in zip(model.graph.input, inputs, strict=True)}
    )


def assert_as_onnxruntime(model, target, *calls, atol=0):
    """Compares every output for each of the `calls`, a dict of inputs. Returns our function."""
    main = build(model, target)
    for inputs in calls:
        results = main(*inputs.values()), by_onnxruntime(model, *inputs.values())
        for output, actual, expected in zip(model.graph.output, *results, strict=True):
            assert_same(actual, expected, atol=atol, name=output.name)
    return main


def build(model, target):
    """The model as a function from numpy arrays to a list of them."""
    executable = tvm.compile(from_onnx(model), target, relax_pipeline="blas")
    device = tvm.device_from_target(tvm.target.Target(target))
    main = relax.VirtualMachine(executable, device)["main"]

    def to_numpy(result):
        return (
            result.numpy() if isinstance(result, tvm.runtime.Tensor) else [*map(to_numpy, result)]
        )

    def call(*inputs):
        results = to_numpy(main(*(tvm.runtime.tensor(x, device) for x in inputs)))
        return [results] if len(model.graph.output) == 1 else results

    return call


def assert_same(actual, expected, rtol=0, atol=0, name=""):
    """Types and shapes too. Only floats have a tolerance."""
    if isinstance(expected, list):
        for a, b in zip(actual, expected, strict=True):
            assert_same(a, b, rtol, atol, name)
        return
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), name
    if "float" in expected.dtype.name:
        actual, expected = actual.astype("float64"), expected.astype("float64")
        np.testing.assert_allclose(actual, expected, rtol, atol, err_msg=name)
    else:
        np.testing.assert_array_equal(actual, expected, name)


def check_case(case, feeds, target):
    model, inputs, outputs = prepared(case, feeds)
    assert_same(build(model, target)(*inputs), outputs, case.rtol, case.atol, case.name)
