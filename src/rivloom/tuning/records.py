"""Tuning records: an SQLite file with every trial, and with the schedules chosen for each model.

`docs/tuning.md` describes the format. Each write is a transaction of its own, so a killed run
loses nothing that had finished, and several runs can share a file.
"""

from __future__ import annotations

import json
import os
import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import astuple, dataclass, fields
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, TypeAdapter, ValidationError

from rivloom.errors import Error
from rivloom.kernels.choices import Choices

FORMAT_VERSION = 1

_APPLICATION_ID = int.from_bytes(b"RvLm")
_PATIENCE_SECONDS = 60
"""For another run to finish its write."""
_SCHEMA = (
    """CREATE TABLE trials (
        target TEXT NOT NULL, runner TEXT NOT NULL, objective TEXT NOT NULL, model TEXT NOT NULL,
        kernel TEXT NOT NULL, choices TEXT NOT NULL, is_default INTEGER NOT NULL,
        cost REAL, failure TEXT NOT NULL, reference REAL NOT NULL, features TEXT NOT NULL,
        UNIQUE (target, runner, objective, kernel, choices))""",
    """CREATE TABLE verdicts (
        target TEXT NOT NULL, runner TEXT NOT NULL, objective TEXT NOT NULL, model TEXT NOT NULL,
        choices TEXT NOT NULL, summary TEXT NOT NULL,
        UNIQUE (target, runner, objective, model))""",
    """CREATE TABLE designs (
        target TEXT NOT NULL, models TEXT NOT NULL, stage TEXT NOT NULL,
        findings TEXT NOT NULL, failure TEXT NOT NULL,
        UNIQUE (target, models, stage))""",
    f"PRAGMA application_id = {_APPLICATION_ID}",
    f"PRAGMA user_version = {FORMAT_VERSION}",
)
_JSON_COLUMNS = ("choices", "features", "findings", "summary")

_Cycles = Annotated[float, Field(ge=0, lt=1e30)]
_Feature = Annotated[float, Field(gt=-1e30, lt=1e30)]


@dataclass(frozen=True)
class Setting:
    """What a cost is the cost of, and the model for whose sake it was measured."""

    target: str
    runner: str
    objective: str
    model: str


@dataclass(frozen=True)
class Trial(Setting):
    kernel: str
    choices: Choices
    is_default: bool
    cost: _Cycles | None
    """None if it failed."""
    failure: str
    reference: _Cycles
    """The analytical estimate of the kernel's default, in whose terms costs are learned."""
    features: Mapping[str, _Feature]


@dataclass(frozen=True)
class Verdict(Setting):
    choices: Mapping[str, Choices]
    """By kernel: those that made the whole model faster."""
    summary: Mapping[str, Any]


@dataclass(frozen=True)
class Design:
    """A chip that was tried for some models."""

    target: str
    models: str
    stage: str
    findings: Mapping[str, Any]
    failure: str


class Records:
    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection
        self.damaged = 0
        """How many rows could not be read."""

    def add(self, row: Trial | Verdict | Design) -> None:
        """It takes the place of an earlier one for the same thing."""
        table, names = f"{type(row).__name__.lower()}s", [each.name for each in fields(row)]
        values = [
            json.dumps(value, sort_keys=True) if name in _JSON_COLUMNS else value
            for name, value in zip(names, astuple(row), strict=True)
        ]
        places = ", ".join("?" * len(names))
        self._connection.execute(
            f"INSERT OR REPLACE INTO {table} ({', '.join(names)}) VALUES ({places})", values
        )

    def trials(self, **where: str) -> list[Trial]:
        """Oldest first."""
        return self._read(_TRIAL, "trials", where)

    def latest_trials(self, count: int, like: Setting) -> list[Trial]:
        """Those of the same target and runner are taken before any others."""
        order = "target = :target AND runner = :runner DESC, rowid DESC"
        query = f"SELECT * FROM trials WHERE objective = :objective ORDER BY {order} LIMIT {count}"
        return self._parsed(_TRIAL, self._connection.execute(query, vars(like)).fetchall())[::-1]

    def verdicts(self, **where: str) -> list[Verdict]:
        return self._read(_VERDICT, "verdicts", where)

    def designs(self, **where: str) -> list[Design]:
        return self._read(_DESIGN, "designs", where)

    def forget_failures(self) -> None:
        for table in "trials", "designs":
            self._connection.execute(f"DELETE FROM {table} WHERE failure != ''")

    @property
    def is_empty(self) -> bool:
        query = "SELECT 1 FROM trials UNION ALL SELECT 1 FROM designs"
        return self._connection.execute(query).fetchone() is None

    def has_other_targets(self, target: str) -> bool:
        query = "SELECT 1 FROM trials WHERE target != ? LIMIT 1"
        return self._connection.execute(query, [target]).fetchone() is not None

    def _read(self, kind: TypeAdapter[Any], table: str, where: Mapping[str, str]) -> list[Any]:
        conditions = " AND ".join(["1", *(f"{name} = :{name}" for name in where)])
        query = f"SELECT * FROM {table} WHERE {conditions} ORDER BY rowid"
        return self._parsed(kind, self._connection.execute(query, dict(where)).fetchall())

    def _parsed(self, kind: TypeAdapter[Any], rows: Sequence[sqlite3.Row]) -> list[Any]:
        found = []
        for row in map(dict, rows):
            try:
                decoded = {name: json.loads(row[name]) for name in _JSON_COLUMNS if name in row}
                found.append(kind.validate_python(row | decoded))
            except (ValidationError, ValueError, TypeError):
                self.damaged += 1
        return found


_TRIAL, _VERDICT, _DESIGN = TypeAdapter(Trial), TypeAdapter(Verdict), TypeAdapter(Design)


@contextmanager
def open_records(path: str | os.PathLike[str] | None, *, writable: bool) -> Iterator[Records]:
    """Without a path, they last only as long as the context."""
    if path is not None and not writable and not Path(path).is_file():
        raise Error(f"there are no records at {path}. Make them with --tune TRIALS.")
    address = ":memory:" if path is None else Path(path).absolute()
    try:
        with closing(sqlite3.connect(address, _PATIENCE_SECONDS, isolation_level=None)) as database:
            database.row_factory = sqlite3.Row
            _require_format(database, path, writable)
            yield Records(database)
    except sqlite3.Error as error:
        raise Error(f"cannot use {path} for tuning records: {error}") from None


def _require_format(database: sqlite3.Connection, path: object, writable: bool) -> None:
    database.execute("BEGIN IMMEDIATE" if writable else "BEGIN")
    if writable and not database.execute("SELECT 1 FROM sqlite_master").fetchone():
        for statement in _SCHEMA:
            database.execute(statement)
    application, version = (
        database.execute(f"PRAGMA {name}").fetchone()[0]
        for name in ("application_id", "user_version")
    )
    database.execute("COMMIT")
    if application != _APPLICATION_ID:
        raise Error(f"{path} does not hold Rivloom's tuning records. Name another file.")
    if version != FORMAT_VERSION:
        raise Error(f"{path} has format version {version}; this Rivloom reads {FORMAT_VERSION}")
