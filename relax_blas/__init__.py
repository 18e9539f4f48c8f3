"""A kernel backend for Apache TVM.

Names load on first use: TVM imports this package while it is itself being imported.
"""

from importlib import import_module
from typing import Any

_MODULE_OF = {
    "DeviceInfo": "host.devices",
    "ModelError": "frontends.errors",
    "Offload": "transform.passes",
    "Partition": "transform.passes",
    "Report": "transform.report",
    "TextGenerator": "generation.generator",
    "device_info": "host.devices",
    "explain": "transform.passes",
    "from_onnx": "frontends.onnx.importer",
    "from_torch": "frontends.torch.importer",
    "gencode_flags": "host.arch",
    "kernel_sources": "transform.sources",
    "load": "loading",
    "load_weights": "weights",
}
__all__ = [*_MODULE_OF, "ops"]


def __getattr__(name: str) -> Any:
    if name == "ops":
        return import_module(f"{__name__}.ops")
    if name in _MODULE_OF:
        return getattr(import_module(f"{__name__}.{_MODULE_OF[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
