"""Runs the benchmark suites, and writes their JSON, tables and chart. See docs/benchmarks.md."""

import argparse
import json
import os
import random
import re
import sys
from collections.abc import Iterator
from dataclasses import replace
from importlib import metadata
from pathlib import Path

# The contestants are forked, so their parent must be able to import all this without using CUDA.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"

import remote

if __name__ == "__main__":
    remote.start_importing()

import torch
import tvm

import cpu_generation
import cpu_models
import cpu_torch
import draw
import eight_bit
import eight_bit_models
import gemms
import hybrids
import overheads
import paged_attention
import quality
import race
import report
import serving
import sm80
import sm80_attention
import sweep
import transformers_suite
from relax_blas.backends import BACKENDS
from suites import PROGRAM_SUITES, SUITES, SWEEPS, label, label_of_row, missing_from
from workloads import OURS

_OTHERS = {
    "generation": serving.generation_rows,
    "serving": serving.rows,
    "paged-attention": paged_attention.rows,
    "8-bit": eight_bit.rows,
    "8-bit-models": eight_bit_models.rows,
    "hybrids": hybrids.rows,
    "sm80": sm80.rows,
    "sm80-attention": sm80_attention.rows,
    "host": serving.host_rows,
    "models": transformers_suite.rows,
    "gpu-overheads": overheads.gpu_rows,
    "cpu-models": cpu_models.rows,
    "cpu-generation": cpu_generation.rows,
    "cpu-torch": cpu_torch.rows,
    "cpu": overheads.cpu_rows,
    "perplexity": quality.perplexity_rows,
}
_ON_THE_CPU = ["cpu-between", "cpu-models", "cpu-generation", "cpu-torch", "cpu", "perplexity"]
_CPU_PEERS = {
    "cpu-between": "torch",
    "cpu-models": "onnxruntime",
    "cpu-generation": "llama-cpp-python",
    "cpu-torch": "torch",
    "cpu": "numpy",
}
_SWEEPS, _SWEEP_PATIENCE = [*SWEEPS, "draw"], 300


def _with_earlier(row: dict, measured: list[dict], left_out: list[str]) -> dict:
    """A peer that is left out keeps the times that it had."""
    same = next((each for each in measured if label_of_row(each) == label_of_row(row)), {})
    peers = [name for name in same.get("microseconds", ()) if name not in OURS]
    if not (kept := [name for name in peers if name in left_out]):
        return row
    facts = [fact for fact in ("microseconds", "cold_seconds") if fact in row and fact in same]
    joined = {fact: row[fact] | {name: same[fact][name] for name in kept} for fact in facts}
    return row | joined | {"earlier": kept}


def _selected(suite: str, measured: list[dict], options: argparse.Namespace) -> list:
    wanted = missing_from(suite, measured) if options.resume else SUITES[suite]
    wanted = [each for each in wanted if re.search(options.only or "", label(each))]
    if options.sample and options.sample < len(wanted):
        return random.Random(options.seed).sample(wanted, options.sample)
    return wanted


def _sweep_rows(
    suite: str, measured: list[dict], options: argparse.Namespace
) -> Iterator[dict | race.Failure]:
    on_gpu = suite not in _ON_THE_CPU
    settings = sweep.Settings(
        "cuda" if on_gpu else "cpu",
        options.without,
        options.patience or _SWEEP_PATIENCE,
        options.workers,
        profile=options.profile and on_gpu,
        cold=suite in ("unseen", "draw"),
    )
    if suite == "draw":
        drawn = draw.Draw(options.seed, options.only or "")
        wanted = drawn.first(options.sample or draw.DRAWN)
        settings = replace(settings, instead_of=drawn.instead_of)
    else:
        wanted = _selected(suite, measured, options)
    return sweep.rows(wanted, settings)


