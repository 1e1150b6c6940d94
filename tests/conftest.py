"""The `cli` fixture, and `--forbid-skips`, with which CI makes sure that no test is left out."""

import gc
import os
import shlex
from pathlib import Path

import pytest

SHARED = Path(__file__).resolve().parents[2] / "shared"

# Each core has a worker of its own, so libraries' threads would only spin against one another.
os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")


@pytest.fixture
def cli(capfd, monkeypatch):
    """Runs `rivloom` on a line or on words, checks its status, and gives its `out` and `err`."""
    from rivloom.cli import main

    monkeypatch.setenv("RIVLOOM_TRACEBACK", "1")

    def invoke(*words, status=0):
        capfd.readouterr()
        with pytest.raises(SystemExit) as ending:
            main(shlex.split(*words) if len(words) == 1 else [*map(str, words)])
        printed = capfd.readouterr()
        assert ending.value.code == status, printed
        return printed

    return invoke


def pytest_addoption(parser):
    parser.addoption("--forbid-skips", action="store_true", help="fail where a test would skip")


def pytest_collection_finish():
    """The frameworks and the tests are millions of objects that last, and hold no garbage."""
    gc.freeze()
    gc.set_threshold(200_000)


def _forbid_skip(report, config):
    if report.skipped and config.getoption("--forbid-skips"):
        reason = str(report.longrepr[-1])
        if "../shared" not in reason or SHARED.exists():
            report.outcome, report.longrepr = "failed", f"no test may skip here. {reason}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return _forbid_skip((yield), item.config)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _forbid_skip((yield), collector.config)
