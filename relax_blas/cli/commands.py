"""What `run`, `compile` and `info` do."""

import argparse
import importlib.metadata
import json
import os
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import tvm
from tvm import relax
from tvm.target import Target

from ..backends import BACKENDS
from ..host.devices import best_target, cuda_obstacle, device_count, device_info
from ..host.progress import stage
from ..loading import load
from ..loading.compiling import compile_module
from ..loading.library import target_kind_of, write_library
from ..loading.model import Model
from ..loading.model_files import import_model
from ..transform.passes import explain
from .accuracy import compare
from .block import transformer_block
from .inputs import random_inputs
from .models import load_example

_PACKAGES = ("relax-blas", "apache-tvm", "apache-tvm-ffi", "torch", "onnx", "onnxruntime")
_SAMPLES, _SAMPLE_MILLISECONDS = 9, 20


def parse_target(text: str | None) -> Target:
    if text is None:
        return best_target()
    try:
        if text.startswith("sm_"):
            return Target({"kind": "cuda", "arch": text})
        return Target(json.loads(text) if text.lstrip().startswith("{") else text)
    except (ValueError, TypeError, RuntimeError) as error:
        raise ValueError(f"--target {text} is not a target: {error}") from error


def _build(mod: tvm.IRModule, target: Target, tune: bool) -> tvm.runtime.Executable:
    with stage("Tuning" if tune else "Choosing kernels"):
        report = explain(mod, target, tune=tune)
    print(report, flush=True)
    with stage("Compiling"):
        return compile_module(mod, target, tune=tune)


def _device(kind: str) -> tvm.runtime.Device:
    device = tvm.cpu() if kind in ("llvm", "c") else tvm.device(kind)
    if not device.exist:
        raise ValueError(f"there is no {kind} device to run on; `compile` needs none")
    return device


def _described(tensors: list[np.ndarray]) -> str:
    return ", ".join(f"{x.dtype}{list(x.shape)}" for x in tensors)


def _milliseconds(compiled: Any, device: tvm.runtime.Device, inputs: list[np.ndarray]) -> float:
    """The median of several samples, each of enough calls for the clock to resolve."""
    timer = relax.VirtualMachine(compiled, device).time_evaluator(
        "main", device, number=1, repeat=_SAMPLES, min_repeat_ms=_SAMPLE_MILLISECONDS
    )
    return 1e3 * timer(*(tvm.runtime.tensor(x, device) for x in inputs)).median


def run(options: argparse.Namespace) -> None:
    if options.model is not None and options.model.suffix.lower() == ".so":
        return _run_library(options)
    with stage("Importing the model and running its reference"):
        target = parse_target(options.target)
        device = _device(target.kind.name)
        if options.model is not None:
            example = load_example(options.model, dict(options.size))
        elif options.size:
            raise ValueError("--size needs an ONNX model or a library")
        else:
            example = transformer_block(on_gpu="gpu" in target.keys)
    print(f"Model:  {example.name}")
    print(f"Inputs: {_described(example.inputs)}")
    print(f"Target: {target.kind.name} {target.attrs.get('arch', target.attrs.get('mcpu', ''))}\n")

    executable = _build(example.mod, target, options.tune)
    with stage("Checking"):
        # Copies, since a model may write to its inputs.
        results = Model(executable.jit())(*map(np.copy, example.inputs))
        verdict = compare(list(results.values()), example)
    print(f"\n{verdict}")
    ours = _report_time(executable, device, example.inputs)
    if not options.no_stock:
        with stage("Compiling and timing stock TVM"):
            # With `libs` left in, the default pipeline would offload too.
            plain = Target({key: value for key, value in target.export().items() if key != "libs"})
            stock = _milliseconds(tvm.compile(example.mod, plain), device, example.inputs)
        print(f"stock TVM  {stock:10.3f} ms  ({stock / ours:.1f}x as long)")


