"""Drawn spellings of a dequantized weight, including those that wrap around or round."""

import numpy as np
import pytest
import tvm
from tvm import relax
from tvm.relax import op

import relax_blas
from support.platforms import cuda_target, gemms_in

N, K, GROUP = 16, 64, 32


class Spelling:
    """Each tensor is a Relax expression beside its values, as numpy computes them."""

    def __init__(self, seed):
        self.random, self.inputs = np.random.default_rng(seed), {}
        self.has_constants = self.either()

    def either(self, *choices):
        return (choices or (False, True))[self.random.integers(len(choices) or 2)]

    def given(self, array, is_weight=True):
        if is_weight and self.has_constants:
            return relax.const(array), array
        var = relax.Var(f"x{len(self.inputs)}", relax.TensorType(array.shape, str(array.dtype)))
        self.inputs[var] = array
        return var, array

    def codes(self):
        dtype, axis = self.either("uint8", "int8", "int32"), self.either(0, 1, 1)
        bits = 8 * np.dtype(dtype).itemsize
        shape = [N, K]
        shape[axis] //= bits // 4
        words = self.given(self.random.integers(-(2**31), 2**31, shape).astype(dtype))
        places = np.arange(0, bits, 4)
        places = self.either(places, places, places[::-1], self.random.permutation(places))
        is_signed = self.either(False, False, True)

        def extracted(x, at):
            first, second = (
                (("left_shift", bits - 4 - at), ("right_shift", bits - 4))
                if is_signed
                else (("right_shift", at), ("bitwise_and", 15))
            )
            return with_number(second[0], with_number(first[0], x, first[1]), second[1])

        way = self.either("vector", "stack", "concat")
        if way == "vector":
            x = extracted(
                move("expand_dims", words, axis + 1), places[:, None][:, [0, slice(None)][1 - axis]]
            )
        else:
            exprs, arrays = zip(*(extracted(words, at) for at in places), strict=True)
            along, join = (axis + 1, np.stack) if way == "stack" else (axis, np.concatenate)
            x = getattr(op, way)(list(exprs), along), join(arrays, along)
        return move("reshape", x, [N, K])

    def by_group(self, array, x, name):
        parameter = self.given(array)
        if array.dtype != x[1].dtype:
            parameter = cast(parameter, str(x[1].dtype))
        if self.either():
            spread = op.repeat(parameter[0], GROUP, 1), parameter[1].repeat(GROUP, 1)
            return combine(name, x, spread)
        groups = combine(
            name, move("reshape", x, [N, K // GROUP, GROUP]), move("expand_dims", parameter, 2)
        )
        return move("reshape", groups, [N, K])

    def weight(self, dtype):
        x, blocks = self.codes(), (N, K // GROUP)
        for _ in range(self.either(0, 1, 1, 2)):
            step = self.either("cast", "subtract", "xor", "zero")
            if step == "cast":
                x = cast(x, self.either("int8", "uint8", "int16", "int32"))
            elif step == "zero":
                x = self.by_group(self.random.integers(0, 16, blocks, "int8"), x, "subtract")
            else:
                x = with_number({"xor": "bitwise_xor"}.get(step, step), x, 8)
        x = cast(x, self.either(dtype, "float32"))
        for _ in range(self.either(1, 2, 2, 3)):
            name = self.either("subtract", "multiply", "multiply", "add")
            values = self.random.choice([0.5, 1, 2] if name == "multiply" else [0, 1, 3], blocks)
            if self.either(False, False, True):
                x = with_number(name, x, values.flat[0])
            else:
                x = self.by_group(values.astype(self.either(dtype, "float32")), x, name)
        x = cast(x, dtype)
        start, step = self.either((0, 1), (0, 1), (8, 1), (1, 2))
        return op.strided_slice(x[0], [0], [start], [N], [step]), x[1][start::step]


def move(name, x, argument):
    return getattr(op, name)(x[0], argument), getattr(np, name)(x[1], argument)


def cast(x, dtype):
    return op.astype(x[0], dtype), x[1].astype(dtype)


def combine(name, x, y):
    return getattr(op, name)(x[0], y[0]), getattr(np, name)(x[1], y[1])


def with_number(name, x, number):
    array = np.asarray(number).astype(x[1].dtype)
    return combine(name, x, (relax.const(array), array))


def drawn(seed):
    spelling = Spelling(seed)
    dtype = spelling.either("float16", "float16", "float32")
    x = spelling.given(spelling.random.integers(-1, 2, (3, K)).astype(dtype), is_weight=False)
    weight, blocks = spelling.weight(dtype), relax.BlockBuilder()
    with blocks.function("main", list(spelling.inputs)):
        with blocks.dataflow():
            y = blocks.emit_output(op.matmul(x[0], op.permute_dims(weight[0]), "float32"))
        blocks.emit_func_output(y)
    terms = x[1].astype(float)[:, None] * weight[1].astype(float)
    return blocks.get(), list(spelling.inputs.values()), terms


def check(platform, seed):
    mod, inputs, terms = drawn(seed)
    # Describing a function again must give what was planned, for any backend.
    assert gemms_in(relax_blas.Partition(cuda_target())(mod))
    vm = relax.VirtualMachine(tvm.compile(platform.offload(mod), platform.target), platform.device)
    actual = vm["main"](*platform.tensors(inputs)).numpy()
    # Only a code that has wrapped around is large enough to be rounded.
    allowed = np.where(np.abs(terms) > 128, np.abs(terms) * 2**-9, 0).sum(-1)
    assert (np.abs(actual - terms.sum(-1)) <= allowed).all()
    return "dequantize" in platform.explain(mod).entries[0].fused


def test_a_seeded_sample(cpu):
    assert sum(check(cpu, seed) for seed in range(16)) >= 4


@pytest.mark.exhaustive
@pytest.mark.parametrize("seed", range(16, 200))
def test_many(cpu, seed):
    check(cpu, seed)
