"""The kernels of linear attention, against its recurrence in float64."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np
import pytest
import tvm
from tvm import relax

import relax_blas
from relax_blas import tir
from relax_blas.ir.builder import Builder
from relax_blas.ir.linear_attention import Operands, linear_attention
from relax_blas.ir.packed_convolution import PackedConvolution
from support.platforms import compiles, cuda_target, modules_of_kind

exhaustive = pytest.mark.exhaustive


@dataclass(frozen=True)
class Case:
    dtype: str = "bfloat16"
    # The heads of keys and of values, then their sizes.
    sizes: tuple = (2, 4, 32, 16)
    delta: bool = True
    normalizes: bool = True
    transposed: bool = False
    decay: str = "head"
    has_state: bool = True

    @property
    def options(self):
        named = {name: getattr(self, name) for name in ("delta", "normalizes", "transposed")}
        return named | {"scale": 0.3}

    def operands(self, batch, length, rows=None):
        """Keys are correlated and decays are slow, so that errors in the state would last."""
        generator, (key_heads, heads, key_dim, value_dim) = np.random.default_rng(0), self.sizes
        wide, gates = "float64" if self.dtype == "float64" else "float32", (batch, length, heads)
        query, key = generator.normal(0.5, 1, (2, batch, length, key_heads, key_dim))
        key = key if self.normalizes else key / (2 * key_dim) ** 0.5
        value = generator.normal(size=(*gates, value_dim))
        log_decay = -np.exp(generator.normal(-4, 2, (*gates, key_dim)))
        log_decay[:, 5::23, 0] = -np.inf
        matrix = (value_dim, key_dim) if self.transposed else (key_dim, value_dim)
        others = (
            log_decay if self.decay == "channel" else log_decay[..., 0],
            generator.uniform(0, 1.5, gates),
            generator.uniform(0.5, 2, (heads, key_dim)) if self.decay == "rates" else None,
            generator.normal(0, 0.3, (rows or batch, heads, *matrix)) if self.has_state else None,
        )
        return Operands(
            *(x.astype(self.dtype) for x in (query, key, value)),
            *(None if x is None else x.astype(wide, order="C") for x in others),
        )

    def reference(self, x):
        x = Operands(**{name: y.astype(float) for name, y in x.present.items()})
        key_heads, heads, key_dim, value_dim = self.sizes
        query, key = (y.repeat(heads // key_heads, 2) for y in x[:2])
        if self.normalizes:
            query, key = (y / np.sqrt((y * y).sum(-1, keepdims=True) + 1e-6) for y in (query, key))
        exponents = x.log_decay if self.decay == "channel" else x.log_decay[..., None]
        decays = np.exp(exponents if x.rates is None else exponents * x.rates)
        state, output = np.zeros((len(key), heads, key_dim, value_dim)), np.empty(x.value.shape)
        if x.state is not None:
            state += x.state.swapaxes(2, 3) if self.transposed else x.state
        for t in range(key.shape[1]):
            state = state * decays[:, t, :, :, None]
            error = x.value[:, t] - self.delta * np.einsum("bhk,bhkv->bhv", key[:, t], state)
            state = state + np.einsum("bhk,bhv,bh->bhkv", key[:, t], error, x.beta[:, t])
            output[:, t] = 0.3 * np.einsum("bhk,bhkv->bhv", query[:, t], state)
        return output, state.swapaxes(2, 3) if self.transposed else state

    def module(self, x, dynamic=()):
        """`dynamic` has the symbolic sizes, by operand and axis."""
        blocks, given = relax.BlockBuilder(), {}
        for name, array in x.present.items():
            shape = [dict(dynamic).get((name, i), size) for i, size in enumerate(array.shape)]
            given[name] = relax.Var(name, relax.TensorType(shape, array.dtype.name))
        with blocks.function("main", list(given.values())):
            with blocks.dataflow():
                results = linear_attention(Builder(blocks), Operands(**given), **self.options)
                results = blocks.emit_output(relax.Tuple(results))
            blocks.emit_func_output(results)
        return blocks.get()


def along(axis, size, names=Operands._fields[:5]):
    return {(name, axis): size for name in names}


def runner(mod, target, pipeline="blas"):
    """Also says whether the products are of operands that are rounded to bfloat16."""
    device = tvm.device_from_target(target)
    executable = tvm.compile(mod, target, relax_pipeline=pipeline)
    main = relax.VirtualMachine(executable, device)["main"]

    def run(x):
        tensors = Operands(**{name: tvm.runtime.tensor(y, device) for name, y in x.present.items()})
        return [y.numpy() for y in main(*tensors.present.values())], tensors

    return run, "linear_attention_chunks" in executable.as_text()


def assert_close(actual, expected, in_chunks):
    """Each element may err by its own rounding, and by some of the products' typical size."""
    rounding = float(ml_dtypes.finfo(actual.dtype).eps)
    noise = 2**-5 if in_chunks else 1e-12 if actual.dtype == "float64" else 2e-5
    rms = np.sqrt(np.mean(expected**2)) if expected.size else 0
    np.testing.assert_allclose(actual.astype(float), expected, rounding, noise * rms, strict=True)


