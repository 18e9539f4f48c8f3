"""Compiles causal language models, and generates text from them without torch."""

# The choices of `--dtype` and `--quantize`. The command needs them before it imports anything else.
DTYPES = ("float32", "float16", "bfloat16")
ROUNDINGS = ("int4", "int8", "fp8", "int8-dynamic", "fp8-dynamic")
