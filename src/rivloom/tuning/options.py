"""What users say about tuning, checked before any work is done."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, fields
from numbers import Integral, Real
from typing import Any, TypedDict

from rivloom.errors import Error, suggestion

SIMULATOR = "sim"
CYCLES, ENERGY = "cycles", "energy"
_OBJECTIVES = CYCLES, ENERGY, "energy-delay"


class TuningKeywords(TypedDict, total=False):
    """Of `rivloom.compile`. Each is the flag of the same name."""

    tune: int | None
    records: str | os.PathLike[str] | None
    objective: str | None
    strategy: str | None
    cost_model: str | None
    time_limit: float | None
    seed: int | None
    jobs: int | None
    cluster: str | None
    in_flight: int | None
    trial_timeout: float | None
    runner: str | None


@dataclass(frozen=True)
class TuningOptions:
    tune: int = 0
    """The trials for the whole model, those that the records hold from earlier runs included."""
    records: str | os.PathLike[str] | None = None
    objective: str = CYCLES
    strategy: str = "auto"
    cost_model: str = "hybrid"
    time_limit: float = math.inf
    seed: int = 0
    jobs: int | None = None
    cluster: str | None = None
    in_flight: int = 8
    """How many trials are proposed ahead of their results. The outcome depends on this, and not on
    the number of workers."""
    trial_timeout: float | None = None
    runner: str = SIMULATOR

    @staticmethod
    def split(keywords: Mapping[str, Any]) -> tuple[TuningOptions, dict[str, Any]]:
        """The options among the keywords, and the other keywords."""
        own = {field.name for field in fields(TuningOptions)}
        given = {name: each for name, each in keywords.items() if name in own and each is not None}
        options = TuningOptions(**given)
        for_records = ("records", "objective") if "records" in given else ()
        if "tune" not in given and (idle := [name for name in given if name not in for_records]):
            raise Error(f"{_flag(idle[0])} is for tuning. Add --tune TRIALS.")
        return options, {name: each for name, each in keywords.items() if name not in own}

    def __post_init__(self) -> None:
        for name, least in ("tune", 0), ("seed", 0), ("jobs", 1), ("in_flight", 1):
            value = getattr(self, name)
            is_whole = isinstance(value, Integral) and not isinstance(value, bool)
            if value is not None and not (is_whole and value >= least):
                raise Error(f"{_flag(name)} takes a whole number, {least} or more, not {value!r}")
        for name in ("time_limit", "trial_timeout"):
            value = getattr(self, name)
            if value is not None and not (isinstance(value, Real) and float(value) > 0):
                raise Error(f"{_flag(name)} takes a number of seconds above 0, not {value!r}")
        if not isinstance(self.records, str | os.PathLike | None):
            raise Error(f"--records takes a file's path, not {self.records!r}")
        if self.runner not in (SIMULATOR, "native") and not str(self.runner).startswith("ssh://"):
            raise Error(
                f"trials are timed by --runner sim, native or ssh://HOST, not {self.runner}"
            )
        if self.runner != SIMULATOR and (self.cluster or (self.jobs or 1) > 1):
            raise Error("a board times one trial at a time. Leave out --cluster and --jobs.")
        if self.objective not in _OBJECTIVES:
            hint = suggestion(str(self.objective), _OBJECTIVES)
            raise Error(f"there is no objective {self.objective!r}. {hint}")
        if self.objective != CYCLES and self.runner != SIMULATOR:
            raise Error(f"--objective {self.objective} needs the simulator's counts, not a board")
        if self.cluster and self.jobs:
            raise Error("--jobs is for local trials. On a cluster, --in-flight sets how many run.")


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
