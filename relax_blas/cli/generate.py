"""What `generate` does. Given a compiled folder, it imports neither torch nor the compiler."""

import argparse
import sys
from typing import Any

from ..generation.generator import TextGenerator


def generate(options: argparse.Namespace) -> None:
    compile_options: dict[str, Any] = {
        name: value
        for name in ("max_length", "dtype", "quantize", "target", "tune")
        if (value := getattr(options, name)) is not None and value is not False
    }
    if "target" in compile_options:
        from .commands import parse_target

        compile_options["target"] = parse_target(options.target)
    generator = TextGenerator(options.model, **compile_options)
    pieces = generator.stream(
        options.prompt,
        options.max_new_tokens,
        temperature=options.temperature,
        top_p=options.top_p,
        seed=options.seed,
        chat=not options.raw,
    )
    for piece in pieces:
        print(piece, end="", flush=True)
    print(flush=True)
    statistics = generator.statistics
    full = f"; stopped at --max-length {generator.max_length}" * statistics.reached_max_length
    print(
        f"{statistics.prompt_tokens} prompt tokens in {statistics.prefill_seconds:.2f} s; "
        f"{statistics.new_tokens} new tokens, {statistics.tokens_per_second:.1f} tokens/s{full}",
        file=sys.stderr,
    )
