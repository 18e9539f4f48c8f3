"""The rows of the suites of convolutional models and of single convolutions."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
import transformers
from torch import nn

from forward import FirstOutput, forward
from layers import random_tensor, rotated
from programs import CONTENDERS, Program


def _images(batch: int, side: int) -> tuple[torch.Tensor]:
    return (torch.randn(batch, 3, side, side),)


def _calibrated(model: nn.Module, side: int) -> nn.Module:
    """With the statistics of real activations, as a trained model has them."""
    for norm in (x for x in model.modules() if isinstance(x, nn.BatchNorm2d)):
        norm.momentum = 1
        nn.init.constant_(norm.weight, 0.3)
    model.train()(*_images(4, side))
    return FirstOutput(model)


def resnet(layers: int, batch: int, side: int):
    depths = [2] * 4 if layers == 18 else [3, 4, 6, 3]
    small = {"layer_type": "basic", "depths": depths, "hidden_sizes": [64, 128, 256, 512]}
    config = transformers.ResNetConfig(num_labels=1000, **small if layers < 50 else {})
    return _calibrated(transformers.ResNetForImageClassification(config), side), _images(
        batch, side
    )


def mobilenet(batch: int, side: int):
    model = transformers.MobileNetV2ForImageClassification(transformers.MobileNetV2Config())
    return _calibrated(model, side), _images(batch, side)


def convnext(_layers: int, batch: int, side: int):
    config = transformers.ConvNextConfig(num_labels=1000, layer_scale_init_value=0.1)
    return FirstOutput(transformers.ConvNextForImageClassification(config)), _images(batch, side)


class UNetBlock(nn.Module):
    """Stable Diffusion's residual block."""

    def __init__(self, channels: int, step_channels: int) -> None:
        super().__init__()
        self.norms = nn.ModuleList(nn.GroupNorm(32, channels) for _ in range(2))
        self.convs = nn.ModuleList(nn.Conv2d(channels, channels, 3, padding=1) for _ in range(2))
        self.step = nn.Linear(step_channels, channels)

    def forward(self, x: torch.Tensor, step: torch.Tensor) -> torch.Tensor:
        y = self.convs[0](F.silu(self.norms[0](x))) + self.step(F.silu(step))[..., None, None]
        return x + self.convs[1](F.silu(self.norms[1](y)))


def unet_block(_layers: int, batch: int, side: int):
    return UNetBlock(640, 1280), (torch.randn(batch, 640, side, side), torch.randn(batch, 1280))


VISION = [
    forward("ResNet-50", resnet, 50, 32, 224),
    forward("ConvNeXt-T", convnext, 18, 32, 224),
    forward("Stable Diffusion's UNet block, 640 channels", unet_block, 1, 2, 64),
]


def _with_relu(stride: int, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor):
    return F.relu(F.conv2d(x, weight, bias, stride, weight.shape[-1] // 2))


def _fused_by_torch(function: partial) -> Callable:
    torch.backends.cudnn.benchmark = True
    stride = function.args * 2
    return lambda x, weight, bias: torch.cudnn_convolution_relu(
        x, weight, bias, stride, [weight.shape[-1] // 2] * 2, (1, 1), 1
    )


CONTENDERS["cudnn_convolution_relu"] = _fused_by_torch


def _convolution(batch: int, channels: int, filters: int, side: int, window: int, stride: int):
    def last(*shape: int) -> torch.Tensor:
        return random_tensor(*shape).contiguous(memory_format=torch.channels_last)

    weight = last(filters, channels, window, window) / (window * channels**0.5)
    bias = random_tensor(filters)
    return partial(_with_relu, stride), rotated(
        lambda: (last(batch, channels, side, side), weight, bias)
    )


def convolution(*sizes: int) -> Program:
    kind, contenders = (
        "conv" if sizes[4] > 1 else "gemm",
        ("untuned", "tuned", "cudnn_convolution_relu"),
    )
    size = ", ".join(map(str, sizes))
    return Program("bias, ReLU", size, partial(_convolution, *sizes), (contenders,), kind)


CONVOLUTIONS = [
    convolution(32, 3, 64, 224, 7, 2),
    convolution(32, 64, 64, 56, 3, 1),
    convolution(32, 256, 256, 14, 3, 1),
    convolution(32, 256, 1024, 14, 1, 1),
    convolution(2, 640, 640, 64, 3, 1),
    convolution(1, 256, 256, 512, 3, 1),
]
