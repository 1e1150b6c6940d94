"""Calls of a program one after another, with its state carried from each to the next."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import cast

from numpy.typing import ArrayLike

from rivloom.errors import Error, suggestion
from rivloom.output.bundle import Bundle
from rivloom.output.report import Input, Report
from rivloom.runners import portable, simulator
from rivloom.runners.data import NoTensorsError, read_inputs
from rivloom.runners.feed import Feed, Held, checked_feed, held_after, seeded_feed
from rivloom.runners.result import Result

Inputs = Mapping[str, ArrayLike] | str | os.PathLike[str] | None
"""Arrays by name, a file or folder of them, or None for seeded ones."""

_RUNNERS = {"sim": "simulator", "qemu": "qemu", "native": "native", "c": "portable", "rtl": "rtl"}
"""The module of `rivloom.runners` that has each one's `run`."""


def runner_named(name: str) -> Callable[[Bundle, Feed, int], Result]:
    if name.startswith("ssh://"):
        from rivloom.runners import ssh

        return partial(ssh.run, name)
    if name not in _RUNNERS:
        raise Error(f"there is no runner {name!r}. {suggestion(name, [*_RUNNERS, 'ssh://HOST'])}")
    module = import_module(f"rivloom.runners.{_RUNNERS[name]}")
    return cast("Callable[[Bundle, Feed, int], Result]", module.run)


def require_keeping_state(runner: str) -> None:
    if runner not in ("sim", "c"):
        raise Error(f"calls that carry their state run on --runner sim or c, not on {runner!r}")


def feed_for(report: Report, inputs: Inputs, held: Held | None = None) -> Feed:
    if inputs is None:
        return seeded_feed(report, held=held)
    if isinstance(inputs, Mapping):
        return checked_feed(report, inputs, held)
    if not isinstance(inputs, str | os.PathLike):
        raise Error(f"give the inputs as a dict of arrays by name, not {type(inputs).__name__}")
    try:
        arrays = read_inputs(Path(inputs), [port.name for port in report.inputs])
    except NoTensorsError as error:
        takes = ", ".join(map(_port_text, report.inputs)) or "no input"
        raise Error(f"{error}\nThe program takes {takes}.") from None
    try:
        return checked_feed(report, arrays, held)
    except Error as error:
        raise type(error)(f"{inputs}: {error}") from None


def _port_text(port: Input) -> str:
    coding = f" with scale {port.scale:.6g} and zero point {port.zero_point}"
    return f"{port.name!r} {port.type_text}{coding * ((port.scale, port.zero_point) != (1, 0))}"


class Session:
    """`Program.session` makes one. Its state starts out cleared."""

    def __init__(self, bundle: Bundle, runner: str, check: bool = False) -> None:
        require_keeping_state(runner)
        if check and runner != "sim":
            raise Error("--check needs --runner sim")
        self._report = bundle.report
        self._machine = (
            simulator.Machine(bundle, check) if runner == "sim" else portable.Machine(bundle)
        )
        self._held: dict[str, int] = {}

    def run(self, inputs: Inputs = None, *, entry: str | None = None) -> Result:
        """One call. The simulator's cycles count from the caches that the last one left."""
        report = self._report.through(entry)
        feed = feed_for(report, inputs, self._held)
        result = self._machine.call(report, feed)
        self._held.update(held_after(report, feed))
        return result

    def reset(self) -> None:
        self._machine.reset()
        self._held.clear()
