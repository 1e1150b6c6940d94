"""The timing of `spacemit-k1`, against a real K1's measurements and against llvm-mca."""

from statistics import fmean

import pytest

import timing_model
from support.tools import llvm, shared


def outside(comparisons):
    comparisons = list(comparisons)
    assert comparisons
    return [str(c) for c in comparisons if not c.ok and not c.is_known_miss]


def test_throughputs_are_within_a_tenth_or_half_a_cycle_of_the_k1():
    assert outside(timing_model.compare_throughputs(shared("data/k1"), every=3)) == []


def test_segment_accesses_are_within_a_tenth_of_the_k1_on_average():
    cells = timing_model.compare_throughputs(shared("data/k1"), segments=True, every=5)
    assert fmean(abs(cell.error) for cell in cells) < 0.1


def test_memcpy_is_within_a_quarter_of_the_k1_in_each_level_of_memory():
    assert outside(timing_model.compare_copies(shared("data/k1"))) == []


@pytest.mark.parametrize("kind", ["GEMM", "memcpy", "scalar", ", m1", ", m4"])
def test_loops_in_l1_are_within_15_percent_of_llvm_mca(kind):
    llvm("llvm-mca")
    loops = [loop for loop in timing_model.sample_loops() if kind in loop[-1]]
    assert outside(timing_model.compare_loop(*loop) for loop in loops) == []
