"""Samples the next token from a row of logits."""

import math

import numpy as np

# What a step gives in place of a token if its largest logit is NaN or infinite.
NO_TOKEN = -1
NOT_FINITE = "the model's logits are not finite; try a wider --dtype"


def check_settings(temperature: float, top_p: float) -> None:
    if not 0 <= temperature < math.inf:
        raise ValueError(f"the temperature must be 0 or more, not {temperature}")
    if not 0 < top_p <= 1:
        raise ValueError(f"top-p must be above 0 and at most 1, not {top_p}")


def draw(logits: np.ndarray, temperature: float, top_p: float, random: np.random.Generator) -> int:
    """Nucleus sampling: from the fewest likeliest tokens whose probabilities reach `top_p`."""
    if not np.isfinite(logits.max()):
        raise ValueError(NOT_FINITE)
    with np.errstate(over="ignore"):
        weights = np.exp((logits - logits.max()) / np.float32(max(temperature, 1e-30)))
    total = weights.sum(dtype="float64")
    # Tokens below this threshold total less than 1 - top_p, so they need not be sorted.
    tokens = np.flatnonzero(weights >= (1 - top_p) * total / len(weights))
    if top_p < 1:
        tokens = tokens[np.argsort(-weights[tokens], kind="stable")]
    cumulative = np.cumsum(weights[tokens], dtype="float64")
    if top_p < 1:
        cumulative = cumulative[: np.searchsorted(cumulative, top_p * total) + 1]
    return int(tokens[np.searchsorted(cumulative[:-1], random.random() * cumulative[-1], "right")])
