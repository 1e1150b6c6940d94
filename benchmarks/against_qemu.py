"""Runs random programs over every described instruction in the simulator and under QEMU.

    PYTHONPATH=tests python benchmarks/against_qemu.py [--cases N]

A case is one instruction with random operands, whose results and flags are compared. The loads and
stores around it are not counted. The status is 1 if any case differs.
"""

from __future__ import annotations

import argparse
import sys
import tempfile
from itertools import count, cycle, product
from pathlib import Path

from support.machines import full_target
from support.random_programs import RandomProgram

XLENS, VLENS = (32, 64), (128, 256, 1024)
RUNS_OF_A_PROGRAM = 6
"""Each with other values in the registers."""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cases", type=int, default=1_000_000, help="stop after this many")
    wanted = parser.parse_args().cases
    cases = executed = differing = 0
    seeds = count(1)
    with tempfile.TemporaryDirectory() as folder:
        for xlen, vlen, reads_flags in cycle(product(XLENS, VLENS, (True, False))):
            target = full_target(xlen, vlen)
            program = RandomProgram(target, reads_flags=reads_flags, seed=next(seeds))
            for _ in range(RUNS_OF_A_PROGRAM):
                for case in program.differences(seed := next(seeds), Path(folder)):
                    print(f"RV{xlen}, VLEN {vlen}, seed {seed} differs in:\n{case}\n")
                    differing += 1
                cases += len(program.cases) - 1
                executed += program.machine.registers.instructions
            print(f"{cases:,} cases, {executed:,} instructions, {differing} differ", flush=True)
            if cases >= wanted:
                break
    return int(differing > 0)


if __name__ == "__main__":
    sys.exit(main())
