"""The rewriting passes on modules of every build."""

import numpy as np
import tvm
from tvm import relax
from tvm.script import ir as I
from tvm.script import relax as R

import relax_blas
from relax_blas.transform.canonical import canonicalize
from relax_blas.transform.expansion import EXPANSIONS
from relax_blas.transform.lowering.layers import LAYERS
from support.functions import normal, offloaded, operators, run

CPU = tvm.target.Target({"kind": "llvm", "libs": ["cblas"]})
Matrix = R.Tensor((4, 4), "float32")


def test_unknown_shapes_and_plain_matmuls_come_back_unchanged():
    @I.ir_module
    class Module:
        @R.function
        def main(x: R.Tensor(dtype="float32", ndim=4), y: R.Tensor(ndim=2), a: Matrix):
            with R.dataflow():
                unused = R.add(a, a)  # noqa: F841
                spread = R.mean(x * x, [-1], keepdims=True) + R.const(1, "float32")
                layers = R.nn.softmax(y), R.nn.conv2d(x, x), R.nn.max_pool2d(x)
                result = (layers, x * R.rsqrt(spread), R.matmul(a, R.permute_dims(a)))
                R.output(result)
            return result

    assert LAYERS.apply(EXPANSIONS.apply(canonicalize(Module, CPU), CPU), CPU).same_as(Module)


def test_branches_nested_functions_and_values_from_other_blocks():
    @I.ir_module
    class Module:
        @R.function
        def main(x: Matrix, flag: R.Tensor((), "bool")):
            with R.dataflow():
                doubled = R.add(x, x)
                moved = R.permute_dims(doubled)
                R.output(moved)

            @R.function
            def inner(y: Matrix) -> Matrix:
                return R.einsum((y, x), "ik,jk->ij")

            if flag:  # noqa: SIM108
                result = R.einsum((moved, x), "ki,kj->ij")
            else:
                result = inner(moved)
            return (result,)

    assert len(offloaded(Module, CPU)) == 2
    mod = relax.transform.LambdaLift()(relax_blas.Offload(CPU)(Module))
    assert relax.analysis.check_well_formed(mod)
    (x,) = normal("float32", x=(4, 4)).values()
    for flag, expected in (True, 2 * x @ x), (False, 2 * x.T @ x.T):
        (actual,) = run(mod, CPU, {"x": x, "flag": np.array(flag)})
        np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_no_read_moves_across_a_write():
    @I.ir_module
    class Module:
        @R.function
        def main(x: R.Tensor((4, 4), "float16")):
            with R.dataflow():
                wide = R.astype(x, "float32")
                new = R.call_inplace_packed("overwrite", x, inplace_indices=[0], ty_args=x.ty)
                result = (R.nn.softmax(wide), new)
                R.output(result)
            return result

    assert operators(LAYERS.apply(Module, CPU)) == ["astype", "call_inplace_packed", "call_tir"]


def test_results_stay_on_their_device():
    device = relax.VDevice(CPU, 0, "global")
    x = relax.Var("x", relax.TensorType((1, 4, 4, 4), "float32", device))
    w = relax.Var("w", relax.TensorType((4, 4, 1, 1), "float32", device))
    blocks = relax.BlockBuilder()
    with blocks.function("main", [x, w]):
        y = blocks.emit(relax.op.nn.attention(x, x, x, causal_mask="TopLeft"))
        y = blocks.emit(relax.op.einsum([relax.op.nn.conv2d(y, w), x], "bhii,bhij->bhj"))
        blocks.emit_func_output(relax.op.nn.softmax(y))
    mod = blocks.get()
    mod.update_global_info("vdevice", [device])
    assert len(offloaded(mod, CPU)) == 4
    mod = relax_blas.Offload(CPU)(mod)
    assert relax.analysis.check_well_formed(mod)
    assert mod["main"].ret_ty.vdevice == device
    tvm.compile(mod, CPU)
