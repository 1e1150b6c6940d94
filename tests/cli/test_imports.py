"""A compilation loads only what its model needs, for imports are much of a small one's time."""

import subprocess
import sys

import pytest
from onnx import parser

from support.tflite_models import Tensor, single

ONNX = """<ir_version: 8, opset_import: ["" : 17]> g (float[4] x) => (float[4] y) { y = Relu(x) }"""
NEVER = {"rivloom.sim", "rivloom.portable", "rivloom.frontends.exporters.hub", "onnxruntime"}


@pytest.mark.parametrize(
    ("suffix", "content", "unneeded"),
    [
        ("onnx", parser.parse_model(ONNX).SerializeToString(), {"tflite"}),
        ("tflite", single("RELU", [Tensor((4,))], Tensor((4,))), {"onnx", "onnx_ir", "sympy"}),
    ],
    ids=["onnx", "tflite"],
)
def test_compiling_imports_no_other_reader_and_no_runner(tmp_path, suffix, content, unneeded):
    (model := tmp_path / f"model.{suffix}").write_bytes(content)
    command = ["-X", "importtime", "-m", "rivloom", "compile", model, "-o", tmp_path / "out"]
    run = subprocess.run([sys.executable, *command], capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in run.stderr.splitlines()}
    assert suffix in imported
    assert not imported & (NEVER | unneeded)
