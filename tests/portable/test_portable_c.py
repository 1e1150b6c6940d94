"""Portable C, against the same program as machine code in the simulator."""

import re
import shutil
import subprocess

import numpy as np
import pytest

import rivloom
from rivloom.cli import main
from rivloom.errors import CheckError
from rivloom.toolchain import CLANG
from support import onnx_models as om
from support.onnx_models import Input, node, single, weights
from support.random_graphs import RandomGraph
from support.sample_programs import HOSTILE

ROOMY = {"memory.sram.size": "8 MiB"}
MACHINES = [("spacemit-k1", {}), ("generic-rv64v", {}), ("asic61", {}), ("mcu-scalar", ROOMY)]


def assert_agrees(program, inputs, tolerance=1e-6):
    ours, theirs = (list(program.run(inputs, runner).outputs.values()) for runner in ("c", "sim"))
    om.assert_same_outputs(ours, theirs, tolerance)


@pytest.mark.parametrize("seed", range(12))
def test_a_random_graph_agrees_with_the_simulator(seed):
    model, (target, settings) = RandomGraph(seed).build(), MACHINES[seed % len(MACHINES)]
    assert_agrees(rivloom.compile(model, target, settings=settings), om.random_inputs(model), 1e-5)


def attention(length="n"):
    nodes = [
        node("MatMul", "x w", "q", name="".join(HOSTILE)),
        node("Transpose", "q", "k"),
        node("MatMul", "q k", "scores"),
        node("Softmax", "scores", "y"),
    ]
    model = om.model(nodes, {"x": (length, 6), "w": weights(6, 5) / 3})
    return model, rivloom.compile(model, dims={length: rivloom.Range(1, 70)}, name="net")


def test_one_library_serves_every_size_whatever_the_names():
    model, program = attention(name := "".join(HOSTILE))
    for size in (1, 13, 32, 70):
        assert_agrees(program, om.random_inputs(model, {name: size}))


def test_a_branch_inside_a_loop_agrees():
    then = om.graph([node("MatMul", "a w", "t")], {}, "t")
    otherwise = om.graph([node("Neg", "a", "e")], {}, "e")
    steps = [
        node("Less", "round two", "early"),
        node("If", "early", "next", then_branch=then, else_branch=otherwise),
        node("Identity", "go", "again"),
    ]
    carried = {"round": Input((), np.int64), "go": Input((), np.bool_), "a": (3, 8)}
    loop = node("Loop", "rounds _ x", "y", body=om.graph(steps, carried, "again next"))
    tensors = {"x": (3, 8), "w": weights(8, 8), "rounds": Input((), np.int64), "two": 2}
    program = rivloom.compile(om.model([loop], tensors))
    for rounds in (0, 1, 5):
        assert_agrees(program, {"x": weights(3, 8), "rounds": rounds})


def test_sorting_and_sizes_that_depend_on_the_data_agree():
    nodes = [node("TopK", "x k", "best where"), node("Relu", "x", "r"), node("NonZero", "r", "y")]
    program = rivloom.compile(om.model(nodes, {"x": (2, 9), "k": [4]}, "best where y"))
    for x in (weights(2, 9), -np.ones((2, 9), np.float32)):
        assert_agrees(program, {"x": x})


def test_an_index_out_of_range_gives_the_same_error_code():
    program = rivloom.compile(single("Gather", weights(5, 3), Input((2,), np.int64)))
    assert_agrees(program, {"x1": [4, -5]})
    for index in (5, -6, 1 << 40):
        with pytest.raises(CheckError, match="MODEL_ERR_INDEX"):
            program.run({"x1": [0, index]}, "c")


