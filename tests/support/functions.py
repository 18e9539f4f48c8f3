"""Relax functions of named arrays, for the tests of the rewriting passes."""

import ml_dtypes
import numpy as np
import tvm
from tvm import relax

import relax_blas
from relax_blas.ir.queries import op_name


def normal(dtype, **shapes):
    generator = np.random.default_rng(0)
    return {name: generator.standard_normal(shape).astype(dtype) for name, shape in shapes.items()}


def function_of(build, arrays, symbols=None, dataflow=True):
    """`build` takes variables named as `arrays`, and returns a dict of expressions to bind.

    `symbols` names the sizes that are symbolic, as in {5: "length"}.
    """
    sizes = {size: tvm.tirx.Var(name, "int64") for size, name in (symbols or {}).items()}
    parameters = {
        name: relax.Var(name, relax.TensorType([sizes.get(n, n) for n in x.shape], str(x.dtype)))
        for name, x in arrays.items()
    }
    blocks = relax.BlockBuilder()

    def results():
        return relax.Tuple([blocks.emit(x, name) for name, x in build(**parameters).items()])

    with blocks.function("main", list(parameters.values())):
        if dataflow:
            with blocks.dataflow():
                result = blocks.emit_output(results())
        else:
            result = results()
        blocks.emit_func_output(result)
    return blocks.get()


def run(mod, target, arrays):
    device = tvm.device_from_target(target)
    main = relax.VirtualMachine(tvm.compile(mod, target), device)["main"]
    return [x.numpy() for x in main(*(tvm.runtime.tensor(x, device) for x in arrays.values()))]


def without_libs(target):
    return tvm.target.Target({**target.export(), "libs": []})


def operators(mod):
    """The operators that `main` calls, in order."""
    bindings = (binding for block in mod["main"].body.blocks for binding in block.bindings)
    return [name for binding in bindings if (name := op_name(binding.value))]


def candidates(report):
    """The operations that a backend took or declined, without the fusions of what is left."""
    return [each for each in report.operations if each.kind != "fusion"]


def offloaded(mod, target):
    """The names of the matmuls, all of which must be offloaded."""
    entries = relax_blas.explain(mod, target).entries
    assert [entry.reason for entry in entries if entry.backend is None] == []
    return [entry.variable for entry in entries]


def assert_near(actual, expected, roundings=4):
    """Each element is within some roundings of a float64 reference, at that one's scale."""
    for (name, exact), ours in zip(expected.items(), actual, strict=True):
        assert ours.shape == exact.shape, name
        # A float32 result also carries the errors of its sums.
        unit = float(ml_dtypes.finfo(ours.dtype).eps) * (1 if ours.itemsize == 2 else 4)
        scale = np.abs(exact[np.isfinite(exact)]).max(initial=0)
        allowed = roundings * unit * scale / 2
        np.testing.assert_allclose(ours.astype("float64"), exact, 0, allowed, err_msg=name)


def exactly(arrays):
    return {name: x.astype("float64") for name, x in arrays.items()}
