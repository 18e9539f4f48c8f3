"""A call changes only the inputs that `in_place` names, and its results have their own memory."""

import numpy as np
import pytest
import tvm
from tvm import relax

from relax_blas import Offload, from_onnx
from relax_blas.frontends.errors import ModelError
from support.onnx_nodes import assert_same, by_onnxruntime, model_of
from support.platforms import cuda_target

INPUTS = {
    "keys": np.ones((2, 4, 3), "float32"),
    "values": np.zeros((2, 4, 3), "float32"),
    "x": np.arange(2, 14, dtype="float32").reshape(2, 2, 3),
    "at": np.array([0, 2]),
}
WRITES = """
    new_keys = TensorScatter(keys, x, at)
    new_values = TensorScatter<mode = "circular">(values, x, at)
    _rows = Unsqueeze(first, first)  _row = Slice(values, first, second)  _more = Exp(_row)
    scattered = ScatterND(values, _rows, _more)
"""


def called(model, target, **options):
    """The tensors that were passed, by name, and a function that calls the model with them."""
    device = tvm.device_from_target(target)
    executable = tvm.compile(from_onnx(model, **options), target, relax_pipeline="blas")
    main = relax.VirtualMachine(executable, device)["main"]
    given = {name: tvm.runtime.tensor(x, device) for name, x in INPUTS.items()}
    return given, lambda: main(*given.values())


@pytest.mark.parametrize("in_place", [(), ("keys",), ("keys", "values")], ids=str)
def test_only_the_inputs_that_are_named_change(target, in_place):
    model = model_of(WRITES, INPUTS, {"first": [0], "second": [1]}, opset=24)
    given, call = called(model, target, in_place=in_place)
    results, expected = call(), by_onnxruntime(model, *INPUTS.values())
    assert_same([x.numpy() for x in results], expected)
    for position, (name, x) in enumerate(given.items()):
        assert_same(x.numpy(), expected[position] if name in in_place else INPUTS[name], name=name)
    # The old `values` are read after the write, so only `keys` needs no copy.
    assert (results[0].data_ptr() == given["keys"].data_ptr()) == ("keys" in in_place)


def test_a_gpus_write_to_an_input_is_no_fresh_copy():
    """The two have the same kernel, but only the copy may become a fusion."""
    model = model_of(WRITES, INPUTS, {"first": [0], "second": [1]}, opset=24)
    mod = Offload(cuda_target())(from_onnx(model, in_place=["values"]))
    assert mod["main"].script().split("R.output(")[-2].count("R.call_tir_inplace(") == 1


def test_results_share_no_memory_with_inputs_weights_or_each_other(target):
    text = """
        same = Identity(keys)  flat = Flatten(values)  times_one = Mul(x, one)
        weight = Identity(w)  folded = Add(w, w)  relu = Relu(x)  again = Identity(relu)
    """
    model = model_of(text, INPUTS, {"one": np.float32(1), "w": np.float32([1, 2])})
    given, call = called(model, target)
    results, expected = call(), by_onnxruntime(model, *INPUTS.values())
    for result, reference in zip(results, expected, strict=True):
        assert_same(result.numpy(), reference)
        result.copyfrom(np.full_like(reference, -1))
    assert_same([x.numpy() for x in given.values()], [*INPUTS.values()])
    assert_same([x.numpy() for x in call()], expected)


def test_in_place_takes_only_the_names_of_inputs():
    with pytest.raises(ModelError, match="no input cache; its inputs are: at, keys, values, x"):
        from_onnx(model_of("y = Relu(x)", INPUTS), in_place=["cache"])
