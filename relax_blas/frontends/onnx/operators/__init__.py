"""Our converters. Importing a module here registers its operators.

We convert an operator where TVM's converter is missing or wrong, or emits TIR that we cannot match.
"""

from . import (  # noqa: F401
    attention,
    casts,
    convolution,
    elementwise,
    indexing,
    layers,
    microsoft_attention,
    microsoft_layers,
    quantized,
    random,
    recurrent,
    reductions,
    resize,
    rotary,
    sequences,
    shape_arithmetic,
    shapes,
    signal,
    slicing,
    vision,
)
