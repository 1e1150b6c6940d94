"""The folder is written whole or not at all, is reproducible, and spares the user's files."""

import errno
import itertools
import json
import os
import subprocess
import sys
from pathlib import Path

import onnx
import pytest

import rivloom
from rivloom.output.content import Content
from support.sample_programs import cnn, cnn_program, sequence_program, snapshot

FILES = {"model.s", "model.o", "model.h", "model.elf", "weights.bin", "weights.s", "target.toml"}
FILES |= {"report.json", "report.html", "model.loops"}


def fail_at(monkeypatch, owner, method, count, error):
    calls, original = itertools.count(), getattr(owner, method)

    def failing(*arguments):
        if next(calls) == count:
            raise error
        return original(*arguments)

    monkeypatch.setattr(owner, method, failing)


def test_a_new_folder_holds_the_documented_files(tmp_path):
    folder = tmp_path / "a b" / "é"
    cnn_program().save(folder)
    assert set(snapshot(folder)) == FILES
    assert [path.name for path in tmp_path.iterdir()] == ["a b"]
    assert folder.stat().st_mode == folder.parent.stat().st_mode


def test_saving_again_replaces_our_files_and_keeps_the_users(tmp_path):
    rivloom.compile(cnn(), name="old", dump_ir=True).save(tmp_path, emit=["linux"])
    assert any((tmp_path / "ir").iterdir())
    for name in ("notes.txt", "ir/mine.txt", "model-linux"):
        (tmp_path / name).write_text("mine")
    cnn_program().save(tmp_path)
    after = snapshot(tmp_path)
    assert set(after) == FILES | {"notes.txt", "ir", "ir/mine.txt", "model-linux"}
    assert after["notes.txt"] == after["ir/mine.txt"] == after["model-linux"] == b"mine"


@pytest.mark.parametrize("name", ["model.h", "target.toml", "report.json"])
def test_a_users_file_with_one_of_our_names_is_not_overwritten(name, tmp_path):
    (tmp_path / name).write_text("{}")
    with pytest.raises(rivloom.Error, match=name):
        cnn_program().save(tmp_path)
    assert snapshot(tmp_path) == {name: b"{}"}


def test_a_report_cannot_make_us_remove_files_outside_its_folder(tmp_path):
    cnn_program().save(tmp_path / "out")
    (tmp_path / "precious").write_text("mine")
    report = cnn_program().report | {"files": ["../precious"]}
    (tmp_path / "out/report.json").write_text(json.dumps(report))
    before = snapshot(tmp_path)
    with pytest.raises(rivloom.Error, match="not a path inside"):
        cnn_program().save(tmp_path / "out")
    assert snapshot(tmp_path) == before


def test_a_file_where_the_folder_should_be_is_refused(tmp_path):
    (tmp_path / "out").write_text("mine")
    for folder in ("out", "out/inner"):
        with pytest.raises(rivloom.Error, match="is a file"):
            cnn_program().save(tmp_path / folder)
    assert snapshot(tmp_path) == {"out": b"mine"}


@pytest.mark.parametrize("folder", ["out", "new/inner"])
def test_a_full_disk_leaves_everything_as_it_was(folder, tmp_path, monkeypatch):
    sequence_program().save(tmp_path / "out")
    before = snapshot(tmp_path)
    fail_at(monkeypatch, Content, "write_to", 5, OSError(errno.ENOSPC, "No space left on device"))
    with pytest.raises(rivloom.Error, match="No space left"):
        cnn_program().save(tmp_path / folder)
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("error", [KeyboardInterrupt(), PermissionError(errno.EACCES, "Denied")])
def test_a_failure_at_any_move_puts_the_old_folder_back(error, tmp_path, monkeypatch):
    sequence_program().save(tmp_path)
    before, program = snapshot(tmp_path), rivloom.compile(cnn(), dump_ir=True)
    for count in range(len(FILES) + len(program.report["files"])):
        with monkeypatch.context() as patch, pytest.raises((KeyboardInterrupt, rivloom.Error)):
            fail_at(patch, Path, "rename", count, error)
            program.save(tmp_path)
        assert snapshot(tmp_path) == before


def test_the_same_input_gives_the_same_bytes_from_anywhere(tmp_path):
    onnx.save(cnn(), tmp_path / "m.onnx")
    for seed, place, model in (("1", "a", "../m.onnx"), ("2", "b/deeper", tmp_path / "m.onnx")):
        (here := tmp_path / place).mkdir(parents=True)
        options = ["-o", tmp_path / f"out{seed}", "--emit", "linux", "--dump-ir"]
        subprocess.run(
            [sys.executable, "-m", "rivloom", "compile", model, *options],
            cwd=here,
            env=os.environ | {"TMPDIR": str(here), "PYTHONHASHSEED": seed},
            check=True,
        )
    assert snapshot(tmp_path / "out1") == snapshot(tmp_path / "out2")


def test_content_reads_across_its_pieces():
    content, whole = Content(b"abc", b"", memoryview(b"defg"), b"h"), b"abcdefgh"
    for start, size in itertools.product(range(10), repeat=2):
        assert bytes(content.view(start, size)) == whole[start : start + size]
    assert content.open().read() == whole
