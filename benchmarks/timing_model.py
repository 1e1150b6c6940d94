"""Checks the simulator's timing of `spacemit-k1` against a real K1 and against llvm-mca.

    python benchmarks/timing_model.py [--data FOLDER] [--all] [--speed]

FOLDER holds `vector-throughput.csv` and `memcpy.csv`, which Olaf Bernstein measured with rvv-bench.
Every simulated figure comes from running machine code. The status is 1 on a miss that
`KNOWN_MISSES` does not explain.
"""

from __future__ import annotations

import argparse
import csv
import re
import subprocess
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from time import process_time
from timeit import timeit

import numpy as np

from rivloom.isa.assembler import Line, assemble
from rivloom.isa.instruction import Kind
from rivloom.isa.legality import groups_of
from rivloom.isa.registers import LMUL_NAMES, VType
from rivloom.sim.machine import Machine
from rivloom.targets import Target, load_target

DATA = Path(__file__).resolve().parents[2] / "shared" / "data" / "k1"
MCA = "llvm-mca-22"
CODE, BUFFER = 0x8000_0000, 0x9000_0000
COPY_SIZES = (8005, 133437, 17204397)
LMULS = {name: lmul_log2 for lmul_log2, name in LMUL_NAMES.items()}
_PASSES = 24
_SWAPPED = {"vmfgt.vv": "vmflt.vv", "vmfge.vv": "vmfle.vv"}
"""Aliases in the table, and what they are with their sources exchanged."""

KNOWN_MISSES = {
    r"vfw?mul\.v[fv] e32m4": "an eighth more than its neighbours and every other width take",
    r"vle8\.v e64m8": "a one-register load's latency, 3.6, where the model has a whole 3",
    r"vsm\.v e8m8": "a whole register of mask, where the model has one figure for any length",
    r"vnms(ub|ac)\.v[vx] e\d+m4": "5 cycles, where the other multiplies take 4",
    r"v(cpop|first)\.m e\d+m[48]": "2 cycles, where the model waits for the last result",
}
"""Patterns of a mnemonic and a case, and what was measured there."""


@dataclass(frozen=True)
class Comparison:
    name: str
    case: str
    simulated: float
    reference: float
    tolerance: float
    """The largest difference allowed."""

    @property
    def error(self) -> float:
        return self.simulated / self.reference - 1

    @property
    def ok(self) -> bool:
        return abs(self.simulated - self.reference) <= self.tolerance

    @property
    def is_known_miss(self) -> bool:
        return any(re.fullmatch(pattern, f"{self.name} {self.case}") for pattern in KNOWN_MISSES)

    def __str__(self) -> str:
        figures = f"{self.simulated:8.2f} {self.reference:8.2f} {self.error:+7.1%}"
        return f"  {self.name:42} {self.case:9} {figures}{'' if self.ok else '  outside'}"


@cache
def k1() -> Target:
    return load_target("spacemit-k1")


def _machine(target: Target, text: str, data_at: int, data_size: int) -> Machine:
    machine = Machine(target)
    code = np.frombuffer(assemble(text, target.instruction_set).code, np.uint8)
    machine.map(CODE, code, writable=False, executable=True)
    machine.map(data_at, np.zeros(data_size, np.uint8))
    machine.registers.pc = CODE
    return machine


def _cycles_between_breaks(machine: Machine) -> int:
    """From the program's first `ebreak` to its second."""
    machine.run()
    start = machine.registers.cycle
    machine.run()
    return machine.registers.cycle - start


