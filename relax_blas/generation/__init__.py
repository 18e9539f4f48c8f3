"""Compiles causal language models, and generates text from them without torch."""

# What `--quantize` can round to. It stands here, as the command lists it before torch is imported.
ROUNDINGS = ("int4", "int8", "fp8")