GATED_DELTA = Case(sizes=(2, 4, 128, 128))
MAMBA_2 = Case(sizes=(1, 3, 64, 48), delta=False, normalizes=False, transposed=True)
MAMBA = Case("float32", (1, 24, 16, 1), delta=False, normalizes=False, decay="rates")
CASES = {
    "gated delta": GATED_DELTA,
    "Mamba-2": MAMBA_2,
    "Mamba": MAMBA,
    "by channel": Case("float16", (2, 2, 64, 24), decay="channel", has_state=False),
    "no state": Case(sizes=(1, 1, 96, 16), normalizes=False, has_state=False),
    "float32": Case("float32", (1, 2, 128, 8), transposed=True),
    "long keys": Case(sizes=(1, 2, 256, 12), delta=False),
    "odd sizes": Case(sizes=(3, 3, 10, 7), transposed=True),
    "float64": Case("float64"),
}


ALWAYS = ("gated delta", "Mamba-2", "Mamba", "by channel")


@pytest.mark.parametrize(
    "name", [x if x in ALWAYS else pytest.param(x, marks=exhaustive) for x in CASES]
)
def test_any_batch_and_length(target, name):
    case, batch = CASES[name], tir.symbol("batch")
    dynamic = along(0, batch) | along(1, tir.symbol("length")) | {("state", 0): batch}
    run, in_chunks = runner(case.module(case.operands(2, 3), dynamic), target)
    suits_chunks = name in ("gated delta", "Mamba-2", "no state")
    assert in_chunks == (suits_chunks and target.kind.name == "cuda")
    for shape in (1, 1), (2, 0), (3, 15), (1, 16), (2, 17), (1, 200):
        x = case.operands(*shape)
        for actual, expected in zip(run(x)[0], case.reference(x), strict=True):
            assert_close(actual, expected, in_chunks)


@pytest.mark.parametrize("case", [GATED_DELTA, MAMBA_2], ids=["gated delta", "Mamba-2"])
def test_a_decoding_step_is_exact_in_float32(target, case):
    x = case.operands(5, 1)
    run, in_chunks = runner(case.module(x), target)
    assert not in_chunks
    for actual, expected in zip(run(x)[0], case.reference(x), strict=True):
        assert_close(actual, expected, in_chunks)


@pytest.mark.parametrize("case", [Case(), Case("float32"), MAMBA], ids=["bf16", "f32", "Mamba"])
def test_packed_sequences_update_their_rows(target, case):
    lengths, rows, begun = [1, 37, 0, 16, 1, 5], [6, 0, 1, 3, 2, 7], [9, 0, 4, 20, 0, 3]
    starts = np.cumsum([0, *lengths])
    positions = np.concatenate([np.arange(n) + p for n, p in zip(lengths, begun, strict=True)])
    places = {"starts": starts, "rows": rows, "positions": positions}
    x = case.operands(1, starts[-1], rows=8)._replace(**{k: np.int32(v) for k, v in places.items()})
    x.state[[0, 2]] = np.nan  # Those of the sequences that start here.
    tokens, sequences = tir.symbol("tokens"), tir.symbol("sequences")
    dynamic = along(1, tokens) | {("positions", 0): tokens, ("state", 0): tir.symbol("rows")}
    dynamic |= {("rows", 0): sequences, ("starts", 0): sequences + 1}
    run, in_chunks = runner(case.module(x, dynamic), target)
    (output, _), tensors = run(x)

    outputs, states = [], x.state.astype(float)
    for first, end, row, position in zip(starts, starts[1:], rows, begun, strict=False):
        state = x.state[row : row + 1] if position else None
        own = Operands(*(y[:, first:end] for y in x[:5]), x.rates, state)
        result, states[row : row + 1] = case.reference(own)
        outputs.append(result)
    assert_close(output, np.concatenate(outputs, 1), in_chunks)
    assert_close(tensors.state.numpy(), states, in_chunks)
    np.testing.assert_array_equal(tensors.state.numpy()[[1, 4, 5]], x.state[[1, 4, 5]])