def _rotated(text: str, vtype: VType) -> list[str]:
    """Eight instances, on the registers that rvv-bench gives them.

    It steps through the groups that fit in v8-v15, so that at LMUL 8 all eight have the same
    destination. Sources and scalar operands step along, except for the address of an access.
    Mask logic always steps by one register.
    """
    isa = k1().instruction_set
    (line,) = assemble(text, isa).items
    types = isa.types(line.instruction, vtype.sew)
    groups = groups_of(line.instruction, types, line.arguments, vtype).values()
    step = max([1, int(vtype.lmul), *(len(g.registers) for g in groups if g.scales_with_lmul)])
    mnemonic, operands = text.split()
    step = 1 << (step - 1).bit_length()
    step = 1 if mnemonic.endswith(".mm") else step

    def operand(name: str, by: int) -> str:
        if name in ("v8", "v16", "v24", "ft0"):
            return re.sub(r"\d+", lambda number: str(int(number[0]) + by), name)
        return name if name != "t0" else "s1" if by == 7 else f"t{by}"

    return [
        f"{mnemonic} {','.join(operand(name, at * step % 8) for name in operands.split(','))}"
        for at in range(8)
    ]


def throughput(text: str, vtype: VType) -> float:
    """Simulated cycles for each instance of an instruction, in a long run of them."""
    block = "\n".join(_rotated(text, vtype) * 4)
    setup = f"li t0, {BUFFER}; mv t2, t0; li t3, 8; vsetvli a0, zero, {vtype}"
    text = f"{setup}\n{block}\n{block}\nebreak\n{block}\nebreak"
    return _cycles_between_breaks(_machine(k1(), text, BUFFER, 1 << 12)) / 32


def compare_throughputs(
    data: Path = DATA, *, masked: bool = False, segments: bool = False, every: int = 1
) -> Iterator[Comparison]:
    """Each measured cell, or one in `every` of them."""
    with (data / "vector-throughput.csv").open(newline="") as file:
        cells = [
            (text, case, float(cell))
            for row in csv.DictReader(file)
            if (text := row.pop("instruction")).endswith("v0.t") == masked
            and ("seg" in text) == segments
            for case, cell in row.items()
            if cell
        ]
    for text, case, measured in cells[::every]:
        name, operands = text.split()
        sew, lmul = re.fullmatch(r"e(\d+)(mf?\d)", case).groups()
        simulated = throughput(
            f"{_SWAPPED.get(name, name)} {operands}", VType(int(sew), LMULS[lmul])
        )
        yield Comparison(name, case, simulated, measured, max(measured / 10, 0.5))


def copy_loop(lmul: str) -> str:
    return f"""copy: vsetvli t0, a2, e8, {lmul}, ta, ma
        vle8.v v0, (a1); add a1, a1, t0; sub a2, a2, t0
        vse8.v v0, (a3); add a3, a3, t0; bnez a2, copy"""


def copy_rate(size: int, lmul: str) -> float:
    """Simulated bytes a cycle. As in rvv-bench, the copy has run before, and the destination has
    been cleared since."""
    apart = 32 << 20
    arguments = f"li a3, {BUFFER}; li a1, {BUFFER + apart}; li a2, {size}"
    text = f"""
        {arguments}; jal memcpy; {arguments}
        clear: vsetvli t0, a2, e8, m8, ta, ma
        vse8.v v8, (a3); add a3, a3, t0; sub a2, a2, t0; bnez a2, clear
        {arguments}; ebreak; jal memcpy; ebreak
        memcpy: {copy_loop(lmul)}; ret"""
    return size / _cycles_between_breaks(_machine(k1(), text, BUFFER, 2 * apart))


def compare_copies(data: Path = DATA, lmul: str = "m8") -> Iterator[Comparison]:
    with (data / "memcpy.csv").open(newline="") as file:
        rates = {int(row["bytes"]): float(row[f"rvv_{lmul}"]) for row in csv.DictReader(file)}
    for size in COPY_SIZES:
        yield Comparison(
            f"{size:,} bytes", lmul, copy_rate(size, lmul), rates[size], rates[size] / 4
        )


