"""Samples a token on the host. src/kernels/sampling/sample.cuh draws the same one on a GPU.

Tokens are ranked by their logits, and equal ones by their ids. Top-k, top-p and min-p each keep
the ranks above some threshold, so nothing is sorted. A draw is an argmax with Gumbel noise, first
over chunks of the vocabulary by their total weights, and then within the chunk. Top-p rejects a
token that is outside the nucleus, and draws again from those above it. The noise is a function of
the request's key and the position, so a reply does not depend on its batch.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ..descriptions.sizes import ceil_div
from .scheduler import Step
from .settings import Settings

if TYPE_CHECKING:
    from .requests import Request

# What a step gives in place of a token if its largest logit is NaN or infinite.
NO_TOKEN = -1
NOT_FINITE = "the model's logits are not finite; try a wider --dtype"
CHUNK = 1024


class Logprobs(NamedTuple):
    """Under the model's own distribution, which no setting changes."""

    chosen: float
    # The likeliest tokens, in order.
    alternatives: dict[int, float]


class Sampled(NamedTuple):
    """A step's token for each row, and the log-probabilities of the rows that ask for them."""

    tokens: list[int]
    logprobs: dict[int, Logprobs]


def exponent_scale(settings: Settings) -> float:
    """A token's weight is 2 to the power of this times its logit."""
    return min(max(math.log2(math.e) / settings.temperature, 1e-30), 1e30)


def min_p_gap(settings: Settings) -> float:
    """How far below the largest logit min-p cuts."""
    if not settings.min_p:
        return math.inf
    return min(-settings.temperature * math.log(settings.min_p), 1e38)


def sample_on_host(logits: np.ndarray, step: Step[Request]) -> Sampled:
    sampled = Sampled([NO_TOKEN] * len(step.sequences), {})
    for row, request in enumerate(step.sequences):
        if row in step.partial:
            continue
        own = np.asarray(logits[row], "float32")
        token = sampled.tokens[row] = sample(own, request, step.lengths[row])
        if token != NO_TOKEN and request.settings.logprobs is not None:
            sampled.logprobs[row] = logprobs_of(own, token, request.settings.logprobs)
    return sampled


def sample(logits: np.ndarray, request: Request, position: int) -> int:
    """The token at `position`, from a row of float32 logits."""
    settings = request.settings
    with np.errstate(all="ignore"):
        x = _adjusted(logits, request)
        likeliest = int(x.argmax())  # NaN counts as the largest.
        if not np.isfinite(x[likeliest]):
            return NO_TOKEN
        return likeliest if settings.is_greedy else draw(x, settings, request.key, position)


def logprobs_of(logits: np.ndarray, token: int, alternatives: int) -> Logprobs:
    with np.errstate(all="ignore"):
        shifted = logits - logits.max()
        shifted -= np.log(np.exp(shifted).sum())
    ids = np.flatnonzero(_top(logits, alternatives)).tolist() if alternatives else []
    ids.sort(key=lambda x: -logits[x])
    return Logprobs(float(shifted[token]), {x: float(shifted[x]) for x in ids})


def _adjusted(logits: np.ndarray, request: Request) -> np.ndarray:
    settings = request.settings
    if not request.adjusts_logits:
        return logits
    x = logits.copy()
    if settings.logit_bias:
        x[list(settings.logit_bias)] += np.array([*settings.logit_bias.values()], "float32")
    if settings.repetition_penalty != 1:
        penalty, seen = np.float32(settings.repetition_penalty), x[request.tokens]
        x[request.tokens] = np.where(seen > 0, seen / penalty, seen * penalty)
    if request.constraint:
        words = request.constraint.allowed()
        x[np.unpackbits(words.view("uint8"), count=len(x), bitorder="little") == 0] = -np.inf
    return x


def _top(x: np.ndarray, count: int) -> np.ndarray:
    """A mask of the `count` highest ranks."""
    count = min(count, len(x))
    lowest = np.partition(x, -count)[-count]
    kept = x > lowest
    kept[np.flatnonzero(x == lowest)[: count - kept.sum()]] = True
    return kept


def draw(x: np.ndarray, settings: Settings, key: int, position: int) -> int:
    chunks = np.zeros((ceil_div(len(x), CHUNK), CHUNK), "float32")
    weights, largest = chunks.reshape(-1)[: len(x)], x.max()
    np.exp2((x - largest) * np.float32(exponent_scale(settings)), out=weights)
    if settings.top_k:
        weights *= _top(x, settings.top_k)
    nucleus = max(settings.top_p, 1e-30) * chunks.sum()
    if settings.min_p:
        weights *= x >= largest - np.float32(min_p_gap(settings))
    counter = position << 32
    while True:
        chunk = _gumbel_argmax(chunks.sum(1), key, counter)
        token = chunk * CHUNK + _gumbel_argmax(chunks[chunk], key, counter + CHUNK)
        if settings.top_p == 1:
            return token
        weights[:token] *= x[:token] >= x[token]
        weights[token:] *= x[token:] > x[token]
        if chunks.sum() < nucleus:
            return token
        counter += 2 * CHUNK


def _gumbel_argmax(weights: np.ndarray, key: int, counter: int) -> int:
    """Dividing by exponential noise is adding Gumbel noise to the logarithms."""
    # SplitMix64, whose nth output needs none of the others.
    z = (np.arange(len(weights), dtype="uint64") + np.uint64(counter)) * 0x9E3779B97F4A7C15
    z += np.uint64(key)
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9
    z = (z ^ z >> 27) * 0x94D049BB133111EB
    uniform = np.minimum(((z >> 32).astype("float32") + 0.5) * 2.0**-32, 1 - 2.0**-24)
    return int((weights / -np.log1p(-uniform)).argmax())
