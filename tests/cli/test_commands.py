"""The command line, as a user and a script see it."""

import json
import os
import pty
import re
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx
import pytest

import rivloom
from rivloom.cli import flags
from rivloom.targets import DEFAULT_TARGET, load_target
from support.onnx_models import assert_same_outputs, random_inputs, run_onnxruntime, single
from support.sample_programs import HOSTILE, cnn, sequence, sequence_program, snapshot


@pytest.fixture
def cli(cli, tmp_path, monkeypatch):
    """Runs a command in a folder that holds `m.onnx`."""
    monkeypatch.chdir(tmp_path)
    onnx.save(cnn(), "m.onnx")
    return cli


def test_compile_names_the_target_first_and_shows_sizes(cli):
    out = cli("compile m.onnx -o out --verify").out
    assert DEFAULT_TARGET in out.splitlines()[0]
    assert re.search(rf"weights +{Path('out/weights.bin').stat().st_size / 1024:.3g}", out)
    assert "Verified" in out


def test_compile_takes_every_option(cli):
    onnx.save(sequence(), "s.onnx")
    options = "-t generic-rv64v --set vlen=128 --set memory.dram.size=1MiB --name kws"
    done = cli(f"compile s.onnx -o out {options} --dim seq=2..9 --emit linux --dump-ir --json")
    report = json.loads(done.out)
    assert report == json.loads(Path("out/report.json").read_text())
    assert (report["target"], report["vlen"]) == ("generic-rv64v", 128)
    assert report["memories"]["dram"]["size_bytes"] == 1 << 20
    assert [(dim["low"], dim["high"]) for dim in report["dims"]] == [(2, 9)]
    assert {"kws.s", "kws.o", "kws.h", "kws.elf", "kws-linux", "ir"} <= set(snapshot(Path("out")))


def test_notices_go_to_standard_error(cli):
    onnx.save(sequence(), "s.onnx")
    done = cli("compile s.onnx -o out --verify --json")
    assert json.loads(done.out)["verification"]["ok"]
    assert "taken as 1" in done.err
    assert "seeded" in done.err


def test_run_reads_and_writes_data_and_gives_scripts_the_figures(cli):
    cli("compile m.onnx -o out")
    np.savez("in.npz", **(inputs := random_inputs(cnn())))
    figures = json.loads(cli("run out --input in.npz --output y.npz --repeat 2 --json").out)
    assert_same_outputs([np.load("y.npz")["y"]], run_onnxruntime(cnn(), inputs))
    result = rivloom.load("out").run(inputs)
    assert (figures["cycles"], figures["instructions"]) == (result.cycles, result.instructions)
    assert figures["latency_s"] == pytest.approx(result.cycles / 1.6e9)
    assert (figures["energy_pj"], figures["source"]) == (result.energy_pj, "simulated")

    out = cli("run out --input in.npz").out
    assert re.search(r"second +conv +3\.78 k +[\d,]+ +[\d.]+ us +\d+%", out)
    assert f"{result.cycles:,}" in out
    assert "Simulated" in out


def test_verify_exits_with_1_on_a_mismatch_and_names_the_layer(cli):
    cli("compile m.onnx -o out")
    onnx.save(cnn(seed=1), "other.onnx")
    assert "Verified" in cli("verify out --per-layer").out
    out = cli("verify out --model other.onnx --per-layer", status=1).out
    assert "first layer to depart is 'first'" in out
    assert json.loads(cli("verify out --model other.onnx --json", status=1).out)["ok"] is False
    cli("verify out --model other.onnx --rtol 0 --atol 1e9")


def test_a_failed_verification_writes_no_folder(cli, monkeypatch):
    wrong = {"y": np.zeros((1, 11), np.float32)}
    monkeypatch.setattr("rivloom.runners.verification.run_reference", lambda *_: wrong)
    assert "out was not written" in cli("compile m.onnx -o out --verify", status=1).err
    assert not Path("out").exists()


def truncated():
    Path("bad.onnx").write_bytes(Path("m.onnx").read_bytes()[:2000])


def another_kind():
    with Path("bad.onnx").open("wb") as file:
        np.savez(file, x=[1])


def without_its_data():
    onnx.save(cnn(), "bad.onnx", save_as_external_data=True, location="bad.data")
    Path("bad.data").unlink()


def unknown_operator():
    onnx.save(single("Frobnicate", (3,)), "bad.onnx")


def wrong_shape():
    np.savez("bad.npz", x=np.zeros((3, 7)), shift=np.zeros((3, 5)))


