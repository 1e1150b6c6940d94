"""A few small models for the tests of the output folder, the runners and the command line."""

from functools import cache

import numpy as np

import rivloom
from support.onnx_models import Input, model, node, weights

RV32 = {"isa": "rv32imf_zve32f", "vlen": 128, "memory.dram.size": "64 MiB"}
HOSTILE = (
    'a*/\n#error out\n.word 7 /* "\\',
    "[bold red]\x1b[31m:smile:\r\u202e??/",
    "</td><script>alert(1)</script>{{ 7 * 7 }}%s é\\",
)


def cnn(names=("first", "second", "dense"), x="x", y="y", seed=0):
    """Three layers whose sizes fill no vector exactly."""
    nodes = [
        node("Conv", "x w1 b1", "c1", name=names[0], pads=[1, 1, 1, 1]),
        node("Relu", "c1", "r1", name="relu"),
        node("Conv", "r1 w2", "c2", name=names[1], strides=[2, 2]),
        node("Flatten", "c2", "flat", name="flatten"),
        node("MatMul", "flat w3", "y", name=names[2]),
    ]
    shapes = {"w1": (5, 3, 3, 3), "b1": (5,), "w2": (7, 5, 3, 3), "w3": (84, 11)}
    constants = {name: weights(*shape, seed=seed) for name, shape in shapes.items()}
    proto = model(nodes, {"x": (1, 3, 9, 7), **constants})
    proto.graph.input[0].name = proto.graph.node[0].input[0] = x
    proto.graph.output[0].name = proto.graph.node[-1].output[0] = y
    return proto


CNN_MACS = [9 * 7 * 5 * 27, 4 * 3 * 7 * 45, 84 * 11]


def sequence(dim="seq"):
    """Two inputs and two outputs with a symbolic length. The second output is twice as long."""
    nodes = [
        node("MatMul", "x w", "product", name="project"),
        node("Add", "product shift", "y", name="add"),
        node("Concat", "x x", "twice", name="concat", axis=0),
    ]
    return model(nodes, {"x": (dim, 6), "shift": (dim, 5), "w": weights(6, 5)}, "y twice")


def lookup():
    tensors = {"table": weights(3, 4), "ids": Input((20,), np.int64)}
    return model([node("Gather", "table ids", "y", name="lookup")], tensors)


@cache
def cnn_program():
    return rivloom.compile(cnn())


@cache
def sequence_program():
    return rivloom.compile(sequence(), dims={"seq": rivloom.Range(1, 40)})


def snapshot(folder):
    """Every file's bytes, and None for every folder, hidden ones included."""
    return {
        path.relative_to(folder).as_posix(): path.read_bytes() if path.is_file() else None
        for path in folder.rglob("*")
    }