def compare_loop(text: str, vtype: VType | None = None, name: str = "loop") -> Comparison:
    """Cycles for one pass through a loop whose data is in L1: simulated, against llvm-mca.

    `text` is the body with its closing branch, and `vtype` what is in force on entry. Both sides
    run every instruction once a pass, whichever way its branches would go, and mispredict nothing.
    """
    items = assemble(text, k1().instruction_set).items
    body = "\n".join(str(_falling_through(item)) for item in items if isinstance(item, Line))
    vtype = vtype or VType(32, 0)
    expected = (_mca_cycles(body, vtype, 2 * _PASSES) - _mca_cycles(body, vtype, _PASSES)) / _PASSES
    return Comparison(name, "", _simulated_pass(body, vtype), expected, 0.15 * expected)


def _falling_through(line: Line) -> Line:
    arguments = list(line.arguments)
    if (position := line.instruction.position_of(Kind.OFFSET)) is not None:
        arguments[position] = line.instruction.size
    return Line(line.instruction, tuple(arguments))


def _mca_cycles(body: str, vtype: VType, passes: int) -> int:
    lmul = LMUL_NAMES[vtype.lmul_log2].upper()
    text = f"# LLVM-MCA-RISCV-LMUL {lmul}\n# LLVM-MCA-RISCV-SEW E{vtype.sew}\n{body}\n"
    # llvm-mca cannot time a prefetch. The target times it as a load that nothing waits for.
    text = re.sub(r"prefetch\.[rw] ", "lb zero, ", text)
    command = [MCA, "-mtriple=riscv64", "-mcpu=spacemit-x60", f"-iterations={passes}"]
    done = subprocess.run(command, input=text, capture_output=True, text=True, check=True)
    return int(re.search(r"Total Cycles: +(\d+)", done.stdout)[1])


@cache
def _k1_without_misses() -> Target:
    settings = {"memory.l1.size": "16 MiB", "core.mispredict_penalty": "0 cycles"}
    return load_target("spacemit-k1", settings)


def _simulated_pass(body: str, vtype: VType) -> float:
    """Nothing says which registers are pointers, strides or counts, so each starts at a value that
    serves as any of them, in a memory that begins at address 0. Two runs fill the cache and
    train the branch predictor."""
    passes = "\n".join([body] * _PASSES)
    text = f"vsetvli t0, zero, {vtype}\nebreak\n{passes}\nebreak\n{passes}\nebreak"
    machine = _machine(_k1_without_misses(), text, 0, 1 << 30)
    for _ in range(3):
        machine.registers.pc = CODE
        machine.run()
        machine.registers.x[1:] = [(1 << 16) + 1024 * register for register in range(1, 32)]
        cycles = _cycles_between_breaks(machine)
    return cycles / _PASSES


def _gemm_step(rows: int, lmul: int) -> str:
    weights = f"v{32 - lmul}"
    products = (
        f"flw f{row}, {4 * row}(a0); vfmacc.vf v{row * lmul}, f{row}, {weights}"
        for row in range(rows)
    )
    return f"""step: vle32.v {weights}, (a1); addi a1, a1, {32 * lmul}; {"; ".join(products)}
        addi a0, a0, {4 * rows}; bne a0, a2, step"""


def _pipelined_gemm_steps() -> str:
    """Two steps of 6 x m4, each loading the other's operands between its pairs of products."""
    lines = []
    for now, then in ((0, 1), (1, 0)):
        lines.append(f"vle32.v v{24 + 4 * then}, (a{1 + then})")
        for pair in (0, 2, 4):
            rows = pair, pair + 1
            lines += [f"vfmacc.vf v{4 * r}, f{6 * now + r}, v{24 + 4 * now}" for r in rows]
            lines += [f"flw f{6 * then + r}, {24 * then + 4 * r}(a0)" for r in rows]
    advance = "addi a0, a0, 48; addi a1, a1, 256; addi a2, a2, 256"
    return f"step: {'; '.join(lines)}; {advance}; bne a0, a3, step"


def _strip_mined(lmul: str, work: str) -> str:
    return f"""strip: vsetvli t0, a2, e32, {lmul}, ta, ma; vle32.v v8, (a0); {work}
        slli t1, t0, 2; add a0, a0, t1; add a1, a1, t1; sub a2, a2, t0; bnez a2, strip"""


