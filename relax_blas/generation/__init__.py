"""Compiles causal language models, and generates text from them without torch."""

# The choices of `--dtype`, `--kv-dtype` and `--quantize`, which the command needs at its start.
DTYPES = ("float32", "float16", "bfloat16")
KV_DTYPES = {"fp8": "float8_e4m3fn"}
ROUNDINGS = ("int4", "int8", "fp8", "int8-dynamic", "fp8-dynamic")
