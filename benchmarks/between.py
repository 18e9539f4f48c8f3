"""The rows of the suites of small graphs: what models compute between their matmuls."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import randint, randn

from layers import rotated
from programs import Inputs, Program, default_dtype

_FP8, _FP8_MAX = torch.float8_e4m3fn, 448


@dataclass(frozen=True)
class _Graph:
    function: Callable
    shape: tuple[int, ...]
    # The inputs, from the shape. Its first size is smaller on the CPU.
    draw: Callable[..., Inputs]
    # Its results pass through codes of 8 bits, so they are compared with eager's.
    quantizes: bool


_GRAPHS: dict[str, _Graph] = {}


def _normal(count: int) -> Callable[..., Inputs]:
    return lambda *shape: [randn(shape) for _ in range(count)]


def _graph(name: str, shape: tuple[int, ...], draw=None, quantizes=False) -> Callable:
    def register(function: Callable) -> Callable:
        _GRAPHS[name] = _Graph(function, shape, draw or _normal(1), quantizes)
        return function

    return register


def _affine(axis: int) -> Callable[..., Inputs]:
    return lambda *shape: (randn(shape), randn(shape[axis]), randn(shape[axis]))


def _channels_last(*shape: int) -> torch.Tensor:
    return randn(shape).contiguous(memory_format=torch.channels_last)


@_graph("min-max scaling", (4, 3, 512, 512))
def min_max(x):
    return (x - x.amin()) / (x.amax() - x.amin())


def _fp8_operands(scales: tuple[int, ...], rows: int, width: int) -> Inputs:
    scale = (1 + torch.rand(scales, dtype=torch.float32)) / 64
    return randn(rows, width), randn(4096, width).to(_FP8), scale


def _fp8_linear(x, amax, weight, weight_scale):
    scale = amax.float() / _FP8_MAX
    codes = (x.float() / scale).clamp(-_FP8_MAX, _FP8_MAX).to(_FP8)
    return torch._scaled_mm(codes, weight.T, scale, weight_scale, out_dtype=x.dtype)


@_graph("FP8 linear, a scale for the tensor", (2048, 4096), partial(_fp8_operands, ()), True)
def fp8_by_tensor(x, *weight):
    return _fp8_linear(x, x.abs().amax(), *weight)


@_graph("FP8 linear, a scale for each row", (2048, 4096), partial(_fp8_operands, (1, 4096)), True)
def fp8_by_row(x, *weight):
    return _fp8_linear(x, x.abs().amax(-1, keepdim=True), *weight)


def _int8_operands(rows: int, width: int) -> Inputs:
    return randn(rows, width), randint(-127, 128, (4096, width), dtype=torch.int8), randn(4096)


@_graph("int8 linear, a scale for each row", (2048, 4096), _int8_operands, True)
def int8_by_row(x, weight, weight_scale):
    scale = x.abs().amax(-1, keepdim=True).float() / 127
    codes = (x.float() / scale).round().clamp(-127, 127).to(torch.int8)
    return (torch._int_mm(codes, weight.T) * scale * weight_scale).to(x.dtype)


@_graph("FP8 codes and scales for blocks of 128", (4096, 7168), quantizes=True)
def fp8_blocks(x):
    blocks = x.float().unflatten(-1, (-1, 128))
    scales = blocks.abs().amax(-1, keepdim=True).clamp(min=1e-4) / _FP8_MAX
    return (blocks / scales).to(_FP8).flatten(1), scales.squeeze(-1)


@_graph("L2 normalization", (16384, 1024))
def normalize(x):
    return F.normalize(x, dim=-1)


@_graph("standardized columns", (16384, 512))
def standardize(x):
    return (x - x.mean(0)) / x.std(0)


@_graph("softmax over channels", (4, 19, 512, 512))
def channel_softmax(x):
    return x.softmax(1)


def _logits_and_labels(rows: int, classes: int) -> Inputs:
    return randn(rows, classes), randint(classes, (rows,))


@_graph("log-probabilities of tokens", (1024, 128256), _logits_and_labels)
def log_probabilities(logits, labels):
    return logits.float().log_softmax(-1).gather(1, labels[:, None])


@_graph("distance to the nearest of 4096", (16384, 128), lambda n, d: (randn(n, d), randn(4096, d)))
def nearest(points, centers):
    squares = points.square().sum(1, keepdim=True) + centers.square().sum(1)
    return (squares - 2 * points @ centers.T).amin(1)


@_graph("Swin's shifted windows", (32, 56, 56, 96))
def shifted_windows(x):
    windows = x.roll((-3, -3), (1, 2)).view(-1, 8, 7, 8, 7, 96)
    return windows.transpose(2, 3).reshape(-1, 49, 96)


@_graph("product with a transpose", (4, 2048, 2048), _normal(2))
def transposed_product(a, b):
    return (a.mT * b).contiguous()


def _tokens_and_tables(batch: int, length: int, width: int) -> Inputs:
    ids = randint(30522, (batch, length)), torch.arange(length)
    return *ids, randn(30522, width), randn(length, width), randn(width), randn(width)


@_graph("two embeddings, layer norm", (32, 512, 768), _tokens_and_tables)
def embeddings(tokens, positions, words, places, weight, bias):
    total = F.embedding(tokens, words) + F.embedding(positions, places)
    return F.layer_norm(total, weight.shape, weight, bias)


@_graph("layer norm", (16384, 1024), _affine(-1))
def layer_norm(x, weight, bias):
    return F.layer_norm(x, weight.shape, weight, bias)


@_graph("softmax of scaled and biased scores", (16, 1000, 1000), _normal(2))
def biased_softmax(scores, bias):
    return (scores * 0.125 + bias[0]).softmax(-1)


@_graph("group norm, SiLU", (8, 320, 64, 64), _affine(1))
def group_norm(x, weight, bias):
    return F.silu(F.group_norm(x, 32, weight, bias))


@_graph("layer norm over channels", (32, 96, 56, 56), _affine(1))
def channel_norm(x, weight, bias):
    centered = x - x.mean(1, keepdim=True)
    normalized = centered / (centered.square().mean(1, keepdim=True) + 1e-6).sqrt()
    return weight[:, None, None] * normalized + bias[:, None, None]


@_graph("global response norm", (32, 28, 28, 768), _affine(-1))
def response_norm(x, weight, bias):
    norms = torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True)
    return weight * (x * (norms / (norms.mean(-1, keepdim=True) + 1e-6))) + bias + x


def _states_and_mask(batch: int, length: int, width: int) -> Inputs:
    kept = torch.arange(length) < randint(length // 2, length, (batch, 1))
    return randn(batch, length, width), kept.long()


@_graph("masked mean of tokens, normalized", (64, 512, 768), _states_and_mask)
def mean_pooling(states, mask):
    weights = mask[..., None].to(states.dtype)
    return F.normalize((states * weights).sum(1) / weights.sum(1).clamp(min=1e-9), dim=-1)


def _heads_and_angles(*shape: int) -> Inputs:
    return randn(shape), *(randn(shape[1], 1, 32) for _ in range(2))


@_graph("interleaved rotary on half of each head", (4, 2048, 16, 128), _heads_and_angles)
def partial_rotary(x, cos, sin):
    even, odd = x[..., :64:2], x[..., 1:64:2]
    rotated_pairs = torch.stack([even * cos - odd * sin, odd * cos + even * sin], -1)
    return torch.cat([rotated_pairs.flatten(-2), x[..., 64:]], -1).transpose(1, 2).contiguous()


def _coarse_and_fine(batch: int, channels: int, *sides: int) -> Inputs:
    return randn(batch, channels, *sides), randn(batch, channels, *(2 * x for x in sides))


@_graph("bilinear upsampling, concatenation", (8, 128, 64, 64), _coarse_and_fine)
def skip_connection(coarse, fine):
    return torch.cat([F.interpolate(coarse, scale_factor=2, mode="bilinear"), fine], 1)


@_graph("ReLU, max pooling, channels last", (32, 64, 112, 112), lambda *s: [_channels_last(*s)])
def stem_pooling(x):
    return F.max_pool2d(x.relu(), 3, 2, 1)


@_graph("pixel shuffle, reflection padding", (4, 256, 128, 128))
def shuffle_and_pad(x):
    return F.pad(F.leaky_relu(F.pixel_shuffle(x, 2), 0.2), (3, 3, 3, 3), mode="reflect")


@_graph("cross entropy with label smoothing", (4096, 32000), _logits_and_labels)
def cross_entropy(logits, labels):
    return F.cross_entropy(logits.float(), labels, label_smoothing=0.1)


@_graph("argmax of scaled logits with noise", (256, 128256), _normal(2))
def gumbel_argmax(logits, noise):
    return (logits.float() * 2 + noise.float()).argmax(-1)


@_graph("decay by a cumulative sum over time", (8, 2048, 1024))
def decay(x):
    return (-F.softplus(x.float()).cumsum(1) / 2048).exp().to(x.dtype)


@_graph("cumulative probabilities", (512, 32000))
def cumulative_probabilities(logits):
    return logits.float().softmax(-1).cumsum(-1)


def _outputs_and_routes(tokens: int, top: int, width: int) -> Inputs:
    places = torch.randperm(tokens * top).view(tokens, top)
    return randn(tokens * top, width), places, randn(tokens, top)


@_graph("weighted sum of gathered rows", (4096, 4, 2048), _outputs_and_routes)
def combine(outputs, places, weights):
    return (outputs[places] * weights.softmax(-1)[..., None]).sum(1)


def _make(name: str, shape: tuple[int, ...], dtype: torch.dtype):
    graph = _GRAPHS[name]
    with default_dtype(dtype):
        return graph.function, rotated(partial(graph.draw, *shape))


def graphs(dtype: torch.dtype, contenders: tuple[str, ...], divisor: int = 1) -> list[Program]:
    """The first size of each shape is divided by `divisor`."""

    def program(name: str, graph: _Graph) -> Program:
        shape = (max(1, graph.shape[0] // divisor), *graph.shape[1:])
        wider = torch.float64 if dtype == torch.float32 else torch.float32
        make, size = partial(_make, name, shape, dtype), " x ".join(map(str, shape))
        return Program(name, size, make, (contenders,), None, None if graph.quantizes else wider)

    return [program(*each) for each in _GRAPHS.items()]


BETWEEN = graphs(torch.bfloat16, ("untuned", "eager", "torch.compile"))
# On the CPU, torch's 8-bit matmuls are missing or slow, and so are no peers.
CPU_BETWEEN = [
    each for each in graphs(torch.float32, ("untuned", "eager"), 4) if "linear," not in each.name
]
