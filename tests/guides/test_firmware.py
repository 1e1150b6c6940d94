"""docs/guides/firmware.md, on a small model with state and with an old converter's biases."""

import re

import numpy as np
import pytest
from PIL import Image

from support import tools
from support.guides import follow

models = pytest.importorskip("support.tflite_models", reason="the tflite extra is not installed")


def detector(image, bias_axis):
    features = models.depthwise(image, 96, bias_axis)
    lstm = models.fused_lstm(models.int8((1, 1, 6), 0.01), 0.003, 2**-11)
    reshape = "RESHAPE", [*features.outputs, models.ints([1, 1, 6])], lstm.inputs
    operations = [*features.operations, reshape, *lstm.operations]
    return models.model_of(models.Graph([image], operations, lstm.outputs))


def test_the_firmware_prints_what_litert_gives_for_each_frame(tmp_path):
    clang, _ = tools.llvm("clang"), tools.llvm("ld.lld")
    image = models.int8((1, 96, 96, 1), 1 / 128, -1)
    (tmp_path / "person_detect.tflite").write_bytes(detector(image, bias_axis=3))
    (tmp_path / "sound.tflite").write_bytes(detector(image, bias_axis=0))
    frames = [models.seeded(image, seed) for seed in range(2)]
    for name, frame in zip(("person", "no_person"), frames, strict=True):
        Image.fromarray(frame.squeeze().view(np.uint8)).save(tmp_path / f"{name}.bmp")

    compiled, linked, ran = follow("firmware", tmp_path, {"clang ": f"{clang} -Wall -Werror "})

    assert "Verified: the results agree with LiteRT" in compiled
    assert re.search(r"RAM: .* 256 KB", linked)
    assert "ran on mcu256" in ran
    printed = re.findall(r"^scores (.*) in [1-9]\d* cycles$", ran, re.MULTILINE)
    expected = models.successive_outputs(tmp_path / "sound.tflite", frames)
    assert printed == [" ".join(map(str, scores.ravel())) for scores in expected]