_STRIP_WORK = {
    "add and relu": """vle32.v v16, (a1); vfadd.vv v8, v8, v16; vfmax.vf v8, v8, ft0
        vse32.v v8, (a1)""",
    "polynomial": f"""vfmul.vf v16, v8, ft0; {"vfadd.vf v16, v16, ft1; vfmul.vv v16, v16, v8; " * 3}
        vse32.v v16, (a1)""",
    "scale by a power of two": """vfcvt.x.f.v v16, v8; vsll.vi v16, v16, 23; vfmul.vv v8, v8, v16
        vse32.v v8, (a1)""",
    "compare and select": """vmflt.vf v0, v8, ft0; vfmul.vf v16, v8, ft1
        vmerge.vvm v8, v8, v16, v0; vse32.v v8, (a1)""",
    "divide": "vle32.v v16, (a1); vfdiv.vv v8, v8, v16; vse32.v v8, (a1)",
    "strided gather": "vlse32.v v16, (a1), zero; vfadd.vv v8, v8, v16; vse32.v v8, (a1)",
    "dot product": "vle32.v v16, (a1); vfmacc.vv v24, v8, v16",
    "sum": "vfredusum.vs v1, v8, v1",
    "row maximum": "vfmv.s.f v1, ft0; vfredmax.vs v1, v8, v1; vfmv.f.s ft1, v1; fsw ft1, 0(a1)",
}
_DISPUTED_WORK = {
    "integer adds": "vadd.vx v8, v8, a3; vsub.vv v8, v8, v16; vse32.v v8, (a1)",
    "integer products": "vmul.vx v8, v8, a3; vmacc.vv v24, v8, v16",
    "divide by a scalar": "vfdiv.vf v8, v8, ft0; vse32.v v8, (a1)",
}
"""Loops of instructions for which llvm-mca contradicts the K1's measured throughput."""
_SCALAR_WORK = {
    "byte copy": "lbu t0, 0(a0); sb t0, 0(a1)",
    "integer hash": "lw t0, 0(a0); xor t1, t1, t0; mulw t1, t1, t2; srli t3, t1, 7; add t1, t1, t3",
    "dot product": "flw ft0, 0(a0); flw ft1, 0(a1); fmadd.s ft2, ft0, ft1, ft2",
    "divide": "flw ft0, 0(a0); fdiv.s ft0, ft0, ft1; fcvt.w.s t0, ft0; sw t0, 0(a1)",
    "index arithmetic": "div t0, a0, a3; mul t1, t0, a3; sh2add t1, t1, a1; lw t2, 0(t1)",
}


def sample_loops() -> Iterator[tuple[str, VType | None, str]]:
    """Plainly ordered loops of dependent instructions, as arguments for `compare_loop`."""
    for rows, lmul in [(1, 4), (4, 1), (8, 1), (4, 2), (14, 2), (4, 4), (7, 4), (3, 8)]:
        vtype = VType(32, LMULS[f"m{lmul}"])
        yield _gemm_step(rows, lmul), vtype, f"GEMM step, {rows} x m{lmul}"
    yield _pipelined_gemm_steps(), VType(32, 2), "GEMM, two pipelined steps of 6 x m4"
    for lmul in ("m1", "m2", "m4", "m8"):
        yield copy_loop(lmul), None, f"memcpy, {lmul}"
        for name, work in _STRIP_WORK.items():
            yield _strip_mined(lmul, work), None, f"{name}, {lmul}"
    for name, work in _SCALAR_WORK.items():
        text = f"next: {work}; addi a0, a0, 4; addi a1, a1, 4; bne a0, a2, next"
        yield text, None, f"scalar {name}"


def _summary(results: list[Comparison]) -> str:
    mean = np.mean([abs(result.error) for result in results])
    return f"  {sum(r.ok for r in results)} of {len(results)} within; mean error {mean:.1%}"


