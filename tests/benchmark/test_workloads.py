"""The benchmark's models, their rooflines, and the check of a result."""

import numpy as np
import onnx
import pytest

from bench import ours
from bench.reference import Reference
from bench.roofline import Work, work_of
from bench.workloads import WORKLOADS, matmul
from rivloom.targets import load_target


@pytest.mark.parametrize("name", [name for name, at in WORKLOADS.items() if at.graph])
def test_every_written_model_is_valid(name):
    onnx.checker.check_model(WORKLOADS[name].graph.model(), full_check=True)


@pytest.mark.parametrize(
    ("name", "macs", "elements"),
    [
        ("matmul", 128 * 256 * 512, 128 * 256 + 256 * 512 + 128 * 512),
        ("conv3x3", 56 * 56 * 64 * 64 * 9, 2 * 64 * 56 * 56 + 64 * 64 * 9 + 64),
        ("depthwise", 56 * 56 * 128 * 9, 2 * 128 * 56 * 56 + 128 * 10),
        ("add", 0, 3 * 1024 * 1024),
        ("mlp", 16 * (784 * 512 + 512 * 256 + 256 * 10), 16 * 794 + 785 * 512 + 513 * 256 + 2570),
    ],
)
def test_work_is_the_direct_algorithms_with_each_byte_moved_once(name, macs, elements):
    assert work_of(WORKLOADS[name].graph.model()) == Work(macs, 4 * elements)


def test_only_the_rows_looked_up_in_a_table_are_compulsory():
    model = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["": 18]> '
        "main (int64[3] ids) => (float[3, 10] y) { y = Gather(table, ids) }"
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones((500, 10), "f"), "table"))
    assert work_of(model).compulsory_bytes == 3 * 8 + 2 * 3 * 10 * 4


def test_the_roofline_is_the_slower_of_arithmetic_and_memory():
    k1 = load_target("spacemit-k1")
    assert Work(8000, 34).least_cycles(k1) == pytest.approx(1000)
    assert Work(8000, 6800).least_cycles(k1) == pytest.approx(2000)


def test_a_result_that_differs_from_the_reference_is_recorded_as_wrong(tmp_path):
    model = tmp_path / "model.onnx"
    onnx.save(matmul("small", 4, 8, 16).graph.model(), model)
    reference = Reference.of(model)
    error, problem = reference.judge([reference.outputs["y"] * np.float32(1.01)], 1e-3)
    assert error == pytest.approx(0.01, rel=1e-3) and "elements differ" in problem
    negated = Reference(reference.inputs, {"y": -reference.outputs["y"]})
    measurement = ours.measure(model, "spacemit-k1", negated)
    assert (measurement.status, measurement.error) == ("wrong", pytest.approx(2, rel=1e-4))
