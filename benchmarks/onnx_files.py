"""The ONNX files of the CPU's suite. Those that are exported here are kept in build/."""

import shutil
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from onnxruntime import quantization
from torch import nn

from vision import convnext, mobilenet, resnet

FOLDER = Path(__file__).parents[1] / "build" / "benchmarks"
Feed = dict[str, np.ndarray]


def kept(name: str, write: Callable[[Path], object]) -> Path:
    """The file or folder of this name, which `write` makes if it is not there yet."""
    if not (path := FOLDER / name).exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=FOLDER) as folder:
            write(Path(folder) / name)
            shutil.move(Path(folder) / name, path)
    return path


def minilm(batch: int, length: int, is_int8: bool) -> tuple[Path, Feed]:
    name = "onnx/model_quantized.onnx" if is_int8 else "onnx/model.onnx"
    ids = np.random.default_rng(0).integers(1000, 30000, (batch, length))
    feed = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
    return Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", name)), feed


class _Samples(quantization.CalibrationDataReader):
    def __init__(self, *feeds: Feed) -> None:
        self._feeds = iter(feeds)

    def get_next(self) -> Feed | None:
        return next(self._feeds, None)


def _statically(source: Path, feed: Feed, path: Path) -> None:
    """What onnxruntime advises for convolutional models: QDQ, with unsigned activations."""
    unsigned = quantization.QuantType.QUInt8
    quantization.quantize_static(
        source, path, _Samples(feed), per_channel=True, activation_type=unsigned
    )


def _dynamically(source: Path, _feed: Feed, path: Path) -> None:
    """What it advises for models that are mostly matmuls."""
    quantization.quantize_dynamic(source, path, ["MatMul"], per_channel=True)


def _exported(
    name: str, make: Callable, shape: tuple[int, ...], quantize: Callable, is_int8: bool
) -> tuple[Path, Feed]:
    feed = {"x": np.random.default_rng(0).standard_normal(shape, "float32")}

    def export(path: Path) -> None:
        torch.manual_seed(0)
        model, inputs = make()
        torch.onnx.export(model.eval(), inputs, path, input_names=["x"], dynamo=False)

    path = kept(f"{name}.onnx", export)
    return kept(f"{name}-int8.onnx", partial(quantize, path, feed)) if is_int8 else path, feed


def linear():
    return nn.Linear(2048, 2048), (torch.randn(1, 2048),)


_IMAGE = (1, 3, 224, 224)
# Each takes whether to give the int8 file.
MODELS: dict[str, Callable[[bool], tuple[Path, Feed]]] = {
    "MiniLM-L6, 1 x 16": partial(minilm, 1, 16),
    "MiniLM-L6, 1 x 128": partial(minilm, 1, 128),
    "MiniLM-L6, 16 x 64": partial(minilm, 16, 64),
    "ResNet-18, 1 x 224": partial(
        _exported, "resnet", partial(resnet, 18, 1, 224), _IMAGE, _statically
    ),
    "MobileNetV2, 1 x 224": partial(
        _exported, "mobilenet", partial(mobilenet, 1, 224), _IMAGE, _statically
    ),
    "ConvNeXt-T, 1 x 224": partial(
        _exported, "convnext", partial(convnext, 18, 1, 224), _IMAGE, _dynamically
    ),
    "Linear 2048, one row": partial(_exported, "linear", linear, (1, 2048), _dynamically),
}
