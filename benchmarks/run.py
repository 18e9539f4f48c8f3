"""Runs the benchmark suites, and writes their JSON, tables and chart. See docs/benchmarks.md."""

import argparse
import json
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

# The contestants are forked, so their parent must be able to import all this without using CUDA.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"

import torch
import tvm

import cpu_models
import gemms
import overheads
import quality
import race
import report
import serving
import transformers_suite
from relax_blas.backends import BACKENDS
from suites import PROGRAM_SUITES, SUITES, label, label_of_row, missing_from

_OTHERS = {
    "generation": serving.generation_rows,
    "host": serving.host_rows,
    "models": transformers_suite.rows,
    "gpu-overheads": overheads.gpu_rows,
    "cpu-models": cpu_models.rows,
    "cpu": overheads.cpu_rows,
    "perplexity": quality.perplexity_rows,
}
_ON_THE_CPU = ["cpu-models", "cpu", "perplexity"]


def _rows(
    suite: str, measured: list[dict], options: argparse.Namespace
) -> Iterator[dict | race.Failure]:
    if suite in _OTHERS:
        return _OTHERS[suite]()
    wanted = missing_from(suite, measured) if options.resume else SUITES[suite]
    wanted = [each for each in wanted if re.search(options.only or "", label(each))]
    if suite in PROGRAM_SUITES:
        return race.rows(wanted, options.without, options.patience)
    set_count = 4 if suite == "fused" else 12
    return (gemms.measure(workload, set_count) for workload in wanted)


def _with_row(suite: str, rows: list[dict], row: dict) -> list[dict]:
    if suite not in SUITES:
        return [*rows, row]
    by_label = {label_of_row(each): each for each in (*rows, row)}
    return [by_label[name] for name in map(label, SUITES[suite]) if name in by_label]


def _machine(suite: str) -> str:
    cpu = f"{len(os.sched_getaffinity(0))} cores ({tvm.target.codegen.llvm_get_system_cpu()})"
    if suite in _ON_THE_CPU:
        return f"{cpu}, {BACKENDS['cblas'].version()}"
    used = ("cublas", "cudnn", "cutlass") if suite in PROGRAM_SUITES else ("cublas", "cutlass")
    libraries = ", ".join(BACKENDS[name].version() for name in used)
    # The host plays no part in the replay of a CUDA graph.
    host = "" if suite in SUITES else f"{cpu}, "
    return f"{torch.cuda.get_device_name()}, {host}torch {torch.__version__}, {libraries}"


def _as_json(results: dict) -> str:
    """Compact, but with a line for each row, so that a diff shows which rows were measured."""
    return json.dumps(results, separators=(",", ":")).replace('{"workload"', '\n{"workload"') + "\n"


def _parser(names: list[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--suites", nargs="*", choices=names, help="default: all that can run here")
    add("--output", type=Path, default=Path(__file__).parent / "results")
    add("--resume", action="store_true", help="keep the complete rows already measured")
    add(
        "--only",
        metavar="REGEX",
        help='measure the rows whose "name (size)" matches; keep the rest',
    )
    add(
        "--without",
        nargs="+",
        default=(),
        choices=["tuned", "max-autotune"],
        help="slow contenders to leave out of the suites of torch programs",
    )
    add(
        "--patience",
        type=float,
        metavar="SECONDS",
        help="there, drop a contender that compiles for longer",
    )
    return parser


def main(arguments: list[str] | None = None) -> None:
    names = [*SUITES, *_OTHERS]
    parser = _parser(names)
    options = parser.parse_args(arguments)
    runnable = names if torch.cuda.is_available() else _ON_THE_CPU
    suites = runnable if options.suites is None else options.suites
    if missing := [suite for suite in suites if suite not in runnable]:
        parser.error(f"{', '.join(missing)} need an NVIDIA GPU and a CUDA build of torch")

    options.output.mkdir(parents=True, exist_ok=True)
    path = options.output / "results.json"
    # Suites that are not run keep their results.
    results = json.loads(path.read_bytes()) if path.exists() else {}
    failures = 0
    for suite in suites:
        machine = _machine(suite)
        if not ((options.resume or options.only) and suite in SUITES and suite in results):
            results[suite] = {"machine": machine, "rows": []}
        elif (earlier := results[suite]["machine"]) != machine:
            parser.error(f"cannot resume {suite}: it began on {earlier}, and this is {machine}")
        for row in _rows(suite, results[suite]["rows"], options):
            if isinstance(row, race.Failure):
                failures += 1
                print(row, file=sys.stderr, flush=True)
                continue
            print({key: value for key, value in row.items() if key != "kernels"}, flush=True)
            results[suite]["rows"] = _with_row(suite, results[suite]["rows"], row)
            path.write_text(_as_json(results))
    tables = report.tables({name: results[name] for name in names if name in results})
    (options.output / "README.md").write_text(tables, encoding="utf-8")
    if "fused" in results:
        report.chart(results["fused"], options.output / "fused.png")
    print(tables)
    if failures:
        sys.exit(f"{failures} rows failed")


if __name__ == "__main__":
    main()