def _report_time(compiled: Any, device: tvm.runtime.Device, inputs: list[np.ndarray]) -> float:
    with stage("Timing"):
        milliseconds = _milliseconds(compiled, device, inputs)
    print(f"Time of one call, the median of {_SAMPLES} samples:")
    print(f"relax_blas {milliseconds:10.3f} ms", flush=True)
    return milliseconds


def _run_library(options: argparse.Namespace) -> None:
    if options.tune:
        raise ValueError("a library is already compiled; give --tune to `compile`")
    with stage("Loading the library"):
        model = load(options.model)
        library, device, kind = model.library, model.device, target_kind_of(model.library)
        if options.target is not None and parse_target(options.target).kind.name != kind:
            raise ValueError(f"{options.model} was compiled for {kind}, not {options.target}")
        inputs = random_inputs(model.inputs, dict(options.size))
    offloaded = ", ".join(f"{n} on {name}" for name, n in Counter(model.backends).items())
    print(f"Model:  {options.model.name}")
    print(f"Inputs: {_described(inputs)}")
    print(f"Target: {kind}\n")
    print(f"Offloaded functions: {offloaded or 'none'}")
    with stage("Running"):
        outputs = list(model(*inputs).values())
    del model  # On a GPU, each VM has its own copy of the weights.
    print(f"Outputs, not checked since a library holds no reference: {_described(outputs)}")
    _report_time(library, device, inputs)


def compile(options: argparse.Namespace) -> None:
    is_file = options.model.lower().endswith((".onnx", ".pt2")) or os.path.isfile(options.model)
    if is_file and not os.path.isdir(options.model):
        return _compile_file(options)
    if options.size:
        raise ValueError("--size needs an ONNX model; a language model takes --max-length")
    from ..generation.compiling import compile_checkpoint

    settings = options.max_length, options.dtype, parse_target(options.target), options.tune
    changes = options.quantize, options.kv_dtype, options.adapter
    report = compile_checkpoint(options.model, options.output, *settings, *changes)
    if options.explain:
        print(report)
    counts = Counter((each.kind, each.backend or "declined") for each in report.operations)
    print(", ".join(f"{kind}: {count} {where}" for (kind, where), count in counts.items()))
    print(f"Wrote {options.output}")


def _compile_file(options: argparse.Namespace) -> None:
    given = options.dtype, options.quantize, options.kv_dtype, options.adapter
    if options.max_length is not None or any(given):
        flags = "--max-length, --dtype, --quantize, --kv-dtype and --adapter"
        raise ValueError(f"{flags} need a language model's folder or name")
    output: Path = options.output
    if output.suffix != ".so" or output.is_dir():
        raise ValueError(f"the output must be a file whose name ends in .so, not {output}")
    if not output.parent.is_dir():
        raise ValueError(f"the folder {output.parent} does not exist")
    target = parse_target(options.target)
    with stage("Importing the model"):
        mod = import_model(Path(options.model), dict(options.size))
    executable = _build(mod, target, options.tune)
    with stage("Linking"):
        write_library(executable, output)
    print(f"\nWrote {output}")


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def info(_options: argparse.Namespace) -> None:
    print("Devices")
    print(f"  {'cpu':<16}{tvm.target.codegen.llvm_get_system_cpu()}, {os.cpu_count()} threads")
    for index in range(device_count()):
        gpu = device_info(index)
        print(
            f"  {f'cuda:{index}':<16}{gpu.name}, {gpu.arch}, "
            f"{gpu.sm_count} SMs, {gpu.l2_bytes >> 20} MiB of L2, "
            f"{gpu.shared_memory_bytes >> 10} KiB of shared memory"
        )
    if obstacle := cuda_obstacle():
        print(f"  {'cuda':<16}{obstacle}")
    print("Libraries")
    for package in _PACKAGES:
        print(f"  {package:<16}{_version(package)}")
    print("Backends")
    for name, backend in BACKENDS.items():
        print(f"  {name:<16}{backend.status()}")