@pytest.mark.parametrize(
    ("prepare", "command", "message"),
    [
        (truncated, "compile bad.onnx -o out", "bad.onnx: it is truncated"),
        (another_kind, "compile bad.onnx -o out", "bad.onnx: .* a zip archive"),
        (without_its_data, "compile bad.onnx -o out", "'bad.data' is missing"),
        (unknown_operator, "compile bad.onnx -o out", "Frobnicate"),
        (None, "compile m.onnx -o out --shape x=1x3x9x8", r"input 'x' is \[1, 3, 9, 7\]"),
        (wrong_shape, "run out --input bad.npz -o out/y.npz", r"bad.npz: input 'x' .*\[3, 7\]"),
        (None, "compile absent.onnx -o out", "absent.onnx: No such file"),
        (None, "compile m.onnx -o out -t spacemit-k2", "Did you mean 'spacemit-k1'"),
        (None, "compile m.onnx -o out --set vlne=512", "Did you mean 'vlen'"),
        (None, "compile m.onnx -o out --set vlen", "--set vlen=512"),
        (None, "compile m.onnx -o out --dim n=9..2", "--dim n=9..2"),
        (None, "compile m.onnx -o out --shape x=big", "1x3x224x224"),
        (None, "compile m.onnx -o out --emit linux,lunix", "Did you mean 'linux'"),
        (None, "run nowhere", "nowhere is not an output folder"),
        (None, "run out --output out/model.h", "an .npz file"),
        (None, "run out --output no/such.npz", "cannot write no/such.npz"),
        (None, "targets check m.onnx", "not UTF-8 text"),
    ],
)
def test_a_refusal_is_one_line_and_leaves_the_folder_alone(prepare, command, message, cli):
    sequence_program().save("out")
    before = snapshot(Path("out"))
    if prepare:
        prepare()
    done = cli(f"{command} --json", status=2)
    assert re.fullmatch(rf"error: .*{message}.*\n", done.err)
    assert done.out == ""
    assert snapshot(Path("out")) == before


def test_a_fault_of_ours_shows_no_traceback(cli, monkeypatch):
    monkeypatch.delenv("RIVLOOM_TRACEBACK")
    monkeypatch.setattr("rivloom.program.load_target", lambda *_, **__: 1 / 0)
    done = cli("compile m.onnx -o out", status=1)
    assert re.fullmatch(r"error: a fault in Rivloom \(ZeroDivisionError.*\n", done.err)


def test_names_are_never_markup_or_escapes(cli):
    onnx.save(cnn(HOSTILE, x=HOSTILE[1], y="[/]\x1b]0;"), "m.onnx")
    runs = [cli(line) for line in ("compile m.onnx -o out", "run out", "verify out --per-layer")]
    for done in runs:
        assert "[bold red]<U+001B>[31m:smile:<U+000D><U+202E>" in done.out
    for done in (*runs, cli("run [/]\x1b[2J", status=2)):
        assert (done.out + done.err).replace("\n", "").isprintable()


def test_a_target_that_is_shown_can_be_checked_and_used(cli):
    names = [target["name"] for target in json.loads(cli("targets --json").out)["targets"]]
    assert {"spacemit-k1", "generic-rv64v"} <= set(names)
    assert "spacemit-k1 (default)" in cli("targets").out
    text = cli("targets show spacemit-k1").out
    Path("mine.toml").write_text(text.replace("vlen = 256", "vlen = 512"))
    assert "VLEN 512" in cli("targets check mine.toml").out
    assert json.loads(cli("targets show mine.toml --json").out)["vlen"] == 512
    assert "VLEN 512" in cli("compile m.onnx -o out -t mine.toml").out


@pytest.mark.parametrize("name", ["asic61", "mcu-vector", "mcu-scalar"])
def test_a_shown_target_is_the_same_machine_under_a_new_name(name, cli):
    Path("mine.toml").write_text(cli(f"targets show {name}").out)
    original = load_target(name)
    assert load_target("mine.toml").model_dump() == original.model_dump() | {"name": "mine"}
    out, count = cli("targets check mine.toml").out, len(original.instruction_set.instructions)
    assert f" {count} mnemonics" in out
    assert all(f"{span.start:#x}" in out for span in original.address_map.values())
    assert json.loads(cli("targets check mine.toml --json").out)["mnemonic_count"] == count


def test_run_shows_the_profile_and_the_counters_of_a_folder(cli):
    cli("compile m.onnx -o out --march rv32imf --mabi ilp32 --place data=dram --max-ram 1MiB")
    out = cli("run out --check --profile --counters").out
    assert all(word in out for word in ("Checked", "model_run", "dependency", "miss rate"))
    assert "limit of 99 instructions" in cli("run out --limit 99", status=1).err


def test_the_demo_predicts_what_onnxruntime_does(cli):
    folder = Path(rivloom.__file__).parent / "demo"
    stored, model = np.load(folder / "samples.npz"), onnx.load(folder / "fashion.onnx")
    images = stored["images"][:, None, None] / np.float32(255)
    expected = [run_onnxruntime(model, {"image": image})[0].argmax() for image in images]
    shown = json.loads(cli("demo --json").out)
    assert shown["ok"]
    assert [s["predicted"] for s in shown["samples"]] == stored["classes"][expected].tolist()
    assert [s["label"] for s in shown["samples"]] == stored["classes"][stored["labels"]].tolist()
    assert f"{sum(expected == stored['labels'])} of 10" in cli("demo -o out").out
    cli("verify out --per-layer")


def test_progress_shows_on_a_terminal_and_stays_out_of_the_json(cli):
    assert "Simulating" not in cli("compile m.onnx -o out --verify").err
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "rivloom", "run", "out", "--json"]
    environment = os.environ | {"TERM": "xterm"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=theirs, env=environment) as child:
        os.close(theirs)
        shown = b""
        with suppress(OSError), os.fdopen(ours, "rb", buffering=0) as terminal:
            while chunk := terminal.read(4096):
                shown += chunk
        assert json.loads(child.stdout.read())["cycles"] > 0
    assert b"Simulating" in shown


def test_settings_are_toml_where_they_parse_and_strings_otherwise():
    entries = ["a=512", "b=1MiB", "c=0x80", "d=false", "e=[1, 2]", 'f="7"', "g=x=y", "h=1\nk=2"]
    expected = [512, "1MiB", 128, False, [1, 2], "7", "x=y", "1\nk=2"]
    assert list(flags.parse_settings(entries).values()) == expected
