"""What `generate` does. Given a compiled folder, it imports neither torch nor the compiler."""

import argparse
import contextlib
import json
import sys
from pathlib import Path
from typing import Any

from ..generation.generator import TextGenerator

_COMPILING = ("max_length", "dtype", "quantize", "kv_dtype", "adapter", "target", "tune")
_SETTINGS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "seed", "stop")


def generate(options: argparse.Namespace) -> None:
    settings = {name: getattr(options, name) for name in ("max_new_tokens", *_SETTINGS)}
    settings |= {name: _json(options, name) for name in ("json_schema", "template_options")}
    settings |= {"logit_bias": dict(options.logit_bias or ()), "chat": not options.raw}
    if options.raw and options.system is not None:
        raise ValueError("--system needs the chat template, which --raw turns off")
    messages = [] if options.system is None else [{"role": "system", "content": options.system}]
    generator = _generator(options)
    if options.prompt is None and sys.stdin.isatty():
        return _converse(generator, messages, settings)
    text = sys.stdin.read() if options.prompt is None else options.prompt
    if not text and options.prompt is None:
        raise ValueError("there is no --prompt, and stdin is empty")
    _reply(
        generator, [*messages, {"role": "user", "content": text}] if messages else text, settings
    )


def _json(options: argparse.Namespace, name: str) -> Any:
    if (given := getattr(options, name)) is None:
        return None
    try:
        return json.loads(given if given.lstrip().startswith("{") else Path(given).read_bytes())
    except (OSError, ValueError) as error:
        flag = name.replace("_", "-")
        raise ValueError(f"--{flag} must be a JSON object or a file of one: {error}") from error


def _generator(options: argparse.Namespace) -> TextGenerator:
    given = {name: value for name in _COMPILING if (value := getattr(options, name)) is not False}
    if options.target is not None:
        from .commands import parse_target

        given["target"] = parse_target(options.target)
    return TextGenerator(options.model, **given)


def _reply(generator: TextGenerator, prompt: Any, settings: dict[str, Any]) -> str:
    pieces = []
    with contextlib.closing(generator.stream(prompt, **settings)) as stream:
        for piece in stream:
            pieces.append(piece)
            print(piece, end="", flush=True)
    print(flush=True)
    statistics = generator.statistics
    cached = f" ({statistics.cached_tokens} cached)" * bool(statistics.cached_tokens)
    full = f"; stopped at --max-length {generator.max_length}" * statistics.reached_max_length
    print(
        f"{statistics.prompt_tokens} prompt tokens{cached} in {statistics.prefill_seconds:.2f} s; "
        f"{statistics.new_tokens} new tokens, {statistics.tokens_per_second:.1f} tokens/s{full}",
        file=sys.stderr,
    )
    return "".join(pieces)


def _converse(generator: TextGenerator, messages: list[Any], settings: dict[str, Any]) -> None:
    """Without a chat template, each line is a text to continue."""
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401  (It gives `input` editing and a history.)
    is_chat = settings["chat"] and (generator.has_chat_template or bool(messages))
    print("Ctrl-C takes back a turn, and Ctrl-D ends the conversation.", file=sys.stderr)
    while True:
        try:
            text = input("> ")
        except (EOFError, KeyboardInterrupt):
            return print()
        if not text.strip():
            continue
        asked = [*messages, {"role": "user", "content": text}]
        try:
            reply = _reply(generator, asked if is_chat else text, settings)
        except KeyboardInterrupt:
            print()
        else:
            messages = [*asked, {"role": "assistant", "content": reply}]