@pytest.mark.parametrize("dtype", [np.int8, np.uint16, np.int32, np.int64, np.float16, np.float32])
def test_extreme_values_agree_bit_for_bit(dtype):
    is_float = np.dtype(dtype).kind == "f"
    limits = (np.finfo if is_float else np.iinfo)(dtype)
    values = [0, 1, 3, limits.max, limits.min, *([-1, -7] if limits.min else [])]
    values += [-0.0, 0.5, 2.5, -1.5, 1e-6, np.inf, -np.inf, np.nan] if is_float else []
    a, b = (grid.ravel() for grid in np.meshgrid(*[np.array(values, dtype)] * 2))
    nodes = [node(op, "a b", op) for op in ("Add", "Sub", "Mul", "Div", "Min", "Max", "Less")]
    nodes += [node("Abs", "a", "Abs"), node("Cast", "a", "Cast", to=6 if is_float else 1)]
    nodes += [node(op, "a", op) for op in ("Round", "Sqrt", "Tanh") if is_float]
    nodes += [] if is_float else [node("Mod", "a b", "Mod")]
    port, names = Input(a.shape, dtype), " ".join(each.op_type for each in nodes)
    program = rivloom.compile(om.model(nodes, {"a": port, "b": port}, names))
    ours, theirs = (program.run({"a": a, "b": b}, runner).outputs for runner in ("c", "sim"))
    for name, expected in theirs.items():
        np.testing.assert_array_equal(ours[name], expected, name, strict=True)
        numbers = expected == expected
        assert ours[name][numbers].tobytes() == expected[numbers].tobytes(), name


def test_a_loaded_folder_runs_its_c_or_says_that_it_has_none(tmp_path):
    program = rivloom.compile(single("Relu", (5,)))
    program.save(tmp_path / "with", emit="c")
    program.save(tmp_path / "without")
    outputs = rivloom.load(tmp_path / "with").run({"x0": weights(5)}, "c").outputs
    np.testing.assert_array_equal(outputs["y"], np.maximum(weights(5), 0))
    with pytest.raises(SystemExit, match="0"):
        main(["run", str(tmp_path / "with"), "--runner", "c"])
    assert not (tmp_path / "without/model.c").exists()
    with pytest.raises(rivloom.Error, match="again with --emit c"):
        rivloom.load(tmp_path / "without").run(runner="c")


@pytest.mark.parametrize(
    ("flags", "vector_fma"),
    [
        ("-target x86_64-freestanding -mcpu=haswell", r"vfmadd\d+ps.*ymm"),
        ("-target aarch64-freestanding", r"fmla\s+v\d+\.4s"),
    ],
)
def test_it_is_strict_c99_that_vectorises_without_a_library(flags, vector_fma, tmp_path):
    attention()[1].save(tmp_path, emit="c")
    strict = "-std=c99 -pedantic -Wall -Wextra -Werror -Wno-unused-command-line-argument"
    command = f"{flags} {strict} -O2 -g0 -fno-math-errno -S net.c -o out.s"
    subprocess.run([*CLANG, *command.split()], cwd=tmp_path, check=True)
    assembly = (tmp_path / "out.s").read_text()
    assert re.search(vector_fma, assembly)
    called = set(re.findall(r"\t(?:callq?|bl)\t(\w+)", assembly))
    assert called and called - set(re.findall(r"^(\w+):", assembly, re.M)) <= {"memset", "memcpy"}


_CALLER = """
#include "net.h"
int main(void) {
    const void *inputs[1] = {0};
    void *outputs[1] = {0};
    int32_t dims[] = {NET_DIM_0_MAX + 1};
    return net_run(0, 0, 0, inputs, outputs, dims) != NET_ERR_DIMS ||
           net_run(0, 0, 0, inputs, outputs, 0) != NET_ERR_DIMS;
}
"""


@pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")
def test_gcc_builds_it_and_bad_dimensions_give_their_error_code(tmp_path):
    attention()[1].save(tmp_path, emit="c")
    (tmp_path / "main.c").write_text(_CALLER)
    command = "gcc -std=c99 -pedantic -Wall -Wextra -Werror main.c net.c -lm -o main"
    subprocess.run(command.split(), cwd=tmp_path, check=True)
    subprocess.run([tmp_path / "main"], check=True)