def _report(
    title: str, comparisons: Iterable[Comparison], *, each: bool = True
) -> list[Comparison]:
    """Prints a section, and returns the comparisons that are outside their limit."""
    print(f"\n{title}")
    results = list(comparisons)
    for result in results:
        if each or not result.ok:
            print(result)
    print(_summary(results))
    return [result for result in results if not result.ok]


_TIMED_ALONE = (
    "vfadd.vv v8, v28, v28, v0.t",
    "vfcvt.x.f.v v8, v28",
    "vmflt.vv v1, v28, v8",
    "vwmacc.vx v8, a0, v28",
    "vnclip.wi v4, v8, 3",
)


def _passes_a_second(body: str, passes: int, vtype: str = "e32, m4") -> float:
    """In the host's processor time: the median of nine runs."""
    setup = f"""li a0, {BUFFER}; li s0, {passes}; vsetvli t0, zero, {vtype}, ta, ma
        vid.v v28; vmsgtu.vi v0, v28, 7; vfcvt.f.x.v v28, v28"""
    text = f"{setup}; again: {body}; addi s0, s0, -1; bnez s0, again; ebreak"
    runs = [_machine(k1(), text, BUFFER, 1 << 12).run for _ in range(9)]
    return passes / float(np.median([timeit(run, timer=process_time, number=1) for run in runs]))


def _report_speed() -> None:
    scalar = "lw t0, 0(a0); add t0, t0, s0; xor t1, t0, s0; sw t1, 8(a0)"
    print(f"{6 * _passes_a_second(scalar, 2_000_000) / 1e6:.0f} M scalar instructions a second")
    for sew, load in ((32, "flw"), (16, "flh")):
        rows = (f"{load} f{r}, {4 * r}(a0); vfmacc.vf v{4 * r}, f{r}, v28" for r in range(7))
        gemm = "; ".join([f"vle{sew}.v v28, (a0)", *rows])
        rate = 7 * 1024 / sew * _passes_a_second(gemm, 500_000, f"e{sew}, m4")
        print(f"{rate / 1e9:.2f} G f{sew} MACs a second")
    for text in _TIMED_ALONE:
        rate = 4 * 32 * _passes_a_second("; ".join([text] * 4), 100_000)
        print(f"{rate / 1e9:.2f} G elements a second of {text}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, default=DATA, help="the folder of K1 measurements")
    parser.add_argument("--all", action="store_true", help="print every throughput cell")
    parser.add_argument("--speed", action="store_true", help="time the simulator itself instead")
    options = parser.parse_args()
    if options.speed:
        _report_speed()
        return 0
    data = options.data

    cells = list(compare_throughputs(data))
    print("Cycles an instruction, simulated and measured: the cell of each with the largest error")
    for name in dict.fromkeys(cell.name for cell in cells):
        print(max((c for c in cells if c.name == name), key=lambda cell: abs(cell.error)))
    outside = _report(
        "Unmasked cells, segments aside (limit: 10% or half a cycle)", cells, each=options.all
    )
    for pattern, reason in KNOWN_MISSES.items():
        print(f"  known: {pattern} shows {reason}")
    for kind, title in (("segments", "Unmasked segment accesses"), ("masked", "Masked cells")):
        others = list(compare_throughputs(data, **{kind: True}))
        print(f"\n{title} (for information)", *(others if options.all else ()), sep="\n")
        print(_summary(others))
    outside += _report("memcpy, bytes a cycle (limit: 25%)", compare_copies(data))
    _report("memcpy at LMUL 1 (for information)", compare_copies(data, "m1"))
    loops = (compare_loop(*loop) for loop in sample_loops())
    outside += _report("Cycles a pass, simulated and by llvm-mca (limit: 15%)", loops)
    disputed = (
        compare_loop(_strip_mined(lmul, work), None, f"{name}, {lmul}")
        for name, work in _DISPUTED_WORK.items()
        for lmul in ("m1", "m4", "m8")
    )
    _report("Loops where llvm-mca contradicts the measurements (for information)", disputed)
    return int(any(not miss.is_known_miss for miss in outside))


if __name__ == "__main__":
    sys.exit(main())
