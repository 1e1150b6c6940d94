"""Layers on the accelerators give the core's very bytes, however they are tiled."""

import random
from unittest.mock import patch

import numpy as np
import pytest

import rivloom
from rivloom import Range
from rivloom.graph import interpreter
from rivloom.kernels.offload.schedule import Model
from support import float_models as fm
from support import low_precision, tools
from support import onnx_models as om
from support.accelerators import (
    SMALL,
    check_against_core,
    codes,
    compiled,
    engines,
    in_bytes,
    random_bytes,
)
from support.compiling import layers

BIAS = np.arange(-20, 20, dtype=np.int32) * 300
SAME = {"pads": [1] * 4}
PRODUCTS = {
    "product": ("MatMul", [(37, 83), codes(83, 41)], {}),
    "one row": ("MatMul", [(1, 200), codes(200, 70)], {}),
    "two activations": ("MatMul", [(3, 19, 40), (3, 40, 23)], {"step": 1.0}),
    "padded": ("Conv", [(1, 20, 11, 13), codes(40, 20, 3, 3), BIAS], SAME),
    "strided": ("Conv", [(2, 17, 12, 9), codes(40, 17, 3, 2)], {"strides": [2, 3], **SAME}),
    "dilated": ("Conv", [(1, 16, 10, 10), codes(9, 16, 3, 3)], {"dilations": [2, 3]}),
    "first layer": ("Conv", [(1, 3, 18, 18), codes(40, 3, 5, 5), BIAS], {"pads": [2] * 4}),
    "depthwise": ("Conv", [(1, 40, 9, 14), codes(40, 1, 3, 3), BIAS], {"group": 40, **SAME}),
}
WITHIN_COLUMNS = {
    "max pool": ("MaxPool", [(1, 24, 11, 11)], {"kernel_shape": [3, 3], "step": 1 / 32, **SAME}),
    "multiply": ("Mul", [(30, 70), (30, 70)], {"step": 1 / 8}),
    "relu": ("Relu", [(30, 70)], {"step": 1 / 40}),
    "table": ("Sigmoid", [(30, 70)], {"step": 1 / 120}),
    "maximum of rows": ("ReduceMax", [(50, 7), np.array([1])], {"step": 1 / 32}),
}


def case(name, **options):
    op, operands, attributes = (PRODUCTS | WITHIN_COLUMNS)[name]
    return in_bytes(op, *operands, **attributes | options)


@pytest.mark.parametrize("name", [*PRODUCTS, *WITHIN_COLUMNS])
def test_each_kind_of_layer_is_exact_on_the_npu(name):
    check_against_core(case(name, zero=-9), "npu32", SMALL)


@pytest.mark.parametrize("name", PRODUCTS)
def test_the_same_tiling_serves_gemmini(name):
    small = {"scratchpad": "16 KiB", "accumulator": "4 KiB"}
    check_against_core(case(name, per_channel=False), "gemmini", small)


@pytest.mark.parametrize("name", ["product", "padded", "depthwise"])
def test_a_host_without_vectors_or_floats_drives_the_npu(name):
    check_against_core(case(name, zero=130, dtype=np.uint8), "npu8")


@pytest.mark.parametrize("name", ["product", "padded", "table"])
def test_units_divide_a_layer_among_them(name):
    fields = SMALL | {"units": 3, "scratchpad": "48 KiB"}
    check_against_core(case(name, zero=5), "npu32", fields)


@pytest.mark.parametrize(
    ("target", "shape", "units"), [("npu64", (1, 8, 5, 5), 4), ("npu8", (1, 3, 32, 32), 4)]
)
def test_a_unit_that_is_left_no_share_leaves_the_core_nothing(target, shape, units):
    model = in_bytes("Conv", shape, codes(5, shape[1], 3, 3), zero=3, **SAME)
    check_against_core(model, target, {"units": units})


def test_padding_differs_from_line_to_line_of_an_input_that_has_one():
    model = in_bytes("Conv", (1, 32, 1, 40), codes(32, 32, 3, 3), pads=[2, 1, 2, 1])
    check_against_core(model, "npu8")


@pytest.mark.parametrize("target", ["npu8", "npu32", "gemmini"])
def test_the_core_finishes_the_tiles_of_a_range_of_batches(target):
    model, sizes = in_bytes("Conv", ("n", 16, 5, 5), codes(17, 16, 3, 3)), [{"n": 1}, {"n": 9}]
    check_against_core(model, target, sizes=sizes, dims={"n": Range(1, 9)})


@pytest.mark.parametrize("seed", range(12))
def test_any_legal_tiling_of_a_random_convolution_is_exact(seed):
    choose = random.Random(seed).choice
    target = choose(["npu8", "npu32", "gemmini"])
    fields = {"array": 4, "accumulator": "2 KiB", "scratchpad": "16 KiB"}
    fields |= {} if target == "gemmini" else {"units": choose([1, 2, 3]), "depthwise": 4}
    channels, is_depthwise = choose([5, 17, 22]), choose([False, True])
    weights = codes(channels, 1 if is_depthwise else channels, 3, choose([1, 3]))
    window = {"pads": [choose([0, 1, 3]) for _ in range(4)], "strides": [choose([1, 3])] * 2}
    window["group"] = channels if is_depthwise else 1
    model = in_bytes("Conv", ("n", channels, choose([3, 7]), 7), weights, **window)

    def merit(model, tiles):
        return hash((seed, *tiles)) % 1009 + 9999 * (model.plan(tiles).steps > 200)

    with patch.multiple(Model, _merit=merit, _candidates=lambda model, _: model.options()):
        check_against_core(model, target, fields, [{"n": 2}], dims={"n": Range(1, 3)})


