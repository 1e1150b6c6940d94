"""SavedModels and Keras files, through tf2onnx.

That runs in a process of its own, since TensorFlow writes to the terminal from C++, keeps its
memory, and does not always share a process with PyTorch.
"""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx

from rivloom.errors import Error, excerpt
from rivloom.frontends.exporters.export import Export, check_export
from rivloom.frontends.extras import require_extra

_CONVERTER = Path(__file__).with_name("tensorflow_converter.py")
_ENVIRONMENT = {"KERAS_BACKEND": "tensorflow", "CUDA_VISIBLE_DEVICES": "", "PYTHONHASHSEED": "0"}


def export_model(path: Path) -> Export:
    require_extra("tensorflow", "a TensorFlow or Keras model", "tensorflow", "tf2onnx")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        command = [sys.executable, "-P", str(_CONVERTER), str(path.absolute()), name]
        done = subprocess.run(
            command, env=os.environ | _ENVIRONMENT, capture_output=True, check=False
        )
        if done.returncode:
            failure = folder / "failure.txt"
            cause = (
                excerpt(failure.read_text("utf-8"))
                if failure.exists()
                else f"status {done.returncode}"
            )
            raise Error(f"{path}: TensorFlow cannot export it: {cause}")
        model = onnx.load(folder / "model.onnx")
        notices: tuple[str, ...] = (
            "The export was not compared with TensorFlow, which cannot run it on seeded inputs.",
        )
        if (folder / "sample.npz").exists():
            with np.load(folder / "sample.npz") as sample:
                arrays = [sample[f"arr_{at}"] for at in range(len(sample))]
            inputs = {value.name: arrays[at] for at, value in enumerate(model.graph.input)}
            notices = check_export(model, "TensorFlow", inputs, arrays[len(inputs) :])
    return Export(model, str(path.resolve()), notices)
