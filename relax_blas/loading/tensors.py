"""Brings a caller's tensors to a VM, whose kernels need them dense and aligned, and back."""

from types import SimpleNamespace
from typing import Any

import ml_dtypes  # noqa: F401  (teaches numpy the names of bfloat16 and FP8)
import numpy as np
import tvm
import tvm_ffi
from tvm.runtime import Device, Tensor

from ..frontends.errors import first_line
from ..interface import TensorInfo

_ALIGNMENT = 64
_CPU = tvm.cpu()
_without_offset = tvm.get_global_func("vm.builtin.ensure_zero_offset")


def as_array(tensor: Tensor, dtype: np.dtype) -> np.ndarray:
    """A writable view of a tensor on the CPU."""
    if dtype.isbuiltin == 1 and (array := np.from_dlpack(tensor)).flags.writeable:
        return array
    # numpy's DLPack has neither bfloat16 nor FP8, and older releases make every view read-only.
    if not tensor.numel():
        return np.empty(tensor.shape, dtype)
    layout = {
        "version": 3,
        "data": (tensor.data_ptr(), False),
        "shape": tensor.shape,
        "strides": tuple(n * dtype.itemsize for n in tensor.strides),
        "typestr": f"|V{dtype.itemsize}",
    }
    return np.asarray(SimpleNamespace(__array_interface__=layout, owner=tensor)).view(dtype)


class InputSlot:
    """One input of one VM, with the buffer for the values that its kernels cannot read in place."""

    def __init__(self, info: TensorInfo, device: Device) -> None:
        self._info, self._device, self._on_cpu = info, device, device == _CPU
        self._dtype, self._place = np.dtype(info.dtype), (device.dlpack_device_type(), device.index)
        self._shape: tuple[int, ...] | None = None
        self._buffer: Any = None
        self._view: Any = None

    def from_array(self, array: np.ndarray | np.generic) -> Tensor:
        if array.dtype is not self._dtype and array.dtype != self._dtype:
            raise self._wrong_dtype(array.dtype)
        if array.shape != self._shape:
            self._resize(array.shape)
        if self._on_cpu:
            self._view[...] = array
        else:
            self._buffer.copyfrom(np.asarray(array, order="C"))
        return self._buffer

    def from_dlpack(self, value: Any) -> Tensor:
        tensor = self._imported(value)
        is_dense = tensor.is_contiguous()
        is_here = tensor.__dlpack_device__() == self._place
        if is_here and is_dense and not tensor.data_ptr() % _ALIGNMENT:
            return _without_offset(tensor)  # The VM checks its dtype.
        if tensor.dtype != self._info.dtype:
            raise self._wrong_dtype(tensor.dtype)
        if tensor.device == _CPU:
            return self.from_array(as_array(tensor, self._dtype))
        if not is_here:
            where = f"is on {tensor.device}, and the model on {self._device}"
            raise ValueError(f"the input {self._info.name} {where}")
        if not is_dense:
            raise ValueError(f"the input {self._info.name} is on a GPU, and so must be contiguous")
        if tensor.shape != self._shape:
            self._resize(tensor.shape)
        return tensor.copyto(self._buffer)

    def write_back(self, passed: Tensor, value: Any) -> None:
        """Gives the caller's `value` what the model has written to `passed`, if that is a copy."""
        if passed is not self._buffer:
            return
        if not isinstance(value, np.ndarray | np.generic):
            tensor = self._imported(value)
            if tensor.device != _CPU:
                passed.copyto(tensor)
                return
            value = as_array(tensor, self._dtype)
        new = self._view if self._on_cpu else passed.numpy()
        if new.tobytes() != value.tobytes():
            if not value.flags.writeable:
                raise ValueError(f"the model writes to {self._info.name}, which is read-only")
            value[...] = new

    def _imported(self, value: Any) -> Tensor:
        name = self._info.name
        if not hasattr(value, "__dlpack__"):
            kind = type(value).__name__
            raise TypeError(f"the input {name} must be a numpy array or a tensor, not a {kind}")
        try:
            # For `stream=None`, the producer orders its work before the default stream's.
            return tvm_ffi.from_dlpack(value if self._on_cpu else value.__dlpack__(stream=None))
        except (BufferError, RuntimeError, ValueError) as error:
            raise ValueError(f"cannot read the input {name}: {first_line(error)}") from error

    def _resize(self, shape: tuple[int, ...]) -> None:
        self._shape = self._buffer = self._view = None  # Frees the old buffer first.
        self._buffer = tvm.runtime.empty(shape, self._info.dtype, self._device)
        self._view = as_array(self._buffer, self._dtype) if self._on_cpu else None
        self._shape = shape

    def _wrong_dtype(self, dtype: Any) -> ValueError:
        return ValueError(f"the input {self._info.name} must be {self._info.dtype}, not {dtype}")
