"""The safetensors file that holds what a model's functions take after their inputs."""

import ctypes
import json
import math
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path

import ml_dtypes  # noqa: F401  (teaches numpy the names of bfloat16 and FP8)
import numpy as np
import safetensors
import safetensors.numpy
import tvm
from tqdm import tqdm

from .errors import ModelError

# safetensors keeps no order, so the file lists each name, with numpy's name for its dtype.
_PARAMETERS = "relax_blas.parameters"


def save_weights(arrays: Mapping[str, np.ndarray], path: str | os.PathLike[str]) -> None:
    """Writes aside and renames, so that a failure leaves an earlier file as it was."""
    listing = json.dumps([[name, array.dtype.name] for name, array in arrays.items()])
    dense = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    with tempfile.TemporaryDirectory(dir=Path(path).parent, prefix=".partial") as folder:
        written = Path(folder, "weights")
        written.touch()
        mode = written.stat().st_mode  # safetensors would let only the owner read it.
        safetensors.numpy.save_file(dense, written, {_PARAMETERS: listing})
        written.chmod(mode)
        written.replace(path)


def load_weights(
    path: str | os.PathLike[str], device: tvm.runtime.Device
) -> list[tvm.runtime.Tensor]:
    """The tensors in an importer's `weights_file`, in the order in which functions take them."""
    try:
        with safetensors.safe_open(path, "numpy") as file:
            listing = (file.metadata() or {}).get(_PARAMETERS)
            shapes = {name: file.get_slice(name).get_shape() for name in file.offset_keys()}
    except (OSError, safetensors.SafetensorError) as error:
        raise ModelError(f"cannot read the weights in {path}: {error}") from error
    dtypes = dict(json.loads(listing or "[]"))
    if listing is None or dtypes.keys() != shapes.keys():
        raise ModelError(f"{path} is not the weights_file of from_torch or from_onnx")
    sizes = {name: math.prod(shapes[name]) * np.dtype(dtypes[name]).itemsize for name in shapes}
    # safetensors cannot give numpy FP8, but has checked that the tensors fill the file's end.
    starts = np.cumsum([os.path.getsize(path) - sum(sizes.values()), *sizes.values()])
    offsets = dict(zip(sizes, starts.tolist(), strict=False))
    copy_in = tvm.get_global_func("runtime.TVMTensorCopyFromBytes")
    tensors = {}
    # The largest come first, so that their mapped pages add nothing to the peak.
    largest_first = sorted(sizes, key=sizes.__getitem__, reverse=True)
    for name in tqdm(largest_first, "Loading weights", leave=False, disable=None, delay=1):
        tensors[name] = tvm.runtime.empty(shapes[name], dtypes[name], device)
        if sizes[name]:
            mapped = np.memmap(path, "uint8", "r", offsets[name], sizes[name])
            copy_in(tensors[name], ctypes.c_void_p(mapped.ctypes.data), sizes[name])
    return [tensors[name] for name in dtypes]