def _rows(
    suite: str, measured: list[dict], options: argparse.Namespace
) -> Iterator[dict | race.Failure]:
    if suite in _OTHERS:
        return _OTHERS[suite]()
    if suite in _SWEEPS:
        return _sweep_rows(suite, measured, options)
    wanted = _selected(suite, measured, options)
    if suite in PROGRAM_SUITES:
        return race.rows(wanted, options.without, options.patience)
    set_count = 4 if suite == "fused" else 12
    return (gemms.measure(workload, set_count) for workload in wanted)


def _with_row(suite: str, rows: list[dict], row: dict) -> list[dict]:
    if suite in _OTHERS:
        return [*rows, row]
    by_label = {label_of_row(each): each for each in (*rows, row)}
    if suite == "draw":
        return [*by_label.values()]
    return [by_label[name] for name in map(label, SUITES[suite]) if name in by_label]


def _machine(suite: str) -> str:
    cpu = f"{len(os.sched_getaffinity(0))} cores ({tvm.target.codegen.llvm_get_system_cpu()})"
    if suite in _ON_THE_CPU:
        peer = _CPU_PEERS.get(suite)
        return f"{cpu}, {peer} {metadata.version(peer)}" if peer else cpu
    used = (
        ("cublas", "cudnn", "cutlass")
        if suite in (*PROGRAM_SUITES, "draw")
        else ("cublas", "cutlass")
    )
    libraries = ", ".join(BACKENDS[name].version() for name in used)
    # The host plays no part in the replay of a CUDA graph.
    host = "" if suite not in _OTHERS else f"{cpu}, "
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
    add("--sample", type=int, metavar="COUNT", help="measure so many of those rows, at random")
    add("--seed", type=int, default=0, help="of the sample, or of the draw")
    add(
        "--without",
        nargs="+",
        default=(),
        choices=["tuned", "max-autotune", "torch.compile"],
        help="slow contenders to leave out of the suites of torch programs",
    )
    add(
        "--patience",
        type=float,
        metavar="SECONDS",
        help="there, drop a contender that compiles for longer",
    )
    add("--workers", type=int, help="the processes of a sweep; default: one for each core")
    add("--profile", action="store_true", help="also list the kernels of a sweep's rows")
    return parser


def main(arguments: list[str] | None = None) -> None:
    names = [*SUITES, "draw", *_OTHERS]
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
    failures, verdicts = 0, []
    for suite in suites:
        machine, earlier = _machine(suite), results.get(suite, {"machine": None})
        keeps = suite in SUITES and (options.resume or options.only or options.sample)
        if keeps and earlier["machine"] not in (None, machine):
            parser.error(
                f"cannot resume {suite}: it began on {earlier['machine']}, and this is {machine}"
            )
        measured = earlier["rows"] if earlier["machine"] == machine else []
        results[suite] = {"machine": machine, "rows": measured if keeps else []}
        if suite == "draw":
            results[suite]["seed"] = options.seed
        new, failed = {}, 0
        for row in _rows(suite, measured, options):
            if isinstance(row, race.Failure):
                failed += 1
                print(f"FAILED {row}", file=sys.stderr, flush=True)
                continue
            if suite in (*PROGRAM_SUITES, "draw"):
                row = _with_earlier(row, measured, options.without)
            if suite in _SWEEPS:
                new[label_of_row(row)] = row
                print(report.sweep_line(row), flush=True)
            else:
                print({key: value for key, value in row.items() if key != "kernels"}, flush=True)
            results[suite]["rows"] = _with_row(suite, results[suite]["rows"], row)
            path.write_text(_as_json(results))
        failures += failed
        if new:
            verdicts.append(f"{suite}: {report.sweep_verdict([*new.values()])} {failed} failed.")
    tables = report.tables({name: results[name] for name in names if name in results})
    (options.output / "README.md").write_text(tables, encoding="utf-8")
    if "fused" in results:
        report.chart(results["fused"], options.output / "fused.png")
    # The rows of a sweep have been printed already.
    if not suites or not set(suites) <= set(_SWEEPS):
        print(tables)
    print(*verdicts, sep="\n", flush=True)
    if failures:
        sys.exit(f"{failures} rows failed")


if __name__ == "__main__":
    main()
