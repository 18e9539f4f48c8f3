"""The rows of the attention suite and of the row kernels' suite."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F

from programs import Inputs, Program

# The sets of inputs have this many bytes together, so that none is still in L2 at its turn.
_ROTATED_BYTES, _MOST_SETS = 256 << 20, 16
_EPSILON = 1e-5


def random_tensor(*shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.bfloat16)


def rotated(draw: Callable[[], Inputs]) -> list[Inputs]:
    first = draw()
    if not first[0].is_cuda:
        return [first]
    count = -(-_ROTATED_BYTES // sum(x.nbytes for x in first))
    return [first, *(draw() for _ in range(min(max(count, 2), _MOST_SETS) - 1))]


def _attention(batch, heads, key_heads, queries, keys, depth, causal):
    def attend(query, key, value):
        grouped = heads != key_heads
        result = F.scaled_dot_product_attention(
            query, key, value, is_causal=causal, enable_gqa=grouped
        )
        return result.transpose(1, 2).flatten(2)

    def projected(count: int, length: int) -> torch.Tensor:
        return random_tensor(batch, length, count, depth).transpose(1, 2)

    def keys_or_values() -> torch.Tensor:
        """As a projection writes them or, for a few queries, as a cache holds them."""
        return (
            projected(key_heads, keys)
            if queries == keys
            else random_tensor(batch, key_heads, keys, depth)
        )

    return attend, rotated(lambda: (projected(heads, queries), keys_or_values(), keys_or_values()))


def attention(batch, heads, key_heads, queries, keys, depth, causal=False) -> Program:
    name = "decode" if queries != keys else "causal" if causal else "full"
    size = f"{batch}, {heads}/{key_heads}, {queries} x {keys}, {depth}"
    make = partial(_attention, batch, heads, key_heads, queries, keys, depth, causal)
    return Program(name, size, make, (("untuned", "tuned", "cuDNN"),), "attention")


def layer_norm(x, weight, bias):
    return F.layer_norm(x, weight.shape, weight, bias, _EPSILON)


def rms_norm(x, weight):
    """As `transformers` spells it."""
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + _EPSILON)).to(x.dtype)


def residual_layer_norm(x, residual, weight, bias):
    return layer_norm(x + residual, weight, bias)


def residual_rms_norm(x, residual, weight):
    total = x + residual
    return total, rms_norm(total, weight)


def rms_norm_to_fp8(x, weight):
    return (rms_norm(x, weight).float() * 16).clamp(-448, 448).to(torch.float8_e4m3fn)


def softmax(x):
    return x.softmax(-1)


def group_norm(x, weight, bias):
    return F.silu(F.group_norm(x, 32, weight, bias, _EPSILON))


def _rows(function, shape, tensors, vectors):
    weights = [random_tensor(shape[1]) for _ in range(vectors)]
    return function, rotated(lambda: (*(random_tensor(*shape) for _ in range(tensors)), *weights))


def rows(name: str, function: Callable, shape: tuple[int, ...], tensors=1, vectors=0) -> Program:
    """`function` takes so many tensors of the shape, then vectors along its second axis."""
    make = partial(_rows, function, shape, tensors, vectors)
    contenders = (("untuned", "eager", "torch.compile"),)
    return Program(name, " x ".join(map(str, shape)), make, contenders, None)


ATTENTION = [
    attention(32, 12, 12, 128, 128, 64),
    attention(32, 12, 12, 512, 512, 64),
    attention(64, 12, 12, 197, 197, 64),
    attention(8, 12, 12, 1500, 1500, 64),
    attention(1, 24, 24, 4608, 4608, 128),
    attention(1, 32, 8, 2048, 2048, 128, causal=True),
    attention(1, 32, 8, 16384, 16384, 128, causal=True),
    attention(1, 16, 8, 4096, 4096, 256, causal=True),
    attention(1, 32, 8, 1, 4096, 128),
    attention(1, 32, 8, 1, 32768, 128),
    attention(32, 32, 8, 1, 2048, 128),
    attention(4, 32, 8, 8, 8192, 128),
]

ROWS = [
    rows("layer norm", layer_norm, (12608, 768), vectors=2),
    rows("residual, layer norm", residual_layer_norm, (16384, 768), tensors=2, vectors=2),
    rows("RMS norm", rms_norm, (2048, 4096), vectors=1),
    rows("RMS norm", rms_norm, (262144, 128), vectors=1),
    rows("residual kept, RMS norm", residual_rms_norm, (8192, 2048), tensors=2, vectors=1),
    rows("RMS norm, FP8", rms_norm_to_fp8, (8192, 8192), vectors=1),
    rows("softmax", softmax, (16384, 1024)),
    rows("softmax", softmax, (512, 128256)),
    rows("group norm, SiLU", group_norm, (8, 320, 64, 64), vectors=2),
]
