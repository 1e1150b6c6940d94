"""A command that is stopped, or that runs out of room, loses nothing and leaves no draft."""

import json
import os
import resource
import signal
import sqlite3
import subprocess
import sys
import time
from contextlib import suppress

import onnx
import psutil
import pytest

from rivloom.cli.resuming import records_for, unfinished_records
from rivloom.errors import HostError
from rivloom.output.content import Content
from rivloom.tuning.jobs import Errand
from rivloom.tuning.records import Design, open_records
from rivloom.tuning.worker import perform
from support.accelerators import codes, in_bytes
from support.tuning import product, query

TUNE = "compile m.onnx -o out --jobs 1 --json --tune"
EXPLORE = "explore q.onnx -t npu8 -o out --jobs 1 --json --vary accelerator.npu.array=4,8,16"


@pytest.fixture(autouse=True)
def models(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(product(), "m.onnx")
    onnx.save(in_bytes("MatMul", (48, 64), codes(64, 40)), "q.onnx")


@pytest.fixture(autouse=True)
def as_in_a_terminal():
    """A run in the background, or under `nohup`, inherits these signals as ignored."""
    usual = {signal.SIGINT: signal.default_int_handler, signal.SIGHUP: signal.SIG_DFL}
    before = {each: signal.signal(each, handler) for each, handler in usual.items()}
    yield
    for each, handler in before.items():
        signal.signal(each, handler)


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def start(line, **options):
    command = [sys.executable, "-m", "rivloom", *line.split()]
    return subprocess.Popen(command, stderr=subprocess.PIPE, text=True, **options)


def rows_in(records, table):
    with suppress(sqlite3.OperationalError):
        return len(query(records, f"SELECT 1 FROM {table}")) if records.exists() else 0
    return 0


def interrupted(line, folder, table, how):
    """Once it has recorded something. Gives how many rows it left."""
    before, records = contents(folder), unfinished_records(folder / "out")
    with start(line) as process:
        while not rows_in(records, table):
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.01)
        workers = psutil.Process(process.pid).children()
        process.send_signal(how)
        assert (process.wait(), "Traceback" in process.stderr.read()) == (130, False)
    assert workers and not psutil.wait_procs(workers, timeout=10)[1]
    assert contents(folder) == before
    return records, rows_in(records, table)


def test_an_interrupted_tuning_resumes_without_a_records_file(tmp_path, cli):
    records, done = interrupted(f"{TUNE} 100000", tmp_path, "trials", signal.SIGTERM)
    tuning = json.loads(cli(f"{TUNE} {done + 1}").out)["tuning"]
    assert (tuning["earlier_trials"], tuning["trials"], records.exists()) == (done, 1, False)


def test_an_interrupted_exploration_resumes_without_a_records_file(tmp_path, cli):
    _, done = interrupted(EXPLORE, tmp_path, "designs", signal.SIGHUP)
    assert json.loads(cli(EXPLORE).out)["simulations"] == 3 - done


def test_a_search_that_only_failed_starts_afresh(tmp_path, capfd):
    with suppress(KeyboardInterrupt), records_for(tmp_path, None) as path:
        with open_records(path, writable=True) as records:
            records.add(Design("target", "models", "tried", {}, "it does not fit"))
        raise KeyboardInterrupt
    with records_for(tmp_path, None) as path:
        assert (rows_in(path, "designs"), capfd.readouterr().err) == (0, "")


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_while_it_writes_leaves_the_earlier_folder(tmp_path, cli, monkeypatch, how):
    cli("compile m.onnx -o out")
    before = contents(tmp_path)
    monkeypatch.setattr(Content, "write_to", lambda *_: os.kill(os.getpid(), how))
    cli("compile m.onnx -o out -t mcu-scalar", status=130)
    assert contents(tmp_path) == before


def test_records_that_cannot_grow_keep_what_they_had(tmp_path, cli):
    cli("tune m.onnx --trials 2 --jobs 1 --records r.db")
    earlier, room = query("r.db", "SELECT * FROM trials"), (tmp_path / "r.db").stat().st_size

    def fill_the_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))

    line = "tune m.onnx --trials 500 --jobs 1 --records r.db -o out"
    with start(line, preexec_fn=fill_the_disk) as process:
        assert (process.wait(), "cannot use r.db" in process.stderr.read()) == (2, True)
    assert query("r.db", "PRAGMA integrity_check") == [("ok",)]
    assert query("r.db", "SELECT * FROM trials")[:2] == earlier
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("fault", [OSError(28, "No space"), MemoryError(), HostError("no cache")])
def test_a_fault_of_the_host_is_not_held_against_a_trial(fault):
    def work():
        raise fault

    outcome = perform(Errand(work, timeout=1))
    assert outcome.is_lost and outcome.failure
