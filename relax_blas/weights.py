"""The safetensors file of the weights that a model's functions take after their inputs."""

import ctypes
import json
import math
import os
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import ml_dtypes  # noqa: F401  (teaches numpy the names of bfloat16 and FP8)
import numpy as np
import safetensors
import safetensors.numpy
import tvm
from tqdm import tqdm

from .frontends.errors import ModelError
from .host.checksums import checksum
from .host.staging import replacing_file

# Metadata keys. safetensors keeps no order, so this one lists each name with its numpy dtype.
_PARAMETERS = "relax_blas.parameters"
# Each tensor's checksum, by name. Files of release 0.1 have none.
_CHECKSUMS = "relax_blas.checksums"
_ALIGNMENT = 64


def save_weights(arrays: Mapping[str, np.ndarray], path: str | os.PathLike[str]) -> None:
    """Writes atomically, so that a failure leaves an earlier file as it was."""
    listing = json.dumps([[name, array.dtype.name] for name, array in arrays.items()])
    dense = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    checksums = {name: checksum(array.reshape(-1).view("uint8")) for name, array in dense.items()}
    metadata = {_PARAMETERS: listing, _CHECKSUMS: json.dumps(checksums)}
    with replacing_file(Path(path)) as written:
        written.touch()
        mode = written.stat().st_mode  # safetensors would let only the owner read it.
        safetensors.numpy.save_file(dense, written, metadata)
        written.chmod(mode)


def _allocator(
    sizes: Iterable[int], device: tvm.runtime.Device
) -> Callable[[list[int], str], tvm.runtime.Tensor]:
    """On the CPU, tensors of these sizes share one array, for which numpy asks for huge pages.

    With small pages, a decoding step reads its weights at little over half the memory's speed.
    """
    if device != tvm.cpu():
        return partial(tvm.runtime.empty, device=device)
    free = np.empty(sum(size + _ALIGNMENT for size in sizes) + _ALIGNMENT, "uint8")

    def allocate(shape: list[int], dtype: str) -> tvm.runtime.Tensor:
        nonlocal free
        start, size = -free.ctypes.data % _ALIGNMENT, math.prod(shape) * np.dtype(dtype).itemsize
        own, free = np.split(free[start:], [max(size, 1)])
        return tvm.runtime.from_dlpack(own)._create_view(shape, dtype)

    return allocate


def load_weights(
    path: str | os.PathLike[str], device: tvm.runtime.Device
) -> list[tvm.runtime.Tensor]:
    """The tensors in an importer's `weights_file`, in the order in which functions take them."""
    try:
        with safetensors.safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            shapes = {name: file.get_slice(name).get_shape() for name in file.offset_keys()}
        dtypes = dict(json.loads(metadata.get(_PARAMETERS, "[]")))
        checksums = json.loads(metadata.get(_CHECKSUMS, "null"))
    except (OSError, ValueError, safetensors.SafetensorError) as error:
        raise ModelError(f"cannot read the weights in {path}: {error}") from error
    if _PARAMETERS not in metadata or dtypes.keys() != shapes.keys():
        raise ModelError(f"{path} is not the weights_file of from_torch or from_onnx")
    sizes = {name: math.prod(shapes[name]) * np.dtype(dtypes[name]).itemsize for name in shapes}
    # safetensors cannot read FP8 into numpy, so we map the tensors, which fill the file's end.
    starts = np.cumsum([os.path.getsize(path) - sum(sizes.values()), *sizes.values()])
    offsets = dict(zip(sizes, starts.tolist(), strict=False))
    copy_in = tvm.get_global_func("runtime.TVMTensorCopyFromBytes")
    allocate, tensors = _allocator(sizes.values(), device), {}
    # The largest come first, so that their mapped pages do not raise the peak memory.
    largest_first = sorted(sizes, key=sizes.__getitem__, reverse=True)
    with open(path, "rb") as file, ThreadPoolExecutor(1) as hasher:
        for name in tqdm(largest_first, "Loading weights", leave=False, disable=None, delay=1):
            tensors[name] = allocate(shapes[name], dtypes[name])
            if not sizes[name]:
                continue
            mapped = np.memmap(file, "uint8", "r", offsets[name], sizes[name])
            # Hashing is faster than the copy, and runs beside it on the same pages.
            found = hasher.submit(checksum, mapped) if checksums else None
            copy_in(tensors[name], ctypes.c_void_p(mapped.ctypes.data), sizes[name])
            if found and found.result() != checksums.get(name):
                raise ModelError(f"{path} is damaged: {name} does not match its checksum")
    return [tensors[name] for name in dtypes]
