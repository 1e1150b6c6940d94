"""`max_ram`, and what a model that does not fit is told."""

import re

import pytest

import rivloom
from rivloom.errors import CheckError
from support import onnx_models as om
from support.compiling import check
from support.onnx_models import node, weights
from support.random_graphs import RandomGraph


def bottleneck():
    """Its inner tensors are far larger than its input and output, as in MobileNet."""
    nodes = [
        node("Conv", "x w1", "stem", pads=[1, 1, 1, 1]),
        node("Conv", "stem w2", "wide"),
        node("Relu", "wide", "expanded"),
        node("Conv", "expanded w3", "filtered", pads=[1, 1, 1, 1], group=32),
        node("Conv", "filtered w4", "narrow"),
        node("Add", "narrow stem", "sum"),
        node("MaxPool", "sum", "y", kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1]),
    ]
    shapes = {"w1": (4, 3, 3, 3), "w2": (32, 4, 1, 1), "w3": (32, 1, 3, 3), "w4": (4, 32, 1, 1)}
    return om.model(nodes, {"x": (1, 3, 37, 23)} | {n: weights(*s) for n, s in shapes.items()})


PORTS = 4 * (3 * 37 * 23 + 4 * 19 * 12)


def ram(program, ports=PORTS):
    return program.report["arena_bytes"] + program.report["stack_bytes"] + ports


def test_each_lower_limit_is_met_and_costs_more_cycles():
    programs = [check(bottleneck(), max_ram=limit) for limit in (None, 150_000, 70_000)]
    assert ram(programs[0]) > 2 * 4 * 32 * 37 * 23
    assert ram(programs[1]) <= 150_000
    assert ram(programs[2]) <= 70_000
    assert programs[1].report["macs"] < programs[2].report["macs"]


def test_a_limit_that_is_met_already_changes_nothing():
    free = rivloom.compile(bottleneck())
    assert rivloom.compile(bottleneck(), max_ram=ram(free)).report == free.report


def test_a_limit_out_of_reach_is_refused_with_one_that_can_be_met():
    with pytest.raises(rivloom.Error, match="--max-ram allows 1,000") as refusal:
        rivloom.compile(bottleneck(), max_ram=1000)
    needed = int(re.search(r"needs ([\d,]+) bytes", str(refusal.value))[1].replace(",", ""))
    assert ram(check(bottleneck(), max_ram=needed)) == needed


def test_a_model_that_does_not_fit_is_told_the_tensors_of_its_peak():
    size = f"{4 * 32 * 37 * 23:,}"
    with pytest.raises(rivloom.Error, match=r"memory 'sram' of mcu-scalar has 65,536") as refusal:
        rivloom.compile(bottleneck(), "mcu-scalar", settings={"memory.sram.size": "64 KiB"})
    for part in (f"'expanded' ({size})", f"'filtered' ({size})", "'stem'", "--max-ram"):
        assert part in str(refusal.value)


def test_the_limit_leaves_room_for_code_in_the_same_memory():
    settings = {"memory.sram.size": "150 KiB"}
    program = check(bottleneck(), target="mcu-scalar", settings=settings, max_ram="1 MiB")
    assert program.report["memories"]["sram"]["used_bytes"] <= 150 * 1024


def test_a_memory_too_small_for_the_code_is_a_refusal_and_not_a_failed_check():
    with pytest.raises(rivloom.Error, match=r"of code.*'imem'.*--place") as refusal:
        rivloom.compile(bottleneck(), "asic61", settings={"memory.imem.size": "2 KiB"})
    assert not isinstance(refusal.value, CheckError)


def test_the_rows_of_a_perceptron_are_computed_in_bands():
    nodes = [node("MatMul", "x up", "h"), node("Tanh", "h", "t"), node("MatMul", "t down", "y")]
    model = om.model(nodes, {"x": (61, 8), "up": weights(8, 256), "down": weights(256, 8)})
    assert ram(check(model, max_ram=16_000), 2 * 4 * 61 * 8) <= 16_000


@pytest.mark.parametrize("seed", range(2000, 2016))
def test_a_random_graph_squeezed_as_far_as_it_goes_is_still_right(seed):
    model = RandomGraph(seed).build()
    with pytest.raises(rivloom.Error) as refusal:
        rivloom.compile(model, max_ram=1)
    needed = int(re.search(r"needs ([\d,]+) bytes", str(refusal.value))[1].replace(",", ""))
    check(model, max_ram=needed, tolerance=1e-4)
