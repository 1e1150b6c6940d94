"""From a finished search to its front, or to the design that comes nearest to the limits."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict
from math import inf
from typing import Any

from rivloom.errors import Error
from rivloom.exploration.campaign import Campaign, Findings
from rivloom.exploration.designs import OBJECTIVES, Figures, undominated
from rivloom.exploration.result import FORMAT_VERSION, Exploration
from rivloom.exploration.space import PRECISION, Point
from rivloom.exploration.workloads import AS_GIVEN
from rivloom.output.chip import clock_caveat
from rivloom.output.content import Content
from rivloom.quantizer.options import FLOAT
from rivloom.targets import Target, target_text
from rivloom.targets.buildable import has_rtl

_FAILURES_SHOWN = 3
_TRIMMED = """\
# This chip is cut to the models that it was found for, and firmware from a C compiler will trap on
# it or not fit. To run other code too, delete `instructions` (or give `--set instructions=false`)
# and add that code's needs to each memory's `size`. Both add to the area.
"""
_Json = dict[str, Any]


def concluded(campaign: Campaign, base: Target) -> Exploration:
    search, files = campaign.search, dict[str, Content]()
    confirmed = campaign.confirmed(_best(campaign, campaign.findings))
    if not confirmed:
        causes = (campaign.failures or campaign.refusals).most_common(1)
        raise Error(f"no design could be tried: {causes[0][0] if causes else 'the time ran out'}")
    chosen = [
        _delivered(campaign, point, confirmed[point], f"design-{number}", files)
        for number, point in enumerate(_best(campaign, confirmed), 1)
    ]
    first = next(iter(confirmed))
    notices = [notice for point in confirmed for notice in campaign.variant(point).notices]
    targets = [Target.model_validate_json(each["target"]) for each in confirmed.values()]
    notices += filter(None, map(clock_caveat, targets))
    notices += [
        f"{n} of the designs failed: {x}" for x, n in campaign.failures.most_common(_FAILURES_SHOWN)
    ]
    report = {
        "format_version": FORMAT_VERSION,
        "models": [each.name for each in campaign.variant(first).workloads],
        "target": base.name,
        "technology": " and ".join(dict.fromkeys(each.technology.title for each in targets)),
        "checked_error": None,
        "limits": {name: x for name, x in asdict(search.limits).items() if x < inf},
        "knobs": {key: list(values) for key, values in search.space.knobs.items()},
        "space": search.space.size,
        "simulations": campaign.simulations,
        "surrogate_error": search.surrogate_error(),
        "designs": [_described(campaign, *each) for each in campaign.findings.items()],
        "front": [] if chosen[0]["excesses"] else chosen,
        "nearest": chosen[0] if chosen[0]["excesses"] else None,
        "notices": [*dict.fromkeys(notices)],
    }
    return Exploration(report, files)


def _excesses(campaign: Campaign, point: Point, findings: Findings) -> dict[str, float]:
    return campaign.search.limits.excesses(
        Figures(**findings["figures"]), campaign.variant(point).accuracy
    )


def _best(campaign: Campaign, findings: Mapping[Point, Findings]) -> list[Point]:
    """The front, the fastest first. If none is within the limits, the nearest to them."""
    excesses = {
        x: sorted(_excesses(campaign, x, y).values(), reverse=True) for x, y in findings.items()
    }
    if not (within := [point for point in findings if not excesses[point]]):
        return sorted(findings, key=excesses.__getitem__)[:1]
    costs = {
        x: (
            *Figures(**findings[x]["figures"]).as_array()[:OBJECTIVES],
            campaign.variant(x).accuracy.error,
        )
        for x in within
    }
    return sorted((within[at] for at in undominated([*costs.values()])), key=costs.__getitem__)


def _described(campaign: Campaign, point: Point, findings: Findings) -> _Json:
    return {
        "choices": campaign.search.space.choices(point),
        **findings["figures"],
        **asdict(campaign.variant(point).accuracy),
        "excesses": _excesses(campaign, point, findings),
    }


def _delivered(
    campaign: Campaign, point: Point, findings: Findings, name: str, files: dict[str, Content]
) -> _Json:
    """Adds its target to the files, and its models if they were quantized."""
    described = _described(campaign, point, findings)
    target = Target.model_validate_json(findings["target"])
    summary = ", ".join(f"{key} {value}" for key, value in described["choices"].items())
    text = target_text(target.model_copy(update={"name": name, "summary": summary}))
    files[f"{name}.toml"] = Content.of_text(_TRIMMED + text)
    models = {key: dict(each, file=None) for key, each in findings["models"].items()}
    if (precision := described["choices"][PRECISION]) not in (AS_GIVEN, FLOAT):
        for workload in campaign.variant(point).workloads:
            models[workload.name]["file"] = file = f"{workload.name}-{precision}.onnx"
            files[file] = Content(workload.content)
    sizes = {"instructions": len(target.instruction_set.instructions), "has_rtl": has_rtl(target)}
    return {"file": f"{name}.toml", **described, **sizes, "models": models}
