"""Whole explorations, with real compilations in worker processes."""

import json
from xml.etree import ElementTree

import onnx
import pytest

import rivloom
from rivloom.targets import load_target
from support import float_models as fm
from support.accelerators import codes, in_bytes

pytest.importorskip("sklearn", reason="the chip extra is not installed")

MODEL = in_bytes("MatMul", (48, 64), codes(64, 40))
ARRAYS = {"accelerator.npu.array": [4, 8, 16], "accelerator.npu.scratchpad": ["8 KiB", "64 KiB"]}


@pytest.fixture(scope="module")
def explored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("explored")
    exploration = rivloom.explore(MODEL, "npu8", vary=ARRAYS, records=folder / "r.db", jobs=1)
    exploration.save(folder / "designs")
    return exploration.report, folder


def test_each_target_on_the_front_compiles_as_it_stands_to_its_figures(explored):
    report, folder = explored
    assert len(report["designs"]) == 6 > len(report["front"]) >= 2
    for design in report["front"]:
        program = rivloom.compile(MODEL, path := folder / "designs" / design["file"])
        check, target = program.verify(), load_target(path)
        assert check.ok and design["has_rtl"]
        assert (check.result.latency_s, check.result.energy_pj) == pytest.approx(
            (design["latency_s"], design["energy_pj"])
        )
        assert set(target.instructions) == program.report["mnemonics"].keys()
        assert (
            0
            <= target.memory["sram"].size - program.report["memories"]["sram"]["used_bytes"]
            < 1024
        )


def test_the_plot_has_every_design_in_both_panels(explored):
    report, folder = explored
    circles = ElementTree.parse(folder / "designs" / "pareto.svg").findall(".//{*}circle")
    assert len(circles) == 2 * (6 + len(report["front"]))


def test_limits_that_cannot_be_met_give_the_nearest_design_from_the_records(
    explored, tmp_path, cli
):
    report, folder = explored
    onnx.save(MODEL, path := tmp_path / "model.onnx")
    knobs = (
        "--vary",
        "accelerator.npu.array=4,8,16",
        "--vary",
        "accelerator.npu.scratchpad=8 KiB,64KiB",
    )
    options = "-t", "npu8", "-o", tmp_path / "out", "--records", folder / "r.db", "--json"
    text, message = cli("explore", path, *knobs, *options, "--max-latency", "1us", status=1)
    again, fastest = json.loads(text), report["front"][0]["latency_s"]
    assert (again["simulations"], again["front"]) == (0, [])
    assert again["nearest"]["excesses"] == {"latency": pytest.approx(fastest / 1e-6)}
    assert f"The nearest has {fastest / 1e-6:.2f} times --max-latency" in message
    array = report["front"][0]["choices"]["accelerator.npu.array"]
    assert load_target(tmp_path / "out" / again["nearest"]["file"]).engine.array == array


def test_records_tell_apart_the_dimensions_that_are_offered_to_several_models(tmp_path):
    models = {"fixed": MODEL, "open": in_bytes("MatMul", ("n", 64), codes(64, 8))}
    options = {"vary": {"vlen": [128]}, "records": tmp_path / "r.db", "jobs": 1}
    few, many = (rivloom.explore(models, dims={"n": n}, **options).report for n in (2, 900))
    assert many["simulations"] == 1
    assert few["front"][0]["latency_s"] < many["front"][0]["latency_s"]


def test_an_input_in_the_folder_is_not_replaced(explored, tmp_path, cli):
    onnx.save(MODEL, path := tmp_path / "model.onnx")
    folder = explored[1] / "designs"
    assert (
        "would replace"
        in cli("explore", path, "-t", folder / "design-1.toml", "-o", folder, status=2).err
    )


def test_precisions_are_searched_within_a_limit_on_the_error(tmp_path):
    model = fm.dense(fm.scaled(64, 48), rows=8)
    options = {
        "precision": ["fp32", "int8", "int4"],
        "calibration": fm.samples(model),
        "max_error": 3,
    }
    exploration = rivloom.explore(model, "generic-rv64v", vary={"vlen": [512]}, jobs=1, **options)
    exploration.save(tmp_path)
    front = {each["choices"]["precision"]: each for each in exploration.report["front"]}
    assert front.keys() == {"fp32", "int8"} and 0 < front["int8"]["error"] < 3
    files = front["int8"]["models"]["model"]["file"], front["int8"]["file"]
    result = rivloom.compile(*(tmp_path / name for name in files)).run()
    assert result.cycles == front["int8"]["models"]["model"]["cycles"]


def test_several_models_share_a_chip_that_may_lose_its_vectors():
    models = {"product": MODEL, "curve": in_bytes("Softmax", (4, 30), step=1 / 100)}
    report = rivloom.explore(models, vary={"without": ["nothing", "vectors"]}, jobs=1).report
    wide, scalar = report["front"]
    assert scalar["choices"]["without"] == "vectors" and scalar["area_mm2"] < wide["area_mm2"]
    assert wide["latency_s"] == max(each["latency_s"] for each in wide["models"].values())


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--vary", "vlem"], "Did you mean 'vlen'?"),
        (["--vary", "core.datapth=64,128"], "Did you mean 'datapath'?"),
        (["--vary", "without=vector"], "Did you mean 'vectors'?"),
        (
            ["--vary", "accelerator.npu.array=8,12"],
            "array=12: target npu32: accelerator.npu: array",
        ),
        (["--max-power", "3"], "needs one of the units"),
        (["--precision", "int8"], "give --calibration or --evaluation data"),
        (["--budget", "0"], "--budget takes a whole number"),
    ],
)
def test_wrong_options_are_refused_and_write_nothing(tmp_path, cli, arguments, cause):
    onnx.save(MODEL, path := tmp_path / "model.onnx")
    assert cause in cli("explore", path, "-o", tmp_path / "out", *arguments, status=2).err
    assert not (tmp_path / "out").exists()
