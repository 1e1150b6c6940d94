"""Measures Rivloom and its peers, and reports. What is already in the records is not run again.

The status is 1 if Rivloom is wrong, or slower than a peer, on any of the workloads.
"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

from bench import report, table
from bench.campaign import Contest, Folders
from bench.peers import PEERS
from bench.records import Records
from bench.standings import verdict_on
from bench.workloads import QUICK, WORKLOADS

_DOCS = Path(__file__).parents[2] / "docs"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", metavar="WORKLOAD", help=f"of {', '.join(WORKLOADS)}; default: all")
    add("--work", type=Path, default=Path("build/bench"), help="default: %(default)s")
    add("--models", type=Path, help="where the networks are, or go; default: WORK/models")
    add("--tiny", type=Path, help="the folder of MLPerf Tiny's files; default: MODELS")
    add("--peers", nargs="*", choices=PEERS, default=list(PEERS), help="those to measure, if any")
    add("--quick", action="store_true", help="a few operators and the MLP, with no tuning")
    add("--reuse", type=Path, metavar="JSON", help="take over an earlier report's records")
    add("--docs", action="store_true", help="also write the results into docs/")
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in WORKLOADS]:
        parser.error(f"no workload is called {unknown[0]!r}; choose from {', '.join(WORKLOADS)}")
    if options.docs and (options.names or options.quick):
        parser.error("--docs takes all the workloads")
    return options


def main() -> int:
    options = parse_arguments()
    work = options.work.resolve()
    folders = Folders(work, (options.models or work / "models").resolve(), options.tiny)
    work.mkdir(parents=True, exist_ok=True)
    if options.reuse:
        Records(folders.records).adopt(report.records_in(options.reuse.read_text()))
    standings = []
    for name in options.names or (QUICK if options.quick else WORKLOADS):
        workload = WORKLOADS[name]
        if workload.kind == "tiny" and not folders.model(workload).exists():
            print(f"{name}: left out, since there is no {folders.model(workload)}. See --tiny.")
            continue
        contest = Contest(workload, folders)
        for record in contest.measure([PEERS[each] for each in options.peers], not options.quick):
            at = record.measurement
            outcome = f"{at.status}, {table.quantity(at.cycles)} cycles {at.note}"
            print(f"{name}: {record.compiler} {record.variant}: {outcome}", flush=True)
        standings.append(contest.standing())
    verdict = verdict_on(standings)
    report.write(standings, work, _DOCS if options.docs and not verdict.unmeasured else None)
    print(
        f"\n{table.summary(standings)}\n\n{table.headline(standings)}\n\nSee {work / report.PAGE}."
    )
    if options.docs and verdict.unmeasured:
        print("docs/ is left as it was, since it has records that these results lack.")
        return 1
    return int(bool(verdict.losses))


if __name__ == "__main__":
    sys.exit(main())
