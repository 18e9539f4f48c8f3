"""Steps of a paged KV cache, with their results in float64."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np
import torch

import relax_blas
from relax_blas.frontends.torch.aten.paged_attention import paged_attention

FP8 = "float8_e4m3fn"
SCALE, ZERO_POINT = 2**-7, 20
# For each sequence, its new tokens and its length with them.
STEPS = {
    "prompts that end on a page's edge and one past it": [(64, 64), (65, 65), (128, 128), (1, 1)],
    "decoding": [(1, 64), (1, 65), (1, 1), (1, 700), (1, 129), (1, 191)],
    "mixed": [(1, 333), (0, 0), (150, 150), (3, 70), (0, 90), (40, 777), (1, 5), (17, 17)],
    "one long sequence": [(1, 2500)],
    "a chunk after a long prefix": [(70, 1800)],
    "many sequences": [(1 + (i % 9 == 0), 2 + i * 37 % 150) for i in range(70)],
    "first tokens": [(1, 1), (1, 1)],
    "only fillers": [(0, 0)],
}


def as_torch(array):
    return torch.from_numpy(array.view("uint8")).view(getattr(torch, str(array.dtype)))


@dataclass(frozen=True)
class Layer:
    heads: int = 4
    kv_heads: int = 2
    head_dim: int = 64
    value_head_dim: int = 0
    dtype: str = "bfloat16"
    fp8: bool = False
    page_size: int = 64
    causal: bool = True
    window: int | None = None
    chunk: int | None = None
    softcap: float | None = None
    sinks: bool = False
    alibi: bool = False
    writes: bool = True
    # The leading columns of each head that a rotary embedding turns, after an RMS norm if `norm`.
    rotary: int = 0
    norm: bool = False
    # The result is quantized, with `SCALE` and `ZERO_POINT`.
    int8: bool = False

    @property
    def widths(self):
        return self.head_dim, self.value_head_dim or self.head_dim

    def imported(self):
        """A module whose tokens, sequences, table's width and pages are all symbolic."""
        inputs = Step(self, [(2, 3 * self.page_size), (1, 1), (4, 9), (1, 2)]).inputs
        tokens, sequences, width, pages = map(torch.export.Dim, ("t", "s", "w", "p"))
        shapes = dict.fromkeys(inputs) | {name: {0: tokens} for name in ("qkv", "angles", "slots")}
        shapes |= {"keys": {0: pages}, "values": {0: pages}, "table": {0: sequences, 1: width}}
        shapes |= {"starts": {0: sequences + 1}, "lengths": {0: sequences}}
        examples = tuple(map(as_torch, inputs.values()))
        return relax_blas.from_torch(Model(self), examples, tuple(shapes.values()))