@pytest.mark.parametrize(
    ("dtype", "taps", "dilation", "is_decoding"),
    [
        ("bfloat16", 4, 1, False),
        ("float16", 4, 1, True),
        pytest.param("float32", 3, 9, False, marks=exhaustive),
    ],
)
def test_a_packed_convolution_carries_its_history(target, dtype, taps, dilation, is_decoding):
    generator, ring = np.random.default_rng(0), (taps - 1) * dilation
    shapes = (3, 60, 40), (40, taps), (40,)
    whole, weight, bias = (generator.normal(size=shape).astype(dtype) for shape in shapes)
    padded = np.pad(whole.astype(float), [(0, 0), (ring, 0), (0, 0)])
    windows = (padded[:, i * dilation :][:, :60] * weight[:, i].astype(float) for i in range(taps))
    expected = sum(windows) + bias.astype(float)

    sequences = tir.symbol("sequences")
    tokens = sequences if is_decoding else tir.symbol("tokens")
    types = [([1, tokens, 40], dtype), ([4, ring, 40], dtype)]
    types += [([size], "int32") for size in (sequences + 1, sequences, tokens)]
    blocks, given = relax.BlockBuilder(), [relax.Var("x", relax.TensorType(*ty)) for ty in types]
    with blocks.function("main", given):
        constants = relax.const(weight, dtype), relax.const(bias, dtype)
        call = PackedConvolution(dilation).call(Builder(blocks), [*given, *constants])
        blocks.emit_func_output(blocks.emit(call)[0])
    device = tvm.device_from_target(target)
    main = relax.VirtualMachine(tvm.compile(blocks.get(), target), device)["main"]

    histories, done = tvm.runtime.tensor(np.full((4, ring, 40), np.nan, dtype), device), [0, 0, 0]
    mixed = [{0: 2, 2: 1}, {1: 35, 0: 1, 2: 16}, {2: 33, 1: 0, 0: 17}, {0: 20, 1: 2}]
    for counts in [{2: 1}] + [{0: 1, 2: 1}] * 5 if is_decoding else mixed:
        owners = [s for s, count in counts.items() for _ in range(count)]
        positions = [done[s] + i for s, count in counts.items() for i in range(count)]
        places = np.cumsum([0, *counts.values()]), [3 - s for s in counts], positions
        arrays = whole[owners, positions][None], *map(np.int32, places)
        x, *others = (tvm.runtime.tensor(array, device) for array in arrays)
        assert_close(main(x, histories, *others).numpy()[0], expected[owners, positions], False)
        done = [count + counts.get(s, 0) for s, count in enumerate(done)]
    assert np.isnan(histories.numpy()[0].astype(float)).all()


def test_stock_tvm_compiles_the_composite(target):
    case, plain = Case("float32"), tvm.target.Target({**target.export(), "libs": []})
    x = case.operands(2, 9)
    run, _ = runner(case.module(x, along(1, tir.symbol("length"))), plain, "default")
    for actual, expected in zip(run(x)[0], case.reference(x), strict=True):
        assert_close(actual, expected, in_chunks=False)


@exhaustive
@pytest.mark.parametrize("arch", ["sm_80", "sm_75"])
def test_a_step_and_a_prompt_compile_for_cuda(arch):
    case, kernels = Case(), []
    for length in 1, 40:
        mod = relax_blas.Offload(cuda_target(arch))(case.module(case.operands(2, length)))
        (device_code,) = modules_of_kind("cuda", tvm.compile(mod, cuda_target(arch)).mod)
        assert compiles(device_code.inspect_source("cuda"), arch)
        kernels.append(sorted(x.name_hint for x in mod.functions if "attention" in x.name_hint))
    if arch == "sm_80":
        assert kernels[0] == ["linear_attention_step"]
        assert kernels[1] == ["linear_attention_chunks", "linear_attention_prepare"]
    else:
        assert kernels == [["linear_attention_scan"]] * 2


def test_shapes_that_do_not_fit_are_refused():
    x = Case().operands(2, 3)
    with pytest.raises(relax_blas.ModelError, match=r"its beta has the shape \[2, 3, 1\], but"):
        Case().module(x._replace(beta=x.beta[..., :1]))
