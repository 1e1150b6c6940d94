"""`report.html`: one file, with no script and nothing to fetch. The plots are SVG."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from pathlib import PurePath

from rivloom.output.content import Content
from rivloom.output.page import plots
from rivloom.output.page.convergence import convergence
from rivloom.output.page.rows import code_of, rows_of
from rivloom.output.report import Report
from rivloom.output.templating import render
from rivloom.targets import Target

_MNEMONICS_SHOWN = 14


def page_text(report: Report, target: Target, files: Mapping[str, Content]) -> str:
    """The entry point that was simulated, or else the first, gets the plots."""
    run, sections = report.simulation, []
    for entry in report.entry_points:
        own = run if run and run.entry == entry.entry else None
        sections.append((entry, own, rows_of(report.through(entry.entry or None), own, target)))
    entry, _, rows = next((each for each in sections if each[1]), sections[0])
    mix = Counter(run.mnemonics if run else report.mnemonics)
    return render(
        "report.html",
        report=report,
        title=" + ".join(report.source.models) or PurePath(report.source.path or report.name).name,
        sections=sections,
        code=code_of(report, files),
        plotted=entry,
        rows=rows,
        roofline=run and plots.roofline(rows, target),
        timeline=run and plots.timeline(rows, target),
        occupancies={space: plots.occupancy(rows, space) for space in ("arena", "scratchpad")},
        mix=mix.most_common(_MNEMONICS_SHOWN),
        all_mnemonics=mix,
        convergence=report.tuning and convergence(report.tuning),
    )