class Model(torch.nn.Module):
    """Spelled as in `transformers`, with the heads before the tokens."""

    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, qkv, angles, gains, per_head, keys, values, slots, table, starts, lengths):
        layer, (head_dim, value_head_dim) = self.layer, self.layer.widths
        sizes = [layer.heads * head_dim, layer.kv_heads * head_dim, layer.kv_heads * value_head_dim]
        q, k, v = (
            x.unflatten(2, (-1, width))
            for x, width in zip(qkv[None].split(sizes, 2), (head_dim, *layer.widths), strict=True)
        )
        q, k = (self.rotated(x, angles, gain) for x, gain in zip((q, k), gains, strict=True))
        result = paged_attention(
            q, *((k, v[0]) if layer.writes else (None, None)),
            keys, values, slots, table, starts, lengths,
            None, layer.causal, layer.window, layer.chunk, layer.softcap,
            per_head[0] if layer.sinks else None, per_head[1] if layer.alibi else None,
        )  # fmt: skip
        if not layer.int8:
            return result
        levels = (result.flatten(1).float() / SCALE).round() + ZERO_POINT
        return levels.clamp(-128, 127).to(torch.int8)

    def rotated(self, x, angles, gain):
        width = self.layer.rotary
        if self.layer.norm:
            wide = x.float()
            x = gain * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)
        x = x.transpose(1, 2)
        if width:
            own, cos, sin = x[..., :width], angles[None, None, :, 0], angles[None, None, :, 1]
            turned = (
                own * cos + torch.cat((-own[..., width // 2 :], own[..., : width // 2]), -1) * sin
            )
            x = turned if width == x.shape[-1] else torch.cat((turned, x[..., width:]), -1)
        return x[0].transpose(0, 1)


class Step:
    """One call. Its pages are in a random order, and hold NaN wherever nothing may be read.

    Three filler tokens follow the last sequence, and with `gap` that token is a filler too.
    """

    def __init__(self, layer, sequences, gap=None, seed=0):
        self.layer, self.sequences, random = layer, sequences, np.random.default_rng(seed)
        size, kv_heads = layer.page_size, layer.kv_heads
        starts = np.cumsum([0, *(count for count, _ in sequences)], dtype="int32")
        counts = [-(-length // size) for _, length in sequences]
        free, tokens = list(random.permutation(sum(counts) + 2)), starts[-1] + 3
        table = np.full((len(sequences), max(counts) + 1), -1, "int32")
        slots = np.full(tokens, -1, "int32")
        slots[-1] = free[0] * size
        shapes = ((len(free), kv_heads, size, width) for width in layer.widths)
        pages = [np.full(shape, np.nan, FP8 if layer.fp8 else layer.dtype) for shape in shapes]
        for index, (count, length) in enumerate(sequences):
            first = self.first_key(length - count) // size if count else counts[index]
            table[index, first : counts[index]] = [free.pop() for _ in range(first, counts[index])]
            keys = np.arange(first * size, length)
            places = table[index, keys // size] * size + keys % size
            slots[starts[index] : starts[index + 1]] = places[len(places) - count :]
            old = places if not layer.writes or gap is not None else places[: len(places) - count]
            for x in pages:
                rows = random.standard_normal((len(old), kv_heads, x.shape[3]), "float32")
                x[old // size, :, old % size] = rows.astype(x.dtype)
        if gap is not None:
            slots[gap] = -1
        width = layer.heads * layer.head_dim + kv_heads * sum(layer.widths)
        angles = np.tile(random.uniform(0, 6, (tokens, max(layer.rotary // 2, 1))), 2)
        per_head = [random.normal(2, 2, layer.heads), random.uniform(0, 0.1, layer.heads)]
        self.inputs = {
            "qkv": random.standard_normal((tokens, width), "float32").astype(layer.dtype),
            "angles": np.stack([np.cos(angles), np.sin(angles)], 1).astype(layer.dtype),
            "gains": random.uniform(0.5, 1.5, (2, layer.head_dim)).astype(layer.dtype),
            "per_head": np.array(per_head, "float32"),
            "keys": pages[0],
            "values": pages[1],
            "slots": slots,
            "table": table,
            "starts": starts,
            "lengths": np.array([length for _, length in sequences], "int32"),
        }

    def first_key(self, position):
        window, chunk = self.layer.window or 1 << 30, self.layer.chunk or 1 << 30
        return np.maximum(position - window + 1, position // chunk * chunk)

    def _heads(self):
        """The queries, the keys and the values, each with the sum of its terms' magnitudes."""
        layer, x = self.layer, self.inputs
        cuts = np.cumsum([layer.heads, layer.kv_heads]) * layer.head_dim
        parts = np.split(x["qkv"].astype(float), cuts, 1)
        cos, sin = x["angles"].astype(float).swapaxes(0, 1)[:, :, None]
        for index, width in enumerate((layer.head_dim, *layer.widths)):
            own = parts[index].reshape(len(cos), -1, width)
            if layer.norm and index < 2:
                own = own / np.sqrt((own**2).mean(-1, keepdims=True) + 1e-6)
                own *= x["gains"][index].astype(float)
            magnitude = np.abs(own)
            if (count := layer.rotary) and index < 2:
                half = count // 2
                crossed = np.concatenate([-own[..., half:count], own[..., :half]], -1) * sin
                magnitude[..., :count] = np.abs(own[..., :count] * cos) + np.abs(crossed)
                own[..., :count] = own[..., :count] * cos + crossed
            yield own, magnitude

    def verify(self, result, keys, values):
        """Checks the pages, and then the result against what they really hold."""
        layer, x, size = self.layer, self.inputs, self.layer.page_size
        (query, magnitude), *new = self._heads()
        unit = float(ml_dtypes.finfo(layer.dtype).eps)
        # Unfused, each operator of a norm and a rotary embedding rounds.
        slack = 3 * unit * bool(layer.rotary or layer.norm)
        is_real = (x["slots"] >= 0) & (np.arange(len(query)) < x["starts"][-1])
        slots = x["slots"][is_real & layer.writes]
        for name, after, (rows, bound) in zip(("keys", "values"), (keys, values), new, strict=True):
            expected, places = x[name].copy(), (slots // size, slice(None), slots % size)
            expected[places] = after[places]
            assert expected.tobytes() == after.tobytes(), f"other {name} have changed"
            rows, bound = rows[is_real & layer.writes], bound[is_real & layer.writes]
            allowed = slack * bound + (
                np.maximum(bound * (1 + slack) / 16, 2**-10) if layer.fp8 else 0
            )
            _assert_within(after[places].astype(float), rows, allowed, name)
        exact, allowed = np.zeros((2, *result.shape))
        for index, (count, length) in enumerate(self.sequences):
            if not count:
                continue
            tokens, positions = (
                slice(*x["starts"][index : index + 2]),
                np.arange(-count, 0) + length,
            )
            own = np.arange(self.first_key(positions[0]), length)
            places = x["table"][index, own // size], slice(None), own % size
            k, v = (
                each[places].astype(float).repeat(layer.heads // layer.kv_heads, 1).swapaxes(0, 1)
                for each in (keys, values)
            )
            scores = query[tokens].swapaxes(0, 1) @ k.swapaxes(1, 2) * layer.head_dim**-0.5
            weights = self._weights(scores, positions[:, None], own)
            exact[tokens] = (weights @ v).swapaxes(0, 1)
            # The errors of a query's columns are independent, and so add up as squares.
            squares = magnitude[tokens].swapaxes(0, 1) ** 2 @ k.swapaxes(1, 2) ** 2
            drift = (slack + 2e-6) * np.sqrt(squares / layer.head_dim)
            allowed[tokens] = ((weights * (unit + drift)) @ np.abs(v)).swapaxes(0, 1) + 1e-6
        exact[~is_real], allowed[~is_real] = 0, 0
        _assert_within(result.astype(float), exact, allowed, "result")

    def _weights(self, scores, positions, keys):
        layer, (sinks, slopes) = self.layer, self.inputs["per_head"].astype(float)[..., None, None]
        if layer.softcap:
            scores = layer.softcap * np.tanh(scores / layer.softcap)
        scores = scores - layer.alibi * slopes * np.abs(positions - keys)
        attends = (keys >= self.first_key(positions)) & ((keys <= positions) | (not layer.causal))
        weights = np.exp(np.where(attends, scores, -np.inf))
        return weights / (weights.sum(-1, keepdims=True) + layer.sinks * np.exp(sinks))

    def check(self, platform, main):
        tensors = dict(zip(self.inputs, platform.tensors(self.inputs.values()), strict=True))
        result = main(*tensors.values()).numpy()
        self.verify(result, tensors["keys"].numpy(), tensors["values"].numpy())


def _assert_within(actual, exact, allowed, name):
    wrong = ~(np.abs(actual - exact) <= allowed)
    assert not wrong.any(), (
        f"{wrong.sum()} of {wrong.size} in the {name} are wrong, in tokens "
        f"{np.flatnonzero(wrong.any((1, 2)))[:12]} and heads {np.flatnonzero(wrong.any((0, 2)))}, "
        f"first {np.argwhere(wrong)[0]}: {actual[wrong][:4]} for {exact[wrong][:4]}"
    )


LAYERS = {
    "llama": Layer(8, 2, 128, rotary=128),
    "qwen3_f32": Layer(dtype="float32", head_dim=16, rotary=16, norm=True),
    "window_and_sinks": Layer(7, 1, dtype="float16", window=100, sinks=True),
    "chunks_and_cap": Layer(3, 3, 80, chunk=96, softcap=3.0, rotary=32),
    "fp8": Layer(head_dim=128, fp8=True, rotary=128, norm=True),
    "alibi_narrow_values": Layer(2, 2, 192, 128, alibi=True, page_size=128),
    "smallest_heads": Layer(head_dim=8, dtype="float16", rotary=8),
    "shared_cache": Layer(head_dim=256, causal=False, writes=False),
}
