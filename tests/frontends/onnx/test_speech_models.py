"""Published text-to-speech models, whose sizes depend on values, against onnxruntime."""

import json
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from huggingface_hub import hf_hub_download

import relax_blas

pytestmark = pytest.mark.pretrained
KOKORO = "onnx-community/Kokoro-82M-v1.0-ONNX"


def assert_close(actual, expected, tolerance):
    """As `relax-blas run` compares: each element, relative to itself and to the tensor's RMS."""
    rms = np.sqrt(np.mean(expected.astype(float) ** 2))
    np.testing.assert_allclose(actual, expected, tolerance, tolerance * rms, strict=True)


def nudged(path, seed):
    """A session in which each weight has moved to a neighboring float32."""
    model, generator = onnx.load(path), np.random.default_rng(seed)
    for tensor in model.graph.initializer:
        if (x := onnx.numpy_helper.to_array(tensor)).dtype == "float32" and x.size > 64:
            moved = np.nextafter(x, generator.choice(np.float32([-np.inf, np.inf]), x.shape))
            tensor.CopyFrom(onnx.numpy_helper.from_array(moved, tensor.name))
    return onnxruntime.InferenceSession(model.SerializeToString())


def test_piper():
    """Its vocoder magnifies rounding, so the bound is what one ulp in the weights changes."""
    name = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    path = hf_hub_download("rhasspy/piper-voices", name)
    model, session = relax_blas.load(path, target="llvm"), onnxruntime.InferenceSession(path)
    assert len(model.backends) > 40
    others = [nudged(path, seed) for seed in range(3)]
    for lengths in [40], [13, 6]:
        ids = np.random.default_rng(0).integers(3, 60, (len(lengths), max(lengths)))
        # The first and the last scale are those of the noise.
        inputs = {"input": ids, "input_lengths": np.int64(lengths), "scales": np.float32([0, 1, 0])}
        (expected,) = session.run(None, inputs)
        spread = max(np.abs(each.run(None, inputs)[0] - expected).max() for each in others)
        assert spread < 1e-3
        np.testing.assert_allclose(model(inputs)["output"], expected, 0, 3 * spread, strict=True)
    inputs["scales"] = np.float32([0.667, 1, 0])
    first, second = (model(inputs)["output"] for _ in range(2))
    assert np.abs(first - second).max() > 0.01


def test_kokoro(tmp_path):
    """It takes the angles of an STFT, which jump by 2π with the last bits of their operands.

    So the layers after the STFT get onnxruntime's, and the pitch that feeds it is compared too.
    """
    proto = onnx.load(hf_hub_download(KOKORO, "onnx/model.onnx"))
    (stft,) = (node for node in proto.graph.node if node.op_type == "STFT")
    (pitch,) = (
        node.output[0]
        for node in proto.graph.node
        if "f0_upsamp/Resize" in node.name and node.op_type == "Resize"
    )
    spectra = stft.output[0]
    proto.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, (pitch, spectra)))
    session = onnxruntime.InferenceSession(proto.SerializeToString())
    for node in proto.graph.node:
        node.input[:] = ["given" if name == spectra else name for name in node.input]
    given = onnx.helper.make_tensor_value_info("given", onnx.TensorProto.FLOAT, [1, "n", 11, 2])
    proto.graph.input.append(given)
    onnx.save(proto, tmp_path / "model.onnx")
    model = relax_blas.load(tmp_path / "model.onnx", target="llvm")
    assert len(model.backends) > 80

    tokenizer = json.loads(Path(hf_hub_download(KOKORO, "tokenizer.json")).read_bytes())
    for phonemes in "həlˈoʊ wˈɜːld.", "jˈɛs.":  # noqa: RUF001
        ids = np.int64([[0, *map(tokenizer["model"]["vocab"].get, phonemes), 0]])
        inputs = {"input_ids": ids, "style": np.zeros((1, 256), "f"), "speed": np.float32([1])}
        expected = session.run(None, inputs)
        results = model(inputs, given=expected[2])
        assert_close(results[pitch], expected[1], 5e-4)
        assert_close(results["waveform"], expected[0], 5e-4)
