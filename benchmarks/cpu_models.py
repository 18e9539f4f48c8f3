"""Whole models from ONNX files on the CPU, in f32 and int8, beside onnxruntime."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import tvm

import relax_blas
from cpu_contender import race, row_of, thread_counts
from onnx_files import MODELS


def _compile(source: Path, library: Path) -> None:
    target = tvm.target.Target.from_device(tvm.cpu())
    mod = relax_blas.from_onnx(source)
    tvm.compile(mod, target, relax_pipeline="blas").export_library(str(library))


def _distance(result: np.ndarray, wanted: np.ndarray) -> float:
    return float(np.linalg.norm(result - wanted) / np.linalg.norm(wanted))


def rows() -> Iterator[dict]:
    with tempfile.TemporaryDirectory() as folder:
        inputs = Path(folder) / "inputs.npz"
        for name, files in MODELS.items():
            for dtype in ("f32", "int8"):
                source, feed = files(dtype == "int8")
                np.savez(inputs, **feed)
                if not (library := Path(folder) / f"{source.name}.so").exists():
                    _compile(source, library)
                for threads in thread_counts():
                    measured = race(("library", library), ("onnxruntime", source), inputs, threads)
                    ours, theirs = (each["result"] for each in measured.values())
                    if dtype == "f32":
                        in_floats, allowed = theirs, 1e-4
                    else:  # One rounding that falls the other way changes all that follow it.
                        allowed = 1.5 * _distance(theirs, in_floats)
                    if not (error := _distance(ours, in_floats)) < allowed:
                        raise AssertionError(f"{name} in {dtype} is {error} from onnxruntime's f32")
                    yield row_of(f"{name}, {dtype}", threads, measured, "call")
