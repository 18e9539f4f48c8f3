"""Writes a model as a quantized checkpoint, from drawn codes and each format's own layout."""

import contextlib
import json
import re
from functools import partial

import numpy as np
import safetensors.torch
import torch
from transformers import AutoModelForCausalLM

from support import language_models as lm
from support.cases.weight_only import E2M1, spread

GROUP = 32


def _words(codes, bits=4, order=None):
    """Along the last axis."""
    codes = codes.long().unflatten(-1, (-1, 32 // bits))[..., order or slice(None)]
    return (codes << torch.arange(0, 32, bits)).sum(-1).int().contiguous()


def _integers(n, k, bits):
    codes, zeros = torch.randint(2**bits, (n, k)), torch.randint(2**bits, (n, k // GROUP))
    zeros[:2, 0] = torch.tensor([0, 2**bits - 1])
    return codes, zeros, ((torch.rand(n, k // GROUP) + 0.5) / 2 ** (bits + 1)).half()


def _gptq(n, k, bits=4, less_one="each", shuffles=False):
    codes, zeros, scales = _integers(n, k, bits)
    groups = (torch.randperm(k) if shuffles else torch.arange(k)) // GROUP
    words = _words((zeros.T - int(less_one == "each")) % 2**bits, bits)
    tensors = {"qweight": _words(codes, bits).T, "scales": scales.T, "g_idx": groups.int()}
    tensors["qzeros"] = words - (less_one == "word") * 0x11111111
    return tensors, (codes - zeros[:, groups]) * scales.double()[:, groups]


def _awq(n, k):
    codes, zeros, scales = _integers(n, k, 4)
    packed = (_words(x.T, order=[0, 2, 4, 6, 1, 3, 5, 7]) for x in (codes, zeros))
    values = (codes - _each(zeros)) * _each(scales.double())
    return {**dict(zip(["qweight", "qzeros"], packed, strict=True)), "scales": scales.T}, values


def _each(blocks, group=GROUP):
    return blocks.repeat_interleave(group, -1)


def _compressed(n, k, bits=4, is_symmetric=False):
    codes, zeros, scales = _integers(n, k, bits)
    tensors = {"weight_packed": _words(codes, bits), "weight_scale": scales}
    tensors |= {} if is_symmetric else {"weight_zero_point": _words(zeros.T, bits).T}
    centre = 2 ** (bits - 1) if is_symmetric else _each(zeros)
    return tensors | {"weight_shape": torch.tensor([n, k])}, (codes - centre) * _each(
        scales.double()
    )


def _by_channel(n, k):
    codes, scales = torch.randint(-128, 128, (n, k), dtype=torch.int8), (torch.rand(n, 1) + 1) / 500
    return {"weight": codes, "weight_scale": scales}, codes * scales.double()


def _fp8(n, k, block=32):
    codes = torch.randn(n, k).to(torch.float8_e4m3fn)
    scales = torch.rand(-(-n // block), -(-k // block)) / 3
    values = codes.double() * torch.from_numpy(spread(scales.numpy(), (block, block), (n, k)))
    return {"weight": codes, "weight_scale_inv": scales}, values


def _with_input_scale(write, n, k):
    """Layers of one width have one scale, as calibration gives those that share an input."""
    tensors, values = write(n, k)
    return tensors | {"input_scale": torch.tensor([k / 1000])}, values


def _fp8_by_channel(n, k):
    codes, scales = torch.randn(n, k).to(torch.float8_e4m3fn), (torch.rand(n, 1) + 1) / 10
    return {"weight": codes, "weight_scale": scales}, codes.double() * scales.double()


def _fp8_divided(n, k):
    codes, divisors = (torch.randn(n, k) * 50).to(torch.float8_e4m3fn), torch.rand(n) * 200 + 100
    return {"weight": codes, "weight_scale_inv": divisors}, codes.double() / divisors[:, None]


def _modelopt_fp8(n, k):
    codes, scale = torch.randn(n, k).to(torch.float8_e4m3fn), torch.rand(()) / 5 + 0.1
    tensors = {"weight": codes, "weight_scale": scale, "input_scale": torch.tensor(k / 1000)}
    return tensors, codes.double() * scale


def _fp4(*shape):
    codes = torch.randint(16, shape, dtype=torch.uint8)
    return codes[..., ::2] | codes[..., 1::2] << 4, torch.tensor(
        codes.numpy().view(E2M1).astype(float)
    )


def _nvfp4(n, k):
    (codes, values), whole = _fp4(n, k), torch.rand(1) * 20 + 20
    scales = (torch.rand(n, k // 16) + 1).to(torch.float8_e4m3fn)
    tensors = {"weight_packed": codes, "weight_scale": scales, "weight_global_scale": whole}
    return tensors, values * _each(scales.double(), 16) / whole.double()


def _modelopt_nvfp4(n, k):
    tensors, values = _nvfp4(n, k)
    codes, whole = tensors.pop("weight_packed"), 1 / tensors.pop("weight_global_scale")[0]
    return tensors | {"weight": codes, "weight_scale_2": whole}, values


def _mxfp4(*shape):
    codes, values = _fp4(*shape)
    scales = torch.randint(122, 125, (*shape[:-1], shape[-1] // 32), dtype=torch.uint8)
    return codes, scales, values * _each(2.0 ** (scales.double() - 127))


def _compressed_mxfp4(n, k):
    codes, scales, values = _mxfp4(n, k)
    return {"weight_packed": codes, "weight_scale": scales}, values


def _scheme(form, inputs=None, **weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights, "input_activations": inputs}}
    return {"quant_method": "compressed-tensors", "format": form, "config_groups": groups}


_GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": GROUP}
FORMATS = {
    "gptq": (_gptq, _GPTQ),
    "gptq in another order": (partial(_gptq, shuffles=True), _GPTQ | {"desc_act": True}),
    "gptq from GPTQModel": (
        partial(_gptq, less_one="word"),
        _GPTQ | {"meta": {"quantizer": ["gptqmodel:2.2.0"]}},
    ),
    "gptq 2 in bytes": (
        partial(_gptq, bits=8, less_one=None),
        _GPTQ | {"bits": 8, "checkpoint_format": "gptq_v2"},
    ),
    "awq": (_awq, {"quant_method": "awq", "bits": 4, "group_size": GROUP, "version": "gemm"}),
    "compressed int4": (
        _compressed,
        _scheme("pack-quantized", num_bits=4, group_size=GROUP, symmetric=False),
    ),
    "compressed int8": (
        partial(_compressed, bits=8, is_symmetric=True),
        _scheme("pack-quantized", num_bits=8, group_size=GROUP),
    ),
    "compressed channels": (_by_channel, _scheme("int-quantized", num_bits=8)),
    "compressed mxfp4": (_compressed_mxfp4, _scheme("mxfp4-pack-quantized", group_size=32)),
    "nvfp4": (_nvfp4, _scheme("nvfp4-pack-quantized", num_bits=4, group_size=16)),
    "fp8": (_fp8, {"quant_method": "fp8", "weight_block_size": [32, 32]}),
    "fp8 in default blocks": (partial(_fp8, block=128), {"quant_method": "fp8"}),
    "fp8 from GPTQModel": (
        _fp8_divided,
        {"quant_method": "fp8", "weight_scale_method": "row", "weight_scale_semantics": "inverse"},
    ),
    "compressed w8a8 int8": (
        _by_channel,
        _scheme("int-quantized", {"num_bits": 8, "type": "int", "dynamic": True}, num_bits=8),
    ),
    "compressed w8a8 static int8": (
        partial(_with_input_scale, _by_channel),
        _scheme("int-quantized", {"num_bits": 8, "type": "int", "dynamic": False}, num_bits=8),
    ),
    "compressed w8a8 fp8": (
        _fp8_by_channel,
        _scheme("float-quantized", {"type": "float", "dynamic": True}, type="float"),
    ),
    "fp8 with dynamic blocks": (
        partial(_fp8, block=128),
        {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
    ),
    "fp8 with static scales": (
        _modelopt_fp8,
        {"quant_method": "fp8", "activation_scheme": "static"},
    ),
    "modelopt fp8": (_modelopt_fp8, {"quant_method": "modelopt", "quant_algo": "FP8"}),
    "modelopt nvfp4": (_modelopt_nvfp4, {"quant_method": "modelopt", "quant_algo": "NVFP4"}),
}
_NOT_ROUNDED = re.compile(r"embed|wte|wpe|lm_head|router|gate\.weight$")


def save_quantized(model, folder, name):
    """Returns the model with the values that the checkpoint holds."""
    path = lm.save(model, folder) / "model.safetensors"
    wide, narrow = safetensors.torch.load(path.read_bytes()), {}
    transposed = {x for x, module in model.named_modules() if type(module).__name__ == "Conv1D"}
    # safetensors gives them in another order each time, which would change the random codes.
    for key, tensor in sorted(wide.items()):
        layer, _, last = key.rpartition(".")
        is_linear = last == "weight" and tensor.ndim == 2 and not _NOT_ROUNDED.search(key)
        if name == "mxfp4" and tensor.ndim == 3:
            codes, scales, values = _mxfp4(*tensor.mT.shape)
            narrow |= {f"{key}_blocks": codes.unflatten(-1, (-1, 16)), f"{key}_scales": scales}
            tensor.copy_(values.mT)
        elif name != "mxfp4" and is_linear and not len(tensor) % 8 + tensor.shape[1] % GROUP:
            tensor = tensor.T if layer in transposed else tensor
            tensors, values = FORMATS[name][0](*tensor.shape)
            narrow |= {f"{layer}.{part}": x.contiguous() for part, x in tensors.items()}
            tensor.copy_(values)
        else:
            narrow[key] = tensor
    safetensors.torch.save_file(wide, path)
    expected = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    for weight in [*expected.parameters(), *expected.buffers()]:
        weight.data = weight.data.clone()  # They are mapped from the file.
    safetensors.torch.save_file(narrow, path)
    settings = FORMATS[name][1] if name in FORMATS else {"quant_method": name}
    change_json(folder / "config.json", quantization_config=settings)
    return expected


def change_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_bytes()) | changes))


@contextlib.contextmanager
def changed_tensors(folder):
    """Gives a checkpoint's tensors, and saves what is made of them."""
    tensors = safetensors.torch.load((folder / "model.safetensors").read_bytes())
    yield tensors
    (folder / "model.safetensors").unlink()  # A model may have mapped it.
    safetensors.torch.save_file(tensors, folder / "model.safetensors")


def assert_same_weights(read, expected):
    """Every parameter and stored buffer of `expected`, whether `read` has codes for it or not."""
    for name, wanted in expected.state_dict().items():
        path, _, leaf = name.rpartition(".")
        module = read.get_submodule(path)
        if hasattr(module, f"{leaf}_codes"):
            wanted = wanted.mT if getattr(module, f"{leaf}_form")[-1] else wanted
            np.testing.assert_allclose(values_in(module, leaf), wanted, rtol=1e-6, err_msg=name)
        else:
            torch.testing.assert_close(getattr(module, leaf), wanted, rtol=0, atol=0, msg=name)


def values_in(module, name="weight"):
    """Of a weight that has been read, as [..., N, K] in float64."""
    codes, scale, zero, whole = (
        getattr(module, f"{name}_{part}") for part in ("codes", "scale", "zero", "tensor_scale")
    )
    origin, code, block, *_ = getattr(module, f"{name}_form")
    if code:
        nibbles = torch.stack([codes & 15, codes >> 4], -1).flatten(-2)
        values = nibbles.numpy().view(code).astype(float)
    else:
        values = codes.double().numpy()
    centre = origin if zero is None else spread(zero.double().numpy(), block, values.shape)
    values = (values - centre) * spread(scale.double().numpy(), block, values.shape)
    values = values if whole is None else values * whole.double().numpy()[..., None]
    return values[:, np.argsort(module.columns.numpy())] if hasattr(module, "columns") else values
