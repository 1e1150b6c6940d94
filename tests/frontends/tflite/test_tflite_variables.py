"""Variable tensors as the program's state, held to one LiteRT interpreter's successive calls."""

from dataclasses import replace

import numpy as np
import pytest

import rivloom
from support.onnx_models import assert_same_outputs
from support.tflite_models import (
    Graph,
    Tensor,
    fused_lstm,
    int8,
    ints,
    model_of,
    options,
    seeded,
    successive_outputs,
)


def running_sum(x):
    total, y = replace(x, is_variable=True), replace(x)
    operations = [("ADD", [x, total], [y], options("Add")), ("MAXIMUM", [y, y], [total])]
    return Graph([x], operations, [y])


def showing_its_cell(lstm):
    cell, y = lstm.operations[0][1][18], Tensor((2, 20))
    return Graph(lstm.inputs, [*lstm.operations, ("RESHAPE", [cell, ints([2, 20])], [y])], [y])


def saved(folder, *graphs):
    (folder / "model.tflite").write_bytes(model_of(*graphs))
    return folder / "model.tflite"


GRAPHS = {
    "int8 LSTM": fused_lstm(int8((1, 2, 6), 0.03, 7), 0.003, 2**-11),
    "float LSTM": showing_its_cell(fused_lstm(Tensor((2, 1, 6)))),
    "int8 sum": running_sum(int8((8,), 0.1, -20)),
    "uint8 sum": running_sum(Tensor((8,), np.uint8, 0.1, 100)),
}


@pytest.mark.parametrize("graph", GRAPHS.values(), ids=GRAPHS)
def test_successive_calls_and_a_reset_are_as_in_litert(graph, tmp_path):
    path, frames = saved(tmp_path, graph), [seeded(graph.inputs[0], at) for at in range(3)]
    program = rivloom.compile(path, "mcu-scalar")
    session, expected = program.session(), list(successive_outputs(path, frames))
    for _ in range(2):
        actual = [y for x in frames for y in session.run({"t0": x}).outputs.values()]
        assert_same_outputs(actual, expected)
        session.reset()
    verification = program.verify(per_layer=True)
    assert verification.ok
    assert len(verification.outputs) == 3


@pytest.mark.parametrize("fuse", [False, True])
def test_each_model_of_a_pipeline_has_variables_of_its_own(fuse, tmp_path):
    path = saved(tmp_path, GRAPHS["int8 sum"])
    program = rivloom.compile({"a": path, "b": path}, wires={"a.t2": "b.t0"}, fuse=fuse)
    frames, session = [seeded(int8((8,), 0.1), at) // 8 for at in range(3)], program.session()
    actual = [session.run({"a.t0": x}).outputs["b.t2"] for x in frames]
    assert_same_outputs(actual, list(successive_outputs(path, successive_outputs(path, frames))))
    assert program.verify().ok


def test_a_variable_in_a_subgraph_is_refused(tmp_path):
    x, y, condition = Tensor((8,)), Tensor((8,)), Tensor((), np.bool_)
    branch = "IF", [condition, x], [y], options("If", thenSubgraphIndex=1, elseSubgraphIndex=1)
    path = saved(tmp_path, Graph([condition, x], [branch], [y]), running_sum(Tensor((8,))))
    with pytest.raises(rivloom.Error, match="'t1' is a variable of a subgraph"):
        rivloom.compile(path)


def test_a_batch_that_the_state_cannot_hold_is_refused(tmp_path):
    path = saved(tmp_path, fused_lstm(Tensor((1, 2, 6), signature=(-1, 2, 6))))
    with pytest.raises(rivloom.Error, match="does not fit a batch of 4"):
        rivloom.compile(path, shapes={"t0": (4, 2, 6)})


def test_quantizing_does_not_turn_variables_into_ports(tmp_path):
    with pytest.raises(rivloom.Error, match="it has variables"):
        rivloom.compile(saved(tmp_path, running_sum(Tensor((8,)))), precision="fp16")
