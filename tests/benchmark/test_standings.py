"""The benchmark's arithmetic must never turn a peer's misfortune into a win."""

import json

import pytest

from bench import report, table
from bench.campaign import limit_after, settles
from bench.records import OURS, Key, Measurement, Record
from bench.standings import Standing, verdict_on
from bench.workloads import TIMES, WORKLOADS

KEY = Key("model", "timing", "compiler")


def standing(name, *runs):
    """A run is a compiler, a status and cycles."""
    records = [
        Record(name, compiler, f"variant{at}", KEY, Measurement(status, cycles))
        for at, (compiler, status, cycles) in enumerate(runs)
    ]
    return Standing(WORKLOADS[name], tuple(records), macs=400, roofline_cycles=50)


def against(name, *runs):
    return standing(name, (OURS, "verified", 100), *runs)


def test_the_speedup_is_over_the_best_variant_of_the_best_peer():
    runs = ("iree", "verified", 700), ("iree", "verified", 300), ("tvm", "verified", 400)
    assert against("bert", *runs).speedup == 3


def test_a_stopped_peer_counts_as_the_cycles_at_which_it_stopped():
    assert against("bert", ("tvm", "stopped", 1003), ("emx", "stopped", 1200)).speedup == 10.03


def test_a_finished_run_is_preferred_to_one_stopped_at_the_same_cycle():
    tied = against("bert", ("iree", "stopped", 300), ("iree", "verified", 300))
    assert tied.best("iree").measurement.status == "verified"


def test_a_wrong_peer_neither_wins_nor_loses():
    contest = against("bert", ("iree", "wrong", 10), ("tvm", "verified", 200))
    assert (contest.speedup, contest.is_lost) == (2, False)


def test_the_mean_leaves_out_operators_and_networks_that_no_peer_got_right():
    verdict = verdict_on(
        [
            against("matmul", ("iree", "verified", 900)),
            against("bert", ("iree", "verified", 200)),
            against("vit", ("iree", "verified", 800)),
            against("resnet18", ("iree", "failed", None), ("tvm", "wrong", 5000)),
        ]
    )
    assert verdict.geometric_mean == pytest.approx(4)
    assert verdict.networks == ["bert", "vit"]


@pytest.mark.parametrize(
    ("ours", "theirs", "is_lost"),
    [
        (("verified", 100), ("verified", 99), True),
        (("verified", 100), ("verified", 100), False),
        (("wrong", 10), ("verified", 100), True),
        (("failed", None), ("failed", None), True),
    ],
)
def test_a_workload_is_lost_to_a_faster_peer_or_by_our_own_fault(ours, theirs, is_lost):
    contest = standing("add", (OURS, *ours), ("emx", *theirs))
    assert verdict_on([contest]).losses == ["add"] * is_lost
    assert (contest.speedup is None) == (ours[0] != "verified")


def test_a_peer_runs_to_ten_times_our_cycles_or_to_its_own_best():
    assert limit_after(100, [Measurement("wrong", 5), Measurement("failed")]) == 1000
    assert limit_after(100, [Measurement("verified", 300), Measurement("verified", 250)]) == 250


def test_a_stopped_run_is_repeated_only_when_its_bound_has_become_weak():
    stopped = Measurement("stopped", 1000)
    assert [settles(stopped, ours, []) for ours in (50, 200, 210)] == [True, True, False]
    assert settles(stopped, 5000, [Measurement("verified", 1000)])


@pytest.mark.parametrize(
    ("value", "unit", "text"),
    [
        (2_500_000, "", "2.50 M"),
        (999_600, "", "1.00 M"),
        (297_400_000, "", "297 M"),
        (64, "B", "64 B"),
        (11_170_000_000, "B", "11.2 GB"),
        (1.9, "s", "1.9 s"),
    ],
)
def test_quantities_have_three_digits(value, unit, text):
    assert table.quantity(value, unit) == text


def test_the_table_marks_bounds_failures_and_gaps():
    contest = against("bert", ("iree", "failed", None), ("tvm", "stopped", 1000))
    row = f"| BERT-base | 100 | failed | ≥ 1.00 k | not measured | ≥ 10.00{TIMES} | 50% |"
    assert table.summary([contest]).splitlines()[-1] == row
    assert "1 of the 9 networks" in table.headline([contest])
    assert "Incomplete" in table.headline([contest])


def test_the_json_gives_its_records_back():
    contest = against("bert", ("iree", "verified", 250), ("tvm", "failed", None))
    text = report.to_json([contest])
    assert report.records_in(text) == list(contest.records)
    assert json.loads(text)["geometric_mean"] == pytest.approx(2.5)


def test_new_results_replace_the_old_and_leave_the_prose():
    begin, end = "<!-- results: written by `make bench-docs` -->", "<!-- end of results -->"
    page = table.spliced(f"before\n{begin}\nold\n{end}\nafter\n", "new\n")
    assert page == f"before\n{begin}\n\nnew\n\n{end}\nafter\n"
