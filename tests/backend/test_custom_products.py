"""Multiply-adds and dot products of the user's, and the work and the peak that layers report."""

import re

import pytest

import rivloom
from support import onnx_models as om
from support.low_precision import check, layer

ENCODING = '"mine {rd}, {rs1}, {rs2}", "0000001 rs2 rs1 000 rd 0001011"'
DOT = "dot(rd, rs1, rs2, left=u8, right=i8)"
DENSE = layer("MatMul", (1, 998), (998, 4), "int8", "uint8", zero=128)
SHALLOW = layer("Conv", (1, 3, 5, 4), (2, 3, 3, 1), "int8", "uint8", zero=100, pads=[1, 0, 1, 0])


def with_instruction(folder, result, total="X[i32]", factor="X[u32]", unit="mul"):
    (folder / "mine.isa").write_text(
        f'@instruction({ENCODING}, unit="{unit}")\n'
        f"def mine(rd: {total}, rs1: {factor}, rs2: {factor}):\n    rd = {result}\n"
    )
    return {"descriptions": [folder / "mine.isa"]}


def product_of(case, target="mcu-scalar", **options):
    """Its layer in a run whose results are right."""
    (found,) = (each for each in check(case, target, **options)[1].layers if each.macs)
    return found


@pytest.fixture(scope="module")
def plain():
    return product_of(DENSE)


def test_a_multiply_add_speeds_up_a_layer_whose_weights_are_in_flash(plain, tmp_path):
    settings = with_instruction(tmp_path, "rd + rs1 * rs2", "X", "X")
    assert product_of(DENSE, settings=settings).cycles < plain.cycles


def test_a_scalar_dot_product_does_the_same_work_against_four_times_the_peak(plain, tmp_path):
    fast = product_of(DENSE, settings=with_instruction(tmp_path, DOT))
    assert fast.cycles < plain.cycles / 3
    assert fast.macs == plain.macs == 998 * 4
    # The multiplier takes an instruction every third cycle.
    assert plain.share_of_peak == pytest.approx(plain.macs / plain.cycles / (1 / 3))
    assert fast.share_of_peak == pytest.approx(fast.macs / fast.cycles / (4 / 3))


@pytest.mark.parametrize(("march", "factor"), [("rv32imfc", "X[u32]"), ("rv64imfc", "X[u64]")])
def test_a_scalar_dot_product_sums_a_padded_convolution(tmp_path, march, factor):
    settings = with_instruction(tmp_path, DOT, factor=factor)
    program, _ = check(SHALLOW, "mcu-scalar", settings=settings, march=march)
    assert program.report["mnemonics"]["mine"]
    assert program.report["macs"] == (2 * 5 * 4) * (3 * 3)


@pytest.mark.parametrize(("target", "peak"), [("spacemit-k1", 16), ("asic61", 16)])
def test_a_product_of_halves_is_held_to_the_fastest_way_of_multiplying_them(target, peak):
    model = om.single("MatMul", (8, 64), om.weights(64, 64))
    layers = rivloom.compile(model, target, precision="fp16").report["layers"]
    assert [each["peak_macs"] for each in layers if each["macs"]] == [peak]


def test_a_matrix_instruction_sets_the_peak_and_adds_no_work():
    found = product_of(layer("MatMul", (4, 13), (13, 4), "int8", "uint8"), "spacemit-k1-ime")
    assert found.macs == 4 * 13 * 4
    assert found.share_of_peak == pytest.approx(found.macs / found.cycles / 128)


def test_the_bits_that_fill_up_a_word_of_signs_are_no_work():
    case = layer("MatMul", (2, 40), (40, 4), "binary", "binary")
    assert rivloom.compile(case.model).report["macs"] == 2 * 40 * 4


@pytest.mark.parametrize(
    ("target", "result", "unit", "reason"),
    [
        (
            "mcu-scalar",
            DOT.replace("u8", "i8"),
            "mul",
            "has i8 activations and constant i8 weights",
        ),
        ("mcu-scalar", DOT, "div", "4 multiplies and adds are as fast or faster"),
        ("mcu-vector", DOT, "mul", "on a core without vectors"),
    ],
)
def test_the_report_says_why_a_dot_product_was_not_used(tmp_path, target, result, unit, reason):
    settings = with_instruction(tmp_path, result, unit=unit)
    (use,) = rivloom.compile(DENSE.model, target, settings=settings).report["custom_instructions"]
    assert use["count"] == 0
    assert re.search(reason, use["reason"])