def test_a_layer_that_the_core_must_finish_is_no_slower_for_being_offloaded():
    model = in_bytes("AveragePool", (1, 64, 28, 28), kernel_shape=[3, 3], step=1 / 32, **SAME)
    chosen, alone = (compiled(model, "npu32", use).run().layers[-1] for use in ("auto", "never"))
    assert chosen.cycles < 1.1 * alone.cycles


def test_one_program_serves_a_range_of_rows():
    model, sizes = in_bytes("MatMul", ("n", 40), codes(40, 33)), [{"n": n} for n in (1, 17, 90)]
    check_against_core(model, "npu32", SMALL, sizes, dims={"n": Range(1, 90)})


@pytest.mark.parametrize(("rows", "block"), [(1, 32), (21, 32), (21, 0)])
def test_the_array_takes_int4_weights_as_they_are_packed(rows, block):
    layer = low_precision.layer("MatMul", (rows, 192), (192, 130), "int4", "int8", block=block)
    program, _ = low_precision.check(layer, "npu64", settings={"accelerator.npu.use": "always"})
    assert engines(program)[layers(program).index("matmul")] == "npu"
    assert program.report["weight_bytes"] < 0.8 * layer.weights


@pytest.mark.parametrize("target", ["npu8", "npu32", "gemmini"])
def test_a_network_quantized_for_an_accelerator_is_exact_on_it(target):
    source = fm.residual_network()
    model = rivloom.quantize(source, target, precision="int8", calibration=fm.samples(source)).model
    program = check_against_core(model, target, feeds=fm.samples(source, 1, first=50))
    assert all(x["engine"] != "core" for x in program.report["layers"] if x["macs"])
    assert fm.error(model, source, fm.samples(source, first=50)) < 0.06


def test_tflites_arithmetic_is_exact_on_the_npu():
    pytest.importorskip("ai_edge_litert", reason="the tflite extra is not installed")
    program = rivloom.compile(tools.shared("data/models/tiny_kws_int8.tflite"), "npu8")
    assert all(x["engine"] == "npu" for x in program.report["layers"] if x["macs"] > 10_000)
    assert [each.error for each in program.verify().outputs] == [0]


def test_the_report_says_where_each_layer_runs_and_why(tmp_path):
    def placed(model):
        program = compiled(model, "npu32", "auto")
        (layer,) = program.report["layers"]
        program.save(tmp_path / "out")
        assert layer["reason"] in (tmp_path / "out" / "report.html").read_text("utf-8")
        return layer["engine"], layer["reason"]

    assert placed(case("product"))[0] == "npu"
    engine, reason = placed(in_bytes("Relu", (1, 8), step=1 / 40))
    assert (engine, reason.startswith("estimated at")) == ("core", True)
    floats = om.single("MatMul", (8, 8), om.weights(8, 8))
    assert placed(floats) == ("core", "its operands are not 8-bit integers")


def test_reuse_and_overlap_beat_plain_offload():
    model = in_bytes("MatMul", (256, 256), codes(256, 256), step=2.0)
    ours, plain = (compiled(model, "npu32", use, SMALL).run() for use in ("auto", "plain"))
    om.assert_same_outputs(ours.outputs.values(), plain.outputs.values(), 0)
    assert 256**3 / 16**2 < ours.cycles < plain.cycles / 1.2


def test_a_tensor_between_layers_stays_on_the_chip():
    source = fm.dense(fm.scaled(64, 1024), fm.scaled(1024, 32), rows=64)
    model = rivloom.quantize(
        source, "npu32", precision="int8", calibration=fm.samples(source)
    ).model
    ours, plain = (
        compiled(model, "npu32", use).run(counters=True).memories["dram"].bytes
        for use in ("always", "plain")
    )
    assert plain - ours >= 2 * 64 * 1024


def test_the_dump_shows_spaces_transfers_and_waits(tmp_path):
    fields = SMALL | {"units": 2, "scratchpad": "48 KiB"}
    compiled(case("padded"), "npu32", fields=fields, dump_ir=True).save(tmp_path / "out")
    (text,) = (path.read_text() for path in tmp_path.glob("out/ir/*.loops"))
    for word in ("scratchpad", "accumulator", "parallel_for", "move", "signal", "wait", "drain"):
        assert word in text


@pytest.mark.parametrize(("kind", "cause"), [("c", "portable C"), ("linux", "physical address")])
def test_outputs_that_cannot_reach_the_accelerator_are_refused(tmp_path, kind, cause):
    with pytest.raises(rivloom.Error, match=f"{cause}.*--march rv64gcv"):
        compiled(case("product"), "npu64").save(tmp_path / "out", emit=[kind])
    assert not (tmp_path / "out").exists()


def test_a_saved_folder_runs_by_itself(tmp_path):
    model = case("padded", zero=3)
    program, feed = compiled(model, "npu32", fields=SMALL), random_bytes(model)
    program.save(tmp_path / "out")
    before, after = program.run(feed), rivloom.load(tmp_path / "out").run(feed)
    om.assert_same_outputs(after.outputs.values(), before.outputs.values(), 0)
    assert after.cycles == before.cycles


def test_weights_beyond_the_limit_on_folding_stay_integers():
    with patch.object(interpreter, "FOLD_LIMIT", 1000):
        assert engines(compiled(case("product"), "npu32")) == ["npu"]


def test_a_scratchpad_too_small_for_a_square_of_each_tap_takes_parts_of_squares():
    fields = {"array": 64, "depthwise": 64, "scratchpad": "32 KiB"}
    model = in_bytes("Conv", (1, 40, 8, 8), codes(64, 40, 3, 3), step=2.0, **SAME)
    assert engines(check_against_core(model, "npu32", fields))[-1] == "npu"
