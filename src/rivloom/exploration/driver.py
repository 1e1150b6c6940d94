"""`rivloom.explore`: from the user's options to the designs on the front."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from math import inf
from typing import Any

from rivloom.errors import Error, suggestion
from rivloom.exploration.designs import Limits
from rivloom.exploration.result import Exploration
from rivloom.exploration.space import PRECISION, Space, default_knobs
from rivloom.exploration.workloads import default_precisions, variants_of
from rivloom.frontends.extras import require_extra
from rivloom.options import DEFAULT_EXPLORED_TARGET, Bindings, Range
from rivloom.targets import Target, load_target
from rivloom.tuning.jobs import executor_for
from rivloom.tuning.options import TuningOptions
from rivloom.tuning.records import open_records

DEFAULT_BUDGET, _IN_FLIGHT = 60, 2


def explore(
    model: object,
    target: str | os.PathLike[str] = DEFAULT_EXPLORED_TARGET,
    *,
    settings: Mapping[str, object] | None = None,
    vary: Mapping[str, Sequence[object] | None] | None = None,
    precision: str | Sequence[str] | None = None,
    max_latency: float | str | None = None,
    max_power: float | str | None = None,
    max_area: float | str | None = None,
    max_loss: float | None = None,
    max_error: float | None = None,
    budget: int = DEFAULT_BUDGET,
    shapes: Mapping[str, Sequence[int]] | None = None,
    dims: Mapping[str, int | Range | str] | None = None,
    consts: Mapping[str, Any] | None = None,
    records: str | os.PathLike[str] | None = None,
    seed: int = 0,
    jobs: int | None = None,
    cluster: str | None = None,
    in_flight: int = _IN_FLIGHT,
    time_limit: float = inf,
    trial_timeout: float | None = None,
    **quantizing: Any,
) -> Exploration:
    """Search for the chips that run a model best, or each of a dict of models.

    The designs are variations of `target`. `vary` has the values of each field to search, by its
    dotted key, or None for the usual ones. Without it, all the usual fields are searched. Each
    `precision` is made with `calibration` and the other keywords of `rivloom.quantize`.

    A limit is text with a unit, as in `"5 ms"`, or a number of seconds, mW, mm2, points of accuracy
    or percent of error. `budget` designs are simulated. The rest are as for tuning.
    """
    require_extra("chip", "explore", "scipy", "sklearn")
    from rivloom.exploration.campaign import Campaign
    from rivloom.exploration.conclusion import concluded

    limits = Limits.of(
        latency=max_latency, power=max_power, area=max_area, loss=max_loss, error=max_error
    )
    if not isinstance(budget, int) or budget < 1:
        raise Error(f"--budget takes a whole number, 1 or more, not {budget!r}")
    options = TuningOptions(
        records=records,
        seed=seed,
        jobs=jobs,
        cluster=cluster,
        in_flight=in_flight,
        time_limit=time_limit,
        trial_timeout=trial_timeout,
    )
    base = load_target(os.fspath(target), settings)
    quantizing = {name: value for name, value in quantizing.items() if value is not None}
    precisions = [precision] if isinstance(precision, str) else list(precision or ())
    precisions = [*dict.fromkeys(precisions)] or default_precisions(
        base, "calibration" in quantizing
    )
    space = Space(
        target, settings or {}, _knobs(base, vary, settings or {}) | {PRECISION: precisions}
    )
    for key in (key for key, values in (vary or {}).items() if values is not None):
        space.require_use_of(key)
    with open_records(records, writable=True) as kept, executor_for(options) as submit:
        variants = variants_of(
            model, Bindings(shapes or {}, dims or {}, consts or {}), precisions, base, quantizing
        )
        campaign = Campaign(space, variants, limits, options, kept, submit)
        campaign.run(budget)
        return concluded(campaign, base)


def _knobs(
    base: Target, vary: Mapping[str, Sequence[object] | None] | None, settings: Mapping[str, object]
) -> dict[str, Sequence[Any]]:
    """A field that is set stays as it is, unless it is also to vary."""
    usual = default_knobs(base)
    if not vary:
        return {key: values for key, values in usual.items() if key not in settings}
    for key, values in vary.items():
        if key == PRECISION:
            raise Error("give the precisions to search with --precision")
        if values is None and key not in usual:
            raise Error(f"--vary {key} needs values, as in {key}=1,2. {suggestion(key, usual)}")
        if isinstance(values, str):
            raise Error(f"vary takes a list of values for {key}, not {values!r}")
    return {key: usual[key] if values is None else list(values) for key, values in vary.items()}
