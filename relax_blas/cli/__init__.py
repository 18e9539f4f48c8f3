"""The `relax-blas` command."""

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

from ..frontends.errors import first_line
from ..generation import DTYPES, KV_DTYPES, ROUNDINGS
from ..host.progress import stage


def _size(text: str) -> tuple[str, int]:
    name, _, size = text.rpartition("=")
    if not name or not size.isdecimal():
        raise argparse.ArgumentTypeError(f"expected AXIS=N, such as batch=8, not {text!r}")
    return name, int(size)


def _bias(text: str) -> tuple[int, float]:
    token, _, bias = text.partition("=")
    try:
        return int(token), float(bias)
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected ID=BIAS, such as 7=-5, not {text!r}") from None


def _parser() -> argparse.ArgumentParser:
    sized, build, language = (argparse.ArgumentParser(add_help=False) for _ in range(3))
    sized.add_argument(
        "--size",
        type=_size,
        action="append",
        default=[],
        metavar="AXIS=N",
        help="fix a named dynamic axis of an ONNX model or a library; may be repeated",
    )
    build.add_argument(
        "--target",
        help="llvm, an architecture such as sm_90a, or a TVM target in JSON "
        "(default: the best device present)",
    )
    build.add_argument("--tune", action="store_true", help="time the candidates for each operation")
    language.add_argument(
        "--max-length",
        type=int,
        metavar="N",
        help="the most tokens of a prompt and its reply (default: 4096, or the model's own limit)",
    )
    language.add_argument(
        "--dtype",
        choices=DTYPES,
        help="the dtype of a language model (default: the checkpoint's)",
    )
    language.add_argument(
        "--quantize",
        choices=ROUNDINGS,
        help="round a language model's weights to nearest; -dynamic also rounds its activations",
    )
    language.add_argument(
        "--kv-dtype", choices=KV_DTYPES, help="the dtype of the KV cache (default: the model's)"
    )
    language.add_argument(
        "--adapter", help="a LoRA adapter's folder or name on the Hub, to merge into the weights"
    )

    parser = argparse.ArgumentParser(
        prog="relax-blas", description="Compile models with their matmuls offloaded."
    )
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    run = subparsers.add_parser(
        "run", parents=[sized, build], help="compile a model, check it and time it beside stock TVM"
    )
    run.add_argument(
        "model",
        nargs="?",
        type=Path,
        help="an .onnx or .pt2 file, or a compiled .so (default: a transformer block)",
    )
    run.add_argument("--no-stock", action="store_true", help="do not build and time stock TVM")

    compile_ = subparsers.add_parser(
        "compile",
        parents=[sized, build, language],
        help="compile a model to a shared library, or a language model to a folder",
    )
    compile_.add_argument(
        "model", help="an .onnx or .pt2 file, or a language model's folder or name on the Hub"
    )
    compile_.add_argument("-o", "--output", type=Path, required=True, metavar="OUT")
    compile_.add_argument(
        "--explain", action="store_true", help="print the table of matmuls for a language model too"
    )

    generate = subparsers.add_parser(
        "generate", parents=[build, language], help="stream a language model's text"
    )
    add = generate.add_argument
    add("model", help="a folder that `compile` wrote, or a checkpoint's folder or name on the Hub")
    add("--prompt", metavar="TEXT", help="default: a conversation on a terminal, and else stdin")
    add("--system", metavar="TEXT", help="a system message before the prompt")
    add("--max-new-tokens", type=int, default=256, metavar="N", help="default: 256")
    add("--temperature", type=float, default=0.0, metavar="T", help="default: 0, which is greedy")
    add("--top-p", type=float, default=1.0, metavar="P", help="nucleus sampling (default: 1)")
    add("--top-k", type=int, metavar="K", help="sample from the K likeliest tokens")
    add("--min-p", type=float, metavar="P", help="drop tokens less than P times the likeliest")
    add("--repetition-penalty", type=float, metavar="R", help="default: 1, which is none")
    add("--logit-bias", type=_bias, action="append", metavar="ID=BIAS", help="may be repeated")
    add("--stop", action="append", metavar="TEXT", help="end before this text; may be repeated")
    add("--json-schema", metavar="JSON", help="a schema for the reply, or a file that holds one")
    add("--template-options", metavar="JSON", help="variables for the chat template, or their file")
    add("--seed", type=int, metavar="N", help="makes sampling reproducible")
    add("--raw", action="store_true", help="continue the text, without the chat template")

    subparsers.add_parser("info", help="list devices, libraries and backends")
    subparsers.add_parser("selftest", help="check each backend on each device against float64")

    parser.add_argument("--traceback", action="store_true", help="show where an error arose")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit status: 0, or 1 after an error or a wrong result."""
    options = _parser().parse_args(argv)
    name = f".{options.command}" if options.command in ("generate", "selftest") else ".commands"
    try:
        with stage("Loading TVM"):
            module = import_module(name, __name__)
        getattr(module, options.command)(options)
    except Exception as error:
        if options.traceback:
            raise
        print(f"relax-blas: {first_line(error)}", file=sys.stderr)
        return 1
    return 0
