"""The Python interface."""

import hashlib
import json
import subprocess
import sys

import numpy as np
import onnx
import pytest

import rivloom
from support.onnx_models import assert_same_outputs, random_inputs, run_onnxruntime, single, weights
from support.sample_programs import CNN_MACS, cnn, cnn_program, sequence, sequence_program, snapshot


def test_compile_run_and_verify():
    inputs = random_inputs(cnn())
    result = cnn_program().run(inputs)
    assert_same_outputs(result.outputs.values(), run_onnxruntime(cnn(), inputs))
    assert result.cycles >= result.instructions / 2 > 0
    assert cnn_program().verify().ok


@pytest.mark.parametrize(
    "model",
    [single("Add", (), ()), single("Relu", (3,)), single("Neg", weights(3))],
    ids=["scalars", "no weights", "no inputs"],
)
def test_the_smallest_models_save_and_verify(model, tmp_path):
    rivloom.compile(model).save(tmp_path, emit=["linux"])
    assert rivloom.load(tmp_path).verify(model=model).ok


def test_the_report_is_the_saved_one_and_describes_the_model(tmp_path):
    onnx.save(cnn(), path := tmp_path / "m.onnx")
    program = rivloom.compile(str(path), "generic-rv64v", settings={"vlen": 128})
    program.save(tmp_path / "out", emit=["linux"])
    report = program.report
    assert report == json.loads((tmp_path / "out/report.json").read_text())
    assert (report["format_version"], report["target"], report["vlen"]) == (1, "generic-rv64v", 128)
    digest = hashlib.sha256(path.read_bytes()).hexdigest()
    assert (report["source"]["path"], report["source"]["sha256"]) == (str(path), digest)
    assert report["macs"] == sum(CNN_MACS)
    assert set(report["files"]) == set(snapshot(tmp_path / "out"))


def test_a_moved_folder_runs_and_saves_by_itself(tmp_path):
    program, inputs = sequence_program(), random_inputs(sequence(), {"seq": 5})
    program.save(tmp_path / "first", emit=["linux"])
    loaded = rivloom.load((tmp_path / "first").rename(tmp_path / "moved"))
    ours, theirs = program.run(inputs), loaded.run(inputs)
    np.testing.assert_equal(theirs.outputs, ours.outputs)
    assert theirs.layers == ours.layers
    loaded.save(tmp_path / "copy", emit="linux")
    assert snapshot(tmp_path / "copy") == snapshot(tmp_path / "moved")


def test_shapes_and_dims_fix_what_is_open():
    for options in ({"shapes": {"x": (4, 6)}}, {"dims": {"seq": 4}}):
        report = rivloom.compile(sequence(), **options).report
        assert [output["shape"] for output in report["outputs"]] == [[4, 5], [8, 6]]


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        ("report.json", None, "no report.json"),
        ("report.json", lambda old: old[:100], "report.json is damaged"),
        ("report.json", lambda old: old.replace(b'"f32"', b'"f31"'), "f31"),
        ("report.json", lambda old: old.replace(b'version": 1', b'version": 2'), "version 2"),
        ("target.toml", None, "no target.toml"),
        ("model.elf", None, "no model.elf"),
        ("model.elf", lambda old: old[:5000], "model.elf is truncated"),
        ("model.elf", lambda old: b"", "model.elf is truncated"),
    ],
)
def test_a_damaged_folder_is_refused(file, damage, message, tmp_path):
    cnn_program().save(tmp_path)
    path = tmp_path / file
    path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    with pytest.raises(rivloom.Error, match=message):
        rivloom.load(tmp_path).run()


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda: rivloom.compile(b"bytes"), "a path, an onnx.ModelProto"),
        (lambda: cnn_program().run(np.zeros(3)), "dict of arrays"),
        (lambda: cnn_program().run(runner="qmeu"), "Did you mean 'qemu'"),
        (lambda: cnn_program().run(repeat=0), "1 or more"),
        (lambda: cnn_program().verify(per_layer=True, runner="qemu"), "--runner sim"),
    ],
)
def test_misuse_is_refused(misuse, message):
    with pytest.raises(rivloom.Error, match=message):
        misuse()


def test_help_loads_no_heavy_library():
    command = [sys.executable, "-X", "importtime", "-m", "rivloom", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported
    assert imported.isdisjoint({"numpy", "onnx", "onnxruntime", "pydantic", "jinja2"})
