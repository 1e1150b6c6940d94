"""The standings as Markdown."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from bench.peers import PEERS
from bench.records import OURS, Record
from bench.standings import Standing, verdict_on
from bench.workloads import TIMES, WORKLOADS

TITLES = {OURS: "Rivloom"} | {peer.name: peer.title for peer in PEERS.values()}
MLPERF_TINY_CYCLES = {
    "tiny_resnet8_int8": 2_500_000,
    "tiny_vww_int8": 2_480_000,
    "tiny_kws_int8": 767_000,
    "tiny_ad_int8": 97_000,
}
"""Andes's AX46MPV with VLEN 128 in MLPerf Tiny v1.4: its latencies, at its clock of 40 MHz."""
_NONE = "\N{EN DASH}"
_BEGIN, _END = "<!-- results: written by `make bench-docs` -->", "<!-- end of results -->"


def quantity(value: float | None, unit: str = "") -> str:
    """Three significant digits and an SI prefix."""
    if value is None:
        return _NONE
    rounded = float(f"{value:.3g}")
    scale, prefix = next(
        (pair for pair in ((1e9, "G"), (1e6, "M"), (1e3, "k")) if rounded >= pair[0]), (1, "")
    )
    digits = f"{rounded / scale:#.3g}".rstrip(".") if prefix else f"{rounded:g}"
    return f"{digits} {prefix}{unit}".rstrip()


def _bounded(record: Record, text: str) -> str:
    return f"≥ {text}" if record.measurement.status == "stopped" else text


def _cycles(record: Record | None) -> str:
    if not record:
        return "not measured"
    at = record.measurement
    return _bounded(record, quantity(at.cycles)) if at.counts else at.status


def _share(share: float | None) -> str:
    return _NONE if share is None else f"{share:.0%}"


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(line) + " |" for line in lines)


def _summary_row(standing: Standing) -> list[str]:
    ours, speedup = standing.best(OURS), _NONE
    if standing.speedup:
        speedup = _bounded(standing.best_peer, f"{standing.speedup:.2f}{TIMES}")
    return [
        standing.workload.title,
        *(_cycles(standing.best(compiler)) for compiler in TITLES),
        f"**{speedup}**" if standing.is_lost else speedup,
        _share(ours and standing.share_of_roofline(ours)),
    ]


def _detail_rows(standing: Standing) -> Iterator[list[str]]:
    """Each compiler's best variant, and beside it any tuned one that did not win."""
    title = standing.workload.title
    for compiler in TITLES:
        best = standing.best(compiler)
        tuned = (
            at
            for at in standing.records
            if at.compiler == compiler and at.variant.startswith("tuned")
        )
        for record in dict.fromkeys([best, *tuned] if best else []):
            at = record.measurement
            yield [
                *(title, TITLES[compiler], record.variant, _cycles(record)),
                _bounded(record, quantity(at.instructions)),
                _share(standing.share_of_roofline(record)),
                quantity(at.code_bytes, "B"),
                _bounded(record, quantity(at.ram_bytes, "B")),
                quantity(at.compile_seconds, "s"),
            ]
            title = ""


def _tiny_row(standing: Standing, ours: Record) -> list[str]:
    at = ours.measurement
    return [
        *(standing.workload.title, _cycles(ours), quantity(MLPERF_TINY_CYCLES[ours.workload])),
        *(quantity(at.instructions), quantity(at.code_bytes, "B"), quantity(at.ram_bytes, "B")),
        at.note if at.counts else _NONE,
    ]


def headline(standings: Sequence[Standing]) -> str:
    verdict, lines = verdict_on(standings), []
    if verdict.geometric_mean:
        total = sum(workload.is_network for workload in WORKLOADS.values())
        lines.append(
            f"- Best peer over Rivloom, geometric mean of {len(verdict.networks)} of the {total} "
            f"networks: **{verdict.geometric_mean:.2f}{TIMES}**."
        )
    lost = "; ".join(WORKLOADS[name].title for name in verdict.losses)
    lines.append(f"- Workloads on which Rivloom is wrong, or slower than a peer: {lost or 'none'}.")
    if verdict.unmeasured:
        count = sum(map(len, verdict.unmeasured.values()))
        lines.append(f"- Incomplete: {count} runs, listed in the JSON, have not been measured.")
    return "\n".join(lines)


def summary(standings: Sequence[Standing]) -> str:
    rows = (_summary_row(at) for at in standings if at.workload.kind != "tiny")
    return _table(["Simulated cycles", *TITLES.values(), "Speed-up", "Our roofline"], rows)


def markdown(standings: Sequence[Standing], plot: str) -> str:
    tiny = [at for at in standings if at.workload.kind == "tiny" and at.best(OURS)]
    others = [at for at in standings if at.workload.kind != "tiny"]
    sections = [headline(standings), summary(standings), f"![Cycles relative to Rivloom's]({plot})"]
    if tiny:
        header = ["Model", "Our cycles, simulated", "AX46MPV cycles, published"]
        header += ["Instructions", "Code", "RAM", "Weights in"]
        rows = (_tiny_row(at, at.best(OURS)) for at in tiny)
        sections += ["### MLPerf Tiny, int8, on `mcu-vector`", _table(header, rows)]
    header = ["Workload", "Compiler", "Variant", "Cycles", "Instructions", "Roofline"]
    header += ["Code", "RAM", "Compile"]
    rows = (row for at in others for row in _detail_rows(at))
    return "\n\n".join([*sections, "### In detail", _table(header, rows)]) + "\n"


def spliced(page: str, results: str) -> str:
    """The page, with `results` in place of what lies between its two markers."""
    before, after = page[: page.index(_BEGIN)], page[page.index(_END) :]
    return f"{before}{_BEGIN}\n\n{results}\n{after}"
